"""The short convolution before the delta rule, and the gates after it and after attention."""

import math

from hpcopt.backend.cpu.kernels.language import (
    Floats,
    Ints,
    Task,
    advance,
    blocks_in,
    inline,
    kernel,
    share,
    subroutine,
)
from hpcopt.backend.cpu.kernels.matrix import Matrix, Row, floats, known_fp32, read_ahead, up_to
from hpcopt.backend.cpu.kernels.vectors import Vector, fma, lane_sum, lane_zero, load, sigmoid, splat, store
from hpcopt.backend.cpu.target import LANES

_STRIP = 512
"""The channels whose taps are laid side by side at once."""


@inline
def _silu_slope(x: Vector, opened: Vector) -> Vector:
    return opened * fma(x, 1.0 - opened, 1.0)


@subroutine
def _turn_taps(weight: Matrix, left: int, right: int, taps: Floats) -> None:
    """Row n gets the tap that looks n tokens back."""
    for channel in range(left, right):
        for n in range(weight.columns):
            taps[n * _STRIP + channel - left] = lane_zero(weight[channel, weight.columns - 1 - n])


@inline
def _convolved(x: Matrix, row: int, left: int, at: int, taps: Floats, count: int) -> Vector:
    total = splat(0.0)
    for n in range(count):
        total = fma(x[row - n, left + at], load(taps, n * _STRIP + at), total)
    return total


@kernel
def causal_conv(task: Task, x: Matrix, weight: Matrix, positions: Ints, out: Matrix, tiles: Matrix) -> None:
    taps = floats(tiles, task.thread, 0)
    for strip in range(*share(task, blocks_in(x.columns, _STRIP))):
        left, width = strip * _STRIP, min(_STRIP, x.columns - strip * _STRIP)
        _turn_taps(weight, left, left + width, taps)
        for row in range(x.rows):
            for at in range(0, width, LANES):
                read_ahead(x, row + 8, left + at)
                total = _convolved(x, row, left, at, taps, min(weight.columns, positions[row] + 1))
                out[row, left + at] = total * sigmoid(total)


@kernel
def causal_conv_backward(
    task: Task, d_out: Matrix, x: Matrix, weight: Matrix, positions: Ints, d_weight: Matrix, tiles: Matrix
) -> None:
    count, taps = weight.columns, floats(tiles, task.thread, 0)
    d_taps = advance(taps, count * _STRIP)
    for strip in range(*share(task, blocks_in(x.columns, _STRIP))):
        left, width = strip * _STRIP, min(_STRIP, x.columns - strip * _STRIP)
        _turn_taps(weight, left, left + width, taps)
        for at in range(0, count * _STRIP, LANES):
            store(d_taps, at, 0.0)
        # A row of x gets its gradient once the last row that reads it is done.
        for row in range(x.rows + count - 1):
            for at in range(0, width if row < x.rows else 0, LANES):
                read_ahead(x, row + 8, left + at)
                read_ahead(d_out, row + 8, left + at)
                seen = min(count, positions[row] + 1)
                total = _convolved(x, row, left, at, taps, seen)
                d_total = d_out[row, left + at] = d_out[row, left + at] * _silu_slope(total, sigmoid(total))
                for n in range(seen if d_weight.columns else 0):
                    store(
                        d_taps,
                        n * _STRIP + at,
                        fma(d_total, x[row - n, left + at], load(d_taps, n * _STRIP + at)),
                    )
            done, readers = row - count + 1, 1
            while done >= 0 and readers < count and done + readers < x.rows and positions[done + readers]:
                readers += 1
            for at in range(0, width if done >= 0 else 0, LANES):
                total = splat(0.0)
                for n in range(readers):
                    total = fma(d_out[done + n, left + at], load(taps, n * _STRIP + at), total)
                x[done, left + at] = total
        for channel in range(width if d_weight.columns else 0):
            for n in range(count):
                floats(d_weight, left + channel, 0)[count - 1 - n] += d_taps[n * _STRIP + channel]


