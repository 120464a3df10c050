"""Finds out what each path is, and reads what a report shows of a run."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from hpcopt.errors import InputError
from hpcopt.store.bench_file import Benchmark, read_benchmark
from hpcopt.store.hf.source import read_json_file
from hpcopt.store.plan_file import StoredPlan, read_plan

METRICS, SUMMARY = "metrics.jsonl", "summary.json"
_REMEDY = "Name run folders, plan files or the JSON of `hpcopt bench`."


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, float]]
    """The finite numbers in each line of metrics.jsonl, and `seconds` of training so far."""
    summary: dict[str, Any]
    """Empty while the run goes on, or if it was killed."""

    def points(self, x: str, y: str) -> list[tuple[float, float]]:
        return [(step[x], step[y]) for step in self.steps if x in step and y in step]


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
    try:
        if not name or not path.exists():
            raise InputError(f"There is no file or folder {name!r}. {_REMEDY}")
        if not path.is_dir():
            return [path.parent if path.name in (METRICS, SUMMARY) else path]
        found = [path] if (path / METRICS).exists() else sorted(p.parent for p in path.glob(f"*/{METRICS}"))
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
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
        summary = path / SUMMARY
        return Run(list(_steps(path / METRICS)), read_json_file(summary) if summary.exists() else {})
    if path.suffix.lower() in (".h5", ".hdf5") or (os.access(path, os.R_OK) and h5py.is_hdf5(path)):
        return read_plan(path)
    return read_benchmark(path)


def _steps(path: Path) -> Iterator[dict[str, float]]:
    try:
        lines = path.read_bytes().splitlines(keepends=True)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from None
    seconds = 0.0
    for number, line in enumerate(lines, 1):
        try:
            step = _numbers(json.loads(line)) if line.strip() else None
        except (ValueError, AttributeError, RecursionError):
            if not line.endswith(b"\n"):  # A running job is in the middle of this line.
                return
            step = {}
        if step is not None:
            if not {"step", "tokens", "step_s"} <= step.keys():
                raise InputError(f"Line {number} of {path} is not a step of a run. Mend or delete that line.")
            seconds += step["step_s"]
            yield step | {"seconds": seconds}


def _numbers(line: Mapping[str, Any]) -> dict[str, float]:
    return {name: v for name, v in line.items() if type(v) in (int, float) and abs(v) < 1e100}
