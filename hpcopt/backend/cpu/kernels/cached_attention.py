"""Attention of single tokens to a KV cache, with a running softmax. Each lane holds the score of one key."""

import math

from hpcopt.backend.cpu.kernels.attention import LOWEST
from hpcopt.backend.cpu.kernels.language import (
    Floats,
    Ints,
    Task,
    advance,
    kernel,
    round_up,
    share,
    subroutine,
)
from hpcopt.backend.cpu.kernels.matrix import Matrix, floats, read_ahead, up_to
from hpcopt.backend.cpu.kernels.tiles import fill
from hpcopt.backend.cpu.kernels.vectors import (
    capped,
    exp,
    first_lanes,
    fma,
    lane_max,
    lane_sum,
    larger,
    load,
    splat,
    store,
    where,
)
from hpcopt.backend.cpu.scratch import LINE
from hpcopt.backend.cpu.target import LANES


@subroutine
def _attend(
    query: Floats,
    cache: Matrix,
    left: int,
    right: int,
    dim: int,
    start: int,
    stop: int,
    cap: float,
    scores: Floats,
    sums: Floats,
) -> tuple[float, float]:
    """Leaves the weighted sum of the values in `sums`. Returns the highest score and the sum of the weights."""
    keys, values = up_to(cache, left + dim), up_to(cache, right + dim)
    peak, totals = splat(LOWEST), splat(0.0)
    fill(sums, dim, 0.0)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        store(scores, 0, -math.inf)
        for key in range(count):
            products = splat(0.0)
            for at in range(0, dim, LANES):
                read_ahead(keys, first + key + LANES, left + at)
                read_ahead(values, first + key, right + at)
                products = fma(load(query, at), keys[first + key, left + at], products)
            scores[key] = lane_sum(products)
        if cap:
            store(scores, 0, where(first_lanes(count), capped(load(scores, 0), cap), -math.inf))
        higher = larger(lane_max(load(scores, 0)), peak)
        weights, shrink = exp(load(scores, 0) - higher), exp(peak - higher)
        peak, totals = higher, fma(totals, shrink, weights)
        store(scores, 0, weights)
        for at in range(0, dim, LANES):
            total = load(sums, at) * shrink
            for key in range(count):
                total = fma(scores[key], values[first + key, right + at], total)
            store(sums, at, total)
    return lane_max(peak), lane_sum(totals)


@kernel
def cached_attention(
    task: Task,
    qkv: Matrix,
    kv: int,
    dim: int,
    cache: Matrix,
    edges: Ints,
    window: int,
    scale: float,
    cap: float,
    out: Matrix,
    lse: Matrix,
    tiles: Matrix,
) -> None:
    queries, scores = out.columns // dim, floats(tiles, task.thread, 0)
    query, sums = advance(scores, LINE), advance(scores, LINE + round_up(dim, LINE))
    for job in range(*share(task, qkv.rows * queries)):
        token, head = job // queries, job % queries
        start, stop, left = edges[2 * token], edges[2 * token + 1], head * dim
        first = max(start, stop - window) if window else start
        for at in range(0, dim, LANES):
            store(query, at, up_to(qkv, left + dim)[token, left + at] * scale)
        key = head // (queries // kv) * dim
        value = key + cache.columns - kv * dim
        peak, total = _attend(query, cache, key, value, dim, first, stop, cap, scores, sums)
        if lse.columns:
            floats(lse, token, head)[0] = peak + math.log(total)
        for at in range(0, dim, LANES):
            up_to(out, left + dim)[token, left + at] = load(sums, at) / total
