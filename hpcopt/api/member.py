"""Sets one rank up as a whole replica, the way that the engine does for the trainer."""

from typing import Any

import numpy as np

from hpcopt.api.arrays import Parameters
from hpcopt.api.keywords import without_flags
from hpcopt.backend.base import Backend
from hpcopt.backend.cpu.backend import CpuBackend
from hpcopt.backend.flat import ResidentFlat
from hpcopt.backend.ops import Array
from hpcopt.backend.reference import ReferenceOps
from hpcopt.comm.group import Group
from hpcopt.comm.mpi_transport import STAGING_SLOTS, MpiTransport
from hpcopt.comm.route import Gpu, Route, choose_route
from hpcopt.comm.transport import Transport
from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.layout.buffers import DType
from hpcopt.layout.spans import Span, chunk_elements, cut
from hpcopt.optim.local import Trained, moment_names
from hpcopt.strategy.base import Member
from hpcopt.strategy.choice import strategy_of

WEIGHTS, GRADIENTS = "weights", "gradients"


def _backend(parameters: Parameters) -> Backend:
    backend: Backend = CpuBackend()
    if parameters.xp is not np:
        from hpcopt.backend.cuda.backend import CudaBackend

        backend = CudaBackend(parameters.arrays[0].device.id)
    # The only operations that take fp64 too, and that need no compiler.
    backend.ops = ReferenceOps(parameters.xp)
    return backend


def _route(backend: Any, settings: Settings, ranks: Group) -> Route:
    gpu = None
    if not backend.on_host:
        from hpcopt.backend.cuda.nccl import nccl_problem

        gpu = Gpu(backend.uuid, nccl_problem)
    try:
        return choose_route(settings.transport, ranks, gpu)
    except InputError as error:
        raise InputError(without_flags(error.cause), without_flags(error.remedy)) from None


def _transport(backend: Any, world: Group, over_nccl: bool, chunk_bytes: int) -> Transport:
    if over_nccl:
        from hpcopt.backend.cuda.nccl import NcclTransport

        return NcclTransport(backend, world.rank, world.size, world.bcast)
    # Even a CUDA-aware MPI gets host memory, since the caller may be running NCCL beside it.
    staging = None
    if not backend.on_host:
        staging = backend.allocate_host(STAGING_SLOTS * chunk_bytes).reshape(STAGING_SLOTS, -1)
    return MpiTransport(world, backend, lambda out, x: backend.ops.combine(out, 1.0, x), None, staging)


def make_member(parameters: Parameters, settings: Settings, caller: Group) -> Member:
    """Collective. It works on a duplicate of `caller`, and its `arrays` also hold every flat, by name."""
    backend, size, dtype = _backend(parameters), parameters.size, parameters.dtype
    chunk, kind = min(chunk_elements(), size), strategy_of(settings)
    over_nccl = _route(backend, settings, caller).kind == "nccl" and not kind.one_sided
    world = Group(caller.comm.Dup())
    transport = _transport(backend, world, over_nccl, chunk * dtype.itemsize)

    def zeros(count: int, kind: DType = dtype, host: bool = False) -> Array:
        return (backend.allocate_host if host else backend.allocate)(count * kind.itemsize).view(kind)

    # Either momentum may be switched on later.
    widest = settings.restating(momentum=0.5, outer_momentum=0.5, device=backend.name)
    moments, kept = moment_names(widest), (spec.name for spec in kind.state(widest) if spec.place != "mpi")
    arrays = {name: zeros(size) for name in (WEIGHTS, GRADIENTS, *moments, *kept)}
    flats = {name: ResidentFlat(array) for name, array in arrays.items()}
    for buffer in kind.buffers(widest, size, chunk, world.size):
        if buffer.place != "mpi":
            wide = np.promote_types(buffer.dtype, dtype)
            arrays[buffer.name] = zeros(buffer.shape[0], wide, host=buffer.place == "host")
    buckets = list(cut([Span(0, size)], chunk))
    return Member(
        settings=settings,
        backend=backend,
        world=world,
        replica=world.split(world.rank),
        peers=world,
        transport=transport,
        state=Trained(flats[WEIGHTS], None, flats[GRADIENTS], {name: flats[name] for name in moments}),
        buckets=buckets,
        owned=buckets,
        share_copies=lambda flat: None,
        flats=flats,
        arrays=arrays,
    )
