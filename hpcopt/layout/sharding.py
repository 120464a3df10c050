"""Builds a rank's tensor table: places the tensors that the model's modules list."""

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache, partial

from hpcopt.layout.buffers import round_up
from hpcopt.layout.grid import stage_layers
from hpcopt.layout.spans import Span
from hpcopt.layout.spec import ModelSpec, Shard
from hpcopt.layout.tensors import (
    ROLES,
    FusedParam,
    FusedParamSpec,
    ParamGroup,
    Pattern,
    Role,
    TensorTable,
    Tuning,
)

BLOCK_ALIGNMENT = 64
_ORDER = {"expert": 1, "copied": 2, "replicated": 3}


def _pattern(
    entries: Iterable[FusedParamSpec],
    held: Shard,
    shard: int,
    tied: Collection[str] = (),
    owns_tied: bool = True,
) -> Pattern:
    ends, blocks = dict.fromkeys(ROLES, 0), {}
    owns = {"replicated": shard == 0, "copied": held.owns_kv}
    # Like blocks lie together, so that the optimizer and the sums over copies see few ranges.
    for entry in sorted(entries, key=lambda e: (_ORDER.get(e.rule, 0), len(e.tensors[0].shape) == 1)):
        key, tensors, rule, role = entry
        assert key not in blocks, f"{tensors[0].name} is named twice"
        span = Span(ends[role], ends[role] + round_up(entry.size, BLOCK_ALIGNMENT))
        ends[role] = span.stop
        owned = owns.get(rule, True) and (owns_tied or key not in tied)
        blocks[key] = FusedParam(tensors, rule, role, span, owned, key in tied)
    return Pattern(blocks, ends)


@lru_cache(maxsize=256)
def _layer_patterns(held: Shard, tuning: Tuning, shard: int) -> list[Pattern]:
    patterns = [_pattern(kind.tensors(held, tuning, 0), held, shard) for kind in held.spec.kinds]
    return [patterns[kind] for kind in held.spec.kind_of_layer]


@lru_cache(maxsize=256)
def tensor_table(
    spec: ModelSpec,
    tuning: Tuning,
    tp: int = 1,
    pp: int = 1,
    stage: int = 0,
    shard: int = 0,
    ep: int = 1,
    part: int = 0,
) -> TensorTable:
    """The table of one rank; by default, of the whole model."""
    held, ends = Shard.of(spec, tp, shard, 1, ep, part), dict.fromkeys(ROLES, 0)

    def unit(pattern: Pattern, entries: Callable[[], Iterable[FusedParamSpec]], layer: int = 0) -> ParamGroup:
        spans: dict[Role, Span] = {}
        for role, size in pattern.sizes.items():
            spans[role] = Span(ends[role], ends[role] + size)
            ends[role] += size
        return ParamGroup(pattern, entries, spans, layer)

    def end(entries: dict[str, FusedParamSpec], owns_tied: bool) -> ParamGroup:
        listed = list(entries.values())
        return unit(_pattern(listed, held, shard, copied, owns_tied), listed.copy)

    first, last = ({e.key: e for e in module.tensors(held, tuning)} for module in (spec.embedding, spec.head))
    joined, copied = spec.tied and pp == 1, first.keys() & last.keys() if pp > 1 else ()
    embedding = end(first | last if joined else first, True) if stage == 0 else None
    patterns = _layer_patterns(held, tuning, shard)
    layers = {
        number: unit(patterns[number], partial(spec.stack[number].tensors, held, tuning, number), number)
        for number in range(*stage_layers(spec, pp)[stage])
    }
    head = embedding if joined else end(last, False) if stage == pp - 1 else None
    return TensorTable(embedding, layers, head)
