"""Runs the model a token at a time for several sequences, with the keys and values of earlier tokens kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import cast

import numpy as np

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array, AttentionArgs, CacheRows, Examples
from hpcopt.comm.transport import Transport
from hpcopt.integers import ceil_div
from hpcopt.layout.batch import NO_TARGET, TokenSequence
from hpcopt.layout.buffers import FP32, FP64, INT32, SAMPLING, Buffer, DType, round_up
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import Span
from hpcopt.model.buffers import declare_stack
from hpcopt.model.layers.layer import Layer
from hpcopt.model.layers.rope import first_rope_row
from hpcopt.model.layers.sublayer import Sublayer
from hpcopt.model.micro_batch import BatchLoader, MicroBatch
from hpcopt.model.recurrent_cache import RecurrentCache, declare_recurrent
from hpcopt.model.stage import Stage
from hpcopt.model.weights import Weights, carve

CACHE_BYTES = {"cpu": 1 << 30, "cuda": 1 << 32}
_SAMPLED_AT_ONCE = {"cpu": 128, "cuda": 512}
_HELD_OUT_AT_ONCE = 32


@dataclass(eq=False)
class Slot:
    """What one sequence has reserved."""

    rows: Span
    number: int
    """Its place in the recurrent layers' cache."""
    tokens: list[int] = field(default_factory=list)
    """Those that it holds the keys and values of."""
    first_rope_row: int = 0


Feed = tuple[Slot, Sequence[int]]
"""A whole prompt for an empty slot, or one further token."""


def _sublayers(part: RankSpec) -> list[Sublayer]:
    return [
        sublayer for layer in cast(tuple[Layer, ...], part.job.spec.stack) for sublayer in layer.sublayers
    ]


def cache_widths(part: RankSpec) -> list[int]:
    """The values that each sublayer with a cache keeps of a token, in the model's order."""
    return [width for sublayer in _sublayers(part) if (width := sublayer.cache_width(part.shard))]


def declare_decoding(part: RankSpec, sequences: int, positions: int, cache_rows: int) -> list[Buffer]:
    """The job's `seq_len` is the longest prompt, and `positions` counts what follows a prompt too."""
    job, tokens, widths = part.job, part.job.micro_tokens, cache_widths(part)
    shapes: dict[str, tuple[tuple[int, ...], DType]] = {
        "cache": ((cache_rows, sum(widths)), job.dtype),
        "fresh": ((tokens * max(widths),), job.dtype),
        "places": ((2 * tokens + 2 * sequences,), INT32),
        "last": ((2, sequences, job.spec.hidden), job.dtype),
        "logits": ((sequences, part.shard.vocab.size), FP32),
        "picks": ((2, round_up(sequences, 2), 2), FP32),
        "shares": ((sequences,), FP64),
    }
    own = [Buffer(f"decode.{name}", *shape, "activations") for name, shape in shapes.items()]
    own += {
        b.name: b
        for each in _sublayers(part)
        for b in each.decoding_buffers(part.shard, job.dtype, sequences)
    }.values()
    states = [shape for sublayer in _sublayers(part) if (shape := sublayer.state_shape(part.shard))]
    return declare_stack(part, False, positions) + own + declare_recurrent(states, sequences, job.dtype)


