"""Gated DeltaNet's operations on the shipped kernels."""

import math

from hpcopt.backend.cuda.compiler import SUM_WARPS
from hpcopt.backend.cuda.launch import VECTOR, WARP, Kernels, pitch, row_threads
from hpcopt.backend.cuda.libraries import address
from hpcopt.backend.ops import Array
from hpcopt.backend.ops.recurrent import CHUNK, Chunks, DeltaInputs
from hpcopt.integers import ceil_div

_THREADS = 128


class FusedRecurrent:
    def __init__(self, kernels: Kernels) -> None:
        self._launch, self._dtype = kernels.launch, kernels.dtype

    def _convolve(
        self, name: str, blocks: int, x: Array, weight: Array, positions: Array, *rest: int
    ) -> None:
        inputs = address(x), pitch(x), address(weight), address(positions)
        self._launch(name, x.dtype, blocks, SUM_WARPS * WARP, (), *weight.shape, *inputs, *rest)

    def causal_conv(self, x: Array, weight: Array, positions: Array, out: Array) -> None:
        self._convolve("causal_conv", len(x), x, weight, positions, address(out))

    def causal_conv_backward(
        self, d_out: Array, x: Array, weight: Array, positions: Array, d_weight: Array | None
    ) -> None:
        shared = x, weight, positions, len(x), address(d_out)
        self._convolve("causal_conv_slopes", ceil_div(len(weight), WARP), *shared, address(d_weight))
        self._convolve("causal_conv_inputs", len(x), *shared)

    def _on_inputs(
        self, name: str, blocks: int, dims: tuple[int, int], inputs: DeltaInputs, *rest: Array
    ) -> None:
        mixed, gates = inputs.mixed, inputs.gates
        sizes = *dims, inputs.key_heads, len(inputs.rates) // 2, len(mixed)
        arrays = map(address, (inputs.rates, inputs.positions, *rest))
        tokens = address(mixed), pitch(mixed), address(gates), pitch(gates)
        self._launch(name, mixed.dtype, blocks, _THREADS, (), *sizes, *tokens, *arrays)

    def fill_chunks(self, inputs: DeltaInputs, chunks: Chunks) -> None:
        dims = chunks.keys.shape[2], chunks.values.shape[2]
        self._on_inputs("fill_chunks", len(chunks.keys), dims, inputs, *vars(chunks).values())

    def fill_chunks_backward(self, inputs: DeltaInputs, d_chunks: Chunks, d_rates: Array) -> None:
        dims, blocks = (d_chunks.keys.shape[2], d_chunks.values.shape[2]), len(d_rates) * inputs.key_heads
        self._on_inputs("fill_chunks_backward", blocks, dims, inputs, *vars(d_chunks).values(), d_rates)

    def solve_chunks(self, factors: Array, scores: Array, gram: Array, inverse: Array) -> None:
        arrays = map(address, (factors, scores, gram, inverse))
        self._launch("solve_chunks", self._dtype, len(gram), CHUNK, (), 0, *arrays)

    def solve_chunks_backward(
        self, factors: Array, scores: Array, gram: Array, d_scores: Array, d_system: Array, d_factors: Array
    ) -> None:
        arrays = map(address, (factors, scores, gram, d_scores, d_system, d_factors))
        self._launch("solve_chunks_backward", self._dtype, len(gram), CHUNK, (), 0, *arrays)

    def decay_state(self, state: Array, factors: Array, out: Array, accumulate: bool) -> None:
        size, arrays = math.prod(state.shape[1:]), (address(state), address(out))
        grid = ceil_div(size, _THREADS * VECTOR), len(state)
        self._launch(
            "decay_state", self._dtype, grid, _THREADS, arrays, size, address(factors), int(accumulate)
        )

    def decay_state_backward(self, d_out: Array, state: Array, factors: Array, d_factors: Array) -> None:
        size, arrays = math.prod(state.shape[1:]), (address(d_out), address(state))
        rest = address(factors), address(d_factors)
        self._launch("decay_state_backward", self._dtype, len(state), row_threads(size), arrays, size, *rest)

    def delta_step(self, inputs: DeltaInputs, slots: Array, states: Array, out: Array) -> None:
        self._on_inputs("delta_step", len(out), states.shape[2:], inputs, slots, states, out)

    def _norm(self, name: str, blocks: int, x: Array, gates: Array, weight: Array, *rest: float) -> None:
        _, length, dim = x.shape
        inputs = address(x), address(gates), pitch(gates), address(weight)
        self._launch(
            name, gates.dtype, blocks, _THREADS, (), dim, gates.shape[1] // dim, length, *inputs, *rest
        )

    def gated_norm(self, x: Array, gates: Array, weight: Array, eps: float, out: Array) -> None:
        self._norm("gated_norm", len(gates), x, gates, weight, float(eps), address(out))

    def gated_norm_backward(
        self, d_out: Array, x: Array, gates: Array, weight: Array, eps: float, d_weights: Array
    ) -> None:
        rest = float(eps), address(d_out), len(gates), address(d_weights)
        self._norm("gated_norm_backward", len(x), x, gates, weight, *rest)

    def _by_row(self, name: str, arrays: tuple[Array, ...], *rest: int) -> None:
        rows, width = arrays[0].shape
        self._launch(name, arrays[0].dtype, rows, row_threads(width), tuple(map(address, arrays)), *rest)

    def split_gates(self, fused: Array, qkv: Array, gates: Array, dim: int, inverse: bool = False) -> None:
        self._by_row("split_gates", (fused, qkv, gates), dim, gates.shape[1], qkv.shape[1], int(inverse))

    def sigmoid_gate(self, x: Array, gates: Array, out: Array) -> None:
        self._by_row("sigmoid_gate", (x, gates, out), x.shape[1])

    def sigmoid_gate_backward(self, d_out: Array, x: Array, gates: Array) -> None:
        self._by_row("sigmoid_gate_backward", (d_out, x, gates), x.shape[1])
