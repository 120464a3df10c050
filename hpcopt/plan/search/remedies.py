"""Where nothing fits: changes that would, smallest first. Each is tried by planning again."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from math import ceil, floor

from hpcopt.config.groups.base import flag
from hpcopt.config.option import Origin
from hpcopt.config.settings import SEARCHED
from hpcopt.errors import InputError
from hpcopt.layout.job import Job
from hpcopt.plan.cost.memory import Demand, Footprint, footprints, tightest
from hpcopt.plan.hardware.gpus import GIB
from hpcopt.plan.output.command import flag_words, telling_names
from hpcopt.plan.search.layouts import cp_sizes
from hpcopt.plan.search.methods import METHODS, RANKS, with_method
from hpcopt.plan.search.request import PlanRequest
from hpcopt.plan.search.search import MOST_UTILIZATION, anything_fits, best_layouts

Remedy = tuple[str, PlanRequest]

_SHOWN = 3
_SHORTEST_SEQUENCE = 256
_MOST_RANKS = 16384


def _setting(question: PlanRequest, name: str, values: Iterable[object]) -> Iterator[Remedy]:
    return ((f"{flag(name)} {value}", question.fixing(**{name: value})) for value in values)


def _freed(question: PlanRequest) -> Iterator[Remedy]:
    fixed = [name for name in SEARCHED if name in question.settings.given]
    singly = [[name] for name in fixed]
    for names in [*singly, fixed] if len(fixed) > 1 else singly:
        folder = ["offload_dir"] if any(name.startswith("offload") for name in names) else []
        yield f"{' and '.join(map(flag, names))} left out", question.opening(*names, *folder)


def _unkept(question: PlanRequest) -> Iterator[Remedy]:
    """For a layout that a checkpoint or a plan file brought."""
    if kept := [
        name for name in SEARCHED if question.settings.origin(name) in (Origin.CHECKPOINT, Origin.PLANNER)
    ]:
        freed = question.opening(*kept)
        for other in best_layouts(freed):
            settings, names = other.job.settings, telling_names(other.job, SEARCHED)
            if question.settings.offload_activations and not settings.offloads:
                names.append("offload_activations")
            yield " ".join(flag_words(settings, names)), freed


def _narrower(question: PlanRequest) -> Iterator[Remedy]:
    gpu = question.hardware.gpu
    if question.settings.precision == "fp32":
        precision = "fp16" if gpu and not gpu.has_bf16 else "bf16"
        yield f"--precision {precision}", question.fixing(precision=precision)


def _shorter(question: PlanRequest) -> Iterator[Remedy]:
    length = question.job().settings.seq_len
    while (length := length // 2) >= _SHORTEST_SEQUENCE:
        yield f"--seq-len {length}", question.fixing(seq_len=length)


def _fewer_trained(question: PlanRequest) -> Iterator[Remedy]:
    for method in METHODS[METHODS.index(question.settings.method) + 1 :]:
        yield f"--method {method}", with_method(question, method)
    for words, narrower in _narrower(question):
        yield f"--method qlora {words}", with_method(narrower, "qlora")


def _more_ranks(question: PlanRequest) -> Iterator[Remedy]:
    hardware = question.hardware
    while hardware.ranks < _MOST_RANKS:
        hardware = replace(hardware, nodes=2 * hardware.nodes)
        yield f"{len(hardware.nodes)} such nodes", replace(question, hardware=hardware)


def _more_memory(question: PlanRequest, replica: list[Footprint]) -> Iterator[Remedy]:
    """Of one resource after another, since a leaner layout may then do. The last change always works."""
    hardware, sizes = question.hardware, []
    while (demand := tightest(replica, hardware)).utilization > question.limit:
        size = (floor(demand.needed / question.limit / GIB) + 1) * GIB
        on_disk = demand.resource == "disk"
        if demand.resource == "GPU memory":
            hardware = replace(hardware, device_bytes=size)
        else:
            hardware = hardware.with_nodes(**{"disk_bytes" if on_disk else "host_bytes": size})
        sizes.append(f"{size // GIB:,} GiB of {'disk (--offload-dir)' if on_disk else demand.resource}")
        yield " and ".join(sizes), replace(question, hardware=hardware)


def _works(change: Remedy) -> bool:
    with suppress(InputError):
        return anything_fits(change[1])
    return False


def _kinds(question: PlanRequest, replica: list[Footprint], demand: Demand) -> Iterator[Iterable[Remedy]]:
    settings, is_open = question.settings, question.settings.is_open
    if settings.async_save:
        yield [("--no-async-save", question.fixing(async_save=False))]
    # Beside a given --tp and --pp, the search leaves --cp alone.
    if is_open("cp") and not (is_open("tp") or is_open("pp")):
        yield _setting(question, "cp", cp_sizes(question.job())[1:])
    yield _freed(question)
    yield _unkept(question)
    if question.limit < (needed := ceil(100 * demand.utilization) / 100) <= MOST_UTILIZATION:
        yield [(f"--target-utilization {needed:g}", replace(question, limit=needed))]
    yield _narrower(question)
    if is_open("optimizer_bits"):
        yield _setting(question, "optimizer_bits", [8])
    if settings.method != "full" and not settings.adapter:
        yield _setting(question, "lora_rank", (rank for rank in RANKS if rank < settings.lora_rank))
    yield _shorter(question)
    yield _fewer_trained(question)
    yield _more_ranks(question)
    yield _more_memory(question, replica)


def explain_misfit(question: PlanRequest, closest: Job) -> tuple[str, list[str]]:
    """One message, and the changes that it names: of each kind, the least that is enough."""
    replica = footprints(closest)
    demand = tightest(replica, question.hardware)
    least = (next(filter(_works, kind), None) for kind in _kinds(question, replica, demand))
    changes = [words for words, _ in islice(filter(None, least), _SHOWN)]
    allowed = f", of which a plan may fill {question.limit:.0%}" if question.limit < 1 else ""
    shortage = f"This run does not fit: in the closest layout {demand}{allowed}."
    return f"{shortage} {describe_remedies(changes)}.", changes


def describe_remedies(changes: list[str]) -> str:
    return f"It would fit with {', or with '.join(changes)}" if changes else "No single change makes it fit"
