"""The real cuDNN compiles every graph for five described cards, and their workspace fits what is declared."""

import functools
import re
from dataclasses import replace

import pytest

from hpcopt.backend.cuda.cudnn_attention import CudnnAttention
from hpcopt.backend.cuda.launch import Kernels
from hpcopt.backend.cuda.scratch import WORK
from hpcopt.backend.ops import Heads
from hpcopt.backend.workload import Workload
from hpcopt.layout.buffers import BF16, FP16
from tests.cuda_host import packages, rig

VERSIONS = {"cudnn-oldest": 91900, "cudnn": 92900}
"""By their folders, as cuda.mk installs them."""
CARDS = 80, 89, 90, 100, 120
WORKLOADS = {
    "qwen": (Workload(BF16, 8192, 1024, 8, Heads(12, 2, 128)), CARDS),
    "window": (Workload(FP16, 1000, 1000, 8, Heads(9, 3, 64), windows=(100,)), CARDS),
    "deterministic": (Workload(BF16, 1024, 1024, 8, Heads(12, 2, 128), deterministic=True), (90, 100)),
    "narrow": (Workload(BF16, 128, 128, 8, Heads(4, 2, 16)), (90, 120)),
    "wide": (Workload(BF16, 8192, 8192, 8, Heads(4, 4, 256), windows=(4096,)), (90,)),
}
QUICK = ("window", 80), ("narrow", 90), ("narrow", 120)
"""One for each kind of backward graph."""
DRIVER = {
    "cuInit": "() { return 100; }",
    "cuGetExportTable": "() { return 1; }",
    "cuDriverGetVersion": "(int* out) { return *out = 13000, 0; }",
    "cuDeviceGetCount": "(int* out) { return *out = 0; }",
    "cuGetErrorString": '(int, const char** out) { return *out = "", 0; }',
    "cuLibraryLoadData": "(long* out) { return *out = 1, 0; }",
    "cuLibraryGetKernel": "(long* out) { return *out = 1, 0; }",
    "cuGetProcAddress": '(const char* name, void** out) { return *out = dlsym(dlopen("libcuda.so.1", 2), name), 0; }',
    "cuGetProcAddress_v2": "(const char* name, void** out) { return cuGetProcAddress(name, out); }",
}


@functools.cache
def driver(cudnn):
    """cuDNN hands what it has compiled to a driver; this one accepts anything."""
    names = set()
    for library in ("libcudnn_graph.so.9", "libcudnn_engines_runtime_compiled.so.9"):
        names |= {
            name.decode() for name in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", (cudnn / library).read_bytes())
        }
    functions = dict.fromkeys(sorted(names - set(DRIVER)), "() { return 0; }") | DRIVER
    declared = "void* dlopen(const char*, int); void* dlsym(void*, const char*);"
    return packages.hollow(
        "libcuda.so.1", declared + "".join(f"int {n}{body}" for n, body in functions.items())
    )


@pytest.mark.parametrize("folder", VERSIONS)
@pytest.mark.parametrize(
    ("name", "capability"),
    [
        pytest.param(name, card, marks=[pytest.mark.long] * ((name, card) not in QUICK))
        for name, (_, cards) in WORKLOADS.items()
        for card in cards
    ],
)
def test_cudnn_builds(name, capability, folder, monkeypatch, record_property):
    monkeypatch.setenv("STANDIN_CAPABILITY", str(capability))
    monkeypatch.setenv("STANDIN_CUDNN", str(VERSIONS[folder]))
    workload, cudnn = WORKLOADS[name][0], packages.FOLDER / folder / "nvidia" / "cudnn" / "lib"
    work = rig.scratch_for(rig.Fenced(), workload)[WORK]
    provider = CudnnAttention(workload, Kernels(workload.dtype, 90), work, capability, [])
    shapes = [replace(provider._shape, slots=slots, window=workload.windows[0]) for slots in provider._sizes]
    needs = packages.cudnn_workspaces("build", capability, shapes, [cudnn, driver(cudnn)])
    record_property("graphs", 2 * len(needs))
    fitting = {
        slots for slots, need in zip(provider._sizes, needs, strict=True) if 0 < need <= provider._room
    }
    assert fitting >= (provider._essential if workload.deterministic else set(provider._sizes)), needs
