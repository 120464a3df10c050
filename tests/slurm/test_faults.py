"""Jobs that lose a rank or a node, and complete with no help."""

import os
import shlex
import signal
import sys
import time

import pytest

from hpcopt.store.checkpoint import step_of
from tests.slurm.job import Job

STEPS = 800
"""A few seconds, so that a busy machine still has time for each fault."""
RATE = 1e-4
"""Too low to learn the rows by heart, after which a loss is mostly rounding."""
TELLING_PID = shlex.join(["sh", "-c", 'echo $$ > "pid-$SLURM_PROCID"; exec "$@"', "sh", sys.executable])


def start(slurm, train, nodes, *flags, **changes):
    changes = {"tp": 1, "max_steps": STEPS, "save_every": "20", "learning_rate": RATE} | changes
    return Job(slurm, train, "--nodes", nodes, "--python", TELLING_PID, *flags, **changes)


def saved_step(job):
    return max(map(step_of, job.run.checkpoints), default=0)


def wait_for_a_save(job, words=""):
    """One that is made after the log has these words."""
    job.wait_for(lambda: words in job.log, repr(words))
    before = saved_step(job)
    job.wait_for(lambda: saved_step(job) > before, "a checkpoint")


def wait_for_recovery(job, words):
    started = time.monotonic()
    wait_for_a_save(job, words)
    print(f"Saved again after {time.monotonic() - started:.1f} s: {words}")


def signal_rank(job, rank, number):
    os.kill(int((job.folder / f"pid-{rank}").read_text()), number)


def set_down(slurm, node):
    slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")


def assert_losses_of_an_unbroken_run(job, train, ranks, exact_steps):
    """Fewer replicas sum the same batch in another order."""
    losses, unbroken = (
        job.run.column("loss"),
        train(ranks, max_steps=STEPS, learning_rate=RATE).column("loss"),
    )
    assert job.run.column("step") == list(range(1, STEPS + 1))
    assert losses[:exact_steps] == unbroken[:exact_steps]
    assert losses == pytest.approx(unbroken, rel=1e-4)


def test_a_killed_rank_a_frozen_rank_and_a_node_set_down_leave_the_losses_of_an_unbroken_run(slurm, train):
    job = start(slurm, train, "2", hang_timeout="6s")
    wait_for_a_save(job)
    signal_rank(job, 0, signal.SIGKILL)
    wait_for_recovery(job, "Restart 1 of 3, on 2 of 2 nodes")
    signal_rank(job, 1, signal.SIGSTOP)
    wait_for_recovery(job, "Restart 2 of 3, on 2 of 2 nodes")
    on_both = saved_step(job)
    set_down(slurm, "n2")
    wait_for_recovery(job, "Restart 3 of 3, on 1 of 2 nodes")
    assert job.ending() == ("COMPLETED", 0), job.log
    assert job.log.count("Resuming after step") == 3 and "rank 1 has given no sign of life" in job.log
    assert_losses_of_an_unbroken_run(job, train, 2, on_both)


def test_an_async_run_on_the_nodes_that_the_queue_gives_outlives_a_killed_rank(slurm, train):
    set_down(slurm, "n3")
    job = start(slurm, train, "1-3", strategy="async")
    wait_for_a_save(job)
    signal_rank(job, 1, signal.SIGKILL)
    wait_for_recovery(job, "Restart 1 of 3, on 2 of 2 nodes")
    assert job.ending() == ("COMPLETED", 0), job.log
    assert job.run.summary["steps"] == STEPS and "Resuming after step" in job.log


def test_a_job_that_loses_the_node_of_its_script_is_requeued(slurm, train):
    job = start(slurm, train, "2")
    wait_for_a_save(job)
    set_down(slurm, slurm.field(job.id, "BatchHost"))
    slurm.wait_for(lambda: slurm.field(job.id, "RestartCnt") == "1", "the requeue", 90)
    wait_for_recovery(job, "Resuming after step")
    assert job.ending() == ("COMPLETED", 1), job.log
    assert job.run.column("step") == list(range(1, STEPS + 1))


def test_a_run_that_diverges_is_not_restarted(slurm, train):
    job = start(slurm, train, "2", learning_rate=1e30)
    job.wait_for_state("FAILED", "COMPLETED")
    assert job.ending() == ("FAILED", 0), job.log
    assert job.log.count("not finite") == 1 and "Restart" not in job.log
