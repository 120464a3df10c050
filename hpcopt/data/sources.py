"""Finds the files that --data names, and opens them whatever their compression and encoding."""

import codecs
import glob
import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, cast

from hpcopt.data.examples import Location, Tally
from hpcopt.errors import InputError
from hpcopt.system.paths import user_path

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
}
NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\..*)?", re.IGNORECASE)
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
HEAD_BYTES = 4096
RUN_LOGS = ("metrics.jsonl", "summary.json")

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"%PDF-": "a PDF document. Save its text as a .txt file",
    b"\x89HDF": "an HDF5 file. A prepared file must be the only one, and not compressed",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def find_files(patterns: Sequence[str], tally: Tally) -> list[Path]:
    """The files in the order given, each once; those of a folder or glob are sorted."""
    files: dict[Path, Path] = {}
    for pattern in patterns:
        with _reading(Path(pattern)):
            found = [file for path in _expand(pattern, tally) for file in _files_at(path, tally)]
        if not found:
            raise InputError(
                f"{pattern} holds no data files. Name the files, or end their names in {', '.join(FORMATS)}."
            )
        for file in found:
            if file.resolve() in files:
                tally.add("files named twice and read once", Location(str(file)))
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _expand(pattern: str, tally: Tally) -> list[Path]:
    path = user_path(pattern)
    if pattern and path.exists():
        return [path]
    matches = sorted(glob.glob(str(path), recursive=True)) if pattern else []  # noqa: PTH207
    if not matches:
        raise InputError(f"No file matches {pattern!r}. Check the path; data must be local files.")
    return [path for path in map(Path, matches) if not _is_run_log(path, tally)]


def is_run_folder(folder: Path) -> bool:
    """A live run has a pulse. Data may be called metrics.jsonl too, so that name alone proves nothing."""
    own = ("plan.h5", "tokens.h5", "checkpoints")
    logged = (folder / RUN_LOGS[0]).exists() and any((folder / name).exists() for name in own)
    return logged or (folder / ".pulse").exists()


def _is_output(folder: Path) -> bool:
    """What a run or an export adds beside the data must not change the data."""
    weights = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
    return is_run_folder(folder) or any((folder / name).exists() for name in weights)


def _is_run_log(file: Path, tally: Tally) -> bool:
    if found := file.name in RUN_LOGS and is_run_folder(file.parent):
        tally.add("logs of runs left out", Location(str(file)))
    return found


def _files_at(path: Path, tally: Tally) -> Iterator[Path]:
    if path.is_file():
        yield path
        return
    if not path.is_dir():
        raise InputError(f"{path} is not a regular file. Save the data to a file, and name that.")
    is_output = cache(_is_output)
    for file in sorted(path.rglob("*")):
        inner = file.relative_to(path)
        if any(part.startswith(".") for part in inner.parts):
            continue
        if any(is_output(path / folder) for folder in inner.parents[:-1]):
            continue
        if file.is_dir():
            if is_output(file):
                tally.add("folders of runs and models left out", Location(str(file)))
        elif named_format(file) and not NOT_DATA.fullmatch(file.name):
            if not _is_run_log(file, tally):
                yield from _files_at(file, tally)
        else:
            tally.add("files in folders skipped as not data", Location(str(file)))


def named_format(path: Path) -> str | None:
    """The format that the name promises. Windows editors make data.csv into data.csv.txt."""
    name = Path(path.name.lower().removesuffix(".gz"))
    inner = FORMATS.get(Path(name.stem).suffix) if name.suffix == ".txt" else None
    return inner or FORMATS.get(name.suffix)


def digest(path: Path) -> str:
    with _reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from None
    except UnicodeError as error:
        raise InputError(f"{path} cannot be decoded ({error}). Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}. Check the file.") from None


class _HashedFile(io.RawIOBase):
    """Hashes the very bytes that are read, since the name may lead to another file by the time they are used."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._opened = version_of(self._file.fileno())
        self._hash, self._hashed = hashlib.sha256(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        start, count = self._file.tell(), self._file.readinto(buffer)
        if start <= self._hashed < start + count:
            self._hash.update(memoryview(buffer)[self._hashed - start : count])
            self._hashed = start + count
        return count

    def digest(self) -> str | None:
        """None if the file was written to meanwhile. Parquet skips about, so there may be more to read."""
        self.seek(self._hashed)
        while self.read(1 << 20):
            pass
        return self._hash.hexdigest() if version_of(self._file.fileno()) == self._opened else None

    def close(self) -> None:
        self._file.close()
        super().close()


def version_of(descriptor: int) -> tuple[int, int]:
    """Changes when an open file is written to, but not when it is moved or its name is given to another."""
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


class DataFile:
    """An open file, unpacked. Its text has no byte-order mark, and every line ends in a line feed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        with _reading(path):
            self._stored = _HashedFile(io.FileIO(path))
            self._raw = io.BufferedReader(self._stored, 1 << 16)
        try:
            with _reading(path):
                packed = self._raw.peek(2).startswith(b"\x1f\x8b")
                self.bytes = cast(IO[bytes], gzip.GzipFile(fileobj=self._raw) if packed else self._raw)
                self.head = self.bytes.read(HEAD_BYTES)
                self.bytes.seek(0)
            self._refuse_other_formats()
        except InputError:
            self._raw.close()
            raise
        encoding = _encoding(self.head)
        self.head_text = self.head.decode(encoding, "replace")
        self._text = io.TextIOWrapper(self.bytes, encoding, "surrogateescape")
        self._line = 1

    def _refuse_other_formats(self) -> None:
        for magic, what in UNREADABLE.items():
            if self.head.startswith(magic):
                raise InputError(f"{self.name} is {what}.")

    @property
    def position(self) -> int:
        """Bytes of the stored file that have been read."""
        return self._raw.tell()

    def read(self, characters: int) -> str:
        with _reading(self.path):
            return self._checked(self._text.read(characters))

    def read_line(self, limit: int) -> str:
        with _reading(self.path):
            return self._checked(self._text.readline(limit))

    def digest(self) -> str:
        """Of the stored file as it was read. It ends the reading."""
        with _reading(self.path):
            digest = self._stored.digest()
        if digest is None:
            raise InputError(
                f"{self.name} changed while it was read.", "Start again once nothing writes to it."
            )
        return digest

    def _checked(self, text: str) -> str:
        if ("\0" in text or not text.isascii()) and (bad := NOT_TEXT.search(text)):
            place = Location(self.name, self._line + text.count("\n", 0, bad.start()))
            if bad[0] == "\0":
                raise place.error("a NUL byte stands in the text. Remove it, or name a file that is text.")
            raise place.error(f"byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8 text. Save the file as UTF-8.")
        self._line += text.count("\n")
        return text

    def close(self) -> None:
        self._text.close()
        self._raw.close()


def _encoding(head: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero that goes with every ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
