"""Decides which stretches of rows share a sequence. It sees lengths only."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


class Piece(NamedTuple):
    """A range of the token file, within one row."""

    start: int
    length: int
    limit: int
    """Where the tokens end that it may have as targets."""


class _Pattern(NamedTuple):
    """Lengths that fill a sequence together, and the number of sequences filled so."""

    times: int
    takes: list[tuple[int, int, int]]
    """For each length: the length, the pieces of it a sequence, and those that earlier patterns took."""


class Packing:
    """A long stretch fills whole sequences; what is left of each is packed, the longest first."""

    def __init__(self, stretches: Numbers, seq_len: int, pack: bool) -> None:
        """`stretches` is [3, n], with the fields of a `Piece`."""
        self._starts, lengths, self._limits = stretches
        self._seq_len = seq_len
        whole, rest = np.divmod(lengths, seq_len)
        # A last token by itself predicts nothing, and is already the target of the piece before it.
        rest[(rest == 1) & (whole > 0) & (self._starts + lengths == self._limits)] = 0
        self._whole, self._rest = whole, rest
        self._whole_count = int(whole.sum())
        self._patterns = _patterns(rest[rest > 0], seq_len, pack)
        self._pattern_starts = [0, *accumulate(pattern.times for pattern in self._patterns)]
        self.tokens = self._whole_count * seq_len + int(rest.sum())

    def __len__(self) -> int:
        return self._whole_count + self._pattern_starts[-1]

    def __getitem__(self, index: int) -> list[Piece]:
        if index < self._whole_count:
            ends = np.cumsum(self._whole)
            row = int(np.searchsorted(ends, index, "right"))
            return [self._piece(row, index - int(ends[row] - self._whole[row]), self._seq_len)]
        index -= self._whole_count
        which = bisect_right(self._pattern_starts, index) - 1
        repeat = index - self._pattern_starts[which]
        rows: list[int] = []
        for length, each, taken in self._patterns[which].takes:
            first = int(np.searchsorted(self._rest, length, sorter=self._by_length)) + taken + repeat * each
            rows += self._by_length[first : first + each].tolist()
        return [self._piece(row, int(self._whole[row]), int(self._rest[row])) for row in sorted(rows)]

    def unpacked_lengths(self) -> Numbers:
        """Of all sequences, where each has one piece."""
        rests = np.sort(self._rest[self._rest > 0])
        return np.concatenate([np.full(self._whole_count, self._seq_len), rests])

    @cached_property
    def _by_length(self) -> NDArray[np.intp]:
        return np.argsort(self._rest, kind="stable")

    def _piece(self, row: int, number: int, length: int) -> Piece:
        start = int(self._starts[row]) + number * self._seq_len
        return Piece(start, length, int(self._limits[row]))


def _patterns(pieces: Numbers, seq_len: int, pack: bool) -> list[_Pattern]:
    """First-fit decreasing on the counts of each length, so that many equal pieces cost no more than one."""
    lengths, counts = (values.tolist() for values in np.unique(pieces, return_counts=True))
    total = dict(zip(lengths, counts, strict=True))
    if not pack:
        return [_Pattern(count, [(length, 1, 0)]) for length, count in total.items()]
    left, patterns = dict(total), []
    while lengths:
        takes, room, below, times = [], seq_len, len(lengths), len(pieces)
        while below := bisect_right(lengths, room, 0, below):
            below -= 1
            length = lengths[below]
            each = min(left[length], room // length)
            takes.append((length, each, total[length] - left[length]))
            room -= each * length
            times = min(times, left[length] // each)
        for length, each, _ in takes:
            left[length] -= times * each
            if not left[length]:
                del lengths[bisect_right(lengths, length) - 1]
        patterns.append(_Pattern(times, takes))
    return patterns
