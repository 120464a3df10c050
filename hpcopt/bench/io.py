"""Saves and restores a real run's checkpoint, beside a plain flushed write of as many bytes."""

import ctypes
import mmap
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from hpcopt.bench.catalogue import figure, rate
from hpcopt.bench.rig import Rig
from hpcopt.bench.workload import BenchModel, train_until
from hpcopt.config.settings import Settings
from hpcopt.errors import HpcoptError
from hpcopt.integers import ceil_div
from hpcopt.layout.spans import Span, cut, share
from hpcopt.store import restoring, snapshot
from hpcopt.store.bench_file import Label
from hpcopt.store.checkpoint import Checkpoint, checkpoint_path
from hpcopt.system.console import Display
from hpcopt.system.paths import naming_failure
from hpcopt.training.setup.session import Session, open_session

_SAMPLES = 3
_BLOCK_BYTES = 16 << 20
_COLD = 0.1
"""The most of a file that may be in memory for a read to count as cold."""


def measure_io(rig: Rig, workload: BenchModel) -> None:
    world = rig.world
    # One step comes first, since some file systems compress the zeros of a new optimizer away.
    values = workload.settings | {"output_dir": str(workload.folder / "io"), "max_steps": 2}
    values |= {"global_batch_size": world.size, "zero": world.size > 1, "learning_rate": 1e-4}
    train_until(1, values | {"stop_after": 1}, world)
    with open_session(Settings.of(**values, resume="auto"), world, Display(False)) as session:
        _measure(rig, session, workload)
        session.engine.close()
        session.engine.ranks.free()


def _measure(rig: Rig, session: Session, workload: BenchModel) -> None:
    assert session.resumed
    world, engine, state = rig.world, session.engine, session.resumed.state
    first, path = checkpoint_path(session.path, 1), workload.folder / "checkpoint.h5"
    plain = workload.folder / f"plain-{world.rank}"
    nbytes, writer = snapshot.checkpoint_bytes(session.job), snapshot.Writer(engine)
    block = memoryview(np.random.default_rng(world.rank).bytes(_BLOCK_BYTES))
    saves, plains, reads, cached = list[float](), list[float](), list[float](), list[float]()

    def timed(work: Callable[[], object]) -> float:
        world.barrier()
        started = time.perf_counter()
        work()
        engine.backend.synchronize()
        return max(world.allgather(time.perf_counter() - started))

    def write_plainly() -> None:
        failure = naming_failure(f"Could not write {plain}", "Use another --dir.", HpcoptError)
        with world.agreed(), failure, plain.open("wb") as file:
            for piece in cut([Span(0, share(nbytes, world.size, world.rank).size)], len(block)):
                file.write(block[: piece.size])
            file.flush()
            os.fsync(file.fileno())

    def restore() -> None:
        with closing(Checkpoint(path)) as checkpoint:
            restoring.restore(engine, checkpoint)

    for _ in range(rig.options.iters or _SAMPLES):
        plains.append(timed(write_plainly))
        plain.unlink()
        world.once(lambda: path.unlink(missing_ok=True))
        saves.append(timed(lambda: writer.save(path, state, {})))
        _drop_from_cache(path)
        world.barrier()
        cached += world.allgather(cached_share(path) if rig.node.rank == 0 else 0.0)
        reads.append(timed(restore))
    # Saved once more, so that the last read is checked too.
    writer.save(path, state, {})
    rig.check(world, world.once(lambda: _holds_the_same(first, path)), "A checkpoint's round trip")

    labels: dict[str, Label] = {"model": workload.name, "ranks": world.size, "bytes": nbytes}
    cache = "cold" if max(cached) <= _COLD else "warm"
    written = rate("io.checkpoint_write", labels, nbytes, saves)
    plainly = rate("io.plain_write", labels, nbytes, plains)
    shares = [plain / save for plain, save in zip(plains, saves, strict=True)]
    rig.add([written, plainly, figure("io.share_of_plain", labels, shares, written.value / plainly.value)])
    rig.add([rate("io.checkpoint_read", labels | {"cache": cache}, nbytes, reads)])
    rig.note(
        f"io: in {workload.folder.parent}. The cache was {cache}: before a read, the nodes' memory held "
        f"{max(cached):.0%} of the file. A file server's own cache cannot be seen."
    )


def _holds_the_same(first: Path, second: Path) -> bool:
    with closing(Checkpoint(first)) as original, closing(Checkpoint(second)) as copy:
        copy.verify()
        return original.checksums == copy.checksums


def _drop_from_cache(path: Path) -> None:
    with path.open("rb") as file, suppress(AttributeError, OSError):  # Not every system takes advice.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_share(path: Path) -> float:
    """How much of a file is in this node's memory; all of it, where the system will not say."""
    with (
        suppress(OSError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages,
    ):
        resident = np.zeros(ceil_div(len(pages), mmap.PAGESIZE), np.uint8)
        address = ctypes.c_void_p(np.frombuffer(pages, np.uint8).ctypes.data)
        if ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(pages)), resident.ctypes) == 0:
            return float(np.mean(resident & 1))
    return 1.0
