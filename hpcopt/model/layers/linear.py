"""A fused projection with its LoRA adapters: y = x W^T + scale * dropout(x) A^T B^T."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from hpcopt.backend.ops import Array, DropoutMask, Ops
from hpcopt.config.settings import Settings
from hpcopt.layout.spans import Span
from hpcopt.layout.tensors import FusedParamSpec, Role, Rule, Tensor, Tuning
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Needs, SavedSpec
from hpcopt.model.weights import OpenParamGroup, carve

Parts = Mapping[str, tuple[int, *tuple[Span, ...]]]
"""Stacked matrices by name: each one's size along the split axis, and the ranges that a rank holds."""


def name_parts(names: Sequence[str], parts: Sequence[tuple[int, Span]]) -> Parts:
    """A name for each part, or one for a fused matrix that has them one below the other."""
    if len(names) > 1:
        return dict(zip(names, parts, strict=True))
    *starts, size = accumulate((size for size, _ in parts), initial=0)
    spans = [held.shifted(start) for (_, held), start in zip(parts, starts, strict=True)]
    return {names[0]: (size, Span(0, size)) if sum(span.size for span in spans) == size else (size, *spans)}


def adapter_key(key: str) -> str:
    """Of a projection's stacked A matrices."""
    return f"{key}.lora_A"


def copied_key(key: str) -> str:
    """Of the rows that other shards hold too."""
    return f"{key}.copied"


def stacked_blocks(
    key: str, tensors: Sequence[Tensor], rule: Rule, role: Role, copied: bool
) -> list[FusedParamSpec]:
    """One block. If all tensors but the first are `copied` they form a second, since a block has one owner."""
    if not copied:
        return [FusedParamSpec(key, tuple(tensors), rule, role)]
    own, *copies = tensors
    return [
        FusedParamSpec(key, (own,), rule, role),
        FusedParamSpec(copied_key(key), tuple(copies), "copied", role),
    ]


def linear_tensors(
    parts: Parts,
    rule: Rule,
    hidden: int,
    tuning: Tuning,
    prefix: str,
    copied: bool = False,
) -> list[FusedParamSpec]:
    """The first name is the key. The ranges of a fused matrix share one A."""
    key, order, ranks = next(iter(parts)), -1 if rule == "row" else 1, Span(0, tuning.rank)
    # A follows the matrix's columns and B its rows, so one of them is sharded and the other replicated.
    a_rule: Rule = "row" if rule == "row" else "replicated"
    b_rule: Rule = "column" if rule == "column" else "replicated"
    pieces = [(name, size, held) for name, (size, *spans) in parts.items() for held in spans]
    matrices, downs, ups = [], dict[str, Tensor](), []
    for index, (name, size, held) in enumerate(pieces):
        shape, box = (size, hidden)[::order], (held, Span(0, hidden))[::order]
        matrices.append(Tensor(f"{prefix}{name}.weight", shape, box, "normal"))
        if tuning.adapts(name):
            a_name = f"{prefix}{name}.lora_A.weight"
            downs[name] = Tensor(a_name, (tuning.rank, shape[1]), (ranks, box[1]), "uniform")
            b = Tensor(f"{prefix}{name}.lora_B.weight", (shape[0], tuning.rank), (box[0], ranks), "zeros")
            ups.append(
                FusedParamSpec(
                    f"{key}.lora_B{index}", (b,), "copied" if copied and index else b_rule, "trained"
                )
            )
    base = stacked_blocks(
        key, matrices, rule, "nf4" if tuning.method == "qlora" else tuning.base_role, copied
    )
    stacked = FusedParamSpec(adapter_key(key), tuple(downs.values()), a_rule, "trained")
    return [*base, stacked, *ups] if downs else base


def linear_needs(entries: Sequence[FusedParamSpec], **keys: str) -> Needs:
    """Those of the adapters. Each keyword names the x A^T of the projection with that key."""
    shapes = {name: e.shape for name, key in keys.items() for e in entries if e.key == adapter_key(key)}
    widest = map(max, zip(*shapes.values(), strict=True))
    scratch = dict(zip(("model.d_narrow", "model.dropped"), widest, strict=False))
    return Needs({name: SavedSpec(shape[:1]) for name, shape in shapes.items()}, scratch)


