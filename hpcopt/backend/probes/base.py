"""What a case is, and the noise that it is made of."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.ops import (
    Heads,
)
from hpcopt.backend.workload import Workload
from hpcopt.layout.buffers import FP32, INT32, DType

Host = NDArray[Any]


@dataclass(frozen=True)
class Sizes:
    lengths: tuple[int, ...] = (19, 1, 4)
    """Of the examples, which make up the tokens."""
    hidden: int = 48
    width: int = 40
    """The MLP's width, the vocabulary, and the other side of each matrix."""
    windows: tuple[int, ...] = (0, 5)

    @classmethod
    def within(cls, workload: Workload, lengths: tuple[int, ...] = lengths) -> "Sizes":
        """Small sizes that the workload's scratch memory can hold."""
        fitted: list[int] = []
        for wanted in lengths:
            fitted.append(min(wanted, workload.seq_len, workload.tokens - sum(fitted)))
        return cls(tuple(filter(None, fitted)), min(workload.hidden, 256), windows=workload.windows)


@dataclass(frozen=True)
class ColumnSlice:
    """A column slice, or its transpose, to be taken once `base` is on the device. It may be a stack of matrices."""

    base: Host
    columns: slice
    transposed: bool = False


@dataclass(frozen=True)
class Case:
    """Calls, each an operation's name and then its arguments. An array named twice is one array."""

    calls: tuple[tuple[Any, ...], ...]
    private: Host | None = None
    """An array whose contents are the provider's own business."""
    rounds_midway: bool = False
    """Whether a provider may round intermediate values to the run's precision."""


def call(*name_and_arguments: Any) -> Case:
    return Case((name_and_arguments,))


class CaseMaker:
    """A subclass has a method for each group. Outputs start as noise, so that a missed or doubled write shows."""

    def __init__(self, dtype: DType, heads: Heads, sizes: Sizes, seed: int) -> None:
        self.dtype, self.heads, self.sizes = dtype, heads, sizes
        self.tokens, self.hidden, self.width = sum(sizes.lengths), sizes.hidden, sizes.width
        self.types = tuple(dict.fromkeys((dtype, FP32)))
        self.random = np.random.default_rng(seed)

    def noise(self, *shape: int, dtype: DType | None = None, spread: float = 1.0) -> Host:
        return (self.random.standard_normal(shape, np.float32) * spread).astype(dtype or self.dtype)

    def fp32(self, *shape: int) -> Host:
        return self.noise(*shape, dtype=FP32)

    def positive(self, *shape: int) -> Host:
        return self.random.uniform(0.5, 2, shape).astype(FP32)

    def indices(self, limit: int) -> Host:
        return self.random.integers(0, limit, self.tokens).astype(INT32)

    def rows(self) -> Host:
        return self.noise(self.tokens, self.hidden)

    def matrix(self, rows: int, columns: int, margin: int, flip: bool, dtype: DType) -> ColumnSlice:
        rows, columns = (columns, rows) if flip else (rows, columns)
        base = self.noise(rows, columns + 2 * margin, dtype=dtype)
        return ColumnSlice(base, slice(margin, margin + columns), flip)

    def qkv(self) -> Host:
        return self.noise(self.tokens, self.heads.width)
