"""DeepSeek's multi-head latent attention: keys and values are made of one short vector, which decoding keeps.

Every shard makes the latents, and its own heads of them. Values are padded to the size of a key.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from hpcopt.backend.ops import Array, AttentionArgs, Heads
from hpcopt.layout.buffers import Buffer, DType
from hpcopt.layout.spans import Span
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tuning
from hpcopt.model.context import Cache, Context, Saved
from hpcopt.model.layers.attention import Attention
from hpcopt.model.layers.linear import linear_needs, linear_tensors
from hpcopt.model.layers.norm import norm_weights
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.weights import OpenParamGroup, carve

_NORM_EPS = 1e-6  # Whatever the config has for the other norms.
_HEADS, _LATENTS, _ABSORBED, _MERGED = "latent.heads", "latent.rows", "latent.absorbed", "latent.merged"


class LatentSizes(NamedTuple):
    queries: int
    """Of their latent. With 0 they are projected from the input."""
    kv: int
    turning: int
    """The features of the one key that RoPE turns for all heads."""
    value: int


class _Side(NamedTuple):
    """The way of the queries, or of the keys and values."""

    name: str
    norm: str
    projection: str
    rank: int
    first: int
    """Its latent's first column in the down projection."""
    head_width: int


@dataclass(frozen=True)
class LatentAttention(Attention):
    """`inputs` are the projections of the input: to the queries or their latent, and to that of the keys."""

    sizes: LatentSizes = field(kw_only=True)
    interleaved: bool = True
    """Whether RoPE pairs neighbouring features."""

    @property
    def _sides(self) -> list[_Side]:
        sizes, kv_width = self.sizes, self.head_dim - self.sizes.turning + self.sizes.value
        queries = _Side("q", "self_attn.q_a_layernorm", "self_attn.q_b_proj", sizes.queries, 0, self.head_dim)
        kv = _Side("kv", "self_attn.kv_a_layernorm", "self_attn.kv_b_proj", sizes.kv, sizes.queries, kv_width)
        return [queries, kv] if sizes.queries else [kv]

    @property
    def _down(self) -> str:
        return self.inputs[0 if self.sizes.queries else 1]

    @property
    def _down_width(self) -> int:
        return self.sizes.queries + self.sizes.kv + self.sizes.turning

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[FusedParamSpec]:
        spec, sizes = shard.spec, self.sizes

        def by_heads(width: int) -> tuple[int, Span]:
            return spec.heads * width, shard.query_heads.scaled(width)

        widths = zip(self.inputs, (sizes.queries, sizes.kv + sizes.turning), strict=True)
        down = {name: (width, Span(0, width)) for name, width in widths if width}
        entries = linear_tensors(down, "replicated", spec.hidden, tuning, prefix)
        if not sizes.queries:
            entries += linear_tensors(
                {self.inputs[0]: by_heads(self.head_dim)}, "column", spec.hidden, tuning, prefix
            )
        for side in self._sides:
            entries.append(norm_weights((side.norm,), side.rank, tuning, prefix, 0.0))
            entries += linear_tensors(
                {side.projection: by_heads(side.head_width)}, "column", side.rank, tuning, prefix
            )
        return entries + linear_tensors(
            {self.output: by_heads(sizes.value)}, "row", spec.hidden, tuning, prefix
        )

    def needs(self, shard: Shard, tuning: Tuning) -> Needs:
        needs, sides = super().needs(shard, tuning), self._sides
        names = {f"{side.name}_narrow": side.projection for side in sides}
        names |= {"down_narrow": self._down, "o_narrow": self.output}
        names |= {} if self.sizes.queries else {"q_narrow": self.inputs[0]}
        adapters = linear_needs(self.tensors(shard, tuning), **names)
        kept = {name: needs.kept[name] for name in ("qkv", "attended", "lse")} | adapters.kept
        for side in sides:
            kept |= {
                f"{side.name}_latent": SavedSpec((side.rank,)),
                f"{side.name}_rstd": SavedSpec((), fp32=True),
            }
        scratch = {_HEADS: shard.query_heads.size * (self.head_dim + sides[-1].head_width)}
        scratch[_LATENTS] = self._down_width + max(shard.spec.hidden, *(2 * side.rank for side in sides))
        return Needs(kept, needs.scratch | scratch | adapters.scratch)

    def decoding_buffers(self, shard: Shard, dtype: DType, sequences: int) -> list[Buffer]:
        heads, sizes = shard.query_heads.size, {}
        sizes[_ABSORBED] = 2 * sequences * heads * self.cache_width(shard)
        sizes[_MERGED] = heads * self._sides[-1].head_width * self.sizes.kv
        return [Buffer(name, (size,), dtype, "scratch") for name, size in sizes.items()]

    def cache_width(self, shard: Shard) -> int:
        return self.sizes.turning + self.sizes.kv

    def needs_input(self, unit: OpenParamGroup) -> bool:
        return True

    def _outputs(self, ctx: Context, tokens: int) -> tuple[Array, dict[str, Array]]:
        """Room for the down projection's, and for that of each side."""
        heads, memory = ctx.shard.query_heads.size, ctx.arrays[_HEADS]
        queries = carve(memory, tokens, heads * self.head_dim)
        kv = carve(memory, tokens, heads * self._sides[-1].head_width, after=queries.size)
        return carve(ctx.arrays[_LATENTS], tokens, self._down_width), {"q": queries, "kv": kv}

    def _spare(self, ctx: Context, *shape: int) -> Array:
        return carve(ctx.arrays[_LATENTS], *shape, after=shape[-2] * self._down_width)

    def _normed(self, ctx: Context, unit: OpenParamGroup, side: _Side, saved: Saved) -> Array:
        latent, rstd = saved[f"{side.name}_latent"], saved[f"{side.name}_rstd"]
        out = self._spare(ctx, *latent.shape)
        ctx.ops.rmsnorm(latent, None, unit.weight(side.norm), _NORM_EPS, latent, out, rstd)
        return out

    def _join(self, ctx: Context, qkv: Array, inverse: bool) -> None:
        down, outputs = self._outputs(ctx, len(qkv))
        shared = down[:, -self.sizes.turning :]
        ctx.ops.join_latent(
            outputs["q"], outputs["kv"], shared, qkv, self.head_dim, self.interleaved, inverse
        )

    def _project(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved) -> None:
        down, outputs = self._outputs(ctx, len(x))
        ctx.linear.forward(unit, self._down, batch, x, down, saved.get("down_narrow"))
        if not self.sizes.queries:
            ctx.linear.forward(unit, self.inputs[0], batch, x, outputs["q"], saved.get("q_narrow"))
        for side in self._sides:
            ctx.ops.copy_block(down[:, side.first : side.first + side.rank], saved[f"{side.name}_latent"])
            normed, narrow = self._normed(ctx, unit, side, saved), saved.get(f"{side.name}_narrow")
            ctx.linear.forward(unit, side.projection, batch, normed, outputs[side.name], narrow)
        self._join(ctx, saved["qkv"], inverse=False)

    def _project_backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, d_qkv: Array, saved: Saved
    ) -> None:
        ops, (d_down, d_outputs) = ctx.ops, self._outputs(ctx, len(x))
        self._join(ctx, d_qkv, inverse=True)
        for side in self._sides:
            normed, narrow = self._normed(ctx, unit, side, saved), saved.get(f"{side.name}_narrow")
            ctx.linear.backward(unit, side.projection, batch, normed, d_outputs[side.name], normed, narrow)
            ops.fill_zero(d_latent := self._spare(ctx, 2, *normed.shape)[1])
            latent, rstd = saved[f"{side.name}_latent"], saved[f"{side.name}_rstd"]
            ops.rmsnorm_backward(
                normed, latent, unit.weight(side.norm), rstd, d_latent, unit.gradient(side.norm)
            )
            ops.copy_block(d_latent, d_down[:, side.first : side.first + side.rank])
        if self.sizes.queries:
            ctx.backward_to_stream(unit, self._down, batch, x, d_down, saved.get("down_narrow"))
            return
        d_x = self._spare(ctx, *x.shape)
        ctx.linear.backward(unit, self._down, batch, x, d_down, d_x, saved.get("down_narrow"))
        ctx.linear.backward(unit, self.inputs[0], batch, x, d_outputs["q"], x, saved.get("q_narrow"))
        ops.combine(x, 1.0, x, 1.0, d_x)

    def _values(self, ctx: Context, tokens: int) -> Array:
        return carve(ctx.arrays[_HEADS], tokens * ctx.shard.query_heads.size, self.sizes.value)

    def _result(self, ctx: Context, saved: Saved) -> Array:
        attended = saved["attended"]
        values = self._values(ctx, len(attended))
        ctx.ops.copy_block(attended.reshape(-1, self.head_dim)[:, : self.sizes.value], values)
        return values.reshape(len(attended), -1)

    def _result_backward(self, ctx: Context, d_result: Array, saved: Saved) -> None:
        d_values = self._values(ctx, len(d_result))
        ctx.ops.combine(d_values, 1.0, d_result.reshape(d_values.shape))
        ctx.ops.fill_zero(padded := carve(ctx.arrays["model.inner"], len(d_values), self.head_dim))
        ctx.ops.copy_block(d_values, padded[:, : self.sizes.value])

    def _decode(
        self, ctx: Context, unit: OpenParamGroup, cache: Cache, args: AttentionArgs, saved: Saved
    ) -> None:
        """Queries take in the keys' projection, so that all heads attend to the latents as they are kept."""
        ops, (qkv, heads, _, window, out, _), side = ctx.ops, args, self._sides[-1]
        turning, plain, width = (
            self.sizes.turning,
            heads.dim - self.sizes.turning,
            self.cache_width(ctx.shard),
        )
        key = qkv[:, heads.query_width : heads.query_width + turning]
        rows, end = cache.remember(key, self._normed(ctx, unit, side, saved)), cache.read_prompts(args)
        if end == len(qkv):
            return
        weights = ctx.linear.merged(unit, side.projection, ctx.arrays[_MERGED]).reshape(
            heads.queries, -1, side.rank
        )
        queries, found = carve(ctx.arrays[_ABSORBED], 2, len(qkv) - end, heads.queries * width)
        for head, weight in enumerate(weights):
            own, absorbed = qkv[end:, head * heads.dim :], queries[:, head * width :]
            ops.copy_block(own[:, :turning], absorbed[:, :turning])
            ops.matmul(own[:, turning : heads.dim], weight[:plain], absorbed[:, turning:width])
        ops.cached_attention(
            queries, Heads(heads.queries, 1, width, heads.score_scale), rows, cache.seen, window, found
        )
        for head, weight in enumerate(weights):
            latents, values = found[:, head * width :], out[end:, head * heads.dim :]
            ops.matmul(latents[:, turning:width], weight[plain:].T, values[:, : self.sizes.value])
