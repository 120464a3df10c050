"""The MLP that every token passes through beside its picks."""

from dataclasses import dataclass

from hpcopt.backend.ops import Array, Glu
from hpcopt.layout.spans import whole
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tensor, Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.layers.mlp import Mlp
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.weights import OpenParamGroup, carve

_GATED = Glu(squashes_weights=True)


@dataclass(frozen=True)
class SharedExpert(Mlp):
    gate: str = ""
    """The name of a projection to one logit, whose sigmoid weighs the output."""

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[FusedParamSpec]:
        entries, shape = super().tensors(shard, tuning, prefix), (1, shard.spec.hidden)
        gate = Tensor(f"{prefix}{self.gate}.weight", shape, whole(shape), "normal")
        own = FusedParamSpec(self.gate, (gate,), "replicated", tuning.base_role)
        return [*entries, own] if self.gate else entries

    def needs(self, shard: Shard, tuning: Tuning) -> Needs:
        needs, logits = super().needs(shard, tuning), SavedSpec((1,), fp32=True)
        return Needs(needs.kept | {"shared_logits": logits}, needs.scratch) if self.gate else needs

    def _activate(self, ctx: Context, saved: Saved, inner: Array) -> None:
        if self.gate:
            ctx.ops.weighted_swiglu(saved["gate_up"], saved["shared_logits"].ravel(), inner, _GATED)
        else:
            super()._activate(ctx, saved, inner)

    def _activate_backward(self, ctx: Context, saved: Saved, d_inner: Array) -> None:
        if self.gate:
            ctx.ops.weighted_swiglu_backward(
                d_inner, saved["gate_up"], saved["shared_logits"].ravel(), _GATED
            )
        else:
            super()._activate_backward(ctx, saved, d_inner)

    def forward_inner(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved
    ) -> None:
        if self.gate:
            ctx.ops.matmul(x, unit.weight(self.gate).T, saved["shared_logits"])
        super().forward_inner(ctx, unit, batch, x, saved)

    def forward_output(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved, out: Array
    ) -> None:
        if "down_narrow" in saved:  # The other experts have run since `forward_inner` left this there.
            self._activate(ctx, saved, self._inner(ctx, saved["gate_up"]))
        super().forward_output(ctx, unit, batch, saved, out)

    def backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, d_out: Array, saved: Saved
    ) -> None:
        """The other experts add to the gradient of `x`, so its sum over the shards cannot start here."""
        self._output_backward(ctx, unit, batch, d_out, saved)
        d_logits = carve(ctx.arrays["model.inner"], len(x), 1)
        if self.gate:
            ctx.ops.combine(d_logits, 1.0, saved["shared_logits"])
            if (d_gate := unit.gradient(self.gate)) is not None:
                ctx.ops.matmul(d_logits.T, x, d_gate, 1.0, True)
        ctx.linear.backward(unit, self.inputs[0], batch, x, saved["gate_up"], x, saved.get("gate_up_narrow"))
        if self.gate:
            ctx.ops.matmul(d_logits, unit.weight(self.gate), x, 1.0, True)
