"""How ZeRO cuts flat state: into pieces that are gathered whole, buckets that travel, and each rank's shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from math import inf
from typing import NamedTuple

from hpcopt.config.groups.layout import LayoutConfig
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import round_up
from hpcopt.layout.holders import Holders, starts_within
from hpcopt.layout.spans import Span, chunk_elements, cut, even_chunk, overlaps, shares
from hpcopt.layout.spec import ModelSpec
from hpcopt.layout.tensors import FusedParam, ParamGroup, Role, TensorTable

SHARE_ALIGNMENT = 16
"""A rank keeps its shares on multiples of this, so that one of odd length costs the later ones no wide loads."""

_MOST_CHUNKS_A_BUCKET = {1: 16, 3: 64}
"""By stage. Stage 1 has only the last backward to hide its sums behind, and must start them early."""
_MOST_CHUNKS_A_BAND = 8


def bucket_limit(settings: LayoutConfig, ranks: int) -> int:
    """For NCCL a bucket grows with the ranks, or each hop of a ring would carry little beside its latency.

    No share is longer than a chunk.
    """
    through_windows = settings.zero_stage == 1 and settings.offload == "params"
    if not settings.zero or settings.device == "cpu" or settings.transport == "mpi" or through_windows:
        return chunk_elements()
    return chunk_elements() * min(ranks, _MOST_CHUNKS_A_BUCKET[settings.zero_stage])


def band_rows(spec: ModelSpec, tp: int) -> int:
    """The rows of a token table that stage 3 gathers at once. A whole table can outweigh many layers."""
    layer = spec.stack_parameters // (spec.layers * tp)
    rows = max(1, min(layer, _MOST_CHUNKS_A_BAND * chunk_elements()) // spec.hidden)
    return rows - rows % 64 or rows


def token_table(unit: ParamGroup) -> FusedParam | None:
    """It comes first in its unit, and the block's span counts from there."""
    return next((block for block in unit.pattern.blocks.values() if block.rule == "vocabulary"), None)


def bands(unit: ParamGroup, most_rows: int) -> list[tuple[Span, Span]]:
    """Ranges of the token table's rows, each with its place in the flat state."""
    if (table := token_table(unit)) is None:
        return []
    assert table.span.start == 0
    (count, width), start = table.shape, unit.spans[table.role].start
    found = []
    for rows in cut([Span(0, count)], most_rows):
        stop = rows.stop * width if rows.stop < count else table.span.stop
        found.append((rows, Span(rows.start * width, stop).shifted(start)))
    return found


def beside_table(unit: ParamGroup) -> dict[Role, Span]:
    """The unit's spans without its token table."""
    if (table := token_table(unit)) is None:
        return unit.spans
    span = unit.spans[table.role]
    return unit.spans | {table.role: Span(span.start + table.span.stop, span.stop)}


class _Cut(NamedTuple):
    """Of a run that starts at 0."""

    buckets: list[Span]
    share: int
    """The elements of the first rank, which has the most."""
    packed: int
    """The memory that they take."""


@lru_cache(maxsize=4096)
def _cut(size: int, limit: int, ranks: int, least_to_even: float) -> _Cut:
    buckets = list(cut([Span(0, size)], even_chunk(size, limit, ranks)))
    last = buckets[-1]
    if 0 < (odd := last.size % (ranks * SHARE_ALIGNMENT)) < last.size and last.size > least_to_even:
        buckets[-1:] = [Span(last.start, last.stop - odd), Span(last.stop - odd, last.stop)]
    longest = [ceil_div(bucket.size, ranks) for bucket in buckets]
    return _Cut(buckets, sum(longest), sum(round_up(size, SHARE_ALIGNMENT) for size in longest))


