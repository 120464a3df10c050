"""The cross-entropy of the targets."""

from hpcopt.backend.ops import Array
from hpcopt.model.context import Context
from hpcopt.model.layers.head import Logits
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.objectives.base import Objective


class CrossEntropy(Objective):
    fits_graphs = True

    def compute(
        self, ctx: Context, logits: Logits, batch: MicroBatch, loss: Array, scale: float | None
    ) -> None:
        for rows in logits.chunks:
            values, stats = logits.forward(rows)
            ctx.ops.cross_entropy(
                values,
                batch.targets[rows],
                ctx.first_token,
                stats,
                scale,
                loss,
                logits.cap,
                self.settings.z_loss,
            )
            if scale is not None:
                logits.backward(rows, values)
