"""A training job in the test Slurm."""

import json
import sys

from tests.support.runs import Run

STEPS = 300


class Job:
    """A script from `hpcopt sbatch`, in a folder whose name needs quoting."""

    def __init__(self, slurm, train, *flags, submitter=(), **changes):
        self.slurm, self.folder = slurm, train.folder / "it's a $job"
        self.folder.mkdir()
        values = train.settings(**{"output_dir": None, "tp": 2, "max_steps": STEPS} | changes)
        lines = (f"{name} = {json.dumps(value)}\n" for name, value in values.items())
        (self.folder / "small.toml").write_text("".join(lines))
        self.run = Run(self.folder / "runs" / "small")
        words = ("sbatch", "small.toml", "--time", "30m", "--mem", "2G", "--output", "job.sh", *flags)
        slurm(sys.executable, "-m", "hpcopt", *words, cwd=self.folder)
        (self.folder / "tokenize.py").write_text("raise SystemExit('a file of the user was imported')")
        self.id = slurm(*submitter, "sbatch", "--parsable", "job.sh", cwd=self.folder)

    @property
    def log(self):
        return "\n".join(log.read_text() for log in self.folder.glob("small-*.log"))

    def wait_for(self, condition, what):
        def holds():
            ended = self.slurm.field(self.id, "State") in ("FAILED", "COMPLETED")
            result = condition()
            assert result or not ended, f"The job ended before {what}:\n{self.log}"
            return result

        self.slurm.wait_for(holds, what)

    def wait_for_a_step(self):
        metrics = self.run.folder / "metrics.jsonl"
        self.wait_for(lambda: metrics.exists() and metrics.stat().st_size, "the first step")

    def wait_for_state(self, *states):
        self.slurm.wait_for(lambda: self.slurm.field(self.id, "State") in states, states)

    def ending(self):
        self.wait_for_state("COMPLETED", "FAILED", "CANCELLED", "PENDING")
        return self.slurm.field(self.id, "State"), int(self.slurm.field(self.id, "RestartCnt"))
