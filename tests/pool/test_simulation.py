"""The protocol under stale listings, skewed clocks, and faults between any two file operations."""

from collections import Counter
from unittest import mock

import pytest

from hpcopt.pool.folder import PoolFolder
from hpcopt.pool.ledger import Ledger
from hpcopt.pool.worker import Terms
from tests.support.simulated_pool import Costs, History, random_history

TERMS = Terms(2, False, 50, 0, 0.0, {})


@pytest.mark.sweep
@pytest.mark.parametrize("seeds", [range(40), range(40, 400)])
def test_each_batch_is_applied_once_and_all_agree_on_each_centre(seeds):
    events = sum((random_history(seed).events for seed in seeds), Counter())
    assert events.keys() - {"any"} == {
        "crash",
        "freeze",
        "stop",
        "damage",
        "NaN",
        "rejoined",
        "late",
        "dropped",
    }


def _keep_seat(ledger, number):
    ledger.seats[number].claims, ledger.merger, ledger.keeper = [], 0, 0


@pytest.mark.parametrize(
    "flaw",
    [
        mock.patch.object(Ledger, "unseat", _keep_seat),
        mock.patch.object(
            Ledger, "_taken", lambda ledger: {b for s in ledger.seats.values() for b in s.claims}
        ),
        mock.patch.object(PoolFolder, "adopt", lambda folder: None),
    ],
    ids=["a woken job may push", "pushed batches are free", "nobody adopts"],
)
def test_the_simulation_finds_a_flawed_protocol(flaw):
    with flaw, pytest.raises(AssertionError):
        for seed in range(40):
            random_history(seed)


@pytest.mark.parametrize("seed", [3390, 7929])
def test_a_job_whose_merge_came_to_nothing_does_not_wait_for_itself(seed):
    assert random_history(seed).ledger.finished


def calm_history(length, *steps):
    history = History(0, length, TERMS)
    for step in steps:
        history.add_job(Costs(step, 0.05, 1.0, 0.2), latency=0.001)
    history.simulation.run()
    history.check()
    return history


def test_nobody_waits_for_a_slow_job_and_its_work_is_used():
    history = calm_history(300, 1.0, 1.0, 1.0, 3.0)
    steps = Counter(line["job"] for line in history.lines)
    assert min(steps.values()) >= 0.9 * 300 / 10
    assert history.simulation.now < calm_history(300, 1.0, 1.0, 1.0).simulation.now
    assert not history.events["dropped"]


@pytest.mark.long
def test_the_folder_does_not_grow_with_the_run():
    short, long = (calm_history(length, 1.0, 1.0).most_parcels for length in (300, 900))
    assert 32 < short < 80
    assert long <= short + 2


def test_steps_that_outlast_the_least_patience_cost_no_job_its_place():
    history = calm_history(200, 100.0, 5.0)
    assert not history.events["dropped"] + history.events["rejoined"]


@pytest.mark.long
def test_a_job_that_is_too_slow_to_follow_the_rounds_still_hands_in_its_work():
    history = calm_history(800, 200.0, 1.0)
    assert history.events["rejoined"] and not history.events["dropped"]
    assert min(Counter(line["job"] for line in history.lines).values()) >= 3


def test_a_slow_merge_is_not_repeated():
    history = History(0, 64, TERMS)
    for _ in range(4):
        history.add_job(Costs(1.0, 8.0, 1.0, 0.2), latency=0.001)
    history.simulation.run()
    pushes = len({(line["job"], line["round"]) for line in history.lines})
    assert history.parcels["written"] == pushes + history.lines[-1]["round"]
