"""Attention, and what precedes it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.ops.core import Array


@dataclass(frozen=True)
class Heads:
    """The columns of a fused q/k/v activation: all query heads, then the keys, then the values."""

    queries: int
    kv: int
    dim: int
    scale: float | None = None
    """Multiplies the scores, in place of 1 / sqrt(dim)."""
    cap: float = 0.0
    """Unless it is 0, a scaled score s becomes cap * tanh(s / cap)."""

    @property
    def score_scale(self) -> float:
        return self.scale or float(self.dim**-0.5)

    @property
    def query_width(self) -> int:
        return self.queries * self.dim

    @property
    def rotated_width(self) -> int:
        return (self.queries + self.kv) * self.dim

    @property
    def width(self) -> int:
        return (self.queries + 2 * self.kv) * self.dim


@dataclass(frozen=True)
class Examples:
    """Where the examples of a micro-batch lie in its tokens."""

    edges: NDArray[np.int32]
    """On the host: each example's first token, then the number of tokens. No example is empty."""
    device_edges: Array
    positions: Array
    """[tokens]: each token's distance from the start of its example."""


class AttentionArgs(NamedTuple):
    qkv: Array
    heads: Heads
    examples: Examples
    window: int
    """How many tokens a query sees, itself included; 0 is all."""
    out: Array
    lse: Array
    """fp32 [tokens, queries], the natural logarithm of each softmax's denominator."""


@dataclass(frozen=True)
class CacheRows:
    """Where the sequence of each token lies in a KV cache."""

    edges: NDArray[np.int32]
    """On the host, [tokens, 2]: the sequence's first row, and the row after the token's own."""
    device_edges: Array


class AttentionOperations(Protocol):
    def head_norm(
        self,
        qkv: Array,
        heads: Heads,
        weights: Array,
        eps: float,
        raw: Array,
        rstd: Array,
        offset: float = 0.0,
    ) -> None:
        """RMSNorm of each query and key head in place; `weights` is [2, dim], the queries' first.

        The inputs are kept in `raw` [tokens, rotated_width]; `rstd` is [tokens, queries + kv].
        """

    def head_norm_backward(
        self,
        d_qkv: Array,
        heads: Heads,
        weights: Array,
        raw: Array,
        rstd: Array,
        d_weights: Array | None,
        offset: float = 0.0,
    ) -> None:
        """Works in place on `d_qkv`, and adds to `d_weights`."""

    def rope(self, qkv: Array, heads: Heads, positions: Array, table: Array, inverse: bool = False) -> None:
        """Rotates queries and keys in place, pairing feature i with i + n / 2; `inverse` is the backward.

        `table` is fp32 [positions, n]: the cosines, then the sines. A head's features past n stay.
        `qkv` may be a column slice.
        """

    def join_latent(
        self, queries: Array, keys_values: Array, shared: Array, qkv: Array, dim: int, interleaved: bool, inverse: bool
    ) -> None:  # fmt: skip
        """Makes `qkv` of latent attention's parts, which may be column slices. `inverse` is the backward.

        A head of `queries` ends with the features that turn. A head of `keys_values` has a key without them and then a
        value; `shared` has them for all keys. In `qkv` they come first, if `interleaved` with the even before the odd,
        and zeros fill up each value.
        """

    def attention(self, args: AttentionArgs) -> None:
        """Causal attention within each example."""

    def attention_backward(self, args: AttentionArgs, d_out: Array, d_qkv: Array) -> None:
        """Overwrites `d_qkv`."""

    def add_sinks(self, out: Array, lse: Array, sinks: Array) -> None:
        """Changes attention's results as if each head had one more key, with that score and a value of zero.

        `attention_backward` then holds as it is. `out` and `lse` may be column slices, here and in the backward.
        """

    def sinks_backward(self, d_out: Array, out: Array, lse: Array, sinks: Array, d_sinks: Array) -> None:
        """Adds to `d_sinks`."""

    def cached_attention(
        self, qkv: Array, heads: Heads, cache: Array, rows: CacheRows, window: int, out: Array, lse: Array = None
    ) -> None:  # fmt: skip
        """Each token's queries attend to the last `window` of its `rows` (0 is all).

        A row of `cache` starts with a token's keys and ends with its values, which may be the same columns.
        `qkv` need hold only the queries.
        """
