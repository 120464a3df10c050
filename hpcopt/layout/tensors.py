"""The table of tensors: what a rank holds of each parameter, and where it lies in the flat state.

Allocation, initialisation, import, export, checkpoints and the gradient norm all read this table.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from hpcopt.config.groups.model import FUSED_TARGETS, RARE_TARGETS, ModelConfig
from hpcopt.layout.nf4 import Nf4Layout
from hpcopt.layout.spans import Box, Span, box_shape, merge

Role = Literal["trained", "frozen", "nf4"]
ROLES: tuple[Role, ...] = ("trained", "frozen", "nf4")
Rule = Literal["column", "row", "vocabulary", "replicated", "copied", "expert"]
"""`copied` is `column` for a KV head that several shards hold. An `expert` is whole on one shard."""
CopyGroup = Literal["tp", "ends", "kv"]
COPY_GROUPS: tuple[CopyGroup, ...] = ("tp", "ends", "kv")
"""Within a replica, as `Ranks` and `Transports` name them. Their sums follow that over the replicas, in this order."""
Init = Literal["normal", "ones", "zeros", "uniform", "log_uniform"]

TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
"""Follows the name of the embedding or the head, as in PEFT. These rows replace the table's; they are no delta."""


@dataclass(frozen=True)
class Tuning:
    """Which weights are trained."""

    method: str = "full"
    rank: int = 0
    targets: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()

    @classmethod
    def of(cls, settings: ModelConfig) -> "Tuning":
        if settings.method == "full":
            return cls()
        return cls(settings.method, settings.lora_rank, settings.adapted, settings.token_rows)

    def adapts(self, name: str) -> bool:
        module = name.rpartition(".")[2]
        return all(part in self.targets for part in FUSED_TARGETS.get(module, (module,)))

    @cached_property
    def base_role(self) -> Role:
        return "trained" if self.method == "full" else "frozen"


@dataclass(frozen=True)
class Tensor:
    name: str
    """As in transformers; an adapter's is `<module>.lora_A.weight`, `<module>.lora_B.weight` or `TOKEN_ROWS`."""
    shape: tuple[int, ...]
    box: Box
    """This rank's range along each axis. Of a fused matrix it may hold several, each a `Tensor` of one name."""
    init: Init
    tokens: tuple[int, ...] = ()
    """Of `TOKEN_ROWS`: the token that each row stands for, ascending."""
    is_filter: bool = False
    """Whether it holds a convolution's taps for each channel."""
    is_buffer: bool = False
    """Whether it is stored with the parameters, and has no gradient. The model gets it unrounded."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """In a Hugging Face file."""
        return (self.shape[0], 1, *self.shape[1:]) if self.is_filter else self.shape

    @property
    def is_adapter(self) -> bool:
        return ".lora_" in self.name or bool(self.tokens)

    @property
    def row_size(self) -> int:
        return math.prod(box_shape(self.box[1:]))

    @property
    def size(self) -> int:
        return self.box[0].size * self.row_size

    def boxes(self, elements: Span) -> Iterator[tuple[Span, Box]]:
        """Cuts a range of the shard's elements into at most three boxes of the whole tensor."""
        start, width = elements.start, self.row_size
        while start < elements.stop:
            row, column = divmod(start, width)
            rows = 0 if column else (elements.stop - start) // width
            count = rows * width or min(width - column, elements.stop - start)
            columns = Span(0, width) if rows else Span(column, column + count)
            local = (Span(row, row + max(rows, 1)), columns)
            yield (
                Span(start, start + count),
                tuple(span.shifted(held.start) for span, held in zip(local, self.box, strict=False)),
            )
            start += count


def _stacked(tensors: tuple[Tensor, ...]) -> tuple[int, ...]:
    rows = sum([stop - start for tensor in tensors for start, stop in tensor.box[:1]])
    return (rows, *[stop - start for start, stop in tensors[0].box[1:]])


class FusedParamSpec(NamedTuple):
    """A block as a module lists it, before it has a place."""

    key: str
    """By which the module asks for it within its unit."""
    tensors: tuple[Tensor, ...]
    rule: Rule
    role: Role

    @property
    def shape(self) -> tuple[int, ...]:
        return _stacked(self.tensors)

    @property
    def size(self) -> int:
        """In the flat state of its role."""
        if self.role == "nf4":
            return Nf4Layout(self.shape[0], self.tensors[0].box[1]).codes.stop
        return math.prod(self.shape)


