"""The learning rate of each step."""

import math

from hpcopt.config.settings import OptimizerConfig


def learning_rate(settings: OptimizerConfig, step: int, steps: int) -> float:
    """Steps count from 1. The first and the last one both have a rate above zero."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    if settings.lr_schedule == "constant":
        return settings.learning_rate
    progress = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    left = 1 - progress if settings.lr_schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return settings.learning_rate * left
