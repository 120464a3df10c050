"""Gated DeltaNet, split by key heads: a short convolution, the delta rule, and a gated norm."""

import math
from dataclasses import dataclass, replace

from hpcopt.backend.ops import Array
from hpcopt.backend.ops.recurrent import DeltaInputs
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP32, Buffer, DType, round_up
from hpcopt.layout.spans import Span, cut, share
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tensor, Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.layers.delta_rule import SEGMENT, DeltaHeads, Segment, scratch_size
from hpcopt.model.layers.linear import Linear, linear_needs, linear_tensors, name_parts
from hpcopt.model.layers.norm import norm_weights
from hpcopt.model.layers.sublayer import Sublayer
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.recurrent_cache import RecurrentCache, StateShape
from hpcopt.model.weights import OpenParamGroup, carve

_CHUNKS, _CARRIED = "delta.chunks", "delta.carried"


@dataclass(frozen=True)
class DeltaNet(Sublayer):
    name: str
    whole: DeltaHeads
    taps: int
    norm_eps: float

    def _held(self, shard: Shard) -> tuple[Span, Span]:
        """Its key heads and value heads."""
        keys = share(self.whole.keys, shard.count, shard.index)
        return keys, keys.scaled(self.whole.values // self.whole.keys)

    def _heads(self, shard: Shard) -> DeltaHeads:
        keys, values = self._held(shard)
        return self.whole._replace(keys=keys.size, values=values.size)

    def _key(self, part: str) -> str:
        return f"{self.name}.{part}"

    @property
    def recurrent_heads(self) -> int:
        return self.whole.keys

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[FusedParamSpec]:
        whole, (keys, values), hidden, key = self.whole, self._held(shard), shard.spec.hidden, self._key
        qk, v = (
            (whole.keys * whole.key_dim, keys.scaled(whole.key_dim)),
            (whole.value_width, values.scaled(whole.value_dim)),
        )
        mixed = name_parts((key("in_proj_qkv"),), (qk, qk, v))
        gates = dict.fromkeys((key("in_proj_b"), key("in_proj_a")), (whole.values, values))
        [(channels, *held)] = mixed.values()
        name, taps = prefix + key("conv1d.weight"), Span(0, self.taps)
        filters = tuple(
            Tensor(name, (channels, self.taps), (span, taps), "normal", is_filter=True) for span in held
        )
        rates = (
            Tensor(prefix + key("A_log"), (whole.values,), (values,), "log_uniform"),
            Tensor(prefix + key("dt_bias"), (whole.values,), (values,), "ones"),
        )
        return [
            *linear_tensors({**mixed, key("in_proj_z"): v, **gates}, "column", hidden, tuning, prefix),
            *linear_tensors({key("out_proj"): v}, "row", hidden, tuning, prefix),
            FusedParamSpec(key("conv1d"), filters, "column", tuning.base_role),
            FusedParamSpec(key("rates"), rates, "column", tuning.base_role),
            norm_weights((key("norm"),), whole.value_dim, tuning, prefix, 0.0),
        ]

    def needs(self, shard: Shard, tuning: Tuning) -> Needs:
        """Of the rule it keeps only the state between segments."""
        heads = self._heads(shard)
        # A GPU's fast matmuls want rows that start on 16 bytes.
        projected = round_up(heads.mixed_width + heads.value_width + 2 * heads.values, 8)
        kept = {"projected": SavedSpec((projected,)), "gated": SavedSpec((heads.value_width,))}
        kept["states"] = SavedSpec((ceil_div(math.prod(heads.state_shape), SEGMENT),), fp32=True)
        names = {"in_narrow": self._key("in_proj_qkv"), "out_narrow": self._key("out_proj")}
        adapters = linear_needs(self.tensors(shard, tuning), **names)
        return Needs(
            kept | adapters.kept, {"model.inner": heads.mixed_width + heads.value_width} | adapters.scratch
        )

    def buffers(self, shard: Shard, dtype: DType, tokens: int, backward: bool) -> list[Buffer]:
        heads = self._heads(shard)
        shapes = {_CHUNKS: (scratch_size(heads, tokens, backward),), _CARRIED: heads.state_shape}
        return [Buffer(name, shape, FP32, "scratch", phase="layer") for name, shape in shapes.items()]

    def state_shape(self, shard: Shard) -> StateShape:
        heads = self._heads(shard)
        return StateShape(heads.state_shape, self.taps, heads.mixed_width)

    def needs_input(self, unit: OpenParamGroup) -> bool:
        return Linear.needs_input(unit, self._key("in_proj_qkv"))

    def _columns(self, heads: DeltaHeads, saved: Saved) -> tuple[Array, Array, Array, Array]:
        """All that is projected; then the convolution's input, the norm's gates and the rule's."""
        z, b = heads.mixed_width, heads.mixed_width + heads.value_width
        projected = saved["projected"][:, : b + 2 * heads.values]
        return projected, projected[:, :z], projected[:, z:b], projected[:, b:]

    def _convolve(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved) -> DeltaInputs:
        heads, positions = self._heads(ctx.shard), batch.examples.positions
        _, raw, _, gates = self._columns(heads, saved)
        mixed = carve(ctx.arrays["model.inner"], *raw.shape)
        ctx.ops.causal_conv(raw, unit.weight(self._key("conv1d")), positions, mixed)
        return DeltaInputs(mixed, gates, unit.weight(self._key("rates")), positions, heads.keys)

    def _segment(
        self, ctx: Context, inputs: DeltaInputs, rows: Span, state: Array | None, backward: bool = False
    ) -> Segment:
        own = {name: getattr(inputs, name)[rows.slice] for name in ("mixed", "gates", "positions")}
        return Segment(
            ctx.ops, self._heads(ctx.shard), ctx.arrays[_CHUNKS], replace(inputs, **own), state, backward
        )

    def _kept_state(self, ctx: Context, saved: Saved, segment: int) -> Array | None:
        """The one before that segment."""
        shape = self._heads(ctx.shard).state_shape
        return (
            carve(saved["states"].ravel(), *shape, after=(segment - 1) * math.prod(shape))
            if segment
            else None
        )

    def _gate(self, ctx: Context, unit: OpenParamGroup, out: Array, saved: Saved, rows: Span) -> None:
        z = self._columns(self._heads(ctx.shard), saved)[2][rows.slice]
        ctx.ops.gated_norm(out, z, unit.weight(self._key("norm")), self.norm_eps, saved["gated"][rows.slice])

    def _scan(
        self,
        ctx: Context,
        unit: OpenParamGroup,
        inputs: DeltaInputs,
        saved: Saved,
        tokens: Span,
        last: Array | None = None,
    ) -> None:
        """`last` gets the state after the tokens."""
        for number, rows in enumerate(cut([tokens], SEGMENT)):
            segment = self._segment(ctx, inputs, rows, self._kept_state(ctx, saved, number))
            self._gate(ctx, unit, segment.out, saved, rows)
            if (
                kept := self._kept_state(ctx, saved, number + 1) if rows.stop < tokens.stop else last
            ) is not None:
                ctx.ops.combine(kept, 1.0, segment.last_state)

    def _decode(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved, cache: RecurrentCache
    ) -> None:
        heads, layer = self._heads(ctx.shard), cache.next_layer()
        _, raw, _, gates = self._columns(heads, saved)
        if cache.prompts:
            inputs = self._convolve(ctx, unit, batch, saved)
            for slot, rows in cache.prompts:
                self._scan(ctx, unit, inputs, saved, rows, layer.states[slot])
                cache.remember(layer, slot, raw[rows.slice])
        if (rows := cache.single_tokens).size:
            mixed = cache.convolve(layer, raw[rows.slice], unit.weight(self._key("conv1d")))
            inputs = DeltaInputs(mixed, gates[rows.slice], unit.weight(self._key("rates")), None, heads.keys)
            out = carve(cache.outputs, rows.size * heads.values, 1, heads.value_dim)
            ctx.ops.delta_step(inputs, cache.slots, layer.states, out)
            self._gate(ctx, unit, out, saved, rows)

    def forward_inner(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved
    ) -> None:
        projected = self._columns(self._heads(ctx.shard), saved)[0]
        ctx.linear.forward(unit, self._key("in_proj_qkv"), batch, x, projected, saved.get("in_narrow"))
        if ctx.recurrent:
            self._decode(ctx, unit, batch, saved, ctx.recurrent)
        else:
            self._scan(ctx, unit, self._convolve(ctx, unit, batch, saved), saved, Span(0, batch.size))
        ctx.linear.forward_inner(unit, self._key("out_proj"), batch, saved["gated"], saved.get("out_narrow"))

    def forward_output(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved, out: Array
    ) -> None:
        ctx.linear.forward_output(unit, self._key("out_proj"), saved["gated"], out, saved.get("out_narrow"))

    def backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, d_out: Array, saved: Saved
    ) -> None:
        ops, key, gated = ctx.ops, self._key, saved["gated"]
        projected, raw, z, _ = self._columns(self._heads(ctx.shard), saved)
        d_gated = carve(ctx.arrays["model.inner"], *gated.shape, after=raw.size)
        ctx.linear.backward(unit, key("out_proj"), batch, gated, d_out, d_gated, saved.get("out_narrow"))
        inputs, d_state = self._convolve(ctx, unit, batch, saved), None
        for number, rows in reversed(list(enumerate(cut([Span(0, batch.size)], SEGMENT)))):
            segment = self._segment(ctx, inputs, rows, self._kept_state(ctx, saved, number), backward=True)
            gain = unit.weight(key("norm")), self.norm_eps, segment.d_gains
            ops.gated_norm_backward(d_gated[rows.slice], segment.out, z[rows.slice], *gain)
            d_first, d_rates = segment.backward(d_state)
            ops.combine(d_state := ctx.arrays[_CARRIED], 1.0, d_first)
            for name, parts in (("norm", segment.d_gains), ("rates", d_rates)):
                if (gradient := unit.gradient(key(name))) is not None:
                    ops.bias_backward(parts, gradient)
        ops.causal_conv_backward(
            inputs.mixed, raw, unit.weight(key("conv1d")), inputs.positions, unit.gradient(key("conv1d"))
        )
        ctx.backward_to_stream(unit, key("in_proj_qkv"), batch, x, projected, saved.get("in_narrow"))
