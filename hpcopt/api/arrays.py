"""A user's arrays, and their places in one flat range."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import numpy as np

from hpcopt.backend.ops import Array
from hpcopt.backend.reference.common import store
from hpcopt.errors import InputError
from hpcopt.layout.buffers import FP32, FP64, PRECISIONS, DType
from hpcopt.layout.spans import Span

_FLOATS = (FP64, *PRECISIONS.values())


def _library(array: Any) -> ModuleType | None:
    # Whoever holds a CuPy array has imported CuPy.
    libraries = filter(None, (np, sys.modules.get("cupy")))
    return next((library for library in libraries if isinstance(array, library.ndarray)), None)


def listed(arrays: Any, what: str) -> list[Any]:
    if _library(arrays) or isinstance(arrays, dict | str) or not isinstance(arrays, Iterable):
        raise InputError(f"The {what} are of type {type(arrays).__name__}. Give a list of arrays.")
    return list(arrays)


def _extent(array: Array) -> Span:
    """The addresses between its first and last byte."""
    start = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    back, ahead = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches)
    return Span(start + back, start + ahead + array.dtype.itemsize)


@dataclass(frozen=True)
class FlatSpec:
    """What all of a replica's flat arrays are like."""

    size: int
    dtype: DType
    xp: ModuleType = np
    gpu: int | None = None


class Parameters:
    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = arrays
        self.xp = (_library(arrays[0]) if arrays else None) or np
        for number, array in enumerate(arrays):
            self._check(array, f"Parameter {number}")
            if not getattr(array.flags, "writeable", True):
                raise InputError(f"Parameter {number} is read-only, and steps work in place. Give a copy.")
        self._check_apart()
        edges = list(accumulate((array.size for array in arrays), initial=0))
        self.spans = [Span(*ends) for ends in pairwise(edges)]
        if not edges[-1]:
            raise InputError("The parameters hold no value. Give the arrays that are to be trained.")
        dtype = FP64 if any(array.dtype == FP64 for array in arrays) else FP32
        self.spec = FlatSpec(edges[-1], dtype, self.xp, None if self.xp is np else arrays[0].device.id)

    def _check(self, array: Any, name: str) -> None:
        if _library(array) is not self.xp:
            raise InputError(
                f"{name} is a {type(array).__module__}.{type(array).__name__}. "
                "Give arrays that are all NumPy's or all CuPy's."
            )
        if array.dtype not in _FLOATS:
            raise InputError(f"{name} holds {array.dtype}. Give float64, float32, bfloat16 or float16.")

    def _check_apart(self) -> None:
        reaching: list[tuple[int, int]] = []
        for (start, stop), number in sorted((_extent(a), n) for n, a in enumerate(self.arrays) if a.size):
            reaching = [(end, other) for end, other in reaching if end > start]
            for _, other in reaching:
                if self.xp.shares_memory(self.arrays[other], self.arrays[number]):
                    raise InputError(
                        f"An array is listed twice: parameters {other} and {number} share memory. "
                        "List a tied parameter once, and add up its gradients."
                    )
            reaching.append((stop, number))

    def views(self, flat: Array) -> list[Array]:
        return [flat[span.slice].reshape(a.shape) for span, a in zip(self.spans, self.arrays, strict=True)]

    def read(self, master: Array) -> None:
        """Takes over what the user changed. Elsewhere a narrower array leaves the master's digits alone."""
        for array, view in zip(self.arrays, self.views(master), strict=True):
            if array.dtype == master.dtype:
                view[...] = array
            else:
                view[...] = self.xp.where(view.astype(array.dtype) == array, view, array.astype(view.dtype))

    def write(self, master: Array) -> None:
        for array, view in zip(self.arrays, self.views(master), strict=True):
            store(array, view)

    def read_gradients(self, gradients: Iterable[Array], flat: Array) -> None:
        given, views = listed(gradients, "gradients"), self.views(flat)
        if len(given) != len(views):
            raise InputError(
                f"There are {len(given)} gradients for {len(views)} parameters. Give one for each, in their order."
            )
        for number, (gradient, view) in enumerate(zip(given, views, strict=True)):
            gradient = np.asarray(gradient) if isinstance(gradient, np.generic) else gradient
            self._check(gradient, f"Gradient {number}")
            if gradient.shape != view.shape:
                raise InputError(
                    f"Gradient {number} has shape {gradient.shape}, and its parameter {view.shape}. "
                    "Give the gradients in the parameters' order."
                )
            store(view, gradient)
