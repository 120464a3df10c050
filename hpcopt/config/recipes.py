"""What follows from a run's purpose, and which settings wait for its data."""

from typing import Any

from hpcopt.config.layers import REFITTED, applying
from hpcopt.config.option import Origin
from hpcopt.config.settings import Settings
from hpcopt.errors import InputError

RECIPES: dict[str, dict[str, Any]] = {
    "finetune": {"method": "lora"},
    "pretrain": {"adam_beta2": 0.95, "weight_decay": 0.1, "async_save": True},
}
_FROM_SCRATCH = {"optimizer": "muon", "lr_schedule": "linear"}
"""Weights that AdamW has shaped go on with it."""
_POOL = {"strategy": "diloco", "compress": "int8", "save_contents": "centre"}
_BY_DATA = ("seq_len", "global_batch_size", "epochs", "val_split", "eval_every", "keep_best")


def pretrains(settings: Settings) -> bool:
    return settings.recipe == "pretrain" if settings.recipe else settings.starts_random


def with_recipe(settings: Settings) -> Settings:
    """For a new run. Without --recipe, a run from scratch has pre-training's values as its defaults."""
    if settings.pool:
        settings = settings.layered(Origin.DEFAULT, _POOL)
    if not (settings.recipe or pretrains(settings)):
        return settings
    values = RECIPES[settings.recipe or "pretrain"]
    if settings.starts_random and pretrains(settings) and settings.method in ("full", "auto"):
        values = values | _FROM_SCRATCH
    unsuited = {"weight_decay"} if settings.optimizer == "sgd" else set()
    suited = applying(settings, values.keys() - unsuited - ({"async_save"} if settings.pool else set()))
    origin = Origin.RECIPE if settings.recipe else Origin.DEFAULT
    return settings.layered(origin, {name: values[name] for name in values if name in suited})


def left_to_data(settings: Settings) -> set[str]:
    """What `plan/search/data_defaults.py` sets, or has set, once the data is tokenised."""
    if settings.starts_random and not settings.data:
        return set()
    left = {name for name in _BY_DATA if settings.origin(name) in (Origin.DEFAULT, Origin.RECIPE)}
    if settings.branch:
        return left & REFITTED
    return left - {"epochs"} if "max_steps" in settings.given else left


def check_has_data(settings: Settings) -> None:
    """For a new run. The built-in text is for trying things out, and would only harm a model that has learnt."""
    if not (settings.data or settings.starts_random):
        raise InputError(
            f"There is nothing to train {settings.model} on.", "Name your files or folders with --data."
        )
