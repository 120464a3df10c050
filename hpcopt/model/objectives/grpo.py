"""Group relative policy optimisation (Shao et al. 2024), with one update for each batch of answers."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.ops import Array
from hpcopt.layout.batch import Rollouts
from hpcopt.model.context import Context
from hpcopt.model.layers.head import Logits
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.objectives.weighted import Weighted

_IDLE_STEPS = 10
_LARGEST_RATIO = 2.0


def advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of a group. Equal rewards give exactly 0, whatever their mean rounds to."""
    spread = rewards - rewards[0]
    return np.asarray((spread - spread.mean()) / (spread.std(ddof=1) + 1e-4)) if spread.any() else spread


class Grpo(Weighted):
    """A token costs -advantage x log p, times p over the sampler's p, and --kl-beta (e^d - d - 1), where
    d = log p_ref - log p. Other sequences get their cross-entropy."""

    metrics: ClassVar = {
        "reward_sum": "reward",
        "std_sum": "reward_std",
        "length_sum": "completion_tokens",
        "answers": "answers",
        "kl_sum": "kl",
    }
    _idle = 0

    def count(self, batch: MicroBatch) -> int:
        sampled = [each.completion_tokens for each in batch.sequences if isinstance(each, Rollouts)]
        return sum(sampled) if sampled else len(batch.targets)

    def means(self, sums: Mapping[str, float], count: int) -> dict[str, float]:
        means = super().means(sums, round(sums["answers"])) | {"answers": round(sums["answers"])}
        kl = sums["kl_sum"] / max(1, count)
        del means["kl"]
        return means | {"kl": kl} if self.settings.kl_beta else means

    def concern(self, line: Mapping[str, Any]) -> str | None:
        self._idle = 0 if line["reward_std"] else self._idle + 1
        if self._idle < _IDLE_STEPS or line["step"] > self._idle:
            return None
        return (
            "So far all answers to a prompt have had the same reward, which teaches nothing. Read rollouts.jsonl; "
            "try easier prompts, a reward with partial credit, or a higher --max-new-tokens."
        )

    def compute(
        self, ctx: Context, logits: Logits, batch: MicroBatch, loss: Array, scale: float | None
    ) -> None:
        groups = [each for each in batch.sequences if isinstance(each, Rollouts)]
        for group in groups:
            self.sums["reward_sum"] += group.rewards.sum()
            self.sums["std_sum"] += (group.rewards - group.rewards[0]).std(ddof=1) * len(group.rewards)
            self.sums["length_sum"] += group.completion_tokens
            self.sums["answers"] += len(group.rewards)
        advantage = np.concatenate([g.advantages for g in groups]) if groups else np.ones(len(batch.targets))
        sampled = np.concatenate([group.log_p for group in groups]) if groups else None
        beta, temperature = self.settings.kl_beta, self.settings.temperature if groups else 1.0
        for rows in logits.chunks:
            values, stats = logits.forward(rows, temperature)
            log_p, weights = self._log_p(stats), advantage[rows]
            if sampled is not None:  # Rounding, or an exchange in between, makes the two differ.
                weights = weights * np.exp(np.minimum(log_p - sampled[rows], np.log(_LARGEST_RATIO)))
            self._loss -= weights @ log_p
            if self.teacher_logits:
                with self.teacher_logits() as reference:
                    d = self._log_p(reference.forward(rows, temperature)[1]) - log_p
                kl, weights = (np.expm1(d) - d).sum(), weights + beta * np.expm1(d)
                self._loss += beta * kl
                self.sums["kl_sum"] += kl
            if scale is not None:
                gradient = (
                    scale / temperature,
                    loss,
                    logits.cap / temperature,
                    0.0,
                    self._on_device(ctx, weights),
                )
                ctx.ops.cross_entropy(values, batch.targets[rows], ctx.first_token, stats, *gradient)
                logits.backward(rows, values)
