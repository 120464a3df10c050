"""The gated MLP, split by intermediate features."""

from dataclasses import dataclass

from hpcopt.backend.ops import Array
from hpcopt.layout.spans import Span, share
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.layers.bias import add_bias, bias_backward, column_biases, row_bias
from hpcopt.model.layers.linear import Linear, linear_needs, linear_tensors, name_parts
from hpcopt.model.layers.sublayer import Sublayer
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.weights import OpenParamGroup, carve


@dataclass(frozen=True)
class Mlp(Sublayer):
    inputs: tuple[str, ...]
    """The names of the gate and up projections, or of one that fuses them."""
    output: str
    bias: bool = False
    gelu: bool = False
    """Whether the gate opens by GELU's tanh form, rather than by SiLU."""
    width: int = 0
    """Its intermediate features; 0 is the model's."""
    tokenwise = True

    def _features(self, shard: Shard) -> tuple[int, Span]:
        width = self.width or shard.spec.intermediate
        return width, share(width, shard.count, shard.index)

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[FusedParamSpec]:
        hidden, inner = shard.spec.hidden, self._features(shard)
        gate_up = name_parts(self.inputs, (inner, inner))
        entries = linear_tensors(gate_up, "column", hidden, tuning, prefix)
        entries += linear_tensors({self.output: inner}, "row", hidden, tuning, prefix)
        if self.bias:
            entries += [
                *column_biases(gate_up, tuning, prefix),
                row_bias(self.output, hidden, tuning, prefix),
            ]
        return entries

    def needs(self, shard: Shard, tuning: Tuning) -> Needs:
        """SwiGLU's output is cheaper to redo than to keep."""
        inner, entries = self._features(shard)[1].size, self.tensors(shard, tuning)
        adapters = linear_needs(entries, gate_up_narrow=self.inputs[0], down_narrow=self.output)
        return Needs(
            {"gate_up": SavedSpec((2 * inner,))} | adapters.kept, {"model.inner": inner} | adapters.scratch
        )

    def needs_input(self, unit: OpenParamGroup) -> bool:
        return Linear.needs_input(unit, self.inputs[0])

    @staticmethod
    def _inner(ctx: Context, gate_up: Array) -> Array:
        return carve(ctx.arrays["model.inner"], len(gate_up), gate_up.shape[1] // 2)

    def _activate(self, ctx: Context, saved: Saved, inner: Array) -> None:
        ctx.ops.swiglu(saved["gate_up"], inner, self.gelu)

    def _activate_backward(self, ctx: Context, saved: Saved, d_inner: Array) -> None:
        ctx.ops.swiglu_backward(d_inner, saved["gate_up"], self.gelu)

    def forward_inner(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved
    ) -> None:
        gate_up = saved["gate_up"]
        ctx.linear.forward(unit, self.inputs[0], batch, x, gate_up, saved.get("gate_up_narrow"))
        add_bias(ctx, unit, self.inputs[0], gate_up)
        if "down_narrow" in saved:
            self._activate(ctx, saved, inner := self._inner(ctx, gate_up))
            ctx.linear.forward_inner(unit, self.output, batch, inner, saved["down_narrow"])

    def forward_output(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved, out: Array
    ) -> None:
        inner = self._inner(ctx, saved["gate_up"])
        if "down_narrow" not in saved:
            self._activate(ctx, saved, inner)
        ctx.linear.forward_output(unit, self.output, inner, out, saved.get("down_narrow"))
        add_bias(ctx, unit, self.output, out)

    def _output_backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, d_out: Array, saved: Saved
    ) -> None:
        """Leaves the gradient of the gate and up projections' output in its place."""
        gate_up = saved["gate_up"]
        inner = self._inner(ctx, gate_up)
        if ctx.linear.needs_input(unit, self.output):
            self._activate(ctx, saved, inner)
        bias_backward(ctx, unit, self.output, d_out)
        ctx.linear.backward(unit, self.output, batch, inner, d_out, inner, saved.get("down_narrow"))
        self._activate_backward(ctx, saved, inner)
        bias_backward(ctx, unit, self.inputs[0], gate_up)

    def backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, d_out: Array, saved: Saved
    ) -> None:
        self._output_backward(ctx, unit, batch, d_out, saved)
        ctx.backward_to_stream(unit, self.inputs[0], batch, x, saved["gate_up"], saved.get("gate_up_narrow"))
