"""The ranks that sum one gradient of a shard. Under --ep only some of them hold the same experts."""

from bisect import bisect_right
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from hpcopt.layout.spans import Span


class Holders(NamedTuple):
    """They are numbered by replica, and within one by their range of the tokens."""

    size: int
    ep: int = 1
    cp: int = 1

    def part(self, rank: int) -> int:
        """Of the shard's experts."""
        return rank // self.cp % self.ep

    def sharing(self, rank: int, of_experts: bool) -> tuple[int, int]:
        """How many hold the same weights as that rank, and its place among those."""
        if not of_experts:
            return self.size, rank
        return self.size // self.ep, rank // (self.cp * self.ep) * self.cp + rank % self.cp


def starts_within(span: Span, spans: Sequence[Span]) -> bool:
    """`spans` ascend."""
    index = bisect_right(spans, (span.start, inf))
    return index > 0 and span.start < spans[index - 1].stop
