"""The compiled kernels. Numba runs only when the cache lacks them."""

import ctypes
import functools
import hashlib
import json
import os
import struct
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from hpcopt.backend.cpu import target
from hpcopt.backend.cpu.arguments import PARAMETERS
from hpcopt.backend.cpu.cache import cached, stored
from hpcopt.backend.ops import recurrent
from hpcopt.layout import codec

_MOST_SECONDS = 1800
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Kernel:
    def __init__(self, address: int, annotations: list[str]) -> None:
        self.address = address
        self.entry = _Entry(address)
        """Takes the packed arguments, and a task's part, parts and thread. It releases the GIL."""
        formats, self._converters = zip(*(PARAMETERS[name] for name in annotations), strict=True)
        self._pack = struct.Struct("".join(formats)).pack

    def pack(self, *arguments: Any) -> bytes:
        """Holds addresses only: the caller keeps the arrays alive."""
        numbers: list[float] = []
        for convert, argument in zip(self._converters, arguments, strict=True):
            numbers += convert(argument)
        return self._pack(*numbers)


def cache_key() -> str:
    digest = hashlib.sha256(f"{version('numba')} {llvm.llvm_version_info}".encode())
    digest.update(f"{target.TRIPLE} {target.CPU} {target.FEATURE_LIST}".encode())
    here = Path(__file__).parent
    shaping = [here / f"{name}.py" for name in ("arguments", "library", "scratch", "target")]
    shaping += [Path(codec.__file__), Path(recurrent.__file__)]
    for source in (*shaping, *sorted(here.glob("kernels/*.py"))):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _compile() -> bytes:
    """In another process, since Numba would keep 200 MiB that no plan has room for."""
    command = sys.executable, "-Pm", "hpcopt.backend.cpu.kernels.build"
    with tempfile.TemporaryFile() as code, tempfile.TemporaryFile("w+") as log:
        # With a timeout the wait polls, which the watchdog takes for progress.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        failed = subprocess.run(command, stdout=code, stderr=log, env=env, timeout=_MOST_SECONDS).returncode
        code.seek(0)
        log.seek(0)
        if failed:
            raise RuntimeError(f"compiling ended with status {failed}: {log.read()[-1000:].strip()}")
        return code.read()


def is_compiled() -> bool:
    return stored(cache_key()) is not None


@functools.cache
def load() -> dict[str, Kernel]:
    """Every kernel by name. One set serves all precisions and shapes, so nothing compiles later."""
    header, code = cached(cache_key(), _compile).split(b"\n", 1)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    kernels = {
        name: Kernel(engine.get_function_address(f"hpcopt_{name}"), annotations)
        for name, annotations in json.loads(header).items()
    }
    engine.detach()  # The code must outlive every thread, even while Python shuts down.
    return kernels
