"""The tokens/s of a pool in which a job is killed and replaced every minute, against an undisturbed one.

python -m benchmarks.pools.churn [--jobs 8] [--minutes 5] [--step-seconds 1]

The steps are paced by sleeping, so that a few cores can stand for all the jobs.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from benchmarks.pools import paced
from hpcopt.pool.folder import PoolFolder

_WARM_UP_SECONDS = 30


def _tokens_at_next_round(pool: PoolFolder) -> tuple[float, int]:
    pool.refresh()
    before = pool.ledger.last.number
    while pool.ledger.last.number == before:
        time.sleep(0.02)
        pool.refresh()
    return time.monotonic(), pool.ledger.last.totals["tokens"]


def tokens_per_second(folder: Path, args: argparse.Namespace, kills: bool) -> float:
    """By this clock, and of what reached the centre."""
    how, draw = (folder, args.step_seconds, "--max-steps", 100_000, "--eval-every", 0), random.Random(0)
    jobs, pool = [paced.start(*how) for _ in range(args.jobs)], PoolFolder(folder)
    try:
        time.sleep(_WARM_UP_SECONDS)
        started, first = _tokens_at_next_round(pool)
        for minute in range(1, args.minutes + 1):
            time.sleep(draw.uniform(0, 10))
            if kills:
                jobs[victim := draw.randrange(args.jobs)].kill()
                jobs[victim].wait()
                jobs[victim] = paced.start(*how)
            time.sleep(started + 60 * minute - time.monotonic())
        ended, last = _tokens_at_next_round(pool)
        assert all(job.poll() is None for job in jobs), folder.with_suffix(".log").read_text()
    finally:
        for job in jobs:
            job.kill()
            job.wait()
    return (last - first) / (ended - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--minutes", type=int, default=5)
    parser.add_argument("--step-seconds", type=float, default=1.0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        calm, disturbed = (tokens_per_second(Path(folder, str(k)), args, k) for k in (False, True))
    print(f"Steps alone would allow {args.jobs * 16 * 128 / args.step_seconds:,.0f} tokens/s")
    print(f"Undisturbed: {calm:,.0f} tokens/s")
    print(
        f"With a job killed and replaced every minute: {disturbed:,.0f} tokens/s, or {disturbed / calm:.1%}"
    )


if __name__ == "__main__":
    main()
