"""Compiles the shipped kernels with NVRTC, for one card and one storage type."""

import hashlib
from importlib.resources import files

from hpcopt.backend.cpu.cache import cached
from hpcopt.backend.cuda.libraries import cupy
from hpcopt.backend.cuda.scratch import CACHE_TILE
from hpcopt.backend.ops import GELU_CUBIC, GELU_LINEAR, NF4_BLOCK, NF4_VALUES
from hpcopt.backend.ops.recurrent import CHUNK, MOST_TAPS, UNIT_EPS
from hpcopt.layout.buffers import PRECISIONS, DType
from hpcopt.layout.codec import INT_BLOCK, TINY_BITS, TOPK_BLOCK
from hpcopt.layout.moments import CUT_BITS, DITHER, MOMENT_BLOCK, NAN_CODE
from hpcopt.system.install import install_command

SUM_WARPS = 8
"""Warps in a block of the column sums."""
CODEC_THREADS = 256

_TYPE_NAMES = {dtype: name for name, dtype in PRECISIONS.items()}


def source(dtype: DType, aligned: bool) -> str:
    """All kernels as one text; `#line` keeps the compiler's messages pointing at the files."""
    constants = {
        "STORAGE": _TYPE_NAMES[dtype],
        "ALIGNED": int(aligned),
        "SUM_WARPS": SUM_WARPS,
        "CACHE_TILE": CACHE_TILE,
        "CODEC_THREADS": CODEC_THREADS,
        "INT_BLOCK": INT_BLOCK,
        "TOPK_BLOCK": TOPK_BLOCK,
        "TINY_BITS": f"{TINY_BITS}u",
        "MOMENT_BLOCK": MOMENT_BLOCK,
        "CUT_BITS": CUT_BITS,
        "NAN_CODE": f"{NAN_CODE}u",
        "DITHER": f"{DITHER}u",
        "GELU_LINEAR": f"{GELU_LINEAR!r}f",
        "GELU_CUBIC": f"{GELU_CUBIC!r}f",
        "CHUNK": CHUNK,
        "MOST_TAPS": MOST_TAPS,
        "UNIT_EPS": f"{UNIT_EPS!r}f",
        "NF4_BLOCK": NF4_BLOCK,
        "NF4_VALUES": ", ".join(f"{value!r}f" for value in NF4_VALUES.tolist()),
    }
    parts = [f"#define {name} {value}" for name, value in constants.items()]
    shipped = {file.name: file for file in (files(__package__) / "kernels").iterdir()}
    for name in ["common.cuh", *sorted(name for name in shipped if name.endswith(".cu"))]:
        text = shipped[name].read_text(encoding="utf-8")
        parts += [f'#line 1 "{name}"', text.replace('#include "common.cuh"', "").replace("#pragma once", "")]
    return "\n".join(parts)


def _target(capability: int) -> tuple[str, bool]:
    """NVRTC's name for the card, and whether it can write the card's machine code rather than PTX."""
    known = cupy.cuda.nvrtc.getSupportedArchs()
    if capability in known:
        return f"sm_{capability}", True
    if capability < min(known):
        raise RuntimeError(f"this NVRTC is too new for sm_{capability}; run {install_command('cuda12')}")
    return f"compute_{max(arch for arch in known if arch < capability)}", False


def compile_source(text: str, capability: int) -> bytes:
    nvrtc = cupy.cuda.nvrtc
    target, native = _target(capability)
    program = nvrtc.createProgram(text, "hpcopt.cu", (), ())
    try:
        nvrtc.compileProgram(program, (f"--gpu-architecture={target}", "--std=c++17"))
        return bytes(nvrtc.getCUBIN(program) if native else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC could not compile the kernels: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def binary(dtype: DType, aligned: bool, capability: int) -> bytes:
    """The compiled kernels, from the cache on disk if it has them."""
    text = source(dtype, aligned)
    key = hashlib.sha256(repr((text, capability, cupy.cuda.nvrtc.getVersion())).encode()).hexdigest()
    return cached(f"cuda-{key[:32]}", lambda: compile_source(text, capability))
