"""Runs the model a token at a time, with the keys and values of earlier tokens kept."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array, Examples, Heads, Ops
from hpcopt.comm.transport import Transport
from hpcopt.layout.batch import NO_TARGET, TokenSequence
from hpcopt.layout.buffers import FP32, FP64, INT32, Buffer, DType
from hpcopt.layout.job import Part
from hpcopt.layout.spans import Span
from hpcopt.model.buffers import declare_stack, heads_of
from hpcopt.model.micro_batch import BatchLoader
from hpcopt.model.stage import Stage
from hpcopt.model.weights import Weights, carve


def declare_decoding(part: Part, positions: int) -> list[Buffer]:
    """The job's `seq_len` is the prompt's length, and `positions` counts what follows it too."""
    job, heads = part.job, heads_of(part)
    shapes: dict[str, tuple[tuple[int, ...], DType]] = {
        "cache": ((len(job.spec.windows), positions, 2 * heads.kv * heads.dim), job.dtype),
        "positions": ((positions,), INT32),
        "kv_rows": ((job.micro_tokens * 2 * heads.kv,), INT32),
        "scores": ((heads.queries * positions,), FP32),
        "shares": ((heads.queries * positions,), job.dtype),
        "stats": ((1, heads.queries, 2), FP32),
        "targets": ((heads.queries,), INT32),
        "loss": ((1,), FP64),
        "logits": ((1, part.shard.vocab.size), FP32),
    }
    own = [Buffer(f"decode.{name}", *shape, "activations") for name, shape in shapes.items()]
    return declare_stack(part, False, positions) + own


class KvCache:
    """An attention that also sees the tokens of earlier passes."""

    def __init__(self, ops: Ops, arrays: Mapping[str, Array]) -> None:
        self._ops = ops
        self._cache, self._kv_rows, self._scores, self._shares, self._stats, self._targets, self._loss = (
            arrays[f"decode.{name}"]
            for name in ("cache", "kv_rows", "scores", "shares", "stats", "targets", "loss")
        )
        self._new, self._unvisited = Span(0, 0), iter(self._cache)

    def advance(self, tokens: int) -> Span:
        """Begins a pass, in which each of the model's attentions calls once. Returns the tokens' positions."""
        new = self._new = Span(0, tokens).shifted(self._new.stop)
        assert (new.start == 0 or new.size == 1) and new.stop <= self._cache.shape[1]
        self._unvisited = iter(self._cache)
        return new

    def attention(
        self, qkv: Array, heads: Heads, examples: Examples, window: int, out: Array, lse: Array
    ) -> None:
        cache = next(self._unvisited)
        fresh = cache[self._new.slice].reshape(-1, heads.dim)
        self._ops.gather_rows(qkv.reshape(-1, heads.dim), self._kv_rows[: len(fresh)], 0, fresh)
        if self._new.start == 0:
            self._ops.attention(qkv, heads, examples, window, out, lse)
        else:
            seen = cache[max(0, self._new.stop - window) if window else 0 : self._new.stop]
            self._attend(qkv.reshape(-1, heads.dim), heads, seen, out.reshape(-1, heads.dim))

    def _attend(self, by_head: Array, heads: Heads, seen: Array, out: Array) -> None:
        """For one token. The query heads that share a KV head are the rows of one matmul."""
        ops, members = self._ops, heads.queries // heads.kv
        scores, shares = (carve(x, heads.queries, len(seen)) for x in (self._scores, self._shares))
        groups = [slice(head * members, (head + 1) * members) for head in range(heads.kv)]
        keys_then_values = seen.reshape(len(seen), 2 * heads.kv, heads.dim)
        for head, rows in enumerate(groups):
            ops.matmul(by_head[rows], keys_then_values[:, head].T, scores[rows], heads.dim**-0.5)
        # Where the target lies in no column, the gradient of the cross-entropy is the softmax.
        ops.logit_stats(scores, self._targets, 1, self._stats[0])
        ops.cross_entropy(scores, self._targets, 1, self._stats, 1.0, self._loss)
        ops.combine(shares, 1.0, scores)
        for head, rows in enumerate(groups, heads.kv):
            ops.matmul(shares[rows], keys_then_values[:, head], out[rows])


class Decoder:
    """One sequence: first the whole prompt, then single tokens. The rank holds every layer, or a shard of each."""

    def __init__(
        self, part: Part, backend: Backend, tp: Transport, weights: Weights, arrays: Mapping[str, Array]
    ) -> None:
        heads, self._arrays, self._cache = heads_of(part), arrays, KvCache(backend.ops, arrays)
        self._stage = Stage(part, backend, tp, weights, arrays, cache=self._cache)
        self._loader = BatchLoader(part, backend, arrays)
        positions = len(arrays["decode.positions"])
        by_head = np.arange(part.job.micro_tokens * heads.width // heads.dim, dtype=np.int32)
        kv_rows = by_head.reshape(part.job.micro_tokens, -1)[:, heads.queries :].flatten()
        backend.upload(np.arange(positions, dtype=np.int32), arrays["decode.positions"]).wait()
        backend.upload(kv_rows, arrays["decode.kv_rows"]).wait()

    def feed(self, tokens: Sequence[int]) -> Array:
        """Returns this rank's share of the fp32 logits for the token that follows."""
        ids = np.array(tokens, np.int32)
        sequence = TokenSequence(ids, np.full_like(ids, NO_TARGET), np.array([0, len(ids)], np.int32))
        batch = self._loader.load([sequence], 0, None)
        positions = self._arrays["decode.positions"][self._cache.advance(len(ids)).slice]
        batch = replace(batch, examples=replace(batch.examples, positions=positions))
        self._stage.embed(batch)
        self._stage.last_logits(batch, self._stage.forward(batch, 0), self._arrays["decode.logits"])
        return self._arrays["decode.logits"][0]
