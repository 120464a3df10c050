"""Every setting of a run. Each is a flag and a key of a run file."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from hpcopt.config.durations import seconds_of
from hpcopt.errors import InputError

T = TypeVar("T")

TINY = "tiny"
"""The built-in model."""
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Option:
    """How a setting is documented and bounded."""

    group: str
    help: str
    metavar: str | None = None
    bounds: str | None = None
    """An interval such as ``[0, 1)``."""
    default_text: str | None = None
    """Describes a default that depends on the model or the ranks."""
    bare: Any = None
    """The value of the flag when it is given without one."""


def _setting(default: T, group: str, help: str, metavar: str | None = None, **rest: Any) -> T:
    return dataclasses.field(default=default, metadata={"option": Option(group, help, metavar, **rest)})


COUNT = "[1, inf)"
BATCH = "[1, 16777216]"
NOT_NEGATIVE = "[0, inf)"
POSITIVE = "(0, inf)"
FRACTION = "[0, 1)"
WEIGHT = "(0, 1]"


# fmt: off
@dataclass(frozen=True)
class Settings:
    """Values as the user gave them; `hpcopt.layout.defaults` fills in the ones that depend on others."""

    model: str = _setting(
        "tiny", "model", "a preset, a Hugging Face folder, a config.json or a hub id", "MODEL")
    from_scratch: bool = _setting(False, "model", "start from random weights")
    method: Literal["full", "lora", "qlora", "auto"] = _setting(
        "full", "model", "which weights are trained; auto takes the first of the three that fits")
    lora_rank: int = _setting(16, "model", "rank of the adapters", "N", bounds=COUNT)
    lora_alpha: float = _setting(
        4.0, "model", "adapters are scaled by alpha / rank", "X", bounds=POSITIVE, default_text="rank / 4")
    lora_dropout: float = _setting(0.0, "model", "dropout on the adapters' input", "P", bounds=FRACTION)
    lora_targets: str = _setting(
        "q_proj,k_proj,v_proj,o_proj", "model", "projections that get adapters, or all-linear", "NAMES")

    data: tuple[str, ...] = _setting(
        (), "data", "files, folders or globs to train on", "PATH",
        default_text="the sources of Python's standard library, for the tiny model")
    eval_data: tuple[str, ...] = _setting((), "data", "held-out files, in place of --val-split", "PATH")
    val_split: float = _setting(
        0.02, "data", "share of --data that is held out; 0 is none", "FRACTION", bounds=FRACTION)
    seq_len: int = _setting(
        1024, "data", "tokens a sequence", "N", bounds="[2, inf)",
        default_text="1024 or the model's limit; 128 for tiny")
    no_pack: bool = _setting(False, "data", "one example a sequence")
    text_column: str | None = _setting(None, "data", "the column that holds plain text", "NAME")
    prompt_column: str | None = _setting(None, "data", "the column that holds prompts", "NAME")
    completion_column: str | None = _setting(None, "data", "the column that holds answers", "NAME")
    chat_template: str | None = _setting(
        None, "data", "a Jinja file, a model whose template to use, or none", "FILE|MODEL")

    max_steps: int | None = _setting(
        None, "steps", "length of the run in optimizer steps", "N", bounds="[1, 1000000000]",
        default_text="one epoch; 300 on the built-in text")
    epochs: float | None = _setting(
        None, "steps", "length of the run in passes over the data; with --max-steps the shorter counts", "X",
        bounds="(0, 1000000]")
    global_batch_size: int = _setting(
        16, "steps", "sequences a step, over all replicas", "N", bounds=BATCH,
        default_text="16, or one for each replica if that is more")
    micro_batch_size: int = _setting(
        1, "steps", "sequences that a replica holds at once", "N", bounds=BATCH,
        default_text="about 2,048 tokens' worth; 8,192 on a GPU")
    seed: int = _setting(0, "steps", "seeds weights, shuffles and dropout", "N", bounds="[0, 4294967296)")

    optimizer: Literal["adamw", "sgd"] = _setting("adamw", "optimizer", "the local optimizer")
    learning_rate: float = _setting(
        2e-5, "optimizer", "the peak rate", "X", bounds=NOT_NEGATIVE,
        default_text="AdamW: 2e-5, adapters 2e-4, from scratch 3e-4, tiny 3e-3; SGD: 50 times that")
    lr_schedule: Literal["cosine", "linear", "constant"] = _setting(
        "cosine", "optimizer", "how the rate falls to zero after the warm-up")
    warmup_steps: int = _setting(
        0, "optimizer", "steps over which the rate rises", "N", bounds=NOT_NEGATIVE,
        default_text="5% of the run")
    weight_decay: float = _setting(
        0.01, "optimizer", "decay of matrices; 1-D tensors have none", "X", bounds=NOT_NEGATIVE,
        default_text="0.01; 1e-4 for SGD")
    max_grad_norm: float = _setting(
        1.0, "optimizer", "clip the whole model's gradient to this norm; 0 is off", "X", bounds=NOT_NEGATIVE)
    adam_beta1: float = _setting(
        0.9, "optimizer", "decay of AdamW's first moment", "X", bounds=FRACTION,
        default_text="0.9; 0.6 for several async replicas")
    adam_beta2: float = _setting(0.999, "optimizer", "decay of AdamW's second moment", "X", bounds=FRACTION)
    adam_eps: float = _setting(1e-8, "optimizer", "added to AdamW's denominator", "X", bounds=POSITIVE)
    momentum: float = _setting(0.9, "optimizer", "SGD's momentum", "X", bounds=FRACTION)
    dampening: float = _setting(0.0, "optimizer", "SGD's dampening", "X", bounds=FRACTION)
    nesterov: bool = _setting(False, "optimizer", "SGD with Nesterov momentum")

    tp: int = _setting(1, "layout", "ranks that split each layer", "N", bounds=COUNT)
    pp: int = _setting(1, "layout", "pipeline stages; replicas = ranks / (tp x pp)", "N", bounds=COUNT)
    tp_uneven: bool = _setting(False, "layout", "split whole KV groups unevenly where --tp does not divide")
    sequence_parallel: bool = _setting(False, "layout", "split norms and residuals over the TP group")
    zero: bool = _setting(False, "layout", "split optimizer state and master weights over the replicas")
    recompute: int = _setting(
        0, "layout", "keep the input of every Nth layer and recompute the rest; 0 is off, bare is 4",
        "LAYERS", bounds=NOT_NEGATIVE, bare=4)
    offload: Literal["none", "optimizer", "params"] = _setting(
        "none", "layout", "keep state off the device; params includes gradients and optimizer state")
    offload_dir: str | None = _setting(
        None, "layout", "node-local folder for offloaded state", "DIR",
        default_text="pinned memory on a GPU; the temporary folder on a CPU")
    precision: Literal["fp32", "bf16", "fp16"] = _setting(
        "fp32", "layout", "type of weights and activations", default_text="bf16 on a GPU that has it, else fp32")
    device: Literal["auto", "cpu", "cuda"] = _setting("auto", "layout", "where each rank computes")
    transport: Literal["auto", "nccl", "mpi"] = _setting(
        "auto", "layout", "what carries arrays between GPUs; auto is NCCL where it can serve")
    threads: int = _setting(
        1, "layout", "CPU threads a rank", "N", bounds=COUNT, default_text="the rank's share of its cores")
    target_utilization: float = _setting(
        0.85, "layout", "the share of memory that a plan may fill", "X", bounds="[0.5, 0.95]")
    deterministic: bool = _setting(False, "layout", "use only GPU kernels that repeat bit for bit")

    strategy: Literal["sync", "easgd", "async", "diloco"] = _setting("sync", "strategy", "how replicas agree")
    sync_every: int = _setting(
        1, "strategy", "local steps between exchanges", "N", bounds=COUNT,
        default_text="easgd: 4, or 10 up to 2 replicas; its mean rule: 5 to 50; async: 1; diloco: 5")
    easgd_rule: Literal["paper", "mean"] = _setting("paper", "strategy", "how EASGD moves replicas and centre")
    easgd_beta: float = _setting(0.9, "strategy", "the paper rule's moving rate", "X", bounds=WEIGHT)
    easgd_rho: float = _setting(
        0.1, "strategy", "the mean rule's pull", "X", bounds=WEIGHT,
        default_text="0.2 to 0.02 by the number of replicas")
    max_staleness: int = _setting(
        10, "strategy", "drop a push that is staler than this", "N", bounds=NOT_NEGATIVE,
        default_text="the larger of 10 and twice the replicas")
    staleness_penalty: float = _setting(
        0.9, "strategy", "scales a push once for each unit of unexpected staleness", "X", bounds=WEIGHT)
    expected_staleness: int = _setting(
        0, "strategy", "staleness that is not penalised", "N", bounds=NOT_NEGATIVE,
        default_text="replicas - 1")
    push_weight: float = _setting(
        1.0, "strategy", "scales every push", "X", bounds=POSITIVE, default_text="1 / replicas")
    no_bounded_staleness: bool = _setting(False, "strategy", "never drop a push")
    mixing_ratio: str | None = _setting(
        None, "strategy", "a pull moves this share of the way to the centre, not all of it", "X|auto")
    outer_learning_rate: float = _setting(
        0.5, "strategy", "the rate of DiLoCo's outer Nesterov step", "X", bounds=POSITIVE)
    outer_momentum: float = _setting(0.3, "strategy", "that step's momentum", "X", bounds=FRACTION)

    output_dir: str = _setting(
        "runs", "run", "the run folder", "DIR", default_text="a new folder under runs/")
    save_every: str = _setting(
        "30m", "run", "steps, or a time such as 30m, between checkpoints; 0 saves nothing", "STEPS|TIME")
    keep_checkpoints: int | None = _setting(
        None, "run", "keep only this many of the newest checkpoints", "N", bounds=COUNT, default_text="all")
    save_contents: Literal["all", "centre"] = _setting(
        "all", "run", "centre leaves the replicas' own weights and all optimizer state out of checkpoints")
    stop_after: int | None = _setting(
        None, "run", "save and stop after this step; the schedule stays", "STEP", bounds=COUNT)
    eval_every: int = _setting(
        0, "run", "steps between held-out losses; 0 is at the end alone", "N", bounds=NOT_NEGATIVE,
        default_text="a fifth of the run, and at least 10")
    resume: str | None = _setting(
        None, "run", "a checkpoint to go on from; auto is the newest in the run folder", "auto|FILE")
    plan: str | None = _setting(None, "run", "take the settings from a plan file; flags win", "FILE")
    time_limit: str | None = _setting(
        None, "run", "save and stop in time before this, such as 90m or 12:00:00", "TIME",
        default_text="the Slurm job's")
    hang_timeout: str = _setting(
        "30m", "run", "print stacks and end the job when a rank makes no progress for so long; 0 is off", "TIME")
    profile: bool = _setting(False, "run", "time every operation and collective")
    slowdown: str | None = _setting(
        None, "run", "for benchmarks: make one replica compute so many times slower", "REPLICA:FACTOR")

    given: frozenset[str] = frozenset()
    """The names that the user set, as opposed to defaults."""
    kept: frozenset[str] = frozenset()
    """The names whose values come from the checkpoint that is resumed."""
    # fmt: on

    @classmethod
    def of(cls, **values: Any) -> "Settings":
        return cls(**values, given=frozenset(values))

    def with_defaults(self, **values: Any) -> "Settings":
        """Sets those of `values` that the user left open."""
        settled = self.given | self.kept
        return dataclasses.replace(self, **{k: v for k, v in values.items() if k not in settled})

    def to_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in OPTIONS}
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
        return values | {"given": sorted(self.given)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Settings":
        known: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items() if k in OPTIONS}
        return cls(**known, given=frozenset(values["given"]) & frozenset(OPTIONS))

    @property
    def adapted(self) -> tuple[str, ...]:
        """The projections that get adapters, in the model's order."""
        if self.method == "full":
            return ()
        names = {name.strip() for name in self.lora_targets.split(",")}
        if names == {"all-linear"}:
            return LORA_TARGETS
        if unknown := sorted(names - set(LORA_TARGETS)):
            raise InputError(
                f"--lora-targets names {unknown[0]!r}, which cannot get an adapter. "
                f"Use all-linear, or some of {','.join(LORA_TARGETS)}."
            )
        return tuple(name for name in LORA_TARGETS if name in names)

    @property
    def save_interval(self) -> tuple[int, float]:
        """Steps and seconds between checkpoints; at most one of them is not zero."""
        if re.fullmatch(r"[0-9]{1,18}", self.save_every.strip()):
            return int(self.save_every), 0.0
        if (seconds := seconds_of(self.save_every)) is None:
            raise InputError(
                f"--save-every {self.save_every!r} is neither a number of steps nor a time.",
                "Write it like 100, 90s, 30m or 1h30m.",
            )
        return 0, seconds

    @property
    def slowed(self) -> dict[int, float]:
        """How many times slower a replica computes, for the one that --slowdown names."""
        if self.slowdown is None:
            return {}
        match = re.fullmatch(r"(\d{1,9}):(\d{1,6}(?:\.\d+)?)", self.slowdown.strip())
        if match is None or float(match[2]) < 1:
            raise InputError(
                f"--slowdown is {self.slowdown!r}. Give a replica, counted from 0, and a factor of at least 1, "
                "like 1:3."
            )
        return {int(match[1]): float(match[2])}


OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Settings) if field.metadata
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
