"""An episode of a pool: three jobs at a time, each of which suffers a fault and is replaced."""

import json
import math
import random
import shutil
import subprocess
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.chaos.checks import Broken, require
from benchmarks.chaos.episodes import damage_checkpoint
from benchmarks.chaos.jobs import end_job
from benchmarks.chaos.pool_victim import MARKS, TALLIED, TALLY, WIDTH
from benchmarks.chaos.victim import Fault
from hpcopt.pool.folder import PoolFolder
from tests.support.launch import command, environment
from tests.support.runs import Run, counting_rows, read_tensors, small_config, write_config, write_rows

KINDS = ("KILL", "TERM", "STOP", "USR1", "disk", "damage", "NaN")
PHASES = (*MARKS, "any")
FAULTS_AN_EPISODE = 25
_JOBS, _LONGEST_SECONDS = 3, 120
_TALLY = "--learning-rate 0 --optimizer adamw --outer-learning-rate 1 --outer-momentum 0"
SCENARIOS = (
    f"{_TALLY} --compress none",
    "--keep-best",
    f"{_TALLY} --sync-every 1",
    "--compress topk --optimizer adamw --precision bf16",
    f"{_TALLY} --compress int4 --sync-every 7",
    "--method lora --compress int4",
)
_LAYOUTS = {"": 12, "--tp 2 --pp 1": 1, "--tp 1 --pp 2": 1, "--tp 1 --pp 1 --zero": 1}
_CALLS = dict.fromkeys(MARKS, 300) | {"founding": 30_000, "joining": 15_000, "step": 10_000, "keeping": 3000}
"""About what a job makes within its first seconds."""


class _Job:
    def __init__(self, folder: Path, number: int, words: str, ranks: int, fault: Fault | None) -> None:
        self.fault, self.ranks, self.log = fault, ranks, folder / f"job-{number}.log"
        self.struck: dict[str, Any] | None = None
        self.wakes = self.ends = math.inf
        self._report, order = folder / f"report-{number}.json", folder / f"order-{number}.json"
        paths = {"report": str(self._report), "run": str(folder / "run")}
        order.write_text(json.dumps({"fault": fault and asdict(fault), "untraced": not fault, **paths}))
        program = command(ranks if ranks > 1 else 0, "-m", "benchmarks.chaos.pool_victim", order, seconds=900)
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                [*program, *words.split()], cwd=folder, env=environment(), stdin=subprocess.DEVNULL, stdout=log,
                stderr=log,
            )  # fmt: skip

    def is_newly_struck(self) -> bool:
        if self.struck or not self._report.exists():
            return False
        self.struck = json.loads(self._report.read_text())
        return True

    def check(self, status: int) -> None:
        kind, printed = self.fault.kind if self.fault and self.struck else "", self.log.read_text()
        for segment in self.struck["segments"] if self.struck else ():
            Path(segment).unlink(missing_ok=True)
        require("Traceback" not in printed, f"{self.log.name} has a traceback")
        if kind == "KILL" or (kind in ("TERM", "USR1") and self.struck and not self.struck["handled"]):
            return
        allowed = {"TERM": [75], "USR1": [75], "disk": [1, 2], "NaN": [1], "STOP": [1, 9] * (self.ranks > 1)}
        if self.ends < math.inf:
            allowed.setdefault(kind, []).append(75)
        require(
            status in (0, *allowed.get(kind, ())), f"{self.log.name} ended with status {status} after {kind}"
        )
        require(status in (0, 75) or "hpcopt: error:" in printed, f"{self.log.name} names no cause")


class PoolChaos:
    def __init__(self, folder: Path, seed: int, hang_timeout: float) -> None:
        self.struck, self.failures = Counter[tuple[str, str]](), list[str]()
        self._folder, self._seed, self._hang_timeout = folder, seed, hang_timeout

    def episode(self, number: int, faults: int = FAULTS_AN_EPISODE) -> None:
        """The folder of one that fails is kept."""
        draw, flags = random.Random(f"{self._seed} {number}"), SCENARIOS[number % len(SCENARIOS)]
        episode = _Episode(self._folder / f"episode-{number}", flags, draw, faults, self._hang_timeout)
        try:
            episode.run(self.struck)
            episode.check()
        except Broken as problem:
            self.failures.append(f"Episode {number} ({flags}): {problem}. See {episode.folder}")
        else:
            shutil.rmtree(episode.folder)
        finally:
            for job in episode.jobs:
                end_job(job.process)