@inline
def _norm_scale(x: Matrix, row: int, eps: float) -> float:
    squares = splat(0.0)
    for at in range(0, x.columns, LANES):
        squares = fma(x[row, at], x[row, at], squares)
    return float(1 / math.sqrt(lane_sum(squares) / x.columns + eps))


@kernel
def gated_norm(
    task: Task, x: Matrix, length: int, gates: Matrix, weight: Row, eps: float, out: Matrix
) -> None:
    x, heads = known_fp32(x), gates.columns // x.columns
    for token in range(*share(task, gates.rows)):
        for head in range(heads):
            row, left = (token // length * heads + head) * length + token % length, head * x.columns
            scale, own = _norm_scale(x, row, eps), up_to(out, left + x.columns)
            for at in range(0, x.columns, LANES):
                z = gates[token, left + at]
                own[token, left + at] = x[row, at] * scale * weight[0, at] * (z * sigmoid(z))


@kernel
def gated_norm_backward(
    task: Task, d_out: Matrix, x: Matrix, length: int, gates: Matrix, weight: Row, eps: float, d_weights: Matrix,
    tiles: Matrix,
) -> None:  # fmt: skip
    x, d_weights, heads = known_fp32(x), known_fp32(d_weights), gates.columns // x.columns
    d_units = floats(tiles, task.thread, 0)
    for item in range(*share(task, d_weights.rows)):
        left = item % heads * x.columns
        own, d_y = up_to(gates, left + x.columns), up_to(d_out, left + x.columns)
        for at in range(0, x.columns, LANES):
            d_weights[item, at] = 0.0
        for i in range(length):
            token, row, along = item // heads * length + i, item * length + i, splat(0.0)
            scale, is_token = _norm_scale(x, row, eps), token < gates.rows
            for at in range(0, x.columns if is_token else 0, LANES):
                z, unit, d_gated = own[token, left + at], x[row, at] * scale, d_y[token, left + at]
                opened = sigmoid(z)
                d_gained = d_gated * z * opened
                d_weights[item, at] += d_gained * unit
                own[token, left + at] = d_gated * unit * weight[0, at] * _silu_slope(z, opened)
                store(d_units, at, d_gained * weight[0, at])
                along = fma(load(d_units, at), unit, along)
            pull = -scale * lane_sum(along) / x.columns
            for at in range(0, x.columns, LANES):
                x[row, at] = fma(x[row, at], pull, load(d_units, at)) * scale if is_token else splat(0.0)


@subroutine
def _copy(joined: Matrix, start: int, apart: Matrix, left: int, width: int, row: int, inverse: bool) -> None:
    joined, apart = up_to(joined, start + width), up_to(apart, left + width)
    for at in range(0, width, LANES):
        if inverse:
            joined[row, start + at] = apart[row, left + at]
        else:
            apart[row, left + at] = joined[row, start + at]


@kernel
def split_gates(task: Task, fused: Matrix, qkv: Matrix, gates: Matrix, dim: int, inverse: bool) -> None:
    for row in range(*share(task, qkv.rows)):
        for left in range(0, gates.columns, dim):
            _copy(fused, 2 * left, qkv, left, dim, row, inverse)
            _copy(fused, 2 * left + dim, gates, left, dim, row, inverse)
        _copy(fused, 2 * gates.columns, qkv, gates.columns, qkv.columns - gates.columns, row, inverse)


@kernel
def sigmoid_gate(task: Task, x: Matrix, gates: Matrix, out: Matrix) -> None:
    for row in range(*share(task, x.rows)):
        for at in range(0, x.columns, LANES):
            out[row, at] = x[row, at] * sigmoid(gates[row, at])


@kernel
def sigmoid_gate_backward(task: Task, d_out: Matrix, x: Matrix, gates: Matrix) -> None:
    for row in range(*share(task, x.rows)):
        for at in range(0, x.columns, LANES):
            opened = sigmoid(gates[row, at])
            d_x = d_out[row, at] = d_out[row, at] * opened
            gates[row, at] = d_x * x[row, at] * (1.0 - opened)
