"""Ends a job in which no rank makes progress, or one is frozen, and prints where each rank is.

A rank that gets on says so in a file of the run folder, so the ranks that wait for it keep waiting. MPI
cannot carry that news: not every library lets a second thread call it while the first one is stuck.
Each rank also rewrites a slot of its own there and watches the next rank's, since under `async` the others
work on without a frozen one.
"""

import atexit
import math
import os
import platform
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from types import FrameType
from typing import ClassVar, NamedTuple

from hpcopt.errors import EXIT_FAILURE

# Ticks are counted, not seconds, so that a job that was suspended does not wake up to its timeout.
_TICKS = 8
_LONGEST_TICK = 60.0
_OWN_BYTES_A_TICK = 4096
_SIGN_BYTES = 8
_SLOT_BYTES = 4096
"""NFS writes back whole pages, so nodes that shared one would undo each other's signs."""
_FINISHED = bytes(_SIGN_BYTES)
"""A slot that was never written reads alike."""
# Other threads download and prefetch, but they also renew the lock and draw a progress bar, hung or not.
_BACKGROUND_BYTES_A_SECOND = 16384
# MPI spins while it waits, and so does any call of CUDA's behind a collective that never ends.
_WAITING_MODULES = ("hpcopt.comm.", "hpcopt.backend.cuda.")
_COMPILING_MODULES = tuple(
    f"hpcopt.backend.cuda.{name}" for name in ("compiler", "cudnn_graphs", "cudnn_library", "libraries")
)
OUTER_SECONDS = 45
"""Added to the timeout while there is no pulse. Taking over a folder's lock alone may take 30."""


def _bytes_moved(task: str) -> int:
    with suppress(OSError, ValueError):
        return sum(int(line.split()[1]) for line in Path(f"/proc/{task}/io").read_text().splitlines()[:2])
    return 0


def _is_waiting(frame: FrameType) -> bool:
    """By the innermost function of hpcopt's, since a library may wait in Python code of its own."""
    modules = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame))
    module = next((name for name in modules if name.startswith("hpcopt.")), "")
    return bool(module.startswith(_WAITING_MODULES)) and module not in _COMPILING_MODULES


def _no_progress(seconds: float) -> str:
    return (
        f"no rank has made progress for {seconds:g} s. A rank that prints no stack is frozen or lost. "
        "If one micro-batch can take that long, raise --hang-timeout."
    )


def _end_job(cause: str, watched: int, rank: int, tick: float) -> None:
    with suppress(OSError):
        stack = "".join(traceback.format_stack(sys._current_frames().get(watched)))
        text = f"hpcopt: error: {cause}\nRank {rank} on {platform.node()} is at:\n{stack}"
        os.write(2, text.encode(errors="replace"))
    time.sleep(3 * tick)  # The other ranks notice up to two ticks later.
    os._exit(EXIT_FAILURE)


@contextmanager
def time_limit(seconds: float, rank: int, cause: str) -> Iterator[None]:
    """Ends the job with the rank's stack if the block takes longer; 0 is no limit."""
    watched, left, ended = threading.get_ident(), count(seconds - 1, -1), threading.Event()

    def tick() -> None:
        if next(left) <= 0:
            _end_job(cause, watched, rank, 1.0)

    if seconds:
        _repeat(tick, 1.0, ended)
    try:
        yield
    finally:
        ended.set()


def _repeat(work: Callable[[], None], tick: float, closed: threading.Event) -> None:
    def loop() -> None:
        while not closed.wait(tick):
            work()

    threading.Thread(target=loop, name="hpcopt-watchdog", daemon=True).start()


def _read_sign(pulse: Path, slot: int) -> bytes:
    """Opened anew each time, which makes NFS look for other nodes' writes."""
    with pulse.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), _SIGN_BYTES, slot * _SLOT_BYTES)


def _write_sign(pulse: Path, slot: int, sign: bytes) -> None:
    with pulse.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), sign, slot * _SLOT_BYTES)


class _Neighbour:
    """The next rank in a ring. Slot 0 is the whole job's, and slot r + 1 is rank r's."""

    def __init__(self, pulse: Path, rank: int, ranks: int) -> None:
        self.rank, self.silent_ticks = (rank + 1) % ranks, 0
        self._pulse, self._own_slot, self._heard = pulse, rank + 1, b""
        self._has_left, self._writing = False, threading.Lock()

    def _show_life(self) -> None:
        with self._writing:
            _write_sign(self._pulse, self._own_slot, _FINISHED if self._has_left else os.urandom(_SIGN_BYTES))

    def listen(self) -> None:
        """Silence counts only while this rank can write, since a full disk or a lost folder stops both."""
        news = b""
        with suppress(OSError):
            self._show_life()
            news = _read_sign(self._pulse, self.rank + 1)
        is_silent = news == self._heard and news not in (b"", _FINISHED)
        self._heard, self.silent_ticks = news, self.silent_ticks + 1 if is_silent else 0

    def leave(self) -> None:
        self._has_left = True
        with suppress(OSError):
            self._show_life()


