"""How the model lies on the ranks, and what they compute with."""

from typing import Literal

from hpcopt.config.groups.base import COUNT, NOT_NEGATIVE, SettingsGroup, option
from hpcopt.config.option import Need, Resume


# fmt: off
class LayoutConfig(SettingsGroup, group="layout", resume=Resume.LAYOUT):
    tp: int = option(1, "ranks that split each layer", "N", bounds=COUNT, searched=True)
    pp: int = option(1, "pipeline stages; replicas = ranks / (tp x cp x pp)", "N", bounds=COUNT, searched=True)
    cp: int = option(1, "ranks that split the tokens of each micro-batch", "N", bounds=COUNT, searched=True)
    ep: int = option(1, "replicas that split the experts among them", "N", bounds=COUNT, searched=True)
    tp_uneven: bool = option(False, "split the heads unevenly where --tp does not divide")
    sequence_parallel: bool = option(False, "split norms and residuals over the TP group", searched=True)
    zero_stage: int = option(
        0, "what the replicas split: 1 is optimizer state and master weights, 3 also weights and gradients, 0 nothing",
        "1|3", searched=True)
    recompute: int = option(
        0, "keep the input of every Nth layer and recompute the rest; 0 is off, bare is 4", "LAYERS",
        bounds=NOT_NEGATIVE, bare=4, searched=True)
    optimizer_bits: int = option(
        32, "the bits that each of the optimizer's moments is kept in", "32|8", searched=True,
        needs=(Need("a --momentum above 0", lambda s: s.optimizer != "sgd" or s.momentum or s.optimizer_bits == 32),))
    offload_activations: bool = option(
        False, "recompute, with the kept inputs off the device, and run the MLP and the loss in tiles",
        needs=(Need("a --recompute above 0", lambda s: s.recompute or s.is_open("recompute")),), searched=True)
    offload: Literal["none", "optimizer", "params"] = option(
        "none", "keep state off the device; params includes gradients and optimizer state", searched=True)
    offload_dir: str | None = option(
        None, "node-local folder for what is offloaded", "DIR",
        needs=(Need("--offload optimizer or params, or --offload-activations", lambda s: s.offloads),),
        default_text="pinned memory on a GPU; the temporary folder on a CPU", path=True)
    precision: Literal["fp32", "bf16", "fp16"] = option(
        lambda s: "bf16" if s.facts.fast_bf16 else "fp32", "type of weights and activations",
        default_text="bf16 on a GPU or CPU that multiplies it faster, else fp32", resume=Resume.CARRY, planned=True)
    device: Literal["auto", "cpu", "cuda"] = option(
        "auto", "where each rank computes", resume=Resume.JOB, planned=True)
    transport: Literal["auto", "nccl", "mpi"] = option(
        "auto", "what carries arrays between GPUs; auto is NCCL where it can serve", resume=Resume.JOB)
    threads: int = option(
        lambda s: s.facts.cores, "CPU threads a rank", "N", bounds="[1, 4096]",
        default_text="the rank's share of its cores", resume=Resume.JOB)
    target_utilization: float = option(
        0.85, "the share of memory that a plan may fill", "X", bounds="[0.5, 0.95]", resume=Resume.JOB)
    deterministic: bool = option(False, "use only GPU kernels that repeat bit for bit", resume=Resume.CARRY)

    @property
    def zero(self) -> bool:
        return self.zero_stage > 0

    @property
    def offloads(self) -> bool:
        return self.offload != "none" or self.offload_activations
