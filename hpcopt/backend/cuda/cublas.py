"""Matrix products through cuBLAS.

It is called directly: CuPy's wrappers set the stream before each call, and that discards the workspace.
"""

from ctypes import byref, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.cuda.launch import VECTOR
from hpcopt.backend.cuda.libraries import address, current_stream, load_library
from hpcopt.backend.ops import Array
from hpcopt.layout.buffers import BF16, FP16, FP32, DType

DATA_TYPES = {FP32: 0, FP16: 2, BF16: 14}
COMPUTE_32F, COMPUTE_32F_FAST_TF32 = 68, 77
"""Tensor cores for 16-bit inputs; fp32 inputs keep all their bits."""
DISALLOW_REDUCED_PRECISION_REDUCTION = 16
GEMM_DEFAULT = -1
GROUPED = "cublasGemmGroupedBatchedEx"
"""Since cuBLAS 12.5."""
_LONG_ROW = 1024

_START = (c_void_p, c_int, c_int, c_int, c_int, c_int, c_void_p)
_MATRIX = (c_void_p, c_int, c_int)
_BATCH = (*_MATRIX, c_longlong)
_GROUP = (c_void_p, c_int, c_void_p)
PROTOTYPES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmEx": (*_START, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int),
    "cublasGemmStridedBatchedEx": (*_START, *_BATCH, *_BATCH, c_void_p, *_BATCH, c_int, c_int, c_int),
    "cublasGemmBatchedEx": (*_START, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int, c_int),
    GROUPED: (*[c_void_p] * 7, *_GROUP, *_GROUP, c_void_p, *_GROUP, c_int, c_void_p, c_int),
}


