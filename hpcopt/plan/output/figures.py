"""A layout's figures as plain data: what `--json` prints and plan.h5 keeps."""

from dataclasses import asdict
from typing import Any

from hpcopt.config.settings import SEARCHED
from hpcopt.layout.job import Job
from hpcopt.layout.tensors import Tuning
from hpcopt.model.buffers import segment_length
from hpcopt.plan.cost.compute import attends_in_blocks
from hpcopt.plan.cost.flops import ModelFlops
from hpcopt.plan.cost.memory import AXES, Footprint, footprints, node_needs, runtime_bytes, tightest
from hpcopt.plan.cost.timing import TimeModel
from hpcopt.plan.search.request import PlanRequest
from hpcopt.store.snapshot import checkpoint_bytes

Figures = dict[str, Any]


def _stage(shards: list[Footprint]) -> Figures:
    """Bytes are those of its fullest rank."""
    rank = max(shards, key=lambda rank: rank.peak_bytes)
    part, layers = rank.part, list(rank.part.table.layers)
    whole = part.job.whole_table.tensors
    held = (whole[name] for name in part.table.tensors)
    beside = rank.by_category(("host", "mpi")) if rank.on_gpu else {}
    return {
        "layers": [layers[0], layers[-1] + 1],
        "parameters": sum(tensor.size for tensor in held if not tensor.is_adapter),
        "recompute_points": layers[:: segment_length(part)] if part.job.settings.recompute else [],
        "peak_bytes": rank.peak_bytes,
        "buffer_bytes": rank.buffer_bytes,
        "host_bytes": rank.host_bytes,
        "file_bytes": rank.file_bytes,
        "bytes": rank.by_category(rank.device_places) | {"runtime": runtime_bytes(part)},
        "host": beside | {"runtime": rank.host_bytes - sum(beside.values())} if rank.on_gpu else {},
        "file": rank.by_category(("file",)),
    }


def _hardware(question: PlanRequest) -> Figures:
    hardware = question.hardware
    return {
        "device": hardware.device,
        "ranks": hardware.ranks,
        "nodes": len(hardware.nodes),
        "ranks_per_node": hardware.ranks_per_node,
        "gpus_per_node": hardware.gpus_per_node,
        "gpu": (hardware.gpu and hardware.gpu.name) or None,
        "device_bytes": hardware.device_bytes,
        "host_bytes": min((node.host_bytes for node in hardware.nodes if node.host_bytes), default=None),
        "host_assumed": hardware.host_assumed,
    }


def headline(question: PlanRequest, job: Job, replica: list[Footprint]) -> Figures:
    """What tells one layout or method from another."""
    settings, demand, step = job.settings, tightest(replica, question.hardware), question.time(job).total
    peak = max(rank.peak_bytes for rank in replica)
    host = max(host for _, host, _ in node_needs(replica, question.hardware))
    hardware = _hardware(question)
    used, present = (peak, hardware["device_bytes"]) if replica[0].on_gpu else (host, hardware["host_bytes"])
    speed, rates = settings.global_batch_size * settings.computed_tokens / step, question.rates
    flops = speed * ModelFlops(job.spec, Tuning.of(settings)).per_token(settings.seq_len)
    return {
        "fits": demand.utilization <= question.limit,
        "method": settings.method,
        "lora_rank": None if settings.method == "full" else settings.lora_rank,
        "lora_alpha": None if settings.method == "full" else settings.lora_alpha,
        "trainable_parameters": job.whole_table.trained_parameters,
        "layout": asdict(job.grid),
        **{name: getattr(settings, name) for name in SEARCHED if name not in AXES},
        "zero": settings.zero,
        "peak_bytes": peak,
        "node_host_bytes": host,
        "utilization": used / present if present else None,
        "tightest": asdict(demand),
        "step_s": step,
        "tokens_per_s": speed,
        "mfu": flops / job.grid.size / rates.peaks.get("matmul", rates.matmul),
    }


def figures_of(question: PlanRequest, job: Job) -> Figures:
    settings, replica, tp = job.settings, footprints(job), job.grid.tp
    model = TimeModel(job, question.hardware, question.rates)
    return {
        "model": settings.model,
        "parameters": job.spec.parameters,
        "active_parameters": job.spec.active_parameters,
        **headline(question, job, replica),
        "precision": settings.precision,
        "seq_len": settings.seq_len,
        "global_batch_size": settings.global_batch_size,
        "strategy": settings.strategy,
        "micro_batches": job.micro_batches,
        "target_utilization": settings.target_utilization,
        "hardware": _hardware(question) | {"threads": settings.threads},
        "stages": [_stage(replica[first : first + tp]) for first in range(0, len(replica), tp)],
        "checkpoint_bytes": checkpoint_bytes(job),
        "time": {f"{name}_s": seconds for name, seconds in asdict(model.step()).items()},
        "blocked_attention": attends_in_blocks(job, question.hardware),
        "sent_bytes": model.traffic(),
        "rates": asdict(question.rates),
    }
