"""The model and the made-up data that `io` and `train` run, in a folder that is removed afterwards."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hpcopt.bench.rig import Rig
from hpcopt.comm.group import Group
from hpcopt.config.settings import Settings
from hpcopt.errors import HpcoptError, InputError
from hpcopt.layout.spec import ModelSpec
from hpcopt.store.hf.source import find_model
from hpcopt.system.paths import naming_failure, user_path
from hpcopt.training.run import train

_ROWS = 64


@dataclass(frozen=True)
class BenchModel:
    folder: Path
    name: str
    spec: ModelSpec
    seq_len: int
    settings: dict[str, Any]
    """Those that all its runs share."""


def train_until(step: int, values: dict[str, Any], group: Group) -> dict[str, Any]:
    """Returns the summary."""
    summary = train(Settings.of(**values), group, quiet=True)
    if summary["steps"] < step:
        error = HpcoptError("A signal or the job's time limit cut the benchmark short. Ask for more time.")
        error.shared = True
        raise error
    return summary


def _make_folder(parent: str) -> Path:
    with naming_failure(f"Cannot write to --dir {parent}", "Name a folder that every node may write to."):
        return Path(tempfile.mkdtemp(prefix="hpcopt-bench-", dir=user_path(parent))).absolute()


def _prepare(rig: Rig, folder: Path) -> BenchModel:
    asked = rig.options.settings
    name, config = "built-in", rig.sizes.config
    if "model" in asked.given:
        name, config = Path(asked.model).name or asked.model, find_model(asked.model).config
    (folder / "config.json").write_text(json.dumps(config))
    spec = find_model(str(folder)).spec
    length = asked.seq_len if "seq_len" in asked.given else min(rig.sizes.seq_len, spec.max_positions)
    tokens = np.random.default_rng(0).integers(spec.vocab, size=(_ROWS, length)).tolist()
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in tokens))
    settings = rig.device_settings | {
        "model": str(folder),
        "from_scratch": True,
        "data": (str(folder / "rows.jsonl"),),
        "seq_len": length,
        "val_split": 0.0,
        # Ranks share Muon's iteration out, which at these small batches would pass for an efficiency over 100%.
        "optimizer": "adamw",
        # The planner must not pick what the figures' labels do not name.
        "tp": 1,
        "pp": 1,
        "zero": False,
        "recompute": 0,
        "sequence_parallel": False,
        "offload": "none",
    }
    return BenchModel(folder, name, spec, length, settings)


@contextmanager
def open_workload(rig: Rig) -> Iterator[BenchModel]:
    world = rig.world
    folder = world.once(lambda: _make_folder(rig.options.dir))
    try:
        workload = world.once(lambda: _prepare(rig, folder))
        with world.agreed():
            if not folder.is_dir():
                raise InputError(
                    f"{rig.host(world.rank)} does not see the files in --dir {rig.options.dir}. "
                    "Name a folder that all nodes share."
                )
        yield workload
        world.barrier()
    finally:
        if world.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
