"""cuBLAS as its manual defines it: column-major matrices at raw addresses."""

import ctypes
import functools
import os
import traceback

import ml_dtypes
import numpy as np

import card
from card import build

TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}
INVALID_VALUE = 7
handles = {}


def create(out):
    handles[len(handles) + 1] = {"stream": 0}
    ctypes.c_void_p.from_address(out).value = len(handles)


def set_stream(handle, stream):
    handles[handle]["stream"] = stream
    handles[handle].pop("workspace", None)  # The manual says that it resets this.


def set_math_mode(handle, mode):
    handles[handle]["mode"] = mode


def set_workspace(handle, start, nbytes):
    assert start % 256 == 0
    handles[handle]["workspace"] = card.view(start, (nbytes,))[:4096]


def _matrices(batch, rows, columns, transposed, start, kind, leading, stride):
    if transposed:
        return _matrices(batch, columns, rows, 0, start, kind, leading, stride).swapaxes(1, 2)
    assert leading >= max(1, rows), "a leading dimension is too small"
    return card.view(start, (batch, rows, columns), TYPES[kind], (stride, 1, leading))


def _product(handle, transa, transb, m, n, k, alpha, beta, batch, compute_type, algorithm, *operands):
    assert handles[handle]["mode"] == 16, "reductions must stay in fp32"
    assert compute_type in (68, 77) and algorithm == -1 and {transa, transb} <= {0, 1}
    a = _matrices(batch, m, k, transa, *operands[:4])
    b = _matrices(batch, k, n, transb, *operands[4:8])
    c = _matrices(batch, m, n, 0, *operands[8:])
    assert a.dtype == b.dtype and c.dtype in (a.dtype, np.float32), "cuBLAS has no such mix of types"
    assert compute_type == 68 or a.dtype == np.float32, "only fp32 is rounded to TF32"
    assert not np.shares_memory(c, a) and not np.shares_memory(c, b), "the result overlaps an operand"
    assert batch == 1 or not np.shares_memory(c[0], c[1]), "the results overlap"
    workspace = handles[handle]["workspace"]

    def work():
        product = alpha * (a.astype(np.float32) @ b.astype(np.float32))
        c[...] = product + beta * c.astype(np.float32) if beta else product
        workspace.fill(0xFF)

    return work


def _host(start, count, kind):
    assert not card.device.find(start, 1), "device memory was passed as the host's"
    return (kind * count).from_address(start)[:]


def gemm(handle, transa, transb, m, n, k, alpha, beta, batch, *rest):
    (alpha,), (beta,) = (_host(scalar, 1, ctypes.c_float) for scalar in (alpha, beta))
    work = _product(handle, transa, transb, m, n, k, alpha, beta, batch, *rest)
    card.queues[handles[handle]["stream"]].add(work, "cublas", batch)


def _from_tables(handle, problems, compute_type, tables, kinds):
    """The addresses lie on the device, and are read only when the work runs."""
    tables = [card.view(table, (len(problems),), np.int64) for table in tables]

    def work():
        assert len(set(tables[2].tolist())) == len(problems), "the results overlap"
        for (shape, leading), *starts in zip(problems, *(table.tolist() for table in tables), strict=True):
            needed = 16 if shape[4] % 8 == 0 else 4 if shape[4] % 2 == 0 else 2
            assert kinds[0] == 0 or not any(start % needed for start in starts), "misaligned address"
            operands = [word for each in zip(starts, kinds, leading, (0, 0, 0), strict=True) for word in each]
            _product(handle, *shape, 1, compute_type, -1, *operands)()

    card.queues[handles[handle]["stream"]].add(work, "cublas", len(problems))


def batched(handle, transa, transb, m, n, k, alpha, beta, batch, compute_type, algorithm, *operands):
    assert algorithm == -1
    factors = [_host(scalar, 1, ctypes.c_float)[0] for scalar in (alpha, beta)]
    problem = (transa, transb, m, n, k, *factors), operands[2::3]
    _from_tables(handle, [problem] * batch, compute_type, operands[::3], operands[1::3])


def grouped(handle, transa, transb, m, n, k, alpha, beta, count, sizes, compute_type, *operands):
    assert len(set(operands[1::3])) == 1, "the grouped call has no mix of types"
    shapes = [_host(each, count, ctypes.c_int) for each in (transa, transb, m, n, k)]
    shapes += [_host(each, count, ctypes.c_float) for each in (alpha, beta)]
    leading = [_host(each, count, ctypes.c_int) for each in operands[2::3]]
    groups = zip(zip(*shapes, strict=True), zip(*leading, strict=True), strict=True)
    sizes = _host(sizes, count, ctypes.c_int)
    problems = [problem for problem, size in zip(groups, sizes, strict=True) for _ in range(size)]
    _from_tables(handle, problems, compute_type, operands[::3], operands[1::3])


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_longlong), ctypes.c_int)
def _handler(name, words, count):
    try:
        globals()[name.decode()](*words[:count])
    except Exception:
        traceback.print_exc()
        return INVALID_VALUE
    return 0


def path():
    """STANDIN_MISSING=grouped gives a library from before 12.5."""
    return _library("grouped" not in os.environ.get("STANDIN_MISSING", ""))


@functools.cache
def _library(grouped):
    text = f"#define GROUPED {int(grouped)}\n" + (build.HERE / "cublas.cpp").read_text()
    built = str(build.library(text, f"libstandin_cublas{int(grouped)}.so"))
    ctypes.CDLL(built).set_handler(_handler)
    return built
