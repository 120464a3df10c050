"""Direct preference optimisation (Rafailov et al. 2023), with the reference's log-probabilities given."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from hpcopt.backend.ops import Array
from hpcopt.layout.batch import NO_TARGET, TokenSequence
from hpcopt.layout.spans import Span
from hpcopt.model.context import Context
from hpcopt.model.layers.head import Logits
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.objectives.weighted import Weighted

_MOST_LOST_NATS = 10.0
"""By which the chosen answers may become less likely before that is worth a warning."""


class Dpo(Weighted):
    """A pair's margin is beta ((chosen - its reference) - (rejected - its reference)), in log-probabilities, and
    its loss is -log sigmoid(margin). Pairs that have no reference yet are only scored."""

    metrics: ClassVar = {
        "wins": "reward_accuracy",
        "margin_sum": "reward_margin",
        "chosen_sum": "chosen_reward",
        "rejected_sum": "rejected_reward",
    }
    reference_width = 2

    def count(self, batch: MicroBatch) -> int:
        return len(batch.sequences) if self.cp.rank == 0 else 0

    def concern(self, line: Mapping[str, Any]) -> str | None:
        lost = -(line.get("eval_chosen_reward") or line["chosen_reward"] or 0.0) / self.settings.dpo_beta
        if lost < _MOST_LOST_NATS:
            return None
        return (
            f"The chosen answers' log-probability has fallen by {lost:.0f}, so the model may be getting worse while "
            "its accuracy rises. Try --dpo-sft-weight 1, or a lower --learning-rate."
        )

    def compute(
        self, ctx: Context, logits: Logits, batch: MicroBatch, loss: Array, scale: float | None
    ) -> None:
        answers = _answers(batch)
        by_token = np.zeros(len(batch.targets))
        for rows in logits.chunks:
            values, stats = logits.forward(rows)
            by_token[rows] = self._log_p(stats)
        sums = self.cp.sum([by_token[answer.slice].sum() for answer in answers])
        log_p = sums.astype(np.float32).reshape(-1, 2)
        if any(pair.reference is None for pair in batch.sequences):
            self.scores.append(log_p)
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

    def _weigh(self, log_p: Array, pairs: Sequence[TokenSequence]) -> Array:
        """Returns the loss's derivative by each answer's cross-entropy."""
        beta, references = self.settings.dpo_beta, np.array([pair.reference for pair in pairs]).reshape(-1, 2)
        lengths = [np.count_nonzero(pair.targets[: pair.edges[1]] != NO_TARGET) for pair in pairs]
        imitation = self.settings.dpo_sft_weight / np.maximum(1, lengths)
        with np.errstate(invalid="ignore"):
            gains = (log_p - references).astype(np.float64)
            margins = beta * (gains[:, 0] - gains[:, 1])
            if self.cp.rank == 0:  # The others have the same pairs.
                self._loss += np.logaddexp(0, -margins).sum() - imitation @ log_p[:, 0]
                self.sums["wins"] += (margins > 0).sum()
                self.sums["margin_sum"] += margins.sum()
                self.sums["chosen_sum"] += beta * gains[:, 0].sum()
                self.sums["rejected_sum"] += beta * gains[:, 1].sum()
            pull = beta * np.exp(-np.logaddexp(0, margins))
            return np.stack([pull + imitation, -pull], axis=1).ravel()


def _answers(batch: MicroBatch) -> list[Span]:
    """Where each example's targets stand among those that this rank holds."""
    counts = [
        np.count_nonzero(pair.targets[start:stop] != NO_TARGET)
        for pair in batch.sequences
        for start, stop in pairwise(pair.edges)
    ]
    edges = np.clip(np.cumsum([0, *counts]) - batch.first_target, 0, len(batch.targets))
    return [Span(*ends) for ends in pairwise(edges.tolist())]
