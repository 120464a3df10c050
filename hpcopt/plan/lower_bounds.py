"""The least that a layout's first rank declares, in parts that many layouts have in common."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from hpcopt.engine.declare import declare
from hpcopt.layout.buffers import FP32, Category, arrange
from hpcopt.layout.grid import Position, stage_layers
from hpcopt.layout.job import Job, Part
from hpcopt.layout.spec import ModelSpec


def layer_bytes(job: Job, offload: str) -> float:
    """Less than `weight_bytes`, but it needs no table of tensors, which is slow to build for a long stage."""
    method = job.settings.method
    width = (0.5 if method == "qlora" else job.dtype.itemsize) + FP32.itemsize * (method == "full")
    layers = 2 if offload == "params" else stage_layers(job.spec, job.grid.pp)[0].size
    return layers * _smallest_layer(job.spec) * width / job.grid.tp


@lru_cache(maxsize=8)
def _smallest_layer(spec: ModelSpec) -> int:
    return min(replace(spec, stack=(kind,)).stack_parameters for kind in spec.kinds)


def weight_bytes(job: Job, offload: str) -> int:
    """Weights and gradients on the device. Batches, replicas and the other switches do not change them."""
    batch = {"seq_len": 1, "global_batch_size": 1, "micro_batch_size": 1}
    changed = _one_replica(job, offload=offload, sequence_parallel=False, recompute=0, **batch)
    return _declared(changed, ("weights", "gradients"))


def working_bytes(job: Job, sequence_parallel: bool, recompute: int, micro_batch_size: int) -> int:
    """Activations and scratch on the device. ZeRO and offload do not make them smaller."""
    changed = _one_replica(
        job,
        offload="none",
        sequence_parallel=sequence_parallel,
        recompute=recompute,
        micro_batch_size=micro_batch_size,
        global_batch_size=-(-job.settings.global_batch_size // job.grid.dp),
    )
    return _declared(changed, ("activations", "scratch"))


def _one_replica(job: Job, **values: Any) -> Job:
    settings = job.settings.choosing(zero=False, pp=job.grid.pp, tp=job.grid.tp, **values).knowing(replicas=1)
    return Job(job.spec, settings, replace(job.grid, dp=1))


@lru_cache(maxsize=8192)
def _declared(job: Job, categories: tuple[Category, ...]) -> int:
    buffers = (buffer for buffer in declare(Part(job, Position())) if buffer.category in categories)
    return arrange(buffers).totals.get("device", 0)
