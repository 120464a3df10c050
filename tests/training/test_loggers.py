"""--report-to, read back with TensorBoard's own reader and wandb's own records."""

import json
import os
import signal
import struct
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import psutil
import pytest

from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.training.loggers.processes import Loggers, check_loggers
from tests.support.runs import Run
from tests.training.faults import train_with

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
TAGS = {"train/loss": "loss", "train/grad_norm": "grad_norm", "train/learning_rate": "learning_rate"}


def expected(run):
    curves = {tag: [(line["step"], line[key]) for line in run.metrics] for tag, key in TAGS.items()}
    held_out = [(line["step"], line["eval_loss"]) for line in run.metrics if "eval_loss" in line]
    return curves | {"eval/loss": [(0, run.summary["initial_eval_loss"]), *held_out]}


def assert_in_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for tag, points in expected(run).items():
        assert [(e.step, e.value) for e in events.Scalars(tag)] == [(s, np.float32(v)) for s, v in points]


def wandb_records(path):
    """A header of 7 bytes, then LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces, block = path.read_bytes(), 7, b"", 32768
    while at < len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % block if -at % block < 7 else 0
        if kind in (1, 4):  # Whole, or the last piece.
            yield Record.FromString(pieces)
            pieces = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.long
def test_tensorboard_has_each_step_once_after_going_back_to_a_checkpoint(train):
    values = {"output_dir": train.folder / "run", "resume": "auto", "eval_every": 2, "save_every": "4"}
    run, printed = train_with(train, 2, report_to=("tensorboard",), stop_after=7, **values)
    assert printed.count(f"tensorboard --logdir {run.folder / 'tensorboard'}") == 1
    assert_in_tensorboard(run)
    run.checkpoints[-1].unlink()  # As if the job had been killed in step 8.
    assert_in_tensorboard(train(2, **values))


@pytest.mark.long
def test_a_requeued_job_goes_on_with_the_same_wandb_run(train):
    values = {"output_dir": train.folder / "run", "resume": "auto", "eval_every": 2, "env": OFFLINE}
    values["env"] |= {"WANDB_CACHE_DIR": str(train.folder), "WANDB_CONFIG_DIR": str(train.folder)}
    train(report_to=("wandb",), stop_after=5, **values)
    run, printed = train_with(train, 2, **values)
    files = sorted(run.folder.glob("wandb/offline-run-*/*.wandb"))
    first, second = (list(wandb_records(file)) for file in files)
    before, after = (next(r.run for r in records if r.HasField("run")) for records in (first, second))
    assert before.run_id == after.run_id and (after.project, after.display_name) == ("hpcopt", "run")
    assert as_dict(after.config.update)["learning_rate"] == 3e-3
    rows = [as_dict(r.history.item) | {"step": r.history.step.num} for r in second if r.HasField("history")]
    for tag, points in expected(run).items():
        assert [(row["step"], row[tag]) for row in rows if tag in row] == points
    assert f"wandb sync {files[1].parent}" in printed and "warning" not in printed


@contextmanager
def signalled_loggers(name):
    start = Loggers.start

    def start_and_signal(*arguments):
        before = psutil.Process().children()
        start(*arguments)
        for child in set(psutil.Process().children()) - set(before):
            os.kill(child.pid, signal.Signals[name])

    with (
        mock.patch.object(Loggers, "start", start_and_signal),
        mock.patch("hpcopt.training.loggers.processes.SECONDS_TO_FINISH", 0.5),
    ):
        yield


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "message"),
    [("SIGKILL", "has failed (killed by signal 9)"), ("SIGSTOP", "did not finish in time")],
)
def test_a_logger_that_dies_or_hangs_costs_one_warning(train, name, message):
    run, printed = train_with(train, 2, signalled_loggers, (name,), report_to=("tensorboard",))
    assert run.summary["status"] == "completed" and printed.count("warning: Logging to") == 1
    assert message in printed


@pytest.mark.long
def test_a_logger_that_could_not_write_catches_up_on_resume(train):
    run = Run(train.folder / "run")
    run.folder.mkdir()
    (run.folder / "tensorboard").touch()
    _, printed = train_with(train, 2, output_dir=run.folder, report_to=("tensorboard",))
    assert "Logging to tensorboard has failed (FileExistsError" in printed
    assert run.summary["status"] == "completed"
    (run.folder / "tensorboard").unlink()
    assert_in_tensorboard(train(2, output_dir=run.folder, resume="auto"))


def test_unknown_and_missing_loggers_are_refused(monkeypatch):
    with pytest.raises(InputError, match="--report-to names 'mlflow'"):
        check_loggers(Settings.of(report_to=("mlflow",)))
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        check_loggers(Settings.of(report_to=("tensorboard", "wandb")))
