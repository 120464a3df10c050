"""Causal grouped-query attention with RoPE, split by heads."""

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

from hpcopt.backend.ops import Array, AttentionArgs, Examples, Heads
from hpcopt.layout.buffers import FP32, Buffer, DType
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.layers.bias import add_bias, bias_backward, column_biases, row_bias
from hpcopt.model.layers.context_parallel import attending_heads, exchange_scratch
from hpcopt.model.layers.linear import Linear, linear_needs, linear_tensors, name_parts
from hpcopt.model.layers.qk_norms import HeadNorms, WideNorms
from hpcopt.model.layers.rope import Rope
from hpcopt.model.layers.sublayer import Sublayer
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.weights import OpenParamGroup, carve


@dataclass(frozen=True)
class Attention(Sublayer):
    inputs: tuple[str, ...]
    """The names of the q, k and v projections, or of one that fuses them."""
    output: str
    rope: Rope | None
    window: int = 0
    """How many tokens a query sees, itself included; 0 is all."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: HeadNorms | WideNorms | None = None
    clip: float = 0.0
    """Unless it is 0, q, k and v are clamped to this magnitude after their norms."""
    head_dim: int = 0
    """0 is the model's."""
    score_scale: float | None = None
    score_cap: float = 0.0
    """As in `Heads`."""
    query_parts: ClassVar[int] = 1
    """The head-sized parts that the projection gives for each query head."""

    def heads(self, shard: Shard) -> Heads:
        """Those that the shard holds."""
        dim = self.head_dim or shard.spec.head_dim
        return Heads(shard.query_heads.size, shard.kv_heads.size, dim, self.score_scale, self.score_cap)

    def projected_width(self, shard: Shard) -> int:
        heads = self.heads(shard)
        return heads.width + (self.query_parts - 1) * heads.query_width

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[FusedParamSpec]:
        spec, dim = shard.spec, self.heads(shard).dim
        queries = (spec.heads * dim, shard.query_heads.scaled(dim))
        kv = (spec.kv_heads * dim, shard.kv_heads.scaled(dim))
        projected = (self.query_parts * queries[0], queries[1].scaled(self.query_parts))
        qkv = name_parts(self.inputs, (projected, kv, kv))
        entries = linear_tensors(qkv, "column", spec.hidden, tuning, prefix, shard.copies_kv)
        entries += linear_tensors({self.output: queries}, "row", spec.hidden, tuning, prefix)
        if self.qkv_bias:
            entries += column_biases(qkv, tuning, prefix, shard.copies_kv)
        if self.output_bias:
            entries.append(row_bias(self.output, spec.hidden, tuning, prefix))
        if self.qk_norms:
            entries += self.qk_norms.tensors(shard, dim, tuning, prefix)
        return entries

    def needs(self, shard: Shard, tuning: Tuning) -> Needs:
        heads = self.heads(shard)
        kept = {"qkv": SavedSpec((heads.width,)), "attended": SavedSpec((heads.query_width,))}
        kept["lse"] = SavedSpec((shard.cp * attending_heads(heads, shard.cp).queries,), fp32=True)
        if self.qk_norms:
            kept |= self.qk_norms.kept(heads)
        if self.clip:
            kept["unclipped"] = SavedSpec((heads.width,))
        adapters = linear_needs(self.tensors(shard, tuning), qkv_narrow=self.inputs[0], o_narrow=self.output)
        scratch = Counter({"model.inner": heads.query_width + heads.width})
        scratch |= Counter(exchange_scratch(heads, shard.cp))
        return Needs(kept | adapters.kept, {**scratch, **adapters.scratch})

    def buffers(self, shard: Shard, dtype: DType, tokens: int, backward: bool) -> list[Buffer]:
        """Where a bias that lies in two blocks is joined."""
        types = {"model.bias": dtype, "model.d_bias": FP32} if self.qkv_bias and shard.copies_kv else {}
        return [Buffer(name, (self.projected_width(shard),), kind, "scratch") for name, kind in types.items()]

    def needs_input(self, unit: OpenParamGroup) -> bool:
        return Linear.needs_input(unit, self.inputs[0])

    def cache_width(self, shard: Shard) -> int:
        heads = self.heads(shard)
        return heads.width - heads.query_width

    def _rotate(self, ctx: Context, batch: MicroBatch, qkv: Array, inverse: bool) -> None:
        if self.rope:
            heads = self.heads(ctx.shard)
            ctx.ops.rope(qkv, heads, batch.rope_rows, ctx.rope_tables[self.rope, heads.dim], inverse)

    def _args(self, ctx: Context, examples: Examples, saved: Saved) -> AttentionArgs:
        return AttentionArgs(
            saved["qkv"], self.heads(ctx.shard), examples, self.window, saved["attended"], saved["lse"]
        )

    def _projected(self, ctx: Context, qkv: Array) -> Array:
        """Where the projection's output lies, or its gradient."""
        return qkv

    def _split(self, ctx: Context, projected: Array, qkv: Array, saved: Saved, inverse: bool) -> None:
        """Makes `qkv` of that output, or the other way round."""

    def _result(self, ctx: Context, saved: Saved) -> Array:
        """The input of the output projection."""
        return saved["attended"]

    def _result_backward(self, ctx: Context, d_result: Array, saved: Saved) -> None:
        """Turns its gradient into that of attention's output."""

    def forward_inner(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved
    ) -> None:
        projected = self._projected(ctx, qkv := saved["qkv"])
        ctx.linear.forward(unit, self.inputs[0], batch, x, projected, saved.get("qkv_narrow"))
        add_bias(ctx, unit, self.inputs[0], projected)
        self._split(ctx, projected, qkv, saved, inverse=False)
        if self.qk_norms:
            self.qk_norms.forward(ctx, unit, self.heads(ctx.shard), qkv, saved)
        if self.clip:
            ctx.ops.clip(qkv, self.clip, saved["unclipped"])
        self._rotate(ctx, batch, qkv, inverse=False)
        ctx.over_examples(batch, lambda examples: ctx.attender.attention(self._args(ctx, examples, saved)))
        if "o_narrow" in saved:
            ctx.linear.forward_inner(unit, self.output, batch, self._result(ctx, saved), saved["o_narrow"])

    def forward_output(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved, out: Array
    ) -> None:
        ctx.linear.forward_output(unit, self.output, self._result(ctx, saved), out, saved.get("o_narrow"))
        add_bias(ctx, unit, self.output, out)

    def backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, d_out: Array, saved: Saved
    ) -> None:
        qkv, attended = saved["qkv"], saved["attended"]
        d_attended = carve(ctx.arrays["model.inner"], *attended.shape)
        d_qkv = carve(ctx.arrays["model.inner"], *qkv.shape, after=d_attended.size)
        bias_backward(ctx, unit, self.output, d_out)
        ctx.linear.backward(
            unit, self.output, batch, self._result(ctx, saved), d_out, d_attended, saved.get("o_narrow")
        )
        self._result_backward(ctx, d_attended, saved)

        def attend(examples: Examples) -> None:
            ctx.backward_attender.attention_backward(self._args(ctx, examples, saved), d_attended, d_qkv)

        ctx.over_examples(batch, attend)
        self._rotate(ctx, batch, d_qkv, inverse=True)
        if self.clip:
            ctx.ops.clip_backward(d_qkv, self.clip, saved["unclipped"])
        if self.qk_norms:
            self.qk_norms.backward(ctx, unit, self.heads(ctx.shard), d_qkv, saved)
        self._split(ctx, d_projected := self._projected(ctx, d_qkv), d_qkv, saved, inverse=True)
        bias_backward(ctx, unit, self.inputs[0], d_projected)
        ctx.backward_to_stream(unit, self.inputs[0], batch, x, d_projected, saved.get("qkv_narrow"))
