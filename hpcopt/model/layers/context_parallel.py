"""Context parallelism: each rank holds a range of the tokens, and trades it for some heads of all tokens
around attention (Jacobs et al. 2023). Attention itself, with its packed examples and windows, is the backend's.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array, AttentionArgs, Heads
from hpcopt.comm.transport import Transport
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import INT32, Buffer
from hpcopt.layout.spans import Span, runs_within
from hpcopt.model.layers.attender import Attender
from hpcopt.model.weights import carve

NO_HEAD = -1
"""`Ops.gather_rows` gives zeros for it."""


@cache
def attending_heads(heads: Heads, cp: int) -> Heads:
    """What each rank attends with: equal bundles of queries, each with a copy of its KV head.

    Attention is the quadratic part, so the fewest queries win, and then the fewest copies. Zeros fill the
    places that are left over.
    """
    group = heads.queries // heads.kv
    bundles = {size: -(-heads.kv * ceil_div(group, size) // cp) for size in range(1, group + 1)}
    queries, kv = min((size * count, count) for size, count in bundles.items())
    return replace(heads, queries=queries, kv=kv)


@cache
def _picks(heads: Heads, cp: int) -> dict[str, NDArray[np.int64]]:
    """For each rank, the heads that it takes of q, k and v, and of an array that has only the queries'."""
    taken, group = attending_heads(heads, cp), heads.queries // heads.kv
    size = taken.queries // taken.kv
    kv, bundle = np.divmod(np.arange(cp * taken.kv).reshape(cp, -1), ceil_div(group, size))
    member = bundle[..., None] * size + np.arange(size)
    real = (member < group) & (kv < heads.kv)[..., None]
    queries = np.where(real, kv[..., None] * group + member, NO_HEAD).reshape(cp, -1)
    keys, values = (np.where(kv < heads.kv, kv + heads.queries + first, NO_HEAD) for first in (0, heads.kv))
    return {"qkv": np.hstack([queries, keys, values]), "queries": queries}


def _places(picks: NDArray[np.int64]) -> NDArray[np.int64]:
    """The reverse, [copies, heads]: where among all ranks' picks each head went."""
    found = [np.flatnonzero(picks == head) for head in range(picks.max() + 1)]
    places = np.full((max(map(len, found)), len(found)), NO_HEAD)
    for head, where in enumerate(found):
        places[: len(where), head] = where
    return places


def exchange_scratch(heads: Heads, cp: int) -> dict[str, int]:
    """Values for each of a rank's own tokens."""
    if cp == 1:
        return {}
    taken = attending_heads(heads, cp)
    return {"model.inner": cp * taken.width, "cp.qkv": cp * taken.width, "cp.out": 2 * cp * taken.query_width}


