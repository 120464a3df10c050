"""One-sided accesses to a window whose owner waits in MPI, or computes as under `--strategy async`."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from hpcopt.bench.catalogue import figure, rate
from hpcopt.bench.comm import pattern
from hpcopt.bench.rig import Rig
from hpcopt.comm.group import Group
from hpcopt.comm.mailbox import Mailbox
from hpcopt.comm.window import Progress, Window
from hpcopt.layout.buffers import FP32
from hpcopt.layout.spans import Span
from hpcopt.store.bench_file import Figure, Label

_OWNER = 1
_LAYER_SECONDS = 0.02
"""How long a busy owner computes between its own calls to MPI."""


def measure_rma(rig: Rig) -> None:
    if not rig.scopes():
        rig.note("rma: left out, since it needs two ranks or more. Start it with mpirun or srun.")
    for scope, ranks in rig.scopes().items():
        for target in ("idle", "busy"):
            rig.add(rig.on_ranks(ranks[:2], partial(_play, rig, {"scope": scope, "target": target})))


def _play(rig: Rig, labels: dict[str, Label], pair: Group) -> list[Figure]:
    busy = labels["target"] == "busy"
    sizes = sorted(
        {min(size // 4, rig.part.chunk) for size in (rig.options.min_bytes, rig.options.max_bytes)}
    )
    values, counters = Window(pair, sizes[-1], FP32), Window(pair, 2, np.dtype(np.int64))
    progress, mailbox, origin = Progress(pair, threaded=busy), Mailbox(pair, 1), _Origin(rig, labels)
    figures: list[Figure] = []
    if pair.rank == _OWNER:
        if busy:
            _compute_until(rig, mailbox.has_mail)
        mailbox.take()
    else:
        for elements in sizes:
            figures += origin.arrays(values, elements)
        figures.append(origin.count("fetch_and_op", lambda _: counters.fetch_and_add(_OWNER, 0, 1)))
        # Training counts with Compare_and_swap, which can stop at a limit.
        swap = partial(counters.compare_and_swap, _OWNER, 1)
        figures.append(origin.count("compare_and_swap", lambda n: swap(n, n + 1)))
        mailbox.post(_OWNER, None)
        mailbox.flush()
    progress.close()
    values.free()
    counters.free()
    rig.check(pair, not origin.wrong, " and ".join(origin.wrong))
    return figures


def _compute_until(rig: Rig, done: Callable[[], bool]) -> None:
    side = rig.sizes.hidden
    a, out = (rig.allocate(side * side, rig.part.job.dtype).reshape(side, side) for _ in range(2))
    while not done():
        started = time.perf_counter()
        while time.perf_counter() - started < _LAYER_SECONDS:
            rig.backend.ops.matmul(a, a.T, out)
            rig.backend.synchronize()


class _Origin:
    def __init__(self, rig: Rig, labels: dict[str, Label]) -> None:
        self._rig, self._labels = rig, labels
        self.wrong: list[str] = []

    def arrays(self, window: Window, elements: int) -> Iterator[Figure]:
        start, ones, found = pattern(Span(0, elements)), np.ones(elements, FP32), np.zeros(elements, FP32)
        window.write(_OWNER, 0, start)
        added = 0

        def add() -> None:
            nonlocal added
            window.add(_OWNER, 0, ones)
            added += 1

        labels = self._labels | {"bytes": ones.nbytes}
        for name, work in (("accumulate", add), ("get_accumulate", lambda: window.read(_OWNER, 0, found))):
            seconds = self._rig.time(work)
            yield figure(f"rma.{name}.time", labels, seconds)
            yield rate(f"rma.{name}.bandwidth", labels, ones.nbytes, seconds)
        if not np.array_equal(found, start + added):
            self.wrong.append(f"Accumulate or Get_accumulate of {ones.nbytes:,} bytes")

    def count(self, name: str, step: Callable[[int], int]) -> Figure:
        found: list[int] = []
        seconds = self._rig.time(lambda: found.append(step(len(found))))
        if found != list(range(len(found))):
            self.wrong.append(name.capitalize())
        return figure(f"rma.{name}.time", self._labels, seconds)
