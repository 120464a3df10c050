"""Gemma 4's attention: values have a norm too and may be the keys, and later layers may borrow both."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hpcopt.backend.ops import Array, Heads
from hpcopt.layout.buffers import Buffer, DType
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.layers.attention import Attention
from hpcopt.model.layers.norm import norm_weights
from hpcopt.model.layers.qk_norms import HeadNorms
from hpcopt.model.layers.rope import Rope
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.weights import OpenParamGroup, carve

_ROWS, _ZEROS = "attention.rows", "attention.zeros"


@dataclass(frozen=True)
class SharedAttention(Attention):
    """With two `inputs` the values are the keys before their norm. With one, both are borrowed."""

    shares: str = ""
    """The name in `Carried` of the keys and values that it lends or borrows."""

    @property
    def projections(self) -> int:
        return len(self.inputs)

    @property
    def _borrows(self) -> bool:
        return self.projections == 1

    @property
    def _norms(self) -> HeadNorms:
        assert isinstance(self.qk_norms, HeadNorms)
        return self.qk_norms

    def _normed_apart(self, heads: Heads) -> slice:
        """The columns that `qk_norms` does not see to: a borrower's queries, or else the values."""
        return slice(0, heads.query_width) if self._borrows else slice(heads.rotated_width, heads.width)

    def _projected_width(self, heads: Heads) -> int:
        return heads.query_width + (self.projections - 1) * heads.kv * heads.dim

    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[FusedParamSpec]:
        entries = super().tensors(shard, tuning, prefix)
        if not self._borrows:
            return entries
        norm = norm_weights(self._norms.names[:1], self.heads(shard).dim, tuning, prefix, 0.0)
        return [norm if entry.key == norm.key else entry for entry in entries]

    def needs(self, shard: Shard, tuning: Tuning) -> Needs:
        needs, heads = super().needs(shard, tuning), self.heads(shard)
        unused = self._norms.kept(heads) if self._borrows else {}
        count = heads.queries if self._borrows else heads.kv
        kept = {name: each for name, each in needs.kept.items() if name not in unused}
        kept |= {"raw_rows": SavedSpec((count * heads.dim,)), "row_rstd": SavedSpec((count,), fp32=True)}
        carried = {self.shares: self.cache_width(shard)} if self.shares else {}
        return Needs(kept, needs.scratch | {_ROWS: 2 * max(count, heads.kv) * heads.dim}, carried)

    def buffers(self, shard: Shard, dtype: DType, tokens: int, backward: bool) -> list[Buffer]:
        return [Buffer(_ZEROS, (self.heads(shard).dim,), dtype, "scratch")]

    def _gains(self, ctx: Context, unit: OpenParamGroup, dim: int) -> tuple[Array, float]:
        """With their offset. The values' norm has none to learn."""
        if self._borrows:
            return unit.weight(self._norms.names[0]), 0.0
        ctx.ops.fill_zero(zeros := ctx.arrays[_ZEROS][:dim])
        return zeros, 1.0

    def _project(self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved) -> None:
        ops, heads, qkv, raw = ctx.ops, self.heads(ctx.shard), saved["qkv"], saved["raw_rows"]
        projected = qkv[:, : self._projected_width(heads)]
        ctx.linear.forward(unit, self.inputs[0], batch, x, projected, saved.get("qkv_narrow"))
        ops.copy_block(projected[:, -raw.shape[1] :], raw)
        if not self._borrows:
            self._norms.forward(ctx, unit, heads, qkv, saved)
        rows, (gains, offset) = raw.reshape(-1, heads.dim), self._gains(ctx, unit, heads.dim)
        normed, rstd = carve(ctx.arrays[_ROWS], *rows.shape), saved["row_rstd"].ravel()
        ops.rmsnorm(rows, None, gains, self._norms.norm_eps, rows, normed, rstd, offset)
        ops.copy_block(normed.reshape(raw.shape), qkv[:, self._normed_apart(heads)])

    def _turning(self, qkv: Array, heads: Heads) -> Iterator[tuple[Array, Heads, Rope]]:
        if self._borrows:
            qkv, heads = qkv[:, : heads.query_width], replace(heads, kv=0)
        return super()._turning(qkv, heads)

    def _rotate(self, ctx: Context, batch: MicroBatch, qkv: Array, inverse: bool) -> None:
        """Keys are lent as they are after RoPE."""
        ops, kv = ctx.ops, qkv[:, self.heads(ctx.shard).query_width :]
        if self.shares and inverse:
            ops.copy_block(kv, own := carve(ctx.arrays[_ROWS], *kv.shape))
            ops.combine(total := ctx.carried.gradient(batch, self.shares), 1.0, total, 1.0, own)
            if not self._borrows:
                ops.copy_block(total, kv)
        super()._rotate(ctx, batch, qkv, inverse)
        if self.shares and not inverse:
            shared = ctx.carried.values(batch, self.shares)
            ops.copy_block(*((shared, kv) if self._borrows else (kv, shared)))

    def _project_backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, d_qkv: Array, saved: Saved
    ) -> None:
        ops, heads, raw = ctx.ops, self.heads(ctx.shard), saved["raw_rows"]
        d_normed, d_raw = carve(ctx.arrays[_ROWS], 2, *raw.shape)
        d_projected = d_qkv[:, : self._projected_width(heads)]
        ops.copy_block(d_qkv[:, self._normed_apart(heads)], d_normed)
        if not self._borrows:
            self._norms.backward(ctx, unit, heads, d_qkv, saved)
        if self.projections == 2:
            ops.copy_block(d_projected[:, -raw.shape[1] :], d_raw)
        else:
            ops.fill_zero(d_raw)
        (gains, offset), rstd = self._gains(ctx, unit, heads.dim), saved["row_rstd"].ravel()
        d_gains = unit.gradient(self._norms.names[0]) if self._borrows else None
        d_rows, rows, d_total = (each.reshape(-1, heads.dim) for each in (d_normed, raw, d_raw))
        ops.rmsnorm_backward(d_rows, rows, gains, rstd, d_total, d_gains, offset)
        ops.copy_block(d_raw, d_projected[:, -raw.shape[1] :])
        ctx.backward_to_stream(unit, self.inputs[0], batch, x, d_projected, saved.get("qkv_narrow"))
