"""Turns what the modules need into declared buffers."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from math import prod
from typing import cast

from hpcopt.backend.ops import Heads
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP32, Buffer
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import Span, box_shape, cut
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tuning
from hpcopt.model.carried import declare_carried
from hpcopt.model.layers.context_parallel import attending_heads, declare_exchange
from hpcopt.model.layers.embedding import Embedding
from hpcopt.model.layers.head import Head, logit_rows
from hpcopt.model.layers.layer import Layer
from hpcopt.model.layers.rope import Rope, first_rope_row
from hpcopt.model.layers.shared_prompts import declare_copies
from hpcopt.model.layers.sublayer import Sublayer
from hpcopt.model.layers.table import declare_band_sums
from hpcopt.model.moe.dispatch import declare_dispatch
from hpcopt.model.needs import SavedSpec
from hpcopt.model.stream import SPARE, most_rows, overlaps_sums, tile_rows

SEGMENT_INPUTS = "model.segment_inputs"
"""[slots, segments, rows, hidden], flat."""


def heads_of(part: RankSpec) -> Heads:
    """The largest of the rank's."""
    shard, heads = part.shard, stack_needs(part.shard, Tuning.of(part.job.settings)).heads
    usual = Heads(shard.query_heads.size, shard.kv_heads.size, shard.spec.head_dim)
    largest = max(heads, key=lambda each: each.dim, default=usual)
    return replace(largest, kv=max((each.kv for each in heads), default=usual.kv))


def carried_width(part: RankSpec) -> int:
    return sum(stack_needs(part.shard, Tuning.of(part.job.settings)).carried.values())


def passed_values(part: RankSpec) -> int:
    """The most that go from one stage to the next."""
    return most_rows(part) * part.job.spec.hidden + part.job.micro_tokens * carried_width(part)


def attended_by(part: RankSpec) -> Heads:
    """The heads that the rank's attention runs on, over all tokens of a micro-batch."""
    return attending_heads(heads_of(part), part.job.grid.cp)


def segment_length(part: RankSpec) -> int:
    """Layers whose activations are held at once for one micro-batch."""
    return min(part.job.settings.recompute or len(part.table.layers), len(part.table.layers))


@dataclass(frozen=True)
class StackNeeds:
    """Enough for a layer of any of the model's kinds."""

    records: dict[str, SavedSpec]
    """By buffer."""
    places: dict[Layer, list[dict[str, str]]]
    """For each branch, the buffer of each thing that it keeps."""
    scratch: Counter[str]
    tokenwise_scratch: Counter[str]
    nf4: list[FusedParamSpec]
    sublayers: list[Sublayer]
    heads: list[Heads]
    ropes: list[tuple[Rope, int]]
    """Each distinct one, and each distinct rule with its head size."""
    carried: dict[str, int]


def _place(name: str, kept: SavedSpec, records: dict[str, SavedSpec], taken: set[str]) -> str:
    """Layers share the buffer of one name and shape; the branches of a layer cannot."""
    if f"record.{name}" in taken:
        name = name.replace("input", "middle")
    buffers = (f"record.{name}{number or ''}" for number in count())
    free = next(
        buffer for buffer in buffers if buffer not in taken and records.setdefault(buffer, kept) == kept
    )
    taken.add(free)
    return free


@lru_cache(maxsize=256)
def stack_needs(shard: Shard, tuning: Tuning) -> StackNeeds:
    layers, places = cast(Counter[Layer], shard.spec.kinds), {}
    records: dict[str, SavedSpec] = {}
    scratch = {tokenwise: Counter[str]() for tokenwise in (False, True)}
    carried: dict[str, int] = {}
    for layer in layers:
        branches, taken = [branch.needs(shard, tuning) for branch in layer.branches], set[str]()
        places[layer] = [{n: _place(n, kept, records, taken) for n, kept in b.kept.items()} for b in branches]
        for branch, needs in zip(layer.branches, branches, strict=True):
            scratch[branch.sublayer.tokenwise] |= Counter(needs.scratch)
            used = {"model.d_branch": branch.changes_output, "model.d_joined": branch.joins}
            scratch[False] |= Counter({name: shard.spec.hidden for name in used if used[name]})
            carried |= needs.carried
    entries = [entry for layer in layers for entry in layer.tensors(shard, tuning, 0)]
    nf4 = [entry for entry in entries if entry.role == "nf4"]
    sublayers = [sublayer for layer in layers for sublayer in layer.sublayers]
    attentions = tuple(attention for layer in layers for attention in layer.attentions)
    heads = list(dict.fromkeys(attention.heads(shard) for attention in attentions))
    rules = [(each.rope, each.heads(shard).dim) for each in attentions if each.rope]
    ropes = list(dict.fromkeys(rules + [(rope.of_keys, dim) for rope, dim in rules]))
    return StackNeeds(records, places, scratch[False], scratch[True], nf4, sublayers, heads, ropes, carried)


