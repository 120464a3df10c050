"""Direct preference optimisation (Rafailov et al. 2023), with the reference's log-probabilities given."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from hpcopt.backend.ops import Array
from hpcopt.layout.batch import NO_TARGET, TokenSequence
from hpcopt.model.objectives.by_answer import ByAnswer

_MOST_LOST_NATS = 10.0
"""By which the chosen answers may become less likely before that is worth a warning."""


class Dpo(ByAnswer):
    """A pair's margin is beta ((chosen - its reference) - (rejected - its reference)), in log-probabilities, and
    its loss is -log sigmoid(margin)."""

    metrics: ClassVar = {
        "wins": "reward_accuracy",
        "margin_sum": "reward_margin",
        "chosen_sum": "chosen_reward",
        "rejected_sum": "rejected_reward",
    }
    reference_width = 2

    def concern(self, line: Mapping[str, Any]) -> str | None:
        lost = -(line.get("eval_chosen_reward") or line["chosen_reward"] or 0.0) / self.settings.dpo_beta
        if lost < _MOST_LOST_NATS:
            return None
        return (
            f"The chosen answers' log-probability has fallen by {lost:.0f}, so the model may be getting worse while "
            "its accuracy rises. Try --dpo-sft-weight 1, or a lower --learning-rate."
        )

    def _weigh(self, log_p: Array, pairs: Sequence[TokenSequence]) -> Array:
        log_p = log_p.reshape(-1, 2)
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
