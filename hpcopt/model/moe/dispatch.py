"""Sends tokens to experts, and tallies where they went."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array, Gating, Routing
from hpcopt.comm.transport import Transport
from hpcopt.layout.buffers import FP32, FP64, INT32, Buffer
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import Span, share_edges
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.moe.expert_linear import ExpertLinear
from hpcopt.model.moe.rounds import ROWS, Round, Trader, declare_trading
from hpcopt.model.weights import OpenParamGroup, carve


def declare_dispatch(part: RankSpec) -> list[Buffer]:
    if not (mixture := part.job.spec.mixture):
        return []
    starts = part.job.grid.ep, mixture.experts + 1
    own = [
        Buffer("experts.starts", starts, INT32, "scratch"),
        Buffer("experts.sums", (2, mixture.experts + 1), FP64, "scratch"),
        Buffer("experts.d_sums", (mixture.experts + 1,), FP32, "scratch"),
        Buffer("experts.widened", (mixture.experts,), FP32, "scratch"),
    ]
    if part.job.settings.device != "cpu":
        own.append(Buffer("experts.starts.host", starts, INT32, "scratch", "host"))
    return own + (declare_trading(part) if part.job.grid.ep > 1 else [])


class Dispatch:
    def __init__(
        self, part: RankSpec, backend: Backend, arrays: Mapping[str, Array], ep: Transport | None
    ) -> None:
        self._backend, self._experts, self._arrays = backend, part.shard.routed_experts, arrays
        self._hidden, self._steers = part.job.spec.hidden, part.job.steers_routers
        self._trader = Trader(part, backend, ep, arrays) if ep and part.job.grid.ep > 1 else None
        self._rank = self._trader.ep.rank if self._trader else 0
        self.linear = ExpertLinear(backend.ops, part.job.settings, arrays)
        self.starts, self.d_sums = arrays["experts.starts"][self._rank], arrays["experts.d_sums"]
        """`d_sums` is the gradient of the routers' losses, which is the same for every token."""
        backend.ops.fill_zero(self.d_sums)
        self.room = arrays["experts.widened"]
        self._host_starts = arrays.get("experts.starts.host", arrays["experts.starts"])
        self._sums, self._untallied = arrays["experts.sums"]
        self._counts: dict[str, NDArray[np.int64]] | None = None

    def widened(self, unit: OpenParamGroup, key: str) -> Array:
        """A value for each expert in fp32, which lasts until the next call."""
        out = self.room
        if unit.blocks[key].tensors[0].is_buffer and not self._steers:
            self._backend.upload(unit.constant(key), out)
        else:
            self._backend.ops.combine(out, 1.0, unit.weight(key))
        return out

    def route(
        self, router: str, batch: MicroBatch, routing: Routing, gating: Gating, bias: Array | None
    ) -> None:
        """Waits for the device, since the host needs the size of each expert's matmul."""
        key, starts = (router, batch.tile_number), self._arrays["experts.starts"]
        counts = None if key in batch.routed else self._counts  # It is there when a layer is recomputed.
        self._backend.ops.route(routing, gating, bias, self._untallied if counts is None else self._sums)
        if self._trader:  # A transport takes floats, and a gather only copies their bits.
            self._trader.ep.all_gather(starts.view(FP32), share_edges(starts.size, len(starts)))
        self._backend.download(starts, self._host_starts).wait()
        if counts is not None:
            counts[router] = counts.get(router, 0) + np.diff(self._host_starts[self._rank]).astype(np.int64)
        batch.routed[key] = self._host_starts[:, self._experts.start : self._experts.stop + 1].copy()

    def sent_rows(self, router: str, batch: MicroBatch) -> Span:
        """Those of the rank's sorted rows that belong to its shard's experts."""
        edges = batch.routed[router, batch.tile_number][self._rank]
        return Span(int(edges[0]), int(edges[-1]))

    def rounds(self, router: str, batch: MicroBatch, routing: Routing) -> Iterator[Round]:
        """Each lasts until the next."""
        edges = batch.routed[router, batch.tile_number]
        if self._trader:
            yield from self._trader.rounds(routing, edges)
        elif count := self.sent_rows(router, batch).size:
            rows = carve(self._arrays[ROWS], count, self._hidden)
            yield Round(self._backend, routing, edges[0], self._experts.start, rows)

    def start_tally(self) -> None:
        self._counts = {}
        self._backend.ops.fill_zero(self._sums)

    def end_tally(self) -> tuple[dict[str, NDArray[np.int64]], NDArray[np.float64]]:
        """How often each router picked each expert, and the sums of `Ops.route` over all of them."""
        assert self._counts is not None
        counts, self._counts = self._counts, None
        return counts, self._backend.to_host(self._sums)