def segments_of(part: RankSpec) -> list[Span]:
    return list(cut([Span(min(part.table.layers), max(part.table.layers) + 1)], segment_length(part)))


def record_depths(part: RankSpec) -> Counter[str]:
    """For each record's buffer, the most layers of a segment that use it."""
    spec, depths = part.job.spec, Counter[str]()
    places = list(stack_needs(part.shard, Tuning.of(part.job.settings)).places.values())
    for kinds in {frozenset(Counter(spec.kind_of_layer[span.slice]).items()) for span in segments_of(part)}:
        users = Counter[str]()
        for kind, layers in kinds:
            users.update({buffer: layers for branch in places[kind] for buffer in branch.values()})
        depths |= users
    return depths


def _declare_segment_inputs(part: RankSpec) -> list[Buffer]:
    job, segments = part.job, ceil_div(len(part.table.layers), segment_length(part))
    size, place = most_rows(part) * job.spec.hidden, job.offload_place
    if not job.settings.offload_activations:
        return [Buffer(SEGMENT_INPUTS, (part.slots * segments * size,), job.dtype, "activations")]
    buffers = [Buffer(SEGMENT_INPUTS, (part.slots * segments * size,), job.dtype, "activations", place)]
    # Two windows take turns, so that one travels while the other's segment computes.
    for index in range(2):
        buffers.append(Buffer(f"{SEGMENT_INPUTS}.window{index}", (size,), job.dtype, "activations"))
        if place == "file" and job.settings.device != "cpu":
            buffers.append(
                Buffer(f"{SEGMENT_INPUTS}.bounce{index}", (size,), job.dtype, "activations", "host")
            )
    return buffers


def declare_stack(part: RankSpec, backward: bool, positions: int) -> list[Buffer]:
    """All but the head's. Without `backward`, the layers share one record."""
    job, settings, needs = part.job, part.job.settings, stack_needs(part.shard, Tuning.of(part.job.settings))
    tokens, rows, dtype, depths = job.micro_tokens, most_rows(part), job.dtype, record_depths(part)
    angles = len(needs.ropes), first_rope_row(job.spec, positions) + positions, heads_of(part).dim
    buffers = [Buffer("model.rope", angles, FP32, "scratch")] if needs.ropes else []
    for name in ("model.stream", "model.d_stream")[: 1 + backward]:
        buffers.append(Buffer(name, (tokens, job.spec.hidden), dtype, "scratch"))
    if backward and overlaps_sums(job):
        buffers.append(Buffer(SPARE, (tokens, job.spec.hidden), dtype, "scratch", phase="layer"))
    recomputes = bool(backward and settings.recompute)
    for name, kept in needs.records.items():
        records = depths[name] * (1 if settings.recompute else part.slots) if backward else 1
        held = records - (recomputes and name == "record.input")  # A segment's first has a place of its own.
        tiled = kept.tokenwise and settings.offload_activations
        shape = (1, tile_rows(part)) if tiled else (held, rows if kept.own_rows else tokens)
        kind, phase = FP32 if kept.fp32 else dtype, "layer" if tiled else None
        buffers.append(Buffer(name, (*shape, *kept.row), kind, "activations", phase=phase))
    if recomputes:
        buffers += _declare_segment_inputs(part)
    own = (buffer for each in needs.sublayers for buffer in each.buffers(part.shard, dtype, tokens, backward))
    buffers += {buffer.name: buffer for buffer in sorted(own, key=lambda buffer: buffer.nbytes)}.values()
    buffers += declare_exchange(heads_of(part), job.grid.cp, tokens) + declare_dispatch(part)
    buffers += declare_copies(job, heads_of(part), backward)
    buffers += declare_carried(part, carried_width(part), backward)
    buffers += cast(Embedding, job.spec.embedding).buffers(part) if part.table.embedding else []
    sizes = Counter({name: tokens * width for name, width in needs.scratch.items()})
    sizes |= Counter({name: tile_rows(part) * width for name, width in needs.tokenwise_scratch.items()})
    # Stacked matrices make one larger matmul. To save memory they are widened one at a time.
    apart = [box_shape(tensor.box) for entry in needs.nf4 for tensor in entry.tensors]
    widened = apart if settings.offload_activations else [entry.shape for entry in needs.nf4]
    sizes["model.widened"] = max(map(prod, widened), default=0)
    used = {"model.d_narrow": backward, "model.dropped": backward and settings.lora_dropout}
    used["model.d_branch"] = used["model.d_joined"] = backward
    return buffers + [
        Buffer(name, (size,), dtype, "scratch", phase="layer")
        for name, size in sizes.items()
        if size and used.get(name, True)
    ]


def declare_model(part: RankSpec, backward: bool = True) -> list[Buffer]:
    head = cast(Head, part.job.spec.head).buffers(part) if part.table.head else []
    return (
        declare_stack(part, backward, part.job.settings.seq_len)
        + head
        + declare_band_sums(part, logit_rows(part))
    )
