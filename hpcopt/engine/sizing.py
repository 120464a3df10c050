"""Turns settings into a job: for a model, a number of ranks, and at last an amount of data."""

from functools import lru_cache
from typing import cast

from hpcopt.config.groups.model import ALL_LINEAR, FUSED_TARGETS, LORA_TARGETS
from hpcopt.config.groups.steps import BUILT_IN_STEPS
from hpcopt.config.rules import check_settings
from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.integers import ceil_div
from hpcopt.layout.grid import Grid, check_grid, stage_layers
from hpcopt.layout.job import Job
from hpcopt.layout.spans import share
from hpcopt.layout.spec import ModelSpec, Shard
from hpcopt.layout.tensors import Tuning
from hpcopt.model.moe.expert_settings import check_ep, check_expert_settings
from hpcopt.strategy.choice import strategy_of, with_strategy_defaults


def make_job(spec: ModelSpec, settings: Settings, ranks: int, node_ranks: int | None = None) -> Job:
    """`settings.device` must be decided. Every node has a multiple of `node_ranks`, by default all ranks."""
    attention = tuple(name for name in spec.targets if name not in LORA_TARGETS[4:])
    models = spec, cast(ModelSpec, settings.facts.teacher or spec)
    settings = settings.knowing(
        max_positions=spec.max_positions,
        hidden=spec.hidden,
        has_experts=spec.mixture is not None,
        attention_targets=attention,
        shares_prompts=settings.samples
        and settings.num_generations > 1
        and all(map(_can_share_prompts, models)),
    )
    check_settings(settings)
    grid = Grid.over(ranks, settings.tp, settings.pp, settings.cp, settings.ep)
    check_grid(spec, grid, settings.tp_uneven)
    check_expert_settings(settings, spec)
    settings = with_strategy_defaults(settings, grid.dp, _on_a_node(settings, grid, node_ranks or ranks))
    sequences = share(settings.global_batch_size, grid.dp, 0).size
    settings = settings.restating(micro_batch_size=min(settings.micro_batch_size, sequences))
    _check_against(settings, spec, grid)
    _check_stages_train(Tuning.of(settings), spec, grid.pp)
    check_ep(job := Job(spec, settings, grid))
    if settings.teacher and job.teacher:
        _check_teacher(job.teacher)
    return job


def _can_share_prompts(spec: ModelSpec) -> bool:
    """A recurrent state is not copied, and LongRoPE turns a prompt by the length of its answer."""
    return not (spec.recurrent_heads or spec.short_positions)


def _check_teacher(job: Job) -> None:
    settings, spec, grid = job.settings, job.spec, job.grid
    try:
        check_grid(spec, grid, settings.tp_uneven)
        check_ep(job)
        _check_length(settings, spec)
        if share(spec.vocab, grid.tp, grid.tp - 1).start >= settings.facts.shared_vocab:
            raise InputError(
                f"Under --tp {grid.tp}, a rank would hold none of its tokens.", "Use a smaller one."
            )
    except InputError as error:
        raise InputError(f"The teacher {settings.teacher} must take this run's layout. {error}") from None


def _on_a_node(settings: Settings, grid: Grid, node_ranks: int) -> int:
    """The replicas of a node, or one where a replica fills whole nodes."""
    size = grid.replica_size
    if settings.sync_group == "node" and node_ranks % size and size % node_ranks:
        raise InputError(
            f"--sync-group node needs whole replicas on a node, but they have {size} ranks and it has {node_ranks}.",
            "Give a number of replicas, or change --tp or --pp.",
        )
    if settings.sync_group == "node" and settings.zero and node_ranks <= size and grid.cp == 1:
        raise InputError("--zero has nothing to share out, since a node holds one replica.", "Drop it.")
    return max(1, node_ranks // size)


@lru_cache(maxsize=1024)
def _check_stages_train(tuning: Tuning, spec: ModelSpec, pp: int) -> None:
    if tuning.method == "full" or pp == 1:
        return
    whole = Shard.of(spec, 1, 0)
    adapted = [
        any(entry.role == "trained" for entry in kind.tensors(whole, tuning, 0)) for kind in spec.kinds
    ]
    for stage, layers in enumerate(stage_layers(spec, pp)):
        if not any(adapted[kind] for kind in spec.kind_of_layer[layers.slice]):
            raise InputError(
                f"Stage {stage} of --pp {pp} has no layer with any of --lora-targets.",
                "Use fewer stages, or --lora-targets all-linear.",
            )


def _check_length(settings: Settings, spec: ModelSpec) -> None:
    if settings.seq_len > spec.max_positions:
        raise InputError(
            f"--seq-len {settings.seq_len} is past the model's max_position_embeddings. "
            f"Use at most {spec.max_positions}, or raise that limit in its config.json."
        )


def _check_against(settings: Settings, spec: ModelSpec, grid: Grid) -> None:
    _check_length(settings, spec)
    if settings.lora_targets != ALL_LINEAR and (
        absent := [name for name in settings.adapted if name not in spec.targets]
    ):
        raise InputError(
            f"--lora-targets names {absent[0]}, which a {spec.family} does not have.",
            f"Use all-linear, or some of {','.join(spec.targets)}.",
        )
    for fused, parts in FUSED_TARGETS.items():
        if fused in spec.modules and 0 < len(set(parts) & set(settings.adapted)) < len(parts):
            raise InputError(
                f"--lora-targets names only some of {', '.join(parts)}, which a {spec.family} stores as one matrix.",
                f"Name {fused}, or none of them.",
            )
    if settings.global_batch_size * settings.sequence_tokens >= 2**31:  # Tokens are numbered in int32.
        raise InputError(
            f"--global-batch-size {settings.global_batch_size} x --seq-len {settings.seq_len} is too many tokens "
            "for a step. Keep their product below 2^31."
        )
    if not strategy_of(settings).lockstep and settings.global_batch_size < grid.dp:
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
        settings = settings.restating(**{"epochs": 1.0} if settings.data else {"max_steps": BUILT_IN_STEPS})
    limits = []
    if settings.max_steps is not None:
        limits.append(settings.max_steps * batch - shortfall)
    if settings.epochs is not None:
        limits.append(max(1, round(settings.epochs * epoch_sequences)))
    steps = ceil_div(min(limits) + shortfall, batch)
    return settings.restating(max_steps=steps), min(limits)
