"""What the optimizer's step costs a rank."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import BF16
from hpcopt.layout.job import Job
from hpcopt.layout.matrices import Batches, matrix_dtype, stage_batches
from hpcopt.layout.spans import Span
from hpcopt.optim.choice import optimizer_of
from hpcopt.plan.cost.compute import CALL_SECONDS
from hpcopt.plan.hardware.rates import Rates


class UpdateBytes(NamedTuple):
    """Read and written."""

    state: float
    """Of what --offload optimizer moves."""
    rest: float
    """Of gradients and weights."""
    opened: float
    """On the device in any case."""


def _batches(job: Job, layers: int) -> list[Batches]:
    return stage_batches(job, Span(0, layers)) if optimizer_of(job.settings).needs_matrices else []


def matrix_elements(job: Job, layers: int) -> float:
    """That a shard of so many layers holds, where the optimizer needs them whole."""
    return sum(each.times * each.size * prod(each.shape) for each in _batches(job, layers)) / job.grid.tp


def update_bytes(job: Job, layers: int, trained: float, held: float) -> UpdateBytes:
    """Of the `trained` elements of a shard, a rank has only those `held` where --ep splits the experts."""
    settings, item = job.settings, job.dtype.itemsize
    parts = job.grad_sync_size if settings.zero else trained / held if held else 1
    updated, matrices = trained / parts, min(trained, matrix_elements(job, layers)) / parts
    moments = sum(
        updated - matrices if m.skips_matrices else updated for m in optimizer_of(settings).moments(settings)
    )
    if job.dtype == BF16:
        master, weights = 4, 4
    else:
        master, weights = (8, item) if job.low_precision else (0, 8)
    # Gradients are zeroed, measured and read. A matrix's is also rewritten twice, with its moment and when whole.
    rest = 4 * (updated if job.zero3 else held) + (8 + weights) * updated + 16 * matrices
    if settings.optimizer_bits == 8:
        return UpdateBytes(master * updated + 2 * moments, rest, 16 * moments)
    return UpdateBytes(master * updated + 8 * moments, rest, 0)


def _over_rounds(batches: Sequence[Batches], ranks: int, cost: Callable[[Batches], float]) -> float:
    """A round takes as long as its first batch."""
    total, done = 0.0, 0
    for each in batches:
        total += cost(each) * (ceil_div(done + each.times, ranks) - ceil_div(done, ranks))
        done += each.times
    return total


def iteration_seconds(job: Job, layers: int, rates: Rates) -> float:
    """Of the work on whole matrices, for a stage of so many layers."""
    optimizer, dtype, on_gpu = optimizer_of(job.settings), matrix_dtype(job), job.settings.device == "cuda"

    def seconds(batch: Batches) -> float:
        flops, values, calls = optimizer.matrix_work(batch.shape, dtype, halves_symmetric=not on_gpu)
        # An fp16 job's matrices are in fp32, which a GPU multiplies without its tensor cores.
        rate = rates.matmul / (8 if on_gpu and dtype != job.dtype else 1)
        busy = batch.size * (flops / rate + values * dtype.itemsize / rates.memory)
        return busy if on_gpu else busy + CALL_SECONDS * (calls + 2 * batch.size)

    return _over_rounds(_batches(job, layers), job.matrix_ranks, seconds)


def matrix_traffic(job: Job, layers: int) -> tuple[float, float]:
    """The bytes that the busiest rank sends and the messages that it takes, to make matrices whole and part them."""
    batches, ranks, item = _batches(job, layers), job.matrix_ranks, matrix_dtype(job).itemsize
    if ranks == 1 or not batches:
        return 0.0, 0.0
    own = _over_rounds(batches, ranks, lambda batch: batch.size * prod(batch.shape))
    givers = ranks if job.settings.zero else job.grid.tp
    sent = item * own * ((givers - 1) / givers + (ranks - 1) / ranks)
    return sent, _over_rounds(batches, ranks, lambda batch: givers + ranks - 2)
