"""A pool's files. It needs no lock and no clock, and any listing may be old.

Version N of the ledger is the folder ledger/N. Its successor is drafted inside it, and renamed to ledger/N+1,
which only one job can do. Versions are removed oldest first, so a job that wakes up late has nowhere to draft.
"""

import errno
import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpcopt.errors import DamagedFileError, HpcoptError
from hpcopt.pool.ledger import Json, Ledger, sealed, unsealed
from hpcopt.system.publish import reporting_failure

POOL = "pool"
_LEDGER, _ABOUT = "ledger.json", "about.json"
_VERSIONS_KEPT, _MOST_VERSIONS = 4, 64
_LOST_RACE = (errno.ENOENT, errno.ESTALE, errno.EEXIST, errno.ENOTEMPTY)


class Disk:
    """Every call that the protocol makes, so that a simulation can stand in."""

    listdir, mkdir, rmdir = staticmethod(os.listdir), staticmethod(os.mkdir), staticmethod(os.rmdir)
    rename, unlink, truncate = staticmethod(os.rename), staticmethod(os.unlink), staticmethod(os.truncate)

    def read(self, path: Path) -> bytes:
        return path.read_bytes()

    def write(self, path: Path, content: bytes, offset: int = 0) -> None:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


class PoolFolder:
    """One job's view: `ledger` is the newest version that it has seen."""

    def __init__(self, run: Path, disk: Disk | None = None) -> None:
        self.run, self.disk = run, disk or Disk()
        self.files, self._versions = run / POOL / "files", run / POOL / "ledger"
        self.version, self.ledger, self._content = -1, Ledger(), sealed(Ledger())
        self._has_adopted = self._has_listed = False
        self._last_about: Json = {}

    def _list(self, folder: Path) -> list[str]:
        try:
            return list(self.disk.listdir(folder))
        except OSError as error:
            if error.errno in _LOST_RACE:
                return []
            raise

    def _listed_versions(self) -> list[int]:
        return sorted(int(name) for name in self._list(self._versions) if name.isdecimal())

    def gone(self) -> HpcoptError:
        return HpcoptError(
            f"The pool in {self.run} was removed or replaced while this job worked on it.",
            "Stop a pool's jobs before you move its folder.",
        )

    def _read(self, version: int) -> None:
        content = self.disk.read(path := self._versions / str(version) / _LEDGER)
        try:
            ledger = Ledger.read(content, path)
        except DamagedFileError as error:
            remedy = f"Export the newest checkpoint in {self.run}, and start a new pool from that model."
            raise DamagedFileError(error.cause, remedy) from None
        if self.ledger.identity not in ("", ledger.identity):
            raise self.gone()
        self.ledger, self._content, self.version = ledger, content, version

    def refresh(self, outdated: bool = False) -> bool:
        """Returns whether there was news. A view that is known to be `outdated` need not wait for a new listing."""
        before = self.version
        try:
            listed = self._listed_versions()
            if self._has_listed and not listed:
                raise self.gone()
            self._has_listed = bool(listed)
            if (version := max([before + outdated, *listed])) > before:
                self._read(version)
        except OSError as error:
            if error.errno not in _LOST_RACE:
                raise HpcoptError(
                    f"Cannot read {self._versions}: {error.strerror}.",
                    "Check its permissions and its file system.",
                ) from None
        return self.version > before

    def draft(self) -> Ledger:
        return Ledger.read(self._content, self._versions)

    def commit(self, ledger: Ledger) -> bool:
        """Makes it the successor of this view. NFS may report a rename as failed that took place."""
        token, content = secrets.token_hex(8), sealed(ledger)
        draft = inner = self._versions / str(self.version) / token
        target = self._versions / str(self.version + 1)
        with reporting_failure(self._versions):
            if self.version < 0:
                draft, target = self.files / f"0-{token}", self._versions
                inner = draft / "0"
            try:
                for folder in dict.fromkeys((draft, inner)):
                    self.disk.mkdir(folder)
                self.disk.write(inner / _LEDGER, content)
                self.disk.rename(draft, target)
            except OSError as error:
                if error.errno not in _LOST_RACE:
                    raise
                return False
        self.ledger, self._content, self.version = ledger, content, self.version + 1
        if self.version % _MOST_VERSIONS == 0:  # Signs of life go on while no round does.
            self._remove_old_versions()
        return True

    def open_parcel(self, name: str) -> Path:
        with reporting_failure(self.files / name):
            self.disk.mkdir(self.files / name)
        return self.files / name

    def describe_parcel(self, name: str, about: Json) -> None:
        with reporting_failure(self.files / name):
            self.disk.write(self.files / name / _ABOUT, sealed(about | {"name": name}))

    def about(self, name: str) -> Json | None:
        """None where it cannot be read now."""
        if self._last_about.get("name") == name:  # It is asked for at every step while a sum arrives.
            return self._last_about
        try:
            about = unsealed(self.disk.read(path := self.files / name / _ABOUT), path)
        except OSError:
            return None
        if about["name"] != name:
            raise DamagedFileError(f"{path} is that of {about['name']}.")
        self._last_about = about
        return about

    def adopt(self) -> None:
        """Moves the founder's files into the run folder. Any job may, any number of times."""
        for name in () if self._has_adopted else self.ledger.founded:
            target = self.run / name.partition("/")[2]
            with reporting_failure(target):
                try:
                    self.disk.rename(self.files / name, target)
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ESTALE):
                        raise
        self._has_adopted = bool(self.ledger.founded)

    def _remove_folder(self, path: Path) -> None:
        for name in self.disk.listdir(path):
            try:
                self.disk.unlink(path / name)
            except (IsADirectoryError, PermissionError):
                self._remove_folder(path / name)
            except FileNotFoundError:
                pass
        self.disk.rmdir(path)

    def remove(self, folders: Iterable[Path]) -> None:
        """What cannot go now goes with a later sweep."""
        for path in folders:
            with suppress(OSError):
                self._remove_folder(path)

    def _prune_checkpoints(self) -> None:
        """A later one than the ledger knows may be about to be entered."""
        kept, folder = {saved.step for saved in self.ledger.checkpoints}, self.run / "checkpoints"
        for name in self._list(folder) if kept else ():
            step = int(match[1]) if (match := re.fullmatch(r"step-(\d+)\.h5", name)) else None
            if step is not None and step not in kept and (step < max(kept) or self.ledger.finished):
                with suppress(FileNotFoundError):
                    self.disk.unlink(folder / name)

    def sweep(self) -> None:
        self.adopt()
        with suppress(OSError):
            self.remove(self.files / name for name in self._list(self.files) if self.ledger.is_garbage(name))
            self._prune_checkpoints()
        self._remove_old_versions()

    def _remove_old_versions(self) -> None:
        with suppress(OSError):
            old = [version for version in self._listed_versions() if version <= self.version - _VERSIONS_KEPT]
            if old:
                with suppress(FileNotFoundError):  # A listing that took long may have missed it.
                    self.disk.rmdir(self._versions / str(old[0] - 1))
                for version in range(old[0], old[-1] + 1):
                    self._remove_folder(self._versions / str(version))  # Any failure ends the sweep.
