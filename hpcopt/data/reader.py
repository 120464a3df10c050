"""Reads files of any format as one stream of examples."""

import re
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

from hpcopt.data.arrow_rows import ARROW_FILE, ARROW_STREAM, PARQUET, read_columnar
from hpcopt.data.columns import Columns
from hpcopt.data.data_file import DataFile
from hpcopt.data.examples import Example, Location, Row, Tally, Text
from hpcopt.data.json_rows import read_json_rows
from hpcopt.data.rows import to_example
from hpcopt.data.sources import named_format
from hpcopt.data.table_rows import read_table, starts_with_header
from hpcopt.errors import InputError

TEXT_BLOCK = 1 << 18
BUILT_IN_CHARACTERS = 3_000_000
LOOKS_LIKE_JSON = re.compile(r'\s*\[?\s*\{\s*"')


class ExampleReader:
    def __init__(self, files: Sequence[Path], columns: Columns, tally: Tally) -> None:
        self._sizes = {file: file.stat().st_size for file in files}
        self._columns = columns
        self._tally = tally
        self._finished = 0
        self._source: DataFile | None = None
        self.digests: dict[str, str] = {}
        """Of each file that has been read, by its absolute path."""
        self.total_bytes = sum(self._sizes.values())

    @property
    def bytes_read(self) -> int:
        return self._finished + (self._source.position if self._source else 0)

    def __iter__(self) -> Iterator[Example]:
        for file, size in self._sizes.items():
            with closing(DataFile(file)) as self._source:
                empty = True
                for example in self._examples(self._source):
                    empty = False
                    yield example
                self.digests[str(file.absolute())] = self._source.digest()
            self._source = None
            self._finished += size
            if empty:
                self._tally.add("files without an example", Location(str(file)))

    def _examples(self, source: DataFile) -> Iterator[Example]:
        rows = self._rows(source)
        if rows is None and self._columns.in_pairs:
            raise InputError(
                f"{source.name} is plain text, and --objective dpo needs pairs.",
                "Give rows with the columns prompt, chosen and rejected.",
            )
        if rows is None:
            yield from self._whole_text(source)
            return
        for row in rows:
            try:
                example = to_example(row, self._columns, self._tally)
            except RecursionError:
                raise row.place.error("the row is nested too deeply. Mend or remove it.") from None
            if example:
                yield example

    def _rows(self, source: DataFile) -> Iterator[Row] | None:
        kind = named_format(source.path)
        if source.head.startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
            kind = "Parquet" if source.head.startswith(PARQUET) else "Arrow"
        if kind in ("Parquet", "Arrow"):
            return read_columnar(source, self._columns, kind)
        source.refuse_binary()
        if kind == "text" and self._columns.chosen:
            # Spreadsheets export tables as .txt, but prose may also be given beside tables.
            if LOOKS_LIKE_JSON.match(source.head_text) or starts_with_header(source, self._columns):
                kind = None
            else:
                self._tally.add(
                    "files read as plain text, since they lack the named columns", Location(source.name)
                )
        if kind == "json" or (kind is None and LOOKS_LIKE_JSON.match(source.head_text)):
            return read_json_rows(source)
        if kind == "table" or (kind is None and self._columns.chosen):
            return read_table(source, self._columns, self._tally)
        return None

    def _whole_text(self, source: DataFile) -> Iterator[Example]:
        first = source.read(TEXT_BLOCK)
        if first.strip() or len(first) == TEXT_BLOCK:
            yield Text(Location(source.name), chain([first], iter(lambda: source.read(TEXT_BLOCK), "")))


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
