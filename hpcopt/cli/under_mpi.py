"""How a command that runs on many ranks ends when something goes wrong."""

import os
import platform
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hpcopt.cluster.restarts import record_failure
from hpcopt.comm.group import Group
from hpcopt.comm.mpi import ask_for_serialized, launched_as, mpi
from hpcopt.errors import EXIT_FAILURE, HpcoptError

# A launcher ends all ranks when one exits or aborts, and may drop what they have just printed.
_SECONDS_TO_PRINT = 0.3


def _print_error(text: str) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    sys.stderr.write(f"hpcopt: error: {text}\n")
    sys.stderr.flush()


def report_once(error: HpcoptError) -> int:
    """For an error that every rank has: the first prints it, and the others wait for that."""
    rank, tasks = launched_as()
    world = None
    if tasks > 1 or "mpi4py.MPI" in sys.modules:
        with suppress(HpcoptError):
            ask_for_serialized()
            world = Group.world()
    if (world.rank if world else rank) == 0:
        record_failure(error)
        _print_error(str(error))
    if world:
        world.barrier()
    elif rank:
        time.sleep(10 * _SECONDS_TO_PRINT)
    return error.exit_status


def _report_own(error: BaseException, rank: int) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    record_failure(error)
    expected = isinstance(error, HpcoptError)
    with suppress(OSError):  # The job must end even if its log is on a full disk.
        if not expected:
            traceback.print_exception(error)
        cause = str(error) if expected else f"{type(error).__name__}: {error}"
        _print_error(f"rank {rank} on {platform.node()} failed: {cause}")
    return int(getattr(error, "exit_status", EXIT_FAILURE))


@contextmanager
def ending_together() -> Iterator[Group]:
    """Yields all ranks. A failure that only some of them have aborts the job, since the rest would hang."""
    ask_for_serialized()
    world = Group.world()
    try:
        yield world
    except BaseException as error:
        world.clock.lock.acquire()  # For good: a progress thread may be left, and MPI is about to end.
        if isinstance(error, HpcoptError | KeyboardInterrupt) and (
            world.size == 1 or getattr(error, "shared", False)
        ):
            raise
        status = _report_own(error, world.rank)
        if world.size == 1:
            raise SystemExit(status) from None
        time.sleep(_SECONDS_TO_PRINT)
        mpi().COMM_WORLD.Abort(status)
        os._exit(status)
