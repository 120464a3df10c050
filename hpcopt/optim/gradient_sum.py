"""Sums gradients over the replicas that step together. How such groups agree is a strategy's concern."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from hpcopt.backend.flat import Flat, ResidentFlat, walk
from hpcopt.backend.ops import Array
from hpcopt.comm.sum_groups import SumGroups
from hpcopt.comm.transport import Pending, Transport
from hpcopt.layout.spans import Span, share_edges
from hpcopt.optim.local import Trained


def gather_shares(flat: Flat, buckets: Sequence[Span], groups: SumGroups) -> None:
    """Each rank has filled in its share of every bucket, and gets the others'."""
    for span, values in walk([b for b in buckets if groups.of(b).size > 1], (flat, "update")):
        group = groups.of(span)
        group.start_all_gather(values, share_edges(span.size, group.size)).wait()


class GradientSum:
    """Buckets are summed from the last to the first, each as soon as backward has passed it."""

    def __init__(self, state: Trained, buckets: Sequence[Span], groups: SumGroups | None) -> None:
        """Without `groups`, this replica steps alone, or ZeRO stage 3 has summed each layer already."""
        self._state, self._groups = state, groups
        self._buckets = [bucket for bucket in buckets if groups and groups.of(bucket).size > 1]
        self._started: list[Pending] = []

    def _start_sum(self, group: Transport, gradient: Array) -> Pending:
        return group.start_all_reduce(gradient)

    @property
    def starts_early(self) -> bool:
        """Whether `start` does anything."""
        return bool(self._buckets and isinstance(self._state.gradients, ResidentFlat))

    def start(self, first: int) -> None:
        """The step's gradients will not change any more from this element on."""
        gradients, groups = self._state.gradients, self._groups
        ready = self._buckets[bisect_left(self._buckets, (first,)) : len(self._buckets) - len(self._started)]
        if ready and self.starts_early:
            assert groups and isinstance(gradients, ResidentFlat)
            with groups.together():
                self._started += [
                    self._start_sum(groups.of(b), gradients.array[b.slice]) for b in reversed(ready)
                ]

    def finish(self, sum_copies: Callable[[Flat], None]) -> None:
        """`sum_copies` adds up the parts of a tensor that several ranks of a replica hold."""
        self.start(0)
        for pending in self._started:
            pending.wait()
        if not self._started and self._groups:
            for span, gradient in walk(self._buckets, (self._state.gradients, "update")):
                self._start_sum(self._groups.of(span), gradient).wait()
        self._started.clear()
        # Last, because sums over replicas may round differently on each shard, and copies must stay equal.
        sum_copies(self._state.gradients)

    def after_update(self) -> None:
        """Also called after a skipped update."""


class ShardedSum(GradientSum):
    """ZeRO stage 1: each replica updates its share of every bucket. Reduce-scatter, update, all-gather."""

    def _start_sum(self, group: Transport, gradient: Array) -> Pending:
        return group.start_reduce_scatter(gradient, share_edges(gradient.size, group.size))

    def after_update(self) -> None:
        if self._groups:
            gather_shares(self._state.low or self._state.master, self._buckets, self._groups)
