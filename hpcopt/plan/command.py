"""Hands a plan on: as flags, as a command line, and from a plan file to a run."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from hpcopt.config.settings import OPTIONS, Settings, flag
from hpcopt.errors import InputError
from hpcopt.layout.job import Job
from hpcopt.plan.hardware import Hardware
from hpcopt.plan.search import SEARCHED
from hpcopt.store.plan_file import read_plan

_DECIDED = frozenset({*SEARCHED, "model", "method", "seq_len", "global_batch_size", "precision", "device"})


def _decided(settings: Settings) -> frozenset[str]:
    """What a plan rests on, whether or not the user gave it."""
    return _DECIDED | ({"lora_rank"} if settings.method != "full" else set())


def flag_words(settings: Settings, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        value = getattr(settings, name)
        if value is True:
            yield flag(name)
        elif value is False:
            yield from () if name.startswith("no_") else (flag(f"no_{name}"),)
        elif isinstance(value, tuple):
            yield from (flag(name), *map(str, value)) if value else ()
        elif value is not None:
            yield from (f"{flag(name)}={value}",) if str(value).startswith("-") else (flag(name), str(value))


def telling_names(job: Job, names: Iterable[str]) -> list[str]:
    """Without the switches that no search could turn on in this layout."""
    settings, grid = job.settings, job.grid
    possible = {"zero": grid.dp > 1 and settings.strategy == "sync", "sequence_parallel": grid.tp > 1}
    return [name for name in names if getattr(settings, name) or possible.get(name, True)]


def switches_in_use(settings: Settings) -> str:
    names = (
        name for name in ("recompute", "zero", "sequence_parallel", "offload") if getattr(settings, name)
    )
    return " ".join(flag_words(settings, (name for name in names if getattr(settings, name) != "none")))


def command_line(job: Job, hardware: Hardware) -> str:
    settings, nodes = job.settings, len(hardware.nodes)
    names = (settings.given | _decided(settings)) - {"plan"}
    launcher = ["mpirun", "-n", str(hardware.ranks)] if hardware.ranks > 1 else []
    if nodes > 1:
        launcher = ["srun", f"--nodes={nodes}", f"--ntasks-per-node={hardware.ranks_per_node}"]
        launcher += [f"--gpus-per-node={hardware.gpus_per_node}"] if hardware.gpus_per_node else []
    words = flag_words(settings, telling_names(job, (name for name in OPTIONS if name in names)))
    return shlex.join([*launcher, "hpcopt", "train", *words])


def with_absolute_paths(settings: Settings) -> Settings:
    """So that a resume or a batch job finds them from any working folder."""
    template = settings.chat_template
    return replace(
        settings,
        data=tuple(str(Path(name).expanduser().absolute()) for name in settings.data),
        eval_data=tuple(str(Path(name).expanduser().absolute()) for name in settings.eval_data),
        chat_template=str(Path(template).absolute()) if template and Path(template).exists() else template,
    )


def with_plan(settings: Settings) -> Settings:
    """Takes from `--plan` whatever the flags leave open. What the search chose is kept, not given."""
    if settings.plan is None:
        return settings
    stored = read_plan(Path(settings.plan).expanduser())
    if stored.figures.get("estimate") and "model" not in settings.given:
        raise InputError(f"{settings.plan} was planned from --parameters and names no model. Add --model.")
    saved = stored.settings
    given = saved.given - settings.given - {"plan"}
    kept = _decided(saved) - settings.given - given
    if "strategy" in settings.given:
        kept -= {"zero"}
    if "method" in settings.given and settings.method == "full":
        given, kept = (frozenset(n for n in names if not n.startswith("lora_")) for names in (given, kept))
    values = {name: getattr(saved, name) for name in given | kept}
    return replace(settings, **values, given=settings.given | given, kept=frozenset(kept))
