"""The sequences of one side of the split, packed and read on demand."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from hpcopt.config.groups.data import DataConfig
from hpcopt.data.batches.packing import Numbers, Packing, Piece
from hpcopt.data.batches.shuffle import permutation, shuffled
from hpcopt.data.batches.split import Split
from hpcopt.data.batches.stored_index import reading_index
from hpcopt.data.batches.windows import Counts, Windows, pack, rows_a_window, stretches_of
from hpcopt.data.tokens.token_file import TokenFile
from hpcopt.integers import ceil_div
from hpcopt.layout.batch import NO_TARGET, TokenSequence

KEPT_WINDOWS = 16


@dataclass(frozen=True)
class Derived:
    """Sequences that a function makes of others."""

    count: int
    read: Callable[[int], TokenSequence]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> TokenSequence:
        return self.read(index)


class Side(ABC):
    """`len` is the sequences of an epoch. With a seed, they run on through shuffled epochs."""

    counts: Counts

    def __init__(self, file: TokenFile, settings: DataConfig, split: Split | None, seed: int | None) -> None:
        self._file, self._settings, self._split, self._seed = file, settings, split, seed
        self.reference: NDArray[np.float32] | None = None
        """The objective's reference log-probabilities, in the order of `unshuffled`."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def unshuffled(self, index: int) -> TokenSequence: ...

    def __getitem__(self, index: int) -> TokenSequence:
        index, count = int(index), len(self)
        if self._seed is not None and index >= 0:
            index = shuffled(index % count, count, self._seed, index // count)
        sequence = self.unshuffled(index)
        return sequence if self.reference is None else replace(sequence, reference=self.reference[index])


class Sequences(Side):
    def __init__(
        self, file: TokenFile, settings: DataConfig, windows: Windows, split: Split | None, seed: int | None
    ) -> None:
        super().__init__(file, settings, split, seed)
        self._windows, self.counts = windows, windows.counts
        with reading_index(windows):
            self._count = int(windows.ends[-1])
        self._window = lru_cache(KEPT_WINDOWS)(self._pack)

    def __len__(self) -> int:
        return self._count

    def unshuffled(self, index: int) -> TokenSequence:
        if not 0 <= index < self._count:
            raise IndexError(index)
        with reading_index(self._windows):
            window, from_end = self._windows.find(index)
            packing = self._window(window)
        return read_pieces(self._file, packing[len(packing) - from_end])

    def unpacked_lengths(self, first: int, count: int) -> Numbers:
        """Of so many shuffled sequences in a row, under --no-pack."""
        epoch, first = divmod(first, len(self))
        epochs = range(epoch, epoch + ceil_div(first + count, len(self)))
        order = np.concatenate([permutation(len(self), self._settings.seed, epoch) for epoch in epochs])
        return np.asarray(self._unpacked_lengths[order[first : first + count]], np.int64)

    @cached_property
    def _unpacked_lengths(self) -> NDArray[np.int32]:
        packings = map(self._pack, range(len(self._windows.ends)))
        return np.concatenate([packing.unpacked_lengths() for packing in packings], dtype=np.int32)

    def _pack(self, window: int) -> Packing:
        settings, windows = self._settings, self._windows
        if windows.stretches is not None:
            return pack(windows.stretches[slice(*windows.firsts[window : window + 2])].T, settings)
        step = rows_a_window(self._file.contents, settings)
        rows = self._file.rows(window * step, (window + 1) * step)
        held = self._split.held(window * step, rows) if self._split else 0
        return pack(stretches_of(rows, 0, rows["length"] - held, settings.seq_len), settings)


def read_pieces(file: TokenFile, pieces: list[Piece]) -> TokenSequence:
    edges = np.cumsum([0, *(piece.length for piece in pieces)], dtype=np.int32)
    tokens = np.empty(edges[-1], np.int32)
    targets = np.full(edges[-1], NO_TARGET, np.int32)
    parts = file.read_ranges((start, min(start + size + 1, limit)) for start, size, limit in pieces)
    for (_, length, _), (ids, labels), at in zip(pieces, parts, edges.tolist(), strict=False):
        tokens[at : at + length] = ids[:length]
        targets[at : at + len(labels) - 1] = labels[1:]
    return TokenSequence(tokens, targets, edges)
