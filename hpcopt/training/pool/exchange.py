"""Pushes, merges and applies parcels. Every public method is collective."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path

from hpcopt.backend.ops import Array
from hpcopt.engine.engine import Engine
from hpcopt.errors import DamagedFileError, DivergenceError
from hpcopt.layout.buffers import BYTE, FP32
from hpcopt.layout.codec import Codec
from hpcopt.layout.spans import Span
from hpcopt.pool.worker import Fault
from hpcopt.strategy.background_sum import codec_of
from hpcopt.strategy.periodic import CHUNK, SQUARES
from hpcopt.strategy.pooled import (
    DECODED,
    INBOX,
    OUTBOX,
    PACKED,
    PIECE,
    PLACED,
    Pooled,
    packed_bytes,
    sum_codec,
)
from hpcopt.training.pool.shares import Piece, ShareReader, own_pieces, sources_of, write_share


def _timed(work: Callable[[], object]) -> float:
    started = time.monotonic()
    work()
    return time.monotonic() - started


def _fault(error: BaseException) -> Fault:
    """Only a checksum proves damage. Any other failure may pass."""
    return "damaged" if isinstance(error, DamagedFileError) else "missing"


def _span(piece: Piece) -> Span:
    return Span(0, piece.size).shifted(piece.number * PIECE)


class Exchange:
    def __init__(self, engine: Engine) -> None:
        assert isinstance(engine.strategy, Pooled)
        self._rule, self._backend, self._ops = engine.strategy, engine.backend, engine.backend.ops
        self._world, self._arrays = engine.ranks.world, engine.memory.arrays
        settings = engine.part.job.settings
        self._codec, self._sum_codec = codec_of(settings), sum_codec(settings)
        self._pieces = own_pieces(engine)
        self.index = json.dumps([piece for pieces in self._world.allgather(self._pieces) for piece in pieces])
        self.push_bytes = int(self._world.sum([self._arrays[OUTBOX].nbytes])[0])
        self._sources = lru_cache(16)(partial(sources_of, self._pieces))
        self._writer, self._fetcher = (futures.ThreadPoolExecutor(1, "hpcopt-pool") for _ in range(2))
        self._writing: futures.Future[float] | None = None
        """Set for as long as the outbox holds a push."""
        self._fetching: dict[Path, futures.Future[float]] = {}

    def _zeros(self, name: str, piece: Piece) -> Array:
        self._ops.fill_zero(values := self._arrays[name][: piece.size])
        return values

    def _outbox(self, piece: Piece) -> Array:
        start = packed_bytes(self._codec, piece.number * PIECE)
        return self._arrays[OUTBOX][start : start + packed_bytes(self._codec, piece.size)]

    def _pack(self, values: Array, codec: Codec | None, host: Array) -> Array:
        packed = self._arrays[PACKED][: packed_bytes(codec, len(values))] if codec else values.view(BYTE)
        if codec:
            self._ops.pack(values, codec, packed)
        self._backend.download(packed, host[: len(packed)]).wait()
        return host[: len(packed)]

    def _unpack(self, host: Array, codec: Codec | None, total: Array) -> Array:
        """Adds to `total`."""
        self._backend.upload(host, packed := self._arrays[PACKED][: len(host)]).wait()
        if codec:
            self._ops.unpack(packed, codec, 1.0, total)
        else:
            self._ops.combine(total, 1.0, total, 1.0, packed.view(FP32))
        return total

    def _add(self, total: Array, piece: Piece, reader: ShareReader, parcel: Path, index: str) -> None:
        for stored, copies in self._sources(index)[piece.number].items():
            packed = reader.read(parcel, stored)
            if copies is None:
                self._unpack(packed, reader.codec, total)
                continue
            decoded = self._unpack(packed, reader.codec, self._zeros(DECODED, stored))
            placed = self._zeros(PLACED, piece)
            for theirs, mine, box in copies:
                self._ops.copy_block(theirs.view(decoded, box), mine.view(placed, box))
            self._ops.combine(total, 1.0, total, 1.0, placed)

    def _is_finite(self) -> bool:
        """Of what has been squared since the last call, on all ranks."""
        squares = self._world.sum(self._backend.to_host(self._arrays[SQUARES]))
        self._ops.fill_zero(self._arrays[SQUARES])
        return math.isfinite(squares[0])

    def _retract(self) -> None:
        for piece in self._pieces:
            pushed = self._unpack(self._outbox(piece), self._codec, self._zeros(CHUNK, piece))
            self._rule.retract(_span(piece), pushed)
        self._writing = None

    def start_push(self, parcel: Path) -> None:
        if self._writing:  # A job that stops cannot wait for its last push to come back.
            self._retract()
        for piece in self._pieces:
            self._pack(self._rule.distance(_span(piece)), self._codec, self._outbox(piece))
        is_finite = self._is_finite()
        with self._world.agreed():
            if not is_finite:
                raise DivergenceError("This job's weights are no longer finite, so it pushed nothing.")

        def write() -> None:
            packed = ((piece, self._outbox(piece)) for piece in self._pieces)
            write_share(parcel, self._world.rank, self._codec, packed)

        self._writing = self._writer.submit(_timed, write)

    def _are_done(self, future: futures.Future[float], wait: float) -> bool:
        return not self._world.max([not futures.wait([future], wait).done])[0]

    def pushed(self, wait: float) -> float | None:
        assert self._writing
        if not self._are_done(self._writing, wait):
            return None
        with self._world.agreed():
            return self._writing.result()

    def _sums(
        self, pushes: Mapping[Path, str], weight: float, faults: dict[Path, Fault]
    ) -> Iterator[tuple[Piece, Array]]:
        with closing(ShareReader(self._codec, self._arrays[INBOX][0])) as reader:
            for piece in self._pieces:
                total = self._zeros(CHUNK, piece)
                for parcel in [parcel for parcel in pushes if parcel not in faults]:
                    try:
                        self._add(total, piece, reader, parcel, pushes[parcel])
                    except (OSError, DamagedFileError) as error:
                        faults[parcel] = _fault(error)
                self._ops.combine(total, weight, total)
                self._ops.sum_squares(total, self._arrays[SQUARES][:1])
                yield piece, total

    def _is_sound(self, parcel: Path, index: str) -> bool:
        for _ in self._sums({parcel: index}, 1.0, {}):
            pass
        return self._is_finite()

    def merge(self, parcel: Path, pushes: Mapping[Path, str], weight: float) -> str | dict[Path, Fault]:
        faults: dict[Path, Fault] = {}
        host, codec = self._arrays[INBOX][0], self._sum_codec
        sums = self._sums(pushes, weight, faults)
        packed = ((piece, self._pack(total, codec, host)) for piece, total in sums)
        with self._world.agreed():
            write_share(parcel, self._world.rank, codec, packed)
        is_finite = self._is_finite()
        faults = {path: fault for theirs in self._world.allgather(faults) for path, fault in theirs.items()}
        if faults or is_finite:
            return faults or self.index
        unsound = [path for path, index in pushes.items() if not self._is_sound(path, index)]
        return dict.fromkeys(unsound or pushes, "not finite")

    def fetch(self, parcel: Path, index: str, wait: float) -> float | Fault | None:
        """The bytes then wait in the node's page cache."""

        def read() -> None:
            with closing(ShareReader(self._sum_codec, self._arrays[INBOX][1])) as reader:
                for stored in dict.fromkeys(piece for sources in self._sources(index) for piece in sources):
                    reader.read(parcel, stored)

        if parcel not in self._fetching:
            self._fetching = {parcel: self._fetcher.submit(_timed, read)}
        if not self._are_done(self._fetching[parcel], wait):
            return None
        error = (future := self._fetching.pop(parcel)).exception()
        if error and not isinstance(error, OSError | DamagedFileError):
            raise error
        faults = [fault for fault in self._world.allgather(_fault(error) if error else None) if fault]
        return min(faults) if faults else future.result()

    def apply(self, parcel: Path, index: str, holds_push: bool, final: bool) -> bool:
        is_whole = True
        try:
            with closing(ShareReader(self._sum_codec, self._arrays[INBOX][0])) as reader:
                for piece in self._pieces:
                    self._add(total := self._zeros(CHUNK, piece), piece, reader, parcel, index)
                    self._rule.move(_span(piece), total, final)
        except (OSError, DamagedFileError):
            is_whole = False
        if holds_push:
            self._retract()
        self._rule.publish()
        return not self._world.max([not is_whole])[0]

    def close(self) -> None:
        for threads in (self._writer, self._fetcher):
            threads.shutdown()
