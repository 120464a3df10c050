"""Lets one job at a time write a run folder, with or without file locks.

A lock settles it at once. But some file systems have none, or have them within a node only, so the holder
also names itself in the file and keeps rewriting it. A claim that is no longer renewed is taken over.
"""

import errno
import fcntl
import json
import os
import platform
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from hpcopt.errors import HpcoptError, InputError

RENEWAL_SECONDS = 2.0
STALE_SECONDS = 30.0
SECONDS_TO_DIE = 2.0
"""A launcher may return before the last rank of a killed job has gone."""
_RECORD_BYTES = 512


def _start_of(pid: int) -> str | None:
    """Tells a living process from a later one with its id."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if fields[0] == "Z" else fields[19]
    return None


def _machine() -> str:
    """Process ids mean the same to all who have this in common."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(
            Path("/proc/self/ns/pid").readlink()
        )
    return os.urandom(8).hex()


def _start_number(record: dict[str, Any]) -> list[int]:
    """Orders the starts of one job: by its requeues, and then by the restarts within each."""
    counts = (str(record.get(name)) for name in ("restart", "attempt"))
    return [int(count) if count.isdecimal() else 0 for count in counts]


def is_locked_by_another(file: IO[bytes]) -> bool:
    """If it is not, this process now has the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Any other error means that the file system has no locks.
        return error.errno in (errno.EAGAIN, errno.EACCES)
    return False


class FolderLock:
    def __init__(self, path: Path) -> None:
        self._path, self._released = path, threading.Event()
        self._own: dict[str, Any] = {
            "host": platform.node()[:100],
            "machine": _machine(),
            "pid": os.getpid(),
            "started": _start_of(os.getpid()),
            "job": os.environ.get("SLURM_JOB_ID"),
            "restart": os.environ.get("SLURM_RESTART_COUNT"),
            "attempt": os.environ.get("HPCOPT_ATTEMPT"),
            "token": os.urandom(8).hex(),
        }
        self.is_gone = False
        """Whether the last renewal found no file."""
        self._lock = path.open("ab")
        try:
            self._wait_for_turn()
            self._write(self._own)
        except BaseException:
            self._lock.close()
            raise
        self._renewer = threading.Thread(target=self._renew, name="hpcopt-lock", daemon=True)
        self._renewer.start()

    def _read(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._path.read_bytes()))
        return {}

    def _write(self, record: dict[str, Any]) -> None:
        """In place and always as long, so that a full disk cannot stop it."""
        with self._path.open("r+b", buffering=0) as file:
            file.write(json.dumps(record).encode().ljust(_RECORD_BYTES))

    def _has_ended(self, holder: dict[str, Any]) -> bool:
        if not holder:
            return True
        is_here = holder.get("machine") == self._own["machine"]
        return bool(is_here and _start_of(holder["pid"]) != holder["started"])

    def _is_forerunner(self, holder: dict[str, Any]) -> bool:
        """This job before a requeue or a restart. A file server keeps a dead node's lock for minutes."""
        is_same_job = self._own["job"] and holder.get("job") == self._own["job"]
        return bool(is_same_job and _start_number(holder) < _start_number(self._own))

    def _wait_for_turn(self) -> None:
        first, started = self._read(), time.monotonic()
        while True:
            locked, holder = is_locked_by_another(self._lock), self._read()
            if self._is_forerunner(holder):
                return
            waited = time.monotonic() - started
            lives = locked or holder != first or holder.get("machine") == self._own["machine"]
            if not locked and (self._has_ended(holder) or (not lives and waited >= STALE_SECONDS)):
                return
            if lives and waited >= SECONDS_TO_DIE:
                who = f" (process {holder.get('pid')} on {holder.get('host')})" if holder else ""
                raise InputError(
                    f"Another job{who} is writing to {self._path.parent}. "
                    "Wait for it to end, or use another --output-dir."
                )
            time.sleep(0.05)

    def is_held(self) -> bool:
        return bool(self._read().get("token", self._own["token"]) == self._own["token"])

    def renew(self) -> None:
        try:
            self._write(self._own | {"renewed": time.time()})
            self.is_gone = False
        except OSError as error:
            self.is_gone = error.errno in (errno.ENOENT, errno.ESTALE)

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS) and self.is_held():
            self.renew()

    def confirm(self) -> None:
        """Before a write: two jobs may have started together, or this one was suspended for long."""
        if not self.is_held():
            raise HpcoptError(
                f"Another job has taken over {self._path.parent}, so this one ends without writing. "
                "Give each job its own --output-dir."
            )

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(OSError):
            if self.is_held():
                self._write({})
        self._lock.close()
