"""Sources of weights that are made from other sources, a box at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hpcopt.engine.state import Source, Values, named_checksum, piece_elements
from hpcopt.hdf5.checksum import MODULUS
from hpcopt.layout.buffers import DType
from hpcopt.layout.spans import Box, Span, cut, runs_within, whole
from hpcopt.layout.tensors import TOKEN_ROWS, Tensor, TensorTable
from hpcopt.model.init.nf4 import quantise


def bands(shape: tuple[int, ...]) -> Iterator[Box]:
    """Cuts a whole tensor into boxes of whole rows and bounded size, in order."""
    rows, *rest = whole(shape)
    return ((band, *rest) for band in cut([rows], max(1, piece_elements() // math.prod(shape[1:]))))


def fingerprint_of(base: Source, table: TensorTable) -> str:
    """What a run with adapters records of its frozen weights."""
    frozen = (tensor for tensor in table.tensors.values() if not tensor.is_adapter)
    total = sum(named_checksum(t, base.read(t, box), box) for t in frozen for box in bands(t.shape))
    return f"{total % MODULUS:016x}"


class QuantisedBase:
    """The frozen weights as QLoRA computes with them: matrices through NF4, and all in the run's precision."""

    def __init__(self, base: Source, table: TensorTable, dtype: DType) -> None:
        self._base, self._dtype = base, dtype
        self._quantised = {t.name for block in table.blocks if block.role == "nf4" for t in block.tensors}

    def read(self, tensor: Tensor, box: Box) -> Values:
        if tensor.name in self._quantised:
            rows = self._base.read(tensor, (box[0], Span(0, tensor.shape[1])))
            values = quantise(rows).values()[:, box[1].slice]
        else:
            values = self._base.read(tensor, box)
        return np.ascontiguousarray(values if tensor.is_buffer else values.astype(self._dtype), np.float32)


@dataclass(frozen=True)
class Merged:
    """base + scale * B A, and trained rows in place of the base's."""

    base: Source
    adapters: Source
    table: TensorTable
    scale: float

    def read(self, tensor: Tensor, box: Box) -> Values:
        values, module = self.base.read(tensor, box), tensor.name.removesuffix(".weight")
        if rows := self.table.tensors.get(module + TOKEN_ROWS):
            for tokens, held in runs_within(rows.tokens, box[0]):
                values[tokens.shifted(-box[0].start).slice] = self.adapters.read(rows, (held, box[1]))
        a, b = (self.table.tensors.get(f"{module}.lora_{half}.weight") for half in "AB")
        if a is None or b is None:
            return values
        ranks = Span(0, a.shape[0])
        change = self.adapters.read(b, (box[0], ranks)) @ self.adapters.read(a, (ranks, box[1]))
        return values + np.float32(self.scale) * change
