"""Streams the rows of Parquet and Arrow files."""

import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO, Any

from hpcopt.data.read.columns import Columns
from hpcopt.data.read.data_file import DataFile, import_pyarrow
from hpcopt.data.read.examples import DataRow, Location, Tally
from hpcopt.data.read.switches import LIKE_A_SWITCH, SCORES
from hpcopt.data.read.unread import CHOICES
from hpcopt.errors import InputError
from hpcopt.layout.spans import Span

BATCH_ROWS = 4
"""Few, since a file of some bytes can hold the same huge value in every row."""
PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff"

Choice = Callable[[Any], list[str]]


def read_columnar(
    source: DataFile, columns: Columns, tally: Tally, kind: str, span: Span | None = None
) -> Iterator[DataRow]:
    """`kind` is Parquet or Arrow. A `span` of a Parquet file's bytes stands for that share of its row groups."""
    arrow, number = import_pyarrow(f"{source.name} is in the {kind} format"), 0
    padded: list[str] = []

    def to_read(schema: Any) -> list[str]:
        names = _to_read(schema, columns, tally, Location(source.name))
        padded.extend(name for name in names if "struct<" in str(schema.field(name).type))
        return names

    try:
        with ExitStack() as stack:
            if kind == "Parquet":
                number, batches = _parquet(source, to_read, stack, span)
            else:
                batches = _arrow(arrow, source, to_read, stack)
            for batch in batches:
                for value in batch.to_pylist():
                    number += 1
                    value |= {name: _without_padding(value[name]) for name in padded}
                    yield DataRow(Location(source.name, number, "row"), value)
    except (arrow.ArrowException, OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(
            f"{source.name} cannot be read as {kind} ({str(error).strip()}). Copy or download it again."
        ) from None


def _parquet(source: DataFile, to_read: Choice, stack: ExitStack, span: Span | None) -> tuple[int, Any]:
    """The number of rows that come before the batches, and those."""
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(seekable(source, stack), buffer_size=1 << 20, pre_buffer=False)
    names = to_read(file.schema_arrow)
    count = file.num_row_groups
    groups = range(*(count * edge // source.stamp[0] for edge in span)) if span else range(count)
    before = sum(file.metadata.row_group(group).num_rows for group in range(groups.start))
    return before, file.iter_batches(BATCH_ROWS, list(groups), names, use_threads=False) if groups else ()


def _arrow(arrow: Any, source: DataFile, to_read: Choice, stack: ExitStack) -> Iterator[Any]:
    if source.head.startswith(ARROW_FILE):
        file = arrow.ipc.open_file(seekable(source, stack))
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = file = arrow.ipc.open_stream(source.bytes)
    names = to_read(file.schema)
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROWS):
            yield batch.slice(start, BATCH_ROWS).select(names)


def _to_read(schema: Any, columns: Columns, tally: Tally, place: Location) -> list[str]:
    """Pictures and embeddings are huge, so a column without a role is read only if it can be prose or a switch."""
    header, names = columns.header(tuple(schema.names), place), []
    if not header.is_known:
        raise columns.not_found(schema.names, place)
    for field in schema:
        if (plain := header.plain.get(field.name)) is None:
            continue
        is_text = "string" in str(field.type) and "binary" not in str(field.type)
        has_role = any(field.name in own for own in header.roles.values())
        is_checked = plain in (*SCORES, *CHOICES) or LIKE_A_SWITCH.search(plain)
        if has_role or is_checked or columns.reads_all or (is_text and "text" not in columns.named):
            names.append(field.name)
        else:
            tally.ignore("columns", field.name)
    return names


def _without_padding(value: Any) -> Any:
    """A column's structs all have the same fields, so one tool's arguments are null in another's call."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value


def seekable(source: DataFile, stack: ExitStack) -> IO[bytes]:
    """These formats jump about in their file, and every jump back would unpack it from its start."""
    if not source.packed:
        return source.bytes
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(source.bytes, copy)
    return copy
