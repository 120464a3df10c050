"""Plans a run on the ranks that were started, and refuses one that cannot fit."""

import ctypes
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from hpcopt.backend.base import Backend
from hpcopt.backend.cpu import memory as host_memory
from hpcopt.comm.group import Group
from hpcopt.config.option import Origin
from hpcopt.config.settings import SEARCHED, Settings
from hpcopt.errors import InputError
from hpcopt.layout.job import Job
from hpcopt.layout.spec import ModelSpec
from hpcopt.plan.cost.memory import footprints, gpu_runtime, tightest, utilization
from hpcopt.plan.hardware.gpus import recognise
from hpcopt.plan.hardware.hardware import Hardware, Node
from hpcopt.plan.hardware.rates import default_rates
from hpcopt.plan.hardware.this_machine import local_node
from hpcopt.plan.output.command import with_plan_file
from hpcopt.plan.output.figures import Figures, figures_of
from hpcopt.plan.search.methods import settle_method
from hpcopt.plan.search.remedies import explain_misfit
from hpcopt.plan.search.request import PlanRequest
from hpcopt.plan.search.search import best_layouts, closest_layout, settled_replicas
from hpcopt.store.plan_file import read_plan
from hpcopt.strategy.choice import strategy_of
from hpcopt.system.console import Warn
from hpcopt.system.paths import user_path


class Planned(NamedTuple):
    job: Job
    figures: Figures
    warnings: list[str]


Plan = Callable[[Settings], Planned]
"""`plan_run` for one model and its ranks."""


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class NodeReport:
    """What one node's ranks see."""

    node: Node
    host_now: int | None
    """The memory that is free, and what the ranks hold already."""
    cards: Sequence[Card]
    """One for each rank, or none."""


def _report(settings: Settings, backend: Backend, node: Group) -> NodeReport | None:
    """Collective. The node's first rank gets the result."""
    gpu = backend.gpu
    card = Card(gpu.name, gpu.uuid, gpu.total_bytes, backend.free_bytes() or 0) if gpu else None
    cards, resident = zip(*node.allgather((card, host_memory.peak_bytes())), strict=True)
    if node.rank:
        return None
    free = host_memory.free_bytes()
    now = None if free is None else free + sum(resident)
    return NodeReport(local_node(node.size, settings.offload_dir), now, cards if card else ())


def hardware_of(reports: Sequence[NodeReport]) -> tuple[Hardware, Hardware]:
    """The hardware as it is built, and as much of it as is free now."""
    built = Hardware("cpu", tuple(report.node for report in reports))
    now = Hardware("cpu", tuple(replace(report.node, host_bytes=report.host_now) for report in reports))
    cards = [card for report in reports for card in report.cards]
    if not cards:
        return built, now
    sharers = Counter(card.uuid for card in cards)
    smallest = min(cards, key=lambda card: card.total_bytes // sharers[card.uuid])
    built = replace(
        built,
        device="cuda",
        device_bytes=smallest.total_bytes // sharers[smallest.uuid],
        gpu=recognise(smallest.name),
        ranks_per_gpu=max(sharers.values()),
    )
    # The runtime's allowance is only an assumption, so no run is refused for it.
    free = min(card.free_bytes // sharers[card.uuid] for card in cards) + gpu_runtime(built.ranks)
    return built, replace(built, nodes=now.nodes, device_bytes=free)


def _fitting(question: PlanRequest) -> Job | None:
    """Within the target if possible, and otherwise as close to it as any layout comes."""
    if not strategy_of(question.settings).lockstep and not question.replicas:
        attempts = (replace(question, limit=limit) for limit in (question.limit, 1.0))
        question = replace(question, replicas=next(filter(None, map(settled_replicas, attempts)), None))
    layouts = best_layouts(question)
    if not layouts and (least := utilization(closest_layout(question), question.hardware)) <= 1:
        layouts = best_layouts(replace(question, limit=least))
    return layouts[0].job if layouts else None


def _misfit(question: PlanRequest) -> InputError:
    """Names the memory that is really free, without the allowance that `hardware_of` adds back."""
    now = question.hardware
    if now.device_bytes:
        now = replace(now, device_bytes=max(1, now.device_bytes - gpu_runtime(now.ranks)))
    question = replace(question, hardware=now)
    return InputError(explain_misfit(replace(question, limit=1.0), closest_layout(question))[0])


def choose(spec: ModelSpec, settings: Settings, built: Hardware, now: Hardware) -> Planned:
    """What is free now matters only where the usual choice does not fit into it."""
    if settings.sync_group == "node" and built.common_ranks != built.ranks_per_node:
        fewest = min(node.ranks for node in built.nodes)
        raise InputError(
            f"--sync-group node needs as many ranks on every node, and these have from {fewest} to "
            f"{built.ranks_per_node}.",
            "Start the same number on each, or give --sync-group a number of replicas.",
        )
    question = PlanRequest(spec, settings, built, default_rates(built, settings), settings.target_utilization)
    question, warnings = settle_method(question), []
    job = usual = _fitting(question)
    if job is None or tightest(footprints(job), now).utilization > 1:
        question = replace(question, hardware=now)
        if usual and not strategy_of(settings).lockstep:
            question = replace(question, replicas=usual.grid.dp)
        if (job := _fitting(question)) is None:
            raise _misfit(question)
        if usual:
            warnings.append(
                "Other programs hold memory that the usual layout needs, so a leaner one is used."
            )
    figures = figures_of(replace(question, limit=1.0), job)
    if (demand := tightest(footprints(job), question.hardware)).utilization > question.limit:
        warnings.append(f"Memory is tight: {demand}, which is over --target-utilization {question.limit:g}.")
    return Planned(job, figures, warnings)


def take_plan(settings: Settings, world: Group, warn: Warn) -> Settings:
    """Collective. Fills in what `--plan` holds."""
    if (name := settings.plan) is None:
        return settings
    filled, ranks = world.once(
        lambda: (with_plan_file(settings, world.size), read_plan(user_path(name)).grid.size)
    )
    if ranks != world.size:
        warn(
            f"{name} was planned for {ranks:,} ranks and this job has {world.size:,}, so its figures do not hold."
        )
    return filled


def return_freed_memory() -> None:
    """glibc keeps what tokenising and loading have freed, and a plan leaves no room for that."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def plan_run(spec: ModelSpec, settings: Settings, backend: Backend, world: Group, node: Group) -> Planned:
    """Collective. One rank decides, so that all agree."""
    reports = [report for report in world.allgather(_report(settings, backend, node)) if report]
    return world.once(lambda: choose(spec, settings, *hardware_of(reports)))


def plan_resized(usual: Job, settings: Settings, sizes: Mapping[str, float], plan: Plan) -> Planned:
    """Collective. Plans again, once the data has given other `sizes` than the `usual` job's."""
    settings, before = settings.layered(Origin.RECIPE, sizes), usual.settings.seq_len
    if sizes.get("seq_len", before) <= before:
        return plan(settings)
    # What a plan file's search chose was for the shorter sequences.
    settings = settings.without(*(name for name in SEARCHED if settings.origin(name) is Origin.PLANNER))
    try:
        return plan(settings)
    except InputError as error:
        error.cause = (
            f"The longest row needs --seq-len {settings.seq_len}; a shorter one that you give cuts such rows. "
            f"{error.cause}"
        )
        raise
