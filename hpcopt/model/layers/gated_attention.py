"""Attention whose query projection also gives a sigmoid gate for each feature of the result."""

from dataclasses import dataclass
from typing import ClassVar

from hpcopt.backend.ops import Array
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.layers.attention import Attention
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.weights import carve

_FUSED = "model.gated"


@dataclass(frozen=True)
class GatedAttention(Attention):
    query_parts: ClassVar[int] = 2

    def needs(self, shard: Shard, tuning: Tuning) -> Needs:
        needs, gates = super().needs(shard, tuning), SavedSpec((self.heads(shard).query_width,))
        return Needs(needs.kept | {"gates": gates}, needs.scratch | {_FUSED: self.projected_width(shard)})

    def _projected(self, ctx: Context, qkv: Array) -> Array:
        return carve(ctx.arrays[_FUSED], len(qkv), self.projected_width(ctx.shard))

    def _split(self, ctx: Context, projected: Array, qkv: Array, saved: Saved, inverse: bool) -> None:
        ctx.ops.split_gates(projected, qkv, saved["gates"], self.heads(ctx.shard).dim, inverse)

    def _result(self, ctx: Context, saved: Saved) -> Array:
        gated = carve(ctx.arrays[_FUSED], *saved["attended"].shape)
        ctx.ops.sigmoid_gate(saved["attended"], saved["gates"], gated)
        return gated

    def _result_backward(self, ctx: Context, d_result: Array, saved: Saved) -> None:
        ctx.ops.sigmoid_gate_backward(d_result, saved["attended"], saved["gates"])
