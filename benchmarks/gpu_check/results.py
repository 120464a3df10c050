"""The output folder. Its four files are complete after every check; all else lies three folders down."""

import json
import re
import shutil
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hpcopt.errors import InputError

OK, FAILED, SKIPPED, UNFINISHED = "ok", "FAILED", "skipped", "no time"
_LARGEST_ARCHIVED = 256 << 10


@dataclass
class Result:
    name: str
    verdict: str = UNFINISHED
    detail: str = ""
    seconds: float = 0.0
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)


class Results:
    def __init__(self, folder: Path, setup: dict[str, Any], resume: bool) -> None:
        """`setup` is what figures depend on, so a resumed check must have the same."""
        self.folder, self._setup = folder.resolve(), setup
        self.log, self.inputs = self.folder / "log.txt", self.folder / "runs" / "all" / "inputs"
        self._file = self.folder / "results.json"
        self.by_name = self._earlier(resume)
        try:
            self.inputs.mkdir(parents=True, exist_ok=True)
            self.log.touch()
        except OSError as error:
            raise InputError(
                f"Cannot write to {folder} ({error.strerror}).", "Name another --output-dir."
            ) from None

    def _earlier(self, resume: bool) -> dict[str, Result]:
        if not self._file.is_file():
            return {}
        if not resume:
            raise InputError(f"{self.folder} holds results.", "Add --resume, or name another --output-dir.")
        stored = json.loads(self._file.read_text())
        for key, value in self._setup.items():
            if stored["setup"][key] != value:
                raise InputError(
                    f"The results in {self.folder} are for {key} {stored['setup'][key]}, not {value}.",
                    "Name another --output-dir.",
                )
        return {result["name"]: Result(**result) for result in stored["checks"]}

    def folder_of(self, name: str) -> Path:
        return self.folder / "runs" / re.sub(r"\W+", "-", name.lower())

    def begin(self, name: str) -> Result:
        shutil.rmtree(self.folder_of(name), ignore_errors=True)
        with self.log.open("a") as log:
            print(f"\n== {name}", file=log)
        return Result(name)

    def save(self, software: dict[str, str], report: str) -> None:
        checks = [asdict(result) for result in self.by_name.values()]
        partial = self._file.with_suffix(".partial")
        partial.write_text(
            json.dumps({"setup": self._setup, "software": software, "checks": checks}, indent=1)
        )
        partial.replace(self._file)
        (self.folder / "report.txt").write_text(report)
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(self.folder.glob("runs/*/*/*")):
                if path.is_file() and path.stat().st_size <= _LARGEST_ARCHIVED:
                    archive.write(path, path.relative_to(self.folder))
        partial.replace(self.folder / "runs.zip")
