"""Checks that the launched ranks can do what training asks of them. Every check is collective."""

import fcntl
import os
import platform
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np

from hpcopt.backend.cuda.detect import count_gpus
from hpcopt.comm.group import Group
from hpcopt.comm.mpi import is_cuda_aware, launched_as, library_version, mpi, srun_plugin, threads_may_call
from hpcopt.comm.window import Progress, Window
from hpcopt.engine.device import thread_share, usable_cores
from hpcopt.errors import HpcoptError
from hpcopt.hdf5.writer import Dataset, ParallelFile, route
from hpcopt.layout.buffers import FP32, format_bytes
from hpcopt.layout.spans import Span
from hpcopt.training.summary import versions

_ELEMENTS = 1 << 18
_SLOW_ALLREDUCE_SECONDS = 5e-3
_BUSY_SECONDS = 1.0
_OTHER_MPI = "Try another of the site's MPI modules, or tell its administrators."


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "problem"]
    """Training works in spite of a warning, though maybe slowly."""
    text: str
    remedy: str | None = None


def _of_another_mpi(launcher_version: str, library: str) -> bool:
    return ("Open MPI" in launcher_version or "OpenRTE" in launcher_version) != ("Open MPI" in library)


class Doctor:
    def __init__(self, world: Group, folder: Path) -> None:
        self._world, self._folder = world, folder
        self._gpu: Any = None
        node, cores = world.split_by_node(), usable_cores()
        neighbours = node.allgather(cores)
        gpus, why_not = count_gpus()
        if gpus:
            from hpcopt.backend.cuda.backend import CudaBackend

            self._gpu = CudaBackend(node.rank)
        own = {
            "rank": world.rank,
            "host": platform.node(),
            "cores": len(cores),
            "threads": thread_share(cores, neighbours),
            "crowded": node.size > len(frozenset().union(*neighbours)),
            "gpu": self._gpu.description if self._gpu else None,
            "gpu_id": self._gpu.uuid if self._gpu else None,
            "no_gpu": why_not or None,
            "versions": versions(),
        }
        self.ranks: list[dict[str, Any]] = world.allgather(own)
        node.free()

    def checks(self) -> dict[str, Callable[[], Iterator[Finding]]]:
        return {
            "versions": self._versions,
            "launcher": self._launcher,
            "cores": self._cores,
            "gpu": self._gpus,
            "allreduce": self._allreduce,
            "rma": self._rma,
            "write": self._write,
        }

    def _versions(self) -> Iterator[Finding]:
        first = self.ranks[0]["versions"]
        yield Finding("versions", "ok", ", ".join(f"{name} {version}" for name, version in first.items()))
        if other := next((rank for rank in self.ranks if rank["versions"] != first), None):
            differing = ", ".join(
                f"{name} {v}" for name, v in other["versions"].items() if v != first.get(name)
            )
            remedy = "Install hpcopt once, on a file system that all nodes share."
            yield Finding("versions", "problem", f"{other['host']} has {differing}", remedy)

    def _launcher(self) -> Iterator[Finding]:
        library = library_version()
        text = f"{library}; under Slurm use srun --mpi={srun_plugin(mpi().Get_library_version())}"
        launcher, version = shutil.which("mpirun"), None
        if launcher and launched_as()[1] == 1:
            with suppress(OSError, subprocess.TimeoutExpired):
                version = subprocess.run(
                    [launcher, "--version"], capture_output=True, text=True, timeout=30
                ).stdout
        if version and _of_another_mpi(version, library):
            remedy = f"Put the bin folder of {library} first on PATH, or activate hpcopt's environment."
            yield Finding("launcher", "problem", f"{launcher} belongs to another MPI than {library}", remedy)
        else:
            yield Finding("launcher", "ok", text)

    def _cores(self) -> Iterator[Finding]:
        if hosts := sorted({rank["host"] for rank in self.ranks if rank["crowded"]}):
            remedy = "For speed start fewer ranks, or give each a core (Slurm: --cpus-per-task)."
            yield Finding("cores", "warning", f"more ranks than cores on {', '.join(hosts[:4])}", remedy)

    def _gpus(self) -> Iterator[Finding]:
        lacking = [rank for rank in self.ranks if not rank["gpu"]]
        aware = f"MPI is {'' if is_cuda_aware() else 'not '}CUDA-aware"
        if not lacking:
            yield from self._between_gpus(aware)
            return
        cause, _, remedy = lacking[0]["no_gpu"].rpartition(". ")
        if len(lacking) == len(self.ranks) and "driver was found" in cause:
            yield Finding("gpu", "ok", f"none, so training uses the CPU and no NCCL; {aware}")
        else:
            yield Finding(
                "gpu", "problem", f"rank {lacking[0]['rank']} on {lacking[0]['host']}: {cause}", remedy
            )

    def _between_gpus(self, aware: str) -> Iterator[Finding]:
        from hpcopt.backend.cuda.nccl import NcclTransport, nccl_problem

        world = self._world
        problem = next(filter(None, world.allgather(nccl_problem())), None)
        if len({rank["gpu_id"] for rank in self.ranks}) < world.size:
            remedy = "Start one rank for each GPU, and let it see all of its node's (Slurm: --gpus-per-node)."
            yield Finding("gpu", "warning", f"ranks share a GPU, so NCCL is not used; {aware}", remedy)
        elif problem:
            cause, _, remedy = problem.rpartition("; ")
            yield Finding("gpu", "warning", f"{cause}; {aware}", f"For speed, {remedy}.")
        else:
            assert self._gpu
            NcclTransport(self._gpu, world.rank, world.size, world.bcast)  # It checks a sum of its own.
            yield Finding("gpu", "ok", f"a GPU for each rank, and NCCL sums correctly; {aware}")

    def _allreduce(self) -> Iterator[Finding]:
        world, pattern = self._world, (np.arange(_ELEMENTS) % 7).astype(FP32)
        total = world.sum(pattern + world.rank % 5)
        right = np.array_equal(total, world.size * pattern + sum(rank % 5 for rank in range(world.size)))
        times = []
        for _ in range(21):
            started = time.perf_counter()
            world.sum([1.0])
            times.append(time.perf_counter() - started)
        seconds = max(world.allgather(float(np.median(times))))
        text = f"{format_bytes(pattern.nbytes)} summed exactly; one number takes {1e3 * seconds:.2f} ms"
        if not all(world.allgather(right)):
            yield Finding("allreduce", "problem", "a sum over the ranks is wrong", _OTHER_MPI)
        elif seconds > _SLOW_ALLREDUCE_SECONDS:
            remedy = "Give each rank a core, and use the MPI that the site built for its network."
            yield Finding("allreduce", "warning", text, remedy)
        else:
            yield Finding("allreduce", "ok", text)

    def _add_to_busy_rank(self) -> tuple[float, bool]:
        """Rank 0 computes, and is served as it would be in training."""
        world, values = self._world, np.ones(256, FP32)
        window, progress = Window(world, len(values), FP32), Progress(world, threaded=world.size > 1)
        world.barrier()
        started = time.perf_counter()
        if world.rank == 0 and world.size > 1:
            while time.perf_counter() - started < _BUSY_SECONDS:
                np.sin(np.arange(_ELEMENTS))
            started = time.perf_counter()
        else:
            time.sleep(0.1 * _BUSY_SECONDS)
            started = time.perf_counter()
            window.add(0, 0, values)
        seconds = max(world.allgather(time.perf_counter() - started))
        window.read(0, 0, values)
        whole = all(world.allgather(bool((values == max(1, world.size - 1)).all())))
        progress.close()
        window.free()
        return seconds, whole

    def _rma(self) -> Iterator[Finding]:
        instead = "Only --strategy async needs this; use easgd or diloco"
        try:
            seconds, whole = self._add_to_busy_rank()
        except mpi().Exception as error:
            remedy = f"{instead}, or with Open MPI 4 set OMPI_MCA_osc=ucx or pt2pt."
            yield Finding("rma", "problem", f"a window failed: {str(error).splitlines()[0]}", remedy)
            return
        text = f"an update of {'a busy' if self._world.size > 1 else 'this'} rank took {1e3 * seconds:.2f} ms"
        if not whole:
            yield Finding("rma", "problem", "updates were lost", f"{instead}. {_OTHER_MPI}")
        elif seconds > _BUSY_SECONDS / 2:
            threads = "" if threads_may_call() else ", or an MPI with THREAD_MULTIPLE"
            yield Finding("rma", "warning", f"{text}: it waited for its target", f"{instead}{threads}.")
        else:
            yield Finding("rma", "ok", text)

    def _write_and_read(self, path: Path) -> bool:
        """Each rank reads what its neighbour wrote."""
        world, neighbour = self._world, (self._world.rank + 1) % self._world.size
        row = np.arange(_ELEMENTS, dtype=FP32)
        file = ParallelFile(path, {"rows": Dataset((world.size, _ELEMENTS), FP32)}, world)
        with file.boxes() as writer:
            writer.write("rows", (Span(world.rank, world.rank + 1), Span(0, _ELEMENTS)), row + world.rank)
        file.finish(lambda _: None)
        right = False
        with suppress(OSError), h5py.File(path, "r", locking=False) as written:
            right = np.array_equal(written["rows"][neighbour], row + neighbour)
        return all(world.allgather(right))

    def _write(self) -> Iterator[Finding]:
        world = self._world
        path = world.bcast(self._folder / f".hpcopt-doctor-{os.urandom(4).hex()}.h5")
        remedy = "Give --dir a folder with room that every node can write to, and put --output-dir there."
        try:
            right = self._write_and_read(path)
            disk = world.once(lambda: _describe_disk(path))
        except HpcoptError as error:
            cause = str(error).removeprefix(f"Could not write {path}: ").partition(". Earlier")[0]
            yield Finding(
                "write", "problem", f"cannot write to {self._folder} through {route()}: {cause}", remedy
            )
            return
        finally:
            with suppress(OSError):
                if world.rank == 0:
                    path.unlink()
        if right:
            yield Finding(
                "write", "ok", f"all ranks wrote one file in {self._folder} through {route()}; {disk}"
            )
        else:
            yield Finding(
                "write", "problem", f"in {self._folder} a rank cannot read what another wrote", remedy
            )


def _describe_disk(path: Path) -> str:
    locks = "no file locks, which hpcopt does without"
    with suppress(OSError), path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        locks = "file locks"
    return f"{format_bytes(shutil.disk_usage(path.parent).free)} free, {locks}"
