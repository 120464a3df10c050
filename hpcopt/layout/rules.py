"""Refuses settings that are out of range, contradict each other, or would be ignored."""

from collections.abc import Callable

from hpcopt.config.settings import OPTIONS, Settings, flag
from hpcopt.errors import InputError

_LARGEST_WHOLE = 10**15
_ASYNC = "max_staleness staleness_penalty expected_staleness push_weight no_bounded_staleness mixing_ratio"

_NEEDS: list[tuple[str, str, Callable[[Settings], bool]]] = [
    (
        "lora_rank lora_alpha lora_dropout lora_targets",
        "--method lora or qlora",
        lambda s: s.method != "full",
    ),
    ("adam_beta1 adam_beta2 adam_eps", "--optimizer adamw", lambda s: s.optimizer == "adamw"),
    ("momentum dampening nesterov", "--optimizer sgd", lambda s: s.optimizer == "sgd"),
    (
        "dampening nesterov",
        "a --momentum above 0",
        lambda s: s.momentum > 0 or not (s.dampening or s.nesterov),
    ),
    ("sync_every", "--strategy easgd, async or diloco", lambda s: s.strategy != "sync"),
    (
        "save_contents",
        "--strategy easgd, async or diloco",
        lambda s: s.strategy != "sync" or s.save_contents == "all",
    ),
    (
        "save_contents keep_checkpoints",
        "a --save-every above 0",
        lambda s: any(s.save_interval),
    ),
    ("outer_learning_rate outer_momentum", "--strategy diloco", lambda s: s.strategy == "diloco"),
    ("easgd_rule easgd_beta easgd_rho", "--strategy easgd", lambda s: s.strategy == "easgd"),
    ("easgd_beta", "--easgd-rule paper", lambda s: s.easgd_rule == "paper"),
    ("easgd_rho", "--easgd-rule mean", lambda s: s.easgd_rule == "mean"),
    (_ASYNC, "--strategy async", lambda s: s.strategy == "async"),
    ("offload_dir", "--offload optimizer or params", lambda s: s.offload != "none"),
]

_CONFLICTS: list[tuple[Callable[[Settings], object], str]] = [
    (
        lambda s: s.nesterov and s.dampening,
        "--nesterov is defined only without --dampening. Drop one of them.",
    ),
    (
        lambda s: s.zero and s.strategy != "sync",
        "--zero needs --strategy sync: under the others each replica has optimizer state of its own, "
        "so there is none to share out. Drop --zero, or use --offload optimizer.",
    ),
    (
        lambda s: s.no_bounded_staleness and "max_staleness" in s.given,
        "--no-bounded-staleness lifts the bound that --max-staleness sets. Drop one of them.",
    ),
    (
        lambda s: s.eval_data and "val_split" in s.given and s.val_split,
        "--eval-data and --val-split both name the held-out data. Drop one of them.",
    ),
    (
        lambda s: (
            s.offload == "optimizer" and s.optimizer == "sgd" and not s.momentum and s.precision == "fp32"
        ),
        "--offload optimizer has nothing to move: fp32 SGD without momentum keeps no state. "
        "Drop it, or use --offload params.",
    ),
]


def check_settings(settings: Settings) -> None:
    for name, option in OPTIONS.items():
        value = getattr(settings, name)
        if option.bounds and value is not None:
            _check_bounds(name, value, option.bounds)
    asked = settings.given - settings.kept
    for names, needed, holds in _NEEDS:
        for name in names.split():
            if name in asked and getattr(settings, name) is not False and not holds(settings):
                raise InputError(f"{flag(name)} would be ignored without {needed}. Use that, or drop it.")
    for applies, message in _CONFLICTS:
        if applies(settings):
            raise InputError(message)
    _ = settings.adapted, settings.save_interval, settings.slowed, mixing_ratio(settings, replicas=1)


def _check_bounds(name: str, value: float, bounds: str) -> None:
    low, high = bounds[1:-1].split(", ")
    above = value >= float(low) if bounds[0] == "[" else value > float(low)
    below = value <= float(high) if bounds[-1] == "]" else value < float(high)
    if above and below and value > _LARGEST_WHOLE and isinstance(value, int):
        raise InputError(f"{flag(name)} is too large.", f"Give at most {_LARGEST_WHOLE:,}.")
    if not (above and below):
        wanted = f"{'at least' if bounds[0] == '[' else 'above'} {low}"
        if high != "inf":
            wanted += f" and {'at most' if bounds[-1] == ']' else 'below'} {high}"
        raise InputError(f"{flag(name)} is {value}. Give a finite number that is {wanted}.")


def mixing_ratio(settings: Settings, replicas: int) -> float:
    """The share of the way to the centre that a pull goes."""
    if settings.mixing_ratio is None:
        return 1.0
    if settings.mixing_ratio == "auto":
        return float(0.1 / replicas**0.5) if replicas > 4 else 1.0
    try:
        ratio = float(settings.mixing_ratio)
    except ValueError:
        raise InputError(
            f"--mixing-ratio is {settings.mixing_ratio!r}. Give auto, or a number above 0 and at most 1."
        ) from None
    _check_bounds("mixing_ratio", ratio, "(0, 1]")
    return ratio
