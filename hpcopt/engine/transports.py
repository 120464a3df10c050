"""Connects a rank's groups, so that device arrays can travel within them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array
from hpcopt.comm.group import Group
from hpcopt.comm.mpi_transport import MpiTransport
from hpcopt.comm.ranks import Ranks
from hpcopt.comm.route import GpuLink, Route, choose_route
from hpcopt.comm.transport import Transport
from hpcopt.config.settings import Settings
from hpcopt.layout.spans import share_edges
from hpcopt.optim.choice import optimizer_of
from hpcopt.strategy.choice import strategy_of
from hpcopt.system.watchdog import time_limit

_WINDOWS = "MPI windows"
NCCL_REMEDY = "set NCCL_DEBUG=INFO to see which network NCCL takes, and NCCL_SOCKET_IFNAME to name one."


@dataclass(frozen=True)
class Transports:
    tp: Transport
    kv: Transport
    cp: Transport
    pipeline: Transport
    ends: Transport
    dp: Transport
    """Between replicas, or with --sync-group between the groups."""
    group: Transport
    """Within a sync group."""
    matrices: Transport
    ep: Transport
    experts: Transport
    description: str
    carriers: dict[str, str]
    """What carries each kind of traffic that this layout has."""

    def close(self) -> None:
        """Collective, so not for after an error. The order is the same on all ranks."""
        for transport in vars(self).values():
            if not isinstance(transport, str | dict):
                transport.close()


def route_of(backend: Any, settings: Settings, world: Group) -> Route:
    if backend.on_host:
        return choose_route(settings.transport, world, None)
    from hpcopt.backend.cuda.nccl import nccl_problem

    return choose_route(settings.transport, world, GpuLink(backend.uuid, nccl_problem))


def _carriers(ranks: Ranks, settings: Settings, route: Route) -> dict[str, str]:
    name = "NCCL" if route.kind == "nccl" else "MPI"
    strategy = strategy_of(settings)
    groups = {
        "tp": ranks.tp,
        "cp": ranks.cp,
        "ep": ranks.ep,
        "pipeline": ranks.pipeline,
        "gradients": ranks.group,
    }
    groups[strategy.traffic] = ranks.peers
    carriers = {traffic: name for traffic, group in groups.items() if group.size > 1}
    if strategy.over_mpi(settings) and ranks.peers.size > 1:
        carriers[strategy.traffic] = _WINDOWS if strategy.one_sided else "MPI"
    return carriers


def _describe(route: Route, carriers: Mapping[str, str], backend: Backend, settings: Settings) -> str:
    strategy = strategy_of(settings)
    if (
        backend.on_host
        or route.kind == "staged"
        or not (strategy.over_mpi(settings) and "centre" in carriers)
    ):
        return route.description
    staged = f"{carriers['centre']} through pinned host memory"
    return f"{route.description}; the centre in {staged}" if len(carriers) > 1 else staged


def _messages(largest: Array) -> Iterator[Array]:
    """NCCL picks an algorithm by a message's size, and allocates for each at its first use."""
    size = largest.size
    while size:
        yield largest[:size]
        size //= 4


def _warm_up(transport: Transport, x: Array, traffic: str, settings: Settings) -> None:
    """Makes each kind of call that the group will make in a step."""
    rank, size = transport.rank, transport.size
    if traffic in ("pipeline", "matrices"):
        for peer in (peer for peer in (rank - 1, rank + 1) if 0 <= peer < size):
            for sender in sorted((rank, peer)):
                transport.exchange(peer, *((x, None) if sender == rank else (None, x))).wait()
    if traffic in ("cp", "matrices", "ep"):
        send, receive = x[: x.size - x.size % (2 * size)].reshape(2, size, x.size // (2 * size))
        transport.all_to_all(list(send), list(receive))
    if traffic == "ep":
        transport.all_gather(send.reshape(-1), share_edges(send.size, size))
    if traffic in ("pipeline", "cp", "matrices", "ep"):
        return
    transport.all_reduce(x)
    gathers = settings.zero or optimizer_of(settings).needs_matrices
    if {"tp": settings.sequence_parallel, "dp": gathers, "group": True, "experts": True}.get(traffic):
        even = x.size - x.size % size
        for count in (even, max(0, even - 1)):
            transport.reduce_scatter(x[:count], share_edges(count, size))
            transport.all_gather(x[:count], share_edges(count, size))


def connect(ranks: Ranks, backend: Any, settings: Settings, arrays: Mapping[str, Array]) -> Transports:
    """Collective. Afterwards NCCL holds the device memory that it needs. Only scratch memory is written."""
    route = route_of(backend, settings, ranks.world)

    def make(traffic: str, group: Group) -> Transport:
        # A group that never sums or sends has neither of these.
        scratch, staging = arrays.get(f"comm.warm_up.{traffic}"), arrays.get(f"comm.staging.{traffic}")
        if route.kind != "nccl" or scratch is None or staging is None:
            # Beside NCCL, MPI never touches device memory: the two could deadlock.
            return over_mpi(
                group, backend, arrays.get("comm.wide"), None if route.kind == "direct" else staging
            )
        from hpcopt.backend.cuda.nccl import NcclTransport, explaining_failure

        # Commands without a watchdog need a limit too.
        stuck = f"NCCL's first calls have not ended. Use --transport mpi, or {NCCL_REMEDY}"
        with time_limit(settings.hang_seconds, ranks.world.rank, stuck), explaining_failure(backend):
            transport = NcclTransport(backend, group.rank, group.size, group.bcast)
            backend.ops.fill_zero(scratch)
            for message in _messages(scratch):
                _warm_up(transport, message, traffic, settings)
            backend.synchronize()
        return transport

    carriers = _carriers(ranks, settings, route)
    return Transports(
        tp=make("tp", ranks.tp),
        kv=make("kv", ranks.kv),
        cp=make("cp", ranks.cp),
        pipeline=make("pipeline", ranks.pipeline),
        ends=make("ends", ranks.ends),
        dp=make("dp", ranks.peers),
        group=make("group", ranks.group),
        matrices=make("matrices", ranks.matrices),
        ep=make("ep", ranks.ep),
        experts=make("experts", ranks.experts),
        description=_describe(route, carriers, backend, settings),
        carriers=carriers,
    )


def over_mpi(group: Group, backend: Backend, wide: Array | None, staging: Array | None) -> MpiTransport:
    return MpiTransport(group, backend, lambda out, x: backend.ops.combine(out, 1.0, x), wide, staging)
