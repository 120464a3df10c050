"""Finds the layouts that fit, fastest first, among those that the settings leave open.

The order of the layouts does not depend on the memory, so more of it never gives a slower one.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from itertools import count, islice
from math import inf, nextafter

from hpcopt.config.settings import OPTIONS, SWITCHES
from hpcopt.integers import ceil_div
from hpcopt.layout.job import Job
from hpcopt.plan.cost.memory import like_fullest_shards, utilization
from hpcopt.plan.cost.timing import StepTime
from hpcopt.plan.search.layouts import Choice, OnGrid, grids_of, is_allowed, needs_wide_search
from hpcopt.plan.search.request import PlanRequest, SearchScope
from hpcopt.strategy.choice import strategy_of

MOST_UTILIZATION = 0.95

# Where all rates are guesses, how many times faster a layout must be to displace the plain one.
PLAIN_MARGIN = 1.5
_SMALLER_BATCH_MARGIN = 1.05
RESIDENT_MARGIN = 1.1
"""What lies past `SearchScope.RESIDENT` rests on more assumptions, which a smaller gain is not worth."""


@dataclass(frozen=True)
class Candidate:
    job: Job
    time: StepTime
    cost: float
    """The time that it is ranked by."""


def _order(question: PlanRequest, grid: OnGrid, job: Job, time: StepTime) -> tuple[float, int]:
    """The lowest wins. Of equally fast layouts, that is the one with the fewest switches."""
    settings, cost = job.settings, time.total
    switched = sum(
        question.settings.is_open(n) and getattr(settings, n) != grid.plainest.get(n, OPTIONS[n].default)
        for n in SWITCHES
    )
    if question.is_guess:
        smaller = settings.micro_batch_size < grid.base.settings.micro_batch_size
        cost *= (PLAIN_MARGIN if switched else 1) * (_SMALLER_BATCH_MARGIN if smaller else 1)
    return cost, switched


def _fitting(question: PlanRequest, grids: list[OnGrid], most_on_a_grid: int) -> Iterator[Candidate]:
    """Best first. Recomputation and offload only add time, so they are tried on a layout that does not fit."""
    waiting: list[tuple[tuple[float, int], int, OnGrid, Choice, Candidate]] = []
    arrivals, found, kinds = count(), Counter[OnGrid](), set[object]()

    def add(grid: OnGrid, choices: Iterator[Choice]) -> None:
        for choice in choices:
            job = grid.job(choice)
            time = question.time(job)
            order = _order(question, grid, job, time)
            heappush(waiting, (order, next(arrivals), grid, choice, Candidate(job, time, order[0])))

    for grid in grids:
        add(grid, grid.unsaving())
    while waiting:
        _, _, grid, choice, candidate = heappop(waiting)
        # An alternative should differ by more than the size of its batches or segments.
        coarse = choice._replace(sequence_parallel=False, micro_batch_size=0, recompute=choice.recompute > 0)
        if found[grid] == most_on_a_grid or grid.is_hopeless:
            continue
        if not grid.fits(choice):
            add(grid, grid.saving_more(choice))
        elif (grid, coarse) not in kinds:
            kinds.add((grid, coarse))
            found[grid] += 1
            yield candidate


def _grids(question: PlanRequest) -> list[OnGrid]:
    return grids_of(question.with_blocking_saves())


def settled_replicas(question: PlanRequest) -> int | None:
    """Outside sync their number shapes the result, so speed must not decide it: the most that fit."""
    for tier in question.tiers():
        for grid in sorted(_grids(tier), key=lambda grid: -grid.base.grid.dp):
            if grid.can_fit:
                return grid.base.grid.dp
    return None


def _fastest(question: PlanRequest, most: int = 1) -> list[Candidate]:
    grids = _grids(question)
    return list(islice(_fitting(question, grids, ceil_div(most, max(1, len(grids)))), most))


def _too_small_for(question: PlanRequest, job: Job) -> PlanRequest:
    """With as much memory as just fails to hold that layout."""
    hardware = question.hardware
    if hardware.device_bytes is None:
        return replace(question, limit=nextafter(utilization(job, hardware), 0))
    needed = max(rank.peak_bytes for rank in like_fullest_shards(job))
    return replace(question, hardware=replace(hardware, device_bytes=int((needed - 1) / question.limit)))


def _simpler(question: PlanRequest, fastest: Candidate) -> Candidate | None:
    """A resident layout that is nearly as fast, unless less memory would then give a faster plan."""
    if not needs_wide_search(question, fastest.job):
        return None
    for resident in _fastest(replace(question, reach=SearchScope.RESIDENT)):
        if resident.cost <= RESIDENT_MARGIN * fastest.cost and all(
            resident.cost <= leaner.cost for leaner in _fastest(_too_small_for(question, resident.job))
        ):
            return resident
    return None


def best_layouts(question: PlanRequest, most: int = 1) -> list[Candidate]:
    """The chosen one first. Empty if nothing fits."""
    if not (strategy_of(question.settings).lockstep or question.replicas):
        question = replace(question, replicas=settled_replicas(question))
        if question.replicas is None:
            return []
    found = _fastest(question, most)
    if found and (simpler := _simpler(question, found[0])):
        found = [simpler, *(other for other in found if other.job != simpler.job)][:most]
    return [_with_background_saves(question, candidate) for candidate in found]


def _with_background_saves(question: PlanRequest, candidate: Candidate) -> Candidate:
    """Where they are the default, and the layout leaves room for their copy."""
    settings = candidate.job.settings
    if settings.async_save or not (question.settings.async_save and any(settings.save_interval)):
        return candidate
    job = replace(candidate.job, settings=settings.restating(async_save=True))
    return replace(candidate, job=job) if utilization(job, question.hardware) <= question.limit else candidate


def anything_fits(question: PlanRequest) -> bool:
    return any(grid.can_fit for grid in reversed(_grids(question)))


def closest_layout(question: PlanRequest) -> Job:
    """The one that asks least of the scarcest resource."""
    grids, least, closest = _grids(question)[::-1], inf, question.with_blocking_saves().job()
    # A good guess first rules out most of the others.
    if grids:
        guess = max(grids, key=lambda grid: -grid.base.grid.dp).guess()
        least = nextafter(utilization(guess, question.hardware), inf) if is_allowed(guess) else inf
    for job in (grid.job(choice) for grid in grids for choice in grid.leanest(least)):
        if (used := utilization(job, question.hardware, least)) < least and is_allowed(job):
            least, closest = used, job
    return closest
