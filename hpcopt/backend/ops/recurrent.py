"""Gated DeltaNet, and the gate on attention's output.

A head has a state S [key_dim, value_dim], which is zero before an example. With q and k of unit length, a token does

    S = f S;  S += k beta (v - k S);  out = q S / sqrt(key_dim)

where beta = sigmoid(b) and f = exp(-exp(A_log) softplus(a + dt_bias)). A *chunk* of tokens does that by matmuls, in
`model/layers/delta_rule.py`. There f = 0 starts an example, so chunks need not follow the examples' edges.
"""

from dataclasses import dataclass
from typing import Protocol

from hpcopt.backend.ops.core import Array

CHUNK = 64
MOST_TAPS = 8
UNIT_EPS = 1e-6
"""Added to the squared length of q and k."""


@dataclass(frozen=True)
class DeltaInputs:
    """Some tokens as the rule reads them. `mixed` and `gates` may be column slices."""

    mixed: Array
    """[tokens, features]: the queries of all key heads, their keys, and then the values of all value heads."""
    gates: Array
    """[tokens, 2 * value heads]: b, then a."""
    rates: Array
    """[2 * value heads]: A_log, then dt_bias."""
    positions: Array
    key_heads: int
    """Each serves as many neighbouring value heads."""


@dataclass(frozen=True)
class Chunks:
    """fp32 stacks [chunks * value heads, CHUNK, features]. Rows past the last token are zero, with f = 1.

    D[i, j] is the product of f over the rows j < m <= i, and 0 for j > i. `a` is that over all rows up to i, and `e` is
    D's last row.
    """

    factors: Array
    """[stack, 4, CHUNK]: f, beta, a and e."""
    queries: Array
    keys: Array
    """Of unit length, and the queries over sqrt(key_dim)."""
    reading: Array
    erasing: Array
    writing: Array
    values: Array
    """a q, beta a k, e k and beta v."""


class RecurrentOperations(Protocol):
    def causal_conv(self, x: Array, weight: Array, positions: Array, out: Array) -> None:
        """out[i] = silu(the sum of weight[:, -1 - n] * x[i - n], for n <= positions[i]). `x` may be a column slice."""

    def causal_conv_backward(
        self, d_out: Array, x: Array, weight: Array, positions: Array, d_weight: Array | None
    ) -> None:
        """Writes the gradient of `x` over it, and adds to `d_weight`. `d_out` gets that of silu's input."""

    def fill_chunks(self, inputs: DeltaInputs, chunks: Chunks) -> None: ...

    def fill_chunks_backward(self, inputs: DeltaInputs, d_chunks: Chunks, d_rates: Array) -> None:
        """Writes the gradients over `mixed` and `gates`, and each chunk's of `rates` in a row of fp32 `d_rates`.

        The factors of `d_chunks` are those of `solve_chunks_backward`. Its queries and keys get their whole gradients.
        """

    def solve_chunks(self, factors: Array, scores: Array, gram: Array, inverse: Array) -> None:
        """On stacks [CHUNK, CHUNK]. Multiplies `scores` by D, and `gram` by D without its diagonal.

        Then inverse = (I + beta gram)^-1, where beta scales rows.
        """

    def solve_chunks_backward(
        self, factors: Array, scores: Array, gram: Array, d_scores: Array, d_system: Array, d_factors: Array
    ) -> None:
        """`d_system` is the gradient of I + beta gram. It and `d_scores` become those of the inputs.

        The former is added to its transpose. `d_factors` gets f, beta, and the gradients of log f and of beta.
        """

    def decay_state(self, state: Array, factors: Array, out: Array, accumulate: bool) -> None:
        """out (+)= each matrix of the stack `state`, times the last `a` of its `factors`."""

    def decay_state_backward(self, d_out: Array, state: Array, factors: Array, d_factors: Array) -> None:
        """Adds to the gradients of log f."""

    def delta_step(self, inputs: DeltaInputs, slots: Array, states: Array, out: Array) -> None:
        """One token of each sequence, whose S is fp32 states[slot]. `out` is [tokens * value heads, 1, value_dim]."""

    def gated_norm(self, x: Array, gates: Array, weight: Array, eps: float, out: Array) -> None:
        """out = RMSNorm of each head * silu(gates). `x` is a stack like those of `Chunks`, of any chunk length.

        `gates` and `out` have a row for each token, and `gates` may be a column slice.
        """

    def gated_norm_backward(
        self, d_out: Array, x: Array, gates: Array, weight: Array, eps: float, d_weights: Array
    ) -> None:
        """Writes the gradients over `x` and `gates`, and each matrix's of `weight` in a row of fp32 `d_weights`."""

    def split_gates(self, fused: Array, qkv: Array, gates: Array, dim: int, inverse: bool = False) -> None:
        """`fused` is `qkv` with each query head followed by its gates. `inverse` copies the other way."""

    def sigmoid_gate(self, x: Array, gates: Array, out: Array) -> None:
        """out = x * sigmoid(gates)."""

    def sigmoid_gate_backward(self, d_out: Array, x: Array, gates: Array) -> None:
        """Writes the gradient of `x` over `d_out`, and that of `gates` over them."""
