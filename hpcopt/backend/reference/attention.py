"""Attention a block of queries at a time, so that memory is linear in the sequence length."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from hpcopt.backend.ops import Array, AttentionArgs, CacheRows, Examples, Heads
from hpcopt.backend.reference.common import ArrayOps, add_to, store, wide

BLOCK = 64


def _blocks(examples: Examples, window: int) -> Iterator[tuple[slice, slice]]:
    """Each block of queries, with the keys that any of them sees."""
    for start, stop in pairwise(examples.edges.tolist()):
        for first in range(start, stop, BLOCK):
            last = min(first + BLOCK, stop)
            yield slice(first, last), slice(max(start, first - window + 1) if window else start, last)


def _by_head(x: Array, heads: Heads) -> Array:
    """[tokens, n * dim] as [kv, n / kv, tokens, dim]."""
    members = x.shape[1] // (heads.kv * heads.dim)
    return wide(x).reshape(len(x), heads.kv, members, heads.dim).transpose(1, 2, 0, 3)


def _by_token(x: Array) -> Array:
    return x.transpose(2, 0, 1, 3)


def _columns(qkv: Array, heads: Heads) -> tuple[Array, Array, Array]:
    first, second = heads.query_width, heads.rotated_width
    return qkv[:, :first], qkv[:, first:second], qkv[:, second:]


class AttentionOps(ArrayOps):
    def _scores(self, q: Array, k: Array, heads: Heads) -> Array:
        scores = q @ k.swapaxes(2, 3) * heads.score_scale
        return heads.cap * self.xp.tanh(scores / heads.cap) if heads.cap else scores

    def _masked(self, scores: Array, rows: slice, keys: slice, window: int) -> Array:
        distance = self.xp.arange(rows.start, rows.stop)[:, None] - self.xp.arange(keys.start, keys.stop)
        visible = (distance >= 0) & (distance < window) if window else distance >= 0
        return self.xp.where(visible, scores, -np.inf)

    def attention(self, args: AttentionArgs) -> None:
        qkv, heads, examples, window, out, lse = args
        q, k, v = (_by_head(part, heads) for part in _columns(qkv, heads))
        for rows, keys in _blocks(examples, window):
            scores = self._masked(self._scores(q[:, :, rows], k[:, :, keys], heads), rows, keys, window)
            peak = scores.max(axis=3, keepdims=True)
            weights = self.xp.exp(scores - peak)
            total = weights.sum(axis=3, keepdims=True)
            store(out[rows], _by_token(weights @ v[:, :, keys] / total))
            store(lse[rows], _by_token(peak + self.xp.log(total)))

    def attention_backward(self, args: AttentionArgs, d_out: Array, d_qkv: Array) -> None:
        qkv, heads, examples, window, out, lse = args
        q, k, v = (_by_head(part, heads) for part in _columns(qkv, heads))
        d_o = _by_head(d_out, heads)
        expected = (d_o * _by_head(out, heads)).sum(axis=3, keepdims=True)
        log_totals = lse.T.reshape(expected.shape)
        d_q, d_k, d_v = (self.xp.zeros_like(part) for part in (q, k, v))
        for rows, keys in _blocks(examples, window):
            scores = self._scores(q[:, :, rows], k[:, :, keys], heads)
            weights = self.xp.exp(self._masked(scores, rows, keys, window) - log_totals[:, :, rows])
            d_weights = d_o[:, :, rows] @ v[:, :, keys].swapaxes(2, 3)
            d_scores = weights * (d_weights - expected[:, :, rows]) * heads.score_scale
            if heads.cap:
                d_scores = d_scores * (1 - scores * scores / heads.cap**2)
            d_q[:, :, rows] = d_scores @ k[:, :, keys]
            d_k[:, :, keys] += (d_scores.swapaxes(2, 3) @ q[:, :, rows]).sum(axis=1, keepdims=True)
            d_v[:, :, keys] += (weights.swapaxes(2, 3) @ d_o[:, :, rows]).sum(axis=1, keepdims=True)
        for target, gradient in zip(_columns(d_qkv, heads), (d_q, d_k, d_v), strict=True):
            store(target, _by_token(gradient))

    def add_sinks(self, out: Array, lse: Array, sinks: Array) -> None:
        with_sinks = self.xp.logaddexp(lse, wide(sinks))
        store(out, wide(out) * self.xp.exp(lse - with_sinks).repeat(out.shape[1] // len(sinks), axis=1))
        store(lse, with_sinks)

    def sinks_backward(self, d_out: Array, out: Array, lse: Array, sinks: Array, d_sinks: Array) -> None:
        expected = (wide(d_out) * wide(out)).reshape(*lse.shape, out.shape[1] // len(sinks)).sum(axis=2)
        add_to(d_sinks, -(self.xp.exp(wide(sinks) - lse) * expected).sum(axis=0))

    def cached_attention(
        self, qkv: Array, heads: Heads, cache: Array, rows: CacheRows, window: int, out: Array, lse: Array = None
    ) -> None:  # fmt: skip
        queries, width = _by_head(_columns(qkv, heads)[0], heads), heads.kv * heads.dim
        for token, (start, stop) in enumerate(rows.edges.tolist()):
            seen = cache[max(start, stop - window) if window else start : stop]
            k, v = _by_head(seen[:, :width], heads), _by_head(seen[:, -width:], heads)
            scores = self._scores(queries[:, :, token : token + 1], k, heads)
            weights = self.xp.exp(scores - (peak := scores.max(axis=3, keepdims=True)))
            store(out[token], weights @ v / (total := weights.sum(axis=3, keepdims=True)))
            if lse is not None:
                store(lse[token], peak + self.xp.log(total))

    def join_latent(
        self, queries: Array, keys_values: Array, shared: Array, qkv: Array, dim: int, interleaved: bool, inverse: bool
    ) -> None:  # fmt: skip
        xp, (tokens, turning), heads = self.xp, shared.shape, queries.shape[1] // dim
        q, kv = (wide(x).reshape(tokens, heads, x.shape[1] // heads) for x in (queries, keys_values))
        plain, order = dim - turning, xp.arange(turning).reshape(-1, 1 + interleaved).T.ravel()
        if inverse:
            undone = xp.arange(turning).reshape(1 + interleaved, -1).T.ravel()
            q, k, v = wide(qkv).reshape(tokens, 3, heads, dim).swapaxes(0, 1)
            store(queries, xp.concatenate([q[..., turning:], q[..., undone]], axis=2))
            store(keys_values, xp.concatenate([k[..., turning:], v[..., : kv.shape[2] - plain]], axis=2))
            store(shared, k[..., undone].sum(axis=1))
            return
        joined = xp.zeros((3, tokens, heads, dim), q.dtype)
        joined[0, ..., :turning], joined[0, ..., turning:] = q[..., plain + order], q[..., :plain]
        joined[1, ..., :turning], joined[1, ..., turning:] = wide(shared)[:, None, order], kv[..., :plain]
        joined[2, ..., : kv.shape[2] - plain] = kv[..., plain:]
        store(qkv, joined.swapaxes(0, 1))
