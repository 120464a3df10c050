"""Puts a model's weights on the ranks, without gradients or optimizer state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from hpcopt.backend.base import Backend
from hpcopt.comm.group import Group
from hpcopt.comm.ranks import Ranks
from hpcopt.config.option import Origin
from hpcopt.config.settings import Settings
from hpcopt.engine.declare import declare_forward
from hpcopt.engine.device import check_free_memory, open_device, start_backend
from hpcopt.engine.memory import Memory
from hpcopt.engine.readers import Readers
from hpcopt.engine.runner import Runner
from hpcopt.engine.sizing import make_job
from hpcopt.errors import InputError
from hpcopt.layout.buffers import Buffer, arrange, format_bytes
from hpcopt.layout.job import Job, RankSpec
from hpcopt.model.buffers import declare_model
from hpcopt.model.objectives.base import Objective
from hpcopt.model.objectives.cross_entropy import CrossEntropy
from hpcopt.store.trained_model import TrainedModel, open_model
from hpcopt.system.console import Warn

MACHINE_SETTINGS = ("device", "precision", "threads", "tp", "tp_uneven")


@contextmanager
def open_on_ranks(
    name: str, base: str | None, world: Group, revision: str | None = None
) -> Iterator[TrainedModel]:
    """Rank 0 goes first: it downloads, verifies, and settles which checkpoint is the newest."""
    with ExitStack() as stack:
        opened: list[TrainedModel] = []

        def open_as(name: str) -> str:
            opened.append(stack.enter_context(open_model(name, base, world.rank == 0, revision)))
            if opened[0].has_adapters:
                _ = opened[0].base
            return opened[0].name

        settled = world.once(lambda: open_as(name))
        with world.agreed():
            if not opened:
                open_as(settled)
        yield opened[0]


def _job(model: TrainedModel, settings: Settings, ranks: int) -> Job:
    """Adapters stay apart from their base, so that they are as exact, and NF4 as small, as in training."""
    if model.precision:
        settings = settings.layered(Origin.CHECKPOINT, {"precision": model.precision})
    job, own = make_job(model.spec, settings, ranks), model.settings
    adapters = own.values(("method", "lora_rank", "lora_alpha", "lora_targets"))
    return replace(job, settings=job.settings.restating(**adapters).knowing(token_ids=own.token_rows))


def _allocate(job: Job, buffers: Sequence[Buffer], backend: Backend) -> Memory:
    needed, free = arrange(buffers).totals["device"], backend.free_bytes()
    if free is not None and needed > free:
        raise InputError(
            f"Out of memory: a rank on {backend.description} needs {format_bytes(needed)}, and "
            f"{format_bytes(free)} is free. Try {'' if job.low_precision else '--precision bf16, '}fewer tokens "
            "at once, or more ranks with --tp."
        )
    return Memory(job, buffers, backend)


def _fill(runner: Runner, model: TrainedModel) -> None:
    state, ranks = runner.state, runner.ranks
    readers = Readers(ranks.world, ranks.world)
    state.load_for_forward(model.trained, readers)
    frozen = state.load_frozen(model.base, readers) if model.has_adapters else 0
    fingerprint = runner.fingerprint(frozen)
    with ranks.world.agreed():
        model.check_base(fingerprint)


@contextmanager
def load_runner(
    model: TrainedModel,
    settings: Settings,
    world: Group,
    warn: Warn,
    buffers: Callable[[RankSpec], list[Buffer]] = lambda part: declare_model(part, backward=False),
    objective: type[Objective] = CrossEntropy,
) -> Iterator[Runner]:
    """Collective. `settings` gives the machine, the layout and the size of a batch, and `buffers` the model's."""
    node = world.split_by_node()
    backend, settings, _ = open_device(settings, world, node)
    with world.agreed():
        job = _job(model, settings, world.size)
    ranks = Ranks.arrange(world, node, job.grid, kv_heads=job.spec.kv_heads)
    part = RankSpec(job, ranks.position)
    with world.agreed():
        memory = _allocate(job, declare_forward(part, buffers(part)), backend)
    start_backend(backend, part, memory, world, node, warn)
    node.free()
    runner = Runner(part, ranks, backend, memory, objective)
    check_free_memory(backend, part, memory, world, warn)
    _fill(runner, model)
    yield runner
    runner.close()
    ranks.free()
