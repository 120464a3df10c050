"""The HDF5 file that holds tokenised rows. docs/data.md describes its format."""

import dataclasses
import glob
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from hpcopt.data.data_file import version_of
from hpcopt.data.examples import Ids, Location
from hpcopt.errors import DamagedFileError, InputError
from hpcopt.hdf5.local import DeferredErrorFile
from hpcopt.layout.batch import NO_TARGET

FORMAT = "hpcopt tokens"
FORMAT_VERSION = 2
OWN_TOKEN = -1
"""The label of a token that is its own target. As the fill value, it costs plain text no space."""
NEVER = np.iinfo(np.int32).max
ROW = np.dtype([("start", "<i8"), ("length", "<i8"), ("first_target", "<i4"), ("runs_on", "u1")])
CHUNK_TOKENS = 1 << 13
CHUNK_ROWS = 1 << 11
CACHE_BYTES = 1 << 20
MOST_TOKENS_TO_VERIFY = 1 << 27
"""Every rank hashes a file that was written to, which for a larger one would stall the job and its disks."""

Rows = NDArray[np.void]


class RowPart(NamedTuple):
    """The tokens of a row, or of a stretch of a long text."""

    place: Location
    tokens: Ids
    labels: Ids | None = None
    """Unshifted. A row without labels is all targets, and runs on if it is too long for a sequence."""
    last: bool = True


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
    columns: list[str | None] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    date: str | None = None
    """What the chat template took for now, if it asks. Version 1 lacks it."""
    pairs: bool = False
    """Whether chosen and rejected answers take turns in the rows. Version 1 has no such files."""


