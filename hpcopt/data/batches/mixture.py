"""Mixes the sequences of several sources. Each is packed first, so its share of the tokens cannot drift."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, zip_longest

import numpy as np

from hpcopt.data.batches.packing import Numbers
from hpcopt.data.batches.sequences import Derived, Sequences, Side
from hpcopt.layout.batch import TokenSequence

MOST_TO_COUNT = 1 << 22
"""Unpacked sequences, of which every rank holds the lengths."""


class Mixture:
    """Which source stands at a position follows from the position alone, so any rank can ask for any.

    The sources are halved again and again, and each half gets the rounded share of the positions so far. So in any
    stretch of positions, a source is off its share by less than one sequence for each halving.

    Unpacked sequences differ too much in length for that. Their tokens are counted, and the source that is furthest
    behind its share comes next.
    """

    def __init__(self, sources: Sequence[Sequences], weights: Sequence[float], packed: bool = True) -> None:
        self.sources, self._weights = sources, weights
        # A source whose sequences are less full needs more of them for its tokens.
        rates = [Fraction(w) * len(s) / s.counts.tokens for s, w in zip(sources, weights, strict=True)]
        # As whole numbers, since reducing the fractions of hundreds of sources takes long.
        scale = math.lcm(*(rate.denominator for rate in rates))
        self._sums = list(accumulate((int(rate * scale) for rate in rates), initial=0))
        self._count = sum(len(source) for source, weight in zip(sources, weights, strict=True) if weight)
        self._counts_tokens = not packed and self._count <= MOST_TO_COUNT
        self.offsets = [0] * (len(sources) + 1) if self._counts_tokens else []
        """Added to the place in each source. A branch sets them, since its weights may be other than its parent's.

        One more entry is the position from which tokens are counted. A stored run without it keeps its order.
        """
        self._counted: tuple[list[int], Numbers, Numbers] | None = None

    def __len__(self) -> int:
        """An epoch has as many sequences as the sources have together."""
        return self._count

    def __getitem__(self, index: int) -> TokenSequence:
        source, position = self.locate(int(index))
        return self.sources[source][max(0, position + (self.offsets[source] if self.offsets else 0))]

    def places(self, count: int) -> list[int]:
        """Where each source stands after `count` positions."""
        if self._is_counted:
            count = max(0, count - self.offsets[-1])
            taken = np.bincount(self._by_tokens(count)[0][:count], minlength=len(self.sources))
            return list((taken + self.offsets[:-1]).tolist())
        return self.expected_places(count)

    def expected_places(self, count: int) -> list[int]:
        """As `places`, but without counting tokens."""
        offsets, start = (self.offsets[:-1], self.offsets[-1]) if self._is_counted else (self.offsets, 0)
        return [sum(both) for both in zip_longest(self.taken(count - start), offsets, fillvalue=0)]

    def offsets_for(self, count: int, places: Sequence[int]) -> list[int]:
        """A branch that changes nothing keeps its parent's order."""
        if self._counts_tokens and self.places(count) == places:
            return self.offsets
        if self._counts_tokens and self.taken(count) != places:
            return [*places, count]
        return [place - taken for place, taken in zip(places, self.taken(count), strict=True)]

    @property
    def _is_counted(self) -> bool:
        return len(self.offsets) > len(self.sources)

    def _by_tokens(self, count: int) -> tuple[Numbers, Numbers]:
        """`locate` for at least `count` positions. Sequences go by the tokens before their middle, over the weight."""
        ahead = max(count, 2048)
        while not self._counted or self._counted[0] != self.offsets or len(self._counted[1]) < count:
            ahead, due = 2 * ahead, {}
            for number, taken in enumerate(self.taken(ahead)):
                if weight := self._weights[number] / max(self._weights):
                    lengths = self.sources[number].unpacked_lengths(self.offsets[number], taken + 16)
                    due[number] = (np.cumsum(lengths) - lengths / 2) / weight
            times = np.concatenate(list(due.values()))
            complete = np.count_nonzero(times <= min(own[-1] for own in due.values()))
            order = np.argsort(times, kind="stable")[:complete]
            sources = np.repeat(list(due), list(map(len, due.values())))
            before = np.concatenate([np.arange(len(own)) for own in due.values()])
            self._counted = list(self.offsets), sources[order], before[order]
        return self._counted[1:]

    def locate(self, position: int) -> tuple[int, int]:
        """The source, and how many sequences were taken from it before."""
        if self._is_counted:
            position = max(0, position - self.offsets[-1])
            sources, taken = self._by_tokens(position + 1)
            return int(sources[position]), int(taken[position])
        first, last = 0, len(self.sources)
        while last - first > 1:
            middle, before = (first + last) // 2, self._in_first_half(first, last, position)
            if self._in_first_half(first, last, position + 1) > before:
                last, position = middle, before
            else:
                first, position = middle, position - before
        return first, position

    def taken(self, count: int) -> list[int]:
        """From each source, by the first `count` positions."""

        def divided(first: int, last: int, count: int) -> list[int]:
            if last - first == 1 or not count:
                return [count] * (last - first)
            middle, half = (first + last) // 2, self._in_first_half(first, last, count)
            return divided(first, middle, half) + divided(middle, last, count - half)

        return divided(0, len(self.sources), count)

    def _in_first_half(self, first: int, last: int, count: int) -> int:
        half, both = (self._sums[end] - self._sums[first] for end in ((first + last) // 2, last))
        return (2 * count * half + both) // (2 * both)


def one_after_another(sources: Sequence[Side]) -> Derived:
    firsts = list(accumulate(map(len, sources), initial=0))

    def read(index: int) -> TokenSequence:
        source = bisect_right(firsts, index) - 1
        return sources[source][index - firsts[source]]

    return Derived(firsts[-1], read)
