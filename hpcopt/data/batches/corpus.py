"""The training and held-out sequences of a run. Every rank opens the same ones by itself."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from hpcopt.config.groups.base import known
from hpcopt.config.groups.data import DataConfig
from hpcopt.config.settings import Settings
from hpcopt.data.batches.mixture import Mixture, one_after_another
from hpcopt.data.batches.pairs import MarkedAnswers, Pairs
from hpcopt.data.batches.sequences import Sequences, Side
from hpcopt.data.batches.split import Split
from hpcopt.data.batches.stored_index import is_stored, open_index, places_of, store_index
from hpcopt.data.batches.windows import ROWS_A_READ
from hpcopt.data.team import Team
from hpcopt.data.tokens.token_file import OPEN_PARTS, TokenFile, contents_at
from hpcopt.data.tokens.token_format import READ_AS_NOW, Contents
from hpcopt.errors import InputError
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.buffers import counted

QUICK_ROWS = 1 << 22


class TokenSequences(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> TokenSequence: ...


TokenPaths = Path | Sequence[Path]
"""With --data-weights, one for each source."""


def _listed(tokens: TokenPaths, eval_tokens: Path | None) -> list[Path]:
    return [*([tokens] if isinstance(tokens, Path) else tokens), *filter(None, [eval_tokens])]


def _open_files(paths: list[Path], settings: DataConfig, vocab: int, stack: ExitStack) -> list[TokenFile]:
    each = max(1, OPEN_PARTS // len(paths))
    files = [stack.enter_context(closing(TokenFile(path, vocab, each))) for path in paths]
    for file in files:
        contents = file.contents
        if contents.largest_id >= vocab:
            raise InputError(
                f"{contents.largest_id_place}: token id {contents.largest_id} is outside the model's vocabulary "
                f"of {vocab}. Use the tokenizer that belongs to this model, or add --grow-vocab."
            )
        if not contents.suits(settings):
            raise InputError(
                f"{file.path} was prepared for --objective {contents.objective}.",
                f"Use that, or prepare the data again with --objective {settings.objective}.",
            )
    return files


def index_corpus(
    team: Team,
    settings: DataConfig,
    vocab: int,
    tokens: TokenPaths,
    eval_tokens: Path | None = None,
    spare: Path | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> None:
    """Collective. Spares `open_corpus` its pass over the rows, now and at every later start."""
    with ExitStack() as stack:
        with team.agreed():
            files = _open_files(_listed(tokens, eval_tokens), settings, vocab, stack)
        for file in () if settings.in_pairs else files:
            store_index(file, settings, bool(settings.val_split) and not eval_tokens, team, spare, say)


def opens_quickly(settings: DataConfig, path: Path) -> bool:
    """Whether one process would take no more than seconds."""
    with closing(TokenFile(path)) as file:
        splits = bool(settings.val_split) and not settings.eval_data
        return file.contents.rows <= QUICK_ROWS or is_stored(places_of(file, settings, splits, None))


def open_corpus(
    settings: DataConfig,
    vocab: int,
    tokens: TokenPaths,
    eval_tokens: Path | None = None,
    spare: Path | None = None,
) -> "Corpus":
    """`spare` is a folder for the indexes that cannot lie beside their token files."""
    with ExitStack() as stack:
        files = _open_files(_listed(tokens, eval_tokens), settings, vocab, stack)
        return Corpus(settings, files, eval_tokens is not None, spare, stack)


def contents_of(tokens: TokenPaths) -> list[Contents]:
    return [contents_at(path) for path in _listed(tokens, None)]


def longest_row(tokens: TokenPaths, eval_tokens: Path | None = None, *, with_text: bool = True) -> int:
    """Without `with_text`, of the rows that --seq-len would cut: plain text runs on into further sequences."""
    longest = 0
    for path in _listed(tokens, eval_tokens):
        with closing(TokenFile(path)) as file:
            for first in range(0, file.contents.rows, ROWS_A_READ):
                rows = file.rows(first, first + ROWS_A_READ)
                lengths = rows["length"] if with_text else rows["length"][rows["runs_on"] == 0]
                longest = max(longest, int(lengths.max(initial=0)))
    return longest


def without_cuts(settings: Settings, tokens: TokenPaths) -> Settings:
    """A --seq-len that nobody gave grows to the longest row, as far as the model allows."""
    if "seq_len" in settings.given:
        return settings
    longest = min(longest_row(tokens, with_text=settings.in_pairs), known(settings.facts.max_positions))
    return settings.restating(seq_len=max(settings.seq_len, longest))


class RunData(ABC):
    """What a run needs of its data."""

    train: TokenSequences
    held_out: TokenSequences
    held_out_by_source: Mapping[int, TokenSequences] = {}
    """Empty unless it is split off several sources."""
    mixture: Mixture | None = None
    reference: NDArray[np.float32] | None = None
    paths: list[Path]
    sources: dict[str, str]
    source_prints: list[str]
    fingerprint: str
    date: str | None

    @abstractmethod
    def epochs_after(self, sequences: int) -> dict[str, float]:
        """Of each source, by its fingerprint."""

    @abstractmethod
    def describe(self, sequences: int | None = None) -> list[str]:
        """`sequences` are those of the whole run."""


class Corpus(RunData):
    def __init__(
        self,
        settings: DataConfig,
        files: list[TokenFile],
        has_eval: bool,
        spare: Path | None,
        stack: ExitStack,
    ) -> None:
        """`files` are the sources and, with `has_eval`, the held-out data. It takes over what `stack` must close."""
        self._settings, self._files, self._has_eval = settings, files, has_eval
        self.paths = [file.path for file in files]
        self._spare, self._stack = spare, stack
        splits, count = bool(settings.val_split) and not has_eval, len(files) - has_eval
        self._sides = [self._open_sides(file, splits, settings.seed) for file in files[:count]]
        for number, (train, _) in enumerate(self._sides):
            _check_targets(train, self._name(number) if count > 1 else "--data", settings)
        self._held_out = [held_out for _, held_out in self._sides]
        if has_eval:
            whole = self._open_sides(files[-1], False, None)[0]
            _check_targets(whole, "--eval-data", settings)
            self._held_out = [whole]
        self.train, self.held_out = self._sides[0][0], self._held_out[0] or ()
        if count > 1:
            sources = [cast(Sequences, train) for train, _ in self._sides]
            self.mixture = self.train = Mixture(sources, settings.data_weights, not settings.no_pack)
            if splits:
                self.held_out_by_source = {n: side for n, side in enumerate(self._held_out) if side}
                self.held_out = one_after_another([side for side in self._held_out if side])
        prints = [file.contents.fingerprint for file in files]
        self.source_prints = prints[:count]
        for number, source in enumerate(self.source_prints):
            if (first := self.source_prints.index(source)) < number:
                raise InputError(
                    f"{self._name(first)} and {self._name(number)} hold the same tokens.",
                    "Name one, with the sum of their weights.",
                )
        if count > 1 and splits:
            self._check_apart()
        self.fingerprint = hashlib.sha256(" ".join(prints).encode()).hexdigest()
        self.date = next((file.contents.date for file in files if file.contents.date), None)
        self.sources = {name: digest for file in files for name, digest in file.contents.sources.items()}
        self.sides = [side for side in (self.train, self.held_out) if isinstance(side, Side)]
        """The training sequences and then the held-out ones, unless they are a mixture."""
        self._stack = stack.pop_all()

    def _open_sides(self, file: TokenFile, splits: bool, seed: int | None) -> tuple[Side, Side | None]:
        """What is left of the file, shuffled if there is a seed, and what is held out of it."""
        settings = self._settings
        split = Split(file.contents, settings) if splits else None
        if not settings.in_pairs:
            left, held = open_index(file, settings, splits, self._spare, self._stack)
            sequences = Sequences(file, settings, left, split if held else None, seed)
            return sequences, Sequences(file, settings, held, None, None) if held else None
        kind = MarkedAnswers if settings.is_marked else Pairs
        if split:
            train = kind(file, settings, split, seed, held_out=False)
            held_out = kind(file, settings, split, None, held_out=True)
            if train.counts.has_targets and held_out.counts.has_targets:
                return train, held_out
        return kind(file, settings, None, seed, held_out=False), None

    @property
    def cut_rows(self) -> int:
        """Trained or held out, of every source."""
        sides = [*(train for train, _ in self._sides), *self._held_out]
        return sum(side.counts.cut for side in sides if side)

    def _check_apart(self) -> None:
        """Sources of text were given each file once, but token files were prepared without knowing of each other."""
        if all(file.format_version < READ_AS_NOW for file in self._files):
            return  # Stored runs on these go on.
        owners: dict[tuple[str, str], int] = {}
        for number, file in enumerate(self._files):
            for source in file.contents.sources.items():
                if (first := owners.setdefault(source, number)) < number:
                    raise InputError(
                        f"{self._name(first)} and {self._name(number)} both hold {source[0]}, so one would train "
                        "rows that the other holds out.",
                        "Prepare them in one command with --data-weights, or give --eval-data or --val-split 0.",
                    )

    def _name(self, source: int) -> str:
        return self._settings.data[source]

    def epochs_after(self, sequences: int) -> dict[str, float]:
        places = self.mixture.places(sequences) if self.mixture else [sequences]
        sources = zip(self.source_prints, places, self._sides, strict=True)
        return {source: place / len(train) for source, place, (train, _) in sources}

    def places_at(self, epochs: Mapping[str, float]) -> list[int]:
        """The inverse, for sources that may be packed otherwise now. A new one stands at its start."""
        sources = zip(self.source_prints, self._sides, strict=True)
        return [round(epochs.get(source, 0) * len(train)) for source, (train, _) in sources]

    def set_reference(self, reference: NDArray[np.float32]) -> None:
        """A row for each sequence of `sides`."""
        self.reference, parts = reference, np.split(reference, [len(self.train)])
        for side, part in zip(self.sides, parts, strict=False):
            side.reference = part

    def describe(self, sequences: int | None = None) -> list[str]:
        if not self.mixture:
            files = self.describe_data() + (self.describe_eval_data() if self._has_eval else [])
            return files + self._describe_side("Training", self._sides[0][0]) + self.describe_held_out()
        lines, weights = [], self._settings.data_weights
        for number, (train, _) in enumerate(self._sides):
            lines += self._describe_source(number)
            lines += [f"  {line}" for line in self._describe_side("Training", train)]
        lines += self.describe_eval_data() if self._has_eval else []
        lines += self.describe_held_out()
        sequences = len(self.mixture) if sequences is None else sequences
        lines.append(f"Mixture: {counted(sequences, 'sequence')}")
        for number, taken in enumerate(self.mixture.expected_places(sequences)):
            share, epochs = weights[number] / sum(weights), taken / len(self._sides[number][0])
            lines.append(
                f"  source {number}: {share:.1%} of the tokens, {epochs:.3g} epochs of {self._name(number)}"
            )
        return lines

    def describe_data(self) -> list[str]:
        if not self.mixture:
            return _describe_file("Data", self._files[0])
        return [line for number in range(len(self._sides)) for line in self._describe_source(number)]

    def _describe_source(self, number: int) -> list[str]:
        return _describe_file(f"Source {number}, {self._name(number)}", self._files[number])

    def describe_eval_data(self) -> list[str]:
        return _describe_file("Held-out data", self._files[-1])

    def describe_held_out(self) -> list[str]:
        lines, reason = [], " (too little data; give --eval-data or a larger --val-split)"
        for number, side in enumerate(self._held_out if self.held_out_by_source else self._held_out[:1]):
            title = f"Held out of source {number}" if self.held_out_by_source else "Held out"
            nothing = f"{title}: nothing" + (reason if self._settings.val_split else "")
            lines += self._describe_side(title, side) if side else [nothing]
        return lines

    def _describe_side(self, title: str, side: Side) -> list[str]:
        counts, seq_len, in_pairs = side.counts, self._settings.seq_len, self._settings.in_pairs
        full = counts.tokens / len(side) / seq_len
        if in_pairs:
            held = counted(len(side), self._settings.batch_entry)
        else:
            sequences = f"{counted(len(side), 'sequence')} of up to {seq_len:,} ({full:.0%} full)"
            held = f"{counted(counts.rows, 'row')} in {sequences}"
        held += f", {side.good:,} of them good" if isinstance(side, MarkedAnswers) else ""
        rows = "answers" if in_pairs else "rows"
        losses = {
            "long rows that run on into further sequences": counts.run_on,
            f"{rows} cut to --seq-len {seq_len}": counts.cut,
            "tokens cut off": counts.tokens_cut_off,
            f"cut {rows} with no target left": counts.targets_all_cut_off,
            f"{rows} without a target": counts.without_target,
        }
        summary = f"{title}: {counted(counts.tokens, 'token')} of {held}"
        return [summary, *(f"  {what}: {count:,}" for what, count in losses.items() if count)]

    def close(self) -> None:
        self._stack.close()


def _describe_file(title: str, file: TokenFile) -> list[str]:
    contents = file.contents
    origin = counted(len(contents.sources), "file") if contents.sources else "the built-in text"
    rows = counted(contents.rows // 2 if contents.pairs else contents.rows, contents.entry)
    sizes = rows, counted(contents.tokens, "token"), counted(contents.targets, "target")
    return [f"{title}: {', '.join(sizes)}, from {origin}", *(f"  {note}" for note in contents.notes)]


def _check_targets(side: Side, flag: str, settings: DataConfig) -> None:
    if not side.counts.has_targets:
        raise InputError(
            f"No row of {flag} has a target within its first {settings.seq_len:,} tokens: the prompts fill "
            "the sequences. Raise --seq-len."
        )
