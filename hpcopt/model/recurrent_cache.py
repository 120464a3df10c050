"""What decoding keeps of each sequence for a recurrent layer: its state, and the convolution's last inputs."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, cycle
from typing import NamedTuple

import numpy as np

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array
from hpcopt.layout.buffers import FP32, INT32, Buffer, DType
from hpcopt.layout.spans import Span


class StateShape(NamedTuple):
    state: tuple[int, int, int]
    taps: int
    channels: int


class LayerState(NamedTuple):
    states: Array
    history: Array
    """[slots, taps * channels], the oldest first."""


def declare_recurrent(shapes: Sequence[StateShape], sequences: int, dtype: DType) -> list[Buffer]:
    """`shapes` are those of the layers, which must be alike."""
    if not shapes:
        return []
    [(state, taps, channels)] = set(shapes)
    declared: dict[str, tuple[tuple[int, ...], DType]] = {
        "states": ((len(shapes), sequences, *state), FP32),
        "history": ((len(shapes), sequences, taps * channels), dtype),
        "windows": ((2, sequences, taps * channels), dtype),
        "positions": ((sequences, taps), INT32),
        "slots": ((sequences,), INT32),
        "outputs": ((sequences * math.prod(state) // state[1],), FP32),
    }
    return [Buffer(f"recurrent.{name}", *each, "activations") for name, each in declared.items()]


class RecurrentCache:
    def __init__(self, backend: Backend, arrays: Mapping[str, Array]) -> None:
        self._backend, self._ops = backend, backend.ops
        states, history, self._windows, self._positions, self._slots, self.outputs = (
            arrays[f"recurrent.{name}"]
            for name in ("states", "history", "windows", "positions", "slots", "outputs")
        )
        self._layers = cycle([LayerState(states[n], history[n]) for n in range(len(states))])
        sequences, taps = self._positions.shape
        backend.upload(np.tile(np.arange(taps, dtype=INT32), sequences), self._positions).wait()

    def advance(self, slots: Sequence[int], lengths: Sequence[int], prompts: int) -> None:
        """Begins a pass over whole prompts, and then a token of each other sequence."""
        edges = list(accumulate(lengths, initial=0))
        self.prompts = [(slots[n], Span(edges[n], edges[n + 1])) for n in range(prompts)]
        self.single_tokens, self.slots = Span(edges[prompts], edges[-1]), self._slots[: len(slots) - prompts]
        self._backend.upload(np.array(slots[prompts:], INT32), self.slots)

    def next_layer(self) -> LayerState:
        return next(self._layers)

    def remember(self, layer: LayerState, slot: int, prompt: Array) -> None:
        self._ops.fill_zero(history := layer.history[slot].reshape(-1, prompt.shape[1]))
        last = prompt[-len(history) :]
        self._ops.copy_block(last, history[-len(last) :])

    def convolve(self, layer: LayerState, x: Array, weight: Array) -> Array:
        """Each window is convolved as an example of its own, whose last row is the result."""
        ops, (rows, channels) = self._ops, x.shape
        old, new = self._windows[0, :rows], self._windows[1, :rows]
        ops.gather_rows(layer.history, self.slots, 0, old)
        ops.copy_block(old[:, channels:], new[:, :-channels])
        ops.copy_block(x, new[:, -channels:])
        ops.scatter_rows(new, self.slots, layer.history)
        ops.causal_conv(
            new.reshape(-1, channels), weight, self._positions[:rows].ravel(), old.reshape(-1, channels)
        )
        return old[:, -channels:]
