"""The cases of Gated DeltaNet's operations."""

from collections.abc import Iterator

import numpy as np

from hpcopt.backend.ops.recurrent import CHUNK, Chunks, DeltaInputs
from hpcopt.backend.probes.base import Case, CaseMaker, ColumnSlice, Host, call
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import INT32

_KEY_HEADS, _HEADS, _KEY_DIM, _VALUE_DIM, _TAPS = 1, 2, 20, 37, 4


class RecurrentCases(CaseMaker):
    def positions(self) -> Host:
        return np.concatenate([np.arange(length) for length in (0, *self.sizes.lengths)]).astype(INT32)

    def columns(self, width: int) -> ColumnSlice:
        return self.matrix(self.tokens, width, 3, False, self.dtype)

    def stack(self, rows: int, columns: int) -> Host:
        return self.fp32(ceil_div(self.tokens, CHUNK) * _HEADS, rows, columns)

    def factors(self) -> Host:
        """Some f are 0, as where an example starts."""
        shape = self.stack(4, CHUNK).shape
        return (self.random.uniform(0.6, 1, shape) * (self.random.random(shape) > 0.03)).astype(np.float32)

    def delta_inputs(self) -> DeltaInputs:
        mixed, rates = (
            self.columns(2 * _KEY_HEADS * _KEY_DIM + _HEADS * _VALUE_DIM),
            self.fp32(2 * _HEADS) - 1,
        )
        return DeltaInputs(
            mixed, self.columns(2 * _HEADS), rates.astype(self.dtype), self.positions(), _KEY_HEADS
        )

    def chunks(self) -> Chunks:
        stacks = [self.stack(CHUNK, dim) for dim in (*[_KEY_DIM] * 5, _VALUE_DIM)]
        return Chunks(self.factors(), *stacks)

    def causal_conv(self) -> Iterator[Case]:
        weight = self.noise(self.hidden, _TAPS)
        yield call("causal_conv", self.columns(self.hidden), weight, self.positions(), self.rows())

    def causal_conv_backward(self) -> Iterator[Case]:
        for taps, d_weight in ((2, None), (_TAPS, self.fp32(self.hidden, _TAPS))):
            inputs = self.columns(self.hidden), self.noise(self.hidden, taps), self.positions()
            yield Case((("causal_conv_backward", self.rows(), *inputs, d_weight),), rounds_midway=True)

    def fill_chunks(self) -> Iterator[Case]:
        yield call("fill_chunks", self.delta_inputs(), self.chunks())

    def fill_chunks_backward(self) -> Iterator[Case]:
        d_chunks = self.chunks()
        padding = slice(self.tokens % CHUNK or CHUNK, None)
        d_chunks.factors[-_HEADS:, 0, padding] = 1
        for stack in (d_chunks.reading, d_chunks.erasing, d_chunks.writing):
            stack[-_HEADS:, padding] = 0
        d_rates = self.fp32(len(d_chunks.keys) // _HEADS, 2 * _HEADS)
        yield call("fill_chunks_backward", self.delta_inputs(), d_chunks, d_rates)

    def solvable(self) -> tuple[Host, Host, Host]:
        return self.factors(), self.stack(CHUNK, CHUNK), self.stack(CHUNK, CHUNK) / 4

    def solve_chunks(self) -> Iterator[Case]:
        yield call("solve_chunks", *self.solvable(), self.stack(CHUNK, CHUNK))

    def solve_chunks_backward(self) -> Iterator[Case]:
        factors, scores, gram = self.solvable()
        below = np.tri(CHUNK, k=-1, dtype=np.float32)
        gradients = self.stack(CHUNK, CHUNK), self.stack(CHUNK, CHUNK), self.stack(4, CHUNK)
        yield call("solve_chunks_backward", factors, scores * below, gram * below, *gradients)

    def decay_state(self) -> Iterator[Case]:
        for accumulate in (False, True):
            state, out = (self.stack(_KEY_DIM, _VALUE_DIM) for _ in range(2))
            yield call("decay_state", state, self.factors(), out, accumulate)

    def decay_state_backward(self) -> Iterator[Case]:
        d_out, state = (self.stack(_KEY_DIM, _VALUE_DIM) for _ in range(2))
        yield call("decay_state_backward", d_out, state, self.factors(), self.stack(4, CHUNK))

    def delta_step(self) -> Iterator[Case]:
        slots = self.random.permutation(self.tokens + 1)[1:].astype(INT32)
        states, out = (
            self.fp32(self.tokens + 1, _HEADS, _KEY_DIM, _VALUE_DIM),
            self.fp32(self.tokens * _HEADS, 1, _VALUE_DIM),
        )
        yield call("delta_step", self.delta_inputs(), slots, states, out)

    def gated_norm(self) -> Iterator[Case]:
        width = _HEADS * _VALUE_DIM
        for x in (self.stack(CHUNK, _VALUE_DIM), self.fp32(self.tokens * _HEADS, 1, _VALUE_DIM)):
            yield call(
                "gated_norm",
                x,
                self.columns(width),
                self.noise(_VALUE_DIM),
                0.1,
                self.noise(self.tokens, width),
            )

    def gated_norm_backward(self) -> Iterator[Case]:
        x, width = self.stack(CHUNK, _VALUE_DIM), _HEADS * _VALUE_DIM
        inputs = x, self.columns(width), self.noise(_VALUE_DIM), 0.1
        yield call(
            "gated_norm_backward", self.noise(self.tokens, width), *inputs, self.fp32(len(x), _VALUE_DIM)
        )

    def split_gates(self) -> Iterator[Case]:
        heads = self.heads
        for inverse in (False, True):
            fused, gates = (self.noise(self.tokens, extra + heads.query_width) for extra in (heads.width, 0))
            yield call("split_gates", fused, self.qkv(), gates, heads.dim, inverse)

    def sigmoid_gate(self) -> Iterator[Case]:
        yield call("sigmoid_gate", self.rows(), self.noise(self.tokens, self.hidden, spread=3), self.rows())

    def sigmoid_gate_backward(self) -> Iterator[Case]:
        yield call(
            "sigmoid_gate_backward", self.rows(), self.rows(), self.noise(self.tokens, self.hidden, spread=3)
        )
