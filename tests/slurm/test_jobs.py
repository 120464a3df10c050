import json
import os
import pty
import subprocess
import sys
import time

import pytest

from tests.slurm.job import STEPS, Job
from tests.support.runs import Run, assert_same_bits


def test_signal_requeue_and_resume_reach_the_weights_of_an_unbroken_run(slurm, train):
    comment = "a \"b\" 'c' #d \\e $(f)"
    job = Job(slurm, train, "--option", f"comment={comment}")
    job.wait_for_a_step()
    assert slurm.field(job.id, "Comment") == comment
    slurm("scancel", "--signal=USR1", job.id)
    assert job.ending() == ("PENDING", 1), job.log
    stopped = job.run.summary["steps"]
    # Slurm holds it back for cred_expire. Started any sooner, it can meet its own revoked credential.
    slurm.wait_for(lambda: f"launch task StepId={job.id}.1 " in slurm.logs(), "a new step number")
    job.wait_for_state("RUNNING", "COMPLETED", "FAILED")
    assert job.ending() == ("COMPLETED", 1), job.log
    assert (
        f"Stopping after step {stopped}: a signal" in job.log and f"Resuming after step {stopped}" in job.log
    )
    assert "warning" not in job.log
    assert job.run.column("step") == list(range(1, STEPS + 1))
    assert_same_bits(job.run.tensors(), train(2, tp=2, max_steps=STEPS).tensors())


def test_scancel_saves_and_does_not_requeue(slurm, train):
    job = Job(slurm, train, "--nodes", "2", tp=1, max_steps=100_000)
    job.wait_for_a_step()
    slurm("scancel", job.id)
    assert job.ending() == ("CANCELLED", 0), job.log
    assert job.run.summary["status"] == "stopped" and len(job.run.checkpoints) == 1


def test_a_job_that_another_submitted_runs_and_goes_on_after_a_suspension(slurm, train):
    """The other has its memory by CPU, and is an element of an array."""
    parent = (
        "env",
        "SLURM_ARRAY_JOB_ID=1",
        "SLURM_ARRAY_TASK_ID=5",
        "srun",
        "--mem-per-cpu=100M",
        "--mpi=pmi2",
    )
    job = Job(slurm, train, submitter=parent, tp=1, max_steps=1_000_000)
    job.wait_for_a_step()
    slurm("scontrol", "suspend", job.id)
    time.sleep(3)  # Slurm stops the tasks after 2 s.
    slurm("scontrol", "resume", job.id)
    metrics = job.run.folder / "metrics.jsonl"
    size = metrics.stat().st_size
    slurm.wait_for(lambda: metrics.stat().st_size > size + 5000 or "Stopping" in job.log, "further steps")
    assert "Stopping" not in job.log and "warning" not in job.log


def test_a_job_that_saved_nothing_is_not_requeued(slurm, train):
    job = Job(slurm, train, save_every="0", time_limit="1s")
    job.wait_for_a_step()
    assert job.ending() == ("FAILED", 0), job.log
    assert "the time limit is near" in job.log


def test_the_wrong_mpi_option_is_refused_before_anything_is_written(slurm, train):
    job = Job(slurm, train, "--mpi", "none")
    job.wait_for_state("COMPLETED", "FAILED")
    assert slurm.field(job.id, "State") == "FAILED"
    assert job.log.count("The launcher started 2 tasks") == 1 and "srun --mpi=pmi2" in job.log
    assert not job.run.folder.exists()


def test_a_signal_to_an_element_of_an_array_requeues_it_alone(slurm, train):
    job = Job(slurm, train, "--option", "array=0-1", "--option", "mem-per-cpu=1G", tp=1, max_steps=1_000_000)
    array = job.id
    for index in (0, 1):
        job.id, job.run = f"{array}_{index}", Run(job.folder / "runs" / f"small-{index}")
        job.wait_for_a_step()
    assert slurm.field(job.id, "JobID") == array  # The last to start has the id that stands for both.
    slurm("scancel", "--signal=USR1", job.id)
    slurm.wait_for(lambda: slurm.field(job.id, "RestartCnt") == "1", "the requeue")
    assert (slurm.field(f"{array}_0", "State"), slurm.field(f"{array}_0", "RestartCnt")) == ("RUNNING", "0")
    assert job.log.count("Stopping after") == 1 and len(job.run.checkpoints) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="slurmd logs in as the user, for which it must be root")
def test_the_ranks_have_the_scripts_variables_under_export_none(slurm, train):
    folder = train.folder
    slurm(
        sys.executable, "-m", "hpcopt", "sbatch", "--option", "export=NONE", "--output", "job.sh", cwd=folder
    )
    script = (folder / "job.sh").read_text()
    (folder / "job.sh").write_text(script.replace(sys.executable, "sh -c 'printenv HF_HUB_OFFLINE > seen'"))
    slurm("sbatch", "--wait", "job.sh", cwd=folder)
    assert (folder / "seen").read_text() == "1\n"


def test_commands_typed_in_a_shell_of_two_tasks_run_alone_and_launchers_there_still_count(slurm, train):
    run = train(max_steps=1).folder
    count = "python -c 'from hpcopt.comm.mpi import *; print(\"tasks\", launched_as()[1])'"
    typed = [
        f"python -m hpcopt export {run} --to model",
        f"python -m hpcopt prepare --data {train.defaults['data'][0]} --output tokens.h5",
        f"python -m hpcopt eval {run} --json > score",
        f"srun --overlap --mpi=none {count} > srun </dev/null",
        f"mpirun -launcher fork -n 2 {count} > mpirun </dev/null",
    ]
    ours, theirs = pty.openpty()
    words = ["timeout", "200", "srun", "-n", "2", "--mpi=pmi2", "--pty", "bash", "--norc", "+o", "history"]
    with subprocess.Popen(words, env=slurm.env, cwd=train.folder, stdin=theirs, stdout=theirs) as shell:
        os.read(ours, 100)  # The prompt. What is typed before it is lost.
        os.write(ours, f"({' && '.join(typed)}) &> log; exit\n".encode())
    os.close(ours)
    os.close(theirs)
    assert shell.returncode == 0, (train.folder / "log").read_text()
    assert (train.folder / "model/config.json").exists() and (train.folder / "tokens.h5").exists()
    assert json.loads((train.folder / "score").read_text())["eval_loss"] > 0
    for launcher in ("srun", "mpirun"):
        assert (train.folder / launcher).read_text().count("2") == 2
