"""What a layer asks of attention, an MLP or experts."""

from abc import ABC, abstractmethod
from typing import ClassVar

from hpcopt.backend.ops import Array
from hpcopt.layout.buffers import Buffer, DType
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import FusedParamSpec, Tuning
from hpcopt.model.context import Context, Saved
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.needs import Needs
from hpcopt.model.recurrent_cache import StateShape
from hpcopt.model.weights import OpenParamGroup


class Sublayer(ABC):
    """It takes all rows of its input, and gives a partial result that the TP group sums."""

    tokenwise: ClassVar[bool] = False
    """Whether it treats each token by itself, and so may run in tiles."""
    routed: ClassVar[bool] = False
    """Whether its calls depend on the tokens' values, which the host must then wait for."""
    keeps_whole: ClassVar[tuple[str, ...]] = ()
    """What it keeps for other ranks' tokens too, and so gets all the room of."""

    @property
    def recurrent_heads(self) -> int:
        """Those with a state that passes from token to token."""
        return 0

    def buffers(self, shard: Shard, dtype: DType, tokens: int, backward: bool) -> list[Buffer]:
        """Those that `needs` cannot state for each token. Sublayers share the largest of one name."""
        return []

    def decoding_buffers(self, shard: Shard, dtype: DType, sequences: int) -> list[Buffer]:
        """Sublayers that use one name agree on its size."""
        return []

    def state_shape(self, shard: Shard) -> StateShape | None:
        """What decoding keeps of each sequence."""
        return None

    def cache_width(self, shard: Shard) -> int:
        """The values that decoding keeps of each token."""
        return 0

    @abstractmethod
    def needs_input(self, unit: OpenParamGroup) -> bool:
        """Whether backward reads `x`."""

    @abstractmethod
    def tensors(self, shard: Shard, tuning: Tuning, prefix: str = "") -> list[FusedParamSpec]: ...

    @abstractmethod
    def needs(self, shard: Shard, tuning: Tuning) -> Needs: ...

    @abstractmethod
    def forward_inner(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, saved: Saved
    ) -> None:
        """Forward, as far as backward needs it."""

    @abstractmethod
    def forward_output(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, saved: Saved, out: Array
    ) -> None:
        """The rest of forward, right after `forward_inner`. `out` is the memory of `x`."""

    @abstractmethod
    def backward(
        self, ctx: Context, unit: OpenParamGroup, batch: MicroBatch, x: Array, d_out: Array, saved: Saved
    ) -> None:
        """Writes the gradient of `x` over it."""
