"""a @ b.T for few rows of `a`, as in decoding. The weights `b` are read once, as they lie, and never packed."""

from hpcopt.backend.cpu.kernels.language import (
    Floats,
    Task,
    advance,
    blocks_in,
    inline,
    kernel,
    share,
)
from hpcopt.backend.cpu.kernels.matmul import is_used_in_place, pack, rows_of
from hpcopt.backend.cpu.kernels.matrix import (
    KIND_BF16,
    KIND_FP32,
    Matrix,
    floats,
    known_bf16,
    known_fp32,
    read_ahead,
    up_to,
)
from hpcopt.backend.cpu.kernels.tiles import PANEL, streaming_product, transpose_square
from hpcopt.backend.cpu.kernels.vectors import fma, lane_sum, load, splat
from hpcopt.backend.cpu.scratch import BLOCK_INNER, BLOCK_ROWS
from hpcopt.backend.cpu.target import LANES

_STREAMS = 4


@inline
def _finish(
    out: Matrix, row: int, column: int, count: int, sums: Floats, scale: float, accumulate: bool
) -> None:
    own, value = up_to(out, column + count), load(sums, 0) * scale
    own[row, column] = value + own[row, column] if accumulate else value


@inline
def _dots(a: Matrix, row: int, b: Matrix, first: int, sums: Floats) -> None:
    """With `_STREAMS` rows of `b`. Past its end, the last one stands in."""
    last = b.rows - 1
    second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    one = two = three = four = splat(0.0)
    for at in range(0, b.columns, LANES):
        x = a[row, at]
        read_ahead(b, first + 2 * _STREAMS, _STREAMS * at)
        read_ahead(b, first + 2 * _STREAMS, _STREAMS * at + LANES)
        read_ahead(b, first + 2 * _STREAMS, _STREAMS * at + 2 * LANES)
        read_ahead(b, first + 2 * _STREAMS, _STREAMS * at + 3 * LANES)
        one, two = fma(x, b[first, at], one), fma(x, b[second, at], two)
        three, four = fma(x, b[third, at], three), fma(x, b[fourth, at], four)
    sums[0], sums[1], sums[2], sums[3] = lane_sum(one), lane_sum(two), lane_sum(three), lane_sum(four)


@kernel
def matmul_by_dots(
    task: Task, a: Matrix, b: Matrix, out: Matrix, scale: float, accumulate: bool, tiles: Matrix
) -> None:
    """For so few rows that memory sets the pace."""
    sums = floats(tiles, task.thread, 0)
    for block in range(*share(task, blocks_in(b.rows, LANES))):
        left, count = block * LANES, min(LANES, b.rows - block * LANES)
        for first in range(0, count, _STREAMS):
            for row in range(a.rows):
                own = advance(sums, row * LANES + first)
                if a.kind == b.kind == KIND_BF16:
                    _dots(known_bf16(a), row, known_bf16(b), left + first, own)
                elif a.kind == b.kind == KIND_FP32:
                    _dots(known_fp32(a), row, known_fp32(b), left + first, own)
                else:
                    _dots(a, row, b, left + first, own)
        for row in range(a.rows):
            _finish(out, row, left, count, advance(sums, row * LANES), scale, accumulate)


@kernel
def matmul_transposed(
    task: Task, paired: bool, a: Matrix, b: Matrix, out: Matrix, scale: float, accumulate: bool, tiles: Matrix
) -> None:
    """As (b @ a.T).T, for at most a panel of rows. All of `a` must fit into the packed panels."""
    spare, per_word = floats(tiles, task.thread, 0), 2 if paired else 1
    sums = advance(spare, BLOCK_ROWS * BLOCK_INNER)
    turned = advance(sums, BLOCK_ROWS * PANEL)
    panel, depth = advance(turned, LANES * LANES), per_word * BLOCK_INNER
    for first in range(0, a.columns, depth):
        own = advance(panel, first // per_word * PANEL)
        pack(paired, a, True, first, 0, min(depth, a.columns - first), a.rows, own, spare)
    if is_used_in_place(paired, b, a.columns):
        depth = a.columns
    for block in range(*share(task, blocks_in(b.rows, BLOCK_ROWS))):
        top, count = block * BLOCK_ROWS, min(BLOCK_ROWS, b.rows - block * BLOCK_ROWS)
        for first in range(0, a.columns, depth):
            inner, own = min(depth, a.columns - first), advance(panel, first // per_word * PANEL)
            some, by_row, _ = rows_of(paired, b, False, top, first, count, inner, spare)
            streaming_product(paired, some, by_row, own, sums, count, inner, a.rows, first > 0)
        for left in range(0, count, LANES):
            for first in range(0, a.rows, LANES):
                transpose_square(advance(sums, left * PANEL + first), PANEL, turned, LANES)
                for row in range(min(LANES, a.rows - first)):
                    own = advance(turned, row * LANES)
                    _finish(out, first + row, top + left, min(LANES, count - left), own, scale, accumulate)
