"""Picks how device arrays travel between ranks."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array
from hpcopt.comm.group import Group
from hpcopt.comm.mpi import is_cuda_aware
from hpcopt.comm.mpi_transport import MpiTransport
from hpcopt.comm.ranks import Ranks
from hpcopt.comm.transport import Transport
from hpcopt.config.settings import Settings


@dataclass(frozen=True)
class Transports:
    tp: Transport
    pipeline: Transport
    ends: Transport
    dp: Transport
    description: str
    carriers: dict[str, str]
    """What carries each kind of traffic that this layout has."""

    def close(self) -> None:
        """Collective, so not for after an error."""
        for transport in (self.tp, self.pipeline, self.ends, self.dp):
            if not isinstance(transport, MpiTransport):
                transport.close()  # type: ignore[attr-defined]


def _route(backend: Any, world: Group) -> tuple[str, str]:
    """The same on all ranks, with the reason where it is not the fastest."""
    if backend.on_host or world.size == 1:
        return "direct", "MPI"
    if world.bcast(os.environ.get("HPCOPT_STAGE_THROUGH_HOST")) == "1":
        return "staged", "MPI through pinned host memory (HPCOPT_STAGE_THROUGH_HOST is set)"
    from hpcopt.backend.cuda.nccl import nccl_problem

    cards, problems, aware = zip(
        *world.allgather((backend.uuid, nccl_problem(), is_cuda_aware())), strict=True
    )
    problem = "ranks share a GPU" if len(set(cards)) < len(cards) else next(filter(None, problems), None)
    if problem is None:
        return "nccl", "NCCL"
    if all(aware):
        return "direct", f"CUDA-aware MPI ({problem})"
    return "staged", f"MPI through pinned host memory ({problem})"


def _carriers(ranks: Ranks, settings: Settings, name: str) -> dict[str, str]:
    carriers = {
        use: name for use, group in (("tp", ranks.tp), ("pipeline", ranks.pipeline)) if group.size > 1
    }
    if ranks.dp.size > 1:
        others = {"centre": "MPI windows" if settings.strategy == "async" else "MPI"}
        carriers |= {"gradients": name} if settings.strategy == "sync" else others
    return carriers


def connect(ranks: Ranks, backend: Any, settings: Settings, arrays: Mapping[str, Array]) -> Transports:
    route, description = _route(backend, ranks.world)

    def make(name: str, group: Group, over_nccl: bool = True) -> Transport:
        if route == "nccl" and over_nccl and group.size > 1:
            from hpcopt.backend.cuda.nccl import NcclTransport

            return NcclTransport(backend, group.rank, group.size, group.bcast)
        # Beside NCCL, MPI never touches device memory: the two could deadlock.
        staging = None if route == "direct" else arrays.get(f"comm.staging.{name}")
        return over_mpi(group, backend, arrays.get("comm.wide"), staging)

    return Transports(
        tp=make("tp", ranks.tp),
        pipeline=make("pipeline", ranks.pipeline),
        ends=make("ends", ranks.ends, "comm.staging.ends" in arrays),
        dp=make("dp", ranks.dp, settings.strategy == "sync"),
        description=description,
        carriers=_carriers(ranks, settings, "NCCL" if route == "nccl" else "MPI"),
    )


def over_mpi(group: Group, backend: Backend, wide: Array | None, staging: Array | None) -> MpiTransport:
    return MpiTransport(group, backend, lambda out, x: backend.ops.combine(out, 1.0, x), wide, staging)
