"""What the objectives share whose gradient is that of a cross-entropy with a weight for each target."""

import numpy as np

from hpcopt.backend.ops import Array
from hpcopt.layout.buffers import FP32, Buffer
from hpcopt.layout.job import RankSpec
from hpcopt.model.context import Context
from hpcopt.model.objectives.base import Objective

WEIGHTS = "head.weights"


class Weighted(Objective):
    """The loss is summed on the host."""

    @classmethod
    def buffers(cls, part: RankSpec) -> list[Buffer]:
        weights = Buffer(WEIGHTS, (part.job.micro_tokens,), FP32, "activations", phase="head")
        return [weights] if part.table.head else []

    def begin(self) -> None:
        super().begin()
        self._loss = 0.0

    def loss_sum(self, on_device: float) -> float:
        return self._loss

    def _log_p(self, stats: Array) -> Array:
        """Of a chunk's targets, on the host."""
        totals, picked = self.backend.to_host(stats).astype(np.float64).transpose(2, 0, 1)
        with np.errstate(invalid="ignore"):  # An overflow in fp16 shows in the loss.
            return picked.sum(axis=0) - np.logaddexp.reduce(totals, axis=0)

    def _on_device(self, ctx: Context, weights: Array) -> Array:
        self.backend.upload(weights.astype(FP32), own := ctx.arrays[WEIGHTS][: len(weights)]).wait()
        return own
