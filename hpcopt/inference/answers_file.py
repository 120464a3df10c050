"""The JSONL file of answers, in the order of the prompts.

While the job is unfinished, a journal lies beside it. Its first line says how the answers are made, and the
others hold answers that wait for an earlier row's.
"""

import json
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hpcopt.errors import HpcoptError, InputError
from hpcopt.inference.prompts import Record
from hpcopt.store.text_file import check_output, replace_text
from hpcopt.system.lock import is_locked_by_another
from hpcopt.system.paths import naming_failure
from hpcopt.system.privacy import closed_bits, restrict

JOURNAL = ".unfinished"
_MARK = "hpcopt generate"
_STALE_LINES = 1000
"""So many lines that the output has too may gather in the journal."""
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
"""JSON allows them, but some readers end a line there."""


@dataclass
class AnswerCounts:
    answers: int = 0
    generated_tokens: int = 0
    cut_off: int = 0
    compared: int = 0
    exact_matches: int = 0
    rewarded: int = 0
    reward_sum: float = 0.0

    def add(self, record: Record) -> None:
        self.answers += 1
        self.generated_tokens += record["tokens"]
        self.cut_off += record["finish_reason"] == "length"
        self.compared += "exact_match" in record
        self.exact_matches += record.get("exact_match", False)
        self.rewarded += record.get("reward") is not None
        self.reward_sum += record.get("reward") or 0.0


def _lines(records: Iterable[Record]) -> bytes:
    text = "".join(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    return text.translate(_LINE_BREAKS).encode(errors="backslashreplace")


def _parse(line: bytes) -> Record:
    """Empty for a line that is cut short, or no object."""
    with suppress(ValueError, RecursionError):
        if line.endswith(b"\n") and isinstance(value := json.loads(line), dict):
            return value
    return {}


def _is_answer(record: Record) -> bool:
    kinds = {"row": int, "tokens": int, "finish_reason": str}
    return all(isinstance(record.get(key), kind) for key, kind in kinds.items())


class AnswersFile:
    def __init__(self, path: Path, resume: bool, sources: Iterable[Path] = ()) -> None:
        """Takes the file, and changes nothing in it yet. It is no more open than the prompts' `sources`."""
        self._path, self.counts = path, AnswerCounts()
        self.waiting: dict[int, Record] = {}
        self._journal = Path(os.path.realpath(path) + JOURNAL)
        self._header: Record = {}
        self._earlier: list[Record] = []
        self._journal_lines = 0
        self._new = not path.exists()
        self._regular = self._new or path.is_file()
        """A pipe or a device is only written to."""
        self._closed = closed_bits(sources, path)
        with naming_failure(f"Cannot write --output {path}", "Choose another place."):
            if self._new:
                path.touch(0o666 & ~self._closed)
            self._file: IO[bytes] = path.open("a+b" if self._regular else "ab")
        try:
            if self._regular:
                self._claim(resume)
        except BaseException:
            self.close()
            raise

    def _claim(self, resume: bool) -> None:
        if is_locked_by_another(self._file):
            self._new = False
            raise InputError(f"Another job is writing {self._path}.", "Choose another --output.")
        check_output(self._journal, "the journal of --output,", _MARK)
        if not self._new and self._journal.exists():
            self._earlier = [*map(_parse, self._journal.read_bytes().splitlines(keepends=True))]
        if not self._file.tell() and len(self._earlier) <= 1:
            self._earlier = []
        elif not self._earlier:
            raise InputError(
                f"--output {self._path} exists already, and cannot be resumed: it has no journal to tell the "
                "model and settings of its answers. A job removes that when it has answered every prompt.",
                "Choose a new name, or delete the file to answer again.",
            )
        elif not resume:
            raise InputError(
                f"--output {self._path} exists already.",
                "Add --resume to answer only the prompts that it lacks, or choose a new name.",
            )

    def begin(self, settings: Record) -> None:
        """Keeps an earlier job's answers, if they were made in the same way."""
        header = _parse(_lines([{"journal of": _MARK, **settings}]))
        for name, value in header.items() if self._earlier else ():
            if (before := self._earlier[0].get(name, value)) != value:  # An earlier release had fewer flags.
                change = "has changed" if isinstance(value, dict) else f"was {before}, and is now {value}"
                raise InputError(
                    f"{self._path} cannot be resumed: {name} {change}.",
                    "Change it back, or choose a new --output.",
                )
        if not self._regular:
            return
        restrict(self._path, self._closed)
        with self._writing():
            self._file.truncate(self._read_back())
            ahead = filter(_is_answer, self._earlier[1:])
            self.waiting = {record["row"]: record for record in ahead if record["row"] > self.counts.answers}
            self._header = header
            self._rewrite_journal()
        self.add([])

    def _read_back(self) -> int:
        """Returns where the last whole answer ends. A kill may have cut the next one short."""
        end = self._file.seek(0)
        for row, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):
                break
            if not _is_answer(record := _parse(line)) or record["row"] != row:
                raise InputError(
                    f"{self._path} cannot be resumed: its line {row:,} is no answer to prompt {row:,} of --data.",
                    "Choose a new --output.",
                )
            self.counts.add(record)
            end += len(line)
        return end

    def add(self, records: list[Record]) -> None:
        self.waiting |= {record["row"]: record for record in records}
        due = []
        while (row := self.counts.answers + 1) in self.waiting:
            due.append(self.waiting.pop(row))
            self.counts.add(due[-1])
        ahead = [record for record in records if record["row"] in self.waiting]
        with self._writing():
            self._file.write(_lines(due))
            self._file.flush()
            if self._regular and ahead:
                with self._journal.open("ab") as journal:
                    journal.write(_lines(ahead))
                self._journal_lines += len(ahead)
            if self._journal_lines > 2 * len(self.waiting) + _STALE_LINES:
                self._rewrite_journal()

    def _rewrite_journal(self) -> None:
        os.fsync(self._file.fileno())
        replace_text(self._journal, _lines([self._header, *self.waiting.values()]).decode(), self._closed)
        self._journal_lines = len(self.waiting)

    def finish(self) -> None:
        if self._regular:
            with self._writing():
                os.fsync(self._file.fileno())
                self._journal.unlink(missing_ok=True)

    def close(self) -> None:
        """A job that answered nothing leaves nothing."""
        with suppress(OSError):
            if self._new and not self.counts.answers and not self.waiting:
                if self._header:
                    self._journal.unlink()
                self._path.resolve().unlink()
        with suppress(OSError):
            self._file.close()

    def _writing(self) -> AbstractContextManager[None]:
        return naming_failure(
            f"Cannot write {self._path}", "Mend that, and go on with --resume.", HpcoptError
        )
