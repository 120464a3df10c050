"""One rank's GPU."""

import functools
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.base import Backend, Call, Gpu, Pending
from hpcopt.backend.cuda.blocked_attention import BlockedAttention
from hpcopt.backend.cuda.capture import capture, capture_problem
from hpcopt.backend.cuda.copies import Copier, Copy
from hpcopt.backend.cuda.cublas import Cublas
from hpcopt.backend.cuda.cudnn_attention import CudnnAttention
from hpcopt.backend.cuda.fused_experts import FusedExperts
from hpcopt.backend.cuda.fused_layers import FusedLayers
from hpcopt.backend.cuda.fused_recurrent import FusedRecurrent
from hpcopt.backend.cuda.fused_updates import FusedUpdates
from hpcopt.backend.cuda.grouped import ExpertLoop, GroupedExperts
from hpcopt.backend.cuda.launch import Kernels
from hpcopt.backend.cuda.libraries import address, cupy, current_stream, own_stream
from hpcopt.backend.cuda.scratch import BLOCKED_SLOWDOWN, CUBLAS, STAGING, WORK, cudnn_applies
from hpcopt.backend.graphs import stepping_aside
from hpcopt.backend.ops import Array
from hpcopt.backend.providers import Candidate, Declined, choose_providers
from hpcopt.backend.reference import ReferenceOps
from hpcopt.backend.switches import switched_off
from hpcopt.backend.workload import Workload
from hpcopt.layout.buffers import format_bytes

_POLL_SECONDS = 1e-4


def _shared(factory: Callable[[], Any]) -> Callable[[], Any]:
    """Builds a thing once. A failure is reported once too: later providers that need it decline."""
    built: list[Any] = []

    def get() -> Any:
        if not built:
            built.append(None)
            built[0] = factory()
        if built[0] is None:
            raise Declined
        return built[0]

    return get


