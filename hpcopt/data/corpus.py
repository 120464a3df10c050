"""The training and held-out sequences of a run. Every rank opens the same ones by itself."""

import hashlib
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hpcopt.config.settings import DataConfig
from hpcopt.data.pairs import Pairs
from hpcopt.data.sequences import Counts, Sequences
from hpcopt.data.split import Split
from hpcopt.data.token_file import TokenFile
from hpcopt.errors import InputError
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.buffers import counted

Side = Sequences | Pairs


class TokenSequences(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> TokenSequence: ...


def open_corpus(settings: DataConfig, vocab: int, tokens: Path, eval_tokens: Path | None = None) -> "Corpus":
    with ExitStack() as stack:
        files = [stack.enter_context(closing(TokenFile(path))) for path in (tokens, eval_tokens) if path]
        for file in files:
            _check_vocabulary(file, vocab)
            _check_objective(file, settings)
        corpus = Corpus(settings, files)
        stack.pop_all()
        return corpus


class Corpus:
    def __init__(self, settings: DataConfig, files: list[TokenFile]) -> None:
        """`files` is the training data and, if there is one, the file of held-out data."""
        self._settings = settings
        self._files = files
        self.train, self._held_out = _two_files(settings, *files) if files[1:] else _split(settings, files[0])
        self.held_out: TokenSequences = self._held_out or ()
        prints = " ".join(file.contents.fingerprint for file in files)
        self.fingerprint = hashlib.sha256(prints.encode()).hexdigest()
        self.date = next((file.contents.date for file in files if file.contents.date), None)
        self.sources = {name: digest for file in files for name, digest in file.contents.sources.items()}
        self.pairs = [side for side in (self.train, self._held_out) if isinstance(side, Pairs)]
        self.reference: NDArray[np.float32] | None = None

    def set_reference(self, reference: NDArray[np.float32]) -> None:
        """[pairs, 2], for the training pairs and then the held-out ones."""
        self.reference, parts = reference, np.split(reference, [len(self.train)])
        for side, part in zip(self.pairs, parts, strict=False):
            side.reference = part

    def describe(self) -> list[str]:
        files = [line for index in range(len(self._files)) for line in self.describe_file(index)]
        return files + self._describe_side("Training", self.train) + self.describe_held_out()

    def describe_file(self, index: int) -> list[str]:
        contents = self._files[index].contents
        origin = counted(len(contents.sources), "file") if contents.sources else "the built-in text"
        sizes = map(counted, (contents.rows, contents.tokens, contents.targets), ("row", "token", "target"))
        title = "Held-out data" if index else "Data"
        return [f"{title}: {', '.join(sizes)}, from {origin}", *(f"  {note}" for note in contents.notes)]

    def describe_held_out(self) -> list[str]:
        if self._held_out:
            return self._describe_side("Held out", self._held_out)
        reason = " (too little data; give --eval-data or a larger --val-split)"
        return ["Held out: nothing" + (reason if self._settings.val_split else "")]

    def _describe_side(self, title: str, side: Side) -> list[str]:
        counts, seq_len = side.counts, self._settings.seq_len
        full = counts.tokens / len(side) / seq_len
        held = f"{counted(len(side), 'sequence')} of up to {seq_len:,} ({full:.0%} full)"
        held = counted(len(side), "pair") if self.pairs else held
        summary = f"{title}: {counted(counts.tokens, 'token')} of {counted(counts.rows, 'row')} in {held}"
        return [summary, *(f"  {line}" for line in _losses(counts, seq_len))]

    def close(self) -> None:
        for file in self._files:
            file.close()


def _losses(counts: Counts, seq_len: int) -> list[str]:
    lines = {
        "long rows that run on into further sequences": counts.run_on,
        f"rows cut to --seq-len {seq_len}": counts.cut,
        "tokens cut off": counts.tokens_cut_off,
        "cut rows with no target left": counts.targets_all_cut_off,
        "rows without a target": counts.without_target,
    }
    return [f"{what}: {count:,}" for what, count in lines.items() if count]


def _two_files(settings: DataConfig, train: TokenFile, held_out: TokenFile) -> tuple[Side, Side | None]:
    kind = Pairs if settings.in_pairs else Sequences
    sides = kind(train, settings, "train", None), kind(held_out, settings, "held_out", None)
    return _with_targets(sides[0], "--data", settings), _with_targets(sides[1], "--eval-data", settings)


def _split(settings: DataConfig, file: TokenFile) -> tuple[Side, Side | None]:
    """Nothing is held out if that would leave either side without a target."""
    kind = Pairs if settings.in_pairs else Sequences
    if settings.val_split:
        split = Split(file.contents, settings)
        held_out = kind(file, settings, "held_out", split)
        if held_out.counts.has_targets:
            train = kind(file, settings, "train", split)
            if train.counts.has_targets:
                return train, held_out
    return _with_targets(kind(file, settings, "train", None), "--data", settings), None


def _with_targets(side: Side, flag: str, settings: DataConfig) -> Side:
    if not side.counts.has_targets:
        raise InputError(
            f"No row of {flag} has a target within its first {settings.seq_len:,} tokens: the prompts fill "
            "the sequences. Raise --seq-len."
        )
    return side


def _check_objective(file: TokenFile, settings: DataConfig) -> None:
    if file.contents.pairs != settings.in_pairs:
        raise InputError(
            f"{file.path} was prepared for --objective {'dpo' if file.contents.pairs else 'sft'}.",
            f"Use that, or prepare the data again with --objective {settings.objective}.",
        )


def _check_vocabulary(file: TokenFile, vocab: int) -> None:
    contents = file.contents
    if contents.largest_id >= vocab:
        raise InputError(
            f"{contents.largest_id_place}: token id {contents.largest_id} is outside the model's vocabulary "
            f"of {vocab}. Use the tokenizer that belongs to this model, or add --grow-vocab."
        )
