"""Streams the rows of CSV and TSV files, as spreadsheets and scripts write them."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from hpcopt.data.columns import Columns
from hpcopt.data.data_file import DataFile
from hpcopt.data.examples import ROW_LIMIT, Location, Row, Tally
from hpcopt.data.switches import plain_name

DELIMITERS = ",\t;|"
NO_DELIMITER = "\x1f"
"""Under a header of one name, each whole line is the value."""
FENCE = "```"
HEADER_WITHIN = 30
"""Lines at the top that are searched for the header."""


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter, and so is no part of the values."""


def read_table(source: DataFile, columns: Columns, tally: Tally) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_LIMIT))
    lines = iter(lambda: source.read_line(ROW_LIMIT + 1), "")
    top = list(islice(_until_too_large(lines), HEADER_WITHIN))
    if not any(line.strip() for line in top):
        return
    header = _find_header(top, source, columns)
    for number, line in enumerate(top[: header.line - 1], 1):
        if line.strip():
            tally.add("lines above a header skipped", Location(source.name, number))
    names = [plain_name(name) for name in header.names]
    fenced = any(line.startswith(FENCE) for line in top[: header.line])
    for place, cells in _records(chain(top[header.line :], lines), header, source.name):
        if not any(cell.strip() for cell in cells):
            if cells:
                tally.add("empty rows dropped", place)
        elif _repeats(cells, names):
            tally.add("repeated headers skipped", place)
        elif not (fenced and cells == [FENCE]):
            _check_width(place, cells, header)
            yield Row(place, dict(zip(header.names, cells, strict=False)), all_text=True)


def starts_with_header(source: DataFile, columns: Columns) -> bool:
    line = source.head_text.lstrip().partition("\n")[0].partition("\r")[0]
    headers = (next(csv.reader([line], delimiter=delimiter), []) for delimiter in DELIMITERS)
    return any(columns.match(tuple(names), Location(source.name, 1)) for names in headers)


def _until_too_large(lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        yield line
        if len(line) > ROW_LIMIT:
            return


def _repeats(cells: list[str], names: list[str]) -> bool:
    return len(cells) == len(names) > 1 and all(
        len(cell) < 200 and plain_name(cell) == name for cell, name in zip(cells, names, strict=True)
    )


def _find_header(top: list[str], source: DataFile, columns: Columns) -> _Header:
    """The first line that names usable columns under some delimiter."""
    delimiters = "\t" + DELIMITERS if ".tsv" in source.name.lower() else DELIMITERS
    tried: list[_Header] = []
    for number, line in enumerate(top, 1):
        if len(line) > ROW_LIMIT:
            raise Location(source.name, number).too_large()
        for delimiter in delimiters:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            spaced = 0 < line.count(delimiter) == line.count(delimiter + " ")
            header = _Header(number, names, delimiter if len(names) > 1 else NO_DELIMITER, spaced)
            matches = columns.match(tuple(names), Location(source.name, number))
            if matches and (columns.chosen or len(matches[0].columns) > 1 or not _is_data(header, tried)):
                return header
            tried.append(header)
    first_lines = [header for header in tried if any(header.names)][: len(delimiters)]
    likeliest = max(first_lines or tried, key=lambda header: len(header.names))
    raise columns.not_found(likeliest.names, Location(source.name, likeliest.line))


def _is_data(line: _Header, above: list[_Header]) -> bool:
    """A row may hold the word `text`. Unlike a title, the real header above it fills every column."""
    return len(line.names) > 1 and any(
        other.delimiter == line.delimiter and len(other.names) == len(line.names) and all(other.names[1:])
        for other in above
    )


def _records(lines: Iterable[str], header: _Header, file: str) -> Iterator[tuple[Location, list[str]]]:
    place, size = Location(file, header.line + 1), 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > ROW_LIMIT:
                raise place.too_large()
            if line != "\x1a":
                yield line

    reader = csv.reader(bounded(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    try:
        for cells in reader:
            yield place, cells
            place, size = Location(file, header.line + reader.line_num + 1), 0
    except csv.Error as error:
        raise place.error(
            f"the row's quotes do not pair up ({error}). Put the whole value in double quotes, "
            "and write each quote inside it twice."
        ) from None


def _check_width(place: Location, cells: list[str], header: _Header) -> None:
    named = max(index for index, name in enumerate(header.names, 1) if name.strip())
    if len(cells) < named or any(cell.strip() for cell in cells[len(header.names) :]):
        raise place.error(
            f"the row has {len(cells)} values, but the header in line {header.line} has {named}. Remove the "
            f"row if it is no example, and quote values that hold {header.delimiter!r} or line breaks."
        )
