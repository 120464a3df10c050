"""Arrays as kernels see them. The storage type is a field, so that one kernel serves every precision."""

import operator
from typing import Any, Protocol

from llvmlite import ir
from numba.core import cgutils, types

from hpcopt.backend.cpu.arguments import KINDS
from hpcopt.backend.cpu.kernels.language import (
    BFLOAT,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INT,
    TYPES,
    VOID,
    Value,
    call,
    define,
    either,
    instruction,
    record,
)
from hpcopt.backend.cpu.kernels.vectors import BITS, VECTOR, Vector, first_lanes, numbers
from hpcopt.backend.cpu.target import HAS_BF16, HAS_FP16, LANES
from hpcopt.layout.buffers import BF16, FP32, DType


class Matrix(Protocol):
    """`matrix[row, column]` is a vector of fp32 values from there on.

    Lanes past the row's end read as 0 and are not written. `None` arrives as a matrix with no columns.
    """

    rows: int
    columns: int
    stride: int
    kind: int

    def __getitem__(self, at: tuple[int, int]) -> Vector: ...
    def __setitem__(self, at: tuple[int, int], value: Vector) -> None: ...


class Row(Matrix, Protocol):
    """A contiguous array of any shape, as a matrix of one row."""


MATRIX = TYPES[Matrix] = TYPES[Row] = record("Matrix", "address", "rows", "columns", "stride", "kind")
KIND_FP32, KIND_BF16 = KINDS[FP32], KINDS[BF16]
_PLACE = types.UniTuple(INT, 2)
_SHORTS = ir.VectorType(I16, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)


def _masked(builder: Value, action: str, vector: Any, result: Any, *values: Value) -> Value:
    element = "f32" if vector.element == F32 else str(vector.element)
    return call(builder, f"llvm.masked.{action}.v{vector.count}{element}.p0", result, *values)


def load_some(builder: Value, pointer: Value, count: Value) -> Value:
    """Reads up to `count` lanes."""
    vector = pointer.type.pointee

    def some() -> Value:
        mask = first_lanes(builder, count)
        return _masked(builder, "load", vector, vector, pointer, I32(1), mask, ir.Constant(vector, None))

    whole = builder.icmp_signed(">=", count, I64(LANES))
    return either(builder, whole, lambda: builder.load(pointer, align=1), some, likely=True)


def store_some(builder: Value, pointer: Value, count: Value, x: Value) -> None:
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, some):
        with whole:
            builder.store(x, pointer, align=1)
        with some:
            _masked(builder, "store", x.type, ir.VoidType(), x, pointer, I32(1), first_lanes(builder, count))


def prefetch(builder: Value, pointer: Value) -> None:
    """Starts a read into the L2 cache. Any address will do."""
    address = builder.bitcast(pointer, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


def _each(value: int) -> Value:
    return numbers([value] * LANES)


def to_bf16(builder: Value, x: Value) -> Value:
    """Rounds to the nearest, and ties to even."""
    if HAS_BF16:
        rounded = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES), x)
        return builder.bitcast(rounded, _SHORTS)
    bits = builder.bitcast(x, BITS.llvm)
    odd = builder.and_(builder.lshr(bits, _each(16)), _each(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _each(0x7FFF))), _each(16))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", x, x), _each(0x7FC0), rounded), _SHORTS)


def _from_bf16(builder: Value, x: Value) -> Value:
    return builder.bitcast(builder.shl(builder.zext(x, BITS.llvm), _each(16)), VECTOR.llvm)


class Place:
    """Writes the instructions that reach one place of a matrix."""

    def __init__(self, builder: Value, matrix: Value, row: Value, column: Value) -> None:
        self.builder, self.column = builder, column
        self.address, _, self.columns, stride, self.kind = cgutils.unpack_tuple(builder, matrix, 5)
        self.offset = builder.add(builder.mul(row, stride), column)
        self.left = builder.sub(self.columns, column)

    def holds(self, dtype: DType) -> Value:
        return self.builder.icmp_signed("==", self.kind, I64(KINDS[dtype]))

    def is_whole_bf16(self) -> Value:
        """The common case in one comparison, whose bound a loop works out only once."""
        builder = self.builder
        last = builder.select(self.holds(BF16), builder.sub(self.columns, I64(LANES)), I64(-1))
        return builder.icmp_signed("<=", self.column, last)

    def pointer(self, vector: Any) -> Value:
        start = self.builder.inttoptr(self.address, vector.element.as_pointer())
        return self.builder.bitcast(self.builder.gep(start, [self.offset]), vector.as_pointer())

    def widen(self, x: Value) -> Value:
        builder = self.builder
        if not HAS_FP16:
            return _from_bf16(builder, x)
        return either(
            builder,
            self.holds(BF16),
            lambda: _from_bf16(builder, x),
            lambda: builder.fpext(builder.bitcast(x, _HALVES), VECTOR.llvm),
        )

    def narrow(self, x: Value) -> Value:
        builder = self.builder
        if not HAS_FP16:
            return to_bf16(builder, x)
        return either(
            builder,
            self.holds(BF16),
            lambda: to_bf16(builder, x),
            lambda: builder.bitcast(builder.fptrunc(x, _HALVES), _SHORTS),
        )


