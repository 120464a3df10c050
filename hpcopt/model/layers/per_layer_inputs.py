"""Gemma 4's per-layer embeddings: a short vector for each token and layer, which gates one more branch."""

from dataclasses import dataclass

from hpcopt.backend.ops import Array
from hpcopt.layout.buffers import FP32, Buffer
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import Span, share
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tensor, Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.layers.embedding import Embedding
from hpcopt.model.layers.linear import Linear, linear_needs, linear_tensors
from hpcopt.model.layers.norm import norm_weights
from hpcopt.model.layers.sublayer import Sublayer
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.weights import OpenParamGroup, carve

_CARRIED = "per-layer inputs"
_TABLE, _PROJECTION = "model.embed_tokens_per_layer", "model.per_layer_model_projection"
_NORM = "model.per_layer_projection_norm"
_GATE, _OUTPUT = "per_layer_input_gate", "per_layer_projection"
_NARROW, _HALVES = "per_layer.narrow", 0.5**0.5


def _projection(width: int, shard: Shard, tuning: Tuning) -> list[FusedParamSpec]:
    """Like the embedding that it reads, it is never quantised."""
    base, *adapter = linear_tensors(
        {_PROJECTION: (width, Span(0, width))}, "replicated", shard.spec.hidden, tuning, ""
    )
    return [base._replace(role=tuning.base_role), *adapter]


