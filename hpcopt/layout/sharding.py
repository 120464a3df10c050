"""Builds a rank's tensor table from the model's shape and the tensor-parallel rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from hpcopt.config.settings import Settings
from hpcopt.layout.buffers import round_up
from hpcopt.layout.grid import Shard, stage_layers
from hpcopt.layout.nf4 import Nf4Layout
from hpcopt.layout.spans import Span, whole
from hpcopt.layout.spec import ModelSpec
from hpcopt.layout.tensors import ROLES, Block, Init, Role, Rule, Tensor, TensorTable, Unit

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
BLOCK_ALIGNMENT = 64

LINEARS = {
    "qkv": ("q_proj", "k_proj", "v_proj"),
    "o": ("o_proj",),
    "gate_up": ("gate_proj", "up_proj"),
    "down": ("down_proj",),
}


@dataclass(frozen=True)
class Tuning:
    """Which weights are trained."""

    method: str = "full"
    rank: int = 0
    targets: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Settings) -> "Tuning":
        if settings.method == "full":
            return cls()
        return cls(settings.method, settings.lora_rank, settings.adapted)


@dataclass(frozen=True)
class _Entry:
    key: str
    tensors: tuple[Tensor, ...]
    rule: Rule
    role: Role
    tied: bool = False


def _vector(name: str, size: int) -> Tensor:
    return Tensor(name, (size,), whole([size]), "ones")


def _adapter_pair(base: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """A follows the matrix's columns and B its rows, so one of them is sharded and the other replicated."""
    module, ranks = base.name.removesuffix(".weight"), Span(0, rank)
    return (
        Tensor(f"{module}.lora_A.weight", (rank, base.shape[1]), (ranks, base.box[1]), "uniform"),
        Tensor(f"{module}.lora_B.weight", (base.shape[0], rank), (base.box[0], ranks), "zeros"),
    )


class _Builder:
    def __init__(self, spec: ModelSpec, tuning: Tuning, tp: int, index: int) -> None:
        self.spec, self.tuning, self.index = spec, tuning, index
        self.shard = Shard.of(spec, tp, index)
        self.base_role: Role = "trained" if tuning.method == "full" else "frozen"
        self.ends = dict.fromkeys(ROLES, 0)

    def unit(self, entries: list[_Entry], tied_owner: bool = True) -> Unit:
        starts = dict(self.ends)
        # Like blocks lie together, so that the optimizer and the sums over copies see few ranges.
        entries.sort(key=lambda entry: (entry.rule == "replicated", len(entry.tensors[0].shape) == 1))
        blocks = {entry.key: self._place(entry, tied_owner) for entry in entries}
        return Unit(blocks, {role: Span(starts[role], self.ends[role]) for role in ROLES})

    def _place(self, entry: _Entry, tied_owner: bool) -> Block:
        if entry.role == "nf4":
            rows = sum(tensor.box[0].size for tensor in entry.tensors)
            size = Nf4Layout(rows, entry.tensors[0].box[1]).codes.stop
        else:
            size = sum(tensor.size for tensor in entry.tensors)
        span = Span(0, round_up(size, BLOCK_ALIGNMENT)).shifted(self.ends[entry.role])
        self.ends[entry.role] = span.stop
        owned = self.index == 0 if entry.rule == "replicated" else tied_owner or not entry.tied
        return Block(entry.tensors, entry.rule, entry.role, span, owned, entry.tied)

    def table(self, name: str, tied: bool) -> _Entry:
        shape = (self.spec.vocab, self.spec.hidden)
        tensor = Tensor(name, shape, (self.shard.vocab, Span(0, shape[1])), "normal")
        return _Entry("table", (tensor,), "vocabulary", self.base_role, tied)

    def norm(self, key: str, size: int, *names: str) -> _Entry:
        return _Entry(key, tuple(_vector(name, size) for name in names), "replicated", self.base_role)

    def _split_axis(self, projection: str) -> tuple[int, Span]:
        spec, shard = self.spec, self.shard
        if projection in ("q_proj", "o_proj"):
            return spec.heads * spec.head_dim, shard.query_heads.scaled(spec.head_dim)
        if projection in ("k_proj", "v_proj"):
            return spec.kv_heads * spec.head_dim, shard.kv_heads.scaled(spec.head_dim)
        return spec.intermediate, shard.intermediate

    def _linear(self, key: str, prefix: str, rule: Rule) -> Iterator[_Entry]:
        matrices, hidden = {}, Span(0, self.spec.hidden)
        for projection in LINEARS[key]:
            size, held = self._split_axis(projection)
            order = 1 if rule == "column" else -1
            shape, box = (size, hidden.size)[::order], (held, hidden)[::order]
            matrices[projection] = Tensor(f"{prefix}.{projection}.weight", shape, box, "normal")
        yield _Entry(
            key, tuple(matrices.values()), rule, "nf4" if self.tuning.method == "qlora" else self.base_role
        )
        pairs = {
            p: _adapter_pair(m, self.tuning.rank) for p, m in matrices.items() if p in self.tuning.targets
        }
        if pairs:
            downs = tuple(a for a, _ in pairs.values())
            yield _Entry(f"{key}.lora_A", downs, "row" if rule == "row" else "replicated", "trained")
        for projection, (_, b) in pairs.items():
            yield _Entry(
                f"{projection}.lora_B", (b,), "column" if rule == "column" else "replicated", "trained"
            )

    def _bias(self, prefix: str, projection: str) -> Tensor:
        size, held = self._split_axis(projection)
        init: Init = "zeros"
        return Tensor(f"{prefix}.{projection}.bias", (size,), (held,), init)

    def layer(self, number: int) -> Unit:
        spec, prefix = self.spec, f"model.layers.{number}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        entries = [
            *self._linear("qkv", attention, "column"),
            *self._linear("o", attention, "row"),
            *self._linear("gate_up", mlp, "column"),
            *self._linear("down", mlp, "row"),
            self.norm("attention_norm", spec.hidden, f"{prefix}.input_layernorm.weight"),
            self.norm("mlp_norm", spec.hidden, f"{prefix}.post_attention_layernorm.weight"),
        ]
        if spec.qkv_bias:
            biases = tuple(self._bias(attention, projection) for projection in LINEARS["qkv"])
            entries.append(_Entry("qkv_bias", biases, "column", self.base_role))
        if spec.qk_norm:
            names = (f"{attention}.q_norm.weight", f"{attention}.k_norm.weight")
            entries.append(self.norm("head_norms", spec.head_dim, *names))
        return self.unit(entries)


@lru_cache(maxsize=256)
def tensor_table(
    spec: ModelSpec, tuning: Tuning, tp: int = 1, pp: int = 1, stage: int = 0, shard: int = 0
) -> TensorTable:
    """The table of one rank; by default, of the whole model."""
    builder = _Builder(spec, tuning, tp, shard)
    final_norm = builder.norm("final_norm", spec.hidden, "model.norm.weight")
    joined, copied = spec.tied and pp == 1, spec.tied and pp > 1
    embedding = head = None
    if stage == 0:
        embedding = builder.unit([builder.table(EMBEDDING, copied), *([final_norm] if joined else [])])
    layers = {number: builder.layer(number) for number in range(*stage_layers(spec, pp)[stage])}
    if joined:
        head = embedding
    elif stage == pp - 1:
        head = builder.unit(
            [builder.table(EMBEDDING if copied else HEAD, copied), final_norm], tied_owner=False
        )
    return TensorTable(embedding, layers, head)
