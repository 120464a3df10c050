"""How fast the hardware is taken to be, and where each figure comes from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.plan.gpus import FALLBACK_GPU
from hpcopt.plan.hardware import Hardware
from hpcopt.store.bench_file import Benchmark, Link

ASSUMED, DATASHEET, MEASURED, GIVEN = "assumed", "datasheet", "measured", "given"

# All of these are assumptions.
MATMUL_SHARE = 0.75
BANDWIDTH_SHARE = 0.8
"""Of a datasheet's peak."""
_ATTENTION_SHARE = 0.6
"""Of the matmul rate."""
_NETWORK_BESIDE_GPU = 25e9
_CPU_NETWORK = 12.5e9
_NETWORK_LATENCY = 10e-6
_CORE_MATMUL = 60e9
_CORE_BANDWIDTH = 8e9
_NODE_BANDWIDTH = 150e9
_NODE_DISK = 2e9


@dataclass(frozen=True)
class Rates:
    """Of one rank while all ranks work, in FLOP/s and bytes a second."""

    matmul: float
    attention: float
    memory: float
    within: Link
    between: Link
    """Of a whole node."""
    host: float
    """To and from pinned memory."""
    disk: float
    origins: Mapping[str, str]

    def changed(self, origin: str, **rates: Any) -> "Rates":
        """A rate of None stays as it was."""
        known = {name: rate for name, rate in rates.items() if rate is not None}
        return replace(self, **known, origins={**self.origins, **dict.fromkeys(known, origin)})


def network(bandwidth: float) -> Link:
    return Link(_NETWORK_LATENCY, BANDWIDTH_SHARE * bandwidth, BANDWIDTH_SHARE * bandwidth)


def default_rates(hardware: Hardware, settings: Settings) -> Rates:
    origins = dict.fromkeys(("matmul", "attention", "memory", "within", "between", "host", "disk"), ASSUMED)
    disk = _NODE_DISK / hardware.ranks_per_node
    if hardware.device == "cpu":
        memory = min(_CORE_BANDWIDTH * settings.threads, _NODE_BANDWIDTH / hardware.ranks_per_node)
        matmul, within = _CORE_MATMUL * settings.threads, Link(2e-6, 4e9, 1.5e9)
        return Rates(
            matmul, _ATTENTION_SHARE * matmul, memory, within, network(_CPU_NETWORK), memory, disk, origins
        )
    gpu = hardware.gpu or FALLBACK_GPU
    share = BANDWIDTH_SHARE / hardware.ranks_per_gpu
    published = ("matmul", "memory", "within", "host") if hardware.gpu else ()
    matmul = MATMUL_SHARE * gpu.peak(settings.precision) / hardware.ranks_per_gpu
    return Rates(
        matmul=matmul,
        attention=_ATTENTION_SHARE * matmul,
        memory=share * gpu.memory_bandwidth,
        within=Link(5e-6, share * gpu.peer_bandwidth, share * gpu.peer_bandwidth),
        between=network(_NETWORK_BESIDE_GPU * hardware.gpus_per_node),
        host=share * gpu.host_bandwidth,
        disk=disk,
        origins=origins | dict.fromkeys(published, DATASHEET),
    )


def calibrated(rates: Rates, measured: Benchmark, hardware: Hardware, settings: Settings) -> Rates:
    """Of a benchmark on another kind of device, only the network counts."""
    machine = measured.machine
    rates = rates.changed(MEASURED, between=measured.link("between"))
    if machine.device == hardware.device:
        if machine.device == "cpu":
            # Every precision is computed in fp32 there.
            matmul = memory = settings.threads / machine.threads
        else:
            gpu = hardware.gpu or FALLBACK_GPU
            matmul, memory = gpu.peak(settings.precision) / gpu.peak(machine.precision), 1.0
        rates = rates.changed(MEASURED, within=measured.link("within"))
        for name, rate, scale in (
            ("matmul", measured.typical("compute.matmul"), matmul),
            ("attention", measured.typical("compute.attention"), matmul),
            ("memory", measured.typical("compute.memory_bandwidth"), memory),
        ):
            origin = MEASURED if scale == 1 else f"{MEASURED} x {scale:.2g}"
            rates = rates.changed(origin, **{name: rate * scale if rate else None})
    if not any(origin.startswith(MEASURED) for origin in rates.origins.values()):
        raise InputError(
            f"--calibration holds no rate for a plan on {hardware.device}. "
            "Run `hpcopt bench compute comm --output FILE` on the nodes that will train."
        )
    return rates
