"""Compression, in the formats of `layout/codec.py`."""

import math

from llvmlite import ir

from hpcopt.backend.cpu.kernels.language import (
    BYTES,
    F32,
    FLOAT,
    FLOATS,
    I1,
    I8,
    I32,
    I64,
    INT,
    VOID,
    Bytes,
    Floats,
    Task,
    Value,
    blocks_in,
    call,
    inline,
    instruction,
    kernel,
    share,
)
from hpcopt.backend.cpu.kernels.matrix import Matrix, Row, floats, known_fp32
from hpcopt.backend.cpu.kernels.updates import clear
from hpcopt.backend.cpu.kernels.vectors import (
    BITS,
    MASK,
    VECTOR,
    Vector,
    broadcast,
    lane_max,
    larger,
    load,
    magnitude,
    splat,
    store,
    where,
)
from hpcopt.backend.cpu.target import LANES
from hpcopt.layout.codec import INT_BLOCK, TINY, TINY_BITS, TOPK_BLOCK

HALF = INT_BLOCK // 2
_CODES = ir.VectorType(I8, LANES)


def _codes(builder: Value, packed: Value, at: Value) -> Value:
    return builder.bitcast(builder.gep(packed, [at]), _CODES.as_pointer())


@instruction(VOID, BYTES, INT, VECTOR, VECTOR, INT)
def _put_codes(builder: Value, packed: Value, at: Value, low: Value, high: Value, halves: Value) -> None:
    """Rounds `low` into whole bytes, or `low` and `high` into their halves."""
    low, high = (
        builder.trunc(builder.fptosi(call(builder, f"llvm.rint.v{LANES}f32", x.type, x), BITS.llvm), _CODES)
        for x in (low, high)
    )
    both = builder.or_(builder.and_(low, _CODES([15] * LANES)), builder.shl(high, _CODES([4] * LANES)))
    builder.store(builder.select(builder.trunc(halves, I1), both, low), _codes(builder, packed, at), align=1)


@instruction(VECTOR, BYTES, INT, INT, INT)
def _get_codes(builder: Value, packed: Value, at: Value, first_bit: Value, bits: Value) -> Value:
    codes = builder.zext(builder.load(_codes(builder, packed, at), align=1), BITS.llvm)
    down = builder.sub(I64(32), bits)
    up, down = (broadcast(builder, builder.trunc(n, I32)) for n in (builder.sub(down, first_bit), down))
    return builder.sitofp(builder.ashr(builder.shl(codes, up), down), VECTOR.llvm)


@instruction(FLOATS, BYTES, INT)
def _header(builder: Value, packed: Value, at: Value) -> Value:
    return builder.bitcast(builder.gep(packed, [at]), F32.as_pointer())


@instruction(INT, BYTES, INT)
def _word(builder: Value, packed: Value, at: Value) -> Value:
    pointer = builder.bitcast(builder.gep(packed, [at]), I32.as_pointer())
    return builder.zext(builder.load(pointer, align=1), I64)


@instruction(FLOAT, INT)
def _as_float(builder: Value, bits: Value) -> Value:
    return builder.bitcast(builder.trunc(bits, I32), F32)


@instruction(INT, FLOAT)
def _sign_bit(builder: Value, x: Value) -> Value:
    return builder.zext(builder.lshr(builder.bitcast(x, I32), I32(31)), I64)


@instruction(INT, MASK)
def _lane_bits(builder: Value, mask: Value) -> Value:
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), I64)


@instruction(INT, INT)
def _ones(builder: Value, bits: Value) -> Value:
    return builder.ctpop(bits)


@instruction(INT, INT)
def _lowest_one(builder: Value, bits: Value) -> Value:
    return builder.cttz(bits, I1(0))


@inline
def _size(x: Vector) -> Vector:
    """The magnitude, with infinity for NaN."""
    return where(magnitude(x) < math.inf, magnitude(x), math.inf)


@kernel
def pack_ints(task: Task, x: Row, packed: Bytes, bits: int) -> None:
    x, width = known_fp32(x), INT_BLOCK * bits // 8
    start, stop = share(task, blocks_in(x.columns, INT_BLOCK))
    for block in range(start, stop):
        first, to, peaks = block * INT_BLOCK, block * (4 + width), splat(0.0)
        for at in range(first, first + INT_BLOCK, LANES):
            peaks = larger(peaks, _size(x[0, at]))
        peak = lane_max(peaks)
        step = lane_max(splat(peak) / ((1 << (bits - 1)) - 1))
        _header(packed, to)[0] = 0.0 if peak < TINY else step
        if not TINY <= peak < math.inf:
            clear(packed, to + 4, width)
            continue
        for at in range(0, width, LANES):
            high = x[0, first + HALF + at] / step if bits == 4 else splat(0.0)
            _put_codes(packed, to + 4 + at, x[0, first + at] / step, high, bits == 4)