class Matrix(NamedTuple):
    """A row-major matrix in device memory, or its transpose. Distances are in elements."""

    start: int
    dtype: DType
    pitch: int
    step: int = 0
    """To the next matrix of a batch."""
    transposed: bool = False

    @property
    def T(self) -> "Matrix":
        return Matrix(self.start, self.dtype, self.pitch, self.step, not self.transposed)

    @property
    def aligned(self) -> bool:
        """Whether every row starts on 16 bytes."""
        return self.start % 16 == 0 and self.pitch % VECTOR == 0

    def from_row(self, row: int) -> "Matrix":
        return Matrix(self.start + row * self.pitch * self.dtype.itemsize, self.dtype, self.pitch, self.step)

    @classmethod
    def of(cls, array: Array) -> "Matrix":
        # The stride of an axis of length 1 means nothing, and cuBLAS refuses a pitch shorter than a row.
        (rows, columns), (down, across), dtype = array.shape, array.strides, array.dtype
        if across == dtype.itemsize or columns == 1:
            return cls(address(array), dtype, max(down // dtype.itemsize, columns))
        assert down == dtype.itemsize or rows == 1, "a matrix needs contiguous rows or columns"
        return cls(address(array), dtype, max(across // dtype.itemsize, rows), 0, True)


class Cublas:
    """It works on the stream that is current when it is made, and reads its scalars from the host."""

    def __init__(self, workspace: Array) -> None:
        library = load_library("cublas")
        self._functions = {name: getattr(library, name) for name in PROTOTYPES if hasattr(library, name)}
        self.has_grouped = GROUPED in self._functions
        for name, function in self._functions.items():
            function.argtypes = PROTOTYPES[name]
        self._handle = c_void_p()
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasSetStream_v2", self._handle, current_stream().ptr)
        self._call("cublasSetMathMode", self._handle, DISALLOW_REDUCED_PRECISION_REDUCTION)
        self._call("cublasSetWorkspace_v2", self._handle, address(workspace), workspace.nbytes)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            raise RuntimeError(f"{name} failed with cuBLAS status {status}")

    def _arguments(
        self, a: Matrix, b: Matrix, out: Matrix, sizes: tuple[int, int, int], scale: float, accumulate: bool
    ) -> tuple[tuple[object, ...], ...]:
        """Read column-major, each matrix is its transpose, so cuBLAS is asked for b.T @ a.T."""
        rows, inner, columns = sizes
        return (
            (self._handle, b.transposed, a.transposed, columns, rows, inner, byref(c_float(scale))),
            (b.start, DATA_TYPES[b.dtype], b.pitch),
            (a.start, DATA_TYPES[a.dtype], a.pitch),
            (byref(c_float(accumulate)), out.start, DATA_TYPES[out.dtype], out.pitch),
        )

    def product(
        self,
        a: Matrix,
        b: Matrix,
        out: Matrix,
        sizes: tuple[int, int, int],
        scale: float = 1.0,
        accumulate: bool = False,
        batch: int = 1,
        rough: bool = False,
    ) -> None:
        """out (+)= scale * a @ b, where `sizes` are the rows, the inner size and the columns."""
        start, left, right, result = self._arguments(a, b, out, sizes, scale, accumulate)
        compute = COMPUTE_32F_FAST_TF32 if rough else COMPUTE_32F
        if batch == 1:
            self._call("cublasGemmEx", *start, *left, *right, *result, compute, GEMM_DEFAULT)
        else:
            operands = *left, b.step, *right, a.step, *result, out.step
            self._call("cublasGemmStridedBatchedEx", *start, *operands, batch, compute, GEMM_DEFAULT)

    def batched_products(
        self, a: Matrix, b: Matrix, out: Matrix, sizes: tuple[int, int, int], scale: float, batch: int
    ) -> None:
        """`product`, accumulating. Each matrix's `start` is that of a table of addresses on the device."""
        start, left, right, result = self._arguments(a, b, out, sizes, scale, True)
        self._call("cublasGemmBatchedEx", *start, *left, *right, *result, batch, COMPUTE_32F, GEMM_DEFAULT)

    def grouped_products(
        self, a: Matrix, b: Matrix, out: Matrix, sizes: tuple[NDArray[np.int64], int, int], scale: float,
        accumulate: bool,
    ) -> None:  # fmt: skip
        """Likewise from tables, with a number of rows for each product. All three have one type."""
        rows, inner, columns = sizes
        fields = b.transposed, a.transposed, columns, rows, inner, b.pitch, a.pitch, out.pitch, 1
        integers = np.array(np.broadcast_arrays(*fields), np.int32)
        factors = np.array([[scale], [accumulate]], np.float32).repeat(len(rows), axis=1)
        *shapes, b_pitches, a_pitches, out_pitches, ones = (field.ctypes.data for field in integers)
        (alpha, beta), kind = (field.ctypes.data for field in factors), DATA_TYPES[a.dtype]
        operands = b.start, kind, b_pitches, a.start, kind, a_pitches, beta, out.start, kind, out_pitches
        self._call(GROUPED, self._handle, *shapes, alpha, *operands, len(rows), ones, COMPUTE_32F)

    def batched_matmul(
        self, a: Array, b: Array, out: Array, scale: float = 1.0, accumulate: bool = False, symmetric: bool = False,
        rough: bool = False,
    ) -> None:  # fmt: skip
        """cuBLAS has no symmetric product for 16 bits, or for batches."""
        if out.size:
            left, right, result = (Matrix.of(x[0])._replace(step=x[0].size) for x in (a, b, out))
            self.product(left, right, result, (*a.shape[1:], b.shape[2]), scale, accumulate, len(out), rough)

    def matmul(self, a: Array, b: Array, out: Array, scale: float = 1.0, accumulate: bool = False) -> None:
        (rows, inner), columns = a.shape, b.shape[1]
        if 0 in (rows, inner, columns):
            if out.size and not accumulate:
                out.fill(0)
            return
        left, right, result = Matrix.of(a), Matrix.of(b), Matrix.of(out)
        if edge := _aligned_part(result, columns):
            for part in (slice(edge), slice(edge, None)):
                self.matmul(a, b[:, part], out[:, part], scale, accumulate)
        elif left.transposed and (edge := _aligned_part(left, rows)):
            for part in (slice(edge), slice(edge, None)):
                self.matmul(a[part], b, out[part], scale, accumulate)
        elif not left.transposed and (edge := _aligned_part(left, inner)):
            # The few last terms go first, so that rounding their sum costs nothing.
            self.matmul(a[:, edge:], b[edge:], out, scale, accumulate)
            self.matmul(a[:, :edge], b[:edge], out, scale, True)
        else:
            self.product(left, right, result, (rows, inner, columns), scale, accumulate)


def _aligned_part(matrix: Matrix, width: int) -> int:
    """Where to cut long rows of an odd width within an aligned pitch, such as padded logits; 0 for other rows.

    cuBLAS's fastest kernels want the width aligned too.
    """
    if width > _LONG_ROW and width % VECTOR and matrix.aligned:
        return width - width % VECTOR
    return 0
