"""The local optimizer and its schedule."""

from math import sqrt
from typing import TYPE_CHECKING, Literal

from hpcopt.config.groups.base import FRACTION, NOT_NEGATIVE, POSITIVE, SettingsGroup, only_with, option
from hpcopt.config.groups.model import TINY, USUAL_RANK
from hpcopt.config.groups.steps import BUILT_IN_STEPS
from hpcopt.config.option import Need, Resume
from hpcopt.integers import ceil_div

if TYPE_CHECKING:
    from hpcopt.config.settings import Settings


def _adamw_rate(s: "Settings") -> float:
    """Wider models need lower rates. At the widths of 8B and 70B models these are the rates in common use."""
    if s.model == TINY:
        return 3e-3
    narrowness = 576 / max(128, s.facts.hidden)  # The rates below were tried at 576.
    if s.method != "full":
        rate = 5e-4 * sqrt(narrowness) * sqrt(min(1.0, USUAL_RANK / s.lora_rank))
        return rate / 5 if s.in_pairs or s.objective == "grpo" else rate
    rate = 3e-4 * min(1.0, 4096 / s.facts.hidden) if s.from_scratch else 1e-4 * narrowness
    return rate / 20 if s.in_pairs else rate * 0.3 if s.objective == "grpo" else rate


def _length(s: "Settings") -> float:
    """Against that of the runs which Muon was tuned on."""
    return max(s.max_steps or 0, BUILT_IN_STEPS) / 450


def _learning_rate(s: "Settings") -> float:
    """Muon's moves a matrix's spectral norm equally far at every width, and less far in a longer run."""
    if s.optimizer == "muon" and s.starts_random:
        rate = 1.2e-2 * sqrt(128 / max(64, s.facts.hidden)) * _length(s) ** -0.25
    else:
        rate = _adamw_rate(s) * (50 if s.optimizer == "sgd" else 1)
    return float(f"{rate:.2g}")


def _momentum(s: "Settings") -> float:
    """A short run cannot afford a long memory."""
    if s.optimizer != "muon":
        return 0.9
    return round(min(0.95, max(0.8, 1 - 0.2 / sqrt(_length(s)))), 2) if s.max_steps else 0.95


_ADAMW, _SGD = only_with("optimizer", "adamw", "muon"), only_with("optimizer", "sgd")
_MOMENTUM = (*_SGD, Need("a --momentum above 0", lambda s: s.momentum > 0 or not (s.dampening or s.nesterov)))


# fmt: off
class OptimizerConfig(SettingsGroup, group="optimizer"):
    optimizer: Literal["adamw", "muon", "sgd"] = option(
        "adamw", "the local optimizer; muon is for the layers' matrices, with AdamW for the rest",
        default_text="muon from scratch, else adamw")
    learning_rate: float = option(
        _learning_rate, "the peak rate", "X", bounds=NOT_NEGATIVE, resume=Resume.LOWER,
        default_text="by the model's width: 1e-4 at 135M and 1.4e-5 at 8B, for adapters 5e-4 and 1.9e-4; less for "
        "dpo, kto and grpo; 50 times that for SGD; from scratch by width and length under Muon, else 3e-4, tiny 3e-3")
    dpo_beta: float = option(
        0.1, "how closely DPO and KTO hold the model to where it began", "X", bounds=POSITIVE,
        needs=only_with("objective", "dpo", "kto"))
    dpo_sft_weight: float = option(
        0.0, "weight of the chosen answers' cross-entropy, which keeps them likely", "X", bounds=NOT_NEGATIVE,
        needs=only_with("objective", "dpo"))
    router_loss_weight: float | None = option(
        None, "weight of the loss that balances experts; 0 is off", "X", bounds=NOT_NEGATIVE,
        default_text="the model's router_aux_loss_coef from scratch, else 0")
    router_z_loss: float = option(
        0.0, "weight of the squared log-sum-exp of the routers' logits; 1e-3 is usual", "X", bounds=NOT_NEGATIVE)
    z_loss: float = option(
        0.0, "weight of the squared log-sum-exp of the head's logits; 1e-4 is usual", "X", bounds=NOT_NEGATIVE,
        needs=only_with("objective", "sft"))
    lr_schedule: Literal["cosine", "linear", "constant", "wsd"] = option(
        "cosine", "how the rate falls after the warm-up; wsd holds it, and lowers it linearly at the end",
        default_text="linear from scratch, else cosine")
    decay_steps: int = option(
        lambda s: ceil_div(s.max_steps or 0, 5), "the last steps, over which wsd lowers the rate", "N",
        bounds=NOT_NEGATIVE, default_text="a fifth of the run", needs=only_with("lr_schedule", "wsd"))
    min_learning_rate: float = option(
        0.0, "the rate that the schedule falls towards", "X", bounds=NOT_NEGATIVE, resume=Resume.LOWER,
        needs=only_with("lr_schedule", "cosine", "linear", "wsd"))
    warmup_steps: int = option(
        lambda s: (s.max_steps or 0) // (500 if s.optimizer == "muon" else 20), "steps over which the rate rises", "N",
        bounds=NOT_NEGATIVE, default_text="5% of the run; 0.2% under Muon")
    weight_decay: float = option(
        lambda s: 1e-4 if s.optimizer == "sgd" else 0.01, "decay of matrices; 1-D tensors have none", "X",
        bounds=NOT_NEGATIVE, default_text="0.01; 0.1 for pre-training; 1e-4 for SGD")
    max_grad_norm: float = option(
        1.0, "clip the whole model's gradient to this norm; 0 is off", "X", bounds=NOT_NEGATIVE)
    adam_beta1: float = option(
        lambda s: 0.8 if s.optimizer == "muon" else 0.9, "decay of AdamW's first moment", "X", bounds=FRACTION,
        needs=_ADAMW, default_text="0.9; 0.8 under Muon; 0.5 or 0.6 for several replicas outside sync")
    adam_beta2: float = option(
        0.999, "decay of AdamW's second moment", "X", bounds=FRACTION, needs=_ADAMW,
        default_text="0.999; 0.95 for pre-training")
    adam_eps: float = option(1e-8, "added to AdamW's denominator", "X", bounds=POSITIVE, needs=_ADAMW)
    momentum: float = option(
        _momentum, "Muon's or SGD's momentum", "X", bounds=FRACTION, needs=only_with("optimizer", "muon", "sgd"),
        default_text="SGD: 0.9; Muon: 0.8 to 0.95 by the run's length, and less outside sync")
    dampening: float = option(0.0, "SGD's dampening", "X", bounds=FRACTION, needs=_MOMENTUM)
    nesterov: bool = option(False, "SGD with Nesterov momentum", needs=_MOMENTUM)
