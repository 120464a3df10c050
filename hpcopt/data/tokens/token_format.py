"""What a token file holds. docs/corpora.md describes the format."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcopt.config.groups.data import DataConfig

FORMAT = "hpcopt tokens"
FORMAT_VERSION = 4
READ_AS_NOW = 4
"""The rows in files of earlier versions were read by other rules."""
OWN_TOKEN = -1
"""The label of a token that is its own target. As the fill value, it costs plain text no space."""
NEVER = np.iinfo(np.int32).max
ROW = np.dtype([("start", "<i8"), ("length", "<i8"), ("first_target", "<i4"), ("runs_on", "u1")])
CHUNK_TOKENS = 1 << 13
CHUNK_ROWS = 1 << 11
CACHE_BYTES = 1 << 20
PARTS, INDEX = ".parts", ".index"
"""Added to a token file's name, they give the folders of its parts and of its packing indexes."""
IN_THOSE_FOLDERS = re.compile(
    r"\..*\.partial|[0-9a-f]{20}\.part|\d+-[0-9a-f]{16}|date|joining|in-use|failed-\w{8}"
)

Rows = NDArray[np.void]
Stamp = list[int]
"""A file's size and modification time."""


class TokenPart(NamedTuple):
    """Another file, whose rows and tokens follow those of the part before it."""

    path: str
    """From the folder of the file that lists it."""
    fingerprint: str
    rows: int
    """Those that end in it."""
    tokens: int
    unfinished: int = 0
    """Its last tokens, if they are of a long text that goes on in the next part."""
    stamp: Stamp | None = None
    """While Megatron's files have this, they need not be compared with the fingerprint."""


@dataclass
class Contents:
    """What a token file says about itself."""

    rows: int = 0
    tokens: int = 0
    targets: int = 0
    largest_id: int = 0
    largest_id_place: str = ""
    fingerprint: str = ""
    tokenizer: str | None = None
    """None if no text was tokenised; likewise `template` if there was no chat or prompt."""
    template: str | None = None
    columns: list[Any] = field(default_factory=list)
    """The values of `COLUMN_SETTINGS`. Before version 4, of the first three."""
    sources: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    date: str | None = None
    """What the chat template took for now, if it asks. Version 1 lacks it."""
    pairs: bool = False
    """Whether chosen and rejected answers take turns in the rows. Version 1 has no such files."""
    stamps: dict[str, Stamp] = field(default_factory=dict)
    """A source that still has its stamp is not read again. Version 2 lacks this and what follows."""
    slice_bytes: int | None = None
    """Of the slices in which larger sources were read and hashed."""
    unfinished: int = 0
    parts: list[TokenPart] = field(default_factory=list)
    """If there are any, the tokens are in them."""
    marked: bool = False
    """Whether one row of each pair is empty. Version 3 has no such files."""

    @property
    def objective(self) -> str:
        return "kto" if self.marked else "dpo" if self.pairs else "sft"

    @property
    def entry(self) -> str:
        return "answer" if self.marked else "pair" if self.pairs else "row"

    def suits(self, settings: DataConfig) -> bool:
        return (self.pairs, self.marked) == (settings.in_pairs, settings.is_marked)

    def __post_init__(self) -> None:
        self.parts = [TokenPart(*part) for part in self.parts]

    @classmethod
    def joined(cls, parts: Sequence[TokenPart], each: Sequence["Contents"]) -> "Contents":
        largest = max(each, key=lambda contents: contents.largest_id)
        return cls(
            rows=sum(part.rows for part in parts),
            tokens=sum(part.tokens for part in parts),
            targets=sum(contents.targets + contents.unfinished for contents in each),
            largest_id=largest.largest_id,
            largest_id_place=largest.largest_id_place,
            fingerprint=joined_digest(part.fingerprint.encode() for part in parts),
            parts=list(parts),
        )


def joined_digest(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()