class _Activity(NamedTuple):
    beats: int
    own_bytes: int
    process_bytes: int
    computed: float | None


class Watchdog:
    """Watches the thread that makes it. Progress is a `beat`, or bytes read or written.

    Before the first beat, any computing outside MPI and CUDA counts too, since set-up has no steps to count.
    """

    running: ClassVar[bool] = False

    def __init__(self, timeout: float, pulse: Path, rank: int, ranks: int = 1) -> None:
        self._timeout, self._pulse, self._rank = timeout, pulse, rank
        self._neighbour = _Neighbour(pulse, rank, ranks) if timeout and ranks > 1 else None
        self.tick = min(timeout / _TICKS, _LONGEST_TICK)
        self._watched, self._task = threading.get_ident(), f"self/task/{threading.get_native_id()}"
        self._beats = self._signs = self._signs_judged = self._idle_ticks = 0
        self._heard, self._last = b"", self._activity()
        self._closed = threading.Event()
        if self._neighbour:
            self._neighbour.listen()
        Watchdog.running = True
        # Two threads, because the one that uses the file hangs when the file system does.
        for work in (self.listen, self.judge) if timeout else ():
            _repeat(work, self.tick, self._closed)

    def beat(self) -> None:
        self._beats += 1

    def close(self) -> None:
        self._closed.set()
        Watchdog.running = False
        if self._neighbour:
            self._neighbour.leave()

    def _computed(self) -> float | None:
        """The watched thread's processor time, unless it is spinning in a wait for other ranks or the GPU."""
        frame = sys._current_frames().get(self._watched)
        if self._beats or frame is None or _is_waiting(frame):
            return None
        if hasattr(time, "pthread_getcpuclockid"):
            return time.clock_gettime(time.pthread_getcpuclockid(self._watched))
        return time.process_time()

    def _activity(self) -> _Activity:
        return _Activity(self._beats, _bytes_moved(self._task), _bytes_moved("self"), self._computed())

    def listen(self) -> None:
        """Once a tick: tells the other ranks of this one's progress, or hears of theirs."""
        last, now = self._last, self._activity()
        self._last = now
        background = _OWN_BYTES_A_TICK + _BACKGROUND_BYTES_A_SECOND * self.tick
        with suppress(OSError):
            if (
                now.beats != last.beats
                or now.own_bytes - last.own_bytes > _OWN_BYTES_A_TICK
                or now.process_bytes - last.process_bytes > background
                or now.computed not in (None, last.computed)
            ):
                self._signs += 1
                _write_sign(self._pulse, 0, os.urandom(_SIGN_BYTES))
            elif (news := _read_sign(self._pulse, 0)) != self._heard:
                self._signs += 1
                self._heard = news
        if self._neighbour:
            self._neighbour.listen()

    def judge(self) -> None:
        """Once a tick."""
        self._idle_ticks = self._idle_ticks + 1 if self._signs == self._signs_judged else 0
        self._signs_judged = self._signs
        # Where all wait for the frozen rank, they end together a little later, and each prints its stack.
        works_on = self._idle_ticks < _TICKS // 2
        if self._is_idle or (works_on and self._silent_seconds >= self._timeout):
            self._end_job()

    def is_stalled(self, seconds: float) -> bool:
        """Whether no rank has made progress for at least so long."""
        return self._idle_ticks >= 2 and self._idle_ticks * self.tick >= seconds

    @property
    def _is_idle(self) -> bool:
        return self._idle_ticks * self.tick >= self._timeout

    @property
    def _silent_seconds(self) -> float:
        return self._neighbour.silent_ticks * self.tick if self._neighbour else 0.0

    def _end_job(self) -> None:
        causes = [_no_progress(self._timeout)] if self._is_idle else []
        if self._neighbour and self._silent_seconds >= self._timeout / 2:
            causes.append(
                f"rank {self._neighbour.rank} has given no sign of life for {self._silent_seconds:g} s, so it is "
                "frozen or its node is lost. If it was only held up, raise --hang-timeout."
            )
        _end_job("\nhpcopt: error: ".join(causes), self._watched, self._rank, self.tick)


class OuterWatchdog:
    """Limits the time before a run's watchdog starts, and the time from its end to the process's."""

    def __init__(self, timeout: float, rank: int) -> None:
        self.timeout, self._rank = timeout, rank
        self._watched, self._idle_seconds, self._closed = threading.get_ident(), 0, threading.Event()
        _repeat(self.judge, 1.0, self._closed)

    def judge(self) -> None:
        """Once a second."""
        self._idle_seconds = 0 if Watchdog.running else self._idle_seconds + 1
        if self.timeout and self._idle_seconds >= self.timeout + OUTER_SECONDS:
            _end_job(_no_progress(self._idle_seconds), self._watched, self._rank, 1.0)

    def close(self) -> None:
        self._closed.set()
        if self.timeout:
            atexit.register(self._set_alarm)

    def _set_alarm(self) -> None:
        """`MPI_Finalize` waits for every rank, when no Python thread is left to end it."""
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(min(self.timeout + OUTER_SECONDS, 2**31 - 1)))
