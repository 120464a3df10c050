"""Distillation: the KL divergence between a teacher's next token and the student's (Agarwal et al. 2024)."""

from collections.abc import Mapping
from typing import ClassVar

from hpcopt.backend.ops import Array
from hpcopt.layout.batch import Rollouts
from hpcopt.model.context import Context
from hpcopt.model.layers.head import Logits
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.objectives.base import Objective
from hpcopt.model.objectives.weighted import WEIGHTS, Weighted


class Distill(Weighted):
    """KL(teacher || student) at the data's targets, over the tokens that both models have."""

    metrics: ClassVar = {"cross_entropy_sum": "cross_entropy"}

    def compute(
        self, ctx: Context, logits: Logits, batch: MicroBatch, loss: Array, scale: float | None
    ) -> None:
        assert self.teacher_logits
        shared, reverse = self.settings.facts.shared_vocab - ctx.first_token, self.settings.on_policy
        with self.teacher_logits() as teacher:
            for rows in logits.chunks:
                q, q_stats = teacher.forward(rows, columns=shared)
                whole, p_stats = logits.forward(rows, columns=shared)
                p, q, kl = whole[:, :shared], q[:, :shared], ctx.arrays[WEIGHTS][: len(q)]
                if reverse:
                    ctx.ops.kl_divergence(p, q, p_stats, q_stats, kl)
                else:
                    ctx.ops.kl_divergence(q, p, q_stats, p_stats, kl)
                    self.sums["cross_entropy_sum"] -= self._log_p(p_stats).sum()
                ctx.stream.tp.all_reduce(kl)
                self._loss += self.backend.to_host(kl).sum(dtype=float)
                if scale is not None:
                    ctx.ops.kl_gradient(
                        whole, q, p_stats, q_stats, kl if reverse else None, scale, logits.cap
                    )
                    logits.backward(rows, whole)


class OnPolicyDistill(Distill):
    """KL(student || teacher) along the student's own answers."""

    metrics: ClassVar = {"length_sum": "completion_tokens", "answers": "answers"}

    def means(self, sums: Mapping[str, float], count: int) -> dict[str, float]:
        return Objective.means(self, sums, round(sums["answers"])) | {"answers": round(sums["answers"])}

    def compute(
        self, ctx: Context, logits: Logits, batch: MicroBatch, loss: Array, scale: float | None
    ) -> None:
        for group in (each for each in batch.sequences if isinstance(each, Rollouts)):
            self.sums["length_sum"] += group.completion_tokens
            self.sums["answers"] += len(group.rewards)
        super().compute(ctx, logits, batch, loss, scale)
