"""Runs the backend's Python code on the real CuPy without a GPU."""

import ctypes
import struct
from dataclasses import replace
from types import SimpleNamespace

import driverless
import numpy as np

from hpcopt.backend import probes
from hpcopt.backend.cuda import backend as cuda
from hpcopt.backend.cuda import launch, libraries, scratch
from hpcopt.backend.cuda.capture import capture
from hpcopt.backend.ops import Heads
from hpcopt.backend.workload import Workload
from hpcopt.layout.buffers import BF16

cupy = libraries.cupy
backend = cuda.CudaBackend(3)
assert (backend.device, backend.default_precision) == (0, "bf16")
workload = Workload(BF16, 32, 32, 48, Heads(4, 2, 16))
arrays = {part.name: backend.allocate(part.nbytes).reshape(part.shape) for part in scratch.declare(workload)}


def check_launches():
    """CuPy must hand the driver the very bits that the kernels' parameters expect."""
    original, seen = launch.Kernels.launch, []

    def checked(self, name, dtype, grid, threads, starts, *rest, **steps):
        values = *starts, *rest

        def on_launch(blocks, block, stream, parameters):
            places = (ctypes.c_void_p * len(values)).from_address(parameters)
            seen.append((blocks, block, stream, [ctypes.string_at(place, 8) for place in places]))

        driverless.on_launch[0] = on_launch
        original(self, name, dtype, grid, threads, starts, *rest, **steps)
        driverless.on_launch[0] = lambda *_: None
        blocks = (*grid, 1) if isinstance(grid, tuple) else (grid, 1, 1)
        words = [struct.pack("d" if isinstance(value, float) else "q", value) for value in values]
        assert seen.pop() == (blocks, threads, 0, words), name

    launch.Kernels.launch = checked
    kernels, blas = launch.Kernels(BF16, 90), object.__new__(cuda.Cublas)
    blas._call, blas._handle = lambda *_: None, None
    work = arrays[scratch.WORK]
    providers = [cuda.FusedLayers(kernels, work), cuda.FusedUpdates(kernels, work), blas]
    providers += [cuda.FusedExperts(kernels), cuda.FusedRecurrent(kernels)]
    blas.has_grouped = True
    providers.append(cuda.GroupedExperts(replace(workload, experts=12), blas, kernels, work))
    providers.append(cuda.BlockedAttention(workload, kernels, blas, work))
    for name, *_ in probes.GROUPS:
        (provider,) = (each for each in providers if hasattr(each, name))
        for case in probes.cases(name, BF16, workload.heads):
            probes.run(case, provider, backend.to_device)


def check_copies():
    backend.candidates = lambda *_: [("reference", lambda: cuda.ReferenceOps(cupy))]
    backend.start(workload, arrays, print)
    assert libraries.current_stream().ptr == 77
    for count in (0, 3, 9 * 2**20 + 1):
        host = backend.allocate_host(2 * count).view(BF16)
        assert host.shape == (count,) and not host.any()
        host.view(np.uint16)[:] = np.arange(count)
        block = backend.allocate(2 * count + 256)
        array = block[256:].view(BF16).reshape(count, 1)
        backend.upload(host, array).wait()
        assert backend.to_host(array).tobytes() == host.tobytes()
        backend.copy_beside(array, host).wait()
    backend.synchronize()
    assert backend.free_bytes() >= 2**35 and backend.peak_bytes() >= block.nbytes
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)


def check_graphs():
    driverless.calls.clear()
    launch_graph = capture([lambda: backend.copy(*backend.allocate(16).reshape(2, 8))])
    assert driverless.calls == [("streamBeginCapture", 77), ("streamEndCapture", 77), ("graphInstantiate", 5)]
    launch_graph()
    assert driverless.calls[3:] == [("graphLaunch", 6)]


def check_nccl_streams():
    from hpcopt.backend.cuda import nccl

    calls = []
    comm = SimpleNamespace(allReduce=lambda *arguments: calls.append(arguments))
    library = SimpleNamespace(**vars(nccl._library()))
    library.NcclCommunicator, library.get_unique_id = lambda *_: comm, bytes
    library.groupStart = library.groupEnd = lambda: None
    nccl._library = lambda: library
    transport = nccl.NcclTransport(backend, 0, 1, lambda value: value)
    transport.start_all_reduce(backend.allocate(8).view(BF16)).wait()
    assert [call[2:] for call in calls] == [(1, 7, 0, 77), (4, 9, 0, 77)]


check_launches()
check_copies()
check_graphs()
check_nccl_streams()
driverless.finish()
