"""Gated DeltaNet's operations as launches of the compiled kernels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from hpcopt.backend.ops import Array
from hpcopt.backend.ops.recurrent import Chunks, DeltaInputs


def _rows(stack: Array) -> Array:
    return stack.reshape(math.prod(stack.shape[:-1]), stack.shape[-1])


def _flat(stack: Array) -> Array:
    return stack.reshape(len(stack), math.prod(stack.shape[1:]))


def _arguments(inputs: DeltaInputs, chunks: Chunks) -> tuple[Array, ...]:
    factors, *stacks = vars(chunks).values()
    return *vars(inputs).values(), factors, *map(_rows, stacks)


class FusedRecurrent(ABC):
    _run: Callable[..., None]
    _tiles: Array

    @abstractmethod
    def _parts(self, x: Array) -> int: ...

    def causal_conv(self, x: Array, weight: Array, positions: Array, out: Array) -> None:
        self._run("causal_conv", self._parts(x), x, weight, positions, out, self._tiles)

    def causal_conv_backward(
        self, d_out: Array, x: Array, weight: Array, positions: Array, d_weight: Array | None
    ) -> None:
        self._run("causal_conv_backward", self._parts(x), d_out, x, weight, positions, d_weight, self._tiles)

    def fill_chunks(self, inputs: DeltaInputs, chunks: Chunks) -> None:
        self._run("fill_chunks", self._parts(chunks.keys), *_arguments(inputs, chunks), self._tiles)

    def fill_chunks_backward(self, inputs: DeltaInputs, d_chunks: Chunks, d_rates: Array) -> None:
        self._run(
            "fill_chunks_backward",
            self._parts(d_chunks.keys),
            *_arguments(inputs, d_chunks),
            d_rates,
            self._tiles,
        )

    def solve_chunks(self, factors: Array, scores: Array, gram: Array, inverse: Array) -> None:
        self._run("solve_chunks", self._parts(gram), len(gram), factors, scores, gram, inverse)

    def solve_chunks_backward(
        self, factors: Array, scores: Array, gram: Array, d_scores: Array, d_system: Array, d_factors: Array
    ) -> None:
        gradients = d_scores, d_system, d_factors
        self._run("solve_chunks_backward", self._parts(gram), len(gram), factors, scores, gram, *gradients)

    def decay_state(self, state: Array, factors: Array, out: Array, accumulate: bool) -> None:
        self._run("decay_state", self._parts(state), _flat(state), factors, _flat(out), accumulate)

    def decay_state_backward(self, d_out: Array, state: Array, factors: Array, d_factors: Array) -> None:
        self._run("decay_state_backward", self._parts(state), _flat(d_out), _flat(state), factors, d_factors)

    def delta_step(self, inputs: DeltaInputs, slots: Array, states: Array, out: Array) -> None:
        token, state = (
            (inputs.mixed, inputs.gates, inputs.rates, inputs.key_heads),
            (states.shape[2], _rows(states)),
        )
        self._run(
            "delta_step", self._parts(states[: len(slots)]), *token, slots, *state, _rows(out), self._tiles
        )

    def gated_norm(self, x: Array, gates: Array, weight: Array, eps: float, out: Array) -> None:
        self._run("gated_norm", self._parts(out), _rows(x), x.shape[1], gates, weight, eps, out)

    def gated_norm_backward(
        self, d_out: Array, x: Array, gates: Array, weight: Array, eps: float, d_weights: Array
    ) -> None:
        inputs = _rows(x), x.shape[1], gates, weight, eps
        self._run("gated_norm_backward", self._parts(x), d_out, *inputs, d_weights, self._tiles)

    def split_gates(self, fused: Array, qkv: Array, gates: Array, dim: int, inverse: bool = False) -> None:
        self._run("split_gates", self._parts(fused), fused, qkv, gates, dim, inverse)

    def sigmoid_gate(self, x: Array, gates: Array, out: Array) -> None:
        self._run("sigmoid_gate", self._parts(x), x, gates, out)

    def sigmoid_gate_backward(self, d_out: Array, x: Array, gates: Array) -> None:
        self._run("sigmoid_gate_backward", self._parts(x), d_out, x, gates)
