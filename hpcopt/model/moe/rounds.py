"""How tokens reach a rank's experts: by a gather, or under --ep by all-to-all.

A rank has room for as many rows as its own tokens could send. Where more arrive, they take further rounds, and
backward works those out again. So a lopsided routing costs time, and no memory.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array, Groups, Routing
from hpcopt.comm.transport import Transport
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP32, INT32, Buffer
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import Span, merge
from hpcopt.layout.spec import Shard
from hpcopt.model.stream import tile_rows
from hpcopt.model.weights import carve

ROWS = "experts.rows"
"""Where the results of the rank's own tokens end up, sorted by expert."""
_PARCELS, _WEIGHTS, _INDICES = "experts.parcels", "experts.weights", "experts.indices"


def rows_of_a_token(shard: Shard) -> int:
    """The most that it gives the shard's experts."""
    assert shard.spec.mixture
    return max(1, min(shard.spec.mixture.top_k, shard.routed_experts.size))


def round_rows(part: RankSpec) -> int:
    return tile_rows(part) * rows_of_a_token(part.shard)


def declare_trading(part: RankSpec) -> list[Buffer]:
    rows, job = round_rows(part), part.job
    kinds = {_PARCELS: (rows * job.spec.hidden, job.dtype), _WEIGHTS: (rows, FP32), _INDICES: (rows, INT32)}
    return [Buffer(name, (2, size), kind, "scratch", phase="layer") for name, (size, kind) in kinds.items()]


class Round:
    """Rows that the rank's experts work on together, sorted by expert. This one has all of the rank's own."""

    number = 0

    def __init__(
        self, backend: Backend, routing: Routing, edges: NDArray[np.int32], first: int, rows: Array
    ) -> None:
        self._ops, self._routing, self._own = backend.ops, routing, slice(edges[0], edges[-1])
        self.groups, self.rows, self.size = Groups(edges - edges[0]), rows, len(rows)
        self.experts = routing.experts[self._own], first
        """Each row's, and the number of the rank's first."""

    def fetch(self, x: Array) -> Array:
        """Fills `rows` from an array with a row for each token."""
        self._ops.gather_rows(x, self._routing.tokens[self._own], 0, self.rows)
        return self.rows

    def fetch_weights(self) -> Array:
        return self._routing.weights[self._own]

    def hand_back(self) -> None:
        """Brings what `rows` now holds to `ROWS` of the tokens' ranks."""

    def hand_back_weights(self) -> None:
        """Likewise, to their routing's weights."""


class Trader:
    """A rank takes what all have for it by expert and then by sender, a round's worth at a time."""

    def __init__(self, part: RankSpec, backend: Backend, ep: Transport, arrays: Mapping[str, Array]) -> None:
        self.backend, self.ep, self.arrays = backend, ep, arrays
        self.hidden, self._room = part.job.spec.hidden, round_rows(part)

    def rounds(self, routing: Routing, edges: NDArray[np.int32]) -> Iterator[Round]:
        """Collective. `edges` are each sender's."""
        ranks, rank = self.ep.size, self.ep.rank
        counts = np.diff(edges).T.reshape(ranks, -1, ranks)  # [receiver, its expert, sender]
        ends = counts.reshape(ranks, -1).cumsum(axis=1).reshape(counts.shape)
        starts = edges[rank, : -1 : counts.shape[1]].copy()
        for number in range(ceil_div(int(ends.max()), self._room)):
            limits = number * self._room, (number + 1) * self._room
            taken = ends.clip(*limits) - (ends - counts).clip(*limits)
            stops = starts + taken[:, :, rank].sum(axis=1)
            sent = list(map(Span, starts.tolist(), stops.tolist()))
            yield _TradedRound(self, routing, number, taken[rank], sent, int(edges[rank, 0]))
            starts = stops


class _TradedRound(Round):
    def __init__(
        self,
        trader: Trader,
        routing: Routing,
        number: int,
        taken: NDArray[np.int64],
        sent: list[Span],
        first_row: int,
    ) -> None:
        """`taken` counts rows by expert and sender. `sent` are this rank's sorted rows for each receiver."""
        self._ops, self._ep, self._routing, arrays = trader.backend.ops, trader.ep, routing, trader.arrays
        self.number, self.size, self._sent, self._first_row = number, int(taken.sum()), sent, first_row
        self.groups = Groups(np.cumsum([0, *taken.sum(axis=1)], dtype=INT32))
        self._from = [slice(*ends) for ends in pairwise(np.cumsum([0, *taken.sum(axis=0)]).tolist())]
        # Rows arrive by sender. The ends of each run in the two orders say how far it moves.
        moves = taken.T.cumsum().reshape(taken.T.shape).T.ravel() - taken.cumsum()
        order = np.arange(self.size) + moves.repeat(taken.ravel())
        experts = np.arange(len(taken)).repeat(taken.sum(axis=1))
        self._order, numbers = indices = carve(arrays[_INDICES].ravel(), 2, self.size)
        # Nothing changes that array, so nothing waits.
        trader.backend.upload(np.array([order, experts], INT32), indices)
        self.experts = numbers, 0
        self._sorted, self._arrived = (x.reshape(-1, trader.hidden) for x in arrays[_PARCELS])
        self._results, self.rows = arrays[ROWS].reshape(-1, trader.hidden), self._sorted[: self.size]
        self._weights, self._arrived_weights = arrays[_WEIGHTS][:, : self.size]

    def _trade(self, send: list[Array], receive: list[Array]) -> None:
        self._ops.combine(receive[self._ep.rank], 1.0, send[self._ep.rank])
        self._ep.all_to_all(send, receive)

    def _parts(self, own: Array, first_row: int, arrived: Array) -> tuple[list[Array], list[Array]]:
        by_receiver = [own[rows.shifted(-first_row).slice] for rows in self._sent]
        return by_receiver, [arrived[rows] for rows in self._from]

    def fetch(self, x: Array) -> Array:
        for rows in merge(self._sent):
            out = self._sorted[rows.shifted(-self._first_row).slice]
            self._ops.gather_rows(x, self._routing.tokens[rows.slice], 0, out)
        self._trade(*self._parts(self._sorted, self._first_row, self._arrived))
        self._ops.gather_rows(self._arrived, self._order, 0, self.rows)
        return self.rows

    def fetch_weights(self) -> Array:
        self._trade(*self._parts(self._routing.weights, 0, self._arrived_weights))
        self._ops.gather_rows(
            self._arrived_weights.reshape(-1, 1), self._order, 0, self._weights.reshape(-1, 1)
        )
        return self._weights

    def hand_back(self) -> None:
        self._ops.scatter_rows(self.rows, self._order, self._arrived)
        self._trade(*self._parts(self._results, self._first_row, self._arrived)[::-1])

    def hand_back_weights(self) -> None:
        self._ops.scatter_rows(
            self._weights.reshape(-1, 1), self._order, self._arrived_weights.reshape(-1, 1)
        )
        self._trade(*self._parts(self._routing.weights, 0, self._arrived_weights)[::-1])
