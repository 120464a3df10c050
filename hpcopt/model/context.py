"""What the modules compute with on one rank. The modules themselves are frozen and hold no arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from hpcopt.backend.ops import Array, AttentionArgs, Examples, Ops
from hpcopt.layout.buffers import DType
from hpcopt.layout.spec import Shard
from hpcopt.model.layers.linear import Linear
from hpcopt.model.layers.rope import Rope
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.moe.dispatch import Dispatch
from hpcopt.model.recurrent_cache import RecurrentCache
from hpcopt.model.stream import Stream
from hpcopt.model.weights import OpenParamGroup

Saved = dict[str, Array]
"""What a module keeps of one micro-batch for backward, under the names in its `Needs`."""


class Attender(Protocol):
    """Decides what a query sees: this rank's tokens, those of other ranks too, or a cache of earlier ones."""

    def attention(self, args: AttentionArgs) -> None: ...


class BackwardAttender(Protocol):
    def attention_backward(self, args: AttentionArgs, d_out: Array, d_qkv: Array) -> None: ...


@dataclass(frozen=True)
class Context:
    ops: Ops
    attender: Attender
    backward_attender: BackwardAttender
    stream: Stream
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
    """While decoding."""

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
