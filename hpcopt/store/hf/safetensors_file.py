"""Writes a safetensors file a piece at a time; the library's own writer wants every tensor in memory."""

import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from hpcopt.errors import InputError
from hpcopt.layout.buffers import BF16, FP16, FP32, DType
from hpcopt.layout.spans import Span

DTYPES = {"F32": FP32, "BF16": BF16, "F16": FP16}
INTEGERS: dict[str, DType] = {"U8": np.dtype(np.uint8), "I32": np.dtype(np.int32), "I64": np.dtype(np.int64)}
FP8 = {"F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn), "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2)}
READABLE = DTYPES | INTEGERS | FP8 | {"F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu)}
_TYPE_NAMES = {dtype: name for name, dtype in READABLE.items()}
_WAITING_WRITES = 4


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextmanager
def reporting_damage(path: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or cannot be read ({error}).", remedy) from None


@contextmanager
def opened(path: Path, remedy: str) -> Iterator[Any]:
    with reporting_damage(path, remedy), safe_open(path, "numpy") as file:
        yield file


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def rows(self, rows: Span, remedy: str) -> NDArray[Any]:
        """With one read. The library maps the file, which a parallel file system then serves a few pages at a time."""
        dtype, rest = READABLE[self.dtype], self.shape[1:]
        values = np.empty((rows.size, *rest), dtype)
        with reporting_damage(self.path, remedy), self.path.open("rb") as file:
            file.seek(self.offset + rows.start * math.prod(rest) * dtype.itemsize)
            if file.readinto(values.view(np.uint8).data) != values.nbytes:
                raise OSError("it ends too early")
        return values

    def part(self, index: int, shape: tuple[int, ...]) -> "StoredTensor":
        """Takes it for tensors of that shape, one after the other."""
        nbytes = math.prod(shape) * READABLE[self.dtype].itemsize
        return replace(self, shape=shape, offset=self.offset + index * nbytes)

    def decoded(
        self, dtype: str, shape: tuple[int, ...], read: Callable[[Span], NDArray[Any]]
    ) -> "StoredTensor":
        """`read` is pickled, to reach the other ranks."""
        return _Decoded(self.path, dtype, shape, self.offset, read)


@dataclass(frozen=True)
class _Decoded(StoredTensor):
    """One that the file holds in another form. Its `dtype` is the narrowest that holds its values."""

    read: Callable[[Span], NDArray[Any]]

    def rows(self, rows: Span, remedy: str) -> NDArray[Any]:
        return self.read(rows)


def stored_tensors(path: Path, remedy: str) -> dict[str, StoredTensor]:
    """The library checks the header, but does not tell where a tensor lies."""
    with opened(path, remedy) as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entries, start = {name: header[name] for name in checked.keys()}, file.tell()  # noqa: SIM118
    return {
        name: StoredTensor(path, entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0])
        for name, entry in entries.items()
    }


def _header(entries: Sequence[TensorInfo], metadata: Mapping[str, str]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for entry in entries:
        offsets = [end, end := end + entry.nbytes]
        header[entry.name] = {
            "dtype": _TYPE_NAMES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_file(
    path: Path,
    entries: Sequence[TensorInfo],
    pieces: Callable[[TensorInfo], Iterable[NDArray[Any]]],
    metadata: Mapping[str, str],
) -> None:
    """`pieces` gives a tensor's values in order, in its type. A thread writes them while the next are made."""
    # The widest types go first, so that every tensor is aligned for readers that map the file.
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)
    with path.open("xb") as file, ThreadPoolExecutor(1) as writer:
        writes = deque([writer.submit(_append, file, _header(entries, metadata))])
        for entry in entries:
            given = 0
            for piece in pieces(entry):
                writes.append(writer.submit(_append, file, np.ascontiguousarray(piece).view(np.uint8).data))
                given += piece.nbytes
                if len(writes) > _WAITING_WRITES:
                    writes.popleft().result()
            assert given == entry.nbytes, f"{entry.name} got {given} of {entry.nbytes} bytes"
        for write in writes:
            write.result()


def _append(file: BinaryIO, data: bytes | memoryview) -> None:
    size = file.write(data)
    # This starts the disk on it, so that the final flush has little left.
    os.posix_fadvise(file.fileno(), file.tell() - size, size, os.POSIX_FADV_DONTNEED)


def into_shards(entries: Iterable[TensorInfo], most: int) -> list[list[TensorInfo]]:
    """In order. A tensor of more than `most` bytes gets a shard to itself."""
    shards: list[list[TensorInfo]] = []
    room = 0
    for entry in entries:
        if entry.nbytes > room:
            shards.append([])
            room = most
        shards[-1].append(entry)
        room -= entry.nbytes
    return shards
