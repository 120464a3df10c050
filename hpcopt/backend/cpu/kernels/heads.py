"""What some families do to the heads before attention, or after it."""

import math

from hpcopt.backend.cpu.kernels.language import Floats, Task, inline, kernel, share
from hpcopt.backend.cpu.kernels.matrix import Matrix, Row, floats, up_to
from hpcopt.backend.cpu.kernels.vectors import exp, fma, lane_sum, lane_zero, sigmoid, splat
from hpcopt.backend.cpu.target import LANES


@kernel
def add_sinks(task: Task, out: Matrix, lse: Matrix, sinks: Row) -> None:
    dim = out.columns // lse.columns
    for row in range(*share(task, out.rows)):
        for head in range(lse.columns):
            log, sink, x = floats(lse, row, head), lane_zero(sinks[0, head]), up_to(out, (head + 1) * dim)
            kept = sigmoid(splat(log[0] - sink))
            log[0] = max(log[0], sink) - math.log(lane_zero(sigmoid(splat(abs(log[0] - sink)))))
            for at in range(head * dim, x.columns, LANES):
                x[row, at] *= kept


@kernel
def sinks_backward(task: Task, d_out: Matrix, out: Matrix, lse: Matrix, sinks: Row, d_sinks: Floats) -> None:
    dim = out.columns // lse.columns
    for top in range(0, out.rows, 64):
        for head in range(*share(task, lse.columns)):
            total, sink, x = splat(0.0), lane_zero(sinks[0, head]), up_to(out, (head + 1) * dim)
            for row in range(top, min(top + 64, out.rows)):
                weight = exp(splat(sink - floats(lse, row, head)[0]))
                for at in range(head * dim, x.columns, LANES):
                    total = fma(x[row, at] * weight, up_to(d_out, x.columns)[row, at], total)
            d_sinks[head] -= lane_sum(total)


@inline
def _move(part: Matrix, source: int, qkv: Matrix, target: int, row: int, count: int, inverse: bool) -> None:
    for at in range(0, count, LANES):
        if inverse:
            up_to(part, source + count)[row, source + at] = qkv[row, target + at]
        else:
            up_to(qkv, target + count)[row, target + at] = part[row, source + at]


@kernel
def join_latent(
    task: Task, queries: Matrix, kv: Matrix, shared: Matrix, qkv: Matrix, dim: int, interleaved: bool, inverse: bool
) -> None:  # fmt: skip
    keys, turning, heads = queries.columns, shared.columns, queries.columns // dim
    plain, step, run = dim - turning, kv.columns // heads, 1 if interleaved else min(LANES, turning)
    for row in range(*share(task, qkv.rows)):
        for head in range(heads):
            left = head * dim
            _move(queries, left, qkv, left + turning, row, plain, inverse)
            _move(kv, head * step, qkv, keys + left + turning, row, plain, inverse)
            _move(kv, head * step + plain, qkv, 2 * keys + left, row, step - plain, inverse)
            for at in range(step - plain, 0 if inverse else dim, LANES):
                up_to(qkv, 2 * keys + left + dim)[row, 2 * keys + left + at] = 0.0
        for at in range(0, turning, run):
            place = at // 2 + at % 2 * (turning // 2) if interleaved else at
            count, total = min(run, turning - at), splat(0.0)
            for left in range(0, keys, dim):
                _move(queries, left + plain + at, qkv, left + place, row, count, inverse)
                if inverse:
                    total += qkv[row, keys + left + place]
                else:
                    _move(shared, at, qkv, keys + left + place, row, count, False)
            if inverse:
                up_to(shared, at + count)[row, at] = total
