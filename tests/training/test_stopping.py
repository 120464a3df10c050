"""Signals, time limits and timed saves."""

import os
import re
import signal
import time
from contextlib import contextmanager
from unittest import mock

import pytest

from hpcopt.comm.group import Group
from hpcopt.config.settings import Settings
from hpcopt.data.batches.sequences import Sequences
from hpcopt.errors import InputError
from hpcopt.training.setup import session
from tests.support.runs import assert_same_bits
from tests.training.faults import at_steps, train_with


def steps_of(run):
    return [int(path.stem.removeprefix("step-")) for path in run.checkpoints]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "rank", "values"),
    [
        ("SIGUSR1", 3, {"tp": 2}),
        ("SIGTERM", 1, {"pp": 2, "strategy": "easgd", "sync_every": 4}),
        ("SIGUSR2", 0, {"zero": True}),
        ("SIGALRM", 2, {"tp": 2, "pp": 2, "micro_batch_size": 6}),
        ("SIGINT", 2, {"strategy": "diloco", "sync_every": 4}),
    ],
)
def test_a_signal_to_one_rank_stops_all_and_changes_nothing(train, name, rank, values):
    run, printed = train_with(train, 4, at_steps, (rank, [2], name), **values)
    stop = run.summary["steps"]
    # A replica that works alone may not yet have ended its first step.
    earliest = 0 if "strategy" in values else 1
    assert run.summary["status"] == "stopped" and steps_of(run) == [stop] and earliest <= stop <= 4
    assert f"Stopping after step {stop}: a signal" in printed
    train(4, output_dir=run.folder, resume="auto", **values)
    assert_same_bits(run.tensors(), train(4, **values).tensors())


@contextmanager
def signal_before_a_replica_has_a_step():
    with at_steps(0, [2], "SIGTERM"), at_steps(1, [1], "linger"):
        yield


@pytest.mark.long
def test_a_stop_at_step_0_keeps_the_steps_of_the_faster_replica(train):
    values = {"strategy": "easgd", "sync_every": 4, "micro_batch_size": 1}
    run, printed = train_with(train, 2, signal_before_a_replica_has_a_step, (), **values)
    assert steps_of(run) == [0] and "Stopping after step 0: a signal" in printed
    train(2, output_dir=run.folder, resume="auto", **values)
    whole = train(2, **values)
    assert_same_bits(run.tensors(), whole.tensors())
    assert run.column("loss") == whole.column("loss")


@contextmanager
def signal_at_sequence(rank, count, slow_rank, folder):
    """Signals at this rank's `count`th read, and has each rank note how many more it made."""
    read, reads = Sequences.__getitem__, []
    me, signalled = Group.world().rank, folder / "signalled"

    def counted(sequences, index):
        reads.append(signalled.exists())
        if me == rank and len(reads) == count:
            os.kill(os.getpid(), signal.SIGTERM)
            signalled.touch()
        time.sleep(0.03 if me == slow_rank else 0.002)
        return read(sequences, index)

    with mock.patch.object(Sequences, "__getitem__", counted):
        yield
    (folder / f"reads-{me}").write_text(str(sum(reads)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "rank", "count", "slow_rank", "values"),
    [
        (2, 1, 30, None, {}),
        (4, 3, 30, None, {"pp": 2, "tp": 2}),
        (3, 0, 45, None, {"pp": 3}),
        (2, 0, 50, 1, {"strategy": "easgd", "sync_every": 4}),
        (4, 1, 50, 2, {"strategy": "diloco", "sync_every": 4, "pp": 2}),
        (2, 0, 50, 1, {"strategy": "async"}),
    ],
)
def test_a_signal_is_met_within_a_long_step(train, tmp_path, ranks, rank, count, slow_rank, values):
    values = values | {"global_batch_size": 40, "micro_batch_size": 1, "max_steps": 4, "val_split": 0.0}
    run, _ = train_with(train, ranks, signal_at_sequence, (rank, count, slow_rank, tmp_path), **values)
    assert run.summary["status"] == "stopped" and steps_of(run) in ([run.summary["steps"]], [])
    assert int((tmp_path / f"reads-{rank}").read_text()) <= 6  # Two of them probe the checkpoint.
    train(ranks, output_dir=run.folder, resume="auto", **values)
    whole = train(ranks, **values)
    assert run.column("tokens") == whole.column("tokens")
    if values.get("strategy") != "async":
        assert_same_bits(run.tensors(), whole.tensors())
        assert run.column("loss") == whole.column("loss")


@pytest.mark.long
@pytest.mark.parametrize("evaluation", [0, 1, 2])
def test_a_signal_cuts_an_evaluation_short_and_the_resume_makes_it_up(train, tmp_path, evaluation):
    values = {"eval_data": train.defaults["data"], "val_split": None, "micro_batch_size": 1, "max_steps": 4}
    values |= {"eval_every": 2, "pp": 2}
    whole, printed = train_with(train, 2, **values)
    held_out = int(re.search(r"Held out: .* in (\d+) sequences", printed)[1])
    count = evaluation * (held_out + 12) + 3
    run, _ = train_with(train, 2, signal_at_sequence, (0, count, None, tmp_path), **values)
    assert run.summary["status"] == "stopped" and steps_of(run) == [2 * evaluation][:evaluation]
    assert int((tmp_path / "reads-0").read_text()) <= 2
    train(2, output_dir=run.folder, resume="auto", **values)
    assert [line.get("eval_loss") for line in run.metrics] == [
        line.get("eval_loss") for line in whole.metrics
    ]
    for name in ("status", "eval_loss", "initial_eval_loss"):
        assert run.summary[name] == whole.summary[name]


def test_async_replicas_stop_between_sync_points(train):
    values = {"strategy": "async", "max_steps": 5000, "eval_every": 0}
    run, _ = train_with(train, 3, at_steps, (2, range(5000), "SIGUSR1"), **values)
    stop = run.summary["steps"]
    assert run.summary["status"] == "stopped" and steps_of(run) == [stop]
    assert run.column("step") == list(range(1, stop + 1))


@contextmanager
def signal_while_tokenising(name):
    tokenise = session.tokenise

    def signal_and_tokenise(*arguments):
        os.kill(os.getpid(), signal.Signals[name])
        return tokenise(*arguments)

    with mock.patch.object(session, "tokenise", signal_and_tokenise):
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


@pytest.mark.long
def test_the_default_time_between_saves_follows_their_cost():
    costs = (0.0, 0.1, 3.0, 100.0)
    assert [Settings.of().seconds_between_saves(cost) for cost in costs] == [60, 60, 300, 1800]
    assert Settings.of(keep_checkpoints="all").seconds_between_saves(3.0) == 1800
    assert Settings.of(save_every="10s").seconds_between_saves(3.0) == 10


@pytest.mark.long
def test_timed_saves_and_keeping_the_newest(train):
    assert steps_of(train(2, save_every="0.000001s", keep_checkpoints=3)) == [8, 9, 10]
    assert steps_of(train(2, save_every="4")) == [4, 8, 10]
    assert steps_of(train()) == steps_of(train(save_every="1h30m")) == [10]
    assert steps_of(train(save_every="0")) == []


@pytest.mark.parametrize("name", ["time_limit", "hang_timeout"])
def test_a_time_without_a_unit_is_refused(train, name):
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')} '90' is not a time"):
        train(2, output_dir=train.folder / "run", **{name: "90"})
    assert not (train.folder / "run").exists()
