"""Training runs, and what their metrics say."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from benchmarks.strategies.network import network

_COUNTED = "interface_bytes"


@dataclass(frozen=True)
class Run:
    folder: Path
    ranks: int
    flags: str
    hosts: int = 0
    """Network namespaces to spread the ranks over."""
    mbit: int | None = None
    program: str = "hpcopt.train"

    @property
    def summary(self) -> Any:
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def metrics(self) -> list[Any]:
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").exists() and self.summary["status"] == "completed"

    @property
    def loss(self) -> float:
        return float(self.summary["eval_loss"])

    @property
    def interface_bytes(self) -> int:
        """Zero for a run without hosts."""
        return int(path.read_text()) if (path := self.folder / _COUNTED).exists() else 0

    def curve(self) -> list[tuple[int, float, float]]:
        """Step, seconds of training and held-out loss, at each evaluation."""
        lines = self.metrics
        timed = zip(lines, accumulate(line["step_s"] for line in lines), strict=True)
        return [(line["step"], seconds, line["eval_loss"]) for line, seconds in timed if "eval_loss" in line]

    def seconds_to(self, loss: float) -> float | None:
        """When the held-out loss first fell that far, on a straight line between evaluations."""
        points = [(0, 0.0, self.summary["initial_eval_loss"]), *self.curve()]
        for (_, start, above), (_, end, below) in pairwise(points):
            if below <= loss:
                return float(start + (end - start) * (above - loss) / (above - below))
        return None

    def train(self, extra: Sequence[str] = ()) -> None:
        """Starts the run, or goes on with it."""
        if not self.hosts:
            self._launch(["mpirun"], extra)
            return
        with network(self.hosts, self.ranks // self.hosts, self.mbit) as hosts:
            self._launch(hosts.launcher, extra)
            (self.folder / _COUNTED).write_text(str(self.interface_bytes + hosts.sent_bytes()))

    def _launch(self, launcher: Sequence[str], extra: Sequence[str]) -> None:
        words = [*launcher, "-n", str(self.ranks), sys.executable, "-m", self.program]
        words += ["--device", "cpu", "--tp", "1", "--pp", "1", "--threads", "1", *self.flags.split()]
        words += ["--output-dir", str(self.folder), "--resume", "auto", "--keep-checkpoints", "1", *extra]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with subprocess.Popen(["timeout", "-k5", "7200", *words], env=os.environ | {"PATH": path}) as job:
            try:
                status = job.wait()
            finally:
                job.terminate()
        if status not in (0, 75):
            sys.exit(f"{self.folder} failed with status {status}.")
