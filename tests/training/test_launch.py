"""Real command lines, each in a job of its own, since these jobs end badly."""

import fcntl
import platform

import pytest

from tests.support.launch import hpcopt, python
from tests.support.runs import Run, assert_same_bits
from tests.training.faults import FLOCK_AND_FCNTL, as_flags


def launch(train, rank, step, fault, **values):
    values = train.settings(output_dir=train.folder / "run", **values)
    return python(2, "-m", "tests.training.faults", rank, step, fault, "train", *as_flags(values), seconds=90)


@pytest.mark.long
@pytest.mark.parametrize(("fault", "cause"), [("raise", "ZeroDivisionError"), ("exit", "SystemExit")])
def test_one_ranks_end_ends_the_job(train, fault, cause):
    done = launch(train, 1, 3, fault)
    assert done.returncode == 1
    assert f"rank 1 on {platform.node()} failed: {cause}" in done.stderr


@pytest.mark.long
def test_a_frozen_rank_ends_the_job_with_the_others_stacks(train):
    done = launch(train, 1, 3, "SIGSTOP", hang_timeout="2s")
    assert done.returncode not in (0, 75, 124)
    assert "no rank has made progress for 2 s" in done.stderr
    assert f"Rank 0 on {platform.node()} is at:" in done.stderr and "in _work" in done.stderr
    assert Run(train.folder / "run").column("step") == [1, 2]


@pytest.mark.long
@pytest.mark.parametrize(
    ("rank", "function", "told"),
    [
        (0, "hpcopt.cli.train.read_settings", True),
        (0, "hpcopt.store.run_folder.RunFolder.close", True),
        (1, "hpcopt.system.watchdog.OuterWatchdog.close", False),
    ],
)
def test_a_rank_that_freezes_before_or_after_the_run_ends_the_job(train, rank, function, told):
    done = launch(train, rank, 0, f"freeze:{function}", hang_timeout="5s")
    assert done.returncode not in (0, 75, 124)
    assert ("no rank has made progress" in done.stderr) == told


def test_a_launcher_that_the_mpi_does_not_understand(tmp_path):
    done = hpcopt(0, "train", cwd=tmp_path, env={"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"})
    assert done.returncode == 2
    assert "The launcher started 4 tasks" in done.stderr and "srun --mpi=pmi" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.long
@pytest.mark.skipif(not (FLOCK_AND_FCNTL and hasattr(fcntl, "F_OFD_SETLK")), reason="needs Linux's seccomp")
def test_a_file_system_without_locks(train):
    probe = (
        "from tests.training.faults import *; lose_file_locks(); fcntl.lockf(open('f', 'w'), fcntl.LOCK_EX)"
    )
    assert "Function not implemented" in python(0, "-c", probe, cwd=train.folder).stderr
    run = train(2, tp=2, stop_after=4, output_dir=train.folder / "run")
    done = launch(train, 0, 0, "no-locks", tp=2, resume="auto", save_every="3")
    assert done.returncode == 0, done.stderr
    assert_same_bits(run.tensors(), train(2, tp=2).tensors())
