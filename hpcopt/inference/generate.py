"""Continues a prompt. Every rank of a TP group picks the same tokens from the same logits."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hpcopt.comm.group import Group
from hpcopt.config.settings import Settings
from hpcopt.data.tokenizer import Tokenizer
from hpcopt.errors import HpcoptError, InputError
from hpcopt.inference.loaded import Warn, load_runner, sized
from hpcopt.inference.sampling import Sampling
from hpcopt.model.decode import Decoder, declare_decoding
from hpcopt.store.trained_model import TrainedModel

NextLogits = Callable[[Sequence[int]], NDArray[np.float32]]
"""Takes the prompt, and after that one token at a time."""


def encode_prompt(model: TrainedModel, tokenizer: Tokenizer, text: str, chat: bool) -> list[int]:
    if not tokenizer.has_vocabulary:
        raise InputError(
            f"{model.name} has no tokenizer, so it cannot read a prompt. Export it, copy the tokenizer.json "
            "that made its input_ids into the export, and name that folder."
        )
    prompt = tokenizer.encode_prompt(text, chat)
    if not prompt:
        raise InputError("--prompt is empty, and this model has no start token. Give it some text.")
    if max(prompt) >= model.spec.vocab:
        raise InputError(
            f"The prompt has token id {max(prompt)}, outside the model's vocabulary of {model.spec.vocab}. "
            "Use the tokenizer that belongs to this model."
        )
    if len(prompt) >= model.spec.max_positions:
        raise InputError(
            f"The prompt has {len(prompt):,} tokens, and the model's max_position_embeddings is "
            f"{model.spec.max_positions:,}. Shorten it."
        )
    return prompt


@contextmanager
def decoding(
    model: TrainedModel, asked: Settings, prompt_tokens: int, positions: int, world: Group, warn: Warn
) -> Iterator[NextLogits]:
    """Collective."""
    buffers = partial(declare_decoding, positions=positions)
    with load_runner(model, sized(asked, 1, max(2, prompt_tokens)), world, warn, buffers) as runner:
        decoder = Decoder(
            runner.part, runner.backend, runner.transports.tp, runner.weights, runner.memory.arrays
        )

        def next_logits(tokens: Sequence[int]) -> NDArray[np.float32]:
            return np.concatenate(runner.ranks.tp.allgather(runner.backend.to_host(decoder.feed(tokens))))

        yield next_logits


def continuation(
    next_logits: NextLogits, prompt: Sequence[int], sampling: Sampling, stops: Collection[int]
) -> Iterator[int]:
    """Ends before a stop token, or after `sampling.max_new_tokens`."""
    random, fed = np.random.default_rng(sampling.seed), prompt
    for _ in range(sampling.max_new_tokens):
        logits = next_logits(fed)
        if not np.isfinite(logits).all():
            raise HpcoptError(
                "The logits are not finite. Use a wider --precision, and check the model's weights."
            )
        token = sampling.pick(logits, random)
        if token in stops:
            return
        yield token
        fed = [token]