class _Episode:
    def __init__(
        self, folder: Path, flags: str, draw: random.Random, faults: int, hang_timeout: float
    ) -> None:
        self.folder, self.jobs, self._run = folder, list[_Job](), Run(folder / "run")
        self._flags, self._draw, self._faults, self._hang_timeout = flags, draw, faults, hang_timeout
        self._steps, self._started = 100 + 30 * faults, 0
        self._may_damage_checkpoint = draw.random() < 0.3
        self._kinds = [kind for kind in KINDS if kind != "damage" or not self._may_damage_checkpoint]
        config = small_config(hidden_size=WIDTH, intermediate_size=32, num_hidden_layers=2, head_dim=4)
        write_config(folder / "model", config)
        write_rows(folder / "rows.jsonl", counting_rows())
        self._words = (
            "train --model model --from-scratch --data rows.jsonl --seq-len 24 --val-split 0.15 --device cpu "
            f"--threads 1 --global-batch-size 4 --max-steps {self._steps} --eval-every 50 --save-every 40 "
            f"--keep-checkpoints 2 --hang-timeout {hang_timeout}s {flags}"
        )

    def _fault(self, ranks: int) -> Fault:
        draw, is_made = self._draw, bool(self._run.checkpoints)
        phase = draw.choice(list(MARKS)[1:] if is_made else ["founding", "founding", "joining"])
        rank = 0 if phase == "ledger" else draw.randrange(ranks)
        kind = draw.choice([kind for kind in self._kinds if is_made or kind not in ("damage", "NaN")])
        return Fault(kind, phase, rank, draw.randrange(_CALLS[phase]), draw.choice([100, 600, 20000]))

    def _start(self) -> None:
        [layout] = self._draw.choices(list(_LAYOUTS), list(_LAYOUTS.values()))
        ranks, self._started = 2 if layout else 1, self._started + 1
        fault = self._fault(ranks) if self._started <= self._faults else None
        self.jobs.append(_Job(self.folder, self._started, f"{self._words} --pool run {layout}", ranks, fault))

    def _damage_checkpoint(self, struck: Counter[tuple[str, str]]) -> None:
        """Once, and with no damaged sum: the right answer to both might be a refusal."""
        pool = PoolFolder(self._run.folder)
        pool.refresh()
        if len(bases := pool.ledger.bases) > 1 and self._steps / 4 < bases[-1].step < self._steps / 2:
            with suppress(FileNotFoundError):
                damage_checkpoint(self._run.folder / f"checkpoints/step-{bases[-1].step:08}.h5", self._draw)
                self._may_damage_checkpoint = False
                struck["damage", "any"] += 1

    def _tend(self, job: _Job, struck: Counter[tuple[str, str]]) -> None:
        now = time.monotonic()
        if job.is_newly_struck() and job.fault and job.struck:
            struck[job.fault.kind, job.struck["phase"]] += 1
            frozen = self._hang_timeout * self._draw.choice([0.3, 1.5, 2]) if job.fault.kind == "STOP" else 0
            job.wakes, job.ends = now + frozen, now + frozen + 3
        with suppress(psutil.NoSuchProcess):
            if job.struck and now > job.wakes:
                psutil.Process(job.struck["pid"]).resume()
            if job.struck and job.fault and now > job.ends and job.fault.kind not in ("TERM", "USR1"):
                psutil.Process(job.struck["pid"]).terminate()  # It has survived, and makes room for the next.
        require(now < job.ends + _LONGEST_SECONDS / 2, f"{job.log.name} hangs")

    def run(self, struck: Counter[tuple[str, str]]) -> None:
        finished, changed = False, time.monotonic()
        while self.jobs or not finished:
            while not finished and len(self.jobs) < _JOBS:
                self._start()
                changed = time.monotonic()
            time.sleep(0.05)
            require(time.monotonic() < changed + _LONGEST_SECONDS, "the pool hangs")
            if self._may_damage_checkpoint:
                self._damage_checkpoint(struck)
            for job in list(self.jobs):
                status = job.process.poll()
                self._tend(job, struck)
                if status is not None:
                    self.jobs.remove(job)
                    job.check(status)
                    finished |= status == 0

    def _plain(self, words: str) -> None:
        job = _Job(self.folder, 0, f"{self._words} {words}", 1, None)
        job.check(job.process.wait())

    def check(self) -> None:
        run, steps = self._run, list(range(1, self._steps + 1))
        before = run.tensors("model")
        self._plain("--pool run")  # Which must change nothing, and sweeps up after a last job that died.
        require(
            (run.summary["status"], run.summary["steps"]) == ("completed", self._steps), "it is not complete"
        )
        require(run.column("step") == steps == sorted(run.column("batch")), "a step is not logged once")
        require(run.checkpoints[-1].name == f"step-{self._steps:08}.h5", "the final model is not saved")
        require(len(run.checkpoints) <= 4 and not list(run.folder.glob("pool/files/*")), "files were left")
        final = run.tensors("model")
        require(
            all(np.array_equal(before[name], final[name]) for name in final), "it changed, or is not finite"
        )
        if _TALLY in self._flags:
            self._plain("--pool start --max-steps 1 --learning-rate 1e-30")
            start = read_tensors(Run(self.folder / "start").checkpoints[-1], "model")
            times = (final[TALLIED] - start[TALLIED]).ravel() / TALLY
            expected = np.isin(np.arange(times.size), steps)
            require(
                not (wrong := np.flatnonzero(abs(times - expected) > 0.25)).size,
                f"batches {wrong} are not in once",
            )
        else:
            require(run.summary["eval_loss"] < run.summary["initial_eval_loss"], "it has not learnt")
