"""The rank's threads. Between close calls they wait in machine code, which needs no GIL; then they sleep."""

import threading
import weakref
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from hpcopt.backend.base import Call
from hpcopt.backend.cpu import memory
from hpcopt.backend.cpu.library import Kernel

BOARD_BYTES = 256


class _Crew:
    """What the threads share. It is apart from `Pool`, so that they do not keep the pool alive."""

    def __init__(self, kernels: Mapping[str, Kernel], threads: int) -> None:
        self.board = memory.allocate(BOARD_BYTES)
        self._dismiss = kernels["dismiss"]
        self.wanted = threading.Event()
        self.busy = self.dismissed = False
        self._helpers = [
            threading.Thread(target=self._help, args=(kernels["serve"], n), name="kernels", daemon=True)
            for n in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def _help(self, serve: Kernel, thread: int) -> None:
        arguments = serve.pack(self.board)
        while self.wanted.wait() and not self.dismissed:
            serve.entry(arguments, 0, 1, thread)
            self.wanted.clear()
            if self.busy or self.dismissed:
                self.wanted.set()

    def dismiss(self) -> None:
        self.dismissed = True
        self._dismiss.entry(self._dismiss.pack(self.board), 0, 1, 0)
        self.wanted.set()
        if threading.current_thread() not in self._helpers:  # The garbage collector runs on any thread.
            for helper in self._helpers:
                helper.join()


class Pool:
    """Runs kernels for one calling thread, which works too."""

    def __init__(self, kernels: Mapping[str, Kernel], threads: int) -> None:
        self.threads = threads
        self._kernels = kernels
        self._recorded: list[tuple[int, bytes, int]] | None = None
        self._crew = _Crew(kernels, threads)
        weakref.finalize(self, self._crew.dismiss)

    def run(self, name: str, parts: int, *arguments: Any) -> None:
        """Calls the kernel once for each part, on whichever thread is free, and waits for all."""
        kernel = self._kernels[name]
        packed = kernel.pack(*arguments)
        if self._recorded is not None:
            self._recorded.append((kernel.address, packed, parts))
        elif parts == 1:
            kernel.entry(packed, 0, 1, 0)
        else:
            self._with_crew("launch", parts, kernel.address, np.frombuffer(packed, np.uint8))

    def _with_crew(self, name: str, parts: int, *arguments: Any) -> None:
        crew, launch = self._crew, self._kernels[name]
        crew.busy = True
        try:
            if not crew.wanted.is_set():
                crew.wanted.set()
            launch.entry(launch.pack(crew.board, *arguments), 0, parts, 0)
        finally:
            crew.busy = False

    def record(self, calls: Iterable[Call]) -> Call:
        """Runs none of their kernels, and returns one call that runs them all. Their arrays must outlive it."""
        recorded = self._recorded = []
        try:
            for call in calls:
                call()
        finally:
            self._recorded = None
        arguments = np.frombuffer(b"".join(packed for _, packed, _ in recorded), np.uint8)
        starts = accumulate((len(packed) for _, packed, _ in recorded), initial=arguments.ctypes.data)
        launches = np.array(
            [(kernel, at, parts) for (kernel, _, parts), at in zip(recorded, starts, strict=False)]
        )

        def replay(kept: object = arguments) -> None:
            self._with_crew("launch_all", 1, launches.astype(np.int64, copy=False), len(launches))

        return replay
