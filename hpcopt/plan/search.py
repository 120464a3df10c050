"""Finds the layouts that fit, best first, among those that the settings leave open."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import inf, log2, nextafter
from typing import Any

from hpcopt.config.option import Origin
from hpcopt.config.rules import check_settings
from hpcopt.config.settings import OPTIONS, SWITCHES, Settings
from hpcopt.engine.sizing import make_job
from hpcopt.errors import InputError
from hpcopt.layout.grid import tp_sizes
from hpcopt.layout.job import Job
from hpcopt.layout.spec import ModelSpec
from hpcopt.plan.hardware import Hardware
from hpcopt.plan.lower_bounds import layer_bytes, weight_bytes, working_bytes
from hpcopt.plan.memory import gpu_runtime, utilization
from hpcopt.plan.rates import ASSUMED, DATASHEET, Rates
from hpcopt.plan.timing import StepTime, TimeModel
from hpcopt.strategy.choice import strategy_of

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

    def fixing(self, **values: Any) -> "Question":
        return replace(self, settings=self.settings.choosing(**values))

    def opening(self, *names: str) -> "Question":
        return replace(self, settings=self.settings.without(*names))

    def job(self) -> Job:
        """With the defaults for whatever is open."""
        return make_job(self.spec, self.settings, self.hardware.ranks, self.hardware.common_ranks)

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
            "zero": (False, True) if base.in_lockstep > 1 else (False,),
            "sequence_parallel": (False, True) if grid.tp > 1 else (False,),
            # Two segments recompute only half of the layers.
            "recompute": tuple(dict.fromkeys((0, *_SHORT_SEGMENTS, half))),
            "micro_batch_size": tuple(micro >> halvings for halvings in range(micro.bit_length())),
        }
        self._options: dict[str, tuple[Any, ...]] = {
            name: values if question.settings.is_open(name) else (getattr(settings, name),)
            for name, values in options.items()
        }
        self._options["offload"] = offloads

    def _jobs(self, **narrowed: tuple[Any, ...]) -> Iterator[Job]:
        base, options = self._base, self._options | narrowed
        for values in product(*options.values()):
            settings = base.settings.layered(Origin.PLANNER, dict(zip(options, values, strict=True)))
            yield Job(base.spec, settings, base.grid)

    def _rated(self, job: Job) -> Candidate:
        question, settings = self._question, job.settings
        time = question.time(job)
        switched = sum(
            question.settings.is_open(n) and getattr(settings, n) != OPTIONS[n].default for n in SWITCHES
        )
        # Each doubling of a pipeline counts as a switch.
        cost = (
            time.total
            * (question.margin if switched else 1)
            * _COST_OF_A_SWITCH ** (switched + log2(job.grid.pp))
        )
        if settings.micro_batch_size < self._base.settings.micro_batch_size:
            cost *= _COST_OF_A_SMALLER_BATCH
        # Outside sync the number of replicas shapes the result, so speed must not decide it.
        return Candidate(job, time, (0 if strategy_of(settings).lockstep else -job.grid.dp, cost))

    @cached_property
    def bound(self) -> tuple[int, float]:
        """No layout here comes before this, since recomputation only adds time."""
        return min(self._rated(job).order for job in self._jobs(recompute=self._options["recompute"][:1]))

    def leanest(self, limit: float) -> Iterator[Job]:
        """Whichever layout here needs the least memory is among these, unless that is over the limit."""
        base, options = self._base, self._options
        room, micro = self._room(limit), options["micro_batch_size"][-1]
        offloads = (offload for offload in options["offload"] if layer_bytes(base, offload) <= room)
        weights = {offload: weight_bytes(base, offload) for offload in offloads}
        if not any(size <= room for size in weights.values()):
            return
        switches = product(options["sequence_parallel"], options["recompute"])
        working = {pair: working_bytes(base, *pair, micro) for pair in switches}
        for zero, (parallel, recompute), offload in product(options["zero"], working, weights):
            if weights[offload] + working[parallel, recompute] <= room:
                values = {"zero": zero, "sequence_parallel": parallel, "recompute": recompute}
                settings = base.settings.layered(
                    Origin.PLANNER, values | {"micro_batch_size": micro, "offload": offload}
                )
                yield Job(base.spec, settings, base.grid)

    @property
    def sizes(self) -> tuple[int, int]:
        return self._base.grid.tp, self._base.grid.pp

    def guess(self) -> Job:
        """At the layout here that needs the least memory: every saving on, and the shortest segments."""
        last = {name: values[-1:] for name, values in self._options.items()}
        return next(self._jobs(**last | {"recompute": self._options["recompute"][:2][-1:]}))

    def _room(self, limit: float) -> float:
        """For the first rank's buffers. Its node also holds the other shards of its stage."""
        hardware, grid = self._question.hardware, self._base.grid
        if hardware.device_bytes is not None:
            return limit * hardware.device_bytes - gpu_runtime(grid.size) + 1
        host = hardware.nodes[0].host_bytes
        return limit * host / grid.tp + 1 if host and hardware.device == "cpu" else inf

    def _fits(self, job: Job) -> bool:
        return utilization(job, self._question.hardware, self._question.limit) <= self._question.limit

    def may_fit(self) -> bool:
        return any(self.leanest(self._question.limit))

    def can_fit(self) -> bool:
        # Backward, since the last have every saving switched on.
        return any(
            self._fits(job) and _allowed(job) for job in reversed([*self.leanest(self._question.limit)])
        )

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
    tps = tp_sizes(spec, plain.settings.tp_uneven) if question.settings.is_open("tp") else [plain.grid.tp]
    pps = range(1, spec.layers + 1) if question.settings.is_open("pp") else [plain.grid.pp]
    bases = []
    for tp, pp in product(tps, pps):
        if hardware.common_ranks % tp == 0 and hardware.ranks % (tp * pp) == 0:
            with suppress(InputError):
                bases.append(question.fixing(tp=tp, pp=pp).job())
    return bases


def _tiers(question: Question) -> Iterator[list[_OnGrid]]:
    """Offload comes into question only where nothing fits without it."""
    bases, open_ = _bases(question), question.settings.is_open("offload")
    for offloads in (("none",), ("optimizer", "params")) if open_ else ((question.settings.offload,),):
        yield [_OnGrid(question, base, offloads) for base in bases]


def best_layouts(question: Question, count: int = 1) -> list[Candidate]:
    """Empty if nothing fits."""
    found: list[Candidate] = []
    for grids in _tiers(question):
        for grid in sorted(filter(_OnGrid.may_fit, grids), key=lambda grid: grid.bound):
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
    grids = [grid for tier in _tiers(question) for grid in reversed(tier)]
    least, closest = inf, question.job()
    # A good guess first rules out most of the others. Of equals, the one with the fewest switches wins.
    if grids:
        guess = max(reversed(grids), key=lambda grid: grid.sizes).guess()
        least = nextafter(utilization(guess, question.hardware), inf) if _allowed(guess) else inf
    for job in (job for grid in grids for job in grid.leanest(least)):
        if (used := utilization(job, question.hardware, least)) < least and _allowed(job):
            least, closest = used, job
    return closest
