"""Loads MPI on first use, so that commands for login nodes never start it."""

import atexit
import ctypes
import importlib
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from hpcopt.errors import InputError
from hpcopt.system.resources import allowed_cpus

# The innermost launcher comes first: mpirun inside a Slurm job sets its own variables.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_SET_BY_MPIRUN = {"OMPI_COMM_WORLD_RANK", "MPI_LOCALNRANKS", "PALS_RANKID", "FLUX_TASK_RANK"}
INTEL = "Intel(R) MPI"
_CRAY_GPU_SUPPORT = "MPICH_GPU_SUPPORT_ENABLED"


def _typed_in_a_tasks_shell() -> bool:
    """A shell from `srun --pty bash` is a task, and hands its variables on to commands that no launcher started.

    It has a terminal, and gives each command a process group of its own.
    """
    if "SLURM_PTY_PORT" in os.environ and not _SET_BY_MPIRUN & os.environ.keys():
        with suppress(OSError, ValueError):
            task = int(os.environ.get("SLURM_TASK_PID", ""))
            has_terminal = Path(f"/proc/{task}/fd/0").readlink().is_relative_to("/dev/pts")
            return has_terminal and os.getpgid(task) != os.getpgrp()
    return False


def launched_as() -> tuple[int, int]:
    """This process's task number and the number of tasks, as the launcher tells them."""
    if _typed_in_a_tasks_shell():
        return 0, 1
    for rank_name, size_name in _LAUNCHERS:
        rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
        if rank.isdigit() and size.isdigit():
            return int(rank), int(size)
    return 0, 1


def srun_plugin(library: str) -> str:
    """What `srun --mpi=` must be for the MPI that describes itself so."""
    if "cray mpich" in library.lower():
        return "cray_shasta"
    return "pmix" if "Open MPI" in library else "pmi2"


def srun_advice(library: str) -> str:
    """How Slurm starts that MPI. Intel's is not linked to Slurm's PMI library, and has to be told its path."""
    needs = " with I_MPI_PMI_LIBRARY set to the path of Slurm's libpmi2.so" if INTEL in library else ""
    return f"`srun --mpi={srun_plugin(library)}`{needs}"


def describe_library() -> str | None:
    """How the MPI library describes itself, if one loads. Another process asks it, and does not start it."""
    code = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"
    done = subprocess.run([sys.executable, "-Pc", code], capture_output=True, text=True, errors="replace")
    return None if done.returncode else done.stdout


class _Process:
    only_hpcopt_calls_mpi = False


def is_crowded() -> bool:
    """Whether MPICH's launcher has put more ranks on this node than there are CPUs."""
    ranks, cpus = os.environ.get("MPI_LOCALNRANKS", ""), set[int]()
    for process in (0, os.getppid(), 1):  # This rank may be bound to a few of them.
        with suppress(OSError):
            cpus |= allowed_cpus(process)
    return ranks.isdigit() and int(ranks) > len(cpus) > 0


def ask_for_serialized() -> None:
    """For commands, whose MPI calls all hold `Clock.lock`. MPI4PY_RC_THREAD_LEVEL still overrides it.

    mpi4py would ask for THREAD_MULTIPLE, at which Open MPI drops osc/pt2pt, and UCX unless it has threads.
    But only at that level does a rank that waits in MPICH yield its CPU, so crowded ranks keep it.
    """
    if "mpi4py.MPI" not in sys.modules:
        importlib.import_module("mpi4py").rc.thread_level = "multiple" if is_crowded() else "serialized"
        _Process.only_hpcopt_calls_mpi = True


def how_to_get_mpi() -> str:
    if "CRAYPE_VERSION" in os.environ:
        return "On a Cray, mpi4py's wheel finds MPI after `module load cray-mpich-abi`."
    return "Load your cluster's MPI module, or install hpcopt with its mpich extra; `pip install mpich` does the same."


def _load_cray_gpu_transport() -> None:
    """Sites turn Cray's GPU support on, and MPI_Init then aborts unless this library is loaded.

    Where it does not load, the support is turned off. NCCL does not need it, and MPI then stages through the host.
    """
    in_module = Path(os.environ.get("CRAY_MPICH_ROOTDIR", "/opt/cray/pe/mpich/default"), "gtl/lib")
    for name in ("libmpi_gtl_cuda.so.0", str(in_module / "libmpi_gtl_cuda.so")):
        with suppress(OSError):
            ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
            return
    os.environ[_CRAY_GPU_SUPPORT] = "0"


def _prepare_environment() -> None:
    if os.environ.get(_CRAY_GPU_SUPPORT) == "1":
        _load_cray_gpu_transport()
    if _typed_in_a_tasks_shell():  # MPI_Init would wait for the other tasks' shells.
        for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:
            del os.environ[name]


@cache
def mpi() -> Any:
    """The `mpi4py.MPI` module."""
    if "mpi4py.MPI" not in sys.modules:
        _prepare_environment()
    try:
        module = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError, OSError) as error:
        raise InputError(
            f"No MPI library could be loaded ({str(error).splitlines()[0]}). {how_to_get_mpi()}"
        ) from None
    tasks = launched_as()[1]
    if tasks > 1 and module.COMM_WORLD.Get_size() == 1:
        vendor = module.get_vendor()[0]
        raise InputError(
            f"The launcher started {tasks} tasks, but {vendor} sees each as a job of one rank.",
            f"Use the mpirun that came with {vendor}, or {srun_advice(module.Get_library_version())}.",
        )
    return module


def library_version() -> str:
    name, version = mpi().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def threads_may_call() -> bool:
    """Whether a second thread may call MPI under `Clock.lock`. A user's program calls it without that lock."""
    needed = mpi().THREAD_SERIALIZED if _Process.only_hpcopt_calls_mpi else mpi().THREAD_MULTIPLE
    return bool(mpi().Query_thread() >= needed)


def is_cuda_aware() -> bool:
    """Whether the library says that it takes device pointers."""
    if os.environ.get(_CRAY_GPU_SUPPORT) == "0":
        return False
    library = ctypes.CDLL(mpi().__file__)
    query = getattr(library, "MPIX_Query_cuda_support", None)
    return bool(query and query())


def abort_on_exit() -> None:
    """When this process ends, it ends the other ranks too."""
    atexit.register(mpi().COMM_WORLD.Abort, 1)
