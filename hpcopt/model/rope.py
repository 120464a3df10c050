"""The table of rotary angles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array


class Rope(NamedTuple):
    theta: float = 10000.0
    kind: str = "default"
    """`default`, `linear` or `llama3`."""
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_positions: int = 0


def _frequencies(rope: Rope, dim: int) -> NDArray[np.float32]:
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    frequencies = 1 / (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    if rope.kind == "linear":
        frequencies /= rope.factor
    elif rope.kind == "llama3":
        # Waves that turn often within the original context keep their rate; slow ones are stretched.
        turns = rope.original_positions * frequencies / (2 * np.pi)
        kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
        frequencies = (1 - kept) * frequencies / rope.factor + kept * frequencies
    return np.asarray(frequencies, np.float32)


def rope_table(rope: Rope, dim: int, positions: int) -> NDArray[np.float32]:
    """[positions, dim]: cosines, then sines. Angles are rounded to fp32, as when these models were trained."""
    angles = np.arange(positions, dtype=np.float32)[:, None] * _frequencies(rope, dim)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


def upload_rope_tables(ropes: Sequence[Rope], backend: Backend, memory: Array) -> dict[Rope, Array]:
    tables = dict(zip(ropes, memory.reshape(len(ropes), -1, memory.shape[1]), strict=True))
    for rope, table in tables.items():
        backend.upload(rope_table(rope, table.shape[1], len(table)), table).wait()
    return tables
