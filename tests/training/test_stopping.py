"""Signals, time limits and timed saves."""

import os
import signal
import time
from contextlib import contextmanager
from unittest import mock

import pytest

from hpcopt.errors import InputError
from hpcopt.training import session
from tests.support.runs import assert_same_bits
from tests.training.faults import at_steps, train_with


def steps_of(run):
    return [int(path.stem.removeprefix("step-")) for path in run.checkpoints]


@pytest.mark.parametrize(
    ("name", "rank", "values"),
    [
        ("SIGUSR1", 3, {"tp": 2}),
        ("SIGTERM", 1, {"pp": 2, "strategy": "easgd", "sync_every": 4}),
        ("SIGINT", 2, {"strategy": "diloco", "sync_every": 4}),
    ],
)
def test_a_signal_to_one_rank_stops_all_and_changes_nothing(train, name, rank, values):
    run, printed = train_with(train, 4, at_steps, (rank, [2], name), **values)
    stop = run.summary["steps"]
    assert run.summary["status"] == "stopped" and steps_of(run) == [stop] and 2 <= stop <= 4
    assert f"Stopping after step {stop}: a signal" in printed
    train(4, output_dir=run.folder, resume="auto", **values)
    assert_same_bits(run.tensors(), train(4, **values).tensors())


def test_async_replicas_stop_between_meetings(train):
    values = {"strategy": "async", "max_steps": 5000, "eval_every": 0}
    run, _ = train_with(train, 3, at_steps, (2, range(5000), "SIGUSR1"), **values)
    stop = run.summary["steps"]
    assert run.summary["status"] == "stopped" and steps_of(run) == [stop]
    assert run.column("step") == list(range(1, stop + 1))


@contextmanager
def signal_while_tokenising(name):
    prepare = session.prepare

    def signal_and_prepare(*arguments):
        os.kill(os.getpid(), signal.Signals[name])
        return prepare(*arguments)

    with mock.patch.object(session, "prepare", signal_and_prepare):
        yield


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM"])
def test_a_signal_while_starting_is_met_after_the_first_step(train, name):
    run, _ = train_with(train, 2, signal_while_tokenising, (name,))
    assert (run.summary["status"], steps_of(run)) == ("stopped", [1])
    assert train(2, output_dir=run.folder, resume="auto").summary["status"] == "completed"


def test_a_time_limit_first_times_a_save_and_then_stops(train):
    run, printed = train_with(train, 2, time_limit="1s")
    assert (run.summary["status"], steps_of(run)) == ("stopped", [1, 2])
    assert "the time limit is near" in printed
    assert train(2, output_dir=run.folder, resume="auto", time_limit="1h").summary["status"] == "completed"


def test_slurms_limit_counts_unless_the_limit_is_0(train):
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": str(int(time.time()))}
    assert train(2, env=env, strategy="easgd", sync_every=2, time_limit="1h").summary["status"] == "stopped"
    assert train(env=env, time_limit="0").summary["status"] == "completed"


def test_timed_saves_and_keeping_the_newest(train):
    assert steps_of(train(2, save_every="0.000001s", keep_checkpoints=3)) == [8, 9, 10]
    assert steps_of(train(2, save_every="4")) == [4, 8, 10]
    assert steps_of(train()) == [10]
    assert steps_of(train(save_every="0", stop_after=3)) == []


@pytest.mark.parametrize("name", ["time_limit", "hang_timeout"])
def test_a_time_without_a_unit_is_refused(train, name):
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')} '90' is not a time"):
        train(2, output_dir=train.folder / "run", **{name: "90"})
    assert not (train.folder / "run").exists()