@cache
def _table_shapes(heads: Heads, cp: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, picks in _picks(heads, cp).items():
        shapes |= {f"cp.picks.{name}": picks.shape, f"cp.places.{name}": _places(picks).shape}
    return shapes


def declare_exchange(heads: Heads, cp: int, tokens: int) -> list[Buffer]:
    """The picks and places of every token, as rows of one head each."""
    shapes = _table_shapes(heads, cp) if cp > 1 else {}
    return [Buffer(name, (count, tokens, each), INT32, "scratch") for name, (count, each) in shapes.items()]


class _Exchange:
    """Between [own tokens, all heads] and [all tokens, own heads]. Every rank has equally many tokens."""

    def __init__(
        self, name: str, heads: Heads, backend: Backend, cp: Transport, arrays: Mapping[str, Array]
    ) -> None:
        self._ops, self._cp = backend.ops, cp
        self._picks, self._places = arrays[f"cp.picks.{name}"], arrays[f"cp.places.{name}"]
        picks = _picks(heads, cp.size)[name]
        places, (_, most, each) = _places(picks), self._picks.shape
        self._heads = places.shape[1]
        in_parcels = places // each * most * each + places % each
        for tables, heads_of_a_token, first_rows, pitch in (
            (self._picks, picks, picks, places.shape[1]),
            (self._places, places, in_parcels, each),
        ):
            for table, wanted, first in zip(tables, heads_of_a_token, first_rows, strict=True):
                rows = np.where(wanted == NO_HEAD, NO_HEAD, first + pitch * np.arange(most)[:, None])
                backend.upload(rows.astype(np.int32), table).wait()

    def _parcels(self, spare: Array, by_token: Array) -> Array:
        ranks, most, each = self._picks.shape
        return carve(spare, ranks, most, each * by_token.shape[1] // self._heads)

    def _gather(self, x: Array, rows: Array, out: Array) -> None:
        dim = out.shape[1] // rows.shape[1]
        self._ops.gather_rows(x.reshape(-1, dim), rows[: len(out)].reshape(-1), 0, out.reshape(-1, dim))

    def to_heads(self, x: Array, memory: Array, spare: Array) -> Array:
        """The result lies in `memory`."""
        cp, parcels = self._cp, self._parcels(spare, x)
        out = carve(memory, cp.size, len(x), parcels.shape[2])
        sent = [parcel[: len(x)] for parcel in parcels]
        for rank, rows in enumerate(self._picks):
            self._gather(x, rows, out[rank] if rank == cp.rank else sent[rank])
        cp.all_to_all(sent, list(out))
        return out.reshape(-1, parcels.shape[2])

    def to_tokens(self, x: Array, out: Array, spare: Array, for_copies: Array | None = None) -> None:
        """Copies of a head are added up, by way of `for_copies`. `out` may lie in the memory of `x`."""
        cp, parcels = self._cp, self._parcels(spare, out)
        sent, received = list(x.reshape(cp.size, len(out), -1)), [parcel[: len(out)] for parcel in parcels]
        self._ops.combine(received[cp.rank], 1.0, sent[cp.rank])
        cp.all_to_all(sent, received)
        first, *others = self._places
        self._gather(parcels, first, out)
        for rows in others:
            self._gather(parcels, rows, further := carve(for_copies, *out.shape))
            self._ops.combine(out, 1.0, out, 1.0, further)


class ContextParallel(Attender):
    """An attention over the tokens of all ranks. Those past the last example are padding.

    Only `lse` is kept by heads. Backward trades the rest again, so that what a layer keeps shrinks with the
    number of ranks even where KV heads are copied.

    It overwrites `model.inner`. Of its arguments, only `d_out` and `d_qkv` may lie there.
    """

    def __init__(self, heads: Heads, backend: Backend, cp: Transport, arrays: Mapping[str, Array]) -> None:
        super().__init__(backend.ops)
        self._arrays, self._ranks, self._taken = arrays, cp.size, _picks(heads, cp.size)["queries"][cp.rank]
        self._qkv, self._queries = (
            _Exchange(name, heads, backend, cp, arrays) for name in ("qkv", "queries")
        )

    def _runs(self, heads: Heads) -> Iterator[tuple[Span, Span]]:
        for own, _ in runs_within(np.flatnonzero(self._taken != NO_HEAD).tolist(), Span(0, heads.queries)):
            yield own, own.shifted(int(self._taken[own.start]) - own.start)

    def _by_heads(self, args: AttentionArgs, qkv: Array, out: Array) -> AttentionArgs:
        """For those arrays of all tokens, without the padding."""
        end, heads = int(args.examples.edges[-1]), attending_heads(args.heads, self._ranks)
        examples = replace(args.examples, positions=args.examples.positions[:end])
        lse = args.lse.reshape(-1, heads.queries)[:end]
        return AttentionArgs(qkv[:end], heads, examples, args.window, out[:end], lse)

    def attention(self, args: AttentionArgs, sinks: Array) -> None:
        spare = self._arrays["model.inner"]
        qkv = self._qkv.to_heads(args.qkv, self._arrays["cp.qkv"], spare)
        attended = carve(
            self._arrays["cp.out"], len(qkv), attending_heads(args.heads, self._ranks).query_width
        )
        super().attention(whole := self._by_heads(args, qkv, attended), sinks)
        self._ops.fill_zero(attended[len(whole.out) :])
        self._queries.to_tokens(attended, args.out, spare)

    def attention_backward(
        self, args: AttentionArgs, d_out: Array, d_qkv: Array, sinks: Array, d_sinks: Array
    ) -> None:
        wide, narrow, spare = (self._arrays[name] for name in ("cp.qkv", "cp.out", "model.inner"))
        d_out = self._queries.to_heads(d_out, narrow, wide)
        out = self._queries.to_heads(args.out, narrow[d_out.size :], spare)
        qkv = self._qkv.to_heads(args.qkv, wide, spare)
        whole, by_head = self._by_heads(args, qkv, out), carve(spare, *qkv.shape)
        end = len(whole.qkv)
        super().attention_backward(whole, d_out[:end], by_head[:end], sinks, d_sinks)
        self._ops.fill_zero(by_head[end:])
        self._qkv.to_tokens(by_head, d_qkv, wide, narrow)
