"""The cases of attention's operations."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from hpcopt.backend.cpu.scratch import KEYS
from hpcopt.backend.cuda.scratch import CACHE_TILE
from hpcopt.backend.ops import (
    AttentionArgs,
    CacheRows,
    Examples,
    Heads,
)
from hpcopt.backend.probes.base import Case, CaseMaker, ColumnSlice, Host, call
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP32, INT32


class AttentionCases(CaseMaker):
    def head_state(self) -> tuple[Host, Host]:
        count = self.heads.queries + self.heads.kv
        return self.noise(self.tokens, self.heads.rotated_width), self.positive(self.tokens, count)

    def head_norm(self) -> Iterator[Case]:
        weights = self.noise(2, self.heads.dim)
        for offset in (0.0, 1.0):
            yield call("head_norm", self.qkv(), self.heads, weights, 1e-2, *self.head_state(), offset)

    def head_norm_backward(self) -> Iterator[Case]:
        weights = self.noise(2, self.heads.dim)
        for offset, d_weights in ((1.0, None), (0.0, self.fp32(2, self.heads.dim))):
            state = self.head_state()
            yield call("head_norm_backward", self.qkv(), self.heads, weights, *state, d_weights, offset)

    def rope(self) -> Iterator[Case]:
        half = self.heads.dim // 2
        for pairs, inverse in ((half, False), (half, True), (ceil_div(half, 2), False)):
            angles = self.positive(11, pairs) * 3
            table = np.hstack([np.cos(angles), np.sin(angles)])
            yield call("rope", self.qkv(), self.heads, self.indices(11), table, inverse)
        queries = ColumnSlice(self.qkv(), slice(self.heads.query_width))
        yield call("rope", queries, Heads(self.heads.queries, 0, self.heads.dim), self.indices(11), table)

    def join_latent(self) -> Iterator[Case]:
        heads, dim = min(3, self.heads.queries), self.heads.dim
        turning, values = 2 * ceil_div(dim, 6), ceil_div(2 * dim, 3)
        widths = heads * dim, heads * (dim - turning + values), turning
        for flags in product((False, True), repeat=2):
            parts = (self.matrix(self.tokens, width, 3, False, self.dtype) for width in widths)
            yield call("join_latent", *parts, self.noise(self.tokens, 3 * heads * dim), dim, *flags)

    def sink_state(self, margin: int) -> tuple[ColumnSlice, ColumnSlice, ColumnSlice, Host]:
        """`d_out`, `out`, `lse` and `sinks`."""
        tokens, heads = self.tokens, self.heads
        d_out, out = (self.matrix(tokens, heads.query_width, margin, False, self.dtype) for _ in range(2))
        return d_out, out, self.matrix(tokens, heads.queries, margin, False, FP32), self.noise(heads.queries)

    def add_sinks(self) -> Iterator[Case]:
        yield from (call("add_sinks", *self.sink_state(margin)[1:]) for margin in (0, 3))

    def sinks_backward(self) -> Iterator[Case]:
        for margin in (0, 3):
            yield call("sinks_backward", *self.sink_state(margin), self.fp32(self.heads.queries))

    def scored(self, *shape: int) -> Host:
        """Queries and keys whose scores are of the order of 1, whatever their scale."""
        return self.noise(*shape, spread=(self.heads.dim**-0.5 / self.heads.score_scale) ** 0.5)

    def attention(self) -> Iterator[Case]:
        edges = np.cumsum((0, *self.sizes.lengths)).astype(INT32)
        positions = (np.arange(self.tokens) - np.repeat(edges[:-1], np.diff(edges))).astype(INT32)
        for window in self.sizes.windows:
            qkv, examples = self.scored(self.tokens, self.heads.width), Examples(edges, edges, positions)
            out, d_out = (self.noise(self.tokens, self.heads.query_width) for _ in range(2))
            lse = self.fp32(self.tokens, self.heads.queries)
            args = AttentionArgs(qkv, self.heads, examples, window, out, lse)
            calls = ("attention", args), ("attention_backward", args, d_out, self.qkv())
            yield Case(calls, rounds_midway=True)

    def cached_attention(self) -> Iterator[Case]:
        """Sequences that span two tiles of keys, a part of one, and a single key."""
        heads, longest = self.heads, max(KEYS, CACHE_TILE) + 5
        edges = np.array([(1, 1 + longest), (9, 30), (0, 1)], INT32)[: self.tokens]
        cache = self.scored(longest + 2, 2 * heads.kv * heads.dim)
        inputs = self.scored(len(edges), heads.width), heads, cache, CacheRows(edges, edges)
        for window in self.sizes.windows:
            yield call("cached_attention", *inputs, window, self.noise(len(edges), heads.query_width))
        queries, out = (self.scored(len(edges), heads.query_width) for _ in range(2))
        inputs = queries, heads, self.scored(longest + 2, heads.kv * heads.dim), CacheRows(edges, edges)
        yield call("cached_attention", *inputs, 0, out, self.fp32(len(edges), heads.queries))
