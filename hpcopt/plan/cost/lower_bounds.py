"""The least that a layout's first rank declares, in parts that many layouts have in common."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import Any

from hpcopt.engine.declare import declare, state_specs
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP32, Category, Place, arrange
from hpcopt.layout.grid import Position, stage_layers
from hpcopt.layout.job import Job, RankSpec
from hpcopt.layout.sharding import tensor_table
from hpcopt.layout.spec import ModelSpec
from hpcopt.layout.tensors import ROLES, Role, Tuning


@lru_cache(maxsize=256)
def _smallest_layer(spec: ModelSpec, tuning: Tuning, tp: int, ep: int) -> dict[Role, int]:
    tables = [tensor_table(replace(spec, stack=(kind,)), tuning, tp, ep=ep) for kind in spec.kinds]
    return {role: min(table.layers[0].pattern.sizes[role] for table in tables) for role in ROLES}


def layer_state(job: Job) -> Counter[Place]:
    """The bytes of state for each layer that the first shard holds, at the least."""
    sizes, state = (
        _smallest_layer(job.spec, Tuning.of(job.settings), job.grid.tp, job.grid.ep),
        Counter[Place](),
    )
    for spec in (spec for spec in state_specs(job) if not spec.skips_matrices):
        state[spec.place] += (
            sizes[spec.role] // (job.grad_sync_size if spec.sharded else 1) * spec.dtype.itemsize
        )
    return state


@lru_cache(maxsize=1024)
def stages_on_node(spec: ModelSpec, width: int, pp: int, ranks: int) -> tuple[list[int], list[int]]:
    """For each stage of `width` ranks, those among the job's first `ranks`, and the layers that they hold."""
    replicas, rest = divmod(ranks, width * pp)
    held = [replicas * width + min(width, max(0, rest - stage * width)) for stage in range(pp)]
    return held, [count * span.size for count, span in zip(held, stage_layers(spec, pp), strict=True)]


def layer_bytes(job: Job) -> int:
    """Less than `state_bytes`, but it needs no table of tensors, which is slow to build for a long stage."""
    sizes, item = (
        _smallest_layer(job.spec, Tuning.of(job.settings), job.grid.tp, job.grid.ep),
        job.dtype.itemsize,
    )
    layers = stage_layers(job.spec, job.grid.pp)[0].size
    windows = min(layers, 2) * (
        (item + FP32.itemsize) * sizes["trained"] + item * sizes["frozen"] + sizes["nf4"]
    )
    return max(windows, layers * layer_state(job)["device"])


def state_bytes(job: Job) -> int:
    """Weights, gradients and optimizer state on the device. Only ZeRO, offload and fewer bits change them on a grid."""
    batch = {"seq_len": 1, "global_batch_size": 1, "micro_batch_size": 1}
    changed = _with(job, sequence_parallel=False, recompute=0, offload_activations=False, **batch)
    return _declared(changed, ("weights", "gradients", "optimizer"))


def working_bytes(job: Job) -> int:
    """Activations and scratch on the device. ZeRO and offload do not make them smaller."""
    sequences = ceil_div(job.settings.global_batch_size, job.grid.dp)
    changed = _with(
        job, offload="none", zero_stage=0, optimizer_bits=32, sync_group="1", global_batch_size=sequences
    )
    changed = _with(changed, save_every="0")  # A replica that is alone would need more room for saving.
    alone = Job(job.spec, changed.settings.knowing(replicas=1), replace(job.grid, dp=1, ep=1))
    return _declared(alone, ("activations", "scratch"))


def _with(job: Job, **values: Any) -> Job:
    return replace(job, settings=job.settings.choosing(**values))


@lru_cache(maxsize=8192)
def _declared(job: Job, categories: tuple[Category, ...]) -> int:
    # The update's scratch depends on the replicas, and mostly fits into that of the layers.
    buffers = (
        b for b in declare(RankSpec(job, Position())) if b.category in categories and b.phase != "update"
    )
    return arrange(buffers).totals.get("device", 0)
