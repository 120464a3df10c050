"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024), for single answers that are marked good or bad."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, cast

import numpy as np

from hpcopt.backend.ops import Array
from hpcopt.layout.batch import MarkedAnswer, TokenSequence
from hpcopt.model.objectives.by_answer import ByAnswer


def _mismatched(answer: TokenSequence) -> TokenSequence:
    reference = None if answer.reference is None else answer.reference[1:]
    return replace(cast(MarkedAnswer, answer).mismatched, reference=reference)


class Kto(ByAnswer):
    """With r = log p - its reference, a good answer costs 1 - sigmoid(beta (r - z)), and a bad one
    1 - sigmoid(beta (z - r)). z is the mean r of the step's prompts with other answers, or 0 if that is more."""

    metrics: ClassVar = {
        "good": "good_answers",
        "good_sum": "chosen_reward",
        "bad_sum": "rejected_reward",
        "wins": "reward_accuracy",
        "kl_sum": "kl",
    }
    reference_width = 2
    views = (lambda answer: answer, _mismatched)
    baseline_view = 1

    def means(self, sums: Mapping[str, float], count: int) -> dict[str, float]:
        good = round(sums["good"])
        return super().means(sums, count) | {
            "good_answers": good,
            "chosen_reward": sums["good_sum"] / max(1, good),
            "rejected_reward": sums["bad_sum"] / max(1, count - good),
        }

    def _weigh(self, log_p: Array, answers: Sequence[TokenSequence]) -> Array:
        counts = self.cp.rank == 0  # The others have the same answers.
        gains = log_p.astype(np.float64) - [
            each.reference[0] for each in answers if each.reference is not None
        ]
        if not all(isinstance(each, MarkedAnswer) for each in answers):  # The pass for the baseline.
            self._loss += gains.sum() if counts else 0.0
            return gains
        good = np.array([cast(MarkedAnswer, each).is_good for each in answers], bool)
        beta, z = self.settings.dpo_beta, max(0.0, self.baseline)
        slopes = np.where(good, beta, -beta)
        with np.errstate(invalid="ignore"):  # An overflow in fp16 shows in the loss.
            losses = np.exp(-np.logaddexp(0, slopes * (gains - z)))
        if counts:
            self._loss += losses.sum()
            self.sums["good"] += good.sum()
            self.sums["good_sum"] += beta * gains[good].sum()
            self.sums["bad_sum"] += beta * gains[~good].sum()
            self.sums["wins"] += (losses < 0.5).sum()
            self.sums["kl_sum"] += z * len(answers)
        return slopes * losses * (1 - losses)
