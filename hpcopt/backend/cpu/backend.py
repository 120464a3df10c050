"""A rank's share of the CPU as a device."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from hpcopt.backend.base import DONE, Backend, Call, Pending
from hpcopt.backend.cpu import memory
from hpcopt.backend.ops import Array
from hpcopt.backend.providers import Candidate, Declined, choose_providers
from hpcopt.backend.reference import ReferenceOps
from hpcopt.backend.workload import Workload
from hpcopt.layout.buffers import BF16

_ONLY_LAUNCH = frozenset(
    ("matmul", "rmsnorm", "head_norm", "rope", "swiglu", "cached_attention", "combine", "copy_block", "gather_rows",
     "scatter_rows", "soft_cap", "add_bias", "rmsnorm_backward", "head_norm_backward",
     "swiglu_backward", "bias_backward")
)  # fmt: skip
"""The operations of a layer in which Python reads and writes no array."""


def _fused(workload: Workload, scratch: Mapping[str, Array]) -> Any:
    # Imported here, so that a broken LLVM costs a warning and not the run.
    from hpcopt.backend.cpu.fused import FusedOps

    return FusedOps(workload, scratch)


def _onednn(workload: Workload, scratch: Mapping[str, Array], fused: Callable[[], Any]) -> object:
    if workload.dtype != BF16:
        raise Declined
    from hpcopt.backend.cpu.onednn import OneDnnOps, open_library

    return OneDnnOps(open_library(), fused(), scratch["cpu.tiles"])


def _capture(fused: Any, calls: Sequence[Call]) -> Call:
    def only_launches(call: Any) -> bool:
        return getattr(call.func, "__self__", None) is fused and call.func.__name__ in _ONLY_LAUNCH

    steps: list[Call] = []
    for recordable, group in groupby(calls, only_launches):
        run = list(group)
        steps += [fused.pool.record(run)] if recordable else run
    return lambda: [step() for step in steps]


class CpuBackend(Backend):
    name = "cpu"
    description = "CPU"
    on_host = True

    def start(self, workload: Workload, scratch: Mapping[str, Array], warn: Callable[[str], None]) -> None:
        threadpool_limits(workload.threads, user_api="blas")  # The reference multiplies through NumPy.
        fused = cache(partial(_fused, workload, scratch))
        candidates: list[Candidate] = [
            ("onednn", partial(_onednn, workload, scratch, fused)),
            ("fused", fused),
            ("reference", ReferenceOps),
        ]
        self.ops, self.providers = choose_providers(self, workload, candidates, warn)
        self.capture = partial(_capture, fused()) if "reference" not in self.providers.values() else None

    def allocate(self, nbytes: int) -> Array:
        return memory.allocate(nbytes)

    def allocate_host(self, nbytes: int) -> NDArray[np.uint8]:
        return memory.allocate(nbytes)

    def upload(self, host: NDArray[Any], out: Array) -> Pending:
        np.copyto(out, host.reshape(out.shape), casting="no")
        return DONE

    def download(self, array: Array, host: NDArray[Any]) -> Pending:
        return self.upload(array, host)

    def copy(self, source: Array, target: Array) -> None:
        self.upload(source, target)

    def synchronize(self) -> None:
        """Every operation has ended when its call returns."""

    def free_bytes(self) -> int | None:
        return memory.free_bytes()

    def peak_bytes(self) -> int:
        return memory.peak_bytes()
