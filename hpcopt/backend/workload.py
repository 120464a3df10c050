"""What a backend must know to size its scratch memory."""

from dataclasses import dataclass

from hpcopt.backend.ops import Heads
from hpcopt.layout.buffers import DType

FEW_GROUPS = 8
"""So many experts are large, and on a GPU get a call each."""


@dataclass(frozen=True)
class Workload:
    """The largest shapes that one rank's operations will see."""

    dtype: DType
    tokens: int
    """In a micro-batch."""
    seq_len: int
    """The longest example."""
    hidden: int
    """The widest row that has a norm."""
    heads: Heads
    threads: int = 1
    deterministic: bool = False
    windows: tuple[int, ...] = (0,)
    """The distinct attention windows."""
    experts: int = 0
    """That this rank holds of each layer."""
    expert_rows: int = 0
    expert_width: int = 0
    """Of the narrower input of a `grouped_gradient`."""
    heads_are_alike: bool = True
    """Whether every layer has `heads`. Otherwise those are the largest."""
