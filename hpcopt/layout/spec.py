"""A model as the layout sees it: the sizes that ranks split, and modules that list their own tensors."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any, Protocol

from hpcopt.config.groups.model import FUSED_TARGETS, LORA_TARGETS, RARE_TARGETS
from hpcopt.integers import ceil_div
from hpcopt.layout.spans import Span, share
from hpcopt.layout.tensors import FusedParamSpec, Tuning

_NO_EXPERTS = Span(0, 0)


class EndSpec(Protocol):
    """The embedding or the head."""

    def tensors(self, shard: "Shard", tuning: Tuning) -> Iterable[FusedParamSpec]: ...


class LayerSpec(Protocol):
    def tensors(self, shard: "Shard", tuning: Tuning, number: int) -> Iterable[FusedParamSpec]: ...

    @property
    def windows(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    """In a layer."""
    top_k: int
    """The experts that a token goes to."""
    width: int
    """An expert's intermediate features."""
    expert_layers: int
    loss_weight: float
    """Of the balancing loss, as the model's config has it."""
    biased: bool = False
    """Whether the experts' projections have biases."""
    sigmoid: bool = False
    """Whether the routers' scores are sigmoids, with a bias that steers the picks."""
    adaptable: bool = True
    """Otherwise the names of an MLP's projections mean only the MLP beside the experts, as they do to PEFT."""


@dataclass(frozen=True)
class ModelSpec:
    """The modules are the frozen dataclasses of `hpcopt.model`, as a family has arranged them."""

    family: str
    vocab: int
    hidden: int
    intermediate: int
    layers: int = field(init=False)
    heads: int
    kv_heads: int
    head_dim: int
    """Of each attention that names none of its own."""
    max_positions: int
    tied: bool
    init_std: float
    pad_token: int | None
    """As in transformers, looking this token up gives its embedding no gradient."""
    # The planner's caches hash a spec thousands of times.
    embedding: EndSpec = field(hash=False)
    head: EndSpec = field(hash=False)
    stack: tuple[LayerSpec, ...] = field(hash=False)
    short_positions: int = 0
    """Under LongRoPE, the longest sequence that turns by the short factors."""
    mixture: MoeSpec | None = None
    recurrent_heads: int = 0
    """Of its recurrent layers, as shards divide them."""
    most_kv_heads: int = 0
    """Where some layers have more than `kv_heads`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", len(self.stack))

    @cached_property
    def kinds(self) -> Counter[LayerSpec]:
        """How many layers there are of each kind."""
        return Counter(self.stack)

    @cached_property
    def kind_of_layer(self) -> list[int]:
        numbers = {kind: number for number, kind in enumerate(self.kinds)}
        return [numbers[layer] for layer in self.stack]

    @cached_property
    def windows(self) -> tuple[int, ...]:
        """For each attention, how many tokens a query sees, itself included; 0 is all."""
        return tuple(window for layer in self.stack for window in layer.windows)

    @cached_property
    def stack_parameters(self) -> int:
        whole = Shard.of(self, 1, 0)
        return sum(count * _size(kind.tensors(whole, Tuning(), 0)) for kind, count in self.kinds.items())

    @cached_property
    def parameters(self) -> int:
        whole = Shard.of(self, 1, 0)
        ends = [*self.embedding.tensors(whole, Tuning()), *self.head.tensors(whole, Tuning())]
        return self.stack_parameters + _size(set(ends))

    @cached_property
    def modules(self) -> frozenset[str]:
        """The last parts of the names of its modules, such as `q_proj`."""
        whole = Shard.of(self, 1, 0)
        entries = [entry for kind in self.kinds for entry in kind.tensors(whole, Tuning(), 0)]
        entries += self.embedding.tensors(whole, Tuning())
        return frozenset(tensor.name.split(".")[-2] for entry in entries for tensor in entry.tensors)

    @cached_property
    def targets(self) -> tuple[str, ...]:
        """Its projections, as --lora-targets names them."""
        found = {part for name in self.modules for part in FUSED_TARGETS.get(name, (name,))}
        return tuple(name for name in LORA_TARGETS + RARE_TARGETS if name in found)

    @property
    def active_parameters(self) -> int:
        """Less those of the experts that a token does not pick."""
        if not (mixture := self.mixture):
            return self.parameters
        idle = mixture.expert_layers * (mixture.experts - mixture.top_k)
        biases = 2 * mixture.width + self.hidden if mixture.biased else 0
        return self.parameters - idle * (3 * mixture.width * self.hidden + biases)

    @property
    def split_features(self) -> int:
        """The intermediate features that shards divide: none, if every layer has experts."""
        return 0 if self.mixture and self.mixture.expert_layers == self.layers else self.intermediate

    def differences(self, other: "ModelSpec") -> Iterator[tuple[str, Any, Any]]:
        """Each field that differs, however deep it lies, with its value here and in `other`."""
        return _differences("model", self, other)


def _size(entries: Iterable[FusedParamSpec]) -> int:
    return sum(
        math.prod(tensor.shape) for entry in entries for tensor in entry.tensors if not tensor.is_buffer
    )


def _differences(name: str, left: Any, right: Any) -> Iterator[tuple[str, Any, Any]]:
    if is_dataclass(left) and type(left) is type(right):
        for inner in fields(left):
            yield from _differences(inner.name, getattr(left, inner.name), getattr(right, inner.name))
    elif type(left) is type(right) is tuple and len(left) == len(right):
        for pair in zip(left, right, strict=True):
            yield from _differences(name, *pair)
    elif left != right:
        yield name, left, right


def kv_holders(kv_heads: int, tp: int, index: int) -> tuple[Span, Span]:
    """A shard's KV heads, and the shards that hold those."""
    if tp <= kv_heads:
        return share(kv_heads, tp, index), Span(index, index + 1)
    head = next(head for head in range(kv_heads) if index < share(tp, kv_heads, head).stop)
    return Span(head, head + 1), share(tp, kv_heads, head)


@dataclass(frozen=True)
class Shard:
    """One rank's share of every layer."""

    spec: ModelSpec
    query_heads: Span
    kv_heads: Span
    vocab: Span
    copies_kv: bool = False
    """Whether there are more shards than KV heads."""
    owns_kv: bool = True
    cp: int = 1
    """The ranks that hold this share, each for a range of the tokens."""
    experts: Span = _NO_EXPERTS
    routed_experts: Span = _NO_EXPERTS
    """Those that it holds, and those that it sends tokens to. Under --ep other replicas hold the rest of those."""
    index: int = 0
    count: int = 1
    """Its place among the shards, for a sublayer that divides sizes of its own."""

    @classmethod
    def of(cls, spec: ModelSpec, tp: int, index: int, cp: int = 1, ep: int = 1, part: int = 0) -> "Shard":
        """`part` is its replica's place among the `ep`."""
        kv_heads, holders = kv_holders(spec.kv_heads, tp, index)
        queries = kv_heads.scaled(spec.heads // spec.kv_heads)
        queries = share(queries.size, holders.size, index - holders.start).shifted(queries.start)
        # Tensor cores and vector loads want rows of logits in multiples of eight.
        unit = 8 if spec.vocab >= 8 * tp else 1
        vocab = share(ceil_div(spec.vocab, unit), tp, index).scaled(unit).overlap(Span(0, spec.vocab))
        routed = share(spec.mixture.experts, tp, index) if spec.mixture else _NO_EXPERTS
        experts = share(routed.size, ep, part).shifted(routed.start)
        copies = tp > spec.kv_heads, index == holders.start
        return cls(spec, queries, kv_heads, vocab, *copies, cp, experts, routed, index, tp)
