"""Describes a pool as an onlooker: it writes nothing, and jobs may change the folder meanwhile."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from hpcopt.errors import DamagedFileError
from hpcopt.layout.buffers import counted
from hpcopt.pool.folder import POOL, PoolFolder
from hpcopt.pool.ledger import Json, Ledger, Seat
from hpcopt.pool.lines import by_job, describe_dropped, describe_jobs
from hpcopt.store.run_folder import METRICS, holds_pool, holds_run
from hpcopt.system.console import aligned, format_seconds
from hpcopt.system.paths import naming_failure

_MOST_SEATS, _MOST_JOBS, _MOST_NAMED = 64, 12, 3
_COUNTS = ("steps", "late", "dropped")
_REMEDY = "Check who may read it."


def read_ledger(run: Path) -> Ledger | None:
    """None if the folder is no pool."""
    folder = PoolFolder(run)
    with naming_failure(f"Cannot read {run / POOL}", _REMEDY):
        if not (holds_pool(run) or folder.files.is_dir()):
            return None
        list((run / POOL).iterdir())
    for _ in range(20):  # The version that was listed may be swept away before it is read.
        if folder.refresh() or not holds_run(run):
            return folder.ledger
        time.sleep(0.01)
    raise DamagedFileError(
        f"The ledger in {run / POOL} is missing.",
        f"Export the newest checkpoint in {run}, and start a new pool from that model.",
    )


def logged_steps(ledger: Ledger) -> int:
    """Later lines of the log are being written, or are left from before the pool went back."""
    return max((each.step for each in ledger.rounds if each.log_end is not None), default=0)


def _seat(seat: Seat) -> Json:
    silence = time.time() - seat.about["written"]
    return {
        "job": seat.label,
        **{name: seat.about.get(name) for name in ("layout", "device")},
        "claimed": len(seat.claims),
        "silent_s": silence,
        "probably_dead": silence > seat.patience,
    }


def state_of(ledger: Ledger) -> str:
    if ledger.finished or not ledger.rounds:
        return "finished" if ledger.finished else "being made"
    if not ledger.seats:
        return "resting"
    return "probably resting" if all(_seat(s)["probably_dead"] for s in ledger.seats.values()) else "training"


def inspect_pool(run: Path) -> Json | None:
    if not (ledger := read_ledger(run)):
        return None
    jobs, path = {}, run / METRICS
    with naming_failure(f"Cannot read {path}", _REMEDY), suppress(FileNotFoundError), path.open("rb") as log:
        jobs = by_job(islice(log, logged_steps(ledger)))
    for dropped in (each for each in ledger.dropped if each["job"]):
        jobs.setdefault(dropped["job"], dict.fromkeys(_COUNTS, 0))["dropped"] += dropped["batches"]
    return {
        "state": state_of(ledger),
        "step": ledger.last.step if ledger.rounds else 0,
        "max_steps": ledger.length or None,
        "stopped_early": ledger.stopped_early,
        "rounds": ledger.last.number if ledger.rounds else 0,
        "working": [_seat(seat) for seat in ledger.seats.values()],
        "pushes": [{"job": push.label, "batches": len(push.batches)} for push in ledger.pushes],
        "failure": ledger.failure or None,
        "just_dropped": ledger.dropped,
        "jobs": jobs,
    }


def _seat_row(seat: Json) -> tuple[str, ...]:
    silence = seat["silent_s"]
    return (
        *(seat["job"], seat["layout"] or "starting", seat["device"] or "", f"{seat['claimed']:,}"),
        format_seconds(abs(silence)) + (" ago" if silence > -0.5 else " ahead"),
        "probably dead" * seat["probably_dead"],
    )


def _seat_lines(seats: Sequence[Json]) -> Iterator[str]:
    dead = sum(seat["probably_dead"] for seat in seats)
    yield f"Jobs in the pool: {len(seats):,}" + (f", {dead:,} of them probably dead" if dead else "")
    shown = sorted(seats, key=lambda seat: not seat["probably_dead"])[:_MOST_SEATS]
    header = ("job", "layout", "device", "claimed", "last sign", "")
    yield from aligned([header, *map(_seat_row, shown)], "<<<>><")
    if len(seats) > len(shown):
        yield f"  and {len(seats) - len(shown):,} more, which --json lists"
    yield "  Signs of life are timed by each job's own clock, which may differ from this one."


def _job_lines(jobs: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    title = "Work by job:"
    if len(jobs) > _MOST_JOBS + 1:
        title = f"Work of {len(jobs):,} jobs, those with the most dropped and late first (--json lists all):"
        order = sorted(jobs, key=lambda job: [-jobs[job][name] for name in reversed(_COUNTS)])
        others = Counter[str]()
        for job in order[_MOST_JOBS:]:
            others.update(jobs[job])
        jobs = {job: jobs[job] for job in order[:_MOST_JOBS]} | {f"{len(jobs) - _MOST_JOBS:,} others": others}
    if lines := list(describe_jobs(jobs)):
        yield from (title, *lines)


def describe_pool(run: Path, pool: Json) -> Iterator[str]:
    head = f"{run}: a pool, {pool['state']}"
    if pool["max_steps"]:
        head += f"{' early' * pool['stopped_early']}, at step {pool['step']:,} of {pool['max_steps']:,}"
        head += f" in round {pool['rounds']:,}"
    yield head
    if pool["working"]:
        yield from _seat_lines(pool["working"])
    if pushes := pool["pushes"]:
        more = ", ..." if len(pushes) > _MOST_NAMED else ""
        names = ", ".join(push["job"] for push in pushes[:_MOST_NAMED]) + more
        steps = counted(sum(push["batches"] for push in pushes), "step")
        yield f"Pushes that wait for a round: {len(pushes):,}, with {steps} of {names}"
    yield from map(describe_dropped, pool["just_dropped"][-_MOST_NAMED:])
    yield from _job_lines(pool["jobs"])
    if pool["failure"]:
        yield f"A job failed: {pool['failure']}"
    elif pool["state"] != "finished" and all(seat["probably_dead"] for seat in pool["working"]):
        flags = "" if pool["max_steps"] else " and the run's flags"
        yield f"No job seems to be at work. Go on with --pool {run}{flags}"
