"""Routing, and the experts' work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.ops.core import Array

MOST_GROUPS = 32
"""Of a router: one for each lane of a warp."""


class Gating(NamedTuple):
    """How a router's logits become picks and their weights."""

    renormalise: bool
    """Whether the weights of a token's picks sum to one, before `scale`."""
    sigmoid: bool = False
    """Whether an expert's affinity is the sigmoid of its logit, rather than the softmax."""
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    """Picks come from so many equal groups of experts: those whose two best have the largest sum."""


class Glu(NamedTuple):
    """g * sigmoid(alpha * g + cubic * g^3) * (u + shift), of g = min(gate, limit) and u = clip(up, -limit, limit)."""

    alpha: float = 1.0
    limit: float = math.inf
    shift: float = 0.0
    cubic: float = 0.0
    squashes_weights: bool = False
    """Whether the rows' weights are given as logits of a sigmoid."""


@dataclass(frozen=True)
class Routing:
    """The experts that each token picks. Each pick becomes a row; rows are sorted by expert, then by token."""

    scores: Array
    """fp32 [tokens, experts]: exp or sigmoid of the logits, over their sum."""
    log_totals: Array
    """fp32 [tokens]: the logarithm of that sum."""
    picks: Array
    """[tokens, picks]: experts, the best first."""
    places: Array
    """[tokens, picks]: their rows."""
    tokens: Array
    experts: Array
    weights: Array
    """[rows]: each row's token, its expert, and in fp32 its weight."""
    starts: Array
    """[experts + 1]: each expert's first row, then the number of rows."""


@dataclass(frozen=True)
class Groups:
    """Ranges of rows, each of which meets its own one of some stacked matrices."""

    edges: NDArray[np.int32]
    """On the host: each group's first row, then the end of the last. A group may be empty."""

    def filled(self, stacked_rows: int) -> Iterator[tuple[slice, slice]]:
        """The rows of each group that has any, with those of its matrix."""
        each = stacked_rows // (len(self.edges) - 1)
        for group, (start, stop) in enumerate(pairwise(self.edges.tolist())):
            if stop > start:
                yield slice(start, stop), slice(group * each, (group + 1) * each)


class ExpertOperations(Protocol):
    def route(self, routing: Routing, gating: Gating, bias: Array | None, sums: Array) -> None:
        """Turns `routing.scores` from logits into scores, and fills the rest.

        fp32 `bias` [experts] adds to a softmax's logits. Sigmoids need one, and it counts only for picking.
        The largest are picked: the first among equals, and NaN as minus infinity. A weight is the pick's
        affinity. fp64 `sums` [experts + 1] gains the scores, and then the squares of `log_totals`.
        """

    def route_backward(
        self, d_weights: Array, first_row: int, routing: Routing, gating: Gating, d_sums: Array
    ) -> None:
        """Writes the logits' gradient over `routing.scores`.

        `d_weights` is for the rows from `first_row` on, and others have none. `d_sums` is in fp32.
        """

    def sum_picks(self, x: Array, places: Array, first_row: int, out: Array, accumulate: bool) -> None:
        """out[i] (+)= the sum of those rows `places[i] - first_row` that lie inside `x`."""

    def grouped_matmul(
        self, x: Array, groups: Groups, matrices: Array, transposed: bool, out: Array,
        scale: float = 1.0, accumulate: bool = False,
    ) -> None:  # fmt: skip
        """out[group] (+)= scale * x[group] @ its matrix or the transpose. `x` and `out` may be column slices."""

    def grouped_gradient(
        self, d_out: Array, x: Array, groups: Groups, d_matrices: Array, scale: float = 1.0
    ) -> None:
        """Adds scale * d_out[group].T @ x[group] to each group's matrix. The inputs may be column slices."""

    def weighted_swiglu(self, gate_up: Array, weights: Array, out: Array, glu: Glu) -> None:
        """`glu`, times each row's fp32 weight."""

    def weighted_swiglu_backward(self, d_out: Array, gate_up: Array, weights: Array, glu: Glu) -> None:
        """Writes the gradients over `gate_up` and `weights`."""

    def add_expert_bias(
        self, x: Array, experts: Array, first: int, biases: Array, weights: Array | None
    ) -> None:
        """x[i] += weights[i] * biases[experts[i] - first]. `experts` ascends, and `weights` are fp32, or else 1."""

    def expert_bias_backward(
        self, d_out: Array, experts: Array, first: int, d_biases: Array, weights: Array | None
    ) -> None:
        """Adds to `d_biases`."""

    def expert_bias_dots(
        self, d_out: Array, experts: Array, first: int, biases: Array, d_weights: Array
    ) -> None:
        """Adds to `d_weights`."""
