"""The gated delta rule in chunks (Yang, Kautz and Hatamizadeh 2025), in the terms of `backend/ops/recurrent.py`.

With the state S before a chunk, its new values, outputs and next state are

    N = (I + beta (k k' * D))^-1 (beta v - beta a k S);   O = a q S + (q k' * D) N;   S = a[-1] S + (e k)' N

Only S passes from chunk to chunk. Chunks are taken a *segment* at a time, which bounds the scratch memory.
"""

import math
from dataclasses import fields
from typing import NamedTuple

from hpcopt.backend.ops import Array, Ops
from hpcopt.backend.ops.recurrent import CHUNK, Chunks, DeltaInputs
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import BF16
from hpcopt.model.weights import carve

SEGMENT = 4 * CHUNK


class DeltaHeads(NamedTuple):
    keys: int
    values: int
    key_dim: int
    value_dim: int

    @property
    def value_width(self) -> int:
        return self.values * self.value_dim

    @property
    def mixed_width(self) -> int:
        return 2 * self.keys * self.key_dim + self.value_width

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.values, self.key_dim, self.value_dim


def _shapes(heads: DeltaHeads, tokens: int, backward: bool) -> dict[str, tuple[int, ...]]:
    chunks = ceil_div(tokens, CHUNK)
    stack, keys, values = chunks * heads.values, (CHUNK, heads.key_dim), (CHUNK, heads.value_dim)
    each: dict[str, tuple[int, ...]] = dict.fromkeys(
        ("queries", "keys", "reading", "erasing", "writing"), keys
    )
    each |= dict.fromkeys(("values", "news", "out"), values) | {"factors": (4, CHUNK)}
    each |= dict.fromkeys(("scores", "gram", "inverse"), (CHUNK, CHUNK))
    if backward:
        each |= {"d_queries": keys, "d_keys": keys, "d_factors": (4, CHUNK), "d_gains": (heads.value_dim,)}
        each |= {"d_scores": (CHUNK, CHUNK)}
    shapes: dict[str, tuple[int, ...]] = {name: (stack, *shape) for name, shape in each.items()}
    shapes |= dict.fromkeys(
        ("states", "d_states")[: 1 + backward], (stack + heads.values, *heads.state_shape[1:])
    )
    return shapes | {"d_rates": (chunks, 2 * heads.values)} if backward else shapes


def scratch_size(heads: DeltaHeads, tokens: int, backward: bool) -> int:
    return sum(math.prod(shape) for shape in _shapes(heads, min(tokens, SEGMENT), backward).values())


def _turned(stack: Array) -> Array:
    return stack.swapaxes(1, 2)


class Segment:
    """Making one runs forward from `state`, or from zeros. Then `out` and `last_state` hold the results."""

    def __init__(
        self,
        ops: Ops,
        heads: DeltaHeads,
        scratch: Array,
        inputs: DeltaInputs,
        state: Array | None,
        backward: bool = False,
    ) -> None:
        self._ops, self._inputs, self._arrays, used = ops, inputs, dict[str, Array](), 0
        for name, shape in _shapes(heads, len(inputs.mixed), backward).items():
            self._arrays[name] = carve(scratch, *shape, after=used)
            used += math.prod(shape)
        self._chunks = Chunks(*(self._arrays[field.name] for field in fields(Chunks)))
        self.out, self._heads = self._arrays["out"], heads.values
        self._turns = [(slice(at, at + heads.values), slice(at + heads.values, at + 2 * heads.values))
                       for at in range(0, len(self.out), heads.values)]  # fmt: skip
        """Each chunk's part of a stack, and the next one's."""
        self.last_state = self._arrays["states"][len(self.out) :]
        self._start(self._arrays["states"][: heads.values], state)
        self._forward()

    def _start(self, place: Array, state: Array | None) -> None:
        if state is None:
            self._ops.fill_zero(place)
        else:
            self._ops.combine(place, 1.0, state)

    def _matmul(self, a: Array, b: Array, out: Array, scale: float = 1.0, accumulate: bool = False) -> None:
        """A bf16 run rounds the operands, as the authors' kernels do. The state and all sums stay in fp32."""
        self._ops.batched_matmul(a, b, out, scale, accumulate, False, self._inputs.mixed.dtype == BF16)

    def _take(self, names: str) -> list[Array]:
        return [self._arrays[name] for name in names.split()]

    def _forward(self) -> None:
        ops, c, matmul = self._ops, self._chunks, self._matmul
        scores, gram, inverse, news, states = self._take("scores gram inverse news states")
        ops.fill_chunks(self._inputs, c)
        matmul(c.queries, _turned(c.keys), scores)
        matmul(c.keys, _turned(c.keys), gram)
        ops.solve_chunks(c.factors, scores, gram, inverse)
        for now, then in self._turns:
            matmul(c.erasing[now], states[now], c.values[now], -1.0, True)
            matmul(inverse[now], c.values[now], news[now])
            ops.decay_state(states[now], c.factors[now], states[then], False)
            matmul(_turned(c.writing[now]), news[now], states[then], 1.0, True)
        matmul(c.reading, states[: len(news)], self.out)
        matmul(scores, news, self.out, 1.0, True)

    @property
    def d_gains(self) -> Array:
        """Room for `Ops.gated_norm_backward`."""
        return self._arrays["d_gains"]

    def backward(self, d_last_state: Array | None) -> tuple[Array, Array]:
        """From the gradient in `out`, over the inputs. Returns the first state's, and each chunk's of the rates."""
        ops, c, matmul, d_out = self._ops, self._chunks, self._matmul, self.out
        scores, gram, inverse, news, states = self._take("scores gram inverse news states")
        d_queries, d_keys, d_factors, d_scores, d_states = self._take(
            "d_queries d_keys d_factors d_scores d_states"
        )
        before, d_after, d_news = states[: len(news)], d_states[self._heads :], c.values
        self._start(d_states[len(news) :], d_last_state)
        matmul(_turned(c.reading), d_out, d_states[: len(news)])
        matmul(_turned(scores), d_out, d_news)
        matmul(d_out, _turned(news), d_scores)
        # From here on, each gradient replaces an array that has been used for the last time.
        matmul(d_out, _turned(before), c.reading)
        d_values = d_out
        for now, then in reversed(self._turns):
            matmul(c.writing[now], d_states[then], d_news[now], 1.0, True)
            matmul(_turned(inverse[now]), d_news[now], d_values[now])
            ops.decay_state(d_states[then], c.factors[now], d_states[now], True)
            matmul(_turned(c.erasing[now]), d_values[now], d_states[now], -1.0, True)
        matmul(d_values, _turned(before), c.erasing, -1.0)
        matmul(news, _turned(d_after), c.writing)
        matmul(d_values, _turned(news), d_gram := inverse, -1.0)
        ops.solve_chunks_backward(c.factors, scores, gram, d_scores, d_gram, d_factors)
        ops.decay_state_backward(d_after, before, c.factors, d_factors)
        matmul(d_scores, c.keys, d_queries)
        matmul(_turned(d_scores), c.queries, d_keys)
        matmul(d_gram, c.keys, d_keys, 1.0, True)
        d_chunks = Chunks(d_factors, d_queries, d_keys, c.reading, c.erasing, c.writing, d_values)
        ops.fill_chunks_backward(self._inputs, d_chunks, self._arrays["d_rates"])
        return d_states[: self._heads], self._arrays["d_rates"]
