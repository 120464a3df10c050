"""The work of a rank's layers and stages, counted by running one layer of each kind."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from hpcopt.backend.flat import Flat, ResidentFlat
from hpcopt.backend.ops import Examples
from hpcopt.config.settings import Settings
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.grid import Grid, Position, stage_layers
from hpcopt.layout.job import Job, RankSpec
from hpcopt.layout.spec import LayerSpec, ModelSpec, Shard
from hpcopt.layout.tensors import ROLES, Role, Tuning
from hpcopt.model.buffers import SEGMENT_INPUTS, declare_model
from hpcopt.model.layers.delta_rule import SEGMENT
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.objectives.cross_entropy import CrossEntropy
from hpcopt.model.stage import Stage
from hpcopt.model.weights import Weights
from hpcopt.plan.cost.counting import Cost, Counting, HollowState, hollow


@lru_cache(maxsize=256)
def fullest_shards(spec: ModelSpec, tp: int) -> list[int]:
    """The first has the most features and tokens. Where KV heads are copied unevenly, another has more heads."""
    return sorted({0, max(range(tp), key=lambda index: Shard.of(spec, tp, index).query_heads.size)})


class Switches(NamedTuple):
    """The settings that change a layer's calls, beside those in `Tuning`."""

    device: str = "cpu"
    sequence_parallel: bool = False
    offload_activations: bool = False
    lora_dropout: float = 0.0
    ep: int = 1

    @classmethod
    def of(cls, settings: Settings) -> "Switches":
        return cls(*(getattr(settings, name) for name in cls._fields))


class _OneLayer(Stage):
    """The fullest shard of a model with one layer. Its tokens make two tiles, and divide among ranks and experts."""

    def __init__(
        self, spec: ModelSpec, layer: LayerSpec, tuning: Tuning, tp: int, switches: Switches
    ) -> None:
        self.tokens = 4 * tp * (spec.mixture.experts if spec.mixture else 1)
        self.tokens = math.lcm(self.tokens, 2 * SEGMENT if spec.recurrent_heads else 1)
        settings = Settings.of(
            method=tuning.method, lora_rank=tuning.rank or 1, lora_targets=",".join(tuning.targets), precision="fp32",
            recompute=1, seq_len=1, micro_batch_size=self.tokens, global_batch_size=self.tokens * switches.ep,
            **switches._asdict(),
        ).knowing(token_ids=tuning.tokens)  # fmt: skip
        shard, ep = fullest_shards(spec, tp)[-1], switches.ep
        self.part = part = RankSpec(
            Job(replace(spec, stack=(layer,)), settings, Grid(tp, 1, ep, 1, ep)), Position(shard=shard)
        )
        self.counting = Counting(self.tokens, spec.hidden, tp, shard, switches.device == "cuda")
        shapes = {buffer.name: buffer.shape for buffer in declare_model(part)}
        arrays = {name: hollow(*shape) for name, shape in shapes.items()}
        arrays["experts.starts.host"] = np.zeros(shapes.get("experts.starts", 0), np.int64)
        flats: dict[Role, Flat] = {
            r: ResidentFlat(hollow(part.table.size(r), kind=HollowState)) for r in ROLES
        }
        widened = hollow(*shapes.get("model.widened", ()), kind=HollowState)
        backend, inputs = cast(Any, self.counting), ResidentFlat(arrays[SEGMENT_INPUTS])
        weights = Weights(backend.ops, flats, flats["trained"], widened, None, defaultdict(lambda: [0.5]))
        super().__init__(part, backend, backend, weights, arrays, inputs=inputs, ep=self.counting.trading(ep))

    def _on_host(self, work: Callable[[MicroBatch], None]) -> None:
        calls = self.counting.during(lambda: work(self._batch))["calls"]
        self.counting.cost["uncaptured"] += calls + 1  # Another graph follows.

    def batch(self, tokens: int) -> MicroBatch:
        """Of packed examples, with a target for each token."""
        self.counting.tokens, each, edges = tokens, hollow(tokens), np.array([0, 1, tokens])
        rows, sequences = self.part.rows(tokens), [TokenSequence(each, each, edges)]
        return MicroBatch(
            each, each, Examples(edges, edges, each), each, each, each, each, rows, 0, 0, sequences
        )

    def passes(self, tokens: int) -> "Passes":
        batch, during = self.batch(tokens), self.counting.during
        forward = during(lambda: self.forward(batch, 0))
        with self._input(batch, 0, 0, "read") as kept:
            last = during(lambda: self._recompute(batch, 0, 0, kept))
            return Passes(forward, last, during(lambda: self._backward_layers(batch, 0, 0, kept)))

    def ends(self) -> tuple[Cost, Cost]:
        batch, during = self.batch(self.tokens), self.counting.during
        output, objective = (
            self.forward(batch, 0),
            CrossEntropy(self.part.job.settings, *[cast(Any, None)] * 2),
        )
        head = during(lambda: self.loss(objective, batch, output, hollow(0), 1.0))
        return during(lambda: self.embed(batch)) + during(lambda: self._embedding_backward(batch)), head


