"""Teaches an adapter to end its answers with a token that its base stops on.

PEFT takes the stop tokens from the base, and ignores an adapter's generation_config.json. A base model does not
stop on a chat template's end of turn, so the adapter learns to follow that with the base's own end token.
"""

import json
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hpcopt.config.settings import Settings
from hpcopt.data.batches.corpus import TokenSequences
from hpcopt.data.batches.sequences import Derived
from hpcopt.data.tokenizer.files import GENERATION, model_files
from hpcopt.data.tokenizer.tokenizer import Tokenizer
from hpcopt.errors import InputError
from hpcopt.layout.batch import NO_TARGET, TokenSequence
from hpcopt.store.hf.source import BaseNotes, ModelSource, find_model
from hpcopt.store.trained_model import TrainedModel


def with_stop_token(source: ModelSource, tokenizer: Tokenizer) -> ModelSource:
    """Notes the tokens that stop hpcopt and not the base, and the one that is to follow them."""
    if source.folder is None:
        return source
    listed = json.loads(model_files(source.folder)[GENERATION]).get("eos_token_id")
    listed = listed if isinstance(listed, list) else [listed]
    stops = [token for token in listed if type(token) is int and 0 <= token < source.spec.vocab]
    with suppress(InputError):  # Rows of ids need no tokenizer that works.
        if stops and (turn_ends := tuple(token for token in tokenizer.stop_tokens if token not in stops)):
            return source.noting(turn_ends=turn_ends, stop_token=stops[0])
    return source


def runs_on_in_peft(model: TrainedModel) -> bool:
    """Whether a run's adapter needed the base's end token, and is known not to have learnt it."""
    settings = model.settings
    taught = BaseNotes.of(model.config).stop_token is not None and not settings.in_pairs
    if taught or not model.checkpoint or settings.adapter or settings.from_scratch:
        return False
    with suppress(InputError):  # An adapter can be exported without its base.
        base = find_model(settings.model, revision=model.base_revision)
        return with_stop_token(base, model.tokenizer()).notes.stop_token is not None
    return False


def ending_in_stop_token(data: TokenSequences, source: ModelSource, settings: Settings) -> TokenSequences:
    """For the training data. A pair's loss compares its two answers, and would not teach what both end in."""
    stop_token, turn_ends = source.notes.stop_token, source.notes.turn_ends
    if stop_token is None or settings.method == "full" or settings.in_pairs:
        return data

    def read(index: int) -> TokenSequence:
        """Only a target is added, so the inputs and the packing stay as they are."""
        sequence = data[index]
        targets = sequence.targets.copy()
        after_answers = np.flatnonzero((targets[:-1] != NO_TARGET) & (targets[1:] == NO_TARGET)) + 1
        for place in np.setdiff1d(after_answers, sequence.edges):
            ending = set(sequence.targets[max(0, place - 2) : place].tolist())  # A line break may come last.
            if not ending.isdisjoint(turn_ends) and stop_token not in ending:
                targets[place] = stop_token
        return replace(sequence, targets=targets)

    return Derived(len(data), read)
