"""Continues prompts. Every rank of a TP group picks the same tokens from the same logits."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hpcopt.comm.group import Group
from hpcopt.config.settings import Settings
from hpcopt.data.tokenizer.tokenizer import Tokenizer
from hpcopt.engine.runner import Runner
from hpcopt.errors import InputError
from hpcopt.inference.loaded import load_runner
from hpcopt.inference.picking import Pick, Picker
from hpcopt.inference.sampling import Sampling
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import Buffer
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.decode import Decoder, Feed, capped_rows, declare_decoding
from hpcopt.store.trained_model import TrainedModel
from hpcopt.system.console import Warn

PASS_TOKENS = 2048
"""Enough for matmuls at full rate. More prompts wait for the next pass."""


def require_vocabulary(name: str, tokenizer: Tokenizer) -> None:
    if not tokenizer.has_vocabulary:
        raise InputError(
            f"{name} has no tokenizer, so it cannot read a prompt. Export it, copy the tokenizer.json "
            "that made its input_ids into the export, and name that folder."
        )


def check_prompt(prompt: Sequence[int], spec: ModelSpec, name: str = "The prompt") -> None:
    if not prompt:
        raise InputError(f"{name} is empty, and this model has no start token. Give it some text.")
    if max(prompt) >= spec.vocab:
        raise InputError(
            f"{name} has token id {max(prompt)}, outside the model's vocabulary of {spec.vocab}. "
            "Use the tokenizer that belongs to this model."
        )
    if len(prompt) >= spec.max_positions:
        raise InputError(
            f"{name} has {len(prompt):,} tokens, and the model's max_position_embeddings is "
            f"{spec.max_positions:,}. Shorten it."
        )


def encode_prompt(
    model: TrainedModel, tokenizer: Tokenizer, text: str, chat: bool, system: str | None = None
) -> list[int]:
    require_vocabulary(model.name, tokenizer)
    prompt = tokenizer.encode_prompt(text, chat, system)
    check_prompt(prompt, model.spec, "--prompt")
    return prompt


@dataclass(frozen=True)
class Capacity:
    """What a replica decodes at once."""

    sequences: int
    prompt_tokens: int
    """Of the longest prompt."""
    positions: int
    """Of the longest prompt with its answer."""
    capped: bool = False
    """Whether the cache keeps to `capped_rows`."""

    def size(self, settings: Settings, ranks: int) -> Settings:
        """A pass holds the longest prompt beside a token of every other sequence."""
        seq_len = max(2, self.prompt_tokens)
        tokens = max(seq_len + self.sequences - 1, min(PASS_TOKENS, self.sequences * seq_len))
        batch = ceil_div(tokens, seq_len)
        return settings.choosing(seq_len=seq_len, micro_batch_size=batch, global_batch_size=batch * ranks)

    def buffers(self, part: RankSpec) -> list[Buffer]:
        sizes = self.sequences, self.positions
        rows = capped_rows(part, *sizes) if self.capped else self.sequences * self.positions
        return declare_decoding(part, *sizes, rows)


class Generator:
    """A replica's decoder."""

    def __init__(self, runner: Runner) -> None:
        self.ranks = runner.ranks
        self.pass_tokens = runner.part.job.micro_tokens
        self._decoder = Decoder(
            runner.part, runner.backend, runner.transports.tp, runner.weights, runner.memory.arrays
        )
        self.cache, arrays = self._decoder.cache, self._decoder.arrays
        self.sequences = len(arrays["decode.logits"])
        self._picker = Picker(runner.backend, runner.ranks.tp, runner.part.shard.vocab.start, arrays)

    def next_logits(self, feeds: Sequence[Feed]) -> NDArray[np.float32]:
        return self._picker.joined(self._decoder.feed(feeds))

    def next_tokens(
        self, feeds: Sequence[Feed], sampling: Sampling, randoms: Sequence[np.random.Generator]
    ) -> list[Pick]:
        return self._picker.pick(self._decoder.feed(feeds), sampling, randoms)


@contextmanager
def generating(
    model: TrainedModel, asked: Settings, capacity: Capacity, world: Group, warn: Warn
) -> Iterator[Generator]:
    """Collective."""
    if capacity.prompt_tokens < model.spec.short_positions < capacity.positions:
        capacity = replace(capacity, prompt_tokens=model.spec.short_positions)  # So many are read again.
    with load_runner(model, capacity.size(asked, world.size), world, warn, capacity.buffers) as runner:
        yield Generator(runner)


def continuation(
    generator: Generator, prompt: Sequence[int], sampling: Sampling, stops: Collection[int]
) -> Iterator[int]:
    """Collective. Ends before a stop token, or after `sampling.max_new_tokens`."""
    random, fed = np.random.default_rng(sampling.seed), prompt
    slot = generator.cache.reserve(len(prompt) + sampling.max_new_tokens)
    assert slot
    # The host picks: for one row, that takes fewer calls of the device.
    for _ in range(sampling.max_new_tokens):
        token = sampling.pick(generator.next_logits([(slot, fed)])[0], random)
        if token in stops:
            return
        yield token
        fed = [token]
