"""What the objectives share whose loss follows from the log-probabilities of whole answers."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hpcopt.backend.ops import Array
from hpcopt.layout.batch import NO_TARGET, TokenSequence
from hpcopt.layout.spans import Span
from hpcopt.model.context import Context
from hpcopt.model.layers.head import Logits
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.objectives.weighted import Weighted


class ByAnswer(Weighted):
    """Sequences that have no reference yet are only scored."""

    def count(self, batch: MicroBatch) -> int:
        return len(batch.sequences) if self.cp.rank == 0 else 0

    @abstractmethod
    def _weigh(self, log_p: Array, sequences: Sequence[TokenSequence], /) -> Array:
        """Adds to the loss and the sums, and returns the loss's derivative by each answer's cross-entropy."""

    def compute(
        self, ctx: Context, logits: Logits, batch: MicroBatch, loss: Array, scale: float | None
    ) -> None:
        answers = _answers(batch)
        by_token = np.zeros(len(batch.targets))
        for rows in logits.chunks:
            values, stats = logits.forward(rows)
            by_token[rows] = self._log_p(stats)
        sums = self.cp.sum([by_token[answer.slice].sum() for answer in answers])
        log_p = sums.astype(np.float32)
        if any(each.reference is None for each in batch.sequences):
            self.scores.append(log_p.reshape(len(batch.sequences), -1))
            return
        by_answer = self._weigh(log_p, batch.sequences)
        weights = self._on_device(ctx, by_answer.repeat([answer.size for answer in answers]))
        for rows in logits.chunks if scale is not None else ():
            if len(logits.chunks) > 1:
                values, stats = logits.forward(rows)
            ctx.ops.cross_entropy(
                values,
                batch.targets[rows],
                ctx.first_token,
                stats,
                scale,
                loss,
                logits.cap,
                0.0,
                weights[rows],
            )
            logits.backward(rows, values)


def _answers(batch: MicroBatch) -> list[Span]:
    """Where each example's targets stand among those that this rank holds."""
    counts = [
        np.count_nonzero(sequence.targets[start:stop] != NO_TARGET)
        for sequence in batch.sequences
        for start, stop in pairwise(sequence.edges)
    ]
    edges = np.clip(np.cumsum([0, *counts]) - batch.first_target, 0, len(batch.targets))
    return [Span(*ends) for ends in pairwise(edges.tolist())]
