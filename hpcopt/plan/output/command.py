"""Hands a plan on: as flags, as a command line, and from a plan file to a run."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from hpcopt.config.groups.base import flag
from hpcopt.config.layers import is_same, planned_names, with_plan
from hpcopt.config.recipes import left_to_data
from hpcopt.config.settings import OPTIONS, Settings
from hpcopt.data.read.hub_data import is_on_hub
from hpcopt.errors import InputError
from hpcopt.layout.job import Job
from hpcopt.plan.hardware.hardware import Hardware
from hpcopt.store.plan_file import read_plan
from hpcopt.system.paths import user_path


def flag_words(settings: Settings, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        value = getattr(settings, name)
        if name == "zero_stage" and value in (0, 1):
            yield "--zero" if value else "--no-zero"
        elif value is True:
            yield flag(name)
        elif value is False:
            yield from () if name.startswith("no_") else (flag(f"no_{name}"),)
        elif isinstance(value, tuple):
            yield from (flag(name), *map(str, value)) if value else ()
        elif isinstance(value, float) and value.is_integer():
            yield from (flag(name), str(int(value)))
        elif value is not None:
            yield from (f"{flag(name)}={value}",) if str(value).startswith("-") else (flag(name), str(value))


def _absolute(entries: Iterable[str]) -> tuple[str, ...]:
    return tuple(entry if is_on_hub(entry) else str(user_path(entry).absolute()) for entry in entries)


def telling_names(job: Job, names: Iterable[str]) -> list[str]:
    """Without the switches that no search could turn on in this layout."""
    settings, grid = job.settings, job.grid
    possible = {
        "cp": grid.dp_cp_size > 1,
        "ep": bool(job.spec.mixture) and grid.dp > 1,
        "zero_stage": job.grad_sync_size > 1,
        "sequence_parallel": grid.tp > 1,
        "optimizer_bits": False,
        "offload_activations": bool(settings.recompute) and settings.offload != "none",
    }
    return [
        name for name in names if possible.get(name, True) or getattr(settings, name) != OPTIONS[name].default
    ]


def switches_in_use(settings: Settings) -> str:
    switches = (
        "recompute",
        "offload_activations",
        "zero_stage",
        "sequence_parallel",
        "optimizer_bits",
        "offload",
    )
    return " ".join(flag_words(settings, (n for n in switches if getattr(settings, n) != OPTIONS[n].default)))


def command_line(job: Job, hardware: Hardware) -> str:
    settings, nodes = job.settings, len(hardware.nodes)
    names = (settings.given | planned_names(settings)) - {"plan"} - left_to_data(settings)
    launcher = ["mpirun", "-n", str(hardware.ranks)] if hardware.ranks > 1 else []
    if nodes > 1:
        launcher = ["srun", f"--nodes={nodes}", f"--ntasks-per-node={hardware.ranks_per_node}"]
        launcher += [f"--gpus-per-node={hardware.gpus_per_node}"] if hardware.gpus_per_node else []
    words = flag_words(settings, telling_names(job, (name for name in OPTIONS if name in names)))
    return shlex.join([*launcher, "hpcopt", "train", *words])


def with_absolute_paths(settings: Settings) -> Settings:
    """So that a resume or a batch job finds them from any working folder."""
    names = settings.values(("chat_template", "tokenizer", "teacher"))
    found = {name: str(Path(path).absolute()) for name, path in names.items() if path and Path(path).exists()}
    return settings.restating(
        data=_absolute(settings.data), eval_data=_absolute(settings.eval_data), **names | found
    )


def with_plan_file(settings: Settings, ranks: int | None = None) -> Settings:
    """`ranks` are those of the job, once they are known."""
    if settings.plan is None:
        return settings
    stored = read_plan(user_path(settings.plan))
    if stored.figures.get("estimate") and "model" not in settings.given:
        raise InputError(f"{settings.plan} was planned from --parameters and names no model. Add --model.")
    other_data = "data" in settings.given and not is_same("data", settings, stored.settings)
    left_open = stored.fitted if other_data else stored.left_open
    return with_plan(settings, stored.settings, left_open, same_ranks=ranks == stored.grid.size)
