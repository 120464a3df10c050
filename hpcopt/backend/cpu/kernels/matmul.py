"""Matmul by blocks. Copying a block into scratch memory widens or pairs it, and transposes it where needed.

Block sizes count 32-bit words, so a block of pairs reaches twice as far along the inner axis.
"""

from hpcopt.backend.cpu.kernels.language import (
    Floats,
    Task,
    advance,
    blocks_in,
    inline,
    kernel,
    round_up,
    share,
    subroutine,
)
from hpcopt.backend.cpu.kernels.matrix import (
    KIND_FP32,
    Matrix,
    floats,
    known_bf16,
    known_fp32,
    one_of,
    read_ahead,
    up_to,
)
from hpcopt.backend.cpu.kernels.pairs import pair_across, pair_along, pairs
from hpcopt.backend.cpu.kernels.tiles import PANEL, product, transpose, transpose_square
from hpcopt.backend.cpu.kernels.vectors import load, splat, store
from hpcopt.backend.cpu.scratch import BLOCK_COLUMNS, BLOCK_INNER, BLOCK_ROWS, LINE, WIDE_COLUMNS
from hpcopt.backend.cpu.target import LANES


@subroutine
def _copy_along(
    paired: bool, source: Matrix, top: int, first: int, rows: int, inner: int, out: Floats
) -> None:
    """Of a matrix whose rows run along the inner axis, into [rows, BLOCK_INNER]."""
    narrow, wide = known_bf16(source), known_fp32(source)
    for row in range(top, top + rows):
        to = advance(out, (row - top) * BLOCK_INNER)
        if paired and source.kind == KIND_FP32:
            for column in range(first, first + inner, 2 * LANES):
                store(to, (column - first) // 2, pair_along(wide[row, column], wide[row, column + LANES]))
        elif paired:
            for column in range(first, first + inner, 2 * LANES):
                read_ahead(narrow, row + 16, column)
                store(to, (column - first) // 2, pair_along(narrow[row, column], narrow[row, column + LANES]))
        else:
            for column in range(first, first + inner, LANES):
                read_ahead(source, row + 16, column)
                store(to, column - first, source[row, column])


@inline
def _copy_across(
    paired: bool, source: Matrix, first: int, left: int, inner: int, columns: int, out: Floats, width: int
) -> None:
    """Of a matrix whose columns run along it, into panels of [BLOCK_INNER, width]."""
    narrow, wide, ahead = known_bf16(source), known_fp32(source), 16 if columns <= BLOCK_ROWS else 4
    for word in range((inner + 1) // 2 if paired else inner):
        for column in range(0, columns, LANES):
            lane, at = column % width, left + column
            row = first + 2 * word
            if paired and source.kind == KIND_FP32:
                value = pair_across(wide[row, at], wide[row + 1, at] if row + 1 < source.rows else splat(0.0))
            elif paired:
                read_ahead(narrow, row + 2 * ahead, at)
                read_ahead(narrow, row + 2 * ahead + 1, at)
                value = pair_across(
                    narrow[row, at], narrow[row + 1, at] if row + 1 < source.rows else splat(0.0)
                )
            else:
                read_ahead(source, first + word + ahead, at)
                value = source[first + word, at]
            store(out, (column - lane) * BLOCK_INNER + word * width + lane, value)


@subroutine
def pack(
    paired: bool, b: Matrix, flipped: bool, first: int, left: int, inner: int, columns: int, panels: Floats,
    spare: Floats,
) -> None:  # fmt: skip
    """Lays a block out as panels of [BLOCK_INNER, PANEL]."""
    if not flipped:
        _copy_across(paired, b, first, left, inner, columns, panels, PANEL)
        return
    for column in range(0, columns, LANES):
        lane = column % PANEL
        _copy_along(paired, b, left + column, first, min(LANES, columns - column), inner, spare)
        to = advance(panels, (column - lane) * BLOCK_INNER + lane)
        transpose(spare, BLOCK_INNER, to, PANEL, LANES, (inner + 1) // 2 if paired else inner)


@inline
def is_used_in_place(paired: bool, a: Matrix, inner: int) -> bool:
    if paired:
        return a.kind != KIND_FP32 and a.stride % 2 == 0 and inner % 2 == 0
    return a.kind == KIND_FP32


@subroutine
def rows_of(
    paired: bool, a: Matrix, flipped: bool, top: int, first: int, rows: int, inner: int, spare: Floats
) -> tuple[Floats, int, int]:
    """A block of `a` as `product` takes it, with its steps along the rows and along the inner axis."""
    if flipped:
        _copy_across(paired, a, first, top, inner, rows, spare, BLOCK_ROWS)
        return spare, 1, BLOCK_ROWS
    if is_used_in_place(paired, a, inner):
        return (pairs(a, top, first), a.stride // 2, 1) if paired else (floats(a, top, first), a.stride, 1)
    _copy_along(paired, a, top, first, rows, inner, spare)
    return spare, BLOCK_INNER, 1


@subroutine
def _round_into(
    out: Matrix, top: int, left: int, rows: int, columns: int, sums: Floats, accumulate: bool
) -> None:
    out = up_to(out, left + columns)
    for row in range(rows):
        for column in range(0, columns, LANES):
            value = load(sums, row * BLOCK_COLUMNS + column)
            if accumulate:
                value += out[top + row, left + column]
            out[top + row, left + column] = value


@kernel
def matmul(
    task: Task,
    paired: bool,
    all_a: Matrix,
    a_flipped: bool,
    all_b: Matrix,
    b_flipped: bool,
    all_out: Matrix,
    scale: float,
    accumulate: bool,
    batch: int,
    upper: bool,
    height: int,
    width: int,
    tiles: Matrix,
) -> None:
    """The parts share the blocks of `height` x `width` results. A flipped operand comes as it is stored.

    With `upper`, the panels below the diagonal are left undefined.
    """
    spare = floats(tiles, task.thread, 0)
    panels = advance(spare, BLOCK_ROWS * BLOCK_INNER)
    sums = advance(panels, BLOCK_INNER * WIDE_COLUMNS)
    total_inner, per_word = all_a.rows // batch if a_flipped else all_a.columns, 2 if paired else 1
    pieces = max(1, blocks_in(total_inner, per_word * BLOCK_INNER))
    depth = round_up(blocks_in(total_inner, pieces), per_word * LINE)
    down, direct = blocks_in(all_out.rows // batch, height), all_out.kind == KIND_FP32
    blocks = down * blocks_in(all_out.columns, width)
    for number in range(*share(task, batch * blocks)):
        index, block = number // blocks, number % blocks
        a, b, out = one_of(all_a, index, batch), one_of(all_b, index, batch), one_of(all_out, index, batch)
        top, left = block % down * height, block // down * width
        rows, columns = min(height, out.rows - top), min(width, out.columns - left)
        rows = min(rows, left + columns - top) if upper else rows
        for piece in range(pieces if rows > 0 else 0):
            first = piece * depth
            inner, adding = min(depth, total_inner - first), piece > 0 or (direct and accumulate != 0)
            pack(paired, b, b_flipped, first, left, inner, columns, panels, spare)
            for row in range(0, rows, BLOCK_ROWS):
                count = min(BLOCK_ROWS, rows - row)
                some, by_row, by_inner = rows_of(paired, a, a_flipped, top + row, first, count, inner, spare)
                if direct:
                    c, step = floats(out, top + row, left), out.stride
                else:
                    # Sums that need no other piece can all use the same few lines of the cache.
                    c, step = advance(sums, row * BLOCK_COLUMNS if pieces > 1 else 0), BLOCK_COLUMNS
                for column in range(0, columns, PANEL):
                    panel, to = advance(panels, column * BLOCK_INNER), advance(c, column)
                    wide = min(PANEL, columns - column)
                    tall = max(0, min(count, left + column + wide - top - row)) if upper else count
                    product(
                        paired, some, by_row, by_inner, panel, PANEL, to, step, tall, inner, wide, scale, adding
                    )  # fmt: skip
                if not direct and piece == pieces - 1:
                    _round_into(out, top + row, left, count, columns, c, accumulate)


@kernel
def mirror(task: Task, stack: Matrix, batch: int, tiles: Matrix) -> None:
    """Fills the squares below each matrix's diagonal from those above it."""
    square = floats(tiles, task.thread, 0)
    turned, across = advance(square, LANES * LANES), blocks_in(stack.columns, LANES)
    for number in range(*share(task, batch * across)):
        x, left = one_of(stack, number // across, batch), number % across * LANES
        for top in range(0, left, LANES):
            for row in range(LANES):
                store(square, row * LANES, x[top + row, left])
            transpose_square(square, LANES, turned, LANES)
            for row in range(min(LANES, x.rows - left)):
                x[left + row, top] = load(turned, row * LANES)
