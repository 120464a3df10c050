"""Finds out what each path is, and reads what a report shows of a run."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from operator import add
from pathlib import Path
from typing import IO, Any

import h5py

from hpcopt.config.settings import Settings
from hpcopt.data.json_file import read_json_file
from hpcopt.errors import HpcoptError, InputError
from hpcopt.pool.ledger import Ledger
from hpcopt.report.job_history import JobHistory
from hpcopt.store.bench_file import Benchmark, read_benchmark
from hpcopt.store.plan_file import StoredPlan, read_plan
from hpcopt.store.pool_inspection import logged_steps, read_ledger
from hpcopt.store.run_folder import METRICS, PLAN, SUMMARY
from hpcopt.system.paths import naming_failure

_REMEDY = "Name run folders, plan files or the JSON of `hpcopt bench`."
_AXES = ("step", "tokens", "seconds")
_FIGURES = (
    *("loss", "eval_loss", "tokens_per_s", "grad_norm", "learning_rate"),
    *("reward", "reward_std", "eval_reward", "completion_tokens", "eval_completion_tokens"),
    *("staleness_mean", "staleness_max", "spread", "centre_moved"),
)
MOST_MEANS = 4096
_LONGEST_LINE = 1 << 20


class Series:
    """One figure along a run, in bounded memory: once it is full, neighbours merge."""

    def __init__(self) -> None:
        self._sums: list[tuple[float, ...]] = []
        """Of a count, the axes and the figure."""
        self._width = 1

    def add(self, *point: float) -> None:
        sums = self._sums
        if sums and sums[-1][0] < self._width:
            sums[-1] = tuple(map(add, sums[-1], (1, *point)))
            return
        if len(sums) == MOST_MEANS:
            sums[:] = [tuple(map(add, *pair)) for pair in zip(sums[::2], sums[1::2], strict=True)]
            self._width *= 2
        sums.append((1, *point))

    def means(self, axis: str) -> list[tuple[float, float]]:
        column = 1 + _AXES.index(axis)
        return [(sums[column] / sums[0], sums[-1] / sums[0]) for sums in self._sums]


@dataclass
class Run:
    summary: dict[str, Any]
    """Empty while the run goes on, or if it was killed."""
    settings: Settings | None = None
    steps: int = 0
    last: dict[str, float] = field(default_factory=dict)
    """The latest finite value of each figure, with `seconds` of training so far."""
    best: tuple[float, float] | None = None
    """The lowest held-out loss, and its step."""
    comm_seconds: float = 0.0
    bad_lines: int = 0
    first_bad_line: int = 0
    history: JobHistory = field(default_factory=JobHistory)
    ledger: Ledger | None = None
    """Of an unfinished pool."""
    ledger_fault: str = ""
    _series: dict[str, Series] = field(default_factory=lambda: {name: Series() for name in _FIGURES})

    @property
    def is_pool(self) -> bool:
        return bool(self.ledger or self.history.jobs)

    def add(self, line: Mapping[str, float]) -> None:
        self.steps += 1
        self.comm_seconds += line.get("comm_s", 0)
        place = line["step"], line["tokens"], self.last.get("seconds", 0.0) + line["step_s"]
        self.last.update(zip(_AXES, place, strict=True))
        for name in self._series.keys() & line.keys():
            self._series[name].add(*place, line[name])
            self.last[name] = line[name]
        if "eval_loss" in line and not (self.best and self.best[0] <= line["eval_loss"]):
            self.best = line["eval_loss"], line["step"]

    def points(self, x: str, y: str) -> list[tuple[float, float]]:
        return self._series[y].means(x) if y else []


Input = Run | StoredPlan | Benchmark


@contextmanager
def reporting_misfits(name: str) -> Iterator[None]:
    """Around code that picks figures out of a file's free-form JSON."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"{name} is damaged, or was not written by hpcopt ({type(error).__name__}: {error}). Leave it out."
        ) from None


def read_inputs(names: Sequence[str]) -> dict[str, Input]:
    """By the shortest ends of their paths that tell them apart."""
    paths = list(dict.fromkeys(found for name in names for found in _expand(name)))
    return {_short_name(path, paths): _read(path) for path in paths}


def _expand(name: str) -> list[Path]:
    path = Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111 (a link keeps its name)
    with naming_failure(f"Cannot read {name}", "Check the path."):
        if not name or not path.exists():
            raise InputError(f"There is no file or folder {name!r}. {_REMEDY}")
        if not path.is_dir():
            return [path.parent if path.name in (METRICS, SUMMARY) else path]
        found = [path] if (path / METRICS).exists() else sorted(p.parent for p in path.glob(f"*/{METRICS}"))
    if not found and read_ledger(path):
        raise InputError(f"The pool in {name} has no {METRICS} yet. Wait until a job has made it.")
    if not found:
        raise InputError(f"{name} has no {METRICS}, nor has a folder in it. {_REMEDY}")
    return found


def _short_name(path: Path, paths: Sequence[Path]) -> str:
    count = 1
    while any(other != path and other.parts[-count:] == path.parts[-count:] for other in paths):
        count += 1
    return os.fsencode(Path(*path.parts[-count:])).decode(errors="backslashreplace")


def _read(path: Path) -> Input:
    if path.is_dir():
        return _read_run(path)
    if path.suffix.lower() in (".h5", ".hdf5") or (os.access(path, os.R_OK) and h5py.is_hdf5(path)):
        return read_plan(path)
    return read_benchmark(path)


def _settings(folder: Path, summary: Mapping[str, Any]) -> Settings | None:
    """A run has its plan before it has a summary."""
    if "settings" in summary:
        with reporting_misfits(str(folder / SUMMARY)):
            return Settings.from_json(summary["settings"])
    with suppress(HpcoptError):
        return read_plan(folder / PLAN).settings
    return None


def _read_run(folder: Path) -> Run:
    summary = read_json_file(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
    run, path = Run(summary, _settings(folder, summary)), folder / METRICS
    try:
        run.ledger = None if summary else read_ledger(folder)
    except HpcoptError as error:  # The log can still be drawn.
        run.ledger_fault = error.cause
    with naming_failure(f"Cannot read {path}", _REMEDY), path.open("rb") as file:
        lines = islice(_lines(file), logged_steps(run.ledger) if run.ledger else None)
        for number, line in enumerate(lines, 1):
            if step := _step(values := _values(line)):
                run.add(step)
                if "job" in values:
                    run.history.add(str(values["job"]), step, values.get("dropped", ()))
            elif line.strip() and line.endswith(b"\n"):  # A running job may be writing its last line.
                run.bad_lines += 1
                run.first_bad_line = run.first_bad_line or number
    run.history.drop(run.ledger.dropped if run.ledger else ())
    if run.bad_lines and not run.steps:
        raise InputError(
            f"Line {run.first_bad_line} of {path} is not a step of a run, nor is any other.", _REMEDY
        )
    return run


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    """A crash can leave any amount of zeros in a file, so only the end of a very long line is kept."""
    pieces = iter(lambda: file.readline(_LONGEST_LINE), b"")
    return (piece for piece in pieces if len(piece) < _LONGEST_LINE or piece.endswith(b"\n"))


def _values(line: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(line), dict):
            return values
    return {}


def _step(values: Mapping[str, Any]) -> dict[str, float] | None:
    """The line's finite numbers."""
    numbers = {name: v for name, v in values.items() if type(v) in (int, float) and abs(v) < 1e100}
    return numbers if {"step", "tokens", "step_s"} <= numbers.keys() else None
