"""Sets one rank up as a whole replica, the way that the engine does for the trainer."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from hpcopt.api.arrays import FlatSpec
from hpcopt.api.keywords import naming_keywords
from hpcopt.backend.base import Backend
from hpcopt.backend.cpu.backend import CpuBackend
from hpcopt.backend.flat import Flat, PartialFlat, ResidentFlat
from hpcopt.backend.ops import Array, Heads
from hpcopt.backend.providers import Candidate, choose_providers
from hpcopt.backend.reference import ReferenceOps
from hpcopt.backend.workload import Workload
from hpcopt.comm.group import Group
from hpcopt.comm.mpi_transport import STAGING_SLOTS, MpiTransport
from hpcopt.comm.route import GpuLink, Route, choose_route
from hpcopt.comm.sum_groups import SumGroups
from hpcopt.comm.transport import Transport
from hpcopt.config.settings import Settings
from hpcopt.layout.buffers import FP32, FP64, DType
from hpcopt.layout.spans import Gapless, Span, chunk_elements, cut, even_chunk, shares
from hpcopt.layout.state import StateSpec
from hpcopt.optim.local import Trained
from hpcopt.strategy.choice import strategy_of
from hpcopt.strategy.member import Member

WEIGHTS, GRADIENTS = "weights", "gradients"
_PROBED = Workload(FP32, tokens=24, seq_len=24, hidden=48, heads=Heads(1, 1, 16))
"""Gives sizes to the check of the kernels at start-up."""


def _backend(spec: FlatSpec) -> Backend:
    """The reference's operations take fp64 too, and on a CPU they spare the user a compiler."""
    if spec.gpu is None:
        cpu = CpuBackend()
        cpu.ops = ReferenceOps()
        return cpu
    from hpcopt.backend.cuda.backend import CudaBackend
    from hpcopt.backend.cuda.fused_updates import PARTIAL_SQUARES, FusedUpdates
    from hpcopt.backend.cuda.launch import Kernels

    # It is not started, so it keeps to the caller's stream and loads nothing that only a model needs.
    gpu = CudaBackend(spec.gpu)
    candidates: list[Candidate] = [("reference", lambda: ReferenceOps(spec.xp))]
    if spec.dtype == FP32:
        work = gpu.allocate(PARTIAL_SQUARES * FP64.itemsize)
        candidates.insert(0, ("fused", lambda: FusedUpdates(Kernels(FP32, gpu.capability), work)))
    gpu.ops, gpu.providers = choose_providers(gpu, _PROBED, candidates, warnings.warn)
    return gpu


def _route(backend: Any, settings: Settings, ranks: Group) -> Route:
    gpu = None
    if not backend.on_host:
        from hpcopt.backend.cuda.nccl import nccl_problem

        gpu = GpuLink(backend.uuid, nccl_problem)
    with naming_keywords():
        return choose_route(settings.transport, ranks, gpu)


def _transport(backend: Any, world: Group, over_nccl: bool, chunk_bytes: int) -> Transport:
    if over_nccl:
        from hpcopt.backend.cuda.nccl import NcclTransport

        return NcclTransport(backend, world.rank, world.size, world.bcast)
    # Even a CUDA-aware MPI gets host memory, since the caller may be running NCCL beside it.
    staging = None
    if not backend.on_host:
        staging = backend.allocate_host(STAGING_SLOTS * chunk_bytes).reshape(STAGING_SLOTS, -1)
    return MpiTransport(world, backend, lambda out, x: backend.ops.combine(out, 1.0, x), None, staging)


def allocate(backend: Backend, shape: Sequence[int], dtype: DType, host: bool = False) -> Array:
    memory = (backend.allocate_host if host else backend.allocate)(prod(shape) * dtype.itemsize)
    return memory.view(dtype).reshape(shape)


def make_member(spec: FlatSpec, settings: Settings, caller: Group, local_flats: Sequence[str]) -> Member:
    """Collective. It works on a duplicate of `caller`, and its `arrays` also hold every flat, by name.

    `local_flats` names what the local update needs: `GRADIENTS`, and its moments. `with_strategy_memory` adds the rest.
    """
    backend, size, dtype = _backend(spec), spec.size, spec.dtype
    chunk, kind, group_size = min(chunk_elements(), size), strategy_of(settings), settings.group_size
    over_nccl = _route(backend, settings, caller).kind == "nccl"
    world = Group(caller.comm.Dup())
    number, place = divmod(world.rank, group_size)
    replica, peers = world.split(number), world.split(place)
    transport = _transport(backend, peers, over_nccl and not kind.over_mpi(settings), chunk * dtype.itemsize)
    group = _transport(
        backend, replica, over_nccl and group_size > 1, chunk * dtype.itemsize * (group_size > 1)
    )

    arrays = {name: allocate(backend, (size,), dtype) for name in (WEIGHTS, *local_flats)}
    flats: dict[str, Flat] = {name: ResidentFlat(array) for name, array in arrays.items()}
    gradients = flats.get(GRADIENTS, ResidentFlat(allocate(backend, (0,), dtype)))
    moments = {name: flats[name] for name in local_flats if name != GRADIENTS}
    buckets = list(cut([Span(0, size)], even_chunk(size, chunk, group_size)))
    return Member(
        settings=settings,
        backend=backend,
        world=world,
        replica=replica,
        peers=peers,
        transport=transport,
        group=SumGroups(group),
        state=Trained(flats[WEIGHTS], None, gradients, moments),
        all_buckets=buckets,
        all_owned=buckets,
        broadcast_copies=lambda flat: None,
        flats=flats,
        arrays=arrays,
    )


def sums_gradients(settings: Settings) -> bool:
    """Whether a rank's gradients are summed with other ranks'."""
    return strategy_of(settings).lockstep or settings.group_size > 1


def strategy_state(settings: Settings) -> list[StateSpec]:
    """With the outer momentum, which may be switched on later."""
    return strategy_of(settings).state(settings.restating(outer_momentum=0.5))


def with_strategy_memory(member: Member, settings: Settings) -> Member:
    """Adds the flats and buffers that the strategy declares."""
    backend, dtype = member.backend, member.arrays[WEIGHTS].dtype
    largest = Gapless(shares(member.all_buckets, member.group.dense.size, 0)).size
    arrays, flats = dict(member.arrays), dict(member.flats)
    for name in (state.name for state in strategy_state(settings) if state.place != "mpi"):
        arrays[name] = allocate(backend, (largest,), dtype)
        flats[name] = PartialFlat(ResidentFlat(arrays[name]), member.buckets)
    here, chunk = settings.restating(device=backend.name), min(chunk_elements(), largest)
    for buffer in strategy_of(settings).buffers(here, largest, chunk, member.peers.size):
        if buffer.place != "mpi":
            wide = dtype if buffer.dtype == FP32 else buffer.dtype
            arrays[buffer.name] = allocate(backend, buffer.shape, wide, host=buffer.place == "host")
    return replace(member, settings=settings, flats=flats, arrays=arrays)
