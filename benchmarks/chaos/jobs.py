"""The runs that are tried, and one job on a run's folder."""

import json
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.chaos.victim import Fault
from hpcopt.system.watchdog import OUTER_SECONDS
from tests.support.launch import command, environment
from tests.support.runs import Run, counting_rows, small_config, write_config, write_rows

STEPS, SAVE_EVERY = 36, 3


@dataclass(frozen=True)
class Scenario:
    ranks: int
    flags: str

    @property
    def repeats(self) -> bool:
        return "async" not in self.flags.split()


SCENARIOS = (
    Scenario(2, "--tp 2 --pp 1"),
    Scenario(2, "--tp 1 --pp 1 --strategy easgd --sync-every 4"),
    Scenario(2, "--tp 1 --pp 1 --strategy async"),
    Scenario(2, "--tp 1 --pp 1 --strategy diloco --sync-every 5 --precision bf16"),
    Scenario(2, "--tp 1 --pp 1 --cp 2 --zero-stage 3 --keep-best"),
    Scenario(2, "--tp 1 --pp 1 --zero --precision fp16"),
    Scenario(4, "--tp 2 --pp 1 --strategy easgd --easgd-rule mean --sync-every 2"),
    Scenario(2, "--tp 1 --pp 2 --method lora --lora-dropout 0.1 --offload optimizer"),
    Scenario(3, "--tp 1 --pp 1 --strategy async --sync-every 2"),
    Scenario(4, "--tp 1 --pp 2 --strategy diloco --sync-every 4 --recompute 1"),
    Scenario(2, "--tp 1 --pp 1 --strategy easgd --compress topk --overlap 2"),
    Scenario(4, "--tp 1 --pp 1 --strategy easgd --compress int4 --overlap 1 --sync-group 2 --zero"),
    Scenario(2, "--tp 1 --pp 1 --strategy async --compress int8 --overlap 1"),
)


@dataclass(frozen=True)
class Ended:
    status: int | None
    """None if it hung."""
    printed: str
    struck: dict[str, Any] | None
    """What the victim saw at its fault, unless the job ended before that."""


class Site:
    """A folder with a model, data and one run, and the one command that trains it."""

    def __init__(self, folder: Path, scenario: Scenario, hang_timeout: float) -> None:
        self.scenario, self.run = scenario, Run(folder / "run")
        self._folder, self._seconds = folder, 60 + OUTER_SECONDS + 4 * hang_timeout
        config = small_config(hidden_size=16, intermediate_size=32, num_hidden_layers=2, head_dim=4)
        write_config(folder / "model", config)
        write_rows(folder / "rows.jsonl", counting_rows())
        words = (
            "train --model model --from-scratch --data rows.jsonl --seq-len 24 --val-split 0.15 --device cpu "
            f"--threads 1 --global-batch-size 6 --micro-batch-size 2 --learning-rate 3e-3 --max-steps {STEPS} "
            f"--eval-every 5 --save-every {SAVE_EVERY} --keep-checkpoints 2 --hang-timeout {hang_timeout}s "
            f"--output-dir run --resume auto {scenario.flags}"
        )
        self._words = words.split()

    def plain_job(self) -> Ended:
        return Ended(*self._launch("hpcopt"), None)

    def traced_job(self, fault: Fault | None) -> Ended:
        order, report = self._folder / "order.json", self._folder / "report.json"
        report.unlink(missing_ok=True)
        paths = {"report": str(report), "run": str(self.run.folder)}
        order.write_text(json.dumps({"fault": fault and asdict(fault), **paths}))
        status, printed = self._launch("benchmarks.chaos.victim", order)
        struck = json.loads(report.read_text()) if report.exists() else None
        for segment in struck["segments"] if struck else ():  # A killed MPICH job leaves its shared memory.
            Path(segment).unlink(missing_ok=True)
        return Ended(status, printed, struck)

    def calls(self) -> list[dict[str, int]]:
        """For each rank, the calls in each phase of a traced job without a fault."""
        paths = (self._folder / f"calls-{rank}.json" for rank in range(self.scenario.ranks))
        return [json.loads(path.read_text()) for path in paths]

    def _launch(self, *program: object) -> tuple[int | None, str]:
        words = command(self.scenario.ranks, "-m", *program, *self._words, seconds=2 * self._seconds)
        log = self._folder / "job.log"
        with log.open("w") as output:
            job = psutil.Popen(
                words,
                cwd=self._folder,
                env=environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        status = None
        try:
            with suppress(psutil.TimeoutExpired):
                status = int(job.wait(self._seconds))
        finally:
            if status is None:
                end_job(job)
        return status, log.read_text(errors="replace")


def end_job(job: psutil.Popen) -> None:
    for process in [*job.children(recursive=True), job]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()
