"""A round's lines of metrics.jsonl. Steps count batches in the order in which they reach the centre."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from hpcopt.pool.ledger import Json, Ledger, Push
from hpcopt.system.console import aligned


def round_lines(
    ledger: Ledger, pushes: Sequence[tuple[Push, Json]], pool_seconds: float
) -> tuple[list[Json], Json]:
    """Also returns the totals after them. The steps share the round's time, so that their speed is the pool's."""
    last, totals = ledger.last, dict(ledger.last.totals)
    steps = [(push, step) for push, about in pushes for step in about["steps"]]
    steps.sort(key=lambda pair: pair[1]["batch"])
    seconds = max(pool_seconds - totals["seconds"], max(step["step_s"] for _, step in steps))
    speed, lines = sum(step["tokens"] for _, step in steps) / seconds, []
    for number, (push, step) in enumerate(steps, last.step + 1):
        totals["tokens"] += step["tokens"]
        totals["skipped"] += step.get("skipped", 0)
        totals["without_targets"] += not step["targets"]
        totals["loss"] = step["loss"] if step["targets"] else totals["loss"]
        totals["first_loss"] = totals["loss"] if number == 1 else totals["first_loss"]
        line = {"step": number, "job": push.label, "round": last.number + 1} | step
        line |= {"tokens": totals["tokens"], "step_s": seconds / len(steps), "tokens_per_s": speed}
        late = last.number - push.base
        lines.append(line | {"job_step_s": step["step_s"]} | ({"late": late} if late else {}))
    totals["seconds"] += seconds
    totals["sent_bytes"] += sum(about["bytes"] for _, about in pushes)
    sources = (about["source_tokens"] for _, about in pushes)
    totals["source_tokens"] = list(map(sum, zip(totals["source_tokens"], *sources, strict=True)))
    if ledger.dropped:
        lines[0]["dropped"] = ledger.dropped
    return lines, totals


def log_text(lines: Sequence[Json], figures: Json) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in (*lines[:-1], lines[-1] | figures)).encode()


def by_job(log: Iterable[bytes]) -> dict[str, dict[str, int]]:
    """The steps of each job, how many of them came late, and the batches that were taken from it."""
    jobs: dict[str, Counter[str]] = {}
    for text in log:
        with suppress(ValueError, KeyError, TypeError):  # A damaged log must not keep the run from ending.
            line = json.loads(text)
            jobs.setdefault(line["job"], Counter()).update(steps=1, late=int("late" in line))
            for dropped in (each for each in line.get("dropped", ()) if each["job"]):
                jobs.setdefault(dropped["job"], Counter()).update(dropped=dropped["batches"])
    return {
        job: {name: counts[name] for name in ("steps", "late", "dropped")} for job, counts in jobs.items()
    }


def describe_dropped(dropped: Json) -> str:
    count = f"{dropped['batches']:,} batch" + ("" if dropped["batches"] == 1 else "es")
    whose = f" of job {dropped['job']}" if dropped["job"] else ""
    return f"Dropped {count}{whose}, to be trained again: {dropped['why']}"


def describe_jobs(jobs: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    if len(jobs) > 1:
        rows = [(job, *(f"{count:,}" for count in counts.values())) for job, counts in jobs.items()]
        yield from aligned([("job", "steps", "late", "dropped"), *rows], "<>>>")