@kernel
def unpack_ints(task: Task, out: Row, packed: Bytes, bits: int, scale: float) -> None:
    out, width = known_fp32(out), INT_BLOCK * bits // 8
    start, stop = share(task, blocks_in(out.columns, INT_BLOCK))
    for block in range(start, stop):
        first, source = block * INT_BLOCK, block * (4 + width)
        step = _header(packed, source)[0]
        for at in range(0, INT_BLOCK, LANES):
            codes = _get_codes(packed, source + 4 + (at & (width - 1)), 4 if at >= width else 0, bits)
            out[0, first + at] += codes * step * scale


@inline
def _count_from(sizes: Floats, bits: int) -> int:
    """How many sizes reach the number with these bits."""
    count, least = 0, splat(_as_float(bits))
    for at in range(0, TOPK_BLOCK, LANES):
        count += _ones(_lane_bits(load(sizes, at) >= least))
    return count


@inline
def _select(sizes: Floats, kept: int, indices: Floats) -> int:
    """Lists the largest sizes in the order of their indices, and returns how many there are."""
    # Positive floats are ordered as their bits are, so the cut is found a bit at a time.
    cut = 0
    for bit in range(30, -1, -1):
        count = _count_from(sizes, cut | 1 << bit)
        cut |= (count >= kept) << bit
        if count == kept:
            break
    cut = max(cut, TINY_BITS)
    ties, count, least = kept - _count_from(sizes, cut + 1), 0, _as_float(cut)
    for at in range(0, TOPK_BLOCK, LANES):
        lanes = _lane_bits(load(sizes, at) >= least)
        while lanes:
            index = at + _lowest_one(lanes)
            lanes &= lanes - 1
            ties -= sizes[index] == least
            if ties >= 0 or sizes[index] > least:
                indices[count] = index
                count += 1
    return count


@inline
def _mean(sizes: Floats, indices: Floats, count: int, least: float, limit: float) -> float:
    """In fp64, of the listed sizes from `least` up to `limit`. A limit of NaN admits infinity too."""
    total, among = 0.0, 0
    for n in range(count):
        size = sizes[int(indices[n])]
        inside = (size >= least) & (not size >= limit)
        total += size if inside else 0.0
        among += inside
    return total / max(among, 1)


@kernel
def pack_topk(
    task: Task, x: Row, packed: Bytes, block_bytes: int, bitmap: int, kept: int, low_bits: int, tiles: Matrix
) -> None:
    x, sizes, indices = known_fp32(x), floats(tiles, task.thread, 0), floats(tiles, task.thread, TOPK_BLOCK)
    start, stop = share(task, blocks_in(x.columns, TOPK_BLOCK))
    for block in range(start, stop):
        first, to = block * TOPK_BLOCK, block * block_bytes
        for at in range(0, TOPK_BLOCK, LANES):
            store(sizes, at, _size(x[0, first + at]))
        count = _select(sizes, kept, indices)
        middle = _mean(sizes, indices, count, 0.0, math.nan)
        clear(packed, to, block_bytes)
        _header(packed, to)[0] = _mean(sizes, indices, count, 0.0, middle)
        _header(packed, to)[1] = _mean(sizes, indices, count, middle, math.nan)
        for n in range(count):
            index, bit = int(indices[n]), 64 + n * (low_bits + 2)
            field = (index & ((1 << low_bits) - 1)) << 2 | (sizes[index] >= middle) << 1
            field = (field | _sign_bit(floats(x, 0, first)[index])) << (bit & 7)
            for byte in range(3):
                packed[to + (bit >> 3) + byte] |= field >> 8 * byte
            mark = n + (index >> low_bits)
            packed[to + bitmap + (mark >> 3)] |= 1 << (mark & 7)


@kernel
def unpack_topk(
    task: Task, out: Row, packed: Bytes, block_bytes: int, bitmap: int, kept: int, low_bits: int, scale: float
) -> None:
    start, stop = share(task, blocks_in(out.columns, TOPK_BLOCK))
    for block in range(start, stop):
        first, source, n = block * TOPK_BLOCK, block * block_bytes, 0
        values, count = floats(out, 0, first), min(TOPK_BLOCK, out.columns - first)
        for at in range(0, block_bytes - bitmap, 4):
            marks = _word(packed, source + bitmap + at)
            while marks and n < kept:
                bit = 64 + n * (low_bits + 2)
                field = _word(packed, source + (bit >> 3)) >> (bit & 7)
                index = (8 * at + _lowest_one(marks) - n) << low_bits | (field >> 2) & ((1 << low_bits) - 1)
                if index < count:
                    value = _header(packed, source)[field >> 1 & 1] * scale
                    values[index] += -value if field & 1 else value
                marks &= marks - 1
                n += 1
