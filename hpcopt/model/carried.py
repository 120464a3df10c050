"""What a layer reads of the embedding or of an earlier layer, beside the residual stream.

Each part is written once for a micro-batch and kept until its backward, so recomputation finds it there.
It passes through the pipeline with the stream, and its gradient passes back.
"""

from collections.abc import Mapping
from itertools import accumulate

from hpcopt.backend.ops import Array
from hpcopt.layout.buffers import Buffer
from hpcopt.layout.job import RankSpec
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.weights import carve

_VALUES, _GRADIENTS = "model.carried", "model.d_carried"


def declare_carried(part: RankSpec, width: int, backward: bool) -> list[Buffer]:
    size, dtype = part.job.micro_tokens * width, part.job.dtype
    values = Buffer(_VALUES, (part.slots, size), dtype, "activations")
    return [values, Buffer(_GRADIENTS, (size,), dtype, "scratch")][: 1 + backward] if width else []


class Carried:
    def __init__(self, widths: Mapping[str, int], arrays: Mapping[str, Array]) -> None:
        *starts, self._width = accumulate(widths.values(), initial=0)
        self._parts = dict(zip(widths, zip(starts, widths.values(), strict=True), strict=True))
        self._arrays = arrays

    def all_values(self, batch: MicroBatch) -> Array:
        """None where the model has none."""
        return self._arrays[_VALUES][batch.slot, : batch.size * self._width] if self._width else None

    def all_gradients(self, batch: MicroBatch) -> Array:
        return self._arrays[_GRADIENTS][: batch.size * self._width] if self._width else None

    def _part(self, flat: Array, batch: MicroBatch, name: str) -> Array:
        start, width = self._parts[name]
        return carve(flat, batch.size, width, after=batch.size * start)

    def values(self, batch: MicroBatch, name: str) -> Array:
        return self._part(self.all_values(batch), batch, name)

    def gradient(self, batch: MicroBatch, name: str) -> Array:
        """Each rank of a TP group has a part of it, which starts as zeros."""
        return self._part(self.all_gradients(batch), batch, name)
