"""AsyncSGD with nothing to order the replicas. Also a program, for MPI set-ups other than the test cluster's."""

import sys
import time
from pathlib import Path

import numpy as np

import hpcopt
from hpcopt.comm.group import Group
from hpcopt.comm.mpi import threads_may_call

SIZE, PENALTY, WEIGHT = 3000, 0.5, 0.25


def direction(replica, step):
    return np.random.default_rng([replica, step]).integers(1, 100, SIZE).astype(float)


def _optimizer(world, bound):
    """Every number stays a small multiple of a power of two, so sums are exact in any order."""
    return hpcopt.Optimizer(
        [np.zeros(SIZE)], world.comm, strategy="async", optimizer="sgd", learning_rate=1, momentum=0,
        weight_decay=0, push_weight=WEIGHT, staleness_penalty=PENALTY, expected_staleness=1, max_staleness=bound,
    )  # fmt: skip


def _check(world, optimizer, log, bound):
    """The centre must be the start plus the applied pushes: none lost, none doubled, none past the bound."""
    logs = world.allgather(log)
    applied = [
        (i, step, s) for i, theirs in enumerate(logs) for step, s in enumerate(theirs) if s is not None
    ]
    expected = -sum(WEIGHT * PENALTY ** max(0, s - 1) * direction(i, step) for i, step, s in applied)
    np.testing.assert_array_equal(optimizer.centre()[0], expected)
    assert max(s for *_, s in applied) <= bound
    totals = optimizer.statistics()
    assert sum(totals["staleness_histogram"]) == len(applied)
    assert [replica["dropped"] for replica in totals["replicas"]] == [theirs.count(None) for theirs in logs]
    return totals


def _take_steps(world, optimizer, steps):
    return [optimizer.step([direction(world.rank, step)]).get("staleness") for step in range(steps)]


def race(world, steps, bound):
    with _optimizer(world, bound) as optimizer:
        return _check(world, optimizer, _take_steps(world, optimizer, steps), bound)


def sleep_through(world, folder, polls=False):
    """Rank 0, which holds the counters and part of the centre, wakes only when the others have finished."""
    with _optimizer(world, 4) as optimizer:
        deadline = time.monotonic() + 60
        while world.rank == 0 and len(list(Path(folder).glob("done-*"))) < world.size - 1:
            assert time.monotonic() < deadline, "the others wait for the sleeping owner"
            time.sleep(0.002)
            if polls:
                optimizer.poll()
        log = _take_steps(world, optimizer, 2 if world.rank == 0 else 8)
        if world.rank:
            Path(folder, f"done-{world.rank}").touch()
        totals = _check(world, optimizer, log, 4)
    assert totals["replicas"][0] == {"steps": 2, "pushes": 1, "dropped": 1}


if __name__ == "__main__":
    world = Group.world()
    sleep_through(world, sys.argv[1], polls=sys.argv[2] == "polls")
    race(world, 15, 1)
    world.barrier()
    if world.rank == 0:
        print("passed", "with threads" if threads_may_call() else "without threads")
