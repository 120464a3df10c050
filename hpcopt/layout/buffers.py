"""Buffers as plain data, so that the trainer allocates the very list that a plan adds up."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import ml_dtypes
import numpy as np

from hpcopt.integers import ceil_div

DType = np.dtype[Any]
FP32: DType = np.dtype(np.float32)
FP64: DType = np.dtype(np.float64)
FP16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
BYTE: DType = np.dtype(np.uint8)
PRECISIONS = {"fp32": FP32, "bf16": BF16, "fp16": FP16}

Place = Literal["device", "host", "file", "mpi"]
"""`host` is pinned beside a GPU; `mpi` is host memory that the MPI library allocates."""

Category = Literal["weights", "gradients", "optimizer", "strategy", "activations", "scratch", "communication"]

ALIGNMENT = 256
LEARNING, SAMPLING, TEACHING = _PASSES = "learning", "sampling", "teaching"
"""These phases share memory only with each other, since the others occur within them."""


@dataclass(frozen=True)
class Buffer:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    category: Category
    place: Place = "device"
    phase: str | None = None
    """Buffers of different phases are never alive together and share memory. None lives all run."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Arrangement:
    """Where each buffer starts within the one block of its place."""

    offsets: dict[str, int]
    totals: dict[Place, int]


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def tier_of(buffer: Buffer) -> int:
    """Only phases of one tier share memory."""
    return 0 if buffer.phase is None else 1 if buffer.phase in _PASSES else 2


def arrange(buffers: Iterable[Buffer]) -> Arrangement:
    offsets: dict[str, int] = {}
    ends: dict[tuple[Place, str | None], int] = {}
    totals: dict[Place, int] = {}
    for _, tier in groupby(sorted(buffers, key=tier_of), tier_of):
        floors = dict(totals)
        for buffer in tier:
            assert buffer.name not in offsets, f"{buffer.name} is declared twice"
            start = offsets[buffer.name] = ends.get((buffer.place, buffer.phase), floors.get(buffer.place, 0))
            end = ends[buffer.place, buffer.phase] = start + round_up(buffer.nbytes, ALIGNMENT)
            totals[buffer.place] = max(totals.get(buffer.place, 0), end)
    return Arrangement(offsets, totals)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
