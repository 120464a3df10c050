"""The run folder. Rank 0 alone uses this."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from hpcopt.errors import HpcoptError, InputError
from hpcopt.hdf5.writer import PARTIAL_SUFFIX, publish, reporting_failure
from hpcopt.store.checkpoint import list_checkpoints, step_of
from hpcopt.system.lock import Claim

METRICS, SUMMARY, PLAN, CHECKPOINTS = "metrics.jsonl", "summary.json", "plan.h5", "checkpoints"
TOKENS, EVAL_TOKENS = "tokens.h5", "eval-tokens.h5"
PULSE, LOCK = ".pulse", ".lock"
DAMAGED_SUFFIX = ".damaged"
_LEFT_BY_A_KILL = (f"{CHECKPOINTS}/step-*.h5", f".{TOKENS}.*", f".{EVAL_TOKENS}.*", PLAN, SUMMARY)


def holds_run(path: Path) -> bool:
    return any((path / name).exists() for name in (METRICS, SUMMARY)) or bool(list_checkpoints(path))


def has_finished(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return bool(json.loads((path / SUMMARY).read_text()).get("status") == "completed")
    return False


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to --output-dir {path}: {error.strerror}. Name a folder that you may write to."
        ) from None


class Metrics:
    """metrics.jsonl. It has no buffer, so that nothing is left to fail when it is closed."""

    def __init__(self, path: Path, step: int) -> None:
        """Drops the lines after `step`, which a resumed run is about to repeat."""
        self._path, kept = path, 0
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError), path.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                kept += len(line)
        self._file = path.open("ab", buffering=0)
        self._file.truncate(kept)

    def write(self, line: dict[str, Any]) -> None:
        rest = (json.dumps(line, allow_nan=False) + "\n").encode()
        with reporting_failure(self._path):
            while rest:
                rest = rest[self._file.write(rest) :]

    def flush_to_disk(self) -> None:
        with reporting_failure(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


class RunFolder:
    """Claims the folder. Until `begin` is called, closing it removes whatever this job put there."""

    def __init__(self, path: Path, new: bool = False) -> None:
        """With `new`, a number is added to the name if it is taken."""
        self.metrics: Metrics | None = None
        with _refusing(path):
            self._made = [folder for folder in path.parents if not folder.exists()]
            self.path = self._make(path, new)
            self._before = set(self.path.iterdir())
            try:
                self._claim = Claim(self.path / LOCK)
            except OSError:
                self._remove_own_files()
                raise
        with suppress(OSError):
            for pattern in _LEFT_BY_A_KILL:
                for partial in self.path.glob(pattern + PARTIAL_SUFFIX):
                    partial.unlink()
            (self.path / PULSE).write_bytes(bytes(8))

    def _make(self, first: Path, new: bool) -> Path:
        for number in count(1):
            path = first if number == 1 else first.with_name(f"{first.name}-{number}")
            try:
                path.mkdir(parents=True)
                self._made.insert(0, path)
            except FileExistsError:
                if new and path.parent.is_dir():
                    continue
            break
        return path

    @classmethod
    def named_after(cls, model: str) -> "RunFolder":
        name = re.sub(r"[^\w.-]", "-", Path(model).name) + time.strftime("-%Y%m%d-%H%M%S")
        return cls(Path("runs", name), new=True)

    def free_bytes(self) -> int | None:
        with suppress(OSError):
            usage = shutil.disk_usage(next(p for p in (self.path / CHECKPOINTS, self.path) if p.exists()))
            return usage.free if usage.total else None  # Some file systems report nothing.
        return None

    def begin(self, step: int) -> None:
        """The run goes on after `step`. Later checkpoints failed their check, and must not count again."""
        self._claim.confirm()
        with reporting_failure(self.path):
            self.metrics = Metrics(self.path / METRICS, step)
            (self.path / SUMMARY).unlink(missing_ok=True)
            for path in list_checkpoints(self.path):
                if step_of(path) > step:
                    path.replace(path.with_name(path.name + DAMAGED_SUFFIX))

    def prepare_checkpoint(self) -> None:
        """The metrics go to disk first, so that a checkpoint never has steps that they lack."""
        assert self.metrics
        self._claim.confirm()
        self.metrics.flush_to_disk()
        with reporting_failure(self.path / CHECKPOINTS):
            (self.path / CHECKPOINTS).mkdir(exist_ok=True)

    def prune(self, keep: int | None, newest: Path) -> None:
        """Counts back from the checkpoint that was just written whole, so that one always stays."""
        earlier = [path for path in list_checkpoints(self.path) if step_of(path) <= step_of(newest)]
        for path in earlier[:-keep] if keep else []:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise HpcoptError(
                    f"Could not remove {path}: {error.strerror}. Remove it, or drop --keep-checkpoints."
                ) from None

    def write_summary(self, summary: dict[str, Any]) -> None:
        path, partial = self.path / SUMMARY, self.path / (SUMMARY + PARTIAL_SUFFIX)
        self._claim.confirm()
        with reporting_failure(path):
            partial.write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n", encoding="utf-8")
            publish(partial, path)

    def _remove_own_files(self) -> None:
        with suppress(OSError):
            for name in (TOKENS, EVAL_TOKENS, PLAN, LOCK):
                if self.path / name not in self._before:
                    (self.path / name).unlink(missing_ok=True)
            for folder in self._made:
                folder.rmdir()

    def close(self) -> None:
        if self.metrics:
            self.metrics.close()
        if self._claim.is_held():
            with suppress(OSError):
                (self.path / PULSE).unlink()
            if not self.metrics:
                self._remove_own_files()
        self._claim.release()