@dataclass(frozen=True)
class _Adapter:
    a: Tensor
    ranks: slice
    """Its rows of the stacked A matrices, and its columns of their product with x."""
    ups: list[tuple[str, slice]]
    """The key of each range of its B, with the outputs that it adds to."""


def _bases(unit: OpenParamGroup, key: str) -> Iterator[tuple[str, Span]]:
    """The blocks of W, each with its range of the outputs."""
    own = unit.blocks[key].shape[0]
    yield key, Span(0, own)
    if copies := unit.blocks.get(copied_key(key)):
        yield copied_key(key), Span(own, own + copies.shape[0])


def _matrices(unit: OpenParamGroup, key: str) -> Iterator[tuple[Span, Array]]:
    for base, outputs in _bases(unit, key):
        yield from ((rows.shifted(outputs.start), values) for rows, values in unit.matrices(base))


def _adapters(unit: OpenParamGroup, key: str) -> Iterator[_Adapter]:
    pieces = (
        (tensor.name, rows.shifted(held.start))
        for base, held in _bases(unit, key)
        for tensor, rows in unit.blocks[base].rows()
    )
    ups: dict[str, list[tuple[str, slice]]] = {}
    for index, (name, outputs) in enumerate(pieces):
        if (b_key := f"{key}.lora_B{index}") in unit.blocks:
            ups.setdefault(name, []).append((b_key, outputs.slice))
    for (a, ranks), own in zip(unit.blocks[adapter_key(key)].rows(), ups.values(), strict=True):
        yield _Adapter(a, ranks.slice, own)


