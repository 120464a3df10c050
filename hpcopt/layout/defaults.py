"""Fills in the settings whose defaults depend on the model, the ranks or the data."""

import math
from dataclasses import replace

from hpcopt.config.settings import TINY, Settings
from hpcopt.errors import InputError
from hpcopt.layout.grid import Grid, check_grid
from hpcopt.layout.job import Job
from hpcopt.layout.rules import check_settings
from hpcopt.layout.spans import share
from hpcopt.layout.spec import ModelSpec

BUILT_IN_STEPS = 300
_MICRO_TOKENS = {"cpu": 2048, "cuda": 8192}
_EASGD_BY_REPLICAS = ((2, 0.2, 5), (8, 0.1, 10), (16, 0.05, 20), (math.inf, 0.02, 50))


def make_job(spec: ModelSpec, settings: Settings, ranks: int) -> Job:
    """`settings.device` must be decided."""
    check_settings(settings)
    grid = Grid.over(ranks, settings.tp, settings.pp)
    check_grid(spec, grid, settings.tp_uneven)
    settings = with_strategy(_with_optimizer(_with_batches(settings, spec, grid)), grid.dp)
    _check_against(settings, spec, grid)
    return Job(spec, settings, grid)


def _with_batches(settings: Settings, spec: ModelSpec, grid: Grid) -> Settings:
    settings = settings.with_defaults(
        seq_len=128 if settings.model == TINY else min(1024, spec.max_positions),
        global_batch_size=max(16, grid.dp),
    )
    sequences = share(settings.global_batch_size, grid.dp, 0).size
    # A pipeline idles unless it has several micro-batches for each stage.
    most = min(_MICRO_TOKENS[settings.device] // settings.seq_len, sequences // (2 * grid.pp - 1))
    settings = settings.with_defaults(micro_batch_size=max(1, most))
    return replace(settings, micro_batch_size=min(settings.micro_batch_size, sequences))


def _with_optimizer(settings: Settings) -> Settings:
    if settings.model == TINY:
        rate = 3e-3
    elif settings.method != "full":
        rate = 2e-4
    else:
        rate = 3e-4 if settings.from_scratch else 2e-5
    if settings.optimizer == "sgd":
        rate *= 50
    return settings.with_defaults(learning_rate=rate, lora_alpha=settings.lora_rank / 4)


def with_strategy(settings: Settings, replicas: int) -> Settings:
    """The defaults of the strategy and the local optimizer that hold for any model."""
    if settings.optimizer == "sgd":
        settings = settings.with_defaults(weight_decay=1e-4)
    if settings.strategy == "diloco":
        return settings.with_defaults(sync_every=5)
    if settings.strategy == "easgd":
        rho, period = next((rho, period) for most, rho, period in _EASGD_BY_REPLICAS if replicas <= most)
        if settings.easgd_rule == "paper":
            # Its pull, beta / p an exchange, weakens with more replicas, so its period must not grow.
            period = 10 if replicas <= 2 else 4
        return settings.with_defaults(easgd_rho=rho, sync_every=period)
    if settings.strategy == "async":
        if replicas > 1:
            # Stale pushes add momentum of their own, and on top of 0.9 the centre overshoots.
            settings = settings.with_defaults(adam_beta1=0.6)
        return settings.with_defaults(
            max_staleness=max(10, 2 * replicas), expected_staleness=replicas - 1, push_weight=1 / replicas
        )
    return settings


def _check_against(settings: Settings, spec: ModelSpec, grid: Grid) -> None:
    if settings.seq_len > spec.max_positions:
        raise InputError(
            f"--seq-len {settings.seq_len} is past the model's max_position_embeddings. "
            f"Use at most {spec.max_positions}, or raise that limit in its config.json."
        )
    if settings.global_batch_size * settings.seq_len >= 2**31:  # Tokens are numbered in int32.
        raise InputError(
            f"--global-batch-size {settings.global_batch_size} x --seq-len {settings.seq_len} is too many tokens "
            "for a step. Keep their product below 2^31."
        )
    if settings.strategy != "sync" and settings.global_batch_size < grid.dp:
        raise InputError(
            f"--global-batch-size {settings.global_batch_size} would leave some of the {grid.dp} replicas "
            f"with nothing to learn from under --strategy {settings.strategy}. Use at least {grid.dp}."
        )
    if any(replica >= grid.dp for replica in settings.slowed):
        raise InputError(
            f"--slowdown {settings.slowdown} names a replica that this run lacks. They count from 0 to {grid.dp - 1}."
        )


def with_length(settings: Settings, epoch_sequences: int, shortfall: int = 0) -> tuple[Settings, int]:
    """Settles the number of steps, and returns it with the number of sequences in the whole run.

    `shortfall` is what the steps so far took less than whole batches: a finished run may end on a short one.
    """
    batch = settings.global_batch_size
    if settings.max_steps is None and settings.epochs is None:
        settings = (
            replace(settings, epochs=1.0) if settings.data else replace(settings, max_steps=BUILT_IN_STEPS)
        )
    limits = []
    if settings.max_steps is not None:
        limits.append(settings.max_steps * batch - shortfall)
    if settings.epochs is not None:
        limits.append(max(1, round(settings.epochs * epoch_sequences)))
    steps = -(-(min(limits) + shortfall) // batch)
    settings = settings.with_defaults(warmup_steps=steps // 20, eval_every=max(10, -(-steps // 5)))
    return replace(settings, max_steps=steps), min(limits)
