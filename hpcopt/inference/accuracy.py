"""Counts the targets that are the model's likeliest token."""

import numpy as np

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array
from hpcopt.model.context import Context
from hpcopt.model.head import Logits
from hpcopt.model.micro_batch import MicroBatch


class TokenAccuracy:
    """An `Objective` for evaluation: the cross-entropy, which also counts."""

    backend: Backend
    """Set once the device is open."""

    def __init__(self) -> None:
        self.correct = 0
        """One rank of each replica counts, so the ranks' counts add up."""

    def __call__(
        self, on: Context, logits: Logits, batch: MicroBatch, loss: Array, scale: float | None
    ) -> None:
        assert scale is None
        tp = on.stream.tp
        for rows in logits.chunks:
            values, stats = logits.forward(rows)
            on.ops.cross_entropy(values, batch.targets[rows], on.first_token, stats, None, loss)
            on.ops.fill_zero(best := stats)  # They have served, and are of the right shape.
            on.ops.argmax(values, on.first_token, best[tp.rank])
            tp.all_reduce(best)
            if tp.rank == 0:
                peaks, tokens = self.backend.to_host(best).transpose(2, 0, 1)
                # Logits often tie in 16 bits. The first shard wins, as the first token does within one.
                likeliest = tokens[peaks.argmax(axis=0), np.arange(len(values))]
                self.correct += int((likeliest == self.backend.to_host(batch.targets[rows])).sum())
