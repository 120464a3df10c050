"""Reads files of any format as one stream of examples."""

import re
import sysconfig
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

from hpcopt.data.read.arrow_rows import ARROW_FILE, ARROW_STREAM, PARQUET, read_columnar
from hpcopt.data.read.columns import Columns
from hpcopt.data.read.data_file import DataFile, changed_while_read, digest, stamp_of
from hpcopt.data.read.examples import DataRow, Example, Location, Preferred, Tally, Text
from hpcopt.data.read.json_rows import read_json_rows
from hpcopt.data.read.rows import to_example
from hpcopt.data.read.sheet_rows import read_sheets
from hpcopt.data.read.slices import Slice, bytes_to_read, size_of, text_before
from hpcopt.data.read.sources import named_format
from hpcopt.data.read.table_rows import read_table, starts_with_header
from hpcopt.data.tokens.token_format import Stamp
from hpcopt.errors import InputError

TEXT_BLOCK = 1 << 18
BUILT_IN_CHARACTERS = 3_000_000
LOOKS_LIKE_JSON = re.compile(r'\s*\[?\s*\{\s*"')


def _is_settled(stamp: Stamp, now: int) -> bool:
    """Whether another write would change the modification time. Some file systems count that in seconds."""
    return stamp[1] < now - (2 * 10**7 if stamp[1] % 10**9 else 2 * 10**9)


def _single_answers(example: Example) -> list[Example]:
    if isinstance(example, Preferred) and example.chosen and example.rejected:
        return [replace(example, rejected=None), replace(example, chosen=None)]
    return [example]


class ExampleReader:
    def __init__(
        self, files: Sequence[Path | Slice], columns: Columns, tally: Tally, first_line: int = 1
    ) -> None:
        """A slice counts its lines from `first_line`, since the true number takes reading all before it."""
        self._slices = [Slice.whole(file) if isinstance(file, Path) else file for file in files]
        self._columns, self._tally, self._first_line = columns, tally, first_line
        self._finished = 0
        self._source: DataFile | None = None
        self.digests: dict[str, str] = {}
        """Of each file or slice that has been read, by its absolute path."""
        self.stamps: dict[str, Stamp] = {}
        self.row: object = None
        """The one that gave the latest example, if any did."""
        self.lines = 0
        """Line breaks in the slices."""
        self.total_bytes = size_of(self._slices)

    @property
    def bytes_read(self) -> int:
        return min(self.total_bytes, self._finished + (self._source.position if self._source else 0))

    def __iter__(self) -> Iterator[Example]:
        for piece in self._slices:
            began = time.time_ns()
            stamp, found = yield from self._slice(piece) if piece.kind else self._file(piece.path)
            self.digests[name := str(piece.path.absolute())] = found
            if _is_settled(stamp, began):
                self.stamps[name] = stamp
            self._source = None
            self._finished += piece.span.size

    def _file(self, path: Path) -> Generator[Example, None, tuple[Stamp, str]]:
        with closing(DataFile(path, encoding=self._columns.encoding)) as self._source:
            empty = True
            for example in self._examples(self._source):
                empty = False
                yield example
            if empty:
                self._tally.add("files without an example", Location(str(path)))
            return self._source.stamp, self._source.digest()

    def _slice(self, piece: Slice) -> Generator[Example, None, tuple[Stamp, str]]:
        path = piece.path
        if piece.kind == "Parquet":
            with closing(DataFile(path)) as source:
                rows = read_columnar(source, self._columns, self._tally, "Parquet", piece.span)
                yield from self._from_rows(rows)
        elif span := bytes_to_read(piece):
            with closing(DataFile(path, span, self._first_line)) as self._source:
                source = self._source
                source.refuse_binary()
                if piece.kind == "json":
                    yield from self._from_rows(read_json_rows(source))
                else:
                    blocks = iter(lambda: source.read(TEXT_BLOCK), "")
                    last = span.stop == piece.stamp[0]
                    yield Text(Location(source.name), blocks, text_before(path, span.start), last)
                self.lines += source.line - self._first_line
        found = digest(path, piece.span)
        if stamp_of(path) != piece.stamp:
            raise changed_while_read(path)
        return piece.stamp, found

    def _examples(self, source: DataFile) -> Iterator[Example]:
        if (rows := self._rows(source)) is not None:
            yield from self._from_rows(rows)
            return
        if self._columns.in_pairs:
            rest = "completion and label" if self._columns.is_marked else "chosen and rejected"
            raise InputError(
                f"{source.name} is plain text, and --objective {self._columns.objective} needs answers.",
                f"Give rows with the columns prompt, {rest}.",
            )
        first = source.read(TEXT_BLOCK)
        if first.strip() or len(first) == TEXT_BLOCK:
            yield Text(Location(source.name), chain([first], iter(lambda: source.read(TEXT_BLOCK), "")))

    def _from_rows(self, rows: Iterator[DataRow]) -> Iterator[Example]:
        for row in rows:
            try:
                example = to_example(row, self._columns, self._tally)
            except RecursionError:
                raise row.place.error("the row is nested too deeply. Mend or remove it.") from None
            if example:
                self.row = row.value
                yield from _single_answers(example) if self._columns.is_marked else [example]
        self.row = None

    def _rows(self, source: DataFile) -> Iterator[DataRow] | None:
        kind = named_format(source.path)
        if source.head.startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
            kind = "Parquet" if source.head.startswith(PARQUET) else "Arrow"
        if kind in ("Parquet", "Arrow"):
            return read_columnar(source, self._columns, self._tally, kind)
        if source.is_spreadsheet:
            return read_sheets(source, self._columns, self._tally)
        source.refuse_binary()
        if kind == "text" and self._columns.named:
            # Spreadsheets export tables as .txt, but prose may also be given beside tables.
            if LOOKS_LIKE_JSON.match(source.head_text) or starts_with_header(source, self._columns):
                kind = None
            else:
                self._tally.add(
                    "files read as plain text, since they lack the named columns", Location(source.name)
                )
        if kind == "json" or (kind is None and LOOKS_LIKE_JSON.match(source.head_text)):
            return read_json_rows(source)
        if kind == "table" or (kind is None and self._columns.named):
            return read_table(source, self._columns, self._tally)
        return None


def built_in_text() -> Iterator[Example]:
    """Modules of Python's standard library, which every machine that runs this has."""
    folder, size = Path(sysconfig.get_path("stdlib")), 0
    for file in sorted(folder.glob("[a-z]*.py")):
        text = file.read_text("utf-8", "replace")
        yield Text(Location(file.name), [text])
        size += len(text)
        if size >= BUILT_IN_CHARACTERS:
            return
    if not size:
        raise InputError(f"This Python has no sources in {folder} to train on. Name your text with --data.")
