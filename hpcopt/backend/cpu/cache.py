"""Keeps the compiled kernels on disk. A cache that is missing, damaged or read-only costs only time."""

import fcntl
import hashlib
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

LOCK_PATIENCE_SECONDS = 120
_DIGEST_BYTES = hashlib.sha256().digest_size


def _private_temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"hpcopt-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    # The cache holds machine code, so nobody else may have been able to write it.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    return folder


def _roots() -> Iterator[Path]:
    if chosen := os.environ.get("HPCOPT_CACHE_DIR"):
        yield Path(chosen)
    else:
        with suppress(RuntimeError):  # A batch job may have no home.
            yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hpcopt"
    with suppress(OSError):
        yield _private_temporary_folder()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        whole = path.read_bytes()
        digest, content = whole[:_DIGEST_BYTES], whole[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return content
    return None


def _write(path: Path, content: bytes) -> bool:
    """Renames a whole file into place, so that writers need no lock to be safe."""
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
    with suppress(OSError):
        try:
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
            return True
        finally:
            draft.unlink(missing_ok=True)
    return False


def _writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lets one process compile for all. Goes on without the lock where there is none or its holder hangs."""
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context(path.open("a"))
            deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
        yield


def _paths(key: str) -> Iterator[Path]:
    return (root / "kernels" / key / "kernels.bin" for root in _roots())


def stored(key: str) -> bytes | None:
    return next(filter(None, map(_read, _paths(key))), None)


def is_empty() -> bool:
    """Finding the key would load the compiler."""
    return not any(os.path.isdir(root / "kernels") for root in _roots())  # noqa: PTH112 (pathlib may raise)


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returned for this key before, or returns now."""
    if content := stored(key):
        return content
    # A folder may be writable and yet over its quota, so a failed write moves on to the next.
    for path in _paths(key):
        if _writable(path.parent):
            with _locked(path.with_name("lock")):
                if found := _read(path):
                    return found
                if _write(path, content := content or make()):
                    return content
    return content or make()
