"""The cases of the operations that every model and optimizer needs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

import numpy as np

from hpcopt.backend.ops import (
    NF4_BLOCK,
    AdamWStep,
    DropoutMask,
    Nf4Matrix,
    SgdStep,
)
from hpcopt.backend.probes.base import Case, CaseMaker, ColumnSlice, Host, call
from hpcopt.backend.reference import ReferenceOps
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import BF16, BYTE, FP32, FP64, INT16, INT32, round_up
from hpcopt.layout.codec import Codec
from hpcopt.layout.moments import MOMENT_BLOCK, moment_bytes, moment_seed


class CoreCases(CaseMaker):
    def matmul(self) -> Iterator[Case]:
        m, k, n = self.tokens, self.hidden, self.width
        # A library picks other kernels for aligned rows, and a weight's gradient is summed by those.
        kinds = (0, 1.0, False), (0, 1.0, True), (3, 0.5, True)
        for flip_a, flip_b, result, kind in product((False, True), (False, True), self.types, kinds):
            margin, scale, accumulate = kind
            a, b = (
                self.matrix(m, k, margin, flip_a, self.dtype),
                self.matrix(k, n, margin, flip_b, self.dtype),
            )
            yield call("matmul", a, b, self.matrix(m, n, margin, False, result), scale, accumulate)
        for accumulate in (False, True):
            yield call("matmul", self.noise(m, 0), self.noise(0, n), self.noise(m, n), 1.0, accumulate)

    def batched_matmul(self) -> Iterator[Case]:
        m, k, n = self.tokens, self.hidden, self.width
        for dtype in self.types:
            x, y = self.noise(3, n, k, dtype=dtype), self.noise(3, m, k, dtype=dtype)
            turned = ColumnSlice(x, slice(None), True)
            yield call("batched_matmul", y, turned, self.noise(3, m, n, dtype=dtype))
            yield call("batched_matmul", x, turned, self.noise(3, n, n, dtype=dtype), 0.5, False, True)
            half = self.fp32(3, k, k)
            yield call("batched_matmul", turned, x, (half + half.mT).astype(dtype), 0.5, True, True)
            yield call(
                "batched_matmul", y[:1], half[:1].astype(dtype), self.noise(1, m, k, dtype=dtype), 2.0, True
            )
        if self.dtype == BF16:  # Whatever is rounded, these stay as they are.
            x, y = (self.noise(3, rows, k).astype(FP32) for rows in (n, m))
            turned = ColumnSlice(x, slice(None), True)
            yield call("batched_matmul", y, turned, self.fp32(3, m, n), 1.0, True, False, True)
            yield call("batched_matmul", turned, x, self.fp32(3, k, k), 0.5, False, False, True)

    def unit_norm(self) -> Iterator[Case]:
        for dtype in self.types:
            x = self.fp32(3, 3 * self.tokens * self.width) * np.array([[5], [0], [1e-3]], FP32)
            yield call("unit_norm", x.astype(dtype), 0.1)

    def copy_block(self) -> Iterator[Case]:
        for types, margins in product(product(self.types, repeat=2), ((0, 8), (3, 0))):
            kinds = zip(margins, types, strict=True)
            yield call("copy_block", *(self.matrix(self.tokens, self.width, n, False, t) for n, t in kinds))

    def combine(self) -> Iterator[Case]:
        for types in product(self.types, repeat=3):
            out, x, y = (self.noise(self.tokens, self.width, dtype=dtype) for dtype in types)
            yield call("combine", out, 0.75, x, -1.5, y)
            yield call("combine", out.ravel(), 1.0, x.ravel())
        x, y = self.rows(), self.rows()
        yield Case((("combine", x, 0.5, x, 2.0, y), ("combine", y, 1.0, x, 0.25, y)))

    def fill_zero(self) -> Iterator[Case]:
        for array in (self.rows(), self.indices(9), np.ones(1, FP64)):
            yield call("fill_zero", array)

    def sum_squares(self) -> Iterator[Case]:
        yield call("sum_squares", self.fp32(self.tokens * self.width), np.full(1, 3.0))

    def gather_rows(self) -> Iterator[Case]:
        table = self.noise(self.width, self.hidden)
        yield call("gather_rows", table, self.indices(self.width + 14), 7, self.rows())

    def scatter_rows(self) -> Iterator[Case]:
        rows = self.random.permutation(self.tokens + 3)[: self.tokens].astype(INT32)
        yield call("scatter_rows", self.rows(), rows, self.noise(self.tokens + 3, self.hidden))

    def embedding_backward(self) -> Iterator[Case]:
        d_table = self.fp32(self.width, self.hidden)
        yield call("embedding_backward", self.rows(), self.indices(self.width + 14), 7, d_table)

    def rmsnorm(self) -> Iterator[Case]:
        x, delta, weight, rstd = self.rows(), self.rows(), self.noise(self.hidden), self.fp32(self.tokens)
        for added, (total, out) in product((None, delta), ((self.rows(), self.rows()), (x, delta))):
            yield call("rmsnorm", x, added, weight, 1e-2, total, out, rstd)
        yield call("rmsnorm", x, None, weight, 1e-2, self.rows(), x, rstd, 1.0)

    def rmsnorm_backward(self) -> Iterator[Case]:
        inputs = self.rows(), self.rows(), self.noise(self.hidden), self.positive(self.tokens)
        for offset, d_weight in ((1.0, None), (0.0, self.fp32(self.hidden))):
            yield call("rmsnorm_backward", *inputs, self.rows(), d_weight, offset)

    def split_rows(self) -> Iterator[tuple[ColumnSlice, Host, Host]]:
        """The queries, then the keys: their columns, their weight, and as many columns by themselves."""
        for start, stop in pairwise((0, self.heads.query_width, self.heads.rotated_width)):
            width = stop - start
            yield (
                ColumnSlice(self.qkv(), slice(start, stop)),
                self.noise(width),
                self.noise(self.tokens, width),
            )

    def row_dots(self) -> Iterator[Case]:
        for x, weight, raw in self.split_rows():
            yield call("row_dots", x, x, None, self.fp32(self.tokens))
            # Terms of one sign, since a sum that cancels has no precision to compare.
            yield call(
                "row_dots",
                replace(x, base=np.abs(x.base)),
                np.abs(raw),
                np.abs(weight),
                self.fp32(self.tokens),
            )

    def split_norm(self) -> Iterator[Case]:
        for x, weight, raw in self.split_rows():
            yield call(
                "split_norm", x, weight, self.positive(self.tokens), 7, 1e-2, raw, self.fp32(self.tokens)
            )

    def split_norm_backward(self) -> Iterator[Case]:
        for d_x, weight, raw in self.split_rows():
            inputs = d_x, weight, raw, self.positive(self.tokens), self.fp32(self.tokens)
            yield call("split_norm_backward", *inputs, 0.0, None)
            yield call("split_norm_backward", *inputs, 0.25, self.fp32(len(weight)))

    def clip(self) -> Iterator[Case]:
        yield call("clip", self.qkv(), 0.75, self.qkv())

    def clip_backward(self) -> Iterator[Case]:
        yield call("clip_backward", self.qkv(), 0.75, self.qkv())

    def soft_cap(self) -> Iterator[Case]:
        for cap in (2.0, 30.0):
            yield call("soft_cap", self.logits()[0], cap)

    def add_bias(self) -> Iterator[Case]:
        yield call("add_bias", self.qkv(), self.noise(self.heads.width))

    def bias_backward(self) -> Iterator[Case]:
        yield call("bias_backward", self.qkv(), self.fp32(self.heads.width))

    def swiglu(self) -> Iterator[Case]:
        gate_up = self.noise(self.tokens, 2 * self.width, spread=3)
        yield call("swiglu", gate_up, self.noise(self.tokens, self.width))
        yield call("swiglu", gate_up, self.noise(self.tokens, self.width), True)

    def swiglu_backward(self) -> Iterator[Case]:
        gate_up = self.noise(self.tokens, 2 * self.width, spread=3)
        yield call("swiglu_backward", self.noise(self.tokens, self.width), gate_up)
        yield call("swiglu_backward", self.noise(self.tokens, self.width), gate_up, True)

    def logits(self) -> tuple[Host, Host, int]:
        return self.noise(self.tokens, self.width, spread=3), self.indices(self.width + 14), 7

    def padded(self, logits: Host) -> ColumnSlice:
        """Of a width that ends within a vector, before values that would outweigh the rest."""
        width = max(1, logits.shape[1] - 3)
        base = np.full((len(logits), round_up(width, 8)), 50, logits.dtype)
        base[:, :width] = logits[:, :width]
        return ColumnSlice(base, slice(width))

    def logit_stats(self) -> Iterator[Case]:
        logits, *targets = self.logits()
        for values in (logits, self.padded(logits)):
            yield call("logit_stats", values, *targets, self.fp32(self.tokens, 2))

    def cross_entropy(self) -> Iterator[Case]:
        for shards, scale, cap in ((1, None, 0.0), (1, 0.5, 0.0), (3, 2.0, 0.0), (2, 0.5, 8.0)):
            logits, stats = self.logits(), self.fp32(shards, self.tokens, 2)
            if cap:
                ReferenceOps().soft_cap(logits[0], cap)
            ReferenceOps().logit_stats(*logits, stats[-1])
            yield call("cross_entropy", *logits, stats, scale, np.full(1, 3.0), cap)
        yield call(
            "cross_entropy", self.padded(logits[0]), *logits[1:], stats, scale, np.full(1, 3.0), cap, 0.1
        )

        weights = self.fp32(self.tokens)
        yield call("cross_entropy", *logits, stats, scale, np.full(1, 3.0), cap, 0.0, weights)

    def _two_models(self, shards: int) -> tuple[Host, Host, Host, Host]:
        (p, targets, first), q = self.logits(), self.logits()[0]
        stats = self.fp32(shards, self.tokens, 2), self.fp32(shards, self.tokens, 2)
        for logits, own in zip((p, q), stats, strict=True):
            ReferenceOps().logit_stats(logits, targets, first, own[-1])
        return p, q, *stats

    def kl_divergence(self) -> Iterator[Case]:
        p, q, *stats = self._two_models(1)
        yield call("kl_divergence", p, q, *stats, self.fp32(self.tokens))
        p, q, *stats = self._two_models(3)
        yield call("kl_divergence", self.padded(p), self.padded(q), *stats, self.fp32(self.tokens))

    def kl_gradient(self) -> Iterator[Case]:
        for shards, reverse, cap in ((1, None, 0.0), (2, self.fp32(self.tokens), 20.0)):
            p, q, *stats = self._two_models(shards)
            yield call("kl_gradient", p, q, *stats, reverse, 0.5, cap)
            narrower = ColumnSlice(self.padded(q).base, slice(max(1, self.width - 6)))
            yield call("kl_gradient", self.padded(p), narrower, *stats, reverse, 0.5, cap)

    def draw_token(self) -> Iterator[Case]:
        """Each share lies in the middle of a likely token's, where rounding cannot change the result."""
        logits, targets, first = self.logits()
        for values in (logits, logits.astype(FP32), self.padded(logits)):
            own = logits[:, : max(1, logits.shape[1] - 3)] if isinstance(values, ColumnSlice) else values
            ReferenceOps().logit_stats(own, targets, first, stats := self.fp32(self.tokens, 2))
            softmax = np.exp(own.astype(np.float64) - stats[:, :1])
            picks = (self.random.random(softmax.shape) * (softmax > 1e-4)).argmax(axis=1)
            shares = (softmax.cumsum(axis=1) - softmax / 2)[np.arange(len(own)), picks]
            yield call("draw_token", values, first, stats, shares, self.fp32(self.tokens, 2))

    def keep_above(self) -> Iterator[Case]:
        logits = self.logits()[0].astype(FP32)
        yield call("keep_above", logits, logits[:, 0].astype(np.float64), self.fp32(self.tokens))

    def argmax(self) -> Iterator[Case]:
        logits = self.logits()[0]
        for values in (logits, np.minimum(np.rint(logits.astype(FP32)), 2) - 9):  # ties, all below zero
            yield call("argmax", values.astype(self.dtype), 7, self.fp32(self.tokens, 2))
        yield call("argmax", self.padded(logits), 7, self.fp32(self.tokens, 2))

    def dropout(self) -> Iterator[Case]:
        mask = DropoutMask(0xDEADBEEF, 0.3, self.indices(2**31 - 1), 5)
        for accumulate in (False, True):
            yield call("dropout", self.rows(), mask, self.rows(), accumulate)

    def widen_nf4(self) -> Iterator[Case]:
        for first in (0, NF4_BLOCK - 3):
            widths = ceil_div(self.hidden, 2), ceil_div(self.hidden + first, NF4_BLOCK)
            codes, scales = (self.random.integers(0, 256, (self.width, n)).astype(BYTE) for n in widths)
            matrix = Nf4Matrix(codes, scales, self.positive(self.width), first)
            yield call("widen_nf4", matrix, self.noise(self.width, self.hidden))

    def split(self) -> tuple[Host, Host]:
        size = self.tokens * self.width
        return self.noise(size, dtype=BF16), self.random.integers(-(2**15), 2**15, size).astype(INT16)

    def split_master(self) -> Iterator[Case]:
        x, (low, rest) = self.fp32(self.tokens * self.width), self.split()
        edges = np.array([0x3F808000, 0xBF818000, 0x3F807FFF, 0x7FFFFFFF, 0xFF800000, 0], np.uint32)
        x.view(np.uint32)[: len(edges)] = edges[: len(x)]
        for kept in (rest, None):
            yield call("split_master", x, low, kept)

    def join_master(self) -> Iterator[Case]:
        (low, rest), out = self.split(), self.fp32(self.tokens * self.width)
        yield Case((("join_master", low, rest, out), ("split_master", out, *self.split())))

    def on_split_master(self, operation: str, *arguments: Any) -> Iterator[Case]:
        """The last bits of a weight may round either way, so they are compared as part of it."""
        if self.dtype == BF16:
            low, rest = self.split()
            calls = (operation, rest, *arguments, low), ("join_master", low, rest, self.fp32(len(low)))
            yield Case(calls, private=rest)

    def moments(self) -> Iterator[tuple[Host, bool, Host]]:
        """Values of more sizes than a block spans, then zeros, and noise of the size of their bytes."""
        size = round_up(self.tokens * self.width, MOMENT_BLOCK) + MOMENT_BLOCK
        x = self.fp32(size) * np.exp(6 * self.fp32(size) - 20)
        x[-MOMENT_BLOCK - 3 :] = 0
        for signed in (True, False):
            noise = self.random.integers(0, 256, moment_bytes(size)).astype(BYTE)
            yield x if signed else np.abs(x), signed, noise

    def pack_moment(self) -> Iterator[Case]:
        for x, signed, packed in self.moments():
            yield call("pack_moment", x, signed, moment_seed(3), packed)

    def unpack_moment(self) -> Iterator[Case]:
        """Packing again shows an error in the smallest values too."""
        for x, signed, packed in self.moments():
            ReferenceOps().pack_moment(x, signed, 0, packed)
            out = self.fp32(len(x))
            yield Case(
                (("unpack_moment", packed, signed, out), ("pack_moment", out, signed, 1, packed[::-1].copy()))
            )

    def adamw(self) -> Iterator[Case]:
        size = self.tokens * self.width
        for count, low in ((1, None), (7, self.noise(size))):
            state = self.fp32(size), self.fp32(size), self.fp32(size), self.positive(size)
            step = AdamWStep(0.1, 0.9, 0.95, 1e-2, 0.2, count, 0.5)
            yield call("adamw", *state, step, low)
        yield from self.on_split_master("adamw", *state[1:], step)

    def sgd(self) -> Iterator[Case]:
        size = self.tokens * self.width
        for step in (
            SgdStep(0.1, 0.0, 0.0, False, 0.2, 2, 0.5),
            SgdStep(0.1, 0.9, 0.3, False, 0.0, 1),
            SgdStep(0.1, 0.9, 0.3, False, 0.2, 2),
            SgdStep(0.1, 0.9, 0.0, True, 0.2, 2, 0.5),
        ):
            velocity = self.fp32(size) if step.momentum else None
            for low in (None, self.noise(size)):
                yield call("sgd", self.fp32(size), self.fp32(size), velocity, step, low)
        yield from self.on_split_master("sgd", self.fp32(size), velocity, step)

    def packed(self) -> Iterator[tuple[Host, Codec, Host]]:
        """Values that end in a short block, their codec, and noise of the size of their bytes."""
        for codec in (Codec("int8"), Codec("int4"), Codec("topk", 0.03), Codec("topk")):
            size = self.tokens * self.width
            x = self.fp32(size and size + codec.block)
            x[: codec.block] = np.rint(4 * x[: codec.block])  # ties
            yield (
                x,
                codec,
                self.random.integers(0, 256, codec.blocks(len(x)) * codec.block_bytes).astype(BYTE),
            )

    def pack(self) -> Iterator[Case]:
        for arguments in self.packed():
            yield call("pack", *arguments)

    def unpack(self) -> Iterator[Case]:
        for x, codec, packed in self.packed():
            ReferenceOps().pack(x, codec, packed)
            yield call("unpack", packed, codec, -0.75, self.fp32(len(x)))
