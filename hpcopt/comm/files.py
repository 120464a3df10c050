"""MPI-IO: every rank writes its own byte ranges of one file."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from hpcopt.comm.group import Group
from hpcopt.comm.mpi import mpi

# Sieving is read-modify-write under a file lock, and some Lustre mounts have no locks.
_HINTS = {"romio_ds_write": "disable", "romio_ds_read": "disable"}


def io_hints() -> Any:
    return mpi().Info.Create(_HINTS)


def _mpi_path(path: Path) -> str:
    """ROMIO reads whatever precedes a colon as the name of a file system driver."""
    return f"ufs:{path}" if ":" in str(path) and mpi().get_vendor()[0] != "Open MPI" else str(path)


class SharedFile:
    """Opening and closing are collective; writes are not. They are contiguous, so MPI locks only on NFS."""

    def __init__(self, group: Group, path: Path) -> None:
        hints = io_hints()
        try:
            self._file = mpi().File.Open(group.comm, _mpi_path(path), mpi().MODE_WRONLY, hints)
        except mpi().Exception as error:
            raise _as_os_error(error) from None
        finally:
            hints.Free()
        self._status = mpi().Status()

    def write(self, offset: int, values: NDArray[Any]) -> None:
        try:
            self._file.Write_at(offset, [values, mpi().BYTE], self._status)
        except mpi().Exception as error:
            raise _as_os_error(error) from None
        if self._status.Get_count(mpi().BYTE) != values.nbytes:
            raise OSError("a write was cut short")

    def close(self) -> None:
        try:
            try:
                self._file.Sync()
            finally:
                self._file.Close()
        except mpi().Exception as error:
            raise _as_os_error(error) from None


def _as_os_error(error: Exception) -> OSError:
    return OSError(str(error).strip().splitlines()[-1].split("): ")[-1])
