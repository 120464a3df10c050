"""The operations that every backend provides.

Results go into arrays that the caller owns. Activations are [tokens, features] in the run's precision,
and weights share that type; statistics, gradients of weights and optimizer state are fp32, and so is all
arithmetic. Indices are int32. Arrays are C-contiguous unless an operation says otherwise, start wherever
a slice may start, and may have no rows.
"""

from typing import Protocol

from hpcopt.backend.ops.attention import AttentionArgs, AttentionOperations, CacheRows, Examples, Heads
from hpcopt.backend.ops.core import (
    DROPPED,
    GELU_CUBIC,
    GELU_LINEAR,
    NF4_BLOCK,
    NF4_VALUES,
    AdamWStep,
    Array,
    CoreOperations,
    DropoutMask,
    Nf4Matrix,
    SgdStep,
)
from hpcopt.backend.ops.experts import MOST_GROUPS, ExpertOperations, Gating, Glu, Groups, Routing
from hpcopt.backend.ops.recurrent import RecurrentOperations

__all__ = [
    "DROPPED",
    "GELU_CUBIC",
    "GELU_LINEAR",
    "MOST_GROUPS",
    "NF4_BLOCK",
    "NF4_VALUES",
    "OPERATIONS",
    "AdamWStep",
    "Array",
    "AttentionArgs",
    "CacheRows",
    "DropoutMask",
    "Examples",
    "Gating",
    "Glu",
    "Groups",
    "Heads",
    "Nf4Matrix",
    "Ops",
    "Routing",
    "SgdStep",
]


class Ops(CoreOperations, AttentionOperations, ExpertOperations, RecurrentOperations, Protocol):
    pass


OPERATIONS = tuple(name for part in Ops.__bases__ for name in vars(part) if not name.startswith("_"))
