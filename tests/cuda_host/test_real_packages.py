"""What the real NVRTC, CuPy, cuDNN frontend and cuBLAS prototypes can confirm without a GPU."""

import ctypes
import inspect
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cupy
import cupy.cuda.nccl
import pytest

from hpcopt.backend.cuda import cublas
from hpcopt.backend.cuda.cudnn_graphs import Shape
from hpcopt.backend.ops import Heads
from hpcopt.layout.buffers import BF16, FP16, FP32
from tests.cuda_host import packages

TARGETS = {70: (12, packages.FOLDER / "12/nvidia/cuda_nvrtc/lib"), 80: (13, packages.TOOLKIT / "lib")}
TARGETS[90] = TARGETS[80]
SMALL_KERNELS = ["add_column_sums", "add_partials", "combine_doubles", "describe_examples", "move_statistics"]
SMALL_KERNELS += ["pick_experts", "route_backward", "sort_picks", "unpack_topk"]
# Their threads read a value at a time.
SCALAR_KERNELS = [
    "causal_conv",
    "causal_conv_inputs",
    "causal_conv_slopes",
    "delta_step",
    "draw_token",
    "fill_chunks",
]
SCALAR_KERNELS += ["fill_chunks_backward", "gated_norm", "gated_norm_backward", "join_latent", "solve_chunks"]
SCALAR_KERNELS += ["solve_chunks_backward"]


@pytest.fixture(scope="module")
def libraries():
    names = "libcublas.so.13", "libcublasLt.so.13", "libnccl.so.2"
    return packages.TOOLKIT / "lib", *map(packages.hollow, names)


@pytest.fixture(scope="module")
def compiled():
    with ThreadPoolExecutor(2) as pool:
        yield {
            capability: pool.submit(packages.run, "compile_kernels.py", capability, libraries=[folder])
            for capability, (_, folder) in TARGETS.items()
        }


@pytest.mark.parametrize("capability", TARGETS)
def test_every_kernel_compiles(capability, compiled):
    report = json.loads(compiled[capability].result())
    assert report["nvrtc"] == TARGETS[capability][0] and len(report["variants"]) == 6
    for name, variant in report["variants"].items():
        assert not variant["warnings"] and variant["stack"] == 0, name
        assert variant["registers"] * 512 <= 65536, "the largest block would not launch"
        if name.endswith(" aligned"):
            assert variant["narrow"] == sorted(SMALL_KERNELS + SCALAR_KERNELS), name


@pytest.mark.parametrize("release", packages.CUPYS)
def test_cupy_accepts_the_backends_calls(libraries, release):
    assert packages.run("dry_run.py", libraries=libraries, cupy=release) == "done"


@pytest.mark.sweep
@pytest.mark.parametrize("release", packages.CUPYS)
def test_cupy_compiles_the_reference(libraries, release):
    """bfloat16 is new to CuPy, and its cases include all of fp32's code."""
    assert packages.run("reference_on_cupy.py", "bf16", libraries=libraries, cupy=release) == "done"


def offered(owner, name):
    """What the stand-in defines in a module or class, by dotted name."""
    for short, thing in vars(owner).items():
        if short.startswith("_") or short in ("available", "null"):
            continue
        if isinstance(thing, int) or getattr(thing, "__module__", "").startswith("cupy"):
            if not (inspect.isclass(thing) and issubclass(thing, Exception)):
                yield f"{name}.{short}", thing
            if inspect.isclass(thing):
                yield from offered(thing, f"{name}.{short}")


@pytest.mark.parametrize("release", packages.CUPYS)
def test_the_stand_in_has_cupys_signatures(libraries, release):
    """So what runs on the stand-in passes the real functions the right arguments in the right order."""
    modules = cupy.cuda, cupy.cuda.runtime, cupy.cuda.nvrtc, cupy.cuda.nccl
    ours = {name: thing for module in modules for name, thing in offered(module, module.__name__)}
    del ours["cupy.cuda.Function"], ours["cupy.cuda.Graph"]  # only a module, or a capture, makes one
    real = json.loads(packages.run("signatures.py", *ours, libraries=libraries, cupy=release))
    assert len(real) > 40
    for name, thing in ours.items():
        if callable(thing):
            own, theirs = (
                [p for p in each if p != "self"] for each in (inspect.signature(thing).parameters, real[name])
            )
            assert own == theirs, name
        else:
            assert thing == real[name], name


def test_cublas_prototypes_and_constants():
    nvmath = packages.FOLDER / "13" / "nvmath"
    header = (nvmath / "bindings" / "cycublas.pxd").read_text() + (nvmath / "_utils.py").read_text()

    def c_type(parameter):
        if any(mark in parameter for mark in ("*", "[]", "cublasHandle_t", "cudaStream_t")):
            return ctypes.c_void_p
        return {"size_t": ctypes.c_size_t, "long": ctypes.c_longlong}.get(parameter.split()[0], ctypes.c_int)

    def constant(name):
        return int(re.search(rf'\b{name}(?: "\w+")? = ([-(\d]+)', header)[1].replace("(", ""))

    for name, types in cublas.PROTOTYPES.items():
        parameters = re.search(rf" {name.removesuffix('_v2')}\((.*?)\)", header)[1].split(", ")
        assert types == tuple(map(c_type, parameters)), name
    names = {FP32: "CUDA_R_32F", FP16: "CUDA_R_16F", BF16: "CUDA_R_16BF"}
    assert {dtype: constant(name) for dtype, name in names.items()} == cublas.DATA_TYPES
    assert (constant("CUBLAS_OP_N"), constant("CUBLAS_OP_T")) == (False, True)
    assert constant("CUBLAS_COMPUTE_32F") == cublas.COMPUTE_32F
    assert constant("CUBLAS_GEMM_DEFAULT") == cublas.GEMM_DEFAULT
    assert (
        constant("CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION")
        == cublas.DISALLOW_REDUCED_PRECISION_REDUCTION
    )


def test_the_cudnn_frontend_validates_the_graphs():
    cudnn = packages.hollow("libcudnn.so.9", "unsigned long cudnnGetVersion() { return 91900; }")
    for capability in (90, 80):
        shapes = [
            Shape(dtype, Heads(12, 2, 128), 8, 1024, 8192, window, capability == 80, False, False)
            for dtype, window in ((BF16, 0), (FP16, 100))
        ]
        assert packages.cudnn_workspaces("validate", capability, shapes, [cudnn]) == [0, 0]
    with pytest.raises(AssertionError, match="Deterministic algorithm is not supported"):
        packages.cudnn_workspaces("validate", 80, [replace(shapes[0], deterministic=True)], [cudnn])


def test_the_frontend_takes_cupys_runtime_where_cuda_12_is_visible_too():
    cudnn = packages.hollow("libcudnn.so.9", "unsigned long cudnnGetVersion() { return 91900; }")
    others = [packages.hollow(f"lib{name}") for name in ("cudart.so.12", "cublas.so.13", "cublasLt.so.13")]
    loaded = packages.run("cudnn_runtime.py", libraries=(packages.TOOLKIT / "lib", cudnn, *others))
    assert loaded == "['libcudart.so.13']"
