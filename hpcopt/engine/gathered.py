"""ZeRO stage 3: state of which each rank keeps a share, and which is whole only while the model works on it.

Every `open` is collective, so the ranks must open the same pieces in the same order.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache

from hpcopt.backend.base import Backend
from hpcopt.backend.flat import Access, Flat, PartialFlat
from hpcopt.backend.ops import Array
from hpcopt.comm.sum_groups import SumGroups
from hpcopt.comm.transport import Pending, Transport, ring_bytes
from hpcopt.layout.buffers import Buffer
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import Span, share_edges
from hpcopt.layout.state import StateSpec
from hpcopt.layout.zero import ZeroSplit

_edges = lru_cache(maxsize=256)(share_edges)


def declare_windows(spec: StateSpec, split: ZeroSplit) -> list[Buffer]:
    """Two take turns, so that one travels while the other is used."""
    passing, staying = (
        max((piece.size for piece in kind), default=0) for kind in (split.passing, split.staying)
    )
    sizes = {"even": passing, "odd": passing * (len(split.passing) > 1), "ends": staying}
    return [Buffer(f"{spec.name}.{name}", (n,), spec.dtype, spec.category) for name, n in sizes.items() if n]


@dataclass(frozen=True)
class _Piece:
    """A layer, a band of a token table, or the rest of an end of the model."""

    size: int
    buckets: list[tuple[slice, Transport]]
    kept: Span | None
    """Where this rank's shares of it lie in its own memory, if it has any."""
    shares: list[tuple[slice, slice]]
    """The place of each within the piece, and within `kept`."""

    @classmethod
    def of(cls, span: Span, split: ZeroSplit, groups: SumGroups, own: PartialFlat) -> "_Piece":
        buckets = split.buckets[slice(*(bisect_left(split.buckets, (edge,)) for edge in span))]
        places = {held: own.locate(held) for held in groups.shares(buckets)}
        kept = Span(min(places.values()).start, max(places.values()).stop) if places else None
        start = kept.start if kept else 0
        return cls(
            span.size,
            [(bucket.shifted(-span.start).slice, groups.of(bucket)) for bucket in buckets],
            kept,
            [(held.shifted(-span.start).slice, at.shifted(-start).slice) for held, at in places.items()],
        )


@dataclass(eq=False)
class _Window:
    array: Array
    holds: Span | None = None
    pending: list[Pending] = field(default_factory=list)

    def wait(self) -> None:
        for pending in self.pending:
            pending.wait()
        self.pending.clear()


class _Windowed:
    def __init__(
        self, name: str, split: ZeroSplit, own: PartialFlat, arrays: Mapping[str, Array], backend: Backend,
        groups: SumGroups,
    ) -> None:  # fmt: skip
        self._own, self._backend, self._groups = (
            own.packed,
            backend,
            groups._replace(expert_spans=split.experts),
        )
        self._passing, self._staying = split.passing, split.staying
        self._pieces = {s: _Piece.of(s, split, self._groups, own) for s in (*split.passing, *split.staying)}
        self._turns, self._ends = (
            [_Window(arrays[f"{name}.{kind}"]) for kind in kinds if f"{name}.{kind}" in arrays]
            for kinds in (("even", "odd"), ("ends",))
        )
        self.sent = 0.0
        """Bytes, by this rank."""

    def _window_for(self, span: Span) -> _Window:
        """The one that holds it, or else the one that has been unused the longest."""
        windows = self._ends if span in self._staying else self._turns
        window = next((window for window in windows if window.holds == span), windows[0])
        windows.remove(window)
        windows.append(window)
        return window

    def _start(self, collective: str, piece: _Piece, window: _Window) -> None:
        with self._groups.together():
            for bucket, group in piece.buckets:
                values = window.array[bucket]
                self.sent += ring_bytes(group.size, values.nbytes) / 2
                window.pending.append(getattr(group, collective)(values, _edges(values.size, group.size)))


class GatheredFlat(_Windowed):
    """Weights, to be read. The piece that will be opened next is gathered meanwhile."""

    _last = Span(0, 0)

    def _likely_after(self, span: Span) -> Span | None:
        """Where this rank's own shares are offloaded, they have to be on their way a piece earlier still."""
        index = bisect_left(self._passing, span) + (1 if span >= self._last else -1)
        self._last = span
        return self._pieces[self._passing[index]].kept if 0 <= index < len(self._passing) else None

    def _gather(self, span: Span) -> _Window:
        window, piece = self._window_for(span), self._pieces[span]
        if window.holds != span:
            window.wait()
            if piece.kept:
                with self._own.open(piece.kept, "read", self._likely_after(span)) as kept:
                    for in_piece, in_kept in piece.shares:
                        self._backend.copy(kept[in_kept], window.array[in_piece])
            window.holds = span
            self._start("start_all_gather", piece, window)
        return window

    @contextmanager
    def open(self, span: Span, access: Access, then: Span | None = None) -> Iterator[Array]:
        assert access == "read"
        window = self._gather(span)
        window.wait()
        if then and then.size:
            self._gather(then)
        yield window.array[: span.size]

    def settle(self) -> None:
        """Afterwards nothing travels, and the shares may change."""
        for window in (*self._turns, *self._ends):
            window.wait()
            window.holds = None


class ScatteredFlat(_Windowed):
    """Gradients, to be added to. A piece opens as zeros, and the ranks' sum of it is added to their shares."""

    def _add_sum(self, window: _Window) -> None:
        if window.holds is None:
            return
        window.wait()
        piece, window.holds = self._pieces[window.holds], None
        if piece.kept:
            then = next((self._pieces[other.holds].kept for other in self._turns if other.holds), None)
            with self._own.open(piece.kept, "update", then) as kept:
                for in_piece, in_kept in piece.shares:
                    self._backend.ops.combine(kept[in_kept], 1.0, kept[in_kept], 1.0, window.array[in_piece])

    @contextmanager
    def open(self, span: Span, access: Access, then: Span | None = None) -> Iterator[Array]:
        assert access == "update"
        window = self._window_for(span)
        self._add_sum(window)
        self._backend.ops.fill_zero(window.array[: span.size])
        yield window.array[: span.size]
        window.holds = span
        self._start("start_reduce_scatter", self._pieces[span], window)

    def settle(self) -> None:
        """Afterwards nothing travels, and the shares lack nothing."""
        for window in (*self._turns, *self._ends):
            self._add_sum(window)


def windowed(
    part: RankSpec, specs: Sequence[StateSpec], flats: Mapping[str, Flat], arrays: Mapping[str, Array],
    backend: Backend, groups: SumGroups,
) -> dict[str, GatheredFlat | ScatteredFlat]:  # fmt: skip
    """The model's view of those flats of which this rank keeps only a share."""
    kinds: dict[str, type[GatheredFlat | ScatteredFlat]] = {
        "weights": GatheredFlat,
        "gradients": ScatteredFlat,
    }
    return {
        spec.name: kinds[spec.category](spec.name, part.split(spec.role), own, arrays, backend, groups)
        for spec in specs
        if spec.by_layers and isinstance(own := flats.get(spec.name), PartialFlat)
    }
