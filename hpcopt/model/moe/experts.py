"""A mixture of gated MLPs, split by whole experts.

Every rank of a TP group routes all tokens, and sees to the picks of its own experts. The buffers hold the worst
routing of those tokens, so none is dropped.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from hpcopt.backend.ops import Array, Glu
from hpcopt.layout.spans import Span
from hpcopt.layout.spec import MoeSpec, Shard
from hpcopt.layout.tensors import FusedParamSpec, Tensor, Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.layers.sublayer import Sublayer
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.moe.expert_linear import expert_tensors
from hpcopt.model.moe.rounds import ROWS, Round, rows_of_a_token
from hpcopt.model.moe.router import Router
from hpcopt.model.moe.shared_expert import SharedExpert
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.weights import OpenParamGroup, carve

TARGETS = ("gate_proj", "up_proj", "down_proj")
"""What --lora-targets calls an expert's projections, in any family."""
_GATE_UP, _DOWN = "experts.gate_up", "experts.down"
_KEPT, _SPILLED, _INNER = "expert_gate_up", "experts.spilled", "model.inner"


@dataclass(frozen=True)
class Experts(Sublayer):
    name: str
    """The projections are `<name>.<number>.<projection>`."""
    mixture: MoeSpec
    router: Router
    projections: tuple[str, str, str] = TARGETS
    """Gate, up and down."""
    glu: Glu = field(default_factory=Glu)
    shared: SharedExpert | None = None
    tokenwise = True
    routed = True
    keeps_whole = (_KEPT,)

    def _adapted(self, tuning: Tuning) -> list[bool]:
        return [self.mixture.adaptable and target in tuning.targets for target in TARGETS]

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[FusedParamSpec]:
        hidden, width, adapted = shard.spec.hidden, self.mixture.width, self._adapted(tuning)
        modules = [[f"{prefix}{self.name}.{n}.{p}" for p in self.projections] for n in range(*shard.experts)]
        entries = self.router.tensors(shard, self.mixture, tuning, prefix)
        for key, parts, shape in (
            (_GATE_UP, slice(2), (width, hidden)),
            (_DOWN, slice(2, 3), (hidden, width)),
        ):
            entries += expert_tensors(key, [names[parts] for names in modules], shape, adapted[parts], tuning)
            if self.mixture.biased and modules:
                names = (f"{name}.bias" for names in modules for name in names[parts])
                biases = tuple(Tensor(name, shape[:1], (Span(0, shape[0]),), "zeros") for name in names)
                entries.append(FusedParamSpec(f"{key}.bias", biases, "expert", tuning.base_role))
        return entries + (self.shared.tensors(shard, tuning, prefix) if self.shared else [])

    def needs(self, shard: Shard, tuning: Tuning) -> Needs:
        rows, width, routing = rows_of_a_token(shard), self.mixture.width, self.router.needs(self.mixture)
        kept = routing.kept | {_KEPT: SavedSpec((rows * 2 * width,))}
        scratch = Counter({_INNER: rows * width, ROWS: rows * shard.spec.hidden} | routing.scratch)
        scratch["experts.narrow"] = rows * 2 * tuning.rank if any(self._adapted(tuning)) else 0
        scratch[_SPILLED] = rows * 2 * width if shard.experts != shard.routed_experts else 0
        shared = self.shared.needs(shard, tuning) if self.shared else Needs({})
        return Needs(kept | shared.kept, scratch | Counter(shared.scratch))

    def needs_input(self, unit: OpenParamGroup) -> bool:
        """Later rounds of --ep start again from it."""
        return True

    def _inputs(self, ctx: Context, unit: OpenParamGroup, x: Array, saved: Saved) -> tuple[Array, Array]:
        """That of the router and that of the experts. Backward writes their gradients over them."""
        return x, x

    def _inputs_backward(self, ctx: Context, unit: OpenParamGroup, x: Array, saved: Saved) -> None:
        """Makes the gradient of `x` of those."""

    def _biases(self, unit: OpenParamGroup, key: str, turn: Round, gradient: bool = False) -> Array:
        if not self.mixture.biased:
            return None
        values = unit.gradient(f"{key}.bias") if gradient else unit.weight(f"{key}.bias")
        return None if values is None else values.reshape(len(turn.groups.edges) - 1, -1)

    def _gate_up(self, ctx: Context, turn: Round, saved: Saved) -> Array:
        """Only the first round's is kept."""
        memory = ctx.arrays[_SPILLED] if turn.number else saved[_KEPT].ravel()
        return carve(memory, turn.size, 2 * self.mixture.width)

    def _project(self, ctx: Context, unit: OpenParamGroup, turn: Round, x: Array, saved: Saved) -> None:
        assert ctx.dispatch
        gate_up = self._gate_up(ctx, turn, saved)
        ctx.dispatch.linear.forward(unit, _GATE_UP, turn.groups, turn.fetch(x), gate_up)
        if (biases := self._biases(unit, _GATE_UP, turn)) is not None:
            ctx.ops.add_expert_bias(gate_up, *turn.experts, biases, None)

    def _rounds(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved) -> Iterator[Round]:
        assert ctx.dispatch
        return ctx.dispatch.rounds(self.router.key(unit), batch, self.router.routing(ctx, batch, saved))

    def _sum_picks(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved, out: Array
    ) -> None:
        """Of the rows that the rounds have handed back. It adds to what the shared expert has left in `out`."""
        assert ctx.dispatch
        places = self.router.routing(ctx, batch, saved).places
        sent = ctx.dispatch.sent_rows(self.router.key(unit), batch)
        rows = carve(ctx.arrays[ROWS], sent.size, out.shape[1])
        ctx.ops.sum_picks(rows, places, sent.start, out[: len(places)], bool(self.shared))
        if len(places) < len(out) and not self.shared:
            ctx.ops.fill_zero(out[len(places) :])

    def forward_inner(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved
    ) -> None:
        to_router, to_experts = self._inputs(ctx, unit, x, saved)
        self.router.forward(ctx, unit, batch, to_router, saved)
        if first := next(self._rounds(ctx, unit, batch, saved), None):
            self._project(ctx, unit, first, to_experts, saved)
        if self.shared:
            self.shared.forward_inner(ctx, unit, batch, x, saved)

    def forward_output(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved, out: Array
    ) -> None:
        """A pick's weight goes in before the down projection, so that backward needs no expert's output."""
        assert ctx.dispatch
        for turn in self._rounds(ctx, unit, batch, saved):
            if turn.number:
                self._project(ctx, unit, turn, self._inputs(ctx, unit, out, saved)[1], saved)
            inner, weights = carve(ctx.arrays[_INNER], turn.size, self.mixture.width), turn.fetch_weights()
            ctx.ops.weighted_swiglu(self._gate_up(ctx, turn, saved), weights, inner, self.glu)
            ctx.dispatch.linear.forward(unit, _DOWN, turn.groups, inner, turn.rows)
            if (biases := self._biases(unit, _DOWN, turn)) is not None:
                ctx.ops.add_expert_bias(turn.rows, *turn.experts, biases, weights)
            turn.hand_back()
        if self.shared:
            self.shared.forward_output(ctx, unit, batch, saved, out)
        self._sum_picks(ctx, unit, batch, saved, out)

    def _round_backward(
        self, ctx: Context, unit: OpenParamGroup, turn: Round, x: Array, d_out: Array, saved: Saved
    ) -> None:
        assert ctx.dispatch
        ops, linear, gate_up = ctx.ops, ctx.dispatch.linear, self._gate_up(ctx, turn, saved)
        if turn.number:
            self._project(ctx, unit, turn, x, saved)
        inner, weights = carve(ctx.arrays[_INNER], turn.size, self.mixture.width), turn.fetch_weights()
        d_rows = turn.fetch(d_out)
        if linear.needs_input(unit, _DOWN):
            ops.weighted_swiglu(gate_up, weights, inner, self.glu)
        if (d_biases := self._biases(unit, _DOWN, turn, gradient=True)) is not None:
            ops.expert_bias_backward(d_rows, *turn.experts, d_biases, weights)
        linear.backward(unit, _DOWN, turn.groups, inner, d_rows)
        ops.weighted_swiglu_backward(inner, gate_up, weights, self.glu)
        if (biases := self._biases(unit, _DOWN, turn)) is not None:
            ops.expert_bias_dots(d_rows, *turn.experts, biases, weights)
        if (d_biases := self._biases(unit, _GATE_UP, turn, gradient=True)) is not None:
            ops.expert_bias_backward(gate_up, *turn.experts, d_biases, None)
        rows = turn.fetch(x) if linear.needs_input(unit, _GATE_UP) else turn.rows
        linear.backward(unit, _GATE_UP, turn.groups, rows, gate_up)
        turn.hand_back()
        turn.hand_back_weights()

    def backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, d_out: Array, saved: Saved
    ) -> None:
        to_router, to_experts = self._inputs(ctx, unit, x, saved)
        for turn in self._rounds(ctx, unit, batch, saved):
            self._round_backward(ctx, unit, turn, to_experts, d_out, saved)
        self.router.backward(ctx, unit, batch, to_router, saved)
        if self.shared:
            self.shared.backward(ctx, unit, batch, x, d_out, saved)
        if to_router is not to_experts:
            ctx.ops.fill_zero(to_router)
        self._sum_picks(ctx, unit, batch, saved, to_experts)
        self.router.add_input_gradient(ctx, unit, batch, to_router)
        self._inputs_backward(ctx, unit, x, saved)