def _get(builder: Value, matrix: Value, place: Value) -> Value:
    at = Place(builder, matrix, *cgutils.unpack_tuple(builder, place, 2))

    def any_kind() -> Value:
        return either(
            builder,
            at.holds(FP32),
            lambda: load_some(builder, at.pointer(VECTOR.llvm), at.left),
            lambda: at.widen(load_some(builder, at.pointer(_SHORTS), at.left)),
        )

    def whole_bf16() -> Value:
        return _from_bf16(builder, builder.load(at.pointer(_SHORTS), align=1))

    return either(builder, at.is_whole_bf16(), whole_bf16, any_kind, likely=True)


def _set(builder: Value, matrix: Value, place: Value, x: Value) -> None:
    at = Place(builder, matrix, *cgutils.unpack_tuple(builder, place, 2))

    def any_kind() -> None:
        either(
            builder,
            at.holds(FP32),
            lambda: store_some(builder, at.pointer(VECTOR.llvm), at.left, x),
            lambda: store_some(builder, at.pointer(_SHORTS), at.left, at.narrow(x)),
        )

    def whole_bf16() -> None:
        builder.store(to_bf16(builder, x), at.pointer(_SHORTS), align=1)

    either(builder, at.is_whole_bf16(), whole_bf16, any_kind, likely=True)


define(operator.getitem, VECTOR, (MATRIX, _PLACE), _get)
define(operator.setitem, VOID, (MATRIX, _PLACE, VECTOR), _set)


@instruction(VOID, MATRIX, INT, INT)
def read_ahead(builder: Value, matrix: Value, row: Value, column: Value) -> None:
    at = Place(builder, matrix, row, column)
    wide, narrow = at.pointer(VECTOR.llvm), builder.bitcast(at.pointer(_SHORTS), VECTOR.llvm.as_pointer())
    prefetch(builder, builder.select(at.holds(FP32), wide, narrow))


@instruction(MATRIX, MATRIX, INT)
def up_to(builder: Value, matrix: Value, columns: Value) -> Value:
    """The matrix with its rows ending before that column."""
    return builder.insert_value(matrix, columns, 2)


@instruction(MATRIX, MATRIX, INT, INT)
def one_of(builder: Value, stack: Value, index: Value, count: Value) -> Value:
    """Of `count` matrices that lie one below the other."""
    rows = builder.sdiv(builder.extract_value(stack, 1), count)
    at = Place(builder, stack, builder.mul(index, rows), I64(0))
    address = builder.add(at.address, builder.mul(at.offset, builder.select(at.holds(FP32), I64(4), I64(2))))
    return builder.insert_value(builder.insert_value(stack, address, 0), rows, 1)


@instruction(BITS, MATRIX, INT)
def get_halves(builder: Value, row: Value, column: Value) -> Value:
    """The bits of 16-bit values, extended as signed numbers."""
    at = Place(builder, row, I64(0), column)
    return builder.sext(load_some(builder, at.pointer(_SHORTS), at.left), BITS.llvm)


@instruction(VOID, MATRIX, INT, BITS)
def put_halves(builder: Value, row: Value, column: Value, bits: Value) -> None:
    at = Place(builder, row, I64(0), column)
    store_some(builder, at.pointer(_SHORTS), at.left, builder.trunc(bits, _SHORTS))


@instruction(MATRIX, MATRIX)
def known_fp32(builder: Value, matrix: Value) -> Value:
    """Spares the test of the type at each access."""
    return builder.insert_value(matrix, I64(KIND_FP32), 4)


@instruction(MATRIX, MATRIX)
def known_bf16(builder: Value, matrix: Value) -> Value:
    return builder.insert_value(matrix, I64(KIND_BF16), 4)


@instruction(FLOATS, MATRIX, INT, INT)
def floats(builder: Value, matrix: Value, row: Value, column: Value) -> Value:
    """A pointer into an fp32 matrix."""
    at = Place(builder, matrix, row, column)
    return builder.bitcast(at.pointer(VECTOR.llvm), F32.as_pointer())
