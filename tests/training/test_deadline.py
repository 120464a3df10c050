import math

import pytest

from hpcopt.config.durations import seconds_of
from hpcopt.training.deadline import Deadline, seconds_left


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *{
            "0": 0,
            "45s": 45,
            "1.5h": 5400,
            "1h30m": 5400,
            "2D": 172800,
            "9:58": 598,
            "12:00:01": 43201,
        }.items(),
        *{"1-12": 129600, "1-00:30": 88200, "2-03:04:05": 183845}.items(),
        *dict.fromkeys(["", "90", "-5m", "1h30", "infs", "UNLIMITED", "1:2:3:4"]).items(),
    ],
)
def test_times(text, seconds):
    assert seconds_of(text) == seconds


def test_two_steps_two_saves_and_a_due_evaluation_are_kept_in_hand():
    now = [0.0]
    deadline = Deadline(1000, 1 << 30, lambda: now[0])
    deadline.steps.extend([10, 7])
    deadline.saved(30)
    deadline.evaluation = 100
    for now[0], far_from_evaluation, just_before in [
        (817, False, False),
        (818, False, True),
        (918, True, True),
    ]:
        assert (deadline.is_near(3), deadline.is_near(1)) == (far_from_evaluation, just_before)


@pytest.mark.parametrize(
    ("answer", "limit", "left", "warns"),
    [
        ("echo 1-00:00:00; echo 29:30", None, 1770, False),
        ("echo 29:30", "10m", 595, False),
        ("echo UNLIMITED", None, math.inf, False),
        ("exit 1", None, math.inf, True),
    ],
)
def test_squeue_is_asked_where_the_environment_has_no_end(tmp_path, monkeypatch, answer, limit, left, warns):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    warnings = []
    assert seconds_left(limit, 5, warnings.append) == left
    assert bool(warnings) == warns
