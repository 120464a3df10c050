"""The run folder. Rank 0 alone uses this."""

import errno
import json
import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from hpcopt.errors import HpcoptError, InputError
from hpcopt.pool.folder import POOL
from hpcopt.store.checkpoint import checkpoint_path, list_checkpoints, step_of
from hpcopt.store.metrics_file import MetricsFile
from hpcopt.system.lock import FolderLock
from hpcopt.system.paths import naming_failure
from hpcopt.system.privacy import closed_bits, restrict
from hpcopt.system.publish import PARTIAL_SUFFIX, publish_bytes, reporting_failure

METRICS, SUMMARY, PLAN, CHECKPOINTS = "metrics.jsonl", "summary.json", "plan.h5", "checkpoints"
ROLLOUTS = "rollouts.jsonl"
TOKENS = "tokens.h5"
EVAL_TOKENS = "eval-tokens.h5"
REFERENCE = ".reference.npz"
"""The objective's reference log-probabilities, until a checkpoint has them."""
PULSE, LOCK = ".pulse", ".lock"
BEST = "best"
"""A relative link to the checkpoint with the lowest held-out loss."""
ORIGIN = ".origin"
"""Holds the path of the checkpoint from which the run branched."""
DAMAGED, DIVERGED = ".damaged", ".diverged"
"""Suffixes of checkpoints that are set aside. A file named `DIVERGED` marks a run that has ever diverged."""
_LEFT_BY_A_KILL = (
    f"{CHECKPOINTS}/step-*.h5*",
    f".{TOKENS}.*",
    f".{EVAL_TOKENS}.*",
    f"{PLAN}*",
    SUMMARY,
    ORIGIN,
    REFERENCE,
)


def origin_of(path: Path) -> Path | None:
    with suppress(OSError):
        return Path(os.fsdecode((path / ORIGIN).read_bytes()))
    return None


def behind_best(path: Path) -> Path:
    """The checkpoint that a run's `best` names now, since that link moves on. Any other path as it is."""
    with suppress(OSError):
        if path.name == BEST:
            return path.parent / path.readlink()
    return path


def named_by_user(path: Path) -> Path:
    """Like `behind_best`, but explains a run's `best` that is not there."""
    if path.name == BEST and not path.exists() and holds_run(path.parent):
        raise InputError(
            f"There is no {path}: the run had no --keep-best, has no held-out loss yet, or has lost that "
            "checkpoint.",
            f"Name a file in {path.parent / CHECKPOINTS}; best_step in {SUMMARY} is the best step.",
        )
    return behind_best(path)


def resume_point(path: Path) -> Path | None:
    own = list_checkpoints(path)
    return own[-1] if own else origin_of(path)


def has_diverged(path: Path) -> bool:
    return (path / DIVERGED).exists()


def holds_run(path: Path) -> bool:
    return any((path / name).exists() for name in (METRICS, SUMMARY)) or bool(list_checkpoints(path))


def holds_pool(path: Path) -> bool:
    return (path / POOL).is_dir() and holds_run(path)


def final_summary(path: Path) -> dict[str, Any] | None:
    """Of a run that is complete."""
    with suppress(OSError, ValueError, AttributeError):
        if (summary := json.loads((path / SUMMARY).read_text())).get("status") == "completed":
            return dict(summary)
    return None


def has_finished(path: Path) -> bool:
    return final_summary(path) is not None


def link_best(run: Path, step: int | None, scratch: Path) -> None:
    """Removes the link if there is no such checkpoint. Raises an `OSError` if no link can be made."""
    link, partial = run / BEST, scratch / (BEST + PARTIAL_SUFFIX)
    if step is None or not checkpoint_path(run, step).exists():
        if link.is_symlink():
            link.unlink()
    elif link.exists() and not link.is_symlink():
        raise FileExistsError(errno.EEXIST, "something else has that name")
    elif behind_best(link) != checkpoint_path(run, step):
        partial.unlink(missing_ok=True)
        partial.symlink_to(checkpoint_path(Path(), step))
        partial.replace(link)


