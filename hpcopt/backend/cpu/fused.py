"""The operations as launches of the compiled kernels."""

import math
from collections.abc import Mapping

from hpcopt.backend.cpu import library
from hpcopt.backend.cpu.arguments import KINDS, has_rows
from hpcopt.backend.cpu.blocking import cut_matmul
from hpcopt.backend.cpu.fused_experts import FusedExperts
from hpcopt.backend.cpu.fused_recurrent import FusedRecurrent
from hpcopt.backend.cpu.pool import Pool
from hpcopt.backend.cpu.scratch import BLOCK_INNER, PARTS_PER_THREAD, WIDE_COLUMNS
from hpcopt.backend.cpu.target import LANES, MULTIPLIES_BF16, REGISTERS
from hpcopt.backend.ops import (
    DROPPED,
    AdamWStep,
    Array,
    AttentionArgs,
    CacheRows,
    DropoutMask,
    Heads,
    Nf4Matrix,
    SgdStep,
)
from hpcopt.backend.workload import Workload
from hpcopt.layout.buffers import BF16, BYTE, FP32, INT32
from hpcopt.layout.codec import Codec
from hpcopt.layout.moments import MOMENT_BLOCK

VALUES_PER_PART = 1 << 14
"""Less work than this is not worth a thread."""
DOT_ROWS, FEW_ROWS = 3, REGISTERS // 8 * LANES
STREAMED_WEIGHTS = 1 << 16
STREAMED_INNER = (WIDE_COLUMNS // FEW_ROWS - 1) * BLOCK_INNER


def _stacked(x: Array) -> tuple[Array, bool]:
    """A stack of matrices as it is stored, one below the other, and whether that is their transposes."""
    flipped = not x.flags.c_contiguous
    stored = x.swapaxes(1, 2) if flipped else x
    assert stored.flags.c_contiguous
    return stored.reshape(-1, stored.shape[2]), flipped


class FusedOps(FusedExperts, FusedRecurrent):
    def __init__(
        self, workload: Workload, scratch: Mapping[str, Array], pairs: bool = MULTIPLIES_BF16
    ) -> None:
        """With `pairs`, bf16 operands are multiplied as they are; otherwise they are widened first."""
        if workload.dtype not in KINDS:
            raise RuntimeError(f"this processor cannot convert {workload.dtype}")
        self.pool = Pool(library.load(), workload.threads)
        self._run = self.pool.run
        self._threads, self._pairs = workload.threads, pairs
        self._most_parts = 1 if workload.threads == 1 else workload.threads * PARTS_PER_THREAD
        self._tiles, self._keys, self._d_keys, self._column_sums, self._sums = (
            scratch[f"cpu.{name}"] for name in ("tiles", "keys", "d_keys", "column_sums", "sums")
        )

    def _parts(self, x: Array) -> int:
        return min(self._most_parts, x.size // VALUES_PER_PART) or 1

    def _paired(self, operand: Array) -> bool:
        return bool(self._pairs and operand.dtype == BF16)

    def _streams(self, a: Array, weights: Array, *result: object) -> bool:
        """False where `a` is too large, or the weights are too few to be worth it."""
        paired = self._paired(a)
        if not a.size or weights.size < STREAMED_WEIGHTS:
            return False
        if len(a) <= DOT_ROWS:
            self._run("matmul_by_dots", self._parts(weights), a, weights, *result, self._tiles)
        elif a.shape[1] <= (2 if paired else 1) * STREAMED_INNER:
            self._run(
                "matmul_transposed",
                min(self._threads, self._parts(weights)),
                paired,
                a,
                weights,
                *result,
                self._tiles,
            )
        else:
            return False
        return True

    def matmul(self, a: Array, b: Array, out: Array, scale: float = 1.0, accumulate: bool = False) -> None:
        (rows, columns), inner = out.shape, len(b)
        assert a.shape == (rows, inner) and b.shape[1] == columns
        if (
            rows <= FEW_ROWS
            and has_rows(a)
            and not has_rows(b)
            and self._streams(a, b.T, out, scale, accumulate)
        ):
            return
        if rows and columns:
            left = (a, False) if has_rows(a) else (a.T, True)
            right = (b, False) if has_rows(b) else (b.T, True)
            paired, low = self._paired(a), out.itemsize == 2
            parts, *block = cut_matmul(rows, inner, columns, self._threads, low, paired and left[1])
            how = scale, accumulate, 1, False, *block
            self._run("matmul", parts, paired, *left, *right, out, *how, self._tiles)

    def batched_matmul(
        self, a: Array, b: Array, out: Array, scale: float = 1.0, accumulate: bool = False, symmetric: bool = False,
        rough: bool = False,
    ) -> None:  # fmt: skip
        if not out.size:
            return
        (batch, rows, columns), paired = out.shape, self._paired(a) or (rough and self._pairs)
        left, right, (results, _) = map(_stacked, (a, b, out))
        # A matrix is cut only where whole ones would not keep all threads busy to the end.
        threads = 1 if batch >= self._most_parts else self._threads // math.gcd(self._threads, batch)
        parts, *block = cut_matmul(rows, a.shape[2], columns, threads, out.itemsize == 2, paired and left[1])
        how = scale, accumulate, batch, symmetric, *block
        parts = batch * parts if self._threads > 1 else 1
        self._run("matmul", parts, paired, *left, *right, results, *how, self._tiles)
        if symmetric:
            self._run("mirror", self._parts(out), results, batch, self._tiles)

    def unit_norm(self, x: Array, least: float) -> None:
        self._run("unit_norm", self._parts(x), x, least)

    def copy_block(self, x: Array, out: Array) -> None:
        self._run("copy_block", self._parts(x), x, out)

    def call_each(self, calls: Array) -> None:
        """Makes the C calls [parts, calls, 6] of each part in order, on the rank's threads."""
        self._run("call_each", len(calls), calls, calls.size // 6)

    def combine(self, out: Array, a: float, x: Array, b: float = 0.0, y: Array | None = None) -> None:
        self._run("combine", self._parts(out), out, a, x, b, y)

    def fill_zero(self, out: Array) -> None:
        self._run("fill_zero", min(self._threads, self._parts(out)), out.view(BYTE), out.nbytes)

    def _add_sums(self, parts: int, total: Array) -> None:
        total[0] += sum(self._sums[:parts].tolist())

    def sum_squares(self, x: Array, total: Array) -> None:
        self._run("sum_squares", parts := self._parts(x), x, self._sums)
        self._add_sums(parts, total)

    def gather_rows(self, table: Array, rows: Array, first_row: int, out: Array) -> None:
        self._run("gather_rows", self._parts(out), table, rows, first_row, out)

    def scatter_rows(self, x: Array, rows: Array, out: Array) -> None:
        self._run("scatter_rows", self._parts(x), x, rows, 0, out, False)

    def embedding_backward(self, d_out: Array, rows: Array, first_row: int, d_table: Array) -> None:
        self._run("scatter_rows", self._parts(d_out), d_out, rows, first_row, d_table, True)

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
        self._run("rmsnorm", self._parts(x), x, delta, weight, eps, total, out, rstd, offset)

    def _run_summing(self, name: str, d_weight: Array | None, d_out: Array, *arguments: Array) -> None:
        """Runs a kernel that leaves each part's gradient of the weights in a row, and adds the rows up."""
        parts = self._parts(d_out)
        if d_weight is None:
            self._run(name, parts, d_out, *arguments, None)
        else:
            sums = self._column_sums[:parts, : d_weight.size]
            assert sums.shape[1] == d_weight.size, "the norm is wider than the workload declared"
            self._run(name, parts, d_out, *arguments, sums)
            self._run("add_column_sums", 1, sums, d_weight)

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
        self._run_summing("rmsnorm_backward", d_weight, d_out, total, weight, rstd, d_total, offset)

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
        self._run("head_norm", self._parts(raw), qkv, heads.queries, weights, eps, raw, rstd, offset)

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
        self._run_summing("head_norm_backward", d_weights, d_qkv, heads.queries, weights, raw, rstd, offset)

    def row_dots(self, x: Array, y: Array, weight: Array | None, sums: Array) -> None:
        self._run("row_dots", self._parts(x), x, y, weight, sums)

    def split_norm(
        self, x: Array, weight: Array, squares: Array, width: int, eps: float, raw: Array, rstd: Array
    ) -> None:
        self._run("split_norm", self._parts(x), x, weight, squares, width, eps, raw, rstd)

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
        if d_weight is not None:
            self._run("split_norm_weights", min(self._threads, self._parts(d_x)), d_x, raw, rstd, d_weight)
        self._run("split_norm_backward", self._parts(d_x), d_x, weight, raw, rstd, dots, share)

    def clip(self, x: Array, limit: float, raw: Array) -> None:
        self._run("clip", self._parts(x), x, limit, raw)

    def clip_backward(self, d_x: Array, limit: float, raw: Array) -> None:
        self._run("clip_backward", self._parts(d_x), d_x, limit, raw)

    def soft_cap(self, x: Array, cap: float) -> None:
        self._run("soft_cap", self._parts(x), x, cap)

    def add_bias(self, x: Array, bias: Array) -> None:
        self._run("add_bias", self._parts(x), x, bias)

    def bias_backward(self, d_out: Array, d_bias: Array) -> None:
        self._run("add_column_sums", min(self._threads, self._parts(d_out)), d_out, d_bias)

    def rope(self, qkv: Array, heads: Heads, positions: Array, table: Array, inverse: bool = False) -> None:
        sign = -1.0 if inverse else 1.0
        self._run("rope", self._parts(qkv), qkv, heads.queries + heads.kv, heads.dim, positions, table, sign)

    def _attend(self, args: AttentionArgs, shares: int, d_out: Array = None, d_qkv: Array = None) -> None:
        qkv, heads, examples, window, out, lse = args
        planes, tokens, dim = self._keys.shape
        assert len(qkv) <= tokens and 2 * heads.kv <= planes and heads.dim <= dim, "larger than the workload"
        parts, paired, inputs = self._parts(qkv), self._paired(qkv), (qkv, heads.kv, heads.dim)
        if paired:
            self._run("pair_keys", parts, *inputs, d_out is not None, self._keys)
        else:
            self._run("pack_keys", parts, *inputs, self._keys)
        scores = examples.edges, len(examples.edges) - 1, window, heads.score_scale, heads.cap
        arrays = out, lse, d_out, d_qkv, self._keys, self._d_keys, shares, self._tiles
        self._run("attention", heads.kv * shares if parts > 1 else 1, paired, *inputs, *scores, *arrays)

    def attention(self, args: AttentionArgs) -> None:
        self._attend(args, self._most_parts)

    def attention_backward(self, args: AttentionArgs, d_out: Array, d_qkv: Array) -> None:
        shares = len(self._d_keys)
        self._attend(args, shares, d_out, d_qkv)
        packed = self._paired(args.qkv), self._d_keys, shares, args.heads.kv, args.heads.dim
        self._run("unpack_d_keys", self._parts(args.qkv), *packed, d_qkv)

    def add_sinks(self, out: Array, lse: Array, sinks: Array) -> None:
        self._run("add_sinks", self._parts(out), out, lse, sinks)

    def sinks_backward(self, d_out: Array, out: Array, lse: Array, sinks: Array, d_sinks: Array) -> None:
        self._run("sinks_backward", min(self._threads, self._parts(out)), d_out, out, lse, sinks, d_sinks)

    def cached_attention(
        self, qkv: Array, heads: Heads, cache: Array, rows: CacheRows, window: int, out: Array, lse: Array = None
    ) -> None:  # fmt: skip
        parts, layout = min(self._most_parts, len(qkv) * heads.queries) or 1, (heads.kv, heads.dim)
        scores = window, heads.score_scale, heads.cap
        self._run(
            "cached_attention", parts, qkv, *layout, cache, rows.device_edges, *scores, out, lse, self._tiles
        )

    def join_latent(
        self, queries: Array, keys_values: Array, shared: Array, qkv: Array, dim: int, interleaved: bool, inverse: bool
    ) -> None:  # fmt: skip
        self._run(
            "join_latent", self._parts(qkv), queries, keys_values, shared, qkv, dim, interleaved, inverse
        )

    def swiglu(self, gate_up: Array, out: Array, gelu: bool = False) -> None:
        self._run("swiglu", self._parts(gate_up), gate_up, out, gelu)

    def swiglu_backward(self, d_out: Array, gate_up: Array, gelu: bool = False) -> None:
        self._run("swiglu_backward", self._parts(gate_up), d_out, gate_up, gelu)

    def logit_stats(self, logits: Array, targets: Array, first_token: int, stats: Array) -> None:
        self._run("logit_stats", self._parts(logits), logits, targets, first_token, stats)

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
        parts = 1 if scale is None else self._parts(logits)
        gradient = scale is not None, scale or 0.0, cap, z_weight, weights is not None, weights
        self._run(
            "cross_entropy", parts, logits, targets, first_token, stats, len(stats), *gradient, self._sums
        )
        self._add_sums(parts, loss)

    def kl_divergence(self, p: Array, q: Array, p_stats: Array, q_stats: Array, out: Array) -> None:
        self._run("kl_divergence", self._parts(p), p, q, p_stats, q_stats, len(p_stats), out)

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
        stats = p_stats, q_stats, len(p_stats)
        self._run("kl_gradient", self._parts(p), p, q, *stats, reverse is not None, reverse, scale, cap)

    def draw_token(self, logits: Array, first_token: int, stats: Array, shares: Array, drawn: Array) -> None:
        self._run("draw_token", self._parts(logits), logits, first_token, stats, shares, drawn)

    def keep_above(self, logits: Array, floors: Array, counts: Array) -> None:
        self._run("keep_above", self._parts(logits), logits, floors, DROPPED, counts)

    def argmax(self, logits: Array, first_token: int, best: Array) -> None:
        self._run("argmax", self._parts(logits), logits, first_token, best)

    def dropout(self, x: Array, mask: DropoutMask, out: Array, accumulate: bool = False) -> None:
        place = mask.key, mask.token_numbers, mask.first_column
        threshold, scale = int(mask.rate * 2**32), 1 / (1 - mask.rate)
        self._run("dropout", self._parts(x), x, *place, threshold, scale, out, accumulate)

    def widen_nf4(self, matrix: Nf4Matrix, out: Array) -> None:
        scales = matrix.block_scales, matrix.block_scales.shape[1], matrix.row_scales
        self._run("widen_nf4", self._parts(out), matrix.codes, *scales, matrix.first_column, out)

    def adamw(
        self, master: Array, gradient: Array, mean: Array, square: Array, step: AdamWStep, low: Array | None
    ) -> None:
        rates = step.gradient_scale, 1 - step.beta1, step.beta2, 1 - step.beta2
        root = (1 - step.beta2**step.count) ** -0.5, step.eps
        move = 1 - step.learning_rate * step.weight_decay, step.learning_rate / (1 - step.beta1**step.count)
        self._run("adamw", self._parts(master), master, gradient, mean, square, low, *rates, *root, *move)

    def sgd(
        self, master: Array, gradient: Array, velocity: Array | None, step: SgdStep, low: Array | None
    ) -> None:
        direction = step.gradient_scale, step.weight_decay
        momentum = step.momentum, 1 - step.dampening, step.count == 1, step.nesterov
        state = master, gradient, velocity, low
        self._run("sgd", self._parts(master), *state, *direction, *momentum, step.learning_rate)

    def split_master(self, x: Array, low: Array, rest: Array | None) -> None:
        self._run("split_master", self._parts(x), x, low, rest)

    def join_master(self, low: Array, rest: Array, out: Array) -> None:
        self._run("join_master", self._parts(out), low, rest, out)

    def pack_moment(self, x: Array, signed: bool, seed: int, packed: Array) -> None:
        blocks = x.size // MOMENT_BLOCK
        self._run("pack_moment", self._parts(x), x, blocks, signed, seed, packed, packed.view(INT32))

    def unpack_moment(self, packed: Array, signed: bool, out: Array) -> None:
        blocks = out.size // MOMENT_BLOCK
        self._run("unpack_moment", self._parts(out), packed, packed.view(INT32), blocks, signed, out)

    def _run_codec(self, action: str, values: Array, codec: Codec, packed: Array, *rest: Array) -> None:
        assert values.dtype == FP32 and packed.size >= codec.blocks(values.size) * codec.block_bytes
        if codec.kind == "topk":
            name, layout = "topk", [codec.block_bytes, codec.bitmap_start, codec.kept, codec.low_bits]
        else:
            name, layout = "ints", [codec.code_bits]
        self._run(f"{action}_{name}", self._parts(values), values, packed, *layout, *rest)

    def pack(self, x: Array, codec: Codec, packed: Array) -> None:
        self._run_codec("pack", x, codec, packed, *([self._tiles] if codec.kind == "topk" else []))

    def unpack(self, packed: Array, codec: Codec, scale: float, out: Array) -> None:
        self._run_codec("unpack", out, codec, packed, scale)
