"""Turns a kernel's arguments into the plain numbers that machine code reads."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from hpcopt.backend.cpu import target
from hpcopt.backend.ops import Array
from hpcopt.layout.buffers import BF16, BYTE, FP16, FP32, FP64, INT16, INT32, DType

KINDS = {FP32: 0, BF16: 1, INT16: 3} | ({FP16: 2} if target.HAS_FP16 else {})
"""How a `Matrix` names its storage type. int16 is only for `get_halves` and `put_halves`."""

_pointer_at = ctypes.c_size_t.from_address
_HEADER = object.__basicsize__


def address(array: Array) -> int:
    """`array.ctypes.data` at a fifth of the cost: in NumPy's C interface it is an array's first field."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"a CPU kernel takes NumPy arrays, not {type(array).__name__}")
    return _pointer_at(id(array) + _HEADER).value


def has_rows(array: Array) -> bool:
    """Whether the values of each row lie side by side."""
    return bool(array.strides[-1] == array.itemsize or array.shape[-1] == 1 or not array.size)


def _matrix(array: Array) -> tuple[int, ...]:
    if array is None:
        return 0, 0, 0, 0, 0
    assert has_rows(array), "a kernel's matrix must have contiguous rows"
    rows, columns = array.shape
    return address(array), rows, columns, array.strides[0] // array.itemsize, KINDS[array.dtype]


def _row(array: Array) -> tuple[int, ...]:
    if array is None:
        return 0, 0, 0, 0, 0
    assert array.flags.c_contiguous, "a kernel's array must be contiguous"
    return address(array), 1, array.size, 0, KINDS[array.dtype]


def _pointer(dtype: DType) -> Callable[[Array], tuple[int]]:
    def convert(array: Array) -> tuple[int]:
        if array is None:
            return (0,)
        assert array.dtype == dtype and array.flags.c_contiguous, f"a kernel needs contiguous {dtype} here"
        return (address(array),)

    return convert


def _number(value: float) -> tuple[float]:
    return (value,)


PARAMETERS: dict[str, tuple[str, Callable[[Any], tuple[float, ...]]]] = {
    "Matrix": ("5q", _matrix),
    "Row": ("5q", _row),
    "Floats": ("P", _pointer(FP32)),
    "Doubles": ("P", _pointer(FP64)),
    "Ints": ("P", _pointer(INT32)),
    "Longs": ("P", _pointer(np.dtype(np.int64))),
    "Bytes": ("P", _pointer(BYTE)),
    "int": ("q", _number),
    "bool": ("q", _number),
    "float": ("f", _number),
}
"""For each annotation that a kernel may use: its `struct` format, and what fills it."""
