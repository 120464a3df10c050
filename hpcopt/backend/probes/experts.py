"""The cases of the experts' operations."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from hpcopt.backend.ops import (
    Gating,
    Glu,
    Groups,
    Routing,
)
from hpcopt.backend.probes.base import Case, CaseMaker, Host, call
from hpcopt.backend.reference import ReferenceOps
from hpcopt.layout.buffers import INT32

_ROUTERS = (
    (5, 2, Gating(True)),
    (37, 3, Gating(False)),
    (36, 5, Gating(True, True, 2.5, 6, 2)),
    (3, 3, Gating(False, True, 0.5)),
)
"""Experts, picks, and how they are made."""
_GLUS = Glu(), Glu(1.702, 2.5, 1.0), Glu(1.6, cubic=0.07, squashes_weights=True)


class ExpertCases(CaseMaker):
    def routing(self, experts: int, picks: int) -> Routing:
        logits, shape = np.rint(4 * self.fp32(self.tokens, experts)) / 2, (self.tokens, picks)  # ties
        rows = self.tokens * picks
        *indices, starts = (np.full(n, -7, INT32) for n in (shape, shape, rows, rows, experts + 1))
        picked, places, tokens, owners = indices
        return Routing(
            logits, self.fp32(self.tokens), picked, places, tokens, owners, self.fp32(rows), starts
        )

    def routers(self) -> Iterator[tuple[Routing, Gating, Host | None, Host]]:
        for experts, picks, gating in _ROUTERS:
            bias = self.fp32(experts) / 4 if gating.sigmoid or gating.renormalise else None
            yield self.routing(experts, picks), gating, bias, np.full(experts + 1, 3.0)

    def routed(self) -> Iterator[tuple[Routing, Gating]]:
        for router in self.routers():
            ReferenceOps().route(*router)
            yield router[:2]

    def route(self) -> Iterator[Case]:
        return (call("route", *router) for router in self.routers())

    def route_backward(self) -> Iterator[Case]:
        for routing, gating in self.routed():
            d_weights, d_sums = self.fp32(self.tokens), self.fp32(len(routing.starts))
            yield call("route_backward", d_weights, self.tokens // 2, routing, gating, d_sums)

    def sum_picks(self) -> Iterator[Case]:
        for (routing, gating), held in zip(self.routed(), (0, 2, 3), strict=False):
            x = self.noise(held * self.tokens, self.hidden)
            yield call("sum_picks", x, routing.places, self.tokens // 2, self.rows(), gating.sigmoid)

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

    def gate_up(self) -> tuple[Host, Host]:
        return self.noise(self.tokens, 2 * self.width, spread=3), self.positive(self.tokens)

    def weighted_swiglu(self) -> Iterator[Case]:
        for glu in _GLUS:
            yield call("weighted_swiglu", *self.gate_up(), self.noise(self.tokens, self.width), glu)

    def weighted_swiglu_backward(self) -> Iterator[Case]:
        for glu in _GLUS:
            yield call("weighted_swiglu_backward", self.noise(self.tokens, self.width), *self.gate_up(), glu)

    def sorted_rows(self) -> tuple[Host, Host, int]:
        """Of five experts from the fourth on, every other has none."""
        return self.rows(), 3 + 2 * np.sort(self.indices(3)), 3

    def add_expert_bias(self) -> Iterator[Case]:
        for weights in (None, self.positive(self.tokens)):
            yield call("add_expert_bias", *self.sorted_rows(), self.noise(5, self.hidden), weights)

    def expert_bias_backward(self) -> Iterator[Case]:
        for weights in (None, self.positive(self.tokens)):
            yield call("expert_bias_backward", *self.sorted_rows(), self.fp32(5, self.hidden), weights)

    def expert_bias_dots(self) -> Iterator[Case]:
        yield call(
            "expert_bias_dots", *self.sorted_rows(), self.noise(5, self.hidden), self.fp32(self.tokens)
        )
