"""The text of a Slurm batch script that trains to the end, through as many jobs as that takes."""

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from hpcopt.errors import InputError

NO_MEMORY = "none"
_MOST_WARNING_SECONDS = 120
_STANDS_FOR = {"mem-per-cpu": "mem", "mem-per-gpu": "mem", "no-requeue": "requeue"}
"""Options of sbatch, and the one that each excludes."""


@dataclass(frozen=True)
class Allocation:
    nodes: int
    """The fewest that the job starts on."""
    most_nodes: int
    node_multiple: int
    """The nodes that one replica, or one sync group, needs to itself."""
    ranks_per_node: int
    gpus_per_node: int
    cpus_per_task: int
    memory: str | None

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


@dataclass(frozen=True)
class SlurmRequest:
    """What the user asks of Slurm. None is left to the plan or the site."""

    job_name: str | None
    nodes: int | None
    most_nodes: int | None
    jobs: int | None
    """The elements of an array that trains one pool."""
    max_restarts: int
    gpus_per_node: int | None
    gpu_type: str | None
    ranks_per_node: int | None
    cpus_per_task: int | None
    memory: str | None
    seconds: float | None
    modules: Sequence[str]
    mpi: str | None
    options: Sequence[tuple[str, str | None]]
    """Further options of sbatch, and their values if they have any."""
    srun_options: Sequence[str]
    prologue: Sequence[str]
    """Lines of shell, and the only text of the user's that is not quoted."""
    python: Sequence[str]
    """The words that start the interpreter."""
    run_file: str | None
    flags: Sequence[str]
    """The settings that were given as flags."""


def _slurm_time(seconds: float) -> str:
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours // 24}-{hours % 24:02d}:{minutes:02d}:00".removeprefix("0-")


def _directive(name: str, value: object) -> str:
    if value is None:
        return f"#SBATCH --{name}"
    if not str(value).isprintable():
        raise InputError(f"--{name} {value!r} holds a line break or control character. Remove it.")
    # sbatch reads quotes as a shell does, except that a backslash escapes within them too.
    return f"#SBATCH --{name}=" + shlex.quote(str(value).replace("\\", "\\\\"))


def gpus_in(gres: str) -> int:
    """How many a node has under --gres, which names them like gpu, gpu:4 or gpu:a100:4."""
    wanted = [entry.split(":") for entry in gres.split(",")]
    return sum(int(words[-1]) if words[-1].isdecimal() else 1 for words in wanted if words[0] == "gpu")


def replaced_options(options: Sequence[tuple[str, str | None]]) -> set[str]:
    """Those of the script's own that give way to the user's."""
    names = {_STANDS_FOR.get(name, name) for name, _ in options}
    return names | {"gpus-per-node"} if gpus_in(dict(options).get("gres") or "") else names


def _options(job_name: str, request: SlurmRequest, allocation: Allocation) -> list[tuple[str, object]]:
    gpus, fewest, most = allocation.gpus_per_node, allocation.nodes, allocation.most_nodes
    wanted = {
        "job-name": job_name,
        "array": request.jobs and f"0-{request.jobs - 1}",
        "nodes": fewest if fewest == most else f"{fewest}-{most}",
        # Given --ntasks-per-node, Slurm counts the tasks from the fewest nodes, and then allots no more.
        "ntasks-per-node": fewest == most and allocation.ranks_per_node,
        "mincpus": fewest < most and allocation.ranks_per_node * allocation.cpus_per_task,
        # Not --gpus-per-task, which hides the node's other GPUs from a rank. NCCL needs to see them.
        "gpus-per-node": f"{request.gpu_type}:{gpus}" if request.gpu_type else gpus,
        "cpus-per-task": allocation.cpus_per_task,
        "mem": None if allocation.memory == NO_MEMORY else allocation.memory,
        "time": request.seconds and _slurm_time(request.seconds),
        "output": "%x-%A_%a.log" if request.jobs else "%x-%j.log",
        "open-mode": "append",
        "signal": f"USR1@{min(_MOST_WARNING_SECONDS, math.ceil((request.seconds or 86400) / 10))}",
    }
    own = {name: value for name, value in wanted.items() if value} | {"requeue": None}
    if request.max_restarts and most > 1:
        own["no-kill"] = None
    replaced = replaced_options(request.options)
    return [*((name, value) for name, value in own.items() if name not in replaced), *request.options]


def _task_counts(allocation: Allocation) -> list[str]:
    """What sbatch would have told srun, had it been given --ntasks-per-node."""
    if allocation.nodes == allocation.most_nodes:
        return []
    each = allocation.ranks_per_node
    total = f"$(({each} * SLURM_JOB_NUM_NODES))"
    return [f"export SLURM_NTASKS_PER_NODE={each} SLURM_NTASKS={total} SLURM_NPROCS={total}"]


def render_script(
    job_name: str,
    request: SlurmRequest,
    allocation: Allocation,
    mpi: str,
    place: list[str],
    command: list[str],
) -> str:
    """`place` is a run's folder, or --pool and a pool's."""
    launcher = ["srun", f"--mpi={mpi}", f"--cpus-per-task={allocation.cpus_per_task}", "--kill-on-bad-exit=1"]
    caches = [name for name in ("HF_HOME", "HF_HUB_CACHE") if name in os.environ]
    lines = [
        "#!/bin/bash",
        "# Written by `hpcopt sbatch`. Submit it once; submitted again, it goes on from the newest checkpoint.",
        *(_directive(name, value) for name, value in _options(job_name, request, allocation)),
        "",
        *(f"module load {shlex.quote(module)} || exit" for module in request.modules),
        f"cd {shlex.quote(str(Path.cwd()))} || exit",
        *(f"export {name}={shlex.quote(os.environ[name])}" for name in caches),
        "export HF_HUB_OFFLINE=1",
        *_task_counts(allocation),
        *request.prologue,
        "",
        resources.files("hpcopt.cluster").joinpath("requeue.sh").read_text(),
        f"max_restarts={request.max_restarts} node_multiple={allocation.node_multiple}",
        f"train_and_requeue {shlex.join(place)} \\",
        f"    {shlex.join([*launcher, *request.srun_options])} \\",
        f"    {shlex.join(command)}",
    ]
    return "\n".join(lines) + "\n"
