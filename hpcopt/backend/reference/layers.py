"""The operations of a layer and of the loss, attention aside."""

import numpy as np

from hpcopt.backend.ops import (
    DROPPED,
    GELU_CUBIC,
    GELU_LINEAR,
    NF4_BLOCK,
    NF4_VALUES,
    Array,
    DropoutMask,
    Heads,
    Nf4Matrix,
)
from hpcopt.backend.reference.common import ArrayOps, add_to, store, wide


def mix_bits(x: Array) -> Array:
    """MurmurHash3's finaliser on uint32."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))


class LayerOps(ArrayOps):
    def matmul(self, a: Array, b: Array, out: Array, scale: float = 1.0, accumulate: bool = False) -> None:
        (add_to if accumulate else store)(out, scale * (wide(a) @ wide(b)))

    def gather_rows(self, table: Array, rows: Array, first_row: int, out: Array) -> None:
        local = rows - first_row
        inside = (local >= 0) & (local < len(table))
        store(out, self.xp.where(inside[:, None], wide(table[local * inside]), 0))

    def scatter_rows(self, x: Array, rows: Array, out: Array) -> None:
        out[rows] = x

    def embedding_backward(self, d_out: Array, rows: Array, first_row: int, d_table: Array) -> None:
        local = rows - first_row
        used = self.xp.unique(local[(local >= 0) & (local < len(d_table))])
        # A product with a one-hot matrix sums in a fixed order, which atomic adds on a GPU do not.
        for start in range(0, len(used), 256):
            some = used[start : start + 256]
            d_table[some] += (some[:, None] == local[None, :]).astype(d_table.dtype) @ wide(d_out)

    def _norm(self, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
        rstd = 1 / self.xp.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
        return x * rstd * weight, rstd

    @staticmethod
    def _norm_backward(d_out: Array, x: Array, weight: Array, rstd: Array) -> tuple[Array, Array]:
        unit = x * rstd[..., None]
        d_unit = d_out * weight
        d_x = rstd[..., None] * (d_unit - unit * (d_unit * unit).mean(axis=-1, keepdims=True))
        return d_x, (d_out * unit).sum(axis=0)

    def rmsnorm(
        self,
        x: Array,
        delta: Array | None,
        weight: Array,
        eps: float,
        total: Array,
        out: Array,
        rstd: Array,
        offset: float = 0.0,
    ) -> None:
        store(total, wide(x) if delta is None else wide(x) + wide(delta))
        normed, scale = self._norm(wide(total), wide(weight) + offset, eps)
        store(out, normed)
        store(rstd, scale)

    def rmsnorm_backward(
        self,
        d_out: Array,
        total: Array,
        weight: Array,
        rstd: Array,
        d_total: Array,
        d_weight: Array | None,
        offset: float = 0.0,
    ) -> None:
        d_x, d_scale = self._norm_backward(wide(d_out), wide(total), wide(weight) + offset, rstd)
        add_to(d_total, d_x)
        if d_weight is not None:
            d_weight += d_scale

    def _head_weights(self, heads: Heads, weights: Array) -> Array:
        is_key = self.xp.arange(heads.queries + heads.kv) >= heads.queries
        return wide(weights)[is_key.astype(np.int32)]

    def head_norm(
        self,
        qkv: Array,
        heads: Heads,
        weights: Array,
        eps: float,
        raw: Array,
        rstd: Array,
        offset: float = 0.0,
    ) -> None:
        raw[...] = qkv[:, : heads.rotated_width]
        by_head = wide(raw).reshape(*rstd.shape, heads.dim)
        normed, scale = self._norm(by_head, self._head_weights(heads, weights) + offset, eps)
        store(qkv[:, : heads.rotated_width], normed)
        store(rstd, scale)

    def head_norm_backward(
        self,
        d_qkv: Array,
        heads: Heads,
        weights: Array,
        raw: Array,
        rstd: Array,
        d_weights: Array | None,
        offset: float = 0.0,
    ) -> None:
        shape = (*rstd.shape, heads.dim)
        d_out = wide(d_qkv[:, : heads.rotated_width]).reshape(shape)
        d_x, d_scale = self._norm_backward(
            d_out, wide(raw).reshape(shape), self._head_weights(heads, weights) + offset, rstd
        )
        store(d_qkv[:, : heads.rotated_width], d_x)
        if d_weights is not None:
            d_weights[0] += d_scale[: heads.queries].sum(axis=0)
            d_weights[1] += d_scale[heads.queries :].sum(axis=0)

    def row_dots(self, x: Array, y: Array, weight: Array | None, sums: Array) -> None:
        store(sums, (wide(x) * wide(y) * (1 if weight is None else wide(weight))).sum(axis=1))

    def split_norm(
        self, x: Array, weight: Array, squares: Array, width: int, eps: float, raw: Array, rstd: Array
    ) -> None:
        raw[...] = x
        store(rstd, 1 / self.xp.sqrt(squares / width + eps))
        store(x, wide(raw) * rstd[:, None] * wide(weight))

    def split_norm_backward(
        self,
        d_x: Array,
        weight: Array,
        raw: Array,
        rstd: Array,
        dots: Array,
        share: float,
        d_weight: Array | None,
    ) -> None:
        scale, pull = rstd[:, None], (dots * share * rstd * rstd)[:, None]
        if d_weight is not None:
            d_weight += (wide(d_x) * wide(raw) * scale).sum(axis=0)
        store(d_x, scale * (wide(d_x) * wide(weight) - wide(raw) * pull))

    def clip(self, x: Array, limit: float, raw: Array) -> None:
        raw[...] = x
        store(x, self.xp.clip(wide(raw), -limit, limit))

    def clip_backward(self, d_x: Array, limit: float, raw: Array) -> None:
        store(d_x, self.xp.where(self.xp.abs(wide(raw)) > limit, 0, wide(d_x)))

    def soft_cap(self, x: Array, cap: float) -> None:
        store(x, cap * self.xp.tanh(wide(x) / cap))

    def add_bias(self, x: Array, bias: Array) -> None:
        store(x, wide(x) + wide(bias))

    def bias_backward(self, d_out: Array, d_bias: Array) -> None:
        d_bias += wide(d_out).sum(axis=0)

    def rope(self, qkv: Array, heads: Heads, positions: Array, table: Array, inverse: bool = False) -> None:
        half = table.shape[1] // 2
        x = wide(qkv[:, : heads.rotated_width]).reshape(len(qkv), heads.queries + heads.kv, heads.dim)
        angles = table[positions][:, None, :]
        cos, sin = angles[..., :half], angles[..., half:] * (-1 if inverse else 1)
        low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        rotated = self.xp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)
        store(qkv[:, : heads.rotated_width], rotated)

    def _sigmoid(self, x: Array) -> Array:
        small = self.xp.exp(-self.xp.abs(x))
        return self.xp.where(x >= 0, 1, small) / (1 + small)

    def _openness(self, gate: Array, gelu: bool) -> Array:
        return self._sigmoid(gate * (GELU_LINEAR + GELU_CUBIC * gate * gate) if gelu else gate)

    def swiglu(self, gate_up: Array, out: Array, gelu: bool = False) -> None:
        gate, up = wide(gate_up[:, : out.shape[1]]), wide(gate_up[:, out.shape[1] :])
        store(out, gate * self._openness(gate, gelu) * up)

    def swiglu_backward(self, d_out: Array, gate_up: Array, gelu: bool = False) -> None:
        width = d_out.shape[1]
        gate, up = wide(gate_up[:, :width]), wide(gate_up[:, width:])
        sigmoid = self._openness(gate, gelu)
        slope = GELU_LINEAR + 3 * GELU_CUBIC * gate * gate if gelu else 1
        d_gate = wide(d_out) * up * sigmoid * (1 + gate * (1 - sigmoid) * slope)
        d_up = wide(d_out) * gate * sigmoid
        store(gate_up[:, :width], d_gate)
        store(gate_up[:, width:], d_up)

    def _log_sum_exp(self, x: Array, axis: int) -> Array:
        peak = x.max(axis=axis, keepdims=True)
        return peak.squeeze(axis) + self.xp.log(self.xp.exp(x - peak).sum(axis=axis))

    def _is_target(self, logits: Array, targets: Array, first_token: int) -> Array:
        return self.xp.arange(logits.shape[1])[None, :] == (targets - first_token)[:, None]

    def logit_stats(self, logits: Array, targets: Array, first_token: int, stats: Array) -> None:
        is_target = self._is_target(logits, targets, first_token)
        stats[:, 0] = self._log_sum_exp(wide(logits), axis=1)
        stats[:, 1] = self.xp.where(is_target, wide(logits), 0).sum(axis=1)

    def cross_entropy(
        self,
        logits: Array,
        targets: Array,
        first_token: int,
        stats: Array,
        scale: float | None,
        loss: Array,
        cap: float = 0.0,
        z_weight: float = 0.0,
        weights: Array | None = None,
    ) -> None:
        lse = self._log_sum_exp(stats[:, :, 0], axis=0)
        loss += (lse - stats[:, :, 1].sum(axis=0)).astype(np.float64).sum()
        if scale is not None:
            softmax = self.xp.exp(wide(logits) - lse[:, None]) * (1 + 2 * z_weight * lse[:, None])
            slope = 1 - (wide(logits) / cap) * (wide(logits) / cap) if cap else 1
            slope = slope if weights is None else slope * weights[:, None]
            store(logits, scale * slope * (softmax - self._is_target(logits, targets, first_token)))

    def _log_softmax(self, logits: Array, stats: Array) -> Array:
        return wide(logits) - self._log_sum_exp(stats[:, :, 0], axis=0)[:, None]

    def kl_divergence(self, p: Array, q: Array, p_stats: Array, q_stats: Array, out: Array) -> None:
        log_p = self._log_softmax(p, p_stats)
        store(out, (self.xp.exp(log_p) * (log_p - self._log_softmax(q, q_stats))).sum(axis=1))

    def kl_gradient(
        self,
        p: Array,
        q: Array,
        p_stats: Array,
        q_stats: Array,
        reverse: Array | None,
        scale: float,
        cap: float,
    ) -> None:
        own, exp = p[:, : q.shape[1]], self.xp.exp
        log_p, log_q = self._log_softmax(own, p_stats), self._log_softmax(q, q_stats)
        pull = exp(log_p) - exp(log_q) if reverse is None else exp(log_p) * (log_p - log_q - reverse[:, None])
        store(own, scale * pull * (1 - (wide(own) / cap) * (wide(own) / cap) if cap else 1))
        p[:, q.shape[1] :] = 0

    def draw_token(self, logits: Array, first_token: int, stats: Array, shares: Array, drawn: Array) -> None:
        sums = self.xp.exp(wide(logits) - stats[:, :1]).astype(np.float64).cumsum(axis=1)
        tokens = (sums <= shares[:, None] * sums[:, -1:]).sum(axis=1) + first_token
        drawn[:, 0] = self.xp.where(self._is_target(logits, tokens, first_token), wide(logits), 0).sum(axis=1)
        store(drawn[:, 1], tokens)

    def keep_above(self, logits: Array, floors: Array, counts: Array) -> None:
        store(counts, (kept := logits > floors[:, None]).sum(axis=1))
        store(logits, self.xp.where(kept, logits, DROPPED))

    def argmax(self, logits: Array, first_token: int, best: Array) -> None:
        best[:, 0] = peaks = wide(logits).max(axis=1)
        tokens = self.xp.arange(logits.shape[1]) + first_token
        store(best[:, 1], -self.xp.where(wide(logits) == peaks[:, None], -tokens, -np.inf).max(axis=1))

    def dropout(self, x: Array, mask: DropoutMask, out: Array, accumulate: bool = False) -> None:
        by_token = mix_bits(mask.token_numbers.astype(np.uint32) ^ np.uint32(mask.key))
        columns = self.xp.arange(mask.first_column, mask.first_column + x.shape[1]).astype(np.uint32)
        bits = mix_bits(by_token[:, None] + columns[None, :] * np.uint32(0x9E3779B9))
        keep = bits >= np.uint32(int(mask.rate * 2**32))
        (add_to if accumulate else store)(out, self.xp.where(keep, wide(x) * (1 / (1 - mask.rate)), 0))

    def widen_nf4(self, matrix: Nf4Matrix, out: Array) -> None:
        columns = self.xp.arange(out.shape[1])
        pairs = matrix.codes[:, columns // 2]
        codes = self.xp.where(columns % 2 == 0, pairs >> 4, pairs & 15)
        scales = matrix.row_scales[:, None] * matrix.block_scales.astype(np.float32) / np.float32(255)
        blocks = (columns + matrix.first_column) // NF4_BLOCK
        store(out, self.xp.asarray(NF4_VALUES)[codes] * scales[:, blocks])
