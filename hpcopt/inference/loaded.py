"""Puts a model's weights on the ranks, without gradients or optimizer state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from hpcopt.backend.base import Backend
from hpcopt.comm.group import Group
from hpcopt.comm.ranks import Ranks
from hpcopt.config.settings import Settings
from hpcopt.engine.declare import declare
from hpcopt.engine.device import open_device, start_backend
from hpcopt.engine.memory import Memory
from hpcopt.engine.state import State
from hpcopt.engine.transports import Transports, connect
from hpcopt.errors import InputError
from hpcopt.hdf5.checksum import MODULUS
from hpcopt.layout.buffers import Buffer, arrange, format_bytes
from hpcopt.layout.defaults import make_job
from hpcopt.layout.job import Job, Part
from hpcopt.layout.tensors import ROLES
from hpcopt.model.buffers import declare_model
from hpcopt.model.weights import Weights
from hpcopt.store.trained_model import TrainedModel, open_model

MACHINE_SETTINGS = ("device", "precision", "threads", "tp", "tp_uneven")
_FOR_TRAINING = ("gradients", "optimizer", "strategy")
_FOR_GRADIENTS = ("comm.copies", "comm.staging.dp", "comm.staging.ends")

Warn = Callable[[str], None]


@contextmanager
def open_on_ranks(name: str, base: str | None, world: Group) -> Iterator[TrainedModel]:
    """Rank 0 goes first: it downloads, verifies, and settles which checkpoint is the newest."""
    with ExitStack() as stack:
        opened: list[TrainedModel] = []

        def open_as(name: str) -> str:
            opened.append(stack.enter_context(open_model(name, base, verify=world.rank == 0)))
            if opened[0].has_adapters:
                _ = opened[0].base
            return opened[0].name

        settled = world.once(lambda: open_as(name))
        with world.agreed():
            if not opened:
                open_as(settled)
        yield opened[0]


def _beside_model(part: Part) -> list[Buffer]:
    model = declare_model(part)
    kept = (b for b in declare(part) if b.category not in _FOR_TRAINING and b.name not in _FOR_GRADIENTS)
    return [buffer for buffer in kept if buffer not in model]


@dataclass(frozen=True)
class Loaded:
    part: Part
    ranks: Ranks
    backend: Backend
    memory: Memory
    transports: Transports
    weights: Weights


def sized(asked: Settings, sequences: int, seq_len: int) -> Settings:
    given = asked.given | {"global_batch_size", "seq_len"}
    return replace(asked, global_batch_size=sequences, seq_len=seq_len, given=given)


def _job(model: TrainedModel, settings: Settings, ranks: int) -> Job:
    """Adapters stay apart from their base, so that they are as exact, and NF4 as small, as in training."""
    job, own = make_job(model.spec, settings, ranks), model.settings
    adapters = {name: getattr(own, name) for name in ("method", "lora_rank", "lora_alpha", "lora_targets")}
    return replace(job, settings=replace(job.settings, **adapters))


def _allocate(job: Job, buffers: Sequence[Buffer], backend: Backend) -> Memory:
    needed, free = arrange(buffers).totals["device"], backend.free_bytes()
    if free is not None and needed > free:
        raise InputError(
            f"Out of memory: a rank on {backend.description} needs {format_bytes(needed)}, and "
            f"{format_bytes(free)} is free. Try {'' if job.low_precision else '--precision bf16, '}fewer tokens "
            "at once, or more ranks with --tp."
        )
    return Memory(job, buffers, backend)


def _fill(state: State, model: TrainedModel, ranks: Ranks) -> None:
    with ranks.world.agreed():
        state.load(state.flats["trained"], model.trained)
        frozen = state.load_frozen(model.base) if model.has_adapters else 0
    fingerprint = f"{sum(ranks.replica.allgather(frozen)) % MODULUS:016x}"
    with ranks.world.agreed():
        model.check_base(fingerprint)


@contextmanager
def load(
    model: TrainedModel,
    settings: Settings,
    world: Group,
    warn: Warn,
    buffers: Callable[[Part], list[Buffer]] = lambda part: declare_model(part, backward=False),
) -> Iterator[Loaded]:
    """Collective. `settings` gives the machine, the layout and the size of a batch, and `buffers` the model's."""
    node = world.split_by_node()
    backend, settings, _ = open_device(settings, world, node)
    with world.agreed():
        job = _job(model, settings.with_defaults(precision=model.precision or settings.precision), world.size)
    ranks = Ranks.arrange(world, node, job.grid)
    part = Part(job, ranks.position)
    with world.agreed():
        memory = _allocate(job, _beside_model(part) + buffers(part), backend)
    start_backend(backend, part, memory, world, node, warn)
    node.free()
    state = State(part, memory, backend)
    _fill(state, model, ranks)
    flats = {role: state.flats[role] for role in ROLES if role in state.flats}
    weights = Weights(backend.ops, flats, None, memory.arrays.get("model.widened"))
    yield Loaded(part, ranks, backend, memory, connect(ranks, backend, job.settings, memory.arrays), weights)
    backend.synchronize()
    ranks.free()
