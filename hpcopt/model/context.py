"""What the modules compute with on one rank. The modules themselves are frozen and hold no arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from hpcopt.backend.ops import Array, AttentionArgs, CacheRows, Examples, Ops
from hpcopt.layout.buffers import DType
from hpcopt.layout.spec import Shard
from hpcopt.model.carried import Carried
from hpcopt.model.layers.attender import Attender
from hpcopt.model.layers.linear import Linear
from hpcopt.model.layers.rope import Rope
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.moe.dispatch import Dispatch
from hpcopt.model.recurrent_cache import RecurrentCache
from hpcopt.model.stream import Stream
from hpcopt.model.weights import OpenParamGroup

Saved = dict[str, Array]
"""What a module keeps of one micro-batch for backward, under the names in its `Needs`."""


class Cache(Protocol):
    """The tokens of earlier passes. A pass has whole prompts, and then a token of each other sequence."""

    seen: CacheRows
    """By those single tokens."""

    def remember(self, *parts: Array) -> Array:
        """Keeps these columns of the pass's tokens, side by side. Returns all rows of this attention."""

    def read_prompts(self, args: AttentionArgs) -> int:
        """Attends within the prompts, and returns the number of their tokens."""


@dataclass(frozen=True)
class Context:
    ops: Ops
    attender: Attender
    stream: Stream
    carried: Carried
    linear: Linear
    arrays: Mapping[str, Array]
    rope_tables: Mapping[tuple[Rope, int], Array]
    """By rule and head size."""
    shard: Shard
    dtype: DType
    tile_rows: int | None
    """The most tokens that a tokenwise sublayer takes at once, if it runs in tiles."""
    dispatch: Dispatch | None
    on_host: Callable[[Callable[[MicroBatch], None]], None]
    """Runs work whose calls depend on the batch's contents, so that no graph can hold them."""
    recurrent: RecurrentCache | None = None
    cache: Cache | None = None
    """Both only while decoding."""

    @property
    def first_token(self) -> int:
        """Of this rank's share of the vocabulary."""
        return self.shard.vocab.start

    def over_examples(self, batch: MicroBatch, work: Callable[[Examples], None]) -> None:
        """Packed examples lie differently in each batch, so that their attention stays between the graphs."""
        if batch.is_uniform:
            work(batch.examples)
        else:
            self.on_host(lambda current: work(current.examples))

    def backward_to_stream(
        self,
        unit: OpenParamGroup,
        key: str,
        batch: MicroBatch,
        x: Array,
        d_out: Array,
        lora_hidden: Array | None,
    ) -> None:
        """The backward of a projection of the stream. `Stream.reduce` then gives the gradient of `x`."""
        if (d_x := self.stream.spare(batch)) is None or lora_hidden is not None:
            self.linear.backward(unit, key, batch, x, d_out, x, lora_hidden)
            return
        self.linear.input_gradient(unit, key, d_out, d_x)
        self.stream.start_sum(d_x)
        self.linear.weight_gradient(unit, key, x, d_out)
