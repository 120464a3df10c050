"""Published figures of common GPUs. docs/planner.md names their sources."""

import re
from dataclasses import dataclass

from hpcopt.errors import InputError

GIB = 2**30


@dataclass(frozen=True)
class Datasheet:
    name: str
    memory: int
    tensor_rate: float
    """Dense 16-bit FLOP/s with fp32 sums."""
    fp32_rate: float
    """FLOP/s without TF32, which hpcopt does not use."""
    memory_bandwidth: float
    peer_bandwidth: float
    """Bytes a second in one direction to another GPU of the node: NVLink, or else PCIe."""
    host_bandwidth: float
    has_bf16: bool = True

    def peak(self, precision: str) -> float:
        tensor_cores = precision == "fp16" or (precision == "bf16" and self.has_bf16)
        return self.tensor_rate if tensor_cores else self.fp32_rate


_TABLE = (
    Datasheet("V100-16GB", 16 * GIB, 125e12, 15.7e12, 900e9, 150e9, 16e9, has_bf16=False),
    Datasheet("V100-32GB", 32 * GIB, 125e12, 15.7e12, 900e9, 150e9, 16e9, has_bf16=False),
    Datasheet("A100-40GB", 40 * GIB, 312e12, 19.5e12, 1555e9, 300e9, 32e9),
    Datasheet("A100-80GB", 80 * GIB, 312e12, 19.5e12, 2039e9, 300e9, 32e9),
    Datasheet("H100", 80 * GIB, 989e12, 67e12, 3350e9, 450e9, 64e9),
    Datasheet("H100-PCIe", 80 * GIB, 756e12, 51e12, 2000e9, 64e9, 64e9),
    Datasheet("H200", 141 * GIB, 989e12, 67e12, 4800e9, 450e9, 64e9),
    Datasheet("L40S", 48 * 10**9, 362e12, 91.6e12, 864e9, 32e9, 32e9),
    Datasheet("RTX-4090", 24 * GIB, 165.2e12, 82.6e12, 1008e9, 32e9, 32e9),
)
GPUS = {gpu.name: gpu for gpu in _TABLE}
FALLBACK_GPU = GPUS["A100-80GB"]
"""Lends its rates to a GPU that is not in the table."""

# Where a name has two sizes it means the smaller, so that a plan errs toward fitting.
_SHORT_NAMES = {"v100": "V100-16GB", "a100": "A100-40GB", "4090": "RTX-4090", "h10080": "H100"}


def _squeezed(name: str) -> str:
    squeezed = re.sub(r"nvidia|tesla|geforce|sxm[2-5]?|hbm3e?|gi?b?$|[^a-z0-9]", "", name.lower())
    return squeezed.removesuffix("gb")


def find_gpu(name: str) -> Datasheet:
    """By the name that a user types, in any case and with any punctuation."""
    known = {_squeezed(gpu.name): gpu.name for gpu in _TABLE} | _SHORT_NAMES
    if _squeezed(name) not in known:
        raise InputError(
            f"--gpu {name} is not in the table: {', '.join(GPUS)}. "
            "For another, give --gpu-memory, and --calibration for its speed."
        )
    return GPUS[known[_squeezed(name)]]


def recognise(name: str) -> Datasheet | None:
    """The entry for a card as the driver names it, such as `NVIDIA A100-SXM4-80GB`."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    if words & {"mig", "nvl", "laptop"}:
        return None
    matches = [gpu for gpu in _TABLE if words >= set(gpu.name.lower().split("-"))]
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def dense_peak(name: str, precision: str) -> float | None:
    """The FLOP/s by which model FLOP utilisation is divided, if the card is known."""
    gpu = recognise(name)
    return gpu.peak(precision) if gpu else None
