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


def advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of a group. Equal rewards give exactly 0, whatever their mean rounds to."""
    spread = rewards - rewards[0]
    return np.asarray((spread - spread.mean()) / (spread.std(ddof=1) + 1e-4))


class Grpo(Weighted):
    """The loss is -advantage x log p, averaged over all answers' tokens. Other sequences get their cross-entropy."""

    metrics: ClassVar = {
        "reward_sum": "reward",
        "std_sum": "reward_std",
        "length_sum": "completion_tokens",
        "answers": "answers",
    }
    _idle = 0

    def count(self, batch: MicroBatch) -> int:
        sampled = [each.completion_tokens for each in batch.sequences if isinstance(each, Rollouts)]
        return sum(sampled) if sampled else len(batch.targets)

    def means(self, sums: Mapping[str, float], count: int) -> dict[str, float]:
        return super().means(sums, round(sums["answers"])) | {"answers": round(sums["answers"])}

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
        by_token = np.concatenate([g.advantages for g in groups]) if groups else np.ones(len(batch.targets))
        weights, temperature = self._on_device(ctx, by_token), self.settings.temperature if groups else 1.0
        for rows in logits.chunks:
            values, stats = logits.forward(rows, temperature)
            self._loss -= by_token[rows] @ self._log_p(stats)
            if scale is not None:
                gradient = scale / temperature, loss, logits.cap / temperature, 0.0, weights[rows]
                ctx.ops.cross_entropy(values, batch.targets[rows], ctx.first_token, stats, *gradient)
                logits.backward(rows, values)
