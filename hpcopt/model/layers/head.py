"""The final norm and the output matrix, split by vocabulary, and the logits that objectives read."""

from collections.abc import Callable
from dataclasses import dataclass

from hpcopt.backend.ops import Array
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP32, Buffer, DType, round_up
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import share
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tuning
from hpcopt.model.context import Context
from hpcopt.model.layers.embedding import token_table
from hpcopt.model.layers.norm import Norm
from hpcopt.model.layers.table import TokenTable
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Shape
from hpcopt.model.stream import most_rows, tile_rows
from hpcopt.model.weights import OpenParamGroup, carve

# Enough rows that the head's matmuls run at full rate, and no more.
_LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 29}
# A GPU's fast kernels want rows that start on 16 bytes, which few vocabularies give.
_PITCH = {"cpu": 1, "cuda": 8}


def logit_rows(part: RankSpec) -> int:
    job = part.job
    most = max(1, _LOGITS_AT_ONCE[job.settings.device] // ceil_div(job.spec.vocab, job.grid.tp))
    if job.settings.offload_activations:
        most = min(most, ceil_div(tile_rows(part), 2))
    chunks = ceil_div(job.micro_tokens, most)
    return ceil_div(job.micro_tokens, chunks)


class Logits:
    """They exist only for rows that have a target, and for one of the `chunks` of those rows at a time."""

    def __init__(self, ctx: Context, unit: OpenParamGroup, head: "Head", x: Array, batch: MicroBatch) -> None:
        self._ctx, self._x, self._targets = ctx, x, batch.targets
        self._table = TokenTable(ctx, unit, head.name)
        self._width, self.cap = unit.blocks[head.name].shape[0], head.logit_cap
        """For `Ops.cross_entropy`, whose gradient must go back through it."""
        count = ceil_div(max(len(x), batch.most_targets), len(ctx.arrays["head.logits"]))
        self.chunks = [share(len(x), count, chunk).slice for chunk in range(count)]

    def forward(
        self, rows: slice, temperature: float = 1.0, columns: int | None = None
    ) -> tuple[Array, Array]:
        """This rank's logits, and every rank's `Ops.logit_stats` of its first `columns`."""
        ctx, tp, x = self._ctx, self._ctx.stream.tp, self._x[rows]
        padded = ctx.arrays["head.logits"][: len(x)]
        stats = carve(ctx.arrays["head.stats"], tp.size, len(x), 2)
        logits = padded[:, : self._width]
        self._table.logits(x, logits)
        if self.cap:
            ctx.ops.soft_cap(padded, self.cap)
        if temperature != 1:
            ctx.ops.combine(padded, 1 / temperature, padded)
        ctx.ops.fill_zero(stats)
        ctx.ops.logit_stats(logits[:, :columns], self._targets[rows], ctx.first_token, stats[tp.rank])
        tp.all_reduce(stats)
        return logits, stats

    def backward(self, rows: slice, d_logits: Array) -> None:
        """Writes the gradient of those rows' inputs over them, so their `forward` cannot follow."""
        self._table.logits_backward(self._x[rows], d_logits, last=rows is self.chunks[-1])


@dataclass(frozen=True)
class Head:
    name: str
    """The embedding's, where the two are tied."""
    norm: Norm
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    """Unless it is 0, a scaled logit x becomes cap * tanh(x / cap)."""

    def tensors(self, shard: Shard, tuning: Tuning) -> list[FusedParamSpec]:
        return [*token_table(self.name, shard, tuning), self.norm.tensors(shard, tuning)]

    def buffers(self, part: RankSpec) -> list[Buffer]:
        job, own, rows = part.job, most_rows(part), logit_rows(part)
        shapes: dict[str, tuple[Shape, DType]] = {
            "head.input": ((own, job.spec.hidden), job.dtype),
            "head.rstd": ((own,), FP32),
            "head.picked": ((job.micro_tokens, job.spec.hidden), job.dtype),
            "head.logits": ((rows, round_up(part.shard.vocab.size, _PITCH[job.settings.device])), job.dtype),
            "head.stats": ((job.grid.tp * rows * 2,), FP32),
        }
        return [Buffer(name, *shape, "activations", phase="head") for name, shape in shapes.items()]

    def _scaled(self, ctx: Context, x: Array) -> Array:
        """The head's input is scaled, which is far smaller than the logits."""
        if self.logit_scale != 1:
            ctx.ops.combine(x, self.logit_scale, x)
        return x

    def picked(self, ctx: Context, batch: MicroBatch) -> Array:
        """The last hidden states of the rows that have a target."""
        return ctx.arrays["head.picked"][: len(batch.targets)]

    def loss(
        self,
        ctx: Context,
        unit: OpenParamGroup,
        batch: MicroBatch,
        output: tuple[Array, Array],
        objective: Callable[[Context, Logits, MicroBatch, Array, float | None], None],
        loss: Array,
        scale: float | None,
    ) -> None:
        """Logits are not kept, so with a `scale` the head's backward follows at once."""
        ops, own = ctx.ops, batch.own_rows.size
        total, rstd = ctx.arrays["head.input"][:own], ctx.arrays["head.rstd"][:own]
        self.norm.forward(ctx, unit, batch, *output, total, rstd)
        normed = ctx.stream.gather(batch)
        picked = self.picked(ctx, batch)
        ops.gather_rows(normed, batch.target_rows, 0, picked)
        objective(ctx, Logits(ctx, unit, self, self._scaled(ctx, picked), batch), batch, loss, scale)
        if scale is not None:
            ops.fill_zero(normed)
            ops.scatter_rows(self._scaled(ctx, picked), batch.target_rows, normed)
            ops.fill_zero(d_residuals := ctx.stream.own_gradient(batch))
            self.norm.backward(ctx, unit, ctx.stream.reduce(batch), total, rstd, d_residuals)

    def last_logits(
        self,
        ctx: Context,
        unit: OpenParamGroup,
        batch: MicroBatch,
        output: tuple[Array, Array],
        rstd: Array,
        out: Array,
    ) -> None:
        self.norm.forward(ctx, unit, batch, *output, output[0], rstd)
        ctx.ops.matmul(ctx.stream.gather(batch)[-len(out) :], unit.weight(self.name).T, out, self.logit_scale)
        if self.logit_cap:
            ctx.ops.soft_cap(out, self.logit_cap)
