"""Routing, and the experts' work."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.ops.core import Array


@dataclass(frozen=True)
class Routing:
    """The experts that each token picks. Each pick becomes a row; rows are sorted by expert, then by token."""

    scores: Array
    """fp32 [tokens, experts]."""
    picks: Array
    """[tokens, picks]: experts, the best first."""
    places: Array
    """[tokens, picks]: their rows."""
    tokens: Array
    weights: Array
    """[rows]: each row's token, and in fp32 its weight."""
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
    def route(self, routing: Routing, renormalise: bool, sums: Array) -> None:
        """Turns `routing.scores` from logits into their softmax, adds that to fp64 `sums`, and fills the rest.

        The largest logits are picked: the first among equals, and NaN as minus infinity. A weight is the
        pick's score, over the sum of its token's picks if `renormalise`.
        """

    def route_backward(
        self, d_weights: Array, first_row: int, routing: Routing, renormalise: bool, d_scores: Array
    ) -> None:
        """Writes the logits' gradient over `routing.scores`.

        `d_weights` is for the rows from `first_row` on, and others have none. fp32 `d_scores` [experts] is a
        further gradient of every token's scores.
        """

    def sum_picks(self, x: Array, places: Array, first_row: int, out: Array) -> None:
        """out[i] = the sum of those rows `places[i] - first_row` that lie inside `x`."""

    def grouped_matmul(
        self, x: Array, groups: Groups, matrices: Array, transposed: bool, out: Array,
        scale: float = 1.0, accumulate: bool = False,
    ) -> None:  # fmt: skip
        """out[group] (+)= scale * x[group] @ its matrix or the transpose. `x` and `out` may be column slices."""

    def grouped_gradient(
        self, d_out: Array, x: Array, groups: Groups, d_matrices: Array, scale: float = 1.0
    ) -> None:
        """Adds scale * d_out[group].T @ x[group] to each group's matrix. The inputs may be column slices."""

    def weighted_swiglu(self, gate_up: Array, weights: Array, out: Array) -> None:
        """`swiglu`, times each row's fp32 weight."""

    def weighted_swiglu_backward(self, d_out: Array, gate_up: Array, weights: Array) -> None:
        """Writes the gradients over `gate_up` and `weights`."""
