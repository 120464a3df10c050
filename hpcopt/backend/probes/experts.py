"""The cases of the experts' operations."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from hpcopt.backend.ops import (
    Groups,
    Routing,
)
from hpcopt.backend.probes.base import Case, CaseMaker, call
from hpcopt.backend.reference import ReferenceOps
from hpcopt.layout.buffers import INT32


class ExpertCases(CaseMaker):
    def routing(self, experts: int, picks: int) -> Routing:
        logits, shape = np.rint(4 * self.fp32(self.tokens, experts)) / 2, (self.tokens, picks)  # ties
        rows = self.tokens * picks
        picked, places, tokens, starts = (np.full(n, -7, INT32) for n in (shape, shape, rows, experts + 1))
        return Routing(logits, picked, places, tokens, self.fp32(rows), starts)

    def routed(self) -> Iterator[tuple[Routing, bool]]:
        for experts, picks, renormalise in ((5, 2, True), (37, 3, False)):
            routing = self.routing(experts, picks)
            ReferenceOps().route(routing, renormalise, np.zeros(experts))
            yield routing, renormalise

    def route(self) -> Iterator[Case]:
        for experts, picks, renormalise in ((3, 3, False), (37, 3, True)):
            yield call("route", self.routing(experts, picks), renormalise, np.full(experts, 3.0))

    def route_backward(self) -> Iterator[Case]:
        for routing, renormalise in self.routed():
            d_weights, d_scores = self.fp32(self.tokens), self.fp32(routing.scores.shape[1])
            yield call("route_backward", d_weights, self.tokens // 2, routing, renormalise, d_scores)

    def sum_picks(self) -> Iterator[Case]:
        for (routing, _), held in zip(self.routed(), (0, 2 * self.tokens), strict=True):
            yield call(
                "sum_picks", self.noise(held, self.hidden), routing.places, self.tokens // 2, self.rows()
            )

    def groups(self, many: bool) -> Groups:
        """The second is empty. `many` are enough for a GPU's grouped calls, and of very uneven sizes."""
        if many and self.tokens:
            return Groups(np.cumsum([0, 3, 0, 70, 1, 9, 2, 5, 1, 1, 4], dtype=INT32))
        return Groups(np.array([0, 1, 1, 4]).astype(INT32) * self.tokens // 4)

    def grouped_matmul(self) -> Iterator[Case]:
        kinds = (False, 0, 1.0, False), (False, 3, 0.5, True), (True, 8, 0.5, True)
        for transposed, (many, margin, scale, accumulate) in product((False, True), kinds):
            groups, tokens = self.groups(many), int(self.groups(many).edges[-1])
            x, out = (self.matrix(tokens, n, margin, False, self.dtype) for n in (self.hidden, self.width))
            rows, columns = (self.width, self.hidden) if transposed else (self.hidden, self.width)
            matrices = self.noise((len(groups.edges) - 1) * rows, columns)
            yield call("grouped_matmul", x, groups, matrices, transposed, out, scale, accumulate)

    def grouped_gradient(self) -> Iterator[Case]:
        shape = self.width, self.hidden
        kinds = (
            (False, 0, 1.0, shape),
            (False, 3, 0.5, shape),
            (True, 0, 1.0, shape),
            (True, 8, 0.5, shape[::-1]),
        )
        for many, margin, scale, (rows, columns) in kinds:
            groups, tokens = self.groups(many), int(self.groups(many).edges[-1])
            d_out, x = (self.matrix(tokens, n, margin, False, self.dtype) for n in (rows, columns))
            d_matrices = self.fp32((len(groups.edges) - 1) * rows, columns)
            yield call("grouped_gradient", d_out, x, groups, d_matrices, scale)

    def weighted_swiglu(self) -> Iterator[Case]:
        gate_up = self.noise(self.tokens, 2 * self.width, spread=3)
        yield call(
            "weighted_swiglu", gate_up, self.positive(self.tokens), self.noise(self.tokens, self.width)
        )

    def weighted_swiglu_backward(self) -> Iterator[Case]:
        d_out, gate_up = (
            self.noise(self.tokens, self.width),
            self.noise(self.tokens, 2 * self.width, spread=3),
        )
        yield call("weighted_swiglu_backward", d_out, gate_up, self.positive(self.tokens))
