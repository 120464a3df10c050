"""metrics.jsonl and rollouts.jsonl: lines of JSON, in the order of their steps."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcopt.errors import HpcoptError
from hpcopt.system.publish import reporting_failure


class MetricsFile:
    """It has no buffer, so that nothing is left to fail when it is closed."""

    def __init__(self, path: Path, step: int) -> None:
        """Drops the lines after `step`, which a resumed run is about to repeat."""
        self._path = path
        path.touch()
        self._file = path.open("r+b", buffering=0)
        self._last: dict[str, Any] = {}
        self._last_at = end = offset = 0
        with path.open("rb") as lines:
            for text in lines:
                # Other lines stay as they are.
                with suppress(ValueError, KeyError, TypeError, RecursionError):
                    if (line := json.loads(text))["step"] > step:
                        break
                    self._last, self._last_at, end = line, offset, offset + len(text.rstrip(b"\n"))
                offset += len(text)
        self._file.seek(end)
        if end:
            self._file.write(b"\n")
        self._file.truncate()

    def write(self, line: dict[str, Any]) -> None:
        rest = (json.dumps(line, allow_nan=False) + "\n").encode()
        with reporting_failure(self._path):
            self._last, self._last_at = line, self._file.tell()
            while rest:
                rest = rest[self._file.write(rest) :]

    def amend(self, step: int, **figures: Any) -> None:
        """Adds to the last line, if it is that of `step`."""
        if (before := self._last).get("step") == step:
            try:
                self._replace_last(before | figures)
            except HpcoptError:  # On a full disk the shorter line still fits, and its step is not lost.
                self._replace_last(before)
                raise

    def _replace_last(self, line: dict[str, Any]) -> None:
        self._file.seek(self._last_at)
        self.write(line)
        self._file.truncate()

    def flush_to_disk(self) -> None:
        with reporting_failure(self._path):
            os.fsync(self._file.fileno())

    def is_in_place(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        return False

    def put_back(self) -> None:
        """After its removal. A local file can still be read while it is open; one on NFS is lost."""
        removed, self._file = self._file, self._path.open("w+b", buffering=0)
        with suppress(OSError):
            self._path.chmod(os.fstat(removed.fileno()).st_mode)
        with suppress(OSError), removed:
            removed.seek(0)
            shutil.copyfileobj(removed, self._file)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
