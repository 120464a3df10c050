"""What would make a plan better. Every figure in a piece of advice comes from planning again."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import ceil
from typing import Any

from hpcopt.config.groups.base import flag
from hpcopt.config.settings import OPTIONS
from hpcopt.errors import InputError
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import format_bytes
from hpcopt.layout.job import Job
from hpcopt.plan.cost.compute import idle_attention
from hpcopt.plan.cost.update import iteration_seconds
from hpcopt.plan.output.figures import Figures
from hpcopt.plan.search.methods import METHODS, with_method
from hpcopt.plan.search.request import PlanRequest
from hpcopt.plan.search.search import MOST_UTILIZATION, Candidate, best_layouts
from hpcopt.strategy.advice import SLOW_LINK_CHOICES
from hpcopt.strategy.choice import strategy_of

_NOTABLE_SHARE = 0.1
_SLOW_LINK_SHARE = 0.15
_MOST_ITERATION = 0.3
"""Of a step. Studies of models near 1B find that Muon saves at most this share of the tokens."""
_LONGEST_PERIOD = 10_000
_NOTABLE_GAIN = 1.05
_STRATEGY = ("zero_stage", *(name for name, option in OPTIONS.items() if option.group == "strategy"))


def _speed(candidate: Candidate) -> float:
    settings = candidate.job.settings
    return settings.global_batch_size * settings.computed_tokens / candidate.time.total


def _gain(chosen: Candidate, changed: PlanRequest) -> Iterator[str]:
    """Yields once, if the changed question has a notably faster answer."""
    for other in best_layouts(changed):
        if (ratio := _speed(other) / _speed(chosen)) >= _NOTABLE_GAIN:
            yield f"{ratio:.2f} times the tokens/s"


def _period(question: PlanRequest, chosen: Candidate) -> Iterator[str]:
    job, time = chosen.job, chosen.time

    def is_cheap(period: int) -> bool:
        rarer = question.time(replace(job, settings=job.settings.choosing(sync_every=period)))
        return rarer.dp <= _NOTABLE_SHARE * rarer.total

    if strategy_of(job.settings).lockstep or is_cheap(job.settings.sync_every):
        return
    periods = range(job.settings.sync_every, _LONGEST_PERIOD)
    if (index := bisect_left(periods, True, key=is_cheap)) < len(periods):
        yield (
            f"Exchanges between replicas take {time.dp / time.total:.0%} of a step; with --sync-every "
            f"{periods[index]} they would take under {_NOTABLE_SHARE:.0%}, and the loss would be higher."
        )


def _thrifty_plans(
    question: PlanRequest, chosen: Candidate
) -> Iterator[tuple[Candidate, dict[str, Any], float]]:
    """The least lossy first. Fewer, larger replicas lose less, so each node is one where it can be."""
    hardware, batch = question.hardware, chosen.job.settings.global_batch_size
    grouped = {"sync_group": "node"} if len(hardware.nodes) > 1 and hardware.common_ranks > 1 else {}
    opened = question.opening(*_STRATEGY)
    for values, loss in SLOW_LINK_CHOICES:
        with suppress(InputError):  # The batch may be too small for every replica to have a share.
            for layout in best_layouts(opened.fixing(global_batch_size=batch, **values, **grouped)):
                yield layout, values | grouped, loss
                if layout.time.dp <= _NOTABLE_SHARE * layout.time.total:
                    return


def _slow_link(question: PlanRequest, chosen: Candidate) -> Iterator[str]:
    """The search may have fled the link into a pipeline, so its transfers count too."""
    time = chosen.time
    share = (time.dp + time.pp) / time.total
    if chosen.job.settings.in_background or share <= _SLOW_LINK_SHARE:
        return
    plans = list(_thrifty_plans(question, chosen))
    for layout, values, loss in plans:
        saved, fastest = 1 - layout.time.total / time.total, min(plan.time.total for plan, *_ in plans)
        is_near_fastest = layout.time.total <= _NOTABLE_GAIN * fastest
        if saved >= _NOTABLE_SHARE and is_near_fastest and (groups := layout.job.sync_groups) > 1:
            flags = " ".join(f"{flag(name)} {value}" for name, value in values.items())
            dropped = [flag(name) for name in _STRATEGY if name in question.settings.given - values.keys()]
            instead = f", without {', '.join(dropped)}" if dropped else ""
            more = f"; with {groups:,} the gap will be wider" if groups > 4 else ""
            yield (
                f"Transfers between replicas and stages take {share:.0%} of a step; a plan with {flags} saves "
                f"{saved:.0%} of the time{instead}. Expect a loss {loss:.0%} above synchronous training's for the "
                f"same tokens, as measured on a small model with 4 replicas{more}."
            )
            return


def _batch(question: PlanRequest, chosen: Candidate) -> Iterator[str]:
    job, time = chosen.job, chosen.time
    batch, grid = job.settings.global_batch_size, job.grid
    kept = {"tp": grid.tp, "cp": grid.cp, "pp": grid.pp, "ep": grid.ep}
    if batch % grid.dp:
        cause = f"{batch} sequences do not divide among {grid.dp} replicas"
        better = ceil_div(batch, grid.dp) * grid.dp
    elif time.bubble > _NOTABLE_SHARE * time.total:
        cause, better = f"The pipeline idles for {time.bubble / time.total:.0%} of a step", 4 * batch
    elif (idle := idle_attention(job)) > _NOTABLE_SHARE:
        cause = (
            f"{job.spec.heads} heads on {grid.tp * grid.cp} ranks leave {idle:.0%} of attention's time idle"
        )
        better, kept = 2 * batch, {}
    else:
        return
    for gain in _gain(chosen, question.fixing(global_batch_size=better, **kept)):
        yield f"{cause}; --global-batch-size {better} would give {gain}, but changes the loss curve."


def _iteration(question: PlanRequest, chosen: Candidate) -> Iterator[str]:
    job, batch = chosen.job, chosen.job.settings.global_batch_size
    share = iteration_seconds(job, ceil_div(job.spec.layers, job.grid.pp), question.rates) / chosen.time.total
    if share > _MOST_ITERATION:
        enough = ceil(batch * share / (1 - share) / _NOTABLE_SHARE / job.grid.dp) * job.grid.dp
        yield (
            f"The batch is too small for Muon to pay: its iteration takes {share:.0%} of a step, which a large model "
            f"does not win back in tokens. Use --global-batch-size {enough}, or --optimizer adamw."
        )


def _memory(question: PlanRequest, chosen: Candidate) -> Iterator[str]:
    settings, time = chosen.job.settings, chosen.time
    share = (time.recompute + time.offload) / time.total
    if share <= _NOTABLE_SHARE:
        return
    cause = f"Recomputation and offload take {share:.0%} of a step"
    for gain in _gain(chosen, replace(question, limit=MOST_UTILIZATION)):
        yield f"{cause}; --target-utilization {MOST_UTILIZATION} would give {gain}."
    if settings.async_save and "async_save" in settings.given:
        for gain in _gain(chosen, question.fixing(async_save=False)):
            yield f"{cause}; --no-async-save frees the checkpoint's copy in host memory, and would give {gain}."
    if fixed := [name for name in ("recompute", "offload_activations", "offload") if name in settings.given]:
        for gain in _gain(chosen, question.opening(*fixed, "offload_dir")):
            yield f"{cause}; leaving out {' and '.join(map(flag, fixed))} would give {gain}."
    if settings.offloads:
        for method in METHODS[METHODS.index(settings.method) + 1 :]:
            lighter = with_method(question.opening("offload_dir"), method).fixing(
                offload="none", offload_activations=False
            )
            for gain in _gain(chosen, lighter):
                yield f"--method {method} fits without offload, and would give {gain}."
                return


def _precision(question: PlanRequest, chosen: Candidate) -> Iterator[str]:
    gpu, rates = question.hardware.gpu, question.rates
    given = chosen.job.settings.precision
    if gpu and gpu.peak(given) < gpu.peak("fp16"):
        precision = "bf16" if gpu.has_bf16 else "fp16"
        ratio = gpu.peak(precision) / gpu.peak(given)
        faster = replace(rates, matmul=ratio * rates.matmul, attention=ratio * rates.attention)
        for gain in _gain(chosen, replace(question, rates=faster).fixing(precision=precision)):
            yield f"{given} leaves the tensor cores idle; --precision {precision} would give {gain}."


def _assumed_host(job: Job, figures: Figures) -> Iterator[str]:
    needed, present = figures["node_host_bytes"], figures["hardware"]["host_bytes"]
    if figures["hardware"]["host_assumed"] and (job.settings.offloads or needed > _NOTABLE_SHARE * present):
        yield (
            f"This needs {format_bytes(needed)} of host memory per node, and assumes {format_bytes(present)}. "
            "Give the real size with --host-memory."
        )


def advise(question: PlanRequest, chosen: Candidate, figures: Figures) -> Iterator[str]:
    yield from _assumed_host(chosen.job, figures)
    for topic in (_slow_link, _period, _batch, _iteration, _memory, _precision):
        yield from topic(question, chosen)
    if len(question.hardware.nodes) > 1:
        yield "srun may need --mpi=pmi2 (MPICH) or --mpi=pmix (Open MPI); `hpcopt sbatch` picks it for you."
