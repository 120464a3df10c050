"""A layer's and the loss's operations on the shipped kernels."""

from hpcopt.backend.cuda.compiler import SUM_WARPS
from hpcopt.backend.cuda.launch import VECTOR, WARP, Kernels, pitch, row_threads
from hpcopt.backend.cuda.libraries import address
from hpcopt.backend.cuda.scratch import CACHE_TILE
from hpcopt.backend.ops import DROPPED, Array, CacheRows, DropoutMask, Heads, Nf4Matrix
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import DType

PARTIAL_SUMS = 128
"""The most shares into which a column sum cuts the rows."""
HEAD_THREADS = 128


class FusedLayers:
    def __init__(self, kernels: Kernels, work: Array) -> None:
        self._launch = kernels.launch
        self._work, self._work_bytes = address(work), work.nbytes

    def _by_row(
        self, name: str, like: Array, arrays: tuple[Array, ...], *rest: float, most: int = 256, pitch: int = 0
    ) -> None:
        """Runs a kernel that has a block for each row of `like` and takes its width."""
        rows, width = like.shape
        self._launch(
            name,
            like.dtype,
            rows,
            row_threads(width, most),
            tuple(map(address, arrays)),
            width,
            *rest,
            pitch=pitch,
        )

    def gather_rows(self, table: Array, rows: Array, first_row: int, out: Array) -> None:
        self._by_row("gather_rows", out, (table, out), address(rows), int(first_row), table.shape[0])

    def scatter_rows(self, x: Array, rows: Array, out: Array) -> None:
        self._by_row("scatter_rows", x, (x, out), address(rows))

    def embedding_backward(self, d_out: Array, rows: Array, first_row: int, d_table: Array) -> None:
        shard = int(first_row), d_table.shape[0]
        self._by_row("embedding_backward", d_out, (d_out, d_table), address(rows), *shard, most=512)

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
        self._by_row(
            "rmsnorm", x, (x, delta, weight, total, out), address(rstd), float(eps), float(offset), most=512
        )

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
        if d_weight is not None:
            self._sum_columns(d_out, total, rstd, d_out.shape[1], (1,), d_weight)
        self._by_row(
            "rmsnorm_backward", d_out, (d_out, total, weight, d_total), address(rstd), float(offset), most=512
        )

    def _sum_columns(
        self, d_out: Array, x: Array | None, rstd: Array | None, dim: int, counts: tuple[int, ...], out: Array
    ) -> None:
        """Adds to each row of `out` the column sums of its count of neighbouring groups of `dim` columns."""
        rows, stride = len(d_out), pitch(d_out)
        width = dim * sum(counts)
        shares = min(PARTIAL_SUMS, ceil_div(rows, SUM_WARPS), self._work_bytes // (4 * width))
        dtype: DType = d_out.dtype
        grid, threads = (ceil_div(width, WARP * VECTOR), shares), SUM_WARPS * WARP
        arrays = address(d_out), address(x), self._work
        self._launch(
            "partial_column_sums",
            dtype,
            grid,
            threads,
            arrays,
            dim,
            sum(counts),
            stride,
            rows,
            address(rstd),
            pitch=stride,
        )
        partials, sums = self._work, address(out)
        for count in counts:
            rest = partials, count, width, shares, sums
            self._launch("add_column_sums", dtype, ceil_div(dim, WARP), threads, (), dim, *rest)
            partials, sums = partials + 4 * count * dim, sums + 4 * dim

    def _by_head(self, name: str, arrays: tuple[Array, ...], heads: Heads, *rest: float) -> None:
        qkv, starts = arrays[0], tuple(map(address, arrays))
        self._launch(
            name, qkv.dtype, len(qkv), HEAD_THREADS, starts, heads.dim, heads.queries, heads.kv, *rest
        )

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
        self._by_head("head_norm", (qkv, weights, raw), heads, address(rstd), float(eps), float(offset))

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
        if d_weights is not None:
            self._sum_columns(d_qkv, raw, rstd, heads.dim, (heads.queries, heads.kv), d_weights)
        self._by_head("head_norm_backward", (d_qkv, weights, raw), heads, address(rstd), float(offset))

    def row_dots(self, x: Array, y: Array, weight: Array | None, sums: Array) -> None:
        pitches = pitch(x), pitch(y)
        self._by_row("row_dots", x, (x, y, weight), *pitches, address(sums), pitch=pitches[0] | pitches[1])

    def split_norm(
        self, x: Array, weight: Array, squares: Array, width: int, eps: float, raw: Array, rstd: Array
    ) -> None:
        rest = pitch(x), address(squares), int(width), float(eps), address(rstd)
        self._by_row("split_norm", x, (x, weight, raw), *rest, pitch=pitch(x))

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
            self._sum_columns(d_x, raw, rstd, d_x.shape[1], (1,), d_weight)
        rest = pitch(d_x), address(rstd), address(dots), float(share)
        self._by_row("split_norm_backward", d_x, (d_x, weight, raw), *rest, pitch=pitch(d_x))

    def clip(self, x: Array, limit: float, raw: Array) -> None:
        self._by_row("clip", x, (x, raw), float(limit))

    def clip_backward(self, d_x: Array, limit: float, raw: Array) -> None:
        self._by_row("clip_backward", d_x, (d_x, raw), float(limit))

    def soft_cap(self, x: Array, cap: float) -> None:
        self._by_row("soft_cap", x, (x,), float(cap))

    def add_bias(self, x: Array, bias: Array) -> None:
        self._by_row("add_bias", x, (x, bias))

    def bias_backward(self, d_out: Array, d_bias: Array) -> None:
        self._sum_columns(d_out, None, None, d_out.shape[1], (1,), d_bias)

    def rope(self, qkv: Array, heads: Heads, positions: Array, table: Array, inverse: bool = False) -> None:
        threads, arrays = row_threads(heads.rotated_width // 2), (address(qkv), address(table))
        rest = heads.queries + heads.kv, heads.dim, pitch(qkv), address(positions), -1.0 if inverse else 1.0
        self._launch(
            "rope",
            qkv.dtype,
            len(qkv),
            threads,
            arrays,
            table.shape[1] // 2,
            *rest,
            pitch=heads.dim | pitch(qkv),
        )

    def join_latent(
        self, queries: Array, keys_values: Array, shared: Array, qkv: Array, dim: int, interleaved: bool, inverse: bool
    ) -> None:  # fmt: skip
        parts, heads = (queries, keys_values, shared), queries.shape[1] // dim
        arrays = *map(address, parts), address(qkv), *map(pitch, parts)
        rest = heads, keys_values.shape[1] // heads, shared.shape[1], int(interleaved), int(inverse)
        self._launch(
            "join_latent", qkv.dtype, len(qkv), row_threads(VECTOR * heads * dim), (), dim, *arrays, *rest
        )

    def add_sinks(self, out: Array, lse: Array, sinks: Array) -> None:
        (tokens, width), stride = out.shape, pitch(out)
        rest = width // len(sinks), len(sinks), stride, address(lse), pitch(lse), address(sinks)
        self._launch("add_sinks", out.dtype, tokens, row_threads(width), (address(out),), *rest, pitch=stride)

    def sinks_backward(self, d_out: Array, out: Array, lse: Array, sinks: Array, d_sinks: Array) -> None:
        (tokens, heads), arrays, strides = (
            lse.shape,
            (address(d_out), address(out)),
            pitch(d_out) | pitch(out),
        )
        shares, threads = min(PARTIAL_SUMS, ceil_div(tokens, WARP)), SUM_WARPS * WARP
        rest = tokens, pitch(d_out), pitch(out), address(lse), pitch(lse), address(sinks), self._work
        dim, sums = out.shape[1] // heads, (self._work, 1, heads, shares, address(d_sinks))
        self._launch("sinks_backward", out.dtype, (shares, heads), threads, arrays, dim, *rest, pitch=strides)
        self._launch("add_column_sums", out.dtype, ceil_div(heads, WARP), threads, (), heads, *sums)

    def cached_attention(
        self, qkv: Array, heads: Heads, cache: Array, rows: CacheRows, window: int, out: Array, lse: Array = None
    ) -> None:  # fmt: skip
        grid, arrays = (len(qkv), heads.queries), (address(qkv), address(cache), address(out))
        scores = address(rows.device_edges), int(window), float(heads.score_scale), float(heads.cap)
        rest = heads.queries, heads.kv, *scores, qkv.shape[1], cache.shape[1], address(lse)
        self._launch("cached_attention", qkv.dtype, grid, CACHE_TILE, arrays, heads.dim, *rest)

    def swiglu(self, gate_up: Array, out: Array, gelu: bool = False) -> None:
        self._by_row("swiglu", out, (gate_up, out), int(gelu))

    def swiglu_backward(self, d_out: Array, gate_up: Array, gelu: bool = False) -> None:
        self._by_row("swiglu_backward", d_out, (d_out, gate_up), int(gelu))

    def _on_logits(self, name: str, logits: Array, blocks: int, *rest: float, others: Array = None) -> None:
        """Their alignment is that of their pitch, whatever their width."""
        width, threads = logits.shape[1], row_threads(logits.shape[1], 512)
        starts = (address(logits),) if others is None else (address(logits), address(others))
        self._launch(name, logits.dtype, blocks, threads, starts, max(pitch(logits), width), width, *rest)

    def logit_stats(self, logits: Array, targets: Array, first_token: int, stats: Array) -> None:
        self._on_logits(
            "logit_stats", logits, len(logits), address(targets), int(first_token), address(stats)
        )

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
        rows = len(logits)
        rest = address(targets), int(first_token), address(stats), len(stats), rows, float(scale or 0)
        blocks = 1 if scale is None else 1 + rows
        gradient = float(cap), float(z_weight), address(weights)
        self._on_logits("cross_entropy", logits, blocks, *rest, *gradient, address(loss))

    def kl_divergence(self, p: Array, q: Array, p_stats: Array, q_stats: Array, out: Array) -> None:
        stats = address(p_stats), address(q_stats), len(p_stats)
        self._on_logits("kl_divergence", p, len(p), *stats, address(out), others=q)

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
        rest = address(p_stats), address(q_stats), len(p_stats), address(reverse), float(scale), float(cap)
        self._on_logits("kl_gradient", p, len(p), q.shape[1], *rest, others=q)

    def draw_token(self, logits: Array, first_token: int, stats: Array, shares: Array, drawn: Array) -> None:
        self._on_logits(
            "draw_token", logits, len(logits), int(first_token), *map(address, (stats, shares, drawn))
        )

    def keep_above(self, logits: Array, floors: Array, counts: Array) -> None:
        self._on_logits("keep_above", logits, len(logits), address(floors), DROPPED, address(counts))

    def argmax(self, logits: Array, first_token: int, best: Array) -> None:
        self._on_logits("argmax", logits, len(logits), int(first_token), address(best))

    def dropout(self, x: Array, mask: DropoutMask, out: Array, accumulate: bool = False) -> None:
        where = address(mask.token_numbers), int(mask.key), int(mask.first_column)
        rate = float(mask.rate)
        self._by_row("dropout", x, (x, out), *where, int(rate * 2**32), 1 / (1 - rate), int(accumulate))

    def widen_nf4(self, matrix: Nf4Matrix, out: Array) -> None:
        scales = address(matrix.block_scales), matrix.block_scales.shape[1], address(matrix.row_scales)
        self._by_row("widen_nf4", out, (out,), address(matrix.codes), *scales, int(matrix.first_column))
