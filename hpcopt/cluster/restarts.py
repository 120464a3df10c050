"""The ranks' part in a restart. The batch script's is in requeue.sh."""

import os
import re
from contextlib import suppress
from pathlib import Path

from hpcopt.errors import DivergenceError, InputError


def record_outcome(outcome: str) -> None:
    """Tells the script that this was no crash. srun kills the other tasks once one has left, and may report that."""
    if path := os.environ.get("HPCOPT_OUTCOME"):
        with suppress(OSError):
            Path(path).write_text(f"{outcome}\n")


def record_failure(error: BaseException) -> None:
    """Only those that a restart would meet again."""
    if isinstance(error, InputError):
        record_outcome("refused")
    elif isinstance(error, DivergenceError):
        record_outcome("diverged")


def unlink_shared_memory() -> None:
    """Once every rank has started MPI, nobody needs these files' names, and a kill would leave them behind.

    MPICH 5 names them after job and step, which a requeued job has again, and fails on one that is there.
    """
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="replace")
        for name in set(re.findall(r" (/dev/shm/mpich_(?:shm|vci)_\w+)$", maps, re.MULTILINE)):
            Path(name).unlink(missing_ok=True)
