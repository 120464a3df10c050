"""The cards and the software that the checks run on."""

import os
import platform
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from hpcopt.backend.cuda.detect import find_gpus
from hpcopt.errors import InputError

PACKAGES = (
    *("nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "nvidia-cudnn-frontend", "nvidia-nccl-cu12"),
    *("nvidia-nccl-cu13", "numpy", "numba", "mpi4py", "mpich", "torch", "transformers", "peft"),
)


@dataclass(frozen=True)
class Node:
    card: str
    capability: int
    devices: list[str]
    """The visible cards, as CUDA_VISIBLE_DEVICES names them."""
    versions: dict[str, str]

    @property
    def precision(self) -> str:
        """What training takes by default."""
        return "bf16" if self.capability >= 80 else "fp32"

    def describe(self) -> str:
        software = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{len(self.devices)} x {self.card} (sm_{self.capability}); {software}"


def find_node() -> Node:
    """Opens no CUDA context, which would take memory from the checks."""
    gpus = find_gpus()
    if not (count := gpus.count):
        remedy = gpus.remedy if gpus.has_driver else "Run on a node that has a GPU"
        raise InputError(f"gpu-check needs a GPU, but {gpus.cause}.", f"{remedy}.")
    from hpcopt.backend.cuda.libraries import cupy

    versions = {"python": platform.python_version(), "cupy": cupy.__version__}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    card, chosen = cupy.cuda.runtime.getDeviceProperties(0), os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = chosen.split(",")[:count] if chosen else list(map(str, range(count)))
    return Node(card["name"].decode(), 10 * card["major"] + card["minor"], devices, versions)


def find_mpirun() -> str | None:
    return shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")
