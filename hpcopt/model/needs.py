"""The memory that a module asks for, as plain counts for one rank."""

from dataclasses import dataclass, field
from typing import NamedTuple

Shape = tuple[int, ...]


class SavedSpec(NamedTuple):
    """An activation that forward keeps for backward."""

    row: Shape
    """The shape of one token's values."""
    fp32: bool = False
    own_rows: bool = False
    """Whether sequence parallelism splits it."""
    tokenwise: bool = False
    """Whether it may be redone a tile of tokens at a time, rather than kept."""
    whole: bool = False
    """Whether the sublayer gets all of its room, however few tokens a micro-batch has."""


@dataclass(frozen=True)
class Needs:
    kept: dict[str, SavedSpec]
    scratch: dict[str, int] = field(default_factory=dict)
    """Values for each token, in buffers that all modules share."""
    carried: dict[str, int] = field(default_factory=dict)
    """Values for each token that it reads or writes in `Carried`."""
