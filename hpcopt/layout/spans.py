"""Half-open ranges, and how they are shared out and cut into chunks."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def slice(self) -> slice:
        return slice(self.start, self.stop)

    def shifted(self, by: int) -> "Span":
        return Span(self.start + by, self.stop + by)

    def scaled(self, by: int) -> "Span":
        return Span(self.start * by, self.stop * by)

    def overlap(self, other: "Span") -> "Span":
        start = max(self.start, other.start)
        return Span(start, max(start, min(self.stop, other.stop)))


class Gapless:
    """Ascending spans, laid back to back, or each on the next multiple of `alignment`."""

    def __init__(self, held: Sequence[Span], alignment: int = 1) -> None:
        self._starts = [span.start for span in held]
        self._offsets = list(accumulate((span.size + -span.size % alignment for span in held), initial=0))
        self.size = self._offsets[-1]

    def locate(self, span: Span) -> Span:
        """The place of a piece that lies within one of them."""
        index = bisect_right(self._starts, span.start) - 1
        located = span.shifted(self._offsets[index] - self._starts[index])
        assert index >= 0 and located.stop <= self._offsets[index + 1]
        return located


Box = tuple[Span, ...]


def chunk_elements() -> int:
    """The most elements that one message, copy or update handles."""
    return int(os.environ.get("HPCOPT_CHUNK_ELEMENTS", 1 << 22))


def even_chunk(total: int, chunk: int, parts: int) -> int:
    """The length to cut `total` by, at most `chunk`, so that all pieces but the last divide into `parts`."""
    if total <= chunk or chunk % parts == 0:
        return chunk
    # Parts that start on a multiple of 64 elements keep the kernels' wide loads.
    return chunk - chunk % (64 * parts) or chunk - chunk % parts or chunk


def share(total: int, parts: int, index: int) -> Span:
    """One of `parts` consecutive ranges; the first ones are longer by one where they do not divide."""
    size, longer = divmod(total, parts)
    start = index * size + min(index, longer)
    return Span(start, start + size + (index < longer))


def shares(spans: Iterable[Span], parts: int, index: int) -> list[Span]:
    """That share of each span, where it is not empty."""
    return [part for span in spans if (part := share(span.size, parts, index).shifted(span.start)).size]


def share_edges(total: int, parts: int) -> list[int]:
    return [share(total, parts, index).start for index in range(parts)] + [total]


def cut(spans: Iterable[Span], most: int) -> Iterator[Span]:
    for start, stop in spans:
        for first in range(start, stop, most):
            yield Span(first, min(first + most, stop))


def merge(spans: Iterable[Span]) -> list[Span]:
    """Joins neighbours among ascending spans."""
    merged: list[Span] = []
    for span in spans:
        if merged and merged[-1].stop == span.start:
            merged[-1] = Span(merged[-1].start, span.stop)
        elif span.size:
            merged.append(span)
    return merged


def runs_within(indices: Sequence[int], within: Span) -> Iterator[tuple[Span, Span]]:
    """Each run of consecutive values among ascending `indices`, cut to `within`, and its place among them."""
    place = bisect_left(indices, within.start)
    for run in merge(Span(i, i + 1) for i in indices[place : bisect_left(indices, within.stop)]):
        yield run, Span(place, place + run.size)
        place += run.size


def intersect(left: Sequence[Span], right: Sequence[Span]) -> list[Span]:
    """What two ascending lists of disjoint spans have in common, cut at the edges of both."""
    return [both for span in left for both in overlaps(right, span)]


def overlaps(spans: Sequence[Span], within: Span) -> Iterator[Span]:
    """What ascending spans have in common with one more, without a look at all of them."""
    for index in range(max(0, bisect_right(spans, (within.start,)) - 1), len(spans)):
        if spans[index].start >= within.stop:
            return
        if (both := spans[index].overlap(within)).size:
            yield both


def parcels(spans: Iterable[Span], capacity: int) -> Iterator[dict[Span, Span]]:
    """Groups spans of at most that size for one message, each with its place in it."""
    parcel: dict[Span, Span] = {}
    used = 0
    for span in spans:
        if used + span.size > capacity:
            yield parcel
            parcel, used = {}, 0
        parcel[span] = Span(used, used + span.size)
        used += span.size
    if parcel:
        yield parcel


def whole(shape: Sequence[int]) -> Box:
    return tuple(Span(0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(span.size for span in box)


def box_slices(box: Box) -> tuple[slice, ...]:
    return tuple(span.slice for span in box)
