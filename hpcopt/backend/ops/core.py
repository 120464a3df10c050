"""The operations that every model and optimizer needs."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hpcopt.layout.codec import Codec

Array = Any
"""A NumPy or a CuPy array."""


@dataclass(frozen=True)
class AdamWStep:
    learning_rate: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    count: int
    """Updates so far, this one included."""
    gradient_scale: float = 1.0
    """Clipping and loss scaling in one factor."""


@dataclass(frozen=True)
class SgdStep:
    learning_rate: float
    momentum: float
    dampening: float
    nesterov: bool
    weight_decay: float
    count: int
    gradient_scale: float = 1.0


@dataclass(frozen=True)
class Nf4Matrix:
    """A shard of a matrix in NF4. A value is `NF4_VALUES[code] * (row_scale * block_scale / 255)`."""

    codes: Array
    """uint8 [rows, ceil(columns / 2)]; the even column is in the high four bits."""
    block_scales: Array
    """uint8 [rows, blocks]; column c lies in block (c + first_column) // NF4_BLOCK."""
    row_scales: Array
    """fp32 [rows]."""
    first_column: int
    """How far into a block the shard starts."""


DROPPED = -1e30
"""A logit that is never drawn. It is finite, so that a shard with no other still has a log-sum-exp."""
GELU_LINEAR = (8 / np.pi) ** 0.5
GELU_CUBIC = 0.044715 * GELU_LINEAR
"""GELU's tanh form is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3)."""

NF4_BLOCK = 64
NF4_VALUES = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    dtype=np.float32,
)
"""The NormalFloat code book (Dettmers et al. 2023)."""


@dataclass(frozen=True)
class DropoutMask:
    """Names a mask that depends on where an element lies in the global batch, never on the layout."""

    key: int
    """32 bits made from the seed, the step and the tensor."""
    rate: float
    token_numbers: Array
    """[tokens]: each token's place in the global batch."""
    first_column: int