@dataclass(frozen=True)
class ZeroSplit:
    """One role's flat state among the ranks in lockstep. Each has one share of every bucket."""

    table: TensorTable
    role: Role
    holders: Holders
    limits: tuple[int, int]
    """Of a bucket, and of one within `experts`."""
    band_rows: int | None
    """None in stage 1, which gathers nothing for the model."""
    copies: Sequence[Span]
    """What other ranks of the replica hold too. These have buckets of their own, so that all their holders
    cut them alike and can sum share with share."""
    experts: Sequence[Span] = ()
    """What fewer ranks hold, under --ep."""

    def sharing(self, rank: int, bucket: Span) -> tuple[int, int]:
        return self.holders.sharing(rank, starts_within(bucket, self.experts))

    @cached_property
    def passing(self) -> list[Span]:
        """The pieces that follow each other through two windows: layers, and bands of token tables."""
        if self.band_rows is None:
            return []
        pieces = [unit.spans[self.role] for unit in self.table.layers.values()]
        for unit in self._ends:
            if (table := token_table(unit)) and table.role == self.role:
                pieces += [span for _, span in bands(unit, self.band_rows)]
        return sorted(piece for piece in pieces if piece.size)

    @cached_property
    def staying(self) -> list[Span]:
        """The rest of each end of the model, which stays open while the bands pass."""
        rests = [beside_table(unit)[self.role] for unit in self._ends] if self.band_rows else []
        return [rest for rest in rests if rest.size]

    @property
    def _ends(self) -> list[ParamGroup]:
        return [unit for unit in dict.fromkeys((self.table.embedding, self.table.head)) if unit]

    @cached_property
    def _runs(self) -> list[Span]:
        whole = Span(0, self.table.size(self.role))
        spans = (whole, *self.passing, *self.staying, *self.copies, *self.experts)
        return [Span(*ends) for ends in pairwise(sorted({edge for span in spans for edge in span}))]

    def _cut(self, run: Span) -> _Cut:
        # NCCL's own collectives need equal parts. Where every layer ends a run, that is worth one more call.
        # The number of runs must not decide it: the two stages with a tied table have different numbers.
        many = self.band_rows is not None or bool(self.copies)
        limit, (ranks, _) = self.limits[starts_within(run, self.experts)], self.sharing(0, run)
        return _cut(run.size, limit, ranks, chunk_elements() // 64 if many else inf)

    @cached_property
    def buckets(self) -> list[Span]:
        return [bucket.shifted(run.start) for run in self._runs for bucket in self._cut(run).buckets]

    def shares(self, buckets: Sequence[Span], rank: int) -> list[Span]:
        return [own for bucket in buckets for own in shares([bucket], *self.sharing(rank, bucket))]

    def held_by(self, rank: int) -> list[Span]:
        return self.shares(self.buckets, rank)

    @cached_property
    def _cuts(self) -> list[_Cut]:
        return list(map(self._cut, self._runs))

    @property
    def largest_bucket(self) -> int:
        return max((bucket.size for run in self._cuts for bucket in run.buckets[:1]), default=0)

    @property
    def share_size(self) -> int:
        """The elements of the rank that holds the most."""
        return sum(run.share for run in self._cuts)

    @property
    def packed_size(self) -> int:
        """The memory that they take."""
        return sum(run.packed for run in self._cuts)

    def packed_within(self, spans: Sequence[Span]) -> int:
        """The most that any rank's shares of these take."""
        total = 0
        for span, run in zip(self._runs, self._cuts, strict=True):
            bucket = run.buckets[0].size
            each = round_up(ceil_div(bucket, self.sharing(0, span)[0]), SHARE_ALIGNMENT)
            for piece in overlaps(spans, span):
                # It may begin in the middle of a bucket, and a run's last bucket may be cut in two.
                met = ceil_div(piece.size, bucket) + 2
                total += min(piece.size + met * SHARE_ALIGNMENT, met * each, run.packed)
        return total

    @property
    def largest_packed_piece(self) -> int:
        """The same for one piece."""
        pieces, sizes = {piece.start for piece in (*self.passing, *self.staying)}, [0]
        for span, run in zip(self._runs, self._cuts, strict=True):
            sizes += [0] * (span.start in pieces)
            sizes[-1] += run.packed
        return max(sizes)