@dataclass(frozen=True)
class FusedParam:
    """Tensors stacked along their first axis and used as one array, such as q, k and v."""

    tensors: tuple[Tensor, ...]
    rule: Rule
    role: Role
    span: Span
    """In the flat state of its role, padding included. NF4 counts bytes."""
    owned: bool
    """Whether this rank speaks for the values; a replicated, copied or tied block has one owner in a replica."""
    tied: bool = False
    """Whether the stage at the pipeline's other end holds a copy."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return _stacked(self.tensors)

    def is_summed_over(self, group: CopyGroup) -> bool:
        """Whether the ranks of that group each hold a copy, with a part of its gradient."""
        return {"tp": self.rule == "replicated", "ends": self.tied, "kv": self.rule == "copied"}[group]

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1

    @property
    def is_matrix(self) -> bool:
        """Whether its tensors are projections, or their adapters. Token tables, routers and filters are not."""
        first = self.tensors[0]
        is_split = self.rule not in ("vocabulary", "replicated") and not first.is_filter
        return self.decays and (
            is_split or ".lora_" in first.name or first.name.split(".")[-2] in RARE_TARGETS
        )

    @property
    def nf4(self) -> Nf4Layout:
        return Nf4Layout(self.shape[0], self.tensors[0].box[1])

    def rows(self) -> Iterator[tuple[Tensor, Span]]:
        start = 0
        for tensor in self.tensors:
            yield tensor, Span(start, start + tensor.box[0].size)
            start += tensor.box[0].size

    def placed(self) -> Iterator[tuple[Tensor, Span]]:
        """Each tensor with its range of the flat state. Not for NF4."""
        for tensor, rows in self.rows():
            yield tensor, rows.scaled(tensor.row_size).shifted(self.span.start)


@dataclass(frozen=True, eq=False)
class Pattern:
    """What the units of one kind have in common: their blocks, but for the names and for where they start."""

    blocks: dict[str, FusedParam]
    sizes: dict[Role, int]

    @cached_property
    def trained(self) -> list[FusedParam]:
        return [block for block in self.blocks.values() if block.role == "trained"]


@dataclass(frozen=True, eq=False)
class ParamGroup:
    """The blocks that are needed together: one layer, or one end of the model."""

    pattern: Pattern
    entries: Callable[[], Iterable[FusedParamSpec]]
    spans: dict[Role, Span]
    layer: int = 0

    @cached_property
    def blocks(self) -> dict[str, FusedParam]:
        """Made on first use, since the planner weighs thousands of tables by their patterns alone."""
        named = {entry.key: entry.tensors for entry in self.entries()}
        return {
            key: FusedParam(
                named[key], b.rule, b.role, b.span.shifted(self.spans[b.role].start), b.owned, b.tied
            )
            for key, b in self.pattern.blocks.items()
        }


@dataclass(frozen=True)
class TensorTable:
    """Units lie in the flat state in the order of the forward pass."""

    embedding: ParamGroup | None
    layers: dict[int, ParamGroup]
    head: ParamGroup | None
    """The final norm and the output matrix. It is `embedding` itself where one stage holds both, tied."""

    @cached_property
    def units(self) -> list[ParamGroup]:
        head = None if self.head is self.embedding else self.head
        return [unit for unit in (self.embedding, *self.layers.values(), head) if unit]

    @cached_property
    def blocks(self) -> list[FusedParam]:
        return [block for unit in self.units for block in unit.blocks.values()]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for block in self.blocks for tensor in block.tensors}

    @cached_property
    def trained(self) -> list[FusedParam]:
        return [block for block in self.blocks if block.role == "trained"]

    @cached_property
    def _patterns(self) -> Counter[Pattern]:
        return Counter([unit.pattern for unit in self.units])

    def parameters(self, wanted: Callable[[FusedParam], bool]) -> int:
        """Of the trained ones."""
        blocks = ((n, block) for pattern, n in self._patterns.items() for block in pattern.trained)
        return sum(n * math.prod(block.shape) for n, block in blocks if wanted(block))

    @property
    def trained_parameters(self) -> int:
        return self.parameters(lambda block: not block.tensors[0].is_buffer)

    def size(self, role: Role) -> int:
        return self.units[-1].spans[role].stop

    def spans(self, role: Role, wanted: Callable[[FusedParam], bool]) -> list[Span]:
        """`wanted` sees the patterns' blocks, so it must not go by names or spans."""
        within = {
            p: merge([block.span for block in p.blocks.values() if block.role == role and wanted(block)])
            for p in self._patterns
        }
        return merge(s.shifted(unit.spans[role].start) for unit in self.units for s in within[unit.pattern])

    def trained_spans(self, wanted: Callable[[FusedParam], bool]) -> list[Span]:
        return self.spans("trained", wanted)

    @cached_property
    def widest_norm(self) -> int:
        blocks = (block for pattern in self._patterns for block in pattern.blocks.values())
        return max(b.tensors[0].shape[0] for b in blocks if b.rule == "replicated" and not b.decays)
