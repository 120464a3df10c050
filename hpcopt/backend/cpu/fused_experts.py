"""The experts' operations as launches of the compiled kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from hpcopt.backend.cpu.blocking import cut_matmul
from hpcopt.backend.cpu.scratch import LINE
from hpcopt.backend.ops import Array, Gating, Glu, Groups, Routing
from hpcopt.layout.buffers import round_up


class FusedExperts(ABC):
    _run: Callable[..., None]
    _threads: int
    _tiles: Array

    @abstractmethod
    def _parts(self, x: Array) -> int: ...

    @abstractmethod
    def _paired(self, operand: Array) -> bool: ...

    def route(self, routing: Routing, gating: Gating, bias: Array | None, sums: Array) -> None:
        picking = routing.scores, routing.log_totals, routing.picks, routing.picks.shape[1]
        groups = gating.groups, gating.kept_groups
        self._run("pick_experts", self._parts(routing.scores), *picking, gating.sigmoid, *groups, bias)
        order = routing.places, routing.tokens, routing.experts, routing.weights, routing.starts
        self._run("sort_picks", 1, *picking, *gating[:3], *order, sums)

    def route_backward(
        self, d_weights: Array, first_row: int, routing: Routing, gating: Gating, d_sums: Array
    ) -> None:
        own = d_weights, first_row, len(d_weights)
        picked = routing.scores, routing.log_totals, routing.picks, routing.places, routing.picks.shape[1]
        self._run("route_backward", self._parts(routing.scores), *own, *picked, *gating[:3], d_sums)

    def sum_picks(self, x: Array, places: Array, first_row: int, out: Array, accumulate: bool) -> None:
        self._run("sum_picks", self._parts(out), x, places, places.shape[1], first_row, out, accumulate)

    def _run_groups(
        self, a: Array, b: Array, out: Array, groups: Groups, transposed: bool, gradient: bool,
        scale: float, accumulate: bool,
    ) -> None:  # fmt: skip
        """One launch for all groups. Each is cut like the longest, so that threads share even a single one."""
        count, longest = len(groups.edges) - 1, round_up(int(np.diff(groups.edges).max(initial=0)), LINE)
        if longest:
            rows, inner = (a.shape[1], longest) if gradient else (longest, a.shape[1])
            splits, *block = cut_matmul(rows, inner, out.shape[1], self._threads, out.itemsize == 2)
            parts, how = count * splits if self._threads > 1 else 1, (transposed, gradient, scale, accumulate)
            operands = self._paired(a), a, b, out, groups.edges, count
            self._run("grouped_matmul", parts, *operands, *how, splits, *block, self._tiles)

    def grouped_matmul(
        self, x: Array, groups: Groups, matrices: Array, transposed: bool, out: Array,
        scale: float = 1.0, accumulate: bool = False,
    ) -> None:  # fmt: skip
        self._run_groups(x, matrices, out, groups, transposed, False, scale, accumulate)

    def grouped_gradient(
        self, d_out: Array, x: Array, groups: Groups, d_matrices: Array, scale: float = 1.0
    ) -> None:
        self._run_groups(d_out, x, d_matrices, groups, False, True, scale, True)

    def weighted_swiglu(self, gate_up: Array, weights: Array, out: Array, glu: Glu) -> None:
        self._run("weighted_swiglu", self._parts(gate_up), gate_up, weights, out, *glu)

    def weighted_swiglu_backward(self, d_out: Array, gate_up: Array, weights: Array, glu: Glu) -> None:
        self._run("weighted_swiglu_backward", self._parts(gate_up), d_out, gate_up, weights, *glu)

    def add_expert_bias(
        self, x: Array, experts: Array, first: int, biases: Array, weights: Array | None
    ) -> None:
        self._run("add_expert_bias", self._parts(x), x, experts, first, biases, weights)

    def expert_bias_backward(
        self, d_out: Array, experts: Array, first: int, d_biases: Array, weights: Array | None
    ) -> None:
        self._run("expert_bias_backward", self._parts(d_out), d_out, experts, first, d_biases, weights)

    def expert_bias_dots(
        self, d_out: Array, experts: Array, first: int, biases: Array, d_weights: Array
    ) -> None:
        self._run("expert_bias_dots", self._parts(d_out), d_out, experts, first, biases, d_weights)