@dataclass(frozen=True)
class PerLayerBranch(Sublayer):
    """A gated MLP whose up half is the layer's input vector. It is split by those features."""

    layers: int
    width: int
    gelu: bool

    def _held(self, shard: Shard) -> Span:
        return share(self.width, shard.count, shard.index)

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[FusedParamSpec]:
        inner, hidden = (self.width, self._held(shard)), shard.spec.hidden
        gate = linear_tensors({_GATE: inner}, "column", hidden, tuning, prefix)
        return gate + linear_tensors({_OUTPUT: inner}, "row", hidden, tuning, prefix)

    def needs(self, shard: Shard, tuning: Tuning) -> Needs:
        inner = self._held(shard).size
        # The embedding's adapter uses the layers' scratch.
        entries = self.tensors(shard, tuning) + _projection(self.layers * self.width, shard, tuning)
        adapters = linear_needs(entries, gate_narrow=_GATE, down_narrow=_OUTPUT, unused=_PROJECTION)
        kept = {name: each for name, each in adapters.kept.items() if name != "unused"}
        kept["gate_input"] = SavedSpec((2 * inner,))
        return Needs(kept, {"model.inner": inner} | adapters.scratch, {_CARRIED: self.layers * self.width})

    def needs_input(self, unit: OpenParamGroup) -> bool:
        return Linear.needs_input(unit, _GATE)

    def _parts(self, ctx: Context, unit: OpenParamGroup, saved: Saved) -> tuple[Array, Array, Array, slice]:
        """The gates, the inputs, room for their product, and the columns of the inputs among all layers'."""
        both, held = saved["gate_input"], self._held(ctx.shard)
        inner = carve(ctx.arrays["model.inner"], len(both), held.size)
        return both[:, : held.size], both[:, held.size :], inner, held.shifted(unit.layer * self.width).slice

    def forward_inner(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved
    ) -> None:
        gates, inputs, _, columns = self._parts(ctx, unit, saved)
        ctx.linear.forward(unit, _GATE, batch, x, gates, saved.get("gate_narrow"))
        ctx.ops.copy_block(ctx.carried.values(batch, _CARRIED)[:, columns], inputs)

    def forward_output(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved, out: Array
    ) -> None:
        ctx.ops.swiglu(saved["gate_input"], inner := self._parts(ctx, unit, saved)[2], self.gelu)
        ctx.linear.forward(unit, _OUTPUT, batch, inner, out, saved.get("down_narrow"))

    def backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, d_out: Array, saved: Saved
    ) -> None:
        d_gates, d_inputs, inner, columns = self._parts(ctx, unit, saved)
        if ctx.linear.needs_input(unit, _OUTPUT):
            ctx.ops.swiglu(saved["gate_input"], inner, self.gelu)
        ctx.linear.backward(unit, _OUTPUT, batch, inner, d_out, inner, saved.get("down_narrow"))
        ctx.ops.swiglu_backward(inner, saved["gate_input"], self.gelu)
        ctx.ops.copy_block(d_inputs, ctx.carried.gradient(batch, _CARRIED)[:, columns])
        ctx.backward_to_stream(unit, _GATE, batch, x, d_gates, saved.get("gate_narrow"))


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(Embedding):
    """The inputs are half a second table's rows, and half a projection of the embedding, which every shard makes."""

    branch: PerLayerBranch
    vocab: int
    norm_eps: float

    @property
    def _width(self) -> int:
        return self.branch.layers * self.branch.width

    def _rows(self, shard: Shard) -> Span:
        return share(self.vocab, shard.count, shard.index)

    def tensors(self, shard: Shard, tuning: Tuning) -> list[FusedParamSpec]:
        box = self._rows(shard), Span(0, self._width)
        table = Tensor(f"{_TABLE}.weight", (self.vocab, self._width), box, "normal")
        return [
            *super().tensors(shard, tuning),
            FusedParamSpec(_TABLE, (table,), "vocabulary", tuning.base_role),
            *_projection(self._width, shard, tuning),
            norm_weights((_NORM,), self.branch.width, tuning, "", 0.0),
        ]

    def buffers(self, part: RankSpec) -> list[Buffer]:
        job, rows, tuning = part.job, (part.slots, part.job.micro_tokens), Tuning.of(part.job.settings)
        return [
            Buffer("per_layer.embedded", (*rows, job.spec.hidden), job.dtype, "activations"),
            Buffer("per_layer.projected", (*rows, self._width), job.dtype, "activations"),
            Buffer("per_layer.rstd", (*rows, self.branch.layers), FP32, "activations"),
            Buffer("per_layer.normed", (job.micro_tokens, self._width), job.dtype, "scratch", phase="layer"),
            *(
                [Buffer(_NARROW, (*rows, tuning.rank), job.dtype, "activations")]
                if tuning.adapts(_PROJECTION)
                else []
            ),
        ]

    def _kept(self, ctx: Context, batch: MicroBatch) -> tuple[Array, Array, Array, Array]:
        names = "embedded", "projected", "rstd"
        embedded, projected, rstd = (
            ctx.arrays[f"per_layer.{name}"][batch.slot, : batch.size] for name in names
        )
        return embedded, projected, rstd.ravel(), ctx.arrays["per_layer.normed"][: batch.size]

    def _narrow(self, ctx: Context, batch: MicroBatch) -> Array | None:
        return ctx.arrays[_NARROW][batch.slot, : batch.size] if _NARROW in ctx.arrays else None

    def _by_layer(self, *arrays: Array) -> list[Array]:
        return [x.reshape(-1, self.branch.width) for x in arrays]

    def _table_scale(self, ctx: Context) -> float:
        return float(ctx.dtype.type(self.branch.width**0.5))

    def forward(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch) -> None:
        super().forward(ctx, unit, batch)
        ops, inputs = ctx.ops, ctx.carried.values(batch, _CARRIED)
        embedded, projected, rstd, normed = self._kept(ctx, batch)
        ops.gather_rows(unit.weight(_TABLE), batch.tokens, self._rows(ctx.shard).start, inputs)
        ctx.stream.tp.all_reduce(inputs)
        ops.combine(embedded, embedded.shape[1] ** -0.5, ctx.stream.gather(batch))
        ctx.linear.forward(unit, _PROJECTION, batch, embedded, projected, self._narrow(ctx, batch))
        rows, out = self._by_layer(projected, normed)
        ops.rmsnorm(rows, None, unit.weight(_NORM), self.norm_eps, rows, out, rstd)
        ops.combine(inputs, _HALVES * self._table_scale(ctx), inputs, _HALVES, normed)

    def backward(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch) -> None:
        ops, d_inputs = ctx.ops, ctx.carried.gradient(batch, _CARRIED)
        embedded, projected, rstd, d_projected = self._kept(ctx, batch)
        ops.combine(d_inputs, _HALVES, d_inputs)
        ops.fill_zero(d_projected)
        d_rows, rows, d_total = self._by_layer(d_inputs, projected, d_projected)
        ops.rmsnorm_backward(d_rows, rows, unit.weight(_NORM), rstd, d_total, unit.gradient(_NORM))
        d_embedded, d_residuals = ctx.stream.whole(batch), ctx.stream.own_gradient(batch)
        ctx.linear.backward(
            unit, _PROJECTION, batch, embedded, d_projected, d_embedded, self._narrow(ctx, batch)
        )
        ops.combine(d_residuals, 1.0, d_residuals, embedded.shape[1] ** -0.5, ctx.stream.reduce(batch))
        if (d_table := unit.gradient(_TABLE)) is not None:
            ctx.stream.tp.all_reduce(d_inputs)
            ops.combine(d_inputs, self._table_scale(ctx), d_inputs)
            ops.embedding_backward(d_inputs, batch.learning_tokens, self._rows(ctx.shard).start, d_table)
        super().backward(ctx, unit, batch)