class CudaBackend(Backend):
    name = "cuda"
    on_host = False
    gpu: Gpu

    def __init__(self, local_rank: int) -> None:
        super().__init__()
        runtime = cupy.cuda.runtime
        self.device: int = local_rank % runtime.getDeviceCount()
        self._stream: Any = None
        self.use()
        card = runtime.getDeviceProperties(self.device)
        # CuPy may cut the UUID short at a zero byte, and nodes of one kind have the same bus addresses.
        place = f"{platform.node()}/{runtime.deviceGetPCIBusId(self.device)}"
        self.uuid: str = f"{card['uuid'][:16].hex()}@{place}"
        self.capability: int = 10 * card["major"] + card["minor"]
        self.gpu = Gpu(card["name"].decode(), self.uuid, card["totalGlobalMem"], self.capability)
        self.description = f"GPU {self.device}, {self.gpu.name} with {format_bytes(self.gpu.total_bytes)}"
        self.default_precision = self.gpu.default_precision
        self._copier = Copier()
        self._pool = cupy.get_default_memory_pool()
        self._peak = 0

    def use(self) -> None:
        # A new thread starts on GPU 0, and would open a context there.
        cupy.cuda.runtime.setDevice(self.device)
        if self._stream:
            self._stream.use()

    def candidates(self, workload: Workload, scratch: Mapping[str, Array]) -> list[Candidate]:
        """The providers, fastest first."""
        work = scratch[WORK]
        kernels = _shared(functools.partial(Kernels, workload.dtype, self.capability))
        cublas = _shared(functools.partial(Cublas, scratch[CUBLAS]))
        return [
            ("cublas", cublas),
            ("fused", lambda: FusedLayers(kernels(), work)),
            ("fused", lambda: FusedUpdates(kernels(), work)),
            ("fused", lambda: FusedExperts(kernels())),
            ("fused", lambda: FusedRecurrent(kernels())),
            ("grouped", lambda: GroupedExperts(workload, cublas(), kernels(), work)),
            ("cublas", lambda: ExpertLoop(cublas())),
            ("cudnn", lambda: CudnnAttention(workload, kernels(), work, self.capability, self.fallbacks)),
            ("blocked", lambda: BlockedAttention(workload, kernels(), cublas(), work)),
            ("reference", lambda: ReferenceOps(cupy)),
        ]

    def start(self, workload: Workload, scratch: Mapping[str, Array], warn: Callable[[str], None]) -> None:
        self._scratch = scratch  # the providers hold only addresses
        self.synchronize()
        self._stream = own_stream(self.device)
        self.use()
        self._copier = Copier(scratch[STAGING])
        self.ops, self.providers = choose_providers(self, workload, self.candidates(workload, scratch), warn)
        self.fallbacks += list(self._costs(workload))
        self._start_graphs(workload, warn)
        self.peak_bytes()
        self._pool.free_all_blocks()

    def _capture(self, calls: Sequence[Call]) -> Call:
        with self._copier.lock:
            return capture(calls)

    def _start_graphs(self, workload: Workload, warn: Callable[[str], None]) -> None:
        self.capture = None
        if (
            switched_off("graphs") or "reference" in self.providers.values()
        ):  # CuPy's temporaries would not last.
            return
        if problem := capture_problem(self, workload, self._capture):
            warn(stepping_aside(problem))
            self.fallbacks.append(stepping_aside(problem))
        else:
            self.capture = self._capture

    def _costs(self, workload: Workload) -> Iterator[str]:
        """Of the providers that serve against the plan. Each cost is an estimate from the bytes moved.

        The reference widens to fp32 and makes a pass for each arithmetic step: 5 to 10 times a fused kernel's traffic.
        """
        if (
            self.providers["attention"] == "blocked"
            and self.fallbacks
            and cudnn_applies(workload, self.capability)
        ):
            yield f"Attention runs without cuDNN, which by an estimate takes {BLOCKED_SLOWDOWN} times as long."
        if plain := [operation for operation, name in self.providers.items() if name == "reference"]:
            yield (
                f"Plain CuPy (the reference provider) serves {', '.join(plain)}. By an estimate that takes "
                "5 to 10 times as long, allocates memory beyond the plan, and rules out CUDA graphs."
            )

    def allocate(self, nbytes: int) -> Array:
        self.use()
        return cupy.zeros(nbytes, np.uint8)  # CuPy's OutOfMemoryError is a MemoryError

    def allocate_host(self, nbytes: int) -> NDArray[np.uint8]:
        # Not from CuPy's pool of pinned memory, which rounds up to a power of two.
        self.use()
        try:
            memory = cupy.cuda.PinnedMemory(max(nbytes, 1))
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(
                f"{format_bytes(nbytes)} of host memory could not be pinned ({error})"
            ) from error
        host = np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, nbytes)
        host.fill(0)
        return host

    def upload(self, host: NDArray[Any], out: Array) -> Pending:
        self.use()
        return self._copier.in_turn(host, out, upload=True)

    def download(self, array: Array, host: NDArray[Any]) -> Pending:
        self.use()
        return self._copier.in_turn(host, array, upload=False)

    def copy(self, source: Array, target: Array) -> None:
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(
            address(target),
            address(source),
            source.nbytes,
            runtime.memcpyDeviceToDevice,
            current_stream().ptr,
        )

    def copy_beside(self, source: Array, target: Array) -> Pending:
        self.use()
        if isinstance(source, np.ndarray):
            return self._copier.beside(source, target, upload=True)
        return self._copier.beside(target, source, upload=False)

    def wait_polling(self, copy: Pending, poll: Call) -> None:
        while not cast(Copy, copy).done:
            poll()
            time.sleep(_POLL_SECONDS)

    def synchronize(self) -> None:
        # Not the whole card: a transfer on another stream may be waiting for a peer.
        self.use()
        current_stream().synchronize()
        self._copier.synchronize()

    def free_bytes(self) -> int | None:
        return int(cupy.cuda.runtime.memGetInfo()[0] + self._pool.free_bytes())

    def peak_bytes(self) -> int:
        """What CUDA and the libraries keep for themselves is not counted."""
        self._peak = max(self._peak, self._pool.total_bytes())
        return self._peak
