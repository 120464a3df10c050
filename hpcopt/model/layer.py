"""A decoder layer: sublayers that each read the residual stream through a norm, and add to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from hpcopt.backend.ops import Array
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import BlockSpec, Tuning
from hpcopt.model.attention import Attention
from hpcopt.model.context import Context, Record
from hpcopt.model.counts import Cost, Needs, Shape, total
from hpcopt.model.linear import adapter_key
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.norm import Norm
from hpcopt.model.weights import OpenUnit


class Sublayer(Protocol):
    """It takes all rows of its input, and gives a partial result that the TP group sums."""

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the projections that read the input."""

    @property
    def output(self) -> str: ...

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[BlockSpec]: ...

    def needs(self, shard: Shard, tuning: Tuning) -> Needs: ...

    def cost(self, shard: Shard, tuning: Tuning, seq_len: int, backward: bool) -> Cost: ...

    def fill(self, on: Context, unit: OpenUnit, batch: MicroBatch, x: Array, record: Record) -> None:
        """Forward, as far as backward needs it."""

    def finish(self, on: Context, unit: OpenUnit, batch: MicroBatch, record: Record, out: Array) -> None:
        """The rest of forward."""

    def backward(
        self, on: Context, unit: OpenUnit, batch: MicroBatch, x: Array, d_out: Array, record: Record
    ) -> None:
        """Writes the gradient of `x` over it."""


@dataclass(frozen=True)
class Layer:
    prefix: str
    """Its tensors are named `<prefix>.<number>.<name>`."""
    branches: tuple[tuple[Norm, Sublayer], ...]

    @property
    def attentions(self) -> list[Attention]:
        return [sublayer for _, sublayer in self.branches if isinstance(sublayer, Attention)]

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(attention.window for attention in self.attentions)

    def tensors(self, shard: Shard, tuning: Tuning, number: int) -> list[BlockSpec]:
        prefix = f"{self.prefix}.{number}."
        entries = [norm.tensors(shard, tuning, prefix) for norm, _ in self.branches]
        for _, sublayer in self.branches:
            entries += sublayer.tensors(shard, tuning, prefix)
        return entries

    def needs(self, shard: Shard, tuning: Tuning) -> list[Needs]:
        """Of each branch."""
        found: list[Needs] = []
        for norm, sublayer in self.branches:
            needs, (residuals, rstd) = sublayer.needs(shard, tuning), norm.kept(shard)
            found.append(Needs({"input": residuals, "input_rstd": rstd} | needs.kept, needs.scratch))
        return found

    def cost(self, shard: Shard, tuning: Tuning, seq_len: int, backward: bool) -> Cost:
        summed = Cost(calls=1)
        return total(
            cost
            for norm, sublayer in self.branches
            for cost in (norm.cost(backward), sublayer.cost(shard, tuning, seq_len, backward), summed)
        )

    def left_out(self, shard: Shard, tuning: Tuning) -> Shape | None:
        """The matrix that `refill` does not multiply by. Its sum is left out too."""
        last = self.branches[-1][1]
        shapes = {entry.key: entry.shape for entry in last.tensors(shard, tuning)}
        return None if adapter_key(last.output) in shapes else shapes[last.output]

    def forward(
        self,
        on: Context,
        unit: OpenUnit,
        batch: MicroBatch,
        x: Array,
        delta: Array | None,
        records: Sequence[Record],
        refill: bool = False,
    ) -> tuple[Array, Array]:
        """Input and output are both a pair to be added, so that each sum is fused with the next norm.

        `refill` only fills the records, for a layer whose output is not needed again.
        """
        for (norm, sublayer), record in zip(self.branches, records, strict=True):
            normed = norm.forward(on, unit, batch, x, delta, record["input"], record["input_rstd"])
            sublayer.fill(on, unit, batch, normed, record)
            # An adapter on the last projection keeps an activation of its own.
            if refill and record is records[-1] and adapter_key(sublayer.output) not in unit.blocks:
                break
            sublayer.finish(on, unit, batch, record, normed)
            x, delta = record["input"], on.stream.leave(batch)
        return x, delta

    def backward(self, on: Context, unit: OpenUnit, batch: MicroBatch, records: Sequence[Record]) -> None:
        normed = on.stream.whole(batch)
        for (norm, sublayer), record in zip(self.branches[::-1], records[::-1], strict=True):
            x, rstd, d_out = record["input"], record["input_rstd"], on.stream.whole_gradient(batch)
            if on.linear.needs_input(unit, sublayer.inputs[0]):
                norm.forward(on, unit, batch, x, None, x, rstd)
            sublayer.backward(on, unit, batch, normed, d_out, record)
            norm.backward(on, unit, batch, x, rstd)
