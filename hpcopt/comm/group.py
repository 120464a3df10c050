"""A communicator for Python objects and small host arrays."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpcopt.comm.mpi import mpi
from hpcopt.errors import HpcoptError

T = TypeVar("T")


class Clock:
    """Adds up the seconds that a rank spends communicating.

    Every MPI call is made within it, or within its `lock` alone, so that `Progress` never calls at that time.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.lock = threading.RLock()

    def __enter__(self) -> None:
        self.lock.acquire()
        self.seconds -= time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter()
        self.lock.release()


class Group:
    def __init__(self, comm: Any, clock: Clock | None = None) -> None:
        self.comm = comm
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self.clock = clock or Clock()

    @classmethod
    def world(cls) -> "Group":
        return cls(mpi().COMM_WORLD)

    def split(self, colour: int, key: int = 0) -> "Group":
        with self.clock.lock:
            return Group(self.comm.Split(colour, key), self.clock)

    def split_by_node(self) -> "Group":
        with self.clock.lock:
            return Group(self.comm.Split_type(mpi().COMM_TYPE_SHARED), self.clock)

    def free(self) -> None:
        with self.clock.lock:
            self.comm.Free()

    def barrier(self) -> None:
        with self.clock:
            self.comm.Barrier()

    def bcast(self, value: T) -> T:
        """Rank 0's value."""
        if self.size > 1:
            with self.clock:
                value = self.comm.bcast(value)
        return value

    def gather(self, value: T) -> list[T]:
        """Empty but on rank 0."""
        with self.clock:
            return self.comm.gather(value) or []

    def allgather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        with self.clock:
            return list(self.comm.allgather(value))

    def _reduce(self, values: Any, op: Any) -> NDArray[Any]:
        result = np.array(values)
        if self.size > 1:
            with self.clock:
                self.comm.Allreduce(mpi().IN_PLACE, result, op)
        return result

    def sum(self, values: Sequence[float] | NDArray[Any]) -> NDArray[Any]:
        """Floats are summed as fp64 whatever each rank passes; an array keeps its type."""
        return self._reduce(values if isinstance(values, np.ndarray) else np.array(values, float), mpi().SUM)

    def max(self, values: Sequence[int]) -> list[int]:
        return list(self._reduce(np.array(values, np.int64), mpi().MAX).tolist())

    def iallreduce(self, values: NDArray[Any]) -> Any:
        """In place. This and the next two return a request, and their arrays are in use until it completes."""
        with self.clock:
            return self.comm.Iallreduce(mpi().IN_PLACE, values)

    def iallgather(self, rows: NDArray[Any]) -> Any:
        """Each rank has filled in its own row."""
        with self.clock:
            return self.comm.Iallgather(mpi().IN_PLACE, rows)

    def ialltoall(self, rows: NDArray[Any], received: NDArray[Any]) -> Any:
        with self.clock:
            return self.comm.Ialltoall(rows, received)

    def wait(self, request: Any) -> None:
        with self.clock:
            request.Wait()

    def _sleep_until_all_arrive(self) -> None:
        # A blocking call would spin, and take cores from a rank that is tokenising or compiling.
        with self.clock.lock:
            request, pause = self.comm.Ibarrier(), 1e-5
        while not self.is_complete(request):
            time.sleep(pause)
            pause = min(1.2 * pause, 5e-3)

    def is_complete(self, request: Any) -> bool:
        with self.clock.lock:
            return bool(request.Test())

    @contextmanager
    def agreed(self) -> Iterator[None]:
        """If the block fails with an `HpcoptError` on any rank, it fails on all. It must hold no collective."""
        failure = None
        try:
            yield
        except HpcoptError as error:
            failure = error
        self._sleep_until_all_arrive()
        failed = self.max([self.size - self.rank if failure else 0])[0]
        if failed:
            with self.clock.lock:
                failure = self.comm.bcast(failure, self.size - failed)
            failure.shared = True
            raise failure

    def once(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work; every rank gets its result or its error."""
        result: Any = None
        with self.agreed():
            if self.rank == 0:
                result = work()
        shared: T = self.bcast(result)
        return shared
