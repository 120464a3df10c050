"""What a strategy is given."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from hpcopt.backend.base import Backend
from hpcopt.backend.flat import Access, Flat, PartialFlat, walk
from hpcopt.backend.ops import Array
from hpcopt.comm.group import Group
from hpcopt.comm.sum_groups import SumGroups
from hpcopt.comm.transport import Transport
from hpcopt.config.groups.strategy import StrategyConfig
from hpcopt.layout.spans import Gapless, Span, intersect
from hpcopt.optim.gradient_sum import gather_shares
from hpcopt.optim.local import Trained


@dataclass(frozen=True)
class Member:
    """One rank of one replica. A sync group counts as one replica, and each of its ranks exchanges a share."""

    settings: StrategyConfig
    backend: Backend
    world: Group
    replica: Group
    peers: Group
    """The ranks that exchange this same share, one in each replica."""
    transport: Transport
    """Among the peers."""
    group: SumGroups
    """Among the ranks of the sync group that hold this same shard."""
    state: Trained
    all_buckets: Sequence[Span]
    """All of the state, in pieces whose shares are no longer than a chunk."""
    all_owned: Sequence[Span]
    """The pieces that count once in the model: all but its copies of other ranks' tensors."""
    broadcast_copies: Callable[[Flat], None]
    """Overwrites every copy in this rank's share of a flat with its owner's values."""
    flats: Mapping[str, Flat]
    arrays: Mapping[str, Array]
    """With `flats`, what the strategy declared."""
    polled: bool = False
    """Whether `between_layers` is called all through a step."""
    gathered_on_use: bool = False
    """Under ZeRO stage 3 a rank keeps only its share of the weights and gradients too."""

    @cached_property
    def buckets(self) -> list[Span]:
        """This rank's share."""
        return self.group.shares(self.all_buckets)

    @cached_property
    def owned(self) -> list[Span]:
        return intersect(self.all_owned, self.buckets)

    @cached_property
    def gapless(self) -> Gapless:
        """The share without its gaps. A *piece* is a range of that."""
        return Gapless(self.buckets)

    @cached_property
    def _places(self) -> list[Span]:
        return [self.gapless.locate(span) for span in self.owned]

    def _within(self, piece: Span) -> Iterator[tuple[Span, slice]]:
        for index in range(max(0, bisect_right(self._places, (piece.start,)) - 1), len(self._places)):
            place = self._places[index]
            if place.start >= piece.stop:
                return
            if (both := place.overlap(piece)).size:
                yield both.shifted(self.owned[index].start - place.start), both.shifted(-piece.start).slice

    def spans_of(self, pieces: Sequence[Span]) -> list[Span]:
        """What this rank owns of them."""
        return [span for piece in pieces for span, _ in self._within(piece)]

    def walk(self, piece: Span, *uses: tuple[Flat | None, Access]) -> Iterator[tuple[Array, ...]]:
        """Yields each owned part of the piece: where it lies within that, and that part of every flat."""
        places = dict(self._within(piece))
        for span, *parts in walk(list(places), *uses):
            yield places[span], *parts

    def copy(self, source: Flat, target: Flat, spans: Sequence[Span] | None = None) -> None:
        for _, values, out in walk(
            self.buckets if spans is None else spans, (source, "read"), (target, "write")
        ):
            self.backend.ops.combine(out, 1.0, values)

    @property
    def computed_with(self) -> Sequence[Span]:
        """What this rank keeps of the weights that the model computes with."""
        return self.buckets if self.gathered_on_use else self.all_buckets

    def gather(self, weights: Flat) -> None:
        """Fills in the rest of that, from the other ranks' shares."""
        if not self.gathered_on_use:
            gather_shares(weights, self.all_buckets, self.group)

    def publish(self, with_copies: bool = True) -> None:
        """Brings the weights that the model computes with up to date with this share of the master weights.

        `with_copies` first makes that share's copies equal to their owners'.
        """
        master, low, rest = self.state.master, self.state.low, self.state.rest
        if with_copies:
            self.broadcast_copies(master)
        is_sharded = isinstance(rest or master, PartialFlat)
        if not (low and is_sharded):
            self.gather(master)
        if low and not rest:
            self.copy(master, low, self.buckets if is_sharded else self.all_buckets)
        if low and is_sharded:
            self.gather(low)
