"""Kernels on flat state."""

from numba.core import cgutils

from hpcopt.backend.cpu.kernels.language import (
    BYTES,
    INT,
    VOID,
    Bytes,
    Doubles,
    Task,
    Value,
    blocks_in,
    inline,
    instruction,
    kernel,
    share,
)
from hpcopt.backend.cpu.kernels.matrix import Row, known_fp32
from hpcopt.backend.cpu.kernels.vectors import fma, lane_sum, sqrt, to_fp64
from hpcopt.backend.cpu.target import LANES


@inline
def _span(task: Task, x: Row) -> tuple[int, int]:
    """The task's part, in whole vectors."""
    start, stop = share(task, blocks_in(x.columns, LANES))
    return start * LANES, stop * LANES


@kernel
def combine(task: Task, out: Row, a: float, x: Row, b: float, y: Row) -> None:
    start, stop = _span(task, out)
    for at in range(start, stop, LANES):
        out[0, at] = x[0, at] * a + y[0, at] * b if y.columns else x[0, at] * a


@instruction(VOID, BYTES, INT, INT)
def clear(builder: Value, out: Value, start: Value, count: Value) -> None:
    """The C library's memset skips reading the memory that it overwrites."""
    cgutils.memset(builder, builder.gep(out, [start]), count, 0)


@kernel
def fill_zero(task: Task, out: Bytes, count: int) -> None:
    start, stop = share(task, count)
    clear(out, start, stop - start)


@kernel
def sum_squares(task: Task, x: Row, totals: Doubles) -> None:
    start, stop = _span(task, x)
    x, total = known_fp32(x), to_fp64(0.0)
    for at in range(start, stop, LANES):
        value = to_fp64(x[0, at])
        total += value * value
    totals[task.part] = lane_sum(total)


@kernel
def adamw(
    task: Task,
    master: Row,
    gradient: Row,
    mean: Row,
    square: Row,
    low: Row,
    gradient_scale: float,
    mean_rate: float,
    beta2: float,
    square_rate: float,
    root_correction: float,
    eps: float,
    shrink: float,
    step_size: float,
) -> None:
    master, gradient, mean, square = (
        known_fp32(master),
        known_fp32(gradient),
        known_fp32(mean),
        known_fp32(square),
    )
    start, stop = _span(task, master)
    for at in range(start, stop, LANES):
        g, m, v, weight = gradient[0, at] * gradient_scale, mean[0, at], square[0, at], master[0, at]
        m, v = fma(g - m, mean_rate, m), fma(g * square_rate, g, v * beta2)
        weight = weight * shrink - m * step_size / fma(sqrt(v), root_correction, eps)
        mean[0, at], square[0, at], master[0, at] = m, v, weight
        if low.columns:
            low[0, at] = weight


@kernel
def sgd(
    task: Task,
    master: Row,
    gradient: Row,
    velocity: Row,
    low: Row,
    gradient_scale: float,
    weight_decay: float,
    momentum: float,
    intake: float,
    first: bool,
    nesterov: bool,
    learning_rate: float,
) -> None:
    master, gradient, velocity = known_fp32(master), known_fp32(gradient), known_fp32(velocity)
    start, stop = _span(task, master)
    for at in range(start, stop, LANES):
        weight = master[0, at]
        direction = fma(weight, weight_decay, gradient[0, at] * gradient_scale)
        if velocity.columns:
            moving = velocity[0, at] = (
                direction if first else fma(direction, intake, velocity[0, at] * momentum)
            )
            direction = fma(moving, momentum, direction) if nesterov else moving
        weight = master[0, at] = fma(direction, -learning_rate, weight)
        if low.columns:
            low[0, at] = weight
