"""Loads cuDNN and its Python frontend, and knows which of their versions work."""

import importlib
import os
from typing import Any

from hpcopt.backend.cuda.libraries import load_library

OLDEST = 91900
EMPTY_SLOTS_SINCE = 92500
"""Earlier versions can return NaN when an example has no tokens."""


def _check_versions(frontend: str, version: int) -> None:
    name = f"cuDNN {version // 10000}.{version // 100 % 100}.{version % 100}"
    if version < OLDEST:
        raise RuntimeError(f"{name} is too old; install 9.19 or newer")
    # These set an attribute of the reshape operation that came with cuDNN 9.22.
    if version < 92200 and frontend.startswith(("1.23.", "1.24.", "1.25.", "1.26.")):
        raise RuntimeError(
            f"nvidia-cudnn-frontend {frontend} builds no backward graph on {name}; install frontend 1.27"
        )


def load_cudnn() -> Any:
    """The frontend's module, bound to the libraries that CuPy uses."""
    # The frontend and cuDNN open these by name, which finds a wheel's copy only once it is loaded.
    libraries = {name: load_library(name) for name in ("cudart", "nvrtc", "cublas", "cudnn")}
    # Left alone, the frontend takes CUDA 12's runtime wherever it can find one,
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", libraries["cudart"]._name)
    cudnn = importlib.import_module("cudnn")
    # and another cuDNN that a site's module puts on LD_LIBRARY_PATH.
    cudnn._pybind_module._set_dlhandle_cudnn(libraries["cudnn"]._handle)
    _check_versions(cudnn.__version__, cudnn.backend_version())
    return cudnn