class RunFolder:
    """Locks the folder. Until `begin` is called, closing it removes whatever this job put there."""

    def __init__(self, path: Path, new: bool = False) -> None:
        """With `new`, a number is added to the name if it is taken."""
        self.metrics: MetricsFile | None = None
        self.rollouts: MetricsFile | None = None
        with naming_failure(f"Cannot write to --output-dir {path}", "Name a folder that you may write to."):
            self._made = [folder for folder in path.parents if not folder.exists()]
            self.path = self._make(path, new)
            self._before = set(self.path.iterdir())
            try:
                self._lock = FolderLock(self.path / LOCK)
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

    def record_origin(self, checkpoint: Path | None) -> None:
        if checkpoint:
            self._publish(ORIGIN, os.fsencode(checkpoint.absolute()))
        else:  # A branch that was killed while starting may have left one.
            with reporting_failure(self.path):
                (self.path / ORIGIN).unlink(missing_ok=True)

    def begin(self, step: int) -> None:
        """The run goes on after `step`. Later checkpoints failed their check, and must not count again."""
        self._lock.confirm()
        with reporting_failure(self.path):
            self.metrics = MetricsFile(self.path / METRICS, step)
            (self.path / SUMMARY).unlink(missing_ok=True)
            self._set_aside(step, DAMAGED)

    def begin_rollouts(self, step: int, data: Iterable[Path]) -> None:
        """They quote the data, so they are no more open than it is."""
        with reporting_failure(path := self.path / ROLLOUTS):
            self.rollouts = MetricsFile(path, step)
            restrict(path, closed_bits(data, path))

    def _set_aside(self, after: int, suffix: str) -> None:
        for path in list_checkpoints(self.path):
            if step_of(path) > after:
                path.replace(path.with_name(path.name + suffix))

    def mark_diverged(self, fallback: int) -> None:
        """Makes the checkpoint of step `fallback` the one that a resume finds."""
        self._lock.confirm()
        with reporting_failure(self.path):
            (self.path / DIVERGED).touch()
            self._set_aside(fallback, DIVERGED)
            if not (self.path / BEST).exists():
                (self.path / BEST).unlink(missing_ok=True)

    def link_best(self, step: int | None) -> None:
        self._lock.confirm()
        link_best(self.path, step, self.path)

    @property
    def is_lost(self) -> bool:
        """Whether it was removed or moved. Asking costs no call to the file system."""
        return self._lock.is_gone

    @property
    def _logs(self) -> list[MetricsFile]:
        return [file for file in (self.metrics, self.rollouts) if file]

    def restore(self) -> bool:
        """Makes the folder and its metrics again where they are gone, and returns whether they were."""
        assert self.metrics
        if self.metrics.is_in_place() and not self.is_lost:
            return False
        with reporting_failure(self.path):
            if not (self.path / LOCK).exists():
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock.release()
                self._lock = FolderLock(self.path / LOCK)
                (self.path / PULSE).write_bytes(bytes(8))
            self._lock.confirm()
            for file in self._logs:
                if not file.is_in_place():
                    file.put_back()
        return True

    def confirm(self) -> None:
        """Raises if another job has taken the folder over."""
        self._lock.confirm()

    def prepare_checkpoint(self) -> None:
        """The metrics go to disk first, so that a checkpoint never has steps that they lack."""
        self._lock.confirm()
        for file in self._logs:
            file.flush_to_disk()
        with reporting_failure(self.path / CHECKPOINTS):
            (self.path / CHECKPOINTS).mkdir(exist_ok=True)

    def remove_checkpoints(self, steps: Iterable[int]) -> None:
        remedy = "Remove it, or use --keep-checkpoints all."
        for path in (checkpoint_path(self.path, step) for step in steps):
            with naming_failure(f"Could not remove {path}", remedy, HpcoptError):
                path.unlink(missing_ok=True)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self._publish(SUMMARY, (json.dumps(summary, indent=2, allow_nan=False) + "\n").encode())

    def _publish(self, name: str, content: bytes) -> None:
        self._lock.confirm()
        publish_bytes(self.path / name, content)

    def _remove_own_files(self) -> None:
        with suppress(OSError):
            for name in (TOKENS, EVAL_TOKENS, PLAN, ORIGIN, LOCK):
                if self.path / name not in self._before:
                    (self.path / name).unlink(missing_ok=True)
            for folder in self._made:
                folder.rmdir()

    def close(self) -> None:
        for file in self._logs:
            file.close()
        if self._lock.is_held():
            with suppress(OSError):
                (self.path / PULSE).unlink()
            if not self.metrics:
                self._remove_own_files()
        self._lock.release()