def is_hdf5(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"\x89HDF"
    return False


def _joined(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()


class TokenWriter:
    def __init__(self, file: h5py.File, output: DeferredErrorFile) -> None:
        self._output = output
        self.contents = Contents()
        self._file = file
        self._hashes = {name: hashlib.sha256() for name in ("tokens", "labels", "rows")}
        self._row_start = 0
        growing = {"shape": (0,), "maxshape": (None,), "fletcher32": True}
        self._datasets = {
            "tokens": file.create_dataset("tokens", dtype="<i4", chunks=(CHUNK_TOKENS,), **growing),
            "labels": file.create_dataset(
                "labels", dtype="<i4", chunks=(CHUNK_TOKENS,), fillvalue=OWN_TOKEN, **growing
            ),
            "rows": file.create_dataset("rows", dtype=ROW, chunks=(CHUNK_ROWS,), **growing),
        }

    def write(self, parts: list[RowPart]) -> None:
        if not parts:
            return
        tokens = np.concatenate([part.tokens for part in parts])
        labels = np.full(len(tokens), OWN_TOKEN, np.int32)
        ends = np.cumsum([len(part.tokens) for part in parts])
        rows = []
        for part, end in zip(parts, ends.tolist(), strict=True):
            if part.labels is not None:
                labels[end - len(part.labels) : end] = part.labels
            if part.last:
                rows.append(self._close_row(self.contents.tokens + end, part.labels))
        ids = np.maximum(tokens, labels)
        if ids.max(initial=0) > self.contents.largest_id:
            self.contents.largest_id = int(ids.max())
            self.contents.largest_id_place = str(parts[np.searchsorted(ends, ids.argmax(), "right")].place)
        self._append("tokens", tokens)
        self._append("labels", labels, store=any(part.labels is not None for part in parts))
        self._append("rows", np.array(rows, ROW))
        self.contents.tokens += len(tokens)
        self.contents.rows += len(rows)

    def _close_row(self, end: int, labels: Ids | None) -> tuple[int, int, int, bool]:
        start, self._row_start = self._row_start, end
        if labels is None:
            count, first = max(end - start - 1, 0), 1
        else:
            targets = np.flatnonzero(labels[1:] != NO_TARGET)
            count, first = len(targets), int(targets[0]) + 1 if len(targets) else 0
        self.contents.targets += count
        return start, end - start, first if count else NEVER, labels is None

    def _append(self, name: str, values: NDArray[Any], store: bool = True) -> None:
        self._hashes[name].update(values.tobytes())
        dataset = self._datasets[name]
        start = len(dataset)
        dataset.resize((start + len(values),))
        if store and len(values):
            dataset[start:] = values
        self._output.check()

    def finish(self) -> None:
        self.contents.fingerprint = _joined(part.digest() for part in self._hashes.values())
        text = json.dumps(dataclasses.asdict(self.contents)).encode()
        self._file.create_dataset("contents", data=np.frombuffer(text, np.uint8), fletcher32=True)
        self._file.attrs.update(format=FORMAT, format_version=FORMAT_VERSION)


@contextmanager
def write_tokens(path: Path) -> Iterator[TokenWriter]:
    """The file appears whole or not at all."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    new_folders = [folder for folder in path.parents if not folder.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for left_by_a_killed_job in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.partial"):
            left_by_a_killed_job.unlink(missing_ok=True)
        # On a Python file, HDF5 takes no locks.
        with DeferredErrorFile(partial, "w+") as stream:
            with h5py.File(stream, "w", libver=("v110", "v110"), rdcc_nbytes=CACHE_BYTES) as file:
                writer = TokenWriter(file, stream)
                yield writer
                writer.finish()
            stream.check()
            os.fsync(stream.fileno())
        partial.replace(path)
    except BaseException as error:
        with suppress(OSError):
            partial.unlink(missing_ok=True)
            for folder in new_folders:
                folder.rmdir()
        if isinstance(error, OSError):
            raise InputError(
                f"{path} cannot be written: {error.strerror or error}. Choose a writable folder with room."
            ) from None
        raise


class TokenFile:
    """Reads ranges on demand, without locks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._file = h5py.File(path, "r", locking=False, rdcc_nbytes=CACHE_BYTES)
        try:
            with self._reading():
                self._descriptor = self._file.id.get_vfd_handle()
                self._version = version_of(self._descriptor)
                self._check_format()
                self.contents = Contents(**json.loads(self._file["contents"][:].tobytes()))
                self._tokens, self._labels = self._file["tokens"], self._file["labels"]
                self._rows = self._file["rows"]
        except InputError:
            self.close()
            raise

    def _check_format(self) -> None:
        if self._file.attrs.get("format") != FORMAT:
            raise InputError(f"{self.path} is an HDF5 file, but not one of tokens. Use `hpcopt prepare`.")
        self.format_version = int(self._file.attrs["format_version"])
        if not 1 <= self.format_version <= FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {self.format_version}, and this hpcopt reads up to {FORMAT_VERSION}. "
                "Prepare the data again."
            )

    def rows(self, start: int, stop: int) -> Rows:
        with self._reading():
            rows = np.asarray(self._rows[start:stop])
            self._check_unchanged()
        return rows

    def read(self, start: int, stop: int) -> tuple[Ids, Ids]:
        """Tokens and their unshifted labels."""
        return self.read_ranges([(start, stop)])[0]

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> list[tuple[Ids, Ids]]:
        """As `read`, with one look at the file's status for them all."""
        with self._reading():
            stored = [(self._tokens[start:stop], self._labels[start:stop]) for start, stop in ranges]
            self._check_unchanged()
            parts = [(tokens, np.where(labels == OWN_TOKEN, tokens, labels)) for tokens, labels in stored]
            self._check_ids(*np.concatenate(parts, axis=1))
        return parts

    def _check_ids(self, tokens: Ids, labels: Ids) -> None:
        """The vocabulary was compared with `largest_id`, and the kernels trust that."""
        ids = np.concatenate([tokens, labels[labels != NO_TARGET]])
        if (outside := ids[(ids < 0) | (ids > self.contents.largest_id)]).size:
            raise ValueError(
                f"it holds the id {outside[0]}, but was prepared with 0 to {self.contents.largest_id}"
            )

    def _check_unchanged(self) -> None:
        """Comes after a read, and so vouches for it. Checksums cannot: another file has valid ones too."""
        if (version := version_of(self._descriptor)) == self._version:
            return
        if self.contents.tokens > MOST_TOKENS_TO_VERIFY or self._fingerprint() != self.contents.fingerprint:
            raise DamagedFileError(
                f"{self.path} was written to while it was in use.",
                "If it was only touched, resume. Otherwise first put it back, or remove it and prepare it again.",
            )
        self._version = version  # It was only touched, as is done to keep scratch files from a purge.

    def _fingerprint(self) -> str:
        hashes = []
        for dataset in (self._tokens, self._labels, self._rows):
            hashes.append(hashlib.sha256())
            for start in range(0, len(dataset), 8 * CHUNK_TOKENS):
                hashes[-1].update(dataset[start : start + 8 * CHUNK_TOKENS].tobytes())
        return _joined(part.digest() for part in hashes)

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise DamagedFileError(
                f"{self.path} is not a whole token file ({error}).", "Remove it and prepare the data again."
            ) from None
