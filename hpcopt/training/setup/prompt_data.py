"""The data of an objective that samples. Rewards read whole rows, so there is no token file."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hpcopt.config.settings import Settings
from hpcopt.data.batches.corpus import RunData
from hpcopt.data.batches.shuffle import permutation, shuffled
from hpcopt.data.read.examples import Tally
from hpcopt.data.read.sources import find_files
from hpcopt.data.rewards import BUILT_IN, Rewards
from hpcopt.data.tokenizer.tokenizer import Tokenizer
from hpcopt.errors import InputError
from hpcopt.inference.prompts import Prompt, Prompts
from hpcopt.layout.batch import NO_TARGET, TokenSequence
from hpcopt.layout.buffers import counted
from hpcopt.layout.spec import ModelSpec

MOST_PROMPTS = 200_000
"""Every rank holds them all, which no plan counts."""


@dataclass(frozen=True)
class Policy:
    """The model that is trained, as prompts see it."""

    name: str
    spec: ModelSpec
    own_tokenizer: Tokenizer

    def tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        return self.own_tokenizer


@dataclass(frozen=True)
class PromptList:
    """With a seed, it runs on through shuffled epochs. As a sequence, a prompt is plain text to predict."""

    rows: Sequence[Prompt]
    seed: int | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def prompt(self, index: int) -> Prompt:
        epoch, index = divmod(index, len(self))
        return self.rows[index if self.seed is None else shuffled(index, len(self), self.seed, epoch)]

    def __getitem__(self, index: int) -> TokenSequence:
        ids = np.array([*self.prompt(index).ids, NO_TARGET], np.int32)
        return TokenSequence(ids[:-1], ids[1:], np.array([0, len(ids) - 1], np.int32))


class PromptData(RunData):
    train: PromptList
    held_out: PromptList

    def __init__(self, policy: Policy, settings: Settings) -> None:
        if not (settings.data and settings.reward):
            raise InputError(
                f"--objective {settings.objective} needs prompts and a reward.", "Give --data and --reward."
            )
        Rewards(settings.reward)  # A fault in its file shows before any other work.
        self.policy, self.paths, self.sources, self._lines = policy, [], {}, list[str]()
        self.train = PromptList(self._read(settings, held_out=False), settings.seed)
        self.held_out = PromptList(self._read(settings, held_out=True) if settings.eval_data else ())
        rows = [*self.train.rows, *self.held_out.rows]
        self.longest, digest = max(len(row.ids) for row in rows), hashlib.sha256()
        for row in rows:
            digest.update(json.dumps([row.ids, row.reference, row.columns], default=str).encode())
        self.fingerprint = digest.hexdigest()
        self.source_prints, tokenizer = [self.fingerprint], policy.own_tokenizer
        self.date = tokenizer.date.isoformat() if tokenizer.reads_date else None
        self.has_text = any(row.shown is not None for row in rows)

    def _read(self, settings: Settings, held_out: bool) -> list[Prompt]:
        flag, tally, rows = "--eval-data" if held_out else "--data", Tally(), list[Prompt]()
        files = find_files(settings.eval_data if held_out else settings.data, tally)
        prompts = Prompts(self.policy, settings, files, None, trains=not held_out)
        reader, compares = prompts.reader(tally), all(name in BUILT_IN for name in settings.reward)
        for number, example in enumerate(reader, 1):
            if number > MOST_PROMPTS:
                raise InputError(f"{flag} holds more than {MOST_PROMPTS:,} prompts.", "Give a part of them.")
            prompt = prompts.encode(number, example)
            if compares and prompt.reference is None:
                raise example.place.error(
                    f"--reward {settings.reward[0]} needs the row's own answer. Name it with --completion-column."
                )
            rows.append(replace(prompt, columns=reader.row) if isinstance(reader.row, dict) else prompt)
        if not rows:
            raise InputError(
                f"{flag} holds no prompts.", " ".join(tally.lines()) or "Name files that hold some."
            )
        self.paths += files
        self.sources |= reader.digests
        title = "Held-out data" if held_out else "Data"
        self._lines.append(f"{title}: {counted(len(rows), 'prompt')}, from {counted(len(files), 'file')}")
        self._lines += [f"  {line}" for line in tally.lines()]
        return rows

    def hold_out(self, share: float) -> None:
        """Whatever the seed. Rows with the same prompt stay together."""
        rows = self.train.rows
        distinct = list(dict.fromkeys(tuple(row.ids) for row in rows))
        count = min(round(share * len(distinct)), len(distinct) - 1)
        held = {distinct[index] for index in permutation(len(distinct), 0, 0)[:count]}
        self.train = replace(self.train, rows=[row for row in rows if tuple(row.ids) not in held])
        self.held_out = PromptList([row for row in rows if tuple(row.ids) in held])

    def epochs_after(self, sequences: int) -> dict[str, float]:
        return {self.fingerprint: sequences / len(self.train)}

    def describe(self, sequences: int | None = None) -> list[str]:
        return [
            *self._lines,
            f"Training: {counted(len(self.train), 'prompt')}; held out: {len(self.held_out):,}; the longest has "
            f"{counted(self.longest, 'token')}",
        ]
