"""Gets host memory."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from hpcopt.layout.buffers import ALIGNMENT, format_bytes
from hpcopt.system.resources import free_bytes, peak_bytes

__all__ = ["allocate", "free_bytes", "peak_bytes"]

HUGE_PAGE = 2 << 20


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """Aligned zeros. The pages of a large block take no memory until they are touched."""
    if nbytes < HUGE_PAGE:
        block = np.zeros(nbytes + ALIGNMENT, np.uint8)
        start = -block.ctypes.data % ALIGNMENT
        return block[start : start + nbytes]
    try:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {format_bytes(nbytes)} of host memory") from error
    with suppress(AttributeError, OSError):  # Not every system has transparent huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)
