"""Products and transposes of small blocks of fp32 or of bf16 pairs, a tile of registers at a time."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from hpcopt.backend.cpu.kernels.language import (
    FLOAT,
    FLOATS,
    I64,
    INT,
    VOID,
    Floats,
    Value,
    advance,
    call,
    either,
    instruction,
    subroutine,
)
from hpcopt.backend.cpu.kernels.matrix import load_some, prefetch, store_some
from hpcopt.backend.cpu.kernels.pairs import dot
from hpcopt.backend.cpu.kernels.vectors import VECTOR, broadcast, fma, load, numbers, store
from hpcopt.backend.cpu.target import LANES, REGISTERS

PANEL_VECTORS = REGISTERS // 8
PANEL = PANEL_VECTORS * LANES
"""The columns of the widest tile, whose six rows of sums take three quarters of the registers."""
_STRETCH = 64


def _least(builder: Value, a: Value, b: Value) -> Value:
    return call(builder, "llvm.smin.i64", I64, a, b)


def _place(builder: Value, pointer: Value, step: Value, row: Value | int, column: int = 0) -> Value:
    row = I64(row) if isinstance(row, int) else row
    return builder.gep(pointer, [builder.add(builder.mul(row, step), I64(column))])


class _Product:
    """Writes the instructions for some rows and columns of `product`."""

    def __init__(
        self, builder: Value, multiply: Callable[..., Value], streams: bool, *operands: Value
    ) -> None:
        self.builder, self.multiply, self.streams = builder, multiply, streams
        self.a, self.a_row, self.a_inner, self.b, self.b_step, self.c, self.c_step = operands[:7]
        self.rows, self.inner, self.columns, self.scale, self.accumulate = operands[7:]

    def strip(self, vectors: int, heights: tuple[int, ...]) -> None:
        """All rows, in the tallest tiles that fit."""
        builder, done = self.builder, I64(0)
        for height in heights:
            count = builder.sdiv(builder.sub(self.rows, done), I64(height))
            with cgutils.for_range(builder, count) as loop:
                self.tile(builder.add(done, builder.mul(loop.index, I64(height))), height, vectors)
            done = builder.add(done, builder.mul(count, I64(height)))

    def tile(self, top: Value, height: int, vectors: int) -> None:
        builder = self.builder
        a, c = _place(builder, self.a, self.a_row, top), _place(builder, self.c, self.c_step, top)
        cells = [(row, vector) for row in range(height) for vector in range(vectors)]
        targets = [_place(builder, c, self.c_step, row, vector * LANES) for row, vector in cells]
        sums = [cgutils.alloca_once_value(builder, ir.Constant(VECTOR.llvm, None)) for _ in cells]
        for first, stop in [(I64(0), self.inner)] if self.streams else self.stretches(c, height, vectors):
            with cgutils.for_range(builder, stop, first) as loop:
                self.step(a, loop.index, height, vectors, sums)
        self.finish(targets, sums, self.columns if vectors == 1 else I64(LANES))

    def stretches(self, c: Value, height: int, vectors: int) -> Iterator[tuple[Value, Value]]:
        """Writes a loop over the inner axis whose turns each fetch some rows of the result. All at once would stall."""
        builder = self.builder
        turns = builder.add(builder.udiv(self.inner, I64(_STRETCH + 1)), I64(1))
        rows = builder.add(builder.udiv(I64(height - 1), turns), I64(1))
        with cgutils.for_range_slice(builder, I64(0), self.inner, I64(_STRETCH)) as (first, turn):
            top = builder.mul(turn, rows)
            with cgutils.for_range(builder, _least(builder, builder.add(top, rows), I64(height)), top) as row:
                for vector in range(vectors):
                    prefetch(builder, _place(builder, c, self.c_step, row.index, vector * LANES))
            yield first, _least(builder, builder.add(first, I64(_STRETCH)), self.inner)

    def step(self, a: Value, k: Value, height: int, vectors: int, sums: list[Value]) -> None:
        builder = self.builder
        a_k, b_k = _place(builder, a, self.a_inner, k), _place(builder, self.b, self.b_step, k)
        if self.streams:  # As much as this step reads, of the rows that follow.
            prefetch(builder, _place(builder, _place(builder, a, self.a_row, 16), I64(height), k))
        right = [load(builder, b_k, I64(vector * LANES)) for vector in range(vectors)]
        for row in range(height):
            left = broadcast(builder, builder.load(_place(builder, a_k, self.a_row, row)))
            for operand, total in zip(right, sums[row * vectors :], strict=False):
                builder.store(self.multiply(builder, left, operand, builder.load(total)), total)

    def finish(self, targets: list[Value], sums: list[Value], lanes: Value) -> None:
        builder = self.builder
        scale = broadcast(builder, self.scale)
        with builder.if_else(builder.icmp_signed("!=", self.accumulate, I64(0))) as branches:
            for branch, adding in zip(branches, (True, False), strict=True):
                with branch:
                    for target, total in zip(targets, sums, strict=True):
                        pointer, value = (
                            builder.bitcast(target, VECTOR.llvm.as_pointer()),
                            builder.load(total),
                        )
                        if adding:
                            value = fma(builder, value, scale, load_some(builder, pointer, lanes))
                        else:
                            value = builder.fmul(value, scale)
                        store_some(builder, pointer, lanes, value)


def _strip(vectors: int, *heights: int, streams: bool = False) -> Callable[..., Any]:
    @instruction(VOID, INT, FLOATS, INT, INT, FLOATS, INT, FLOATS, INT, INT, INT, INT, FLOAT, INT)
    def emit(builder: Value, paired: Value, *operands: Value) -> None:
        either(
            builder,
            builder.icmp_signed("!=", paired, I64(0)),
            lambda: _Product(builder, dot, streams, *operands).strip(vectors, heights),
            lambda: _Product(builder, fma, streams, *operands).strip(vectors, heights),
        )

    return emit


_wide, _narrow = _strip(PANEL_VECTORS, 6, 4, 1), _strip(1, 16 if REGISTERS > 16 else 12, 8, 1)
_streaming_one = _strip(1, 12, 1, streams=True)
_streaming_two = _strip(2, REGISTERS * 3 // 8, 1, streams=True)


@subroutine
def product(
    paired: bool,
    a: Floats,
    a_row: int,
    a_inner: int,
    b: Floats,
    b_step: int,
    c: Floats,
    c_step: int,
    rows: int,
    inner: int,
    columns: int,
    scale: float,
    accumulate: int,
) -> None:
    """c (+)= scale * a @ b. `a` has a step for each axis; the rows of `b` are padded to whole vectors.

    If they are `paired`, `a` and `b` hold pairs along the inner axis, and half as many steps take them through it.
    """
    inner = (inner + 1) // 2 if paired else inner
    done = 0
    while done < columns:
        left, right, out = columns - done, advance(b, done), advance(c, done)
        if left >= PANEL:
            _wide(paired, a, a_row, a_inner, right, b_step, out, c_step, rows, inner, left, scale, accumulate)
            done += PANEL
        else:
            _narrow(
                paired, a, a_row, a_inner, right, b_step, out, c_step, rows, inner, left, scale, accumulate
            )
            done += LANES


@subroutine
def streaming_product(
    paired: bool,
    a: Floats,
    a_row: int,
    panel: Floats,
    c: Floats,
    rows: int,
    inner: int,
    columns: int,
    accumulate: int,
) -> None:
    """As `product`, for an `a` that comes from memory. `panel` and `c` have whole vectors, and rows of PANEL."""
    inner = (inner + 1) // 2 if paired else inner
    for done in range(0, columns, 2 * LANES):
        right, out = advance(panel, done), advance(c, done)
        if columns - done > LANES:
            _streaming_two(paired, a, a_row, 1, right, PANEL, out, PANEL, rows, inner, LANES, 1.0, accumulate)
        else:
            _streaming_one(paired, a, a_row, 1, right, PANEL, out, PANEL, rows, inner, LANES, 1.0, accumulate)


@instruction(VOID, FLOATS, INT, FLOATS, INT)
def transpose_square(builder: Value, source: Value, source_step: Value, out: Value, out_step: Value) -> None:
    """Of LANES rows and columns: interleaving the two halves log2(LANES) times transposes."""
    half = LANES // 2
    rows = [load(builder, _place(builder, source, source_step, row), I64(0)) for row in range(LANES)]
    orders = [numbers(start + lane // 2 + lane % 2 * LANES for lane in range(LANES)) for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [
            builder.shuffle_vector(rows[n], rows[n + half], order) for n in range(half) for order in orders
        ]
    for row, values in enumerate(rows):
        store(builder, _place(builder, out, out_step, row), I64(0), values)


@subroutine
def transpose(source: Floats, source_step: int, out: Floats, out_step: int, rows: int, columns: int) -> None:
    """Both blocks are padded to whole squares."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            square = advance(source, row * source_step + column)
            transpose_square(square, source_step, advance(out, column * out_step + row), out_step)


@subroutine
def fill(out: Floats, count: int, value: float) -> None:
    for at in range(0, count, LANES):
        store(out, at, value)
