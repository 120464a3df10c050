"""Ends a job in which no rank makes progress, and prints where each rank is.

A rank that gets on says so in a file of the run folder, so the ranks that wait for it keep waiting. MPI
cannot carry that news: not every library lets a second thread call it while the first one is stuck.
"""

import os
import platform
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from hpcopt.errors import EXIT_FAILURE

# Ticks are counted, not seconds, so that a job that was suspended does not wake up to its timeout.
_TICKS = 8
_LONGEST_TICK = 60.0
_OWN_BYTES_A_TICK = 4096
_WAITING_MODULES = ("hpcopt.comm.", "hpcopt.backend.cuda.nccl")


def _bytes_moved() -> int:
    with suppress(OSError, ValueError):
        return sum(int(line.split()[1]) for line in Path("/proc/self/io").read_text().splitlines()[:2])
    return 0


class Watchdog:
    """Watches the thread that makes it. Progress is a `beat`, or bytes read or written.

    Before the first beat, any computing outside MPI counts too, since set-up has no steps to count.
    """

    def __init__(self, timeout: float, pulse: Path, rank: int) -> None:
        self._timeout, self._pulse, self._rank = timeout, pulse, rank
        self._tick = min(timeout / _TICKS, _LONGEST_TICK)
        self._watched = threading.get_ident()
        self._beats = self._signs = 0
        self._closed = threading.Event()
        # Two threads, because the one that uses the file hangs when the file system does.
        for work in (self._listen, self._judge) if timeout else ():
            threading.Thread(target=work, name="hpcopt-watchdog", daemon=True).start()

    def beat(self) -> None:
        self._beats += 1

    def close(self) -> None:
        self._closed.set()

    def _computed(self) -> float | None:
        """The watched thread's processor time, unless it is spinning in a wait for other ranks."""
        frame = sys._current_frames().get(self._watched)
        if self._beats or frame is None or frame.f_globals.get("__name__", "").startswith(_WAITING_MODULES):
            return None
        if hasattr(time, "pthread_getcpuclockid"):
            return time.clock_gettime(time.pthread_getcpuclockid(self._watched))
        return time.process_time()

    def _listen(self) -> None:
        heard, last = b"", (0, _bytes_moved(), self._computed())
        while not self._closed.wait(self._tick):
            beats, moved, computed = now = (self._beats, _bytes_moved(), self._computed())
            with suppress(OSError):
                if beats != last[0] or moved - last[1] > _OWN_BYTES_A_TICK or computed not in (None, last[2]):
                    self._signs += 1
                    with self._pulse.open("r+b", buffering=0) as file:
                        file.write(os.urandom(8))
                elif (news := self._pulse.read_bytes()) != heard:
                    self._signs += 1
                    heard = news
            last = now

    def _judge(self) -> None:
        seen = idle = 0
        while not self._closed.wait(self._tick):
            seen, idle = self._signs, (idle + 1 if seen == self._signs else 0)
            if idle * self._tick >= self._timeout:
                self._end_job()

    def _end_job(self) -> None:
        with suppress(OSError):
            stack = "".join(traceback.format_stack(sys._current_frames().get(self._watched)))
            text = (
                f"hpcopt: error: no rank has made progress for {self._timeout:g} s. A rank that prints no "
                "stack is frozen or lost. If one micro-batch can take that long, raise --hang-timeout.\n"
                f"Rank {self._rank} on {platform.node()} is at:\n{stack}"
            )
            os.write(2, text.encode(errors="replace"))
        time.sleep(3 * self._tick)  # The other ranks notice up to two ticks later.
        os._exit(EXIT_FAILURE)
