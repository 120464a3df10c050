"""Builds a rank's tensor table: places the tensors that the model's modules list."""

from collections.abc import Collection, Iterable
from functools import lru_cache

from hpcopt.layout.buffers import round_up
from hpcopt.layout.grid import stage_layers
from hpcopt.layout.spans import Span
from hpcopt.layout.spec import ModelSpec, Shard
from hpcopt.layout.tensors import ROLES, Block, Entry, TensorTable, Unit
from hpcopt.layout.tensors import Tuning as Tuning

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
BLOCK_ALIGNMENT = 64


class _Placer:
    def __init__(self, shard: int) -> None:
        self._shard, self._ends = shard, dict.fromkeys(ROLES, 0)

    def unit(self, entries: Iterable[Entry], tied: Collection[str] = (), owns_tied: bool = True) -> Unit:
        starts, ends, blocks = dict(self._ends), self._ends, {}
        # Like blocks lie together, so that the optimizer and the sums over copies see few ranges.
        for entry in sorted(entries, key=lambda e: (e.rule == "replicated", len(e.tensors[0].shape) == 1)):
            key, tensors, rule, role = entry
            assert key not in blocks, f"{tensors[0].name} is named twice"
            span = Span(ends[role], ends[role] + round_up(entry.size, BLOCK_ALIGNMENT))
            ends[role] = span.stop
            owned = self._shard == 0 if rule == "replicated" else owns_tied or key not in tied
            blocks[key] = Block(tensors, rule, role, span, owned, key in tied)
        return Unit(blocks, {role: Span(starts[role], ends[role]) for role in ROLES})


@lru_cache(maxsize=256)
def tensor_table(
    spec: ModelSpec, tuning: Tuning, tp: int = 1, pp: int = 1, stage: int = 0, shard: int = 0
) -> TensorTable:
    """The table of one rank; by default, of the whole model."""
    placer, held = _Placer(shard), Shard.of(spec, tp, shard)
    first, last = ({e.key: e for e in end.tensors(held, tuning)} for end in (spec.embedding, spec.head))
    joined, copied = spec.tied and pp == 1, first.keys() & last.keys() if pp > 1 else ()
    embedding = placer.unit((first | last if joined else first).values(), copied) if stage == 0 else None
    layers = {
        number: placer.unit(spec.stack[number].tensors(held, tuning, number))
        for number in range(*stage_layers(spec, pp)[stage])
    }
    if joined:
        return TensorTable(embedding, layers, embedding)
    head = placer.unit(last.values(), copied, owns_tied=False) if stage == pp - 1 else None
    return TensorTable(embedding, layers, head)