class Linear:
    def __init__(self, ops: Ops, settings: Settings, arrays: Mapping[str, Array]) -> None:
        self._ops, self._seed = ops, settings.seed
        self._scale, self._rate = settings.lora_alpha / settings.lora_rank, settings.lora_dropout
        self._d_lora_hidden, self._dropped = arrays.get("model.d_narrow"), arrays.get("model.dropped")

    @staticmethod
    def needs_input(unit: OpenParamGroup, key: str) -> bool:
        """Whether backward reads x."""
        return unit.blocks[key].role == "trained" or adapter_key(key) in unit.blocks

    def _mask(self, adapter: _Adapter, batch: MicroBatch) -> DropoutMask:
        key = zlib.crc32(f"{self._seed} {batch.dropout_step} {adapter.a.name}".encode())
        return DropoutMask(key, self._rate, batch.numbers, adapter.a.box[1].start)

    def _drops(self, batch: MicroBatch) -> bool:
        return self._rate > 0 and batch.dropout_step is not None

    def _inputs(
        self, unit: OpenParamGroup, key: str, batch: MicroBatch, x: Array
    ) -> Iterator[tuple[slice, Array]]:
        """Rows of A with the input that they see. Without dropout, all adapters share one matmul."""
        if not self._drops(batch):
            yield slice(None), x
            return
        for adapter in _adapters(unit, key):
            dropped = carve(self._dropped, *x.shape)
            self._ops.dropout(x, self._mask(adapter, batch), dropped)
            yield adapter.ranks, dropped

    def forward_inner(
        self, unit: OpenParamGroup, key: str, batch: MicroBatch, x: Array, lora_hidden: Array | None
    ) -> None:
        """`lora_hidden` keeps x A^T where there are adapters."""
        if lora_hidden is None:
            return
        a = unit.weight(adapter_key(key))
        for ranks, seen in self._inputs(unit, key, batch, x):
            self._ops.matmul(seen, a[ranks].T, lora_hidden[:, ranks])

    def forward_output(
        self, unit: OpenParamGroup, key: str, x: Array, out: Array, lora_hidden: Array | None
    ) -> None:
        matmul = self._ops.matmul
        for outputs, weight in _matrices(unit, key):
            matmul(x, weight.T, out[:, outputs.slice])
        if lora_hidden is None:
            return
        for adapter in _adapters(unit, key):
            for b_key, columns in adapter.ups:
                matmul(
                    lora_hidden[:, adapter.ranks], unit.weight(b_key).T, out[:, columns], self._scale, True
                )

    def forward(
        self,
        unit: OpenParamGroup,
        key: str,
        batch: MicroBatch,
        x: Array,
        out: Array,
        lora_hidden: Array | None,
    ) -> None:
        self.forward_inner(unit, key, batch, x, lora_hidden)
        self.forward_output(unit, key, x, out, lora_hidden)

    def merged(self, unit: OpenParamGroup, key: str, room: Array) -> Array:
        """The matrix of one projection, with its adapter added in `room`."""
        weight = unit.weight(key)
        if adapter_key(key) not in unit.blocks:
            return weight
        self._ops.combine(total := carve(room, *weight.shape), 1.0, weight)
        self._ops.matmul(
            unit.weight(f"{key}.lora_B0"), unit.weight(adapter_key(key)), total, self._scale, True
        )
        return total

    def backward(
        self,
        unit: OpenParamGroup,
        key: str,
        batch: MicroBatch,
        x: Array,
        d_out: Array,
        d_x: Array,
        lora_hidden: Array | None,
    ) -> None:
        """`d_x` may be `x`: it is written only after the last use of `x`."""
        self.weight_gradient(unit, key, x, d_out)
        if lora_hidden is not None:
            d_lora_hidden = self._adapter_gradients(unit, key, batch, x, d_out, lora_hidden)
        self.input_gradient(unit, key, d_out, d_x)
        if lora_hidden is not None:
            self._through_adapters(unit, key, batch, d_lora_hidden, d_x)

    def weight_gradient(self, unit: OpenParamGroup, key: str, x: Array, d_out: Array) -> None:
        for base, outputs in _bases(unit, key):
            if (d_weight := unit.gradient(base)) is not None:
                self._ops.matmul(d_out[:, outputs.slice].T, x, d_weight, 1.0, True)

    def input_gradient(self, unit: OpenParamGroup, key: str, d_out: Array, d_x: Array) -> None:
        """Without the adapters' part."""
        for outputs, weight in _matrices(unit, key):
            self._ops.matmul(d_out[:, outputs.slice], weight, d_x, 1.0, outputs.start > 0)

    def _adapter_gradients(
        self, unit: OpenParamGroup, key: str, batch: MicroBatch, x: Array, d_out: Array, lora_hidden: Array
    ) -> Array:
        matmul, d_lora_hidden = self._ops.matmul, carve(self._d_lora_hidden, *lora_hidden.shape)
        for adapter in _adapters(unit, key):
            for index, (b_key, outputs) in enumerate(adapter.ups):
                d_part = d_out[:, outputs]
                matmul(d_part.T, lora_hidden[:, adapter.ranks], unit.gradient(b_key), self._scale, True)
                matmul(d_part, unit.weight(b_key), d_lora_hidden[:, adapter.ranks], self._scale, index > 0)
        d_a: Array = unit.gradient(adapter_key(key))
        for ranks, seen in self._inputs(unit, key, batch, x):
            matmul(d_lora_hidden[:, ranks].T, seen, d_a[ranks], 1.0, True)
        return d_lora_hidden

    def _through_adapters(
        self, unit: OpenParamGroup, key: str, batch: MicroBatch, d_lora_hidden: Array, d_x: Array
    ) -> None:
        a = unit.weight(adapter_key(key))
        if not self._drops(batch):
            self._ops.matmul(d_lora_hidden, a, d_x, 1.0, True)
            return
        for adapter in _adapters(unit, key):
            d_dropped = carve(self._dropped, *d_x.shape)
            self._ops.matmul(d_lora_hidden[:, adapter.ranks], a[adapter.ranks], d_dropped)
            self._ops.dropout(d_dropped, self._mask(adapter, batch), d_x, True)
