"""What picks each token's experts. Every shard routes all tokens."""

from dataclasses import dataclass, replace

from hpcopt.backend.ops import Array, Gating, Routing
from hpcopt.layout.buffers import INT32
from hpcopt.layout.spans import Span, whole
from hpcopt.layout.spec import MoeSpec, Shard
from hpcopt.layout.tensors import FusedParamSpec, Tensor, Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.weights import OpenParamGroup, carve

_BY_ROW = ("picks", "places", "pick_tokens", "pick_experts", "pick_weights")
_D_LOGITS = "experts.d_logits"


@dataclass(frozen=True)
class Router:
    name: str
    gating: Gating
    bias: str = ""
    """The name of a tensor. For a softmax it adds to the logits; for sigmoids it is a buffer that only steers."""
    logit_scale: float = 1.0
    expert_scales: str = ""
    """The name of a tensor that multiplies the weights of each expert's picks."""

    def tensors(self, shard: Shard, mixture: MoeSpec, tuning: Tuning, prefix: str) -> list[FusedParamSpec]:
        """They are neither adapted nor quantised."""
        shape, each = (mixture.experts, shard.spec.hidden), ((mixture.experts,), (Span(0, mixture.experts),))
        tensors = {
            self.name: Tensor(f"{prefix}{self.name}.weight", shape, whole(shape), "normal"),
            self.bias: Tensor(prefix + self.bias, *each, "zeros", is_buffer=self.gating.sigmoid),
            self.expert_scales: Tensor(prefix + self.expert_scales, *each, "ones"),
        }
        return [
            FusedParamSpec(key, (x,), "replicated", tuning.base_role) for key, x in tensors.items() if key
        ]

    def needs(self, mixture: MoeSpec) -> Needs:
        names = (*_BY_ROW, "scaled_weights") if self.expert_scales else _BY_ROW
        kept = dict.fromkeys(names, SavedSpec((mixture.top_k,), fp32=True))  # Indices take four bytes too.
        kept |= {"scores": SavedSpec((mixture.experts,), fp32=True), "log_totals": SavedSpec((), fp32=True)}
        return Needs(kept, {_D_LOGITS: mixture.experts})

    def key(self, unit: OpenParamGroup) -> str:
        """Its own among the model's routers: the name of the bias that steers it, or else of its matrix."""
        return unit.blocks[self.bias if self.gating.sigmoid else self.name].tensors[0].name

    def _unscaled(self, ctx: Context, batch: MicroBatch, saved: Saved) -> Routing:
        """Padding is not routed."""
        assert ctx.dispatch
        scores, totals, *indices, weights = (
            saved[n][: batch.unpadded] for n in ("scores", "log_totals", *_BY_ROW)
        )
        picks, places, tokens, experts = (x.view(INT32) for x in indices)
        by_row = tokens.ravel(), experts.ravel(), weights.ravel()
        return Routing(scores, totals, picks, places, *by_row, ctx.dispatch.starts)

    def routing(self, ctx: Context, batch: MicroBatch, saved: Saved) -> Routing:
        """With the weights that the experts apply."""
        routing = self._unscaled(ctx, batch, saved)
        if not self.expert_scales:
            return routing
        return replace(routing, weights=saved["scaled_weights"][: batch.unpadded].ravel())

    def _times_scales(self, ctx: Context, unit: OpenParamGroup, x: Array, experts: Array, out: Array) -> None:
        assert ctx.dispatch
        ctx.ops.fill_zero(out)
        scales = ctx.dispatch.widened(unit, self.expert_scales)
        ctx.ops.add_expert_bias(out.reshape(-1, 1), experts, 0, scales.reshape(-1, 1), x)

    def forward(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved) -> None:
        assert ctx.dispatch
        routing = self._unscaled(ctx, batch, saved)
        ctx.ops.matmul(x[: batch.unpadded], unit.weight(self.name).T, routing.scores, self.logit_scale)
        bias = ctx.dispatch.widened(unit, self.bias) if self.bias else None
        ctx.dispatch.route(self.key(unit), batch, routing, self.gating, bias)
        if self.expert_scales:
            scaled = self.routing(ctx, batch, saved).weights
            self._times_scales(ctx, unit, routing.weights, routing.experts, scaled)

    def backward(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved) -> None:
        """As far as the logits. The weights of the shard's rows must hold their gradients."""
        assert ctx.dispatch
        ops, routing = ctx.ops, self._unscaled(ctx, batch, saved)
        rows = ctx.dispatch.sent_rows(self.key(unit), batch)
        weights, experts = routing.weights[rows.slice], routing.experts[rows.slice]
        if self.expert_scales:
            d_scaled = self.routing(ctx, batch, saved).weights[rows.slice]
            if (d_scales := unit.gradient(self.expert_scales)) is not None:
                ops.expert_bias_backward(
                    d_scaled.reshape(-1, 1), experts, 0, d_scales.reshape(-1, 1), weights
                )
            self._times_scales(ctx, unit, d_scaled, experts, weights)
        ops.route_backward(weights, rows.start, routing, self.gating, ctx.dispatch.d_sums)
        ops.combine(d_logits := carve(ctx.arrays[_D_LOGITS], *routing.scores.shape), 1.0, routing.scores)
        if (d_matrix := unit.gradient(self.name)) is not None:
            ops.matmul(d_logits.T, x[: batch.unpadded], d_matrix, self.logit_scale, True)
            if self.bias and not self.gating.sigmoid:
                ops.bias_backward(d_logits, unit.gradient(self.bias))

    def add_input_gradient(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, d_x: Array) -> None:
        weight = unit.weight(self.name)
        d_logits = carve(ctx.arrays[_D_LOGITS], batch.unpadded, len(weight))
        ctx.ops.matmul(d_logits, weight, d_x[: batch.unpadded], self.logit_scale, True)
