"""Copies between host and device that keep their place among the operations without holding them up.

The bus is about a hundred times slower than device memory. So a large copy crosses it on a stream of its own,
to or from a staging slot, and only the quick copy between slot and array waits its turn among the operations.
"""

import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

from hpcopt.backend.cuda.libraries import address, cupy, current_stream, record
from hpcopt.backend.ops import Array

SMALL = 2**19
"""Below this many bytes the extra calls would cost more than the copy."""


@dataclass(frozen=True)
class Ends:
    """Host and device addresses lie in one space, so they can be compared."""

    source: int
    target: int
    nbytes: int

    @classmethod
    def of(cls, host: Any, array: Array, upload: bool) -> "Ends":
        assert host.nbytes == array.nbytes and host.dtype == array.dtype, "a copy needs one type and size"
        assert host.flags.c_contiguous and array.flags.c_contiguous, "a copy needs contiguous arrays"
        assert upload or host.flags.writeable
        on_host, on_card = host.ctypes.data, address(array)
        return cls(on_host, on_card, host.nbytes) if upload else cls(on_card, on_host, host.nbytes)

    def clashes_with(self, other: "Ends") -> bool:
        pairs = (self.target, other.target), (self.target, other.source), (self.source, other.target)
        return any(own < theirs + other.nbytes and theirs < own + self.nbytes for own, theirs in pairs)


@dataclass(frozen=True)
class Copy:
    ends: Ends
    events: tuple[Any, ...]
    """The first is its own."""
    host: Any
    """Kept alive while the device may use it."""

    @property
    def done(self) -> bool:
        return all(event.done for event in self.events)

    def wait(self) -> None:
        for event in self.events:
            event.synchronize()


def _copy(ends: Ends, kind: int, stream: Any, after: list[Any]) -> Any:
    for event in after:
        stream.wait_event(event)
    if ends.nbytes:
        cupy.cuda.runtime.memcpyAsync(ends.target, ends.source, ends.nbytes, kind, stream.ptr)
    return record(stream)


class Lane:
    """One direction of the bus."""

    def __init__(self, upload: bool, slots: Array | None) -> None:
        runtime = cupy.cuda.runtime
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.kind = runtime.memcpyHostToDevice if upload else runtime.memcpyDeviceToHost
        self._upload = upload
        # Each slot with the event that frees it; at first, that it has been cleared.
        self._slots = deque((slot, record(current_stream())) for slot in (() if slots is None else slots))

    def in_turn(self, ends: Ends, after: list[Any]) -> Any:
        """Returns the event after which the host's side of the copy is done."""
        main = current_stream()
        if ends.nbytes < SMALL or not self._slots:
            return _copy(ends, self.kind, main, after)
        across, within = (self.kind, self.stream), (cupy.cuda.runtime.memcpyDeviceToDevice, main)
        filling, emptying = (across, within) if self._upload else (within, across)
        for done in range(0, ends.nbytes, len(self._slots[0][0])):
            slot, free = self._slots.popleft()
            size = min(len(slot), ends.nbytes - done)
            filled = _copy(Ends(ends.source + done, address(slot), size), *filling, [free, *after])
            emptied = _copy(Ends(address(slot), ends.target + done, size), *emptying, [filled])
            self._slots.append((slot, emptied))
        return filled if self._upload else emptied


class Copier:
    """Copies overlap with each other unless they touch the same memory."""

    lock = threading.Lock()
    """Held during a capture too, which would swallow another thread's copy. A teacher's backend shares it."""

    def __init__(self, staging: Array | None = None) -> None:
        """Without `staging` [2, slots, bytes], `in_turn` copies run on the operations' stream."""
        self._lanes = {up: Lane(up, None if staging is None else staging[int(up)]) for up in (False, True)}
        self._running: list[Copy] = []
        self._last_beside: dict[bool, Any] = {}

    def _in_the_way(self, ends: Ends) -> list[Any]:
        self._running = [copy for copy in self._running if not copy.events[0].done]
        return [copy.events[0] for copy in self._running if ends.clashes_with(copy.ends)]

    def in_turn(self, host: Any, array: Array, upload: bool) -> Copy:
        ends = Ends.of(host, array, upload)
        with self.lock:
            copy = Copy(ends, (self._lanes[upload].in_turn(ends, self._in_the_way(ends)),), host)
            if not upload:  # whatever follows an upload waits for it anyway
                self._running.append(copy)
        return copy

    def beside(self, host: Any, array: Array, upload: bool) -> Copy:
        """After the earlier operations; later ones do not wait, so no staging is needed."""
        ends, lane = Ends.of(host, array, upload), self._lanes[upload]
        with self.lock:
            done = _copy(ends, lane.kind, lane.stream, [record(current_stream()), *self._in_the_way(ends)])
            self._last_beside[upload] = done
            self._running.append(Copy(ends, (done, self._last_beside.get(not upload, done)), host))
            return self._running[-1]

    def synchronize(self) -> None:
        for lane in self._lanes.values():
            lane.stream.synchronize()
