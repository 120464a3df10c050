"""A parcel's files: each rank's share as packed pieces, each followed by its checksum.

A file keeps its writer's layout. The parcel's *index* names the boxes of tensors in it, for jobs with another.
"""

import json
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hpcopt.backend.ops import Array
from hpcopt.engine.engine import Engine
from hpcopt.errors import DamagedFileError
from hpcopt.hdf5.local import write_all
from hpcopt.layout.codec import Codec
from hpcopt.layout.spans import Box, Span, box_shape, box_slices, cut, overlaps
from hpcopt.strategy.pooled import PIECE, packed_bytes
from hpcopt.system.publish import reporting_failure

_CHECK_BYTES = 4
_MOST_OPEN = 256


class Part(NamedTuple):
    """Of a piece."""

    tensor: str
    box: Box
    """Always of rows and columns."""
    offset: int

    def view(self, piece: Array, within: Box) -> Array:
        shape = box_shape(self.box)
        local = tuple(span.shifted(-own.start) for span, own in zip(within, self.box, strict=True))
        return piece[self.offset : self.offset + math.prod(shape)].reshape(shape)[box_slices(local)]


class Piece(NamedTuple):
    rank: int
    number: int
    size: int
    parts: tuple[Part, ...]


Copy = tuple[Part, Part, Box]
"""From a stored part to one's own."""


def own_pieces(engine: Engine) -> list[Piece]:
    member, parts = engine.member, defaultdict[int, list[Part]](list)
    placed = (pair for block in engine.part.table.trained if block.owned for pair in block.placed())
    for tensor, place in placed:
        for span in overlaps(member.buckets, place):
            at = member.gapless.locate(span)
            for number in range(at.start // PIECE, (at.stop - 1) // PIECE + 1):
                within = at.overlap(Span(number, number + 1).scaled(PIECE))
                shift = span.start - at.start - place.start
                for elements, box in tensor.boxes(within.shifted(shift)):
                    offset = elements.start - shift - number * PIECE
                    parts[number].append(Part(tensor.name, (*box, Span(0, 1))[:2], offset))
    spans = enumerate(cut([Span(0, member.gapless.size)], PIECE))
    return [Piece(member.world.rank, number, span.size, tuple(parts[number])) for number, span in spans]


def sources_of(own: Sequence[Piece], index: str) -> list[dict[Piece, list[Copy] | None]]:
    """For each own piece, the stored ones that hold some of it. None stands for one that is laid out alike."""
    stored = [
        Piece(rank, number, size, tuple(Part(name, (Span(*a), Span(*b)), at) for name, (a, b), at in parts))
        for rank, number, size, parts in json.loads(index)
    ]
    alike, by_tensor = {(piece.size, piece.parts): piece for piece in stored}, defaultdict(list)
    for piece in stored:
        for part in piece.parts:
            by_tensor[part.tensor].append((piece, part))

    def copies(piece: Piece) -> dict[Piece, list[Copy] | None]:
        found = defaultdict[Piece, list[Copy]](list)
        for mine in piece.parts:
            for source, theirs in by_tensor[mine.tensor]:
                if all(box_shape(both := tuple(map(Span.overlap, mine.box, theirs.box)))):
                    found[source].append((theirs, mine, both))
        return dict(found)

    return [{same: None} if (same := alike.get((p.size, p.parts))) else copies(p) for p in own]


def _place(piece: Piece, codec: Codec | None) -> int:
    return piece.number * (packed_bytes(codec, PIECE) + _CHECK_BYTES)


def _check(parcel: Path, piece: Piece, packed: Array) -> bytes:
    """It covers the piece's place too, so that no other piece passes for it."""
    place = zlib.crc32(f"{parcel.name}/{piece.rank}/{piece.number}".encode())
    return zlib.crc32(packed, place).to_bytes(_CHECK_BYTES, "little")


def write_share(parcel: Path, rank: int, codec: Codec | None, pieces: Iterator[tuple[Piece, Array]]) -> None:
    with reporting_failure(parcel), (parcel / str(rank)).open("wb", buffering=0) as file:
        for piece, packed in pieces:
            write_all(file.fileno(), _place(piece, codec), packed)
            write_all(file.fileno(), _place(piece, codec) + packed.nbytes, _check(parcel, piece, packed))
        os.fsync(file.fileno())


class ShareReader:
    """Keeps files open, since opening is what loads a metadata server."""

    def __init__(self, codec: Codec | None, buffer: Array) -> None:
        self.codec, self._buffer, self._open = codec, buffer, dict[Path, int]()

    def read(self, parcel: Path, piece: Piece) -> Array:
        """The result lasts until the next call."""
        if (path := parcel / str(piece.rank)) not in self._open:
            if len(self._open) == _MOST_OPEN:
                self.close()
            self._open[path] = os.open(path, os.O_RDONLY)
        packed, check = self._buffer[: packed_bytes(self.codec, piece.size)], bytearray(_CHECK_BYTES)
        count = os.preadv(self._open[path], [packed, check], _place(piece, self.codec))
        if count < packed.nbytes + _CHECK_BYTES or check != _check(parcel, piece, packed):
            raise DamagedFileError(f"{path} is cut short, or fails its checksum.")
        return packed

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])
