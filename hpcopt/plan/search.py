"""Finds the layouts that fit, best first, among those that the settings leave open."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import inf, log2
from typing import Any

from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.layout.defaults import make_job
from hpcopt.layout.grid import tp_sizes
from hpcopt.layout.job import Job
from hpcopt.layout.rules import check_settings
from hpcopt.layout.spec import ModelSpec
from hpcopt.plan.hardware import Hardware
from hpcopt.plan.memory import utilization
from hpcopt.plan.rates import ASSUMED, DATASHEET, Rates
from hpcopt.plan.timing import StepTime, TimeModel

SWITCHES = ("tp", "pp", "zero", "sequence_parallel", "recompute", "offload")
SEARCHED = (*SWITCHES, "micro_batch_size")
MOST_UTILIZATION = 0.95

# How many times faster than plain data parallelism a layout must be to displace it: less for better rates.
_MARGINS = {ASSUMED: 1.5, DATASHEET: 1.25}
_MEASURED_MARGIN = 1.1
_COST_OF_A_SWITCH = 1.02
_COST_OF_A_SMALLER_BATCH = 1.05
_SHORT_SEGMENTS = (1, 2, 4)


@dataclass(frozen=True)
class Question:
    spec: ModelSpec
    settings: Settings
    """With the device, its precision and its threads decided."""
    hardware: Hardware
    rates: Rates
    limit: float
    """The share of memory that a layout may fill."""

    def is_open(self, name: str) -> bool:
        return name not in self.settings.given and name not in self.settings.kept

    def fixing(self, **values: Any) -> "Question":
        settings = self.settings
        return replace(self, settings=replace(settings, **values, kept=settings.kept | frozenset(values)))

    def opening(self, *names: str) -> "Question":
        settings, defaults = self.settings, {name: getattr(Settings, name) for name in names}
        freed = replace(
            settings, **defaults, given=settings.given - set(names), kept=settings.kept - set(names)
        )
        return replace(self, settings=freed)

    def job(self) -> Job:
        """With the defaults for whatever is open."""
        return make_job(self.spec, self.settings, self.hardware.ranks)

    def time(self, job: Job) -> StepTime:
        return TimeModel(job, self.hardware, self.rates).step()

    @property
    def margin(self) -> float:
        return _MARGINS.get(self.rates.origins["matmul"], _MEASURED_MARGIN)


@dataclass(frozen=True)
class Candidate:
    job: Job
    time: StepTime
    order: tuple[int, float]
    """The lowest wins."""


class _OnGrid:
    """The layouts with one choice of tp and pp."""

    def __init__(self, question: Question, base: Job, offloads: tuple[str, ...]) -> None:
        self._question, self._base = question, base
        settings, grid = base.settings, base.grid
        micro, half = settings.micro_batch_size, -(-base.spec.layers // grid.pp // 2)
        options: dict[str, tuple[Any, ...]] = {
            "zero": (False, True) if grid.dp > 1 and settings.strategy == "sync" else (False,),
            "sequence_parallel": (False, True) if grid.tp > 1 else (False,),
            # Two segments recompute only half of the layers.
            "recompute": tuple(dict.fromkeys((0, *_SHORT_SEGMENTS, half))),
            "micro_batch_size": tuple(micro >> halvings for halvings in range(micro.bit_length())),
        }
        self._options: dict[str, tuple[Any, ...]] = {
            name: values if question.is_open(name) else (getattr(settings, name),)
            for name, values in options.items()
        }
        self._options["offload"] = offloads

    def _jobs(self, **narrowed: tuple[Any, ...]) -> Iterator[Job]:
        base, options = self._base, self._options | narrowed
        for values in product(*options.values()):
            yield Job(base.spec, replace(base.settings, **dict(zip(options, values, strict=True))), base.grid)

    def _rated(self, job: Job) -> Candidate:
        question, settings = self._question, job.settings
        time = question.time(job)
        switched = sum(question.is_open(n) and getattr(settings, n) != getattr(Settings, n) for n in SWITCHES)
        # Each doubling of a pipeline counts as a switch.
        cost = (
            time.total
            * (question.margin if switched else 1)
            * _COST_OF_A_SWITCH ** (switched + log2(job.grid.pp))
        )
        if settings.micro_batch_size < self._base.settings.micro_batch_size:
            cost *= _COST_OF_A_SMALLER_BATCH
        # Outside sync the number of replicas shapes the result, so speed must not decide it.
        return Candidate(job, time, (0 if settings.strategy == "sync" else -job.grid.dp, cost))

    @cached_property
    def bound(self) -> tuple[int, float]:
        """No layout here comes before this, since recomputation only adds time."""
        return min(self._rated(job).order for job in self._jobs(recompute=self._options["recompute"][:1]))

    def leanest(self) -> Iterator[Job]:
        """Whichever layout here needs the least memory is among these."""
        return filter(_allowed, self._jobs(micro_batch_size=self._options["micro_batch_size"][-1:]))

    def _fits(self, job: Job) -> bool:
        return utilization(job, self._question.hardware, self._question.limit) <= self._question.limit

    def can_fit(self) -> bool:
        # Backward, since the last have every saving switched on.
        return any(map(self._fits, reversed(list(self.leanest()))))

    def fitting(self, count: int) -> list[Candidate]:
        """The best, and others that differ from it by more than the size of their batches or segments."""
        found: dict[tuple[Any, ...], Candidate] = {}
        for candidate in sorted(map(self._rated, self._jobs()), key=lambda candidate: candidate.order):
            settings = candidate.job.settings
            kind = (settings.zero, bool(settings.recompute), settings.offload)
            if kind not in found and self._fits(candidate.job) and _allowed(candidate.job):
                found[kind] = candidate
                if len(found) == count:
                    break
        return list(found.values())


def _allowed(job: Job) -> bool:
    with suppress(InputError):
        check_settings(job.settings)
        return True
    return False


def _bases(question: Question) -> list[Job]:
    """A job for each grid, with the batch that the flags alone imply. Bad settings are refused here."""
    plain, hardware, spec = question.job(), question.hardware, question.spec
    if hardware.common_ranks % plain.grid.tp:
        raise InputError(
            f"--tp {plain.grid.tp} would split a layer across nodes, since it does not divide the ranks of each. "
            f"Start a multiple of {plain.grid.tp} ranks on each node, or use --pp between nodes."
        )
    question = question.fixing(global_batch_size=plain.settings.global_batch_size)
    tps = tp_sizes(spec, plain.settings.tp_uneven) if question.is_open("tp") else [plain.grid.tp]
    pps = range(1, spec.layers + 1) if question.is_open("pp") else [plain.grid.pp]
    bases = []
    for tp, pp in product(tps, pps):
        if hardware.common_ranks % tp == 0 and hardware.ranks % (tp * pp) == 0:
            with suppress(InputError):
                bases.append(question.fixing(tp=tp, pp=pp).job())
    return bases


def _tiers(question: Question) -> Iterator[list[_OnGrid]]:
    """Offload comes into question only where nothing fits without it."""
    bases, open_ = _bases(question), question.is_open("offload")
    for offloads in (("none",), ("optimizer", "params")) if open_ else ((question.settings.offload,),):
        yield [_OnGrid(question, base, offloads) for base in bases]


def best_layouts(question: Question, count: int = 1) -> list[Candidate]:
    """Empty if nothing fits."""
    found: list[Candidate] = []
    for grids in _tiers(question):
        for grid in sorted(grids, key=lambda grid: grid.bound):
            if len(found) == count and found[-1].order <= grid.bound:
                break
            if grid.can_fit():
                found += grid.fitting(-(-count // len(grids)))
                found = sorted(found, key=lambda candidate: candidate.order)[:count]
        if found:
            break
    return found


def anything_fits(question: Question) -> bool:
    return any(grid.can_fit() for grids in _tiers(question) for grid in reversed(grids))


def closest_layout(question: Question) -> Job:
    """The one that asks least of the scarcest resource."""
    least, closest = inf, question.job()
    for grids in _tiers(question):
        for job in (job for grid in reversed(grids) for job in grid.leanest()):
            if (used := utilization(job, question.hardware, least)) < least:
                least, closest = used, job
    return closest
