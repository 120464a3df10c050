"""Published figures of common GPUs. Those without a source are the commonly quoted ones, and were not checked.

V100 SXM: developer.nvidia.com/programming-tensor-cores-cuda-9-0, and alibabacloud.com/help/doc-detail/190482.htm
A100 SXM, H100, GB200, B300: glennklockwood.com/garden/processors, whose fp32 rates for Blackwell are higher
H100, H100-PCIe, H200, B200, L40S: github.com/stas00/ml-engineering, compute/accelerator
RTX-4090: waredb.com/processor/nvidia-geforce-rtx-4090
A40: hmc-tech.com/gpu/nvidia-a100-vs-nvidia-a40, and technical.city/en/video/A40-PCIe
"""

import re
from dataclasses import dataclass

from hpcopt.errors import InputError

GIB = 2**30


@dataclass(frozen=True)
class Datasheet:
    name: str
    capability: int
    memory: int
    tensor_rate: float
    """Dense 16-bit FLOP/s with fp32 sums."""
    fp32_rate: float
    """FLOP/s without TF32, which an fp32 run does not use."""
    memory_bandwidth: float
    host_bandwidth: float
    """Bytes a second in one direction: PCIe, or NVLink-C2C, which a GB200's two GPUs share."""
    nvlink_bandwidth: float = 0
    """Likewise. Without it, other GPUs are reached over the link to the host."""

    @property
    def has_bf16(self) -> bool:
        return self.capability >= 80

    def peak(self, precision: str) -> float:
        tensor_cores = precision == "fp16" or (precision == "bf16" and self.has_bf16)
        return self.tensor_rate if tensor_cores else self.fp32_rate


_TABLE = (
    Datasheet("V100-16GB", 70, 16 * GIB, 125e12, 15.7e12, 900e9, 16e9, 150e9),
    Datasheet("V100-32GB", 70, 32 * GIB, 125e12, 15.7e12, 900e9, 16e9, 150e9),
    Datasheet("V100-16GB-PCIe", 70, 16 * GIB, 112e12, 14e12, 900e9, 16e9),
    Datasheet("V100-32GB-PCIe", 70, 32 * GIB, 112e12, 14e12, 900e9, 16e9),
    Datasheet("A100-40GB", 80, 40 * GIB, 312e12, 19.5e12, 1555e9, 32e9, 300e9),
    Datasheet("A100-64GB", 80, 64 * GIB, 358e12, 22.4e12, 1638e9, 32e9, 300e9),
    Datasheet("A100-80GB", 80, 80 * GIB, 312e12, 19.5e12, 2039e9, 32e9, 300e9),
    Datasheet("A100-40GB-PCIe", 80, 40 * GIB, 312e12, 19.5e12, 1555e9, 32e9),
    Datasheet("A100-80GB-PCIe", 80, 80 * GIB, 312e12, 19.5e12, 1935e9, 32e9),
    Datasheet("H100", 90, 80 * GIB, 989e12, 67e12, 3350e9, 64e9, 450e9),
    Datasheet("H100-PCIe", 90, 80 * GIB, 756e12, 51e12, 2000e9, 64e9),
    Datasheet("H100-NVL", 90, 94 * GIB, 835e12, 60e12, 3900e9, 64e9),
    Datasheet("H800", 90, 80 * GIB, 989e12, 67e12, 3350e9, 64e9, 200e9),
    Datasheet("H800-PCIe", 90, 80 * GIB, 756e12, 51e12, 2000e9, 64e9),
    Datasheet("H200", 90, 141 * GIB, 989e12, 67e12, 4800e9, 64e9, 450e9),
    Datasheet("H200-NVL", 90, 141 * GIB, 835e12, 60e12, 4800e9, 64e9),
    Datasheet("GH200", 90, 96 * GIB, 989e12, 67e12, 4000e9, 450e9, 450e9),
    Datasheet("GH200-144GB", 90, 144 * GIB, 989e12, 67e12, 4900e9, 450e9, 450e9),
    Datasheet("B200", 100, 180 * GIB, 2250e12, 75e12, 8000e9, 64e9, 900e9),
    Datasheet("GB200", 100, 186 * GIB, 2500e12, 80e12, 8000e9, 225e9, 900e9),
    Datasheet("B300", 103, 288 * 10**9, 2250e12, 75e12, 8000e9, 64e9, 900e9),
    Datasheet("A10", 86, 24 * 10**9, 125e12, 31.2e12, 600e9, 32e9),
    Datasheet("A40", 86, 48 * 10**9, 149.7e12, 37.4e12, 696e9, 32e9),
    Datasheet("L4", 89, 24 * 10**9, 121e12, 30.3e12, 300e9, 32e9),
    Datasheet("L40S", 89, 48 * 10**9, 362e12, 91.6e12, 864e9, 32e9),
    Datasheet("RTX-4090", 89, 24 * GIB, 165.2e12, 82.6e12, 1008e9, 32e9),
    Datasheet("RTX-5090", 120, 32 * GIB, 209.5e12, 104.8e12, 1792e9, 64e9),
)
GPUS = {gpu.name: gpu for gpu in _TABLE}
FALLBACK_GPU = GPUS["A100-80GB-PCIe"]
"""Lends its rates to a GPU that is not in the table. A layout that counted on NVLink would crawl without."""

_AMD = re.compile(r"\b(amd|instinct|radeon|mi[-_ ]?\d{2,3}[ax]?|rx[-_ ]?\d{4})", re.IGNORECASE)
_NOISE = re.compile(r"nvidia|tesla|geforce|rtx|sxm[2-6]?( ac)?|hbm[23]e?")
_WORD = re.compile(r"pcie|nvl|(?:g[bh]|[abhv])[1238]00(?!0)|(\d{2,3})(?:gi?b?|$)|[a-z0-9]+")


def _parts(name: str) -> tuple[set[str], int | None]:
    """The words that name the card, and its gigabytes if they are given."""
    found = list(_WORD.finditer(re.sub(r" (?=gi?b?\b)", "", _NOISE.sub(" ", name.lower()))))
    return {word[0] for word in found if not word[1]}, next((int(word[1]) for word in found if word[1]), None)


def recognise(name: str) -> Datasheet | None:
    """By the name that a driver gives or a user types, in any case and with any punctuation.

    Where a name has two sizes it means the smaller, so that a plan errs toward fitting.
    """
    words, size = _parts(name)
    if "gh200" in words and size in (120, 480):  # Its driver gives the host's memory.
        size = None
    cards = (gpu for gpu in _TABLE if _parts(gpu.name)[0] == words)
    return next((gpu for gpu in cards if size is None or gpu.memory in (size * GIB, size * 10**9)), None)


def refuse_amd(name: str) -> None:
    if _AMD.search(name):
        raise InputError(
            f"--gpu {name} is an AMD card, and those are not supported: hpcopt computes with CUDA or on CPUs.",
            "Name an NVIDIA card, or plan for the CPUs with --device cpu.",
        )


def dense_peak(name: str, precision: str) -> float | None:
    """The FLOP/s by which model FLOP utilisation is divided, if the card is known."""
    gpu = recognise(name)
    return gpu.peak(precision) if gpu else None
