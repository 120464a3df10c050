"""What the modules compute with on one rank. The modules themselves are frozen and hold no arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from hpcopt.backend.ops import Array, Examples, Heads, Ops
from hpcopt.model.linear import Linear
from hpcopt.model.rope import Rope
from hpcopt.model.stream import Stream

Record = dict[str, Array]
"""What a module keeps of one micro-batch for backward, under the names in its `Needs`."""


class Attender(Protocol):
    """Decides what a query sees: the backend's operations look at the micro-batch, a cache further back."""

    def attention(
        self, qkv: Array, heads: Heads, examples: Examples, window: int, out: Array, lse: Array
    ) -> None: ...


@dataclass(frozen=True)
class Context:
    ops: Ops
    attender: Attender
    stream: Stream
    linear: Linear
    arrays: Mapping[str, Array]
    rope_tables: Mapping[Rope, Array]
    heads: Heads
    first_token: int
    """Of this rank's share of the vocabulary."""
