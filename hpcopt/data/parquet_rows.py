"""Streams the rows of a Parquet file."""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO

from hpcopt.data.columns import Columns
from hpcopt.data.examples import Location, Row
from hpcopt.data.sources import DataFile
from hpcopt.errors import InputError

BATCH_ROWS = 128


def read_parquet(source: DataFile, columns: Columns) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f'{source.name} is a Parquet file, which needs pyarrow. Run: pip install "hpcopt[parquet]"'
        ) from None
    try:
        with ExitStack() as stack:
            file = pyarrow.parquet.ParquetFile(
                _seekable(source, stack), buffer_size=1 << 20, pre_buffer=False
            )
            used = columns.used(file.schema_arrow.names, Location(source.name))
            batches = file.iter_batches(BATCH_ROWS, columns=used, use_threads=False)
            values = (value for batch in batches for value in batch.to_pylist())
            for number, value in enumerate(values, 1):
                yield Row(Location(source.name, number, "row"), value)
    except (pyarrow.ArrowException, OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(
            f"{source.name} cannot be read as Parquet ({str(error).strip()}). Copy or download it again."
        ) from None


def _seekable(source: DataFile, stack: ExitStack) -> IO[bytes]:
    """Parquet jumps about in its file, and every jump back would unpack a gzip file from its start."""
    if not isinstance(source.bytes, gzip.GzipFile):
        return source.bytes
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(source.bytes, copy)
    return copy
