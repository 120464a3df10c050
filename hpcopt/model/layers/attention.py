"""Causal grouped-query attention with RoPE, split by heads."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from hpcopt.backend.ops import Array, AttentionArgs, Examples, Heads
from hpcopt.layout.buffers import FP32, Buffer, DType
from hpcopt.layout.spans import Span
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tensor, Tuning
from hpcopt.model.context import Cache, Context, Saved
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
    kv_heads: int = 0
    """0 is the model's, of both."""
    score_scale: float | None = None
    score_cap: float = 0.0
    """As in `Heads`."""
    sinks: str = ""
    """The name of a tensor with a score for each query head, which joins its softmax and brings no value."""
    query_parts: ClassVar[int] = 1
    """The head-sized parts that the projection gives for each query head."""

    def _held_kv(self, shard: Shard) -> tuple[int, Span, bool]:
        """How many KV heads there are, those of the shard, and whether other shards have them too."""
        spec, queries = shard.spec, shard.query_heads
        if self.kv_heads in (0, spec.kv_heads):
            return spec.kv_heads, shard.kv_heads, shard.copies_kv
        group = spec.heads // self.kv_heads
        return self.kv_heads, Span(queries.start // group, queries.stop // group), False

    def heads(self, shard: Shard) -> Heads:
        """Those that the shard holds."""
        dim = self.head_dim or shard.spec.head_dim
        return Heads(
            shard.query_heads.size, self._held_kv(shard)[1].size, dim, self.score_scale, self.score_cap
        )

    @property
    def projections(self) -> int:
        """How many of q, k and v it makes of its input."""
        return 3

    def projected_width(self, shard: Shard) -> int:
        heads = self.heads(shard)
        return heads.width + (self.query_parts - 1) * heads.query_width

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[FusedParamSpec]:
        spec, dim = shard.spec, self.heads(shard).dim
        queries = (spec.heads * dim, shard.query_heads.scaled(dim))
        kv_heads, held, copied = self._held_kv(shard)
        kv = (kv_heads * dim, held.scaled(dim))
        projected = (self.query_parts * queries[0], queries[1].scaled(self.query_parts))
        qkv = name_parts(self.inputs, (projected, kv, kv)[: self.projections])
        entries = linear_tensors(qkv, "column", spec.hidden, tuning, prefix, copied and self.projections > 1)
        entries += linear_tensors({self.output: queries}, "row", spec.hidden, tuning, prefix)
        if self.qkv_bias:
            entries += column_biases(qkv, tuning, prefix, copied)
        if self.output_bias:
            entries.append(row_bias(self.output, spec.hidden, tuning, prefix))
        if self.qk_norms:
            entries += self.qk_norms.tensors(shard, dim, tuning, prefix)
        if self.sinks:
            scores = Tensor(prefix + self.sinks, (spec.heads,), (shard.query_heads,), "zeros")
            entries.append(FusedParamSpec(self.sinks, (scores,), "column", tuning.base_role))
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

    def _turning(self, qkv: Array, heads: Heads) -> Iterator[tuple[Array, Heads, Rope]]:
        if self.rope and self.rope.growth:
            yield qkv[:, : heads.query_width], replace(heads, kv=0), self.rope
            yield qkv[:, heads.query_width :], Heads(heads.kv, 0, heads.dim), self.rope.of_keys
        elif self.rope:
            yield qkv, heads, self.rope

    def _rotate(self, ctx: Context, batch: MicroBatch, qkv: Array, inverse: bool) -> None:
        heads = self.heads(ctx.shard)
        for x, turning, rope in self._turning(qkv, heads):
            ctx.ops.rope(x, turning, batch.rope_rows, ctx.rope_tables[rope, heads.dim], inverse)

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
        """Turns its gradient into that of attention's output, which starts at the same place."""

    def _project(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved) -> None:
        """Makes `qkv`, but for RoPE."""
        projected = self._projected(ctx, qkv := saved["qkv"])
        ctx.linear.forward(unit, self.inputs[0], batch, x, projected, saved.get("qkv_narrow"))
        add_bias(ctx, unit, self.inputs[0], projected)
        self._split(ctx, projected, qkv, saved, inverse=False)
        if self.qk_norms:
            self.qk_norms.forward(ctx, unit, self.heads(ctx.shard), qkv, saved)
        if self.clip:
            ctx.ops.clip(qkv, self.clip, saved["unclipped"])

    def _project_backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, d_qkv: Array, saved: Saved
    ) -> None:
        if self.clip:
            ctx.ops.clip_backward(d_qkv, self.clip, saved["unclipped"])
        if self.qk_norms:
            self.qk_norms.backward(ctx, unit, self.heads(ctx.shard), d_qkv, saved)
        self._split(ctx, d_projected := self._projected(ctx, d_qkv), d_qkv, saved, inverse=True)
        bias_backward(ctx, unit, self.inputs[0], d_projected)
        ctx.backward_to_stream(unit, self.inputs[0], batch, x, d_projected, saved.get("qkv_narrow"))

    def _decode(
        self, ctx: Context, unit: OpenParamGroup, cache: Cache, args: AttentionArgs, saved: Saved
    ) -> None:
        qkv, heads, _, window, out, lse = args
        rows, end = cache.remember(qkv[:, heads.query_width :]), cache.read_prompts(args)
        if end < len(qkv):
            ctx.ops.cached_attention(qkv[end:], heads, rows, cache.seen, window, out[end:], lse[end:])
        if self.sinks:
            ctx.ops.add_sinks(out, lse, unit.weight(self.sinks))

    def forward_inner(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved
    ) -> None:
        self._project(ctx, unit, batch, x, saved)
        self._rotate(ctx, batch, saved["qkv"], inverse=False)
        sinks = unit.weight(self.sinks) if self.sinks else None
        if ctx.cache:
            self._decode(ctx, unit, ctx.cache, self._args(ctx, batch.examples, saved), saved)
        else:
            ctx.over_examples(batch, lambda each: ctx.attender.attention(self._args(ctx, each, saved), sinks))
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
        result = self._result(ctx, saved)
        d_result = carve(ctx.arrays["model.inner"], *result.shape)
        ctx.linear.backward(unit, self.output, batch, result, d_out, d_result, saved.get("o_narrow"))
        self._result_backward(ctx, d_result, saved)
        sinks = (unit.weight(self.sinks), unit.gradient(self.sinks)) if self.sinks else (None, None)

        def attend(examples: Examples) -> None:
            ctx.attender.attention_backward(self._args(ctx, examples, saved), d_attended, d_qkv, *sinks)

        ctx.over_examples(batch, attend)
        self._rotate(ctx, batch, d_qkv, inverse=True)
        self._project_backward(ctx, unit, batch, x, d_qkv, saved)
