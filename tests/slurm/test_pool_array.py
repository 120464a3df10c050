"""A pool as a job array."""

from tests.slurm.job import Job

STEPS = 3000


def test_a_pool_whose_jobs_are_all_preempted_completes_with_each_batch_once(slurm, train):
    array = Job(slurm, train, "--jobs", "2", tp=1, max_steps=STEPS, async_save=None)
    elements, metrics = [f"{array.id}_{index}" for index in (0, 1)], array.run.folder / "metrics.jsonl"

    def of_each(name):
        return [slurm.field(element, name) for element in elements]

    def both_have_pushed():
        assert "FAILED" not in of_each("State"), array.log
        return metrics.exists() and all(f'"{element}"' in metrics.read_text() for element in elements)

    slurm.wait_for(both_have_pushed, "both jobs' work", 60)
    slurm("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
    slurm.wait_for(lambda: set(of_each("State")) <= {"COMPLETED", "FAILED"}, "the jobs to end")
    assert (of_each("State"), of_each("RestartCnt")) == (["COMPLETED"] * 2, ["1"] * 2), array.log
    assert (
        array.log.count("DUE TO PREEMPTION") >= 2 and array.log.count("This job's work is in the pool") == 2
    )
    assert array.run.summary["status"] == "completed" and "Restart" not in array.log
    assert sorted(array.run.column("batch")) == array.run.column("step") == list(range(1, STEPS + 1))
