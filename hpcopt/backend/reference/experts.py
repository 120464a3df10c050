"""Routing, and the experts' operations on rows that are sorted by expert."""

import numpy as np

from hpcopt.backend.ops import Array, Gating, Glu, Groups, Routing
from hpcopt.backend.reference.common import store, wide
from hpcopt.backend.reference.layers import LayerOps

_TINY = 1e-20


class ExpertOps(LayerOps):
    def _pick(self, logits: Array, picks: Array) -> None:
        xp, experts = self.xp, self.xp.arange(logits.shape[1])
        keys, free = xp.where(logits == logits, logits, -np.inf), xp.zeros_like(logits) == 0
        for turn in range(picks.shape[1]):
            best = free & (keys == xp.where(free, keys, -np.inf).max(axis=1, keepdims=True))
            first = -xp.where(best, -experts, -len(experts)).max(axis=1, keepdims=True)
            store(picks[:, turn], first)
            free = free ^ (experts == first)

    def _at(self, x: Array, columns: Array) -> Array:
        return x[self.xp.arange(len(x))[:, None], columns]

    def _logistic(self, x: Array) -> Array:
        small = self.xp.exp(self.xp.where(x >= 0, -x, x))
        return self.xp.where(x >= 0, 1.0, small) / (1 + small)

    def _within_best_groups(self, keys: Array, gating: Gating) -> Array:
        xp, (tokens, experts), groups = self.xp, keys.shape, gating.groups
        by_group = keys.reshape(tokens * groups, experts // groups)
        self._pick(by_group, two := xp.zeros((tokens * groups, 2), np.int32))
        merits = self._at(by_group, two).sum(axis=1).reshape(tokens, groups)
        self._pick(merits, kept := xp.zeros((tokens, gating.kept_groups), np.int32))
        return xp.where(
            (kept[:, :, None] == xp.arange(experts) // (experts // groups)).sum(axis=1) > 0, keys, -np.inf
        )

    def _divisors(self, routing: Routing, gating: Gating) -> Array:
        """What turns each token's scores into weights, but for the scale."""
        if gating.renormalise:
            return self._at(routing.scores, routing.picks).sum(axis=1, keepdims=True) + _TINY
        return self.xp.exp(-routing.log_totals[:, None]) if gating.sigmoid else 1.0

    def route(self, routing: Routing, gating: Gating, bias: Array | None, sums: Array) -> None:
        xp, scores, count = self.xp, routing.scores, routing.picks.size
        values = self._logistic(scores) if gating.sigmoid else scores
        keys = values if bias is None else values + bias
        is_limited = gating.kept_groups < gating.groups
        self._pick(self._within_best_groups(keys, gating) if is_limited else keys, routing.picks)
        if gating.sigmoid:
            store(routing.log_totals, xp.log(total := values.sum(axis=1) + _TINY))
            store(scores, values / total[:, None])
        else:
            store(routing.log_totals, self._log_sum_exp(keys, axis=1))
            store(scores, xp.exp(keys - routing.log_totals[:, None]))
        sums[:-1] += scores.astype(np.float64).sum(axis=0)
        sums[-1:] += (routing.log_totals * routing.log_totals).astype(np.float64).sum()
        picks, numbers = routing.picks.ravel().astype(np.int64), xp.arange(count)
        order = xp.sort(picks * count + numbers) % max(1, count)
        routing.places.ravel()[order] = numbers.astype(np.int32)
        store(routing.tokens, order // routing.picks.shape[1])
        store(routing.experts, picks[order])
        store(routing.starts, (picks[None, :] < xp.arange(len(routing.starts))[:, None]).sum(axis=1))
        weights = self._at(scores, routing.picks) / self._divisors(routing, gating) * gating.scale
        store(routing.weights, weights.ravel()[order])

    def _by_pick(self, x: Array, places: Array, first_row: int) -> Array:
        """[tokens, picks, columns], with zeros for the rows that `x` lacks."""
        local, zeros = places - first_row, self.xp.zeros((1, x.shape[1]), wide(x).dtype)
        return self.xp.concatenate([wide(x), zeros])[
            self.xp.where((local >= 0) & (local < len(x)), local, len(x))
        ]

    def route_backward(
        self, d_weights: Array, first_row: int, routing: Routing, gating: Gating, d_sums: Array
    ) -> None:
        xp, scores, log_totals = self.xp, routing.scores, routing.log_totals[:, None]
        picked, total = self._at(scores, routing.picks), self._divisors(routing, gating)
        d_picked = self._by_pick(d_weights[:, None], routing.places, first_row)[:, :, 0] * gating.scale
        of_picks = (d_picked * picked).sum(axis=1, keepdims=True) / total
        d_all = xp.zeros_like(scores)
        d_picked = d_picked - of_picks if gating.renormalise else d_picked
        d_all[xp.arange(len(scores))[:, None], routing.picks] = d_picked / total
        d_all += d_sums[:-1]
        d_log_totals = 2 * d_sums[-1:] * log_totals
        if gating.sigmoid and not gating.renormalise:  # Then a weight is the score times the total.
            d_log_totals = d_log_totals + of_picks
        d_logs = scores * (d_all - (d_all * scores).sum(axis=1, keepdims=True) + d_log_totals)
        store(scores, d_logs * (1 - scores * xp.exp(log_totals)) if gating.sigmoid else d_logs)

    def sum_picks(self, x: Array, places: Array, first_row: int, out: Array, accumulate: bool) -> None:
        total = self._by_pick(x, places, first_row).sum(axis=1)
        store(out, total + wide(out) if accumulate else total)

    def grouped_matmul(
        self, x: Array, groups: Groups, matrices: Array, transposed: bool, out: Array,
        scale: float = 1.0, accumulate: bool = False,
    ) -> None:  # fmt: skip
        for rows, own in groups.filled(len(matrices)):
            self.matmul(
                x[rows], matrices[own].T if transposed else matrices[own], out[rows], scale, accumulate
            )

    def grouped_gradient(
        self, d_out: Array, x: Array, groups: Groups, d_matrices: Array, scale: float = 1.0
    ) -> None:
        for rows, own in groups.filled(len(d_matrices)):
            self.matmul(d_out[rows].T, x[rows], d_matrices[own], scale, True)

    def _glu_inputs(self, gate_up: Array, weights: Array, glu: Glu) -> tuple[Array, Array, Array]:
        xp, width = self.xp, gate_up.shape[1] // 2
        clamped = xp.where(wide(gate_up) > glu.limit, glu.limit, wide(gate_up))
        up = xp.where(clamped[:, width:] < -glu.limit, -glu.limit, clamped[:, width:]) + glu.shift
        return clamped[:, :width], up, (self._logistic(weights) if glu.squashes_weights else weights)[:, None]

    def weighted_swiglu(self, gate_up: Array, weights: Array, out: Array, glu: Glu) -> None:
        gate, up, weight = self._glu_inputs(gate_up, weights, glu)
        store(out, gate * self._logistic(gate * (glu.alpha + glu.cubic * gate * gate)) * up * weight)

    def weighted_swiglu_backward(self, d_out: Array, gate_up: Array, weights: Array, glu: Glu) -> None:
        xp, width, (gate, up, weight) = self.xp, d_out.shape[1], self._glu_inputs(gate_up, weights, glu)
        gates, ups, bend = gate_up[:, :width], gate_up[:, width:], glu.cubic * gate * gate
        openness = self._logistic(gate * (glu.alpha + bend))
        passed = wide(d_out) * openness
        d_gate = passed * weight * up * (1 + (glu.alpha + 3 * bend) * gate * (1 - openness))
        store(gates, xp.where(wide(gates) > glu.limit, 0.0, d_gate))
        store(ups, xp.where(xp.abs(wide(ups)) > glu.limit, 0.0, passed * weight * gate))
        d_weight = (passed * gate * up).sum(axis=1, keepdims=True)
        store(weights, (d_weight * weight * (1 - weight) if glu.squashes_weights else d_weight)[:, 0])

    def add_expert_bias(
        self, x: Array, experts: Array, first: int, biases: Array, weights: Array | None
    ) -> None:
        store(x, wide(x) + wide(biases)[experts - first] * (1.0 if weights is None else weights[:, None]))

    def expert_bias_backward(
        self, d_out: Array, experts: Array, first: int, d_biases: Array, weights: Array | None
    ) -> None:
        weighted = wide(d_out) * (1.0 if weights is None else weights[:, None])
        self.embedding_backward(weighted, experts, first, d_biases)

    def expert_bias_dots(
        self, d_out: Array, experts: Array, first: int, biases: Array, d_weights: Array
    ) -> None:
        d_weights += (wide(d_out) * wide(biases)[experts - first]).sum(axis=1)
