"""The table of rotary angles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.weights import carve


class Rope(NamedTuple):
    theta: float = 10000.0
    kind: str = "default"
    """`default`, `linear`, `llama3`, `yarn`, `longrope`, or `proportional`, whose slow waves stand still."""
    factor: float = 1.0
    slow_turns: float = 1.0
    fast_turns: float = 4.0
    """A wave that turns this often within the original context keeps its rate; a slow one is stretched."""
    original_positions: int = 0
    fraction: float = 1.0
    """Of a head's features that turn."""
    amplitude: float = 1.0
    truncate: bool = True
    """Whether YaRN's ramp starts and ends on whole features."""
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    """LongRoPE stretches each wave by these in a sequence that is longer than the original context."""
    features: int = 0
    """How many of a head's turn, in place of `fraction`."""
    growth: float = 0.0
    """Queries are multiplied by 1 + growth * log(1 + the whole original contexts before them)."""

    def width(self, head_dim: int) -> int:
        return self.features or (head_dim if self.kind == "proportional" else int(head_dim * self.fraction))

    @property
    def of_keys(self) -> "Rope":
        return self._replace(growth=0.0)


def _yarn_kept(rope: Rope, dim: int) -> NDArray[np.float32]:
    """Peng et al. 2023. The ramp is linear in the feature's number, as in the authors' code."""
    first, last = (
        dim * math.log(rope.original_positions / (2 * math.pi * turns)) / (2 * math.log(rope.theta))
        for turns in (rope.fast_turns, rope.slow_turns)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    ramp = (np.arange(dim // 2, dtype=np.float32) - first) / (last - first or 0.001)
    return np.asarray(1 - np.clip(ramp, 0, 1), np.float32)


def _frequencies(rope: Rope, dim: int, long: bool) -> NDArray[np.float32]:
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    periods = (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    if rope.kind == "longrope":
        periods *= np.array(rope.long_factors if long else rope.short_factors, np.float32)
    frequencies = 1 / periods
    if rope.kind == "proportional":
        frequencies[int(rope.fraction * dim // 2) :] = 0
    if rope.kind in ("linear", "proportional"):
        frequencies /= rope.factor
    elif rope.kind in ("llama3", "yarn"):
        if rope.kind == "yarn":
            kept = _yarn_kept(rope, dim)
        else:
            turns = rope.original_positions * frequencies / (2 * np.pi)
            kept = np.clip((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns), 0, 1)
        frequencies = (1 - kept) * frequencies / rope.factor + kept * frequencies
    return np.asarray(frequencies, np.float32)


def rope_table(rope: Rope, head_dim: int, positions: int, long: bool = False) -> NDArray[np.float32]:
    """[positions, width]: cosines, then sines. Angles are rounded to fp32, as when these models were trained."""
    angles = np.arange(positions, dtype=np.float32)[:, None] * _frequencies(rope, rope.width(head_dim), long)
    table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * rope.amplitude
    if rope.growth:
        table *= 1 + rope.growth * np.log1p(np.arange(positions) // rope.original_positions)[:, None]
    return np.asarray(table, np.float32)


def first_rope_row(spec: ModelSpec, length: Array) -> Array:
    """Of a sequence of that length. Under LongRoPE a table has the rows of short sequences, then of long ones."""
    return spec.short_positions * (length > spec.short_positions)


def upload_rope_tables(
    spec: ModelSpec, ropes: Sequence[tuple[Rope, int]], backend: Backend, memory: Array
) -> dict[tuple[Rope, int], Array]:
    """For each rule and head size. `memory` is [ropes, rows, the largest size]."""
    tables, rows = {}, memory.shape[1]
    for (rope, dim), room in zip(ropes, memory, strict=True):
        short = min(rows, spec.short_positions)
        table = np.concatenate([rope_table(rope, dim, short), rope_table(rope, dim, rows - short, True)])
        tables[rope, dim] = carve(room.reshape(-1), *table.shape)
        backend.upload(table, tables[rope, dim]).wait()
    return tables
