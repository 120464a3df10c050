"""Gated DeltaNet's operations, and the gate on attention's output."""

from hpcopt.backend.ops import Array
from hpcopt.backend.ops.recurrent import CHUNK, UNIT_EPS, Chunks, DeltaInputs
from hpcopt.backend.reference.common import ArrayOps, add_to, store, wide


class RecurrentOps(ArrayOps):
    def _logistic(self, x: Array) -> Array:
        small = self.xp.exp(-abs(x))
        return self.xp.where(x >= 0, 1, small) / (1 + small)

    def _silu_slope(self, x: Array) -> Array:
        return self._logistic(x) * (1 + x * self._logistic(-x))

    def _taps(self, x: Array, count: int, positions: Array) -> list[Array]:
        """What each tap sees, the oldest first."""
        rows = self.xp.arange(len(x))
        return [
            self.xp.where((positions >= n)[:, None], wide(x)[self.xp.maximum(rows - n, 0)], 0)
            for n in reversed(range(count))
        ]

    def causal_conv(self, x: Array, weight: Array, positions: Array, out: Array) -> None:
        total: Array = sum(
            seen * wide(weight)[:, n] for n, seen in enumerate(self._taps(x, weight.shape[1], positions))
        )
        store(out, total * self._logistic(total))

    def causal_conv_backward(
        self, d_out: Array, x: Array, weight: Array, positions: Array, d_weight: Array | None
    ) -> None:
        taps, d_x = self._taps(x, weight.shape[1], positions), self.xp.zeros_like(wide(d_out))
        d_total = wide(d_out) * self._silu_slope(
            sum(seen * wide(weight)[:, n] for n, seen in enumerate(taps))
        )
        store(d_out, d_total)
        for n, seen in enumerate(taps):
            if d_weight is not None:
                add_to(d_weight[:, n], (d_total * seen).sum(axis=0))
            if (back := len(taps) - 1 - n) < len(x):
                passed = self.xp.where((positions >= back)[:, None], wide(d_out) * wide(weight)[:, n], 0)
                d_x[: len(x) - back] += passed[back:]
        store(x, d_x)

    def _in_chunks(self, x: Array, length: int = CHUNK, padding: float = 0.0) -> Array:
        """From [tokens, heads, features]."""
        tokens, heads, width = x.shape
        padded = self.xp.concatenate([x, self.xp.zeros((-tokens % length, heads, width), x.dtype) + padding])
        return padded.reshape(-1, length, heads, width).swapaxes(1, 2).reshape(-1, length, width)

    def _by_token(self, stack: Array, tokens: int, heads: int) -> Array:
        _, length, width = stack.shape
        return stack.reshape(-1, heads, length, width).swapaxes(1, 2).reshape(-1, heads, width)[:tokens]

    def _unit_heads(self, inputs: DeltaInputs, dim: int) -> tuple[Array, Array]:
        """[tokens, 2, value heads, dim] of the queries and keys, and what scaled them."""
        tokens, heads = len(inputs.mixed), len(inputs.rates) // 2
        raw = wide(inputs.mixed[:, : 2 * inputs.key_heads * dim]).reshape(tokens, 2, inputs.key_heads, dim)
        raw = raw[:, :, self.xp.arange(heads) // (heads // inputs.key_heads)]
        scale = 1 / self.xp.sqrt((raw * raw).sum(axis=3, keepdims=True) + UNIT_EPS)
        return raw * scale, scale

    def _values(self, inputs: DeltaInputs, dim: int) -> Array:
        return wide(inputs.mixed[:, -len(inputs.rates) // 2 * dim :]).reshape(-1, len(inputs.rates) // 2, dim)

    def _gates(self, inputs: DeltaInputs) -> tuple[Array, Array, Array]:
        """beta, log f, and the slope of log f in a."""
        xp, heads, gates, rates = self.xp, len(inputs.rates) // 2, wide(inputs.gates), wide(inputs.rates)
        a, rate = gates[:, heads:] + rates[heads:], -xp.exp(rates[:heads])
        softplus = xp.maximum(a, 0) + xp.log1p(xp.exp(-abs(a)))
        return self._logistic(gates[:, :heads]), rate * softplus, rate * self._logistic(a)

    def _decays(self, f: Array) -> Array:
        """D, from f [stack, CHUNK]."""
        columns = self.xp.arange(CHUNK)
        decays, row = self.xp.zeros((len(f), CHUNK, CHUNK), f.dtype), self.xp.zeros_like(f)
        for i in range(CHUNK):
            decays[:, i] = row = self.xp.where(columns == i, 1, row * f[:, i, None])
        return decays

    def fill_chunks(self, inputs: DeltaInputs, chunks: Chunks) -> None:
        dim, (beta, log_f, _) = chunks.keys.shape[2], self._gates(inputs)
        f = self._in_chunks(
            self.xp.where((inputs.positions > 0)[:, None], self.xp.exp(log_f), 0)[:, :, None], CHUNK, 1
        )
        decays, beta, (unit, _) = (
            self._decays(f[:, :, 0]),
            self._in_chunks(beta[:, :, None]),
            self._unit_heads(inputs, dim),
        )
        a, e = decays[:, :, :1] * f[:, :1], decays[:, -1, :, None]
        q, k = self._in_chunks(unit[:, 0]) * dim**-0.5, self._in_chunks(unit[:, 1])
        store(chunks.factors, self.xp.concatenate([f, beta, a, e], axis=1))
        store(chunks.queries, q)
        store(chunks.keys, k)
        store(chunks.reading, a * q)
        store(chunks.erasing, beta * a * k)
        store(chunks.writing, e * k)
        store(chunks.values, beta * self._in_chunks(self._values(inputs, chunks.values.shape[2])))

    def fill_chunks_backward(self, inputs: DeltaInputs, d_chunks: Chunks, d_rates: Array) -> None:
        xp, d, tokens, heads = self.xp, d_chunks, len(inputs.mixed), len(inputs.rates) // 2
        dim, (f, beta, d_log, d_beta) = d.keys.shape[2], (d.factors[:, n, :, None] for n in range(4))
        decays, (unit, scale) = self._decays(f[:, :, 0]), self._unit_heads(inputs, dim)
        a, e = decays[:, :, :1] * f[:, :1], decays[:, -1, :, None]
        q, k = self._in_chunks(unit[:, 0]) * dim**-0.5, self._in_chunks(unit[:, 1])
        v = self._in_chunks(self._values(inputs, d.values.shape[2]))

        def dots(x: Array, y: Array) -> Array:
            return (x * y).sum(axis=2, keepdims=True)

        erased, later = a * dots(k, d.erasing), xp.arange(CHUNK)[:, None] <= xp.arange(CHUNK)
        in_a, in_e = a * dots(q, d.reading) + beta * erased, e * dots(k, d.writing)
        d_log = d_log + xp.where(later, in_a.swapaxes(1, 2), in_e.swapaxes(1, 2)).sum(axis=2, keepdims=True)
        d_beta = d_beta + erased + dots(v, d.values)
        add_to(d.queries, a * d.reading)
        add_to(d.keys, beta * a * d.erasing + e * d.writing)
        stacks = d.queries * dim**-0.5, d.keys
        d_unit = xp.concatenate([self._by_token(x, tokens, heads)[:, None] for x in stacks], axis=1)
        d_raw = scale * (d_unit - unit * (unit * d_unit).sum(axis=3, keepdims=True))
        d_raw = d_raw.reshape(tokens, 2 * inputs.key_heads, heads // inputs.key_heads, dim).sum(axis=2)
        d_v, d_log, d_beta = (self._by_token(x, tokens, heads) for x in (beta * d.values, d_log, d_beta))
        (beta, log_f, slope), d_log = (
            self._gates(inputs),
            xp.where((inputs.positions > 0)[:, None], d_log[:, :, 0], 0),
        )
        by_token = xp.concatenate([d_log * log_f, d_log * slope], axis=1)
        store(d_rates, self._in_chunks(by_token[:, None]).sum(axis=1))
        store(inputs.gates, xp.concatenate([d_beta[:, :, 0] * beta * (1 - beta), d_log * slope], axis=1))
        store(inputs.mixed[:, : 2 * inputs.key_heads * dim], d_raw)
        store(inputs.mixed[:, 2 * inputs.key_heads * dim :], d_v)

    def _below_diagonal(self, x: Array) -> Array:
        return self.xp.where(self.xp.arange(CHUNK)[:, None] > self.xp.arange(CHUNK), x, 0)

    def solve_chunks(self, factors: Array, scores: Array, gram: Array, inverse: Array) -> None:
        decays, columns = self._decays(factors[:, 0]), self.xp.arange(CHUNK)
        store(scores, scores * decays)
        store(gram, self._below_diagonal(gram * decays))
        for i in range(CHUNK):
            earlier = (gram[:, i, :i, None] * inverse[:, :i]).sum(axis=1)
            store(inverse[:, i], self.xp.where(columns == i, 1, -factors[:, 1, i, None] * earlier))

    def solve_chunks_backward(
        self, factors: Array, scores: Array, gram: Array, d_scores: Array, d_system: Array, d_factors: Array
    ) -> None:
        decays, beta = self._decays(factors[:, 0]), factors[:, 1, :, None]
        # Entry [i, j] holds the f of the rows j < m <= i.
        moved = self._below_diagonal(d_scores * scores + d_system * beta * gram)
        for m in range(CHUNK):
            store(d_factors[:, 2, m], moved[:, m:, :m].sum(axis=2).sum(axis=1))
        store(d_factors[:, :2], factors[:, :2])
        store(d_factors[:, 3], (d_system * gram).sum(axis=2))
        d_gram = self._below_diagonal(d_system * beta * decays)
        store(d_system, d_gram + d_gram.swapaxes(1, 2))
        store(d_scores, d_scores * decays)

    def decay_state(self, state: Array, factors: Array, out: Array, accumulate: bool) -> None:
        (add_to if accumulate else store)(out, state * factors[:, 2, -1, None, None])

    def decay_state_backward(self, d_out: Array, state: Array, factors: Array, d_factors: Array) -> None:
        d_factors[:, 2] += ((d_out * state).sum(axis=2).sum(axis=1) * factors[:, 2, -1])[:, None]

    def delta_step(self, inputs: DeltaInputs, slots: Array, states: Array, out: Array) -> None:
        (_, _, dim, value_dim), (beta, log_f, _) = states.shape, self._gates(inputs)
        unit, _ = self._unit_heads(inputs, dim)
        q, k, state = (
            unit[:, 0, :, :, None],
            unit[:, 1, :, :, None],
            states[slots] * self.xp.exp(log_f)[:, :, None, None],
        )
        news = beta[:, :, None] * (self._values(inputs, value_dim) - (k * state).sum(axis=2))
        states[slots] = state = state + k * news[:, :, None]
        store(out, (q * state).sum(axis=2) * dim**-0.5)

    def _normed(self, x: Array, gates: Array, eps: float) -> tuple[Array, Array, Array]:
        """By token and head: the unit rows, what scaled them, and the gates."""
        heads = gates.shape[1] // x.shape[2]
        rows = self._by_token(x, len(gates), heads)
        scale = 1 / self.xp.sqrt((rows * rows).sum(axis=2, keepdims=True) / x.shape[2] + eps)
        return rows * scale, scale, wide(gates).reshape(rows.shape)

    def gated_norm(self, x: Array, gates: Array, weight: Array, eps: float, out: Array) -> None:
        unit, _, z = self._normed(x, gates, eps)
        store(out, unit * wide(weight) * z * self._logistic(z))

    def gated_norm_backward(
        self, d_out: Array, x: Array, gates: Array, weight: Array, eps: float, d_weights: Array
    ) -> None:
        unit, scale, z = self._normed(x, gates, eps)
        d_y = wide(d_out).reshape(z.shape)
        d_gained = d_y * z * self._logistic(z)
        d_unit = d_gained * wide(weight)
        d_x = scale * (d_unit - unit * (unit * d_unit).sum(axis=2, keepdims=True) / x.shape[2])
        store(d_weights, self._in_chunks(d_gained * unit, x.shape[1]).sum(axis=1))
        store(gates, d_y * unit * wide(weight) * self._silu_slope(z))
        store(x, self._in_chunks(d_x, x.shape[1]))

    def split_gates(self, fused: Array, qkv: Array, gates: Array, dim: int, inverse: bool = False) -> None:
        width = gates.shape[1]
        pairs = [(fused[:, 2 * width :], qkv[:, width:])]
        for at in range(0, width, dim):
            pairs.append((fused[:, 2 * at : 2 * at + dim], qkv[:, at : at + dim]))
            pairs.append((fused[:, 2 * at + dim : 2 * at + 2 * dim], gates[:, at : at + dim]))
        for joined, apart in pairs:
            store(*((joined, apart) if inverse else (apart, joined)))

    def sigmoid_gate(self, x: Array, gates: Array, out: Array) -> None:
        store(out, wide(x) * self._logistic(wide(gates)))

    def sigmoid_gate_backward(self, d_out: Array, x: Array, gates: Array) -> None:
        d_x = wide(d_out) * self._logistic(wide(gates))
        store(gates, d_x * wide(x) * self._logistic(-wide(gates)))
        store(d_out, d_x)