class Passes(NamedTuple):
    forward: Cost
    ending_segment: Cost
    """Forward again, where the layer is the last of those that are recomputed."""
    backward: Cost


class Kind(NamedTuple):
    """The fullest shard's part of the layers of one kind."""

    share: float
    """Of the model's layers."""
    one_tile: Passes
    two_tiles: Passes
    beside_sums: list[Cost]
    """The work that backward does during each of its sums over the TP group, if any."""
    sizes: dict[Role, int]
    expert_sizes: dict[Role, int]
    """The part of those that is experts."""


@dataclass(frozen=True)
class LayerCounts:
    """Every stage is priced as if its layers were the model's mean."""

    kinds: list[Kind]
    embedding: Cost
    head: Cost
    """Both with their backward."""
    table: int
    """The elements of the embedding."""

    @cached_property
    def _sizes(self) -> dict[Role, tuple[float, float]]:
        return {
            r: (
                sum(k.share * k.sizes[r] for k in self.kinds),
                sum(k.share * k.expert_sizes[r] for k in self.kinds),
            )
            for r in ROLES
        }

    def sizes(self, experts_weight: float = 1.0) -> dict[Role, float]:
        return {role: size + (experts_weight - 1) * experts for role, (size, experts) in self._sizes.items()}

    @cached_property
    def collectives(self) -> dict[str, list[float]]:
        """In each of `Passes`."""
        return {
            name: [
                sum(kind.share * kind.one_tile[n][name] for kind in self.kinds)
                for n in range(len(Passes._fields))
            ]
            for name in ("sums", "trades", "traded")
        }


@lru_cache(maxsize=1024)
def counts_of(spec: ModelSpec, tuning: Tuning, tp: int, switches: Switches) -> LayerCounts:
    kinds = []
    for layer, count in spec.kinds.items():
        model = _OneLayer(spec, layer, tuning, tp, switches)
        one = model.passes(model.tokens // 2)
        two = model.passes(model.tokens) if switches.offload_activations else one
        sizes = model.part.table.layers[0].pattern.sizes
        blocks = [b for b in model.part.table.layers[0].pattern.blocks.values() if b.rule == "expert"]
        experts = {role: sum(block.span.size for block in blocks if block.role == role) for role in ROLES}
        kinds.append(Kind(count / spec.layers, one, two, model.counting.beside_sums[:], sizes, experts))
    table = model.part.shard.vocab.size * spec.hidden
    if switches.offload_activations:  # That cuts the logits into chunks, which are priced by their number.
        plain = counts_of(spec, tuning, tp, switches._replace(offload_activations=False))
        return LayerCounts(kinds, plain.embedding, plain.head, table)
    return LayerCounts(kinds, *model.ends(), table)


@dataclass(frozen=True)
class StageShape:
    layers: int
    first: bool
    last: bool


@lru_cache(maxsize=256)
def stages_of(spec: ModelSpec, pp: int) -> Counter[StageShape]:
    return Counter(
        StageShape(span.size, i == 0, i == pp - 1) for i, span in enumerate(stage_layers(spec, pp))
    )