def capped_rows(part: RankSpec, sequences: int, positions: int) -> int:
    """Keeps the cache to `CACHE_BYTES`, so that fewer sequences run while they are long. All shards agree on it."""
    job = part.job
    row_bytes = max(sum(cache_widths(shard)) for shard in job.parts()) * job.dtype.itemsize
    return max(positions, min(sequences * positions, CACHE_BYTES[job.settings.device] // row_bytes))


def declare_sampling(part: RankSpec, training: list[Buffer]) -> list[Buffer]:
    """A trainer's decoder has records and a cache of its own, and uses the rest as it is."""
    settings, names = part.job.settings, {buffer.name for buffer in training}
    answers = ceil_div(settings.global_batch_size, part.job.grid.dp) * settings.num_generations
    answers = answers if settings.samples else _HELD_OUT_AT_ONCE
    sequences = min(answers, _SAMPLED_AT_ONCE[settings.device], part.job.micro_tokens // 2)
    rows = capped_rows(part, sequences, settings.seq_len)
    return [
        replace(each, name=f"{SAMPLING}.{each.name}", phase=SAMPLING)
        for each in declare_decoding(part, sequences, settings.seq_len, rows)
        if each.name.startswith("record.") or each.name not in names
    ]


class KvCache:
    """What each attention keeps of the tokens of earlier passes."""

    def __init__(self, backend: Backend, part: RankSpec, arrays: Mapping[str, Array]) -> None:
        self._backend, widths = backend, cache_widths(part)
        memory, self._fresh, self._places = (
            arrays[f"decode.{name}"] for name in ("cache", "fresh", "places")
        )
        self._slots: list[Slot] = []
        self.recurrent = RecurrentCache(backend, arrays) if part.job.spec.recurrent_heads else None
        self._rows, starts = len(memory), accumulate(widths, initial=0)
        self._caches = [
            carve(memory.reshape(-1), self._rows, width, after=self._rows * start)
            for width, start in zip(widths, starts, strict=False)
        ]

    def reserve(self, positions: int) -> Slot | None:
        """In the first gap that is large enough, if there is one."""
        taken = [slot.rows for slot in self._slots]
        starts, stops = [0, *(rows.stop for rows in taken)], [*(rows.start for rows in taken), self._rows]
        for index, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            if stop - start >= positions:
                number = min(set(range(len(taken) + 1)) - {slot.number for slot in self._slots})
                self._slots.insert(index, Slot(Span(start, start + positions), number))
                return self._slots[index]
        return None

    def release(self, slot: Slot) -> None:
        self._slots.remove(slot)

    def copy(self, source: Slot, slot: Slot, tokens: int) -> None:
        """Gives an empty slot the first tokens of another. A recurrent state would be past them."""
        assert not self.recurrent
        for cache in self._caches:
            self._backend.ops.copy_block(cache[source.rows.slice][:tokens], cache[slot.rows.slice][:tokens])
        slot.tokens, slot.first_rope_row = source.tokens[:tokens], source.first_rope_row

    def advance(self, feeds: Sequence[Feed]) -> Array:
        """Begins a pass, in which each of the model's attentions calls once. Returns the tokens' RoPE rows."""
        self._prompts, self._unvisited = sum(not slot.tokens for slot, _ in feeds), iter(self._caches)
        positions, rows, edges = list[int](), list[int](), list[int]()
        for index, (slot, tokens) in enumerate(feeds):
            new = Span(0, len(tokens)).shifted(len(slot.tokens))
            assert (new.start == 0 if index < self._prompts else new.size == 1) and new.stop <= slot.rows.size
            positions += range(*new.shifted(slot.first_rope_row))
            rows += range(*new.shifted(slot.rows.start))
            edges += (slot.rows.start, slot.rows.start + new.stop) if slot.tokens else ()
            slot.tokens += tokens
        if self.recurrent:
            self.recurrent.advance(
                [slot.number for slot, _ in feeds], [len(new) for _, new in feeds], self._prompts
            )
        host, count = np.array(positions + rows + edges, np.int32), len(rows)
        places = self._places[: len(host)]
        self._backend.upload(host, places)  # Nothing changes `host`, so nothing waits.
        self._new_rows = places[count : 2 * count]
        self.seen = CacheRows(host[2 * count :].reshape(-1, 2), places[2 * count :])
        return places[:count]

    @property
    def reads_prompts(self) -> bool:
        return self._prompts > 0

    def remember(self, *parts: Array) -> Array:
        ops, cache = self._backend.ops, next(self._unvisited)
        fresh = carve(self._fresh, len(parts[0]), cache.shape[1])
        for part, stop in zip(parts, accumulate(part.shape[1] for part in parts), strict=True):
            ops.copy_block(part, fresh[:, stop - part.shape[1] : stop])
        ops.scatter_rows(fresh, self._new_rows, cache)
        return cache

    def read_prompts(self, args: AttentionArgs) -> int:
        qkv, heads, examples, window, out, lse = args
        edges, end = slice(self._prompts + 1), int(examples.edges[self._prompts])
        if end:
            prompts = Examples(examples.edges[edges], examples.device_edges[edges], examples.positions[:end])
            self._backend.ops.attention(
                AttentionArgs(qkv[:end], heads, prompts, window, out[:end], lse[:end])
            )
        return end


class Decoder:
    """Prompts and single tokens go through one pass, end to end. The rank holds every layer, or a shard of each."""

    def __init__(
        self, part: RankSpec, backend: Backend, tp: Transport, weights: Weights, arrays: Mapping[str, Array]
    ) -> None:
        arrays = {**arrays} | {
            name.removeprefix(f"{SAMPLING}."): array
            for name, array in arrays.items()
            if name.startswith(SAMPLING)
        }
        self.arrays = arrays
        self._spec, self.cache = part.job.spec, KvCache(backend, part, arrays)
        self._ops, self._last, self._logits = backend.ops, arrays["decode.last"], arrays["decode.logits"]
        self._stage = Stage(
            part, backend, tp, weights, arrays, cache=self.cache, recurrent=self.cache.recurrent
        )
        self._loader = BatchLoader(part, backend, arrays)

    def feed(self, feeds: Sequence[Feed]) -> Array:
        """Prompts come first. Returns this rank's share of the fp32 logits for the token that follows each."""
        for slot, tokens in feeds:
            if (first := first_rope_row(self._spec, len(slot.tokens) + len(tokens))) != slot.first_rope_row:
                # LongRoPE changes to its long factors here, so all that the cache holds is stale.
                earlier, slot.tokens, slot.first_rope_row = slot.tokens, [], first
                if earlier:
                    self._pass([(slot, earlier)])
        return self._pass(feeds)

    def _pass(self, feeds: Sequence[Feed]) -> Array:
        ids, count = np.array([token for _, tokens in feeds for token in tokens], np.int32), len(feeds)
        edges = np.cumsum([0, *(len(tokens) for _, tokens in feeds)], dtype=np.int32)
        targets = np.full_like(ids, NO_TARGET)
        targets[edges[1:] - 1] = 0  # Marks the rows whose logits are wanted.
        batch = self._loader.load([TokenSequence(ids, targets, edges)], 0, None)
        batch = replace(batch, rope_rows=self.cache.advance(feeds))
        work = partial(self._last_logits, batch, count)
        return work() if self.cache.reads_prompts else self._stage.replay("decode", batch, work)

    def _last_logits(self, batch: MicroBatch, count: int) -> Array:
        self._stage.embed(batch)
        x, delta = self._stage.forward(batch, 0)
        last = self._last[0, :count], None if delta is None else self._last[1, :count]
        for rows, out in zip((x, delta), last, strict=True):
            if rows is not None:
                self._ops.gather_rows(rows, batch.target_rows, 0, out)
        ends = replace(batch, tokens=batch.tokens[:count], own_rows=Span(0, count))
        self._stage.last_logits(ends, last, self._logits[:count])
        return self._logits[:count]
