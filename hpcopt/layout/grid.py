"""How ranks are arranged, and which heads, features and layers each one holds."""

from dataclasses import dataclass
from functools import cache
from heapq import heapify, heapreplace
from itertools import accumulate, pairwise

from hpcopt.errors import InputError
from hpcopt.layout.spans import Span
from hpcopt.layout.spec import ModelSpec


@dataclass(frozen=True)
class Position:
    replica: int = 0
    stage: int = 0
    shard: int = 0


@dataclass(frozen=True)
class Grid:
    tp: int = 1
    pp: int = 1
    dp: int = 1

    @classmethod
    def over(cls, ranks: int, tp: int, pp: int) -> "Grid":
        if ranks % (tp * pp):
            enough = -(-ranks // (tp * pp)) * tp * pp
            raise InputError(
                f"--tp {tp} x --pp {pp} needs a multiple of {tp * pp} ranks, and the job has {ranks}. "
                f"Start it with `mpirun -n {enough}` (plan it with --ranks {enough}), or change --tp or --pp."
            )
        return cls(tp, pp, ranks // (tp * pp))

    @property
    def size(self) -> int:
        return self.tp * self.pp * self.dp

    def position(self, rank: int) -> Position:
        """Neighbouring ranks share a layer, since they talk the most."""
        return Position(rank // (self.tp * self.pp), rank // self.tp % self.pp, rank % self.tp)

    def rank(self, position: Position) -> int:
        return (position.replica * self.pp + position.stage) * self.tp + position.shard


def tp_sizes(spec: ModelSpec, uneven: bool = False) -> list[int]:
    sizes = range(1, min(spec.kv_heads, spec.intermediate, spec.vocab) + 1)
    return [tp for tp in sizes if uneven or not (spec.kv_heads % tp or spec.intermediate % tp)]


def check_grid(spec: ModelSpec, grid: Grid, uneven: bool) -> None:
    if grid.tp not in tp_sizes(spec, uneven):
        counts = {"attention heads": spec.heads, "KV heads": spec.kv_heads}
        counts |= {"intermediate features": spec.intermediate}
        causes = " or ".join(f"{count} {name}" for name, count in counts.items() if count % grid.tp)
        raise InputError(
            f"--tp {grid.tp} does not divide the model's {causes or f'vocabulary of {spec.vocab}'}. "
            f"Sizes that work: {', '.join(map(str, tp_sizes(spec)))}; "
            f"with --tp-uneven, any up to {tp_sizes(spec, uneven=True)[-1]}."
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
