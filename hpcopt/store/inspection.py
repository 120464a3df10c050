"""Describes and verifies a checkpoint or a plan, without MPI or a device."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import h5py

from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.hdf5.reader import check_seals, format_of, open_file, reporting_damage
from hpcopt.layout.buffers import format_bytes
from hpcopt.layout.grid import Grid
from hpcopt.layout.spec import ModelSpec
from hpcopt.store import checkpoint, plan_file
from hpcopt.store.run_folder import PLAN
from hpcopt.system.console import format_loss

_Facts = dict[str, Any]


def _model(settings: Settings, spec: ModelSpec, trained: int) -> _Facts:
    return {
        "model": settings.model,
        "method": settings.method,
        "strategy": settings.strategy,
        "parameters": spec.parameters,
        "trainable_parameters": trained,
        "settings": settings.to_json(),
    }


def _checkpoint(path: Path) -> _Facts:
    with closing(checkpoint.Checkpoint(path)) as file:
        file.verify()
    state = file.state
    return _model(file.settings, file.spec, file.table.trained_parameters) | {
        "layout": state.layout,
        "step": state.step,
        **{name: state.progress.get(name) for name in ("tokens", "loss", "eval_loss")},
        "data": list(state.data_sources),
        "groups": dict(Counter(name.rpartition("/")[0] for name in file.checksums)),
        "checksums": {name: f"{value:016x}" for name, value in file.checksums.items()},
        "verified": len(file.checksums),
    }


def _plan(path: Path) -> _Facts:
    plan = plan_file.read_plan(path)
    with open_file(path, plan_file.KIND, plan_file.FORMAT_VERSION) as file:
        verified = check_seals(file)
    return _model(plan.settings, plan.job.spec, plan.job.whole_table.trained_parameters) | {
        "layout": asdict(plan.grid),
        "hardware": plan.hardware,
        "buffer_bytes": plan.totals,
        "figures": plan.figures,
        "verified": verified,
    }


def inspect(path: Path) -> _Facts:
    """Of a run folder, its newest checkpoint. Raises `DamagedFileError` unless every checksum holds."""
    if path.is_dir():
        if not (found := checkpoint.list_checkpoints(path) or list(path.glob(PLAN))):
            raise InputError(f"{path} holds no checkpoint and no plan. Name such a file, or a run folder.")
        try:
            return inspect(found[-1])
        except InputError:
            if found[-1].exists() or checkpoint.list_checkpoints(path)[-1:] in ([], found[-1:]):
                raise
            return inspect(path)  # A job has removed it meanwhile, after saving a newer one.
    with reporting_damage(path), h5py.File(path, "r", locking=False) as file:
        kind, version = format_of(file)
    readers = {checkpoint.KIND: _checkpoint, plan_file.KIND: _plan}
    if kind not in readers:
        raise InputError(f"{path} is an {kind} file. Name a checkpoint or a plan.")
    facts = {"path": str(path), "kind": kind, "format_version": version, "bytes": path.stat().st_size}
    return facts | readers[kind](path)


def _checkpoint_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    held_out = "" if facts["eval_loss"] is None else f", held-out loss {format_loss(facts['eval_loss'])}"
    trained = (
        f"{facts['tokens']:,} tokens, loss {format_loss(facts['loss'])}" if facts["step"] else "untrained"
    )
    yield f"Step {facts['step']:,} of {facts['settings']['max_steps']:,}: {trained}{held_out}"
    first, *others = facts["data"] or ["the built-in text"]
    yield f"Data: {first} and {len(others):,} more" if others else f"Data: {first}"
    groups = Counter[str]()
    for group, count in facts["groups"].items():
        groups["replicas" if group.startswith("replicas/") else group] += count
    yield "Tensors: " + ", ".join(f"{count:,} in /{group}" for group, count in groups.items())


def _plan_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    hardware, settings = facts["hardware"], facts["settings"]
    device = hardware["gpu"] or settings["device"]
    yield f"Ranks: {hardware['nodes']} x {hardware['ranks_per_node']} on {device}, {settings['precision']}"
    yield f"Step: {settings['global_batch_size']} x {settings['seq_len']:,} tokens"
    fullest = {place: max(row[place] for row in facts["buffer_bytes"]) for place in facts["buffer_bytes"][0]}
    yield "Buffers of a rank, at most: " + ", ".join(
        f"{place} {format_bytes(size)}" for place, size in fullest.items() if size
    )


def describe(facts: Mapping[str, Any]) -> Iterator[str]:
    yield f"{facts['path']}: {facts['kind']}, format {facts['format_version']}, {format_bytes(facts['bytes'])}"
    yield (
        f"Model: {facts['model']}, {facts['parameters']:,} parameters; "
        f"{facts['method']} trains {facts['trainable_parameters']:,}"
    )
    whose = " of the pool's first job" if facts["settings"].get("pool") else ""
    yield f"Layout{whose}: {Grid(**facts['layout'])}, {facts['strategy']}"
    yield from (_checkpoint_lines if facts["kind"] == checkpoint.KIND else _plan_lines)(facts)
    yield f"All {facts['verified']:,} checksums hold."
