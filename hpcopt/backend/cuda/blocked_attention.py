"""Attention on cuBLAS and a fused softmax, a tile of queries at a time, in linear memory.

Tiles ignore the examples' edges and the softmax hides what a query must not see, so the number of calls does
not grow with the number of examples. The result repeats bit for bit.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from hpcopt.backend.cuda.cublas import Cublas, Matrix
from hpcopt.backend.cuda.launch import WARP, Kernels, row_threads
from hpcopt.backend.cuda.libraries import address, cupy, current_stream
from hpcopt.backend.cuda.scratch import KEY_ALIGNMENT, TILE_TOKENS, Tiling, lay_out
from hpcopt.backend.ops import Array, AttentionArgs, Examples
from hpcopt.backend.workload import Workload
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP32, DType, round_up

SOFTMAX_WARPS = 4


class Tile(NamedTuple):
    first: int
    tokens: int
    first_key: int
    keys: int
    rows: int
    """Queries for each KV head."""
    pitch: int


class BlockedAttention:
    def __init__(
        self,
        workload: Workload,
        kernels: Kernels,
        cublas: Cublas,
        work: Array,
        tile_tokens: int | None = None,
    ) -> None:
        self._launch, self._cublas = kernels.launch, cublas
        self._dtype, self._heads = workload.dtype, workload.heads
        """The heads are those of the latest call."""
        self._tile_tokens = tile_tokens or next(
            tokens for tokens in TILE_TOKENS if Tiling(workload, tokens).nbytes <= work.nbytes
        )
        self._longest = workload.seq_len
        self._at = lay_out(Tiling(workload, self._tile_tokens).parts(), address(work))
        if workload.dtype == FP32:
            self._at.update(weights=self._at["scores"], d_scores=self._at["d_weights"])

    @property
    def _group(self) -> int:
        return self._heads.queries // self._heads.kv

    def _tiles(self, examples: Examples, window: int) -> Iterator[Tile]:
        edges = examples.edges.tolist()
        for first in range(0, edges[-1], self._tile_tokens):
            count = min(self._tile_tokens, edges[-1] - first)
            first_key = edges[bisect_right(edges, first) - 1]
            assert first - first_key < self._longest, "an example is longer than the workload allows"
            if window:
                first_key = max(first_key, first - window + 1)
            first_key -= first_key % KEY_ALIGNMENT
            keys = first + count - first_key
            yield Tile(first, count, first_key, keys, count * self._group, round_up(keys, KEY_ALIGNMENT))

    def _stack(self, flat: Array, part: str, back: bool = False) -> Matrix:
        """Copies the query heads of `flat` to a part of the scratch memory, or back."""
        (tokens, stride), heads = flat.shape, self._heads
        threads, arrays = row_threads(heads.query_width), (address(flat), self._at[part])
        rest = self._group, heads.kv, stride, int(back)
        self._launch("stack_heads", self._dtype, tokens, threads, arrays, heads.dim, *rest)
        return Matrix(self._at[part], self._dtype, heads.dim, tokens * self._group * heads.dim)

    def _keys_and_values(self, start: int, dtype: DType, pitch: int) -> tuple[Matrix, Matrix]:
        dim, apart = self._heads.dim, self._heads.kv * self._heads.dim * dtype.itemsize
        return Matrix(start, dtype, pitch, dim), Matrix(start + apart, dtype, pitch, dim)

    def _inputs(self, qkv: Array) -> tuple[Matrix, Matrix, Matrix]:
        first_key = address(qkv) + self._heads.query_width * self._dtype.itemsize
        return self._stack(qkv, "queries"), *self._keys_and_values(first_key, self._dtype, self._heads.width)

    def _square(self, part: str, tile: Tile, dtype: DType) -> Matrix:
        return Matrix(self._at[part], dtype, tile.pitch, tile.rows * tile.pitch)

    def _against_keys(self, queries: Matrix, keys: Matrix, part: str, tile: Tile, scale: float) -> None:
        a, b = queries.from_row(tile.first * self._group), keys.from_row(tile.first_key).T
        sizes = tile.rows, self._heads.dim, tile.keys
        self._cublas.product(a, b, self._square(part, tile, FP32), sizes, scale, False, self._heads.kv)

    def _to_queries(self, part: str, keys: Matrix, out: Matrix, tile: Tile, scale: float) -> None:
        a, b = self._square(part, tile, self._dtype), keys.from_row(tile.first_key)
        sizes = tile.rows, tile.keys, self._heads.dim
        self._cublas.product(
            a, b, out.from_row(tile.first * self._group), sizes, scale, False, self._heads.kv
        )

    def _add_to_keys(self, part: str, queries: Matrix, out: Matrix, tile: Tile, scale: float) -> None:
        a, b = self._square(part, tile, self._dtype).T, queries.from_row(tile.first * self._group)
        sizes = tile.keys, tile.rows, self._heads.dim
        self._cublas.product(a, b, out.from_row(tile.first_key), sizes, scale, True, self._heads.kv)

    def _softmax(
        self, name: str, parts: tuple[str, ...], tile: Tile, examples: Examples, window: int, *rest: int
    ) -> None:
        grid, threads = ceil_div(tile.tokens * self._heads.queries, SOFTMAX_WARPS), SOFTMAX_WARPS * WARP
        arrays = tuple(self._at[part] for part in parts)
        where = address(examples.positions), tile.first, tile.tokens, tile.first_key, int(window)
        heads = self._heads.kv, self._group, float(self._heads.cap)
        self._launch(name, self._dtype, grid, threads, arrays, tile.pitch, *where, *heads, *rest)

    def attention(self, args: AttentionArgs) -> None:
        qkv, self._heads, examples, window, out, lse = args
        q, k, v = self._inputs(qkv)
        for tile in self._tiles(examples, window):
            self._against_keys(q, k, "scores", tile, self._heads.score_scale)
            self._softmax("tile_softmax", ("scores", "weights"), tile, examples, window, address(lse))
            self._to_queries("weights", v, q, tile, 1.0)  # these queries are no longer needed
        self._stack(out, "queries", back=True)

    def attention_backward(self, args: AttentionArgs, d_out: Array, d_qkv: Array) -> None:
        qkv, heads, examples, window, out, lse = args
        self._heads = heads
        tokens, scale, kv_width = len(qkv), heads.score_scale, 2 * heads.kv * heads.dim
        (q, k, v), d_o = self._inputs(qkv), self._stack(d_out, "d_out")
        d_k, d_v = self._keys_and_values(self._at["d_kv"], FP32, kv_width)
        cupy.cuda.runtime.memsetAsync(d_k.start, 0, 4 * tokens * kv_width, current_stream().ptr)
        parts = "scores", "d_weights", "weights", "d_scores"
        rest = address(lse), address(out), address(d_out), heads.dim
        for tile in self._tiles(examples, window):
            self._against_keys(q, k, "scores", tile, scale)
            self._against_keys(d_o, v, "d_weights", tile, 1.0)
            self._softmax("tile_softmax_backward", parts, tile, examples, window, *rest)
            self._add_to_keys("weights", d_o, d_v, tile, 1.0)
            self._add_to_keys("d_scores", q, d_k, tile, scale)
            self._to_queries("d_scores", k, q, tile, scale)
        self._stack(d_qkv, "queries", back=True)
        arrays = d_k.start, address(d_qkv) + heads.query_width * self._dtype.itemsize
        self._launch(
            "narrow_keys_and_values",
            self._dtype,
            tokens,
            row_threads(kv_width),
            arrays,
            heads.dim,
            heads.queries,
            heads.kv,
        )
