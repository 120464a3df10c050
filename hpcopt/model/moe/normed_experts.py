"""Gemma 4's experts, which read the residual stream through one norm and are routed through another."""

from dataclasses import dataclass

from hpcopt.backend.ops import Array
from hpcopt.layout.spans import Span
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tensor, Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.moe.experts import Experts
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.weights import OpenParamGroup, carve

_NORMED = "experts.normed"


@dataclass(frozen=True, kw_only=True)
class NormedExperts(Experts):
    gains: tuple[str, str]
    """The names of the router's and the experts'."""
    norm_eps: float

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[FusedParamSpec]:
        hidden = shard.spec.hidden
        gains = {name: Tensor(prefix + name, (hidden,), (Span(0, hidden),), "ones") for name in self.gains}
        own = [FusedParamSpec(name, (x,), "replicated", tuning.base_role) for name, x in gains.items()]
        return super().tensors(shard, tuning, prefix) + own

    def needs(self, shard: Shard, tuning: Tuning) -> Needs:
        needs, rstd = super().needs(shard, tuning), SavedSpec((), fp32=True)
        return Needs(needs.kept | {"stream_rstd": rstd}, {**needs.scratch, _NORMED: 3 * shard.spec.hidden})

    def _inputs(self, ctx: Context, unit: OpenParamGroup, x: Array, saved: Saved) -> tuple[Array, Array]:
        to_router, to_experts = carve(ctx.arrays[_NORMED], 2, *x.shape)
        for name, out in zip(self.gains, (to_router, to_experts), strict=True):
            ctx.ops.rmsnorm(x, None, unit.weight(name), self.norm_eps, x, out, saved["stream_rstd"])
        return to_router, to_experts

    def _inputs_backward(self, ctx: Context, unit: OpenParamGroup, x: Array, saved: Saved) -> None:
        *d_normed, d_x = carve(ctx.arrays[_NORMED], 3, *x.shape)
        ctx.ops.fill_zero(d_x)
        for name, d_out in zip(self.gains, d_normed, strict=True):
            ctx.ops.rmsnorm_backward(
                d_out, x, unit.weight(name), saved["stream_rstd"], d_x, unit.gradient(name)
            )
        ctx.ops.combine(x, 1.0, d_x)