class CoreOperations(Protocol):
    def matmul(self, a: Array, b: Array, out: Array, scale: float = 1.0, accumulate: bool = False) -> None:
        """out (+)= scale * a @ b.

        `a` and `b` have one type and may be column slices or transposes of such; `out` may be a column
        slice, and has their type or fp32. The inner size may be 0.
        """

    def batched_matmul(
        self, a: Array, b: Array, out: Array, scale: float = 1.0, accumulate: bool = False, symmetric: bool = False,
        rough: bool = False,
    ) -> None:  # fmt: skip
        """`matmul` of each matrix in three stacks of one type. `a` and `b` may have their last axes swapped.

        `symmetric` promises that each result is, up to rounding, so that half of it may be mirrored.
        `rough` allows fp32 operands to be rounded as far as bf16.
        """

    def unit_norm(self, x: Array, least: float) -> None:
        """Divides each of at most `MOST_MATRICES` long rows by its norm, or by `least` if that is larger."""

    def copy_block(self, x: Array, out: Array) -> None:
        """Between matrices of one shape and any float types. Both may be column slices."""

    def combine(self, out: Array, a: float, x: Array, b: float = 0.0, y: Array | None = None) -> None:
        """out = a * x + b * y, of one shape and any mix of float types. `out` may be `x` or `y`."""

    def fill_zero(self, out: Array) -> None:
        """Clears an array of any type."""

    def sum_squares(self, x: Array, total: Array) -> None:
        """Adds the squares of fp32 `x` to fp64 `total[0]`, in an order that repeats."""

    def gather_rows(self, table: Array, rows: Array, first_row: int, out: Array) -> None:
        """out[i] = table[rows[i] - first_row], or zeros where that lies outside the table."""

    def scatter_rows(self, x: Array, rows: Array, out: Array) -> None:
        """out[rows[i]] = x[i]. No row is named twice."""

    def embedding_backward(self, d_out: Array, rows: Array, first_row: int, d_table: Array) -> None:
        """d_table[rows[i] - first_row] += d_out[i] where that lies inside, in an order that repeats."""

    def rmsnorm(
        self,
        x: Array,
        delta: Array | None,
        weight: Array,
        eps: float,
        total: Array,
        out: Array,
        rstd: Array,
        offset: float = 0.0,
    ) -> None:
        """total = x + delta, and out = RMSNorm(total) from `total` as it is stored.

        The gain is `offset + weight`, here and in `head_norm`. `total` may be `x`, and `out` may be
        `delta`, or else `x`. `rstd` is [tokens].
        """

    def rmsnorm_backward(
        self,
        d_out: Array,
        total: Array,
        weight: Array,
        rstd: Array,
        d_total: Array,
        d_weight: Array | None,
        offset: float = 0.0,
    ) -> None:
        """Adds to `d_total` and to `d_weight`."""

    def row_dots(self, x: Array, y: Array, weight: Array | None, sums: Array) -> None:
        """fp32 sums[i] = the sum of x[i] * y[i] * weight. `x` and `y` may be column slices."""

    def split_norm(
        self, x: Array, weight: Array, squares: Array, width: int, eps: float, raw: Array, rstd: Array
    ) -> None:
        """RMSNorm in place of a column slice `x` of rows that are `width` wide, and split among ranks.

        `squares` are the whole rows' `row_dots` with themselves. The input is kept in `raw`.
        """

    def split_norm_backward(
        self,
        d_x: Array,
        weight: Array,
        raw: Array,
        rstd: Array,
        dots: Array,
        share: float,
        d_weight: Array | None,
    ) -> None:
        """Works in place on the column slice `d_x`, and adds to `d_weight`.

        `dots` are the whole rows' `row_dots` of `d_x`, `raw` and `weight`. `share` is 1 / width, or 0 where
        another rank counts what these columns do to the norm.
        """

    def clip(self, x: Array, limit: float, raw: Array) -> None:
        """Clamps `x` to [-limit, limit] in place. The input is kept in `raw`."""

    def clip_backward(self, d_x: Array, limit: float, raw: Array) -> None:
        """Clears `d_x` where `raw` lay outside."""

    def soft_cap(self, x: Array, cap: float) -> None:
        """x = cap * tanh(x / cap), in the run's precision or fp32."""

    def add_bias(self, x: Array, bias: Array) -> None:
        """x += bias on every row."""

    def bias_backward(self, d_out: Array, d_bias: Array) -> None:
        """Adds the column sums of `d_out` to `d_bias`."""

    def swiglu(self, gate_up: Array, out: Array, gelu: bool = False) -> None:
        """out = silu(gate) * up, where `gate_up` holds the gate's columns and then the up's.

        With `gelu`, GELU's tanh form takes the place of SiLU.
        """

    def swiglu_backward(self, d_out: Array, gate_up: Array, gelu: bool = False) -> None:
        """Writes the gradient over `gate_up`."""

    def logit_stats(self, logits: Array, targets: Array, first_token: int, stats: Array) -> None:
        """Summarises one vocabulary shard in fp32 `stats` [rows, 2].

        Each row gets its log-sum-exp, and its target's logit or 0 where another shard has the target.
        `logits` may be the first columns of wider rows, here and in the next three.
        """

    def cross_entropy(
        self,
        logits: Array,
        targets: Array,
        first_token: int,
        stats: Array,
        scale: float | None,
        loss: Array,
        cap: float = 0.0,
        z_weight: float = 0.0,
        weights: Array | None = None,
    ) -> None:
        """Adds the rows' losses to fp64 `loss[0]`, from every shard's `stats` [shards, rows, 2].

        With a `scale`, writes scale * (softmax - one-hot) over `logits`. Every row has a target.
        With a `cap`, that gradient goes on through the `soft_cap` that made the logits.
        The gradient, though not `loss`, also has that of `z_weight` times the square of a row's log-sum-exp,
        and each row's is multiplied by its fp32 value in `weights`.
        """

    def kl_divergence(self, p: Array, q: Array, p_stats: Array, q_stats: Array, out: Array) -> None:
        """Each row of fp32 `out` gets one shard's part of KL(softmax p || softmax q).

        The logits have one shape and pitch. The stats are every shard's, as for `cross_entropy`.
        """

    def kl_gradient(
        self,
        p: Array,
        q: Array,
        p_stats: Array,
        q_stats: Array,
        reverse: Array | None,
        scale: float,
        cap: float,
    ) -> None:
        """Writes over the logits `p` the gradient of scale KL(q || p), or given KL(p || q) as `reverse`, of that.

        `q` may have fewer columns at the same pitch, and the others then get 0. `cap` is as for `cross_entropy`.
        """

    def draw_token(self, logits: Array, first_token: int, stats: Array, shares: Array, drawn: Array) -> None:
        """As `argmax`, but for the first token up to which a row has more than its fp64 share of the shard's softmax.

        `stats` are this shard's, and each of `shares` is below 1.
        """

    def keep_above(self, logits: Array, floors: Array, counts: Array) -> None:
        """Counts in fp32 the fp32 logits that are above their row's fp64 floor. The others become `DROPPED`."""

    def argmax(self, logits: Array, first_token: int, best: Array) -> None:
        """Each row of fp32 `best` [rows, 2] gets the largest logit of one vocabulary shard, and its token.

        The first among equals counts.
        """

    def dropout(self, x: Array, mask: DropoutMask, out: Array, accumulate: bool = False) -> None:
        """out (+)= x * keep / (1 - rate), which is also its own backward."""

    def widen_nf4(self, matrix: Nf4Matrix, out: Array) -> None:
        """Writes the values of `matrix` to `out` [rows, columns]."""

    def adamw(
        self, master: Array, gradient: Array, mean: Array, square: Array, step: AdamWStep, low: Array | None
    ) -> None:
        """PyTorch's AdamW on 1-D fp32 arrays; the new weights are also rounded into `low`.

        An int16 `master` is the `rest` of `split_master`, and holds the weights together with `low`.
        """

    def sgd(
        self, master: Array, gradient: Array, velocity: Array | None, step: SgdStep, low: Array | None
    ) -> None:
        """PyTorch's SGD, likewise. There is no `velocity` without momentum."""

    def split_master(self, x: Array, low: Array, rest: Array | None) -> None:
        """Rounds 1-D fp32 `x` into bf16 `low`, ties away from zero. int16 `rest` gets what its bits then lack."""

    def join_master(self, low: Array, rest: Array, out: Array) -> None:
        """The exact inverse."""

    def pack_moment(self, x: Array, signed: bool, seed: int, packed: Array) -> None:
        """Keeps whole blocks of 1-D fp32 `x` in 8 bits, as `layout/moments.py` describes."""

    def unpack_moment(self, packed: Array, signed: bool, out: Array) -> None:
        """Packing the result again changes no value, whatever the seed."""

    def pack(self, x: Array, codec: Codec, packed: Array) -> None:
        """Compresses 1-D fp32 `x` into all of uint8 `packed`, which starts on 4 bytes.

        A short last block is padded with zeros. int8 and int4 round to the nearest, ties to even, in steps
        that reach the block's largest magnitude. topk keeps the largest magnitudes, the first among equals,
        splits them at their mean, and sends the mean of each side. What is not finite decodes as not finite.
        """

    def unpack(self, packed: Array, codec: Codec, scale: float, out: Array) -> None:
        """out += scale * the first values in `packed`; `out` is 1-D fp32. Zero bytes hold zeros."""
