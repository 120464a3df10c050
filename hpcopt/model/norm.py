"""The RMSNorm through which a sublayer or the head reads the residual stream."""

from dataclasses import dataclass

from hpcopt.backend.ops import Array
from hpcopt.layout.spans import Span
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import BlockSpec, Tensor, Tuning
from hpcopt.model.context import Context
from hpcopt.model.counts import Cost, Kept
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.weights import OpenUnit


def norm_weights(names: tuple[str, ...], size: int, tuning: Tuning, prefix: str) -> BlockSpec:
    tensors = [Tensor(f"{prefix}{name}.weight", (size,), (Span(0, size),), "ones") for name in names]
    return BlockSpec(names[0], tuple(tensors), "replicated", tuning.base_role)


@dataclass(frozen=True)
class Norm:
    name: str
    norm_eps: float

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> BlockSpec:
        return norm_weights((self.name,), shard.spec.hidden, tuning, prefix)

    def kept(self, shard: Shard) -> tuple[Kept, Kept]:
        """`total` and `rstd`. The output is cheaper to redo."""
        return Kept((shard.spec.hidden,), own_rows=True), Kept((), fp32=True, own_rows=True)

    def cost(self, backward: bool) -> Cost:
        return Cost(stream_passes=6 if backward else 4, calls=1)

    def forward(
        self,
        on: Context,
        unit: OpenUnit,
        batch: MicroBatch,
        x: Array,
        delta: Array | None,
        total: Array,
        rstd: Array,
    ) -> Array:
        """Stores x + delta in `total`, and returns its norm for all rows."""
        on.ops.rmsnorm(x, delta, unit.weight(self.name), self.norm_eps, total, on.stream.own(batch), rstd)
        return on.stream.enter(batch)

    def backward(self, on: Context, unit: OpenUnit, batch: MicroBatch, total: Array, rstd: Array) -> None:
        """Takes the partial gradient of the output from the stream, and adds the input's to the residuals'."""
        stream = on.stream
        d_weight = unit.gradient(self.name) if stream.counts_own_rows else None
        d_out = stream.leave(batch)
        on.ops.rmsnorm_backward(
            d_out, total, unit.weight(self.name), rstd, stream.own_gradient(batch), d_weight
        )
