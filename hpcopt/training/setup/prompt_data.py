"""The data of an objective that samples. Rewards read whole rows, so there is no token file."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from hpcopt.config.settings import Settings
from hpcopt.data.batches.corpus import RunData, TokenSequences
from hpcopt.data.batches.shuffle import permutation, shuffled
from hpcopt.data.read.examples import Preferred, Tally
from hpcopt.data.read.reader import ExampleReader
from hpcopt.data.read.sources import find_files
from hpcopt.data.rewards import BUILT_IN
from hpcopt.data.tokens.token_file import is_prepared
from hpcopt.errors import InputError
from hpcopt.inference.prompts import Policy, Prompt, Prompts
from hpcopt.layout.batch import NO_TARGET, MarkedAnswer, TokenSequence
from hpcopt.layout.buffers import counted
from hpcopt.plan.search.data_defaults import HELD_OUT_PROMPTS
from hpcopt.store.hf.source import ModelSource
from hpcopt.store.start import tokenizer_for

MOST_PROMPTS = 200_000
"""Every rank holds them all, which no plan counts."""
_SEARCHED_SEQUENCES = 4096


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


class Task(NamedTuple):
    policy: Policy
    prompts: Sequence[Prompt]
    """The held-out ones."""


def _encoded(prompts: Prompts, reader: ExampleReader) -> Iterator[Prompt]:
    wanted = (example.chosen if isinstance(example, Preferred) else example for example in reader)
    for number, example in enumerate(filter(None, wanted), 1):
        prompt = prompts.encode(number, example)
        yield replace(prompt, columns=reader.row) if isinstance(reader.row, dict) else prompt


def _scorable(prompt: Prompt, settings: Settings) -> Prompt:
    if settings.reward and set(settings.reward) <= set(BUILT_IN) and prompt.reference is None:
        raise prompt.place.error(
            f"--reward {settings.reward[0]} needs the row's own answer. Name it with --completion-column."
        )
    return prompt


def _split_off(prompts: Iterator[Prompt], held_out: TokenSequences) -> Iterator[Prompt]:
    """Those that a held-out example starts with. A token file does not know which rows it was made from."""
    sequences = (held_out[index] for index in range(min(len(held_out), _SEARCHED_SEQUENCES)))
    good = (each for each in sequences if not isinstance(each, MarkedAnswer) or each.is_good)
    examples = sorted(s.tokens[a:b].tolist() for s in good for a, b in pairwise(s.edges))
    for prompt in takewhile(lambda _: examples, prompts):
        place = bisect_left(examples, prompt.ids)
        if place < len(examples) and examples[place][: len(prompt.ids)] == prompt.ids:
            del examples[place]
            yield prompt


def held_out_task(source: ModelSource, settings: Settings, data: RunData) -> Task:
    """For a run that does not train on prompts. Rewards need their text and columns, so the files are read again."""
    policy, found = Policy(source.name, source.spec, tokenizer_for(source, settings)), list[Prompt]()
    policy.own_tokenizer.keep_date(data.date)
    files = find_files(settings.eval_data or settings.data, Tally())
    if files and len(data.held_out) and not is_prepared(files[0]):
        prompts = Prompts(policy, settings, files, None, reads_all=True, trains=not settings.eval_data)
        rows = (row for row in _encoded(prompts, prompts.reader(Tally())) if len(row.ids) < settings.seq_len)
        held = rows if settings.eval_data else islice(_split_off(rows, data.held_out), HELD_OUT_PROMPTS)
        found = [_scorable(row, settings) for row in islice(held, MOST_PROMPTS)]
    if not found:
        raise InputError(
            "--reward scores answers to held-out prompts, and this run has none that are shorter than --seq-len.",
            "Name rows with prompts, not a token file, in --eval-data.",
        )
    return Task(policy, found)


class PromptData(RunData):
    train: PromptList
    held_out: PromptList

    def __init__(self, policy: Policy, settings: Settings) -> None:
        if settings.objective == "grpo" and not (settings.data and settings.reward):
            raise InputError("--objective grpo needs prompts and a reward.", "Give --data and --reward.")
        if not settings.data:
            raise InputError("--on-policy needs prompts.", "Give --data.")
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
        reader = prompts.reader(tally)
        for prompt in _encoded(prompts, reader):
            if len(rows) == MOST_PROMPTS:
                raise InputError(f"{flag} holds more than {MOST_PROMPTS:,} prompts.", "Give a part of them.")
            rows.append(_scorable(prompt, settings))
        if not rows:
            remedy = " ".join(tally.lines()) or "Name files that hold some."
            raise InputError(f"{flag} holds no prompts.", remedy)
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
