"""Counts the file operations of a large pool in simulated time, and sets them beside the plan's figures.

python -m benchmarks.pools.traffic [--jobs 64] [FLAGS of plan]
"""

import argparse
import json
import sys
from typing import Any
from unittest import mock

from benchmarks import measure
from hpcopt.pool import period
from hpcopt.pool.ledger import sealed
from hpcopt.pool.worker import Terms
from tests.support.simulated_pool import Costs, History

_PLAN = (
    "--model llama-3.1-8b --from-scratch --gpu H100 --gpus-per-node 8 --seq-len 4096 --global-batch-size 96"
)


def count(plan: dict[str, Any], rounds: int = 9) -> dict[str, float]:
    """Over the middle of a run, where the period has settled. Pushes and sums must be of one size."""
    pool, hardware, marks = plan["pool"], plan["hardware"], {}
    history = History(0, rounds * pool["jobs"] * pool["period"], Terms(2, False, 0, 0, 1800.0, {}))
    simulation, seconds = (
        history.simulation,
        pool["push_bytes"] / pool["node_bytes_per_s"] / hardware["nodes"],
    )

    def mark(lines: list[dict[str, Any]]) -> None:
        if 0.25 < lines[-1]["step"] / history.length < 0.85 and lines[0]["round"] not in marks:
            calls = simulation.calls.total() - simulation.calls["write"] - simulation.calls["fsync"]
            moved = (history.parcels[way] * pool["push_bytes"] for way in ("written", "read"))
            marks[lines[0]["round"]] = simulation.now, *moved, calls, len(sealed(history.ledger))

    history.ranks, history.merge_share, history.on_round = hardware["ranks"], 1.0, mark
    for _ in range(pool["jobs"]):
        costs = Costs(plan["step_s"] * history.draw.uniform(0.98, 1.02), seconds, 20 * seconds, 20 * seconds)
        history.add_job(costs, history.draw.uniform(0, 60), latency=0.001)
    with mock.patch.object(period, "FEWEST_ROUNDS", 1):  # It stands for a long run.
        simulation.run()
    history.check()
    passed, *counts, _ = (
        last - first for first, last in zip(marks[min(marks)], marks[max(marks)], strict=True)
    )
    names = ("written_bytes_per_s", "read_bytes_per_s", "metadata_calls_per_s")
    figures = {name: each / passed for name, each in zip(names, counts, strict=True)}
    return figures | {
        "round_s": passed / (max(marks) - min(marks)),
        "ledger_bytes": max(m[-1] for m in marks.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=64)
    args, more = parser.parse_known_args()
    words = ("plan", "--json", "--pool", "pool", "--jobs", args.jobs, *(more or _PLAN.split()))
    plan = json.loads(measure.run(sys.executable, "-m", "hpcopt", *words))
    print(f"A step takes {plan['step_s']:.2f} s, and a push has {plan['pool']['push_bytes']:,} bytes")
    print(f"{'':22}{'counted':>16}{'planned':>16}")
    for name, value in count(plan).items():
        print(f"{name:22}{value:16,.0f}", f"{plan['pool'][name]:15,.0f}" if name in plan["pool"] else "")


if __name__ == "__main__":
    main()
