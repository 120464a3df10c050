"""What a pool's jobs ask of their shared folder. `benchmarks.pools.traffic` holds it against counted operations."""

import math
from dataclasses import dataclass

from hpcopt.layout.job import Job
from hpcopt.pool.keeping import ROUNDS_A_CHECKPOINT
from hpcopt.pool.period import LOOKS_A_ROUND, period_for
from hpcopt.pool.seat import PATIENCE, SECONDS_A_SEAT
from hpcopt.strategy.background_sum import codec_of
from hpcopt.strategy.pooled import packed_bytes, sum_codec

FOLDER_RATE = 5e9
"""The bytes a second that one node is assumed to read or write."""
_CALLS_A_COMMIT, _CALLS_A_LOOK, _CALLS_A_PARCEL, _CALLS_A_SHARE = 10, 2, 7, 5
"""A commit is often tried twice. A share's calls are those of a push and of reading the sum."""


@dataclass(frozen=True)
class PoolTraffic:
    jobs: int
    push_bytes: int
    sum_bytes: int
    node_bytes_per_s: float
    period: int
    round_s: float
    rounds: int | None
    folder_bytes: int
    """Of pushes and sums, at most."""
    written_bytes_per_s: float
    read_bytes_per_s: float
    metadata_calls_per_s: float


def pool_traffic(job: Job, jobs: int, nodes: int, step_seconds: float, steps: int | None) -> PoolTraffic:
    """In a round each job writes a push and reads the sum. One of them reads all pushes, and writes the sum."""
    settings, values = job.settings, job.whole_table.trained_parameters
    push, total = (packed_bytes(codec, values) for codec in (codec_of(settings), sum_codec(settings)))
    cost, period = ((jobs + 1) * push + 2 * total) / (nodes * FOLDER_RATE), settings.sync_every
    if "sync_every" not in settings.given:
        period = period_for(period, cost / step_seconds, (steps or math.inf) / jobs)
    period = max(period, math.ceil(cost / step_seconds))  # Jobs train on until their round is back.
    seconds = period * step_seconds
    sums = 2 * min(ROUNDS_A_CHECKPOINT, math.ceil(settings.save_interval[1] / seconds) or ROUNDS_A_CHECKPOINT)
    patience = max(PATIENCE, SECONDS_A_SEAT * jobs, 6 * step_seconds)
    commits, looks = max(2, 3 * seconds / patience), min(LOOKS_A_ROUND, seconds / step_seconds)
    calls = (
        commits * _CALLS_A_COMMIT + looks * _CALLS_A_LOOK + _CALLS_A_PARCEL + job.grid.size * _CALLS_A_SHARE
    )
    moved = (jobs * push + total, jobs * (push + total), jobs * calls)
    return PoolTraffic(
        jobs,
        push,
        total,
        FOLDER_RATE,
        period,
        seconds,
        steps and math.ceil(steps / (jobs * period)),
        jobs * push + (sums + 1) * total,
        *(each / seconds for each in moved),
    )
