"""The table of token vectors, split by vocabulary."""

from dataclasses import dataclass

from hpcopt.backend.ops import Array
from hpcopt.layout.buffers import Buffer
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import Span, whole
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import TOKEN_ROWS, FusedParamSpec, Tensor, Tuning
from hpcopt.model.context import Context
from hpcopt.model.layers.table import TokenTable
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.weights import OpenParamGroup


def token_table(name: str, shard: Shard, tuning: Tuning) -> list[FusedParamSpec]:
    """The table, then its trained rows if it is frozen. Every shard holds all of those, and uses its own."""
    spec = shard.spec
    tensor = Tensor(
        f"{name}.weight", (spec.vocab, spec.hidden), (shard.vocab, Span(0, spec.hidden)), "normal"
    )
    table, shape = (
        FusedParamSpec(name, (tensor,), "vocabulary", tuning.base_role),
        (len(tuning.tokens), spec.hidden),
    )
    if not tuning.tokens:
        return [table]
    rows = Tensor(name + TOKEN_ROWS, shape, whole(shape), "normal", tuning.tokens)
    return [table, FusedParamSpec(rows.name, (rows,), "replicated", "trained")]


@dataclass(frozen=True)
class Embedding:
    name: str
    scale: float = 1.0

    def tensors(self, shard: Shard, tuning: Tuning) -> list[FusedParamSpec]:
        return token_table(self.name, shard, tuning)

    def buffers(self, part: RankSpec) -> list[Buffer]:
        return []

    def _scaled(self, ctx: Context, x: Array) -> Array:
        if self.scale != 1:  # Gemma was trained with its scale rounded to the precision.
            ctx.ops.combine(x, float(ctx.dtype.type(self.scale)), x)
        return x

    def forward(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch) -> None:
        TokenTable(ctx, unit, self.name).look_up(batch.tokens, ctx.stream.whole(batch))
        self._scaled(ctx, ctx.stream.reduce(batch))

    def backward(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch) -> None:
        d_out = self._scaled(ctx, ctx.stream.whole_gradient(batch))
        TokenTable(ctx, unit, self.name).look_up_backward(batch.learning_tokens, d_out)
