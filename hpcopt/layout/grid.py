"""How ranks are arranged, and which heads, features and layers each one holds."""

from dataclasses import dataclass
from functools import cache
from heapq import heapify, heapreplace
from itertools import accumulate, pairwise

from hpcopt.errors import InputError
from hpcopt.integers import ceil_div
from hpcopt.layout.spans import Span
from hpcopt.layout.spec import ModelSpec


@dataclass(frozen=True)
class Position:
    replica: int = 0
    stage: int = 0
    shard: int = 0
    context: int = 0
    """Which range of a micro-batch's tokens."""


@dataclass(frozen=True)
class Grid:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1
    ep: int = 1
    """Neighbouring replicas that split the experts. It takes no ranks of its own."""

    @classmethod
    def over(cls, ranks: int, tp: int, pp: int, cp: int = 1, ep: int = 1) -> "Grid":
        if ranks % (size := tp * pp * cp):
            enough = ceil_div(ranks, size) * size
            axes = {"--tp": tp, "--pp": pp} | ({"--cp": cp} if cp > 1 else {})
            raise InputError(
                f"{' x '.join(f'{flag} {count}' for flag, count in axes.items())} needs a multiple of {size} "
                f"ranks, and the job has {ranks}. Start it with `mpirun -n {enough}` (plan it with --ranks "
                f"{enough}), or change {' or '.join(axes)}."
            )
        return cls(tp, pp, ranks // size, cp, ep)

    def __str__(self) -> str:
        cp, ep = f" x cp {self.cp}" if self.cp > 1 else "", f" (ep {self.ep})" if self.ep > 1 else ""
        return f"tp {self.tp}{cp} x pp {self.pp} x dp {self.dp}{ep}"

    @property
    def replica_size(self) -> int:
        """The ranks that work on one micro-batch."""
        return self.tp * self.cp * self.pp

    @property
    def size(self) -> int:
        return self.replica_size * self.dp

    @property
    def dp_cp_size(self) -> int:
        """The ranks that hold the same shard of the model."""
        return self.dp * self.cp

    def holder(self, position: Position) -> int:
        return position.replica * self.cp + position.context

    def position(self, rank: int) -> Position:
        """Neighbouring ranks share a layer, since they talk the most."""
        rest, shard = divmod(rank, self.tp)
        rest, context = divmod(rest, self.cp)
        return Position(*divmod(rest, self.pp), shard, context)

    def rank(self, at: Position) -> int:
        return ((at.replica * self.pp + at.stage) * self.cp + at.context) * self.tp + at.shard


def tp_sizes(spec: ModelSpec, uneven: bool = False) -> list[int]:
    """Past the number of KV heads, several ranks hold a copy of each."""

    def is_even(tp: int) -> bool:
        return not (any(count % tp for count in counts) or (spec.kv_heads % tp and tp % spec.kv_heads))

    def keeps_kv_groups(tp: int) -> bool:
        """Only the layers with the fewest KV heads may copy them."""
        return tp <= spec.kv_heads or (
            spec.most_kv_heads % tp == 0 and (not spec.most_kv_heads or is_even(tp))
        )

    counts = [count for count in (spec.heads, spec.split_features, spec.recurrent_heads) if count]
    return [
        tp for tp in range(1, min(*counts, spec.vocab) + 1) if (uneven or is_even(tp)) and keeps_kv_groups(tp)
    ]


def check_grid(spec: ModelSpec, grid: Grid, uneven: bool) -> None:
    if grid.tp not in tp_sizes(spec, uneven):
        counts = {"attention heads": spec.heads, "KV heads": spec.kv_heads}
        counts |= {"intermediate features": spec.split_features, "DeltaNet key heads": spec.recurrent_heads}
        counts["KV heads of other layers"] = spec.most_kv_heads
        causes = " or ".join(f"{count} {name}" for name, count in counts.items() if count % grid.tp)
        raise InputError(
            f"--tp {grid.tp} does not divide the model's {causes or f'vocabulary of {spec.vocab}'}. "
            f"Sizes that work: {', '.join(map(str, tp_sizes(spec)))}; "
            f"with --tp-uneven, any up to {tp_sizes(spec, uneven=True)[-1]}."
        )
    if grid.cp > 1 and spec.recurrent_heads:
        raise InputError(
            "--cp cannot split a sequence for Gated DeltaNet, whose state passes from token to token.",
            "Use --tp with --sequence-parallel, --recompute or --offload-activations.",
        )
    if grid.cp > 1 and spec.most_kv_heads:
        raise InputError(
            "--cp needs as many KV heads in every layer, and this model's layers differ.",
            "Use --tp with --sequence-parallel, --recompute or --offload-activations.",
        )
    if grid.pp > spec.layers:
        raise InputError(
            f"--pp {grid.pp} is more stages than the model's {spec.layers} layers. Use at most {spec.layers}."
        )


@cache
def stage_layers(spec: ModelSpec, pp: int) -> tuple[Span, ...]:
    """Contiguous layers for each stage, levelled by parameters with the embedding and head counted in."""
    loads, table = [1.0] * pp, spec.vocab * spec.hidden / (spec.stack_parameters / spec.layers)
    loads[0] += table
    loads[-1] += table
    # Later stages hold fewer micro-batches at once, so they win a tie.
    counts, lightest = [1] * pp, [(load, -stage) for stage, load in enumerate(loads)]
    heapify(lightest)
    for _ in range(spec.layers - pp):
        load, negated = lightest[0]
        heapreplace(lightest, (load + 1, negated))
        counts[-negated] += 1
    return tuple(Span(*edges) for edges in pairwise(accumulate(counts, initial=0)))
