"""The settings that mean something else for a mixture of experts."""

from collections.abc import Iterator

from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.layout.job import Job
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.moe.experts import TARGETS


def check_expert_settings(settings: Settings, spec: ModelSpec) -> None:
    if not spec.mixture:
        given = {
            "--router-loss-weight": settings.router_loss_weight,
            "--router-z-loss": settings.router_z_loss,
        }
        for flag in (flag for flag, value in (given | {"--ep": settings.ep > 1}).items() if value):
            raise InputError(f"{flag} is for experts, and this model has none.", "Drop it.")
        return
    if settings.router_z_loss and spec.mixture.sigmoid:
        raise InputError("--router-z-loss is for softmax routers, and this model's are sigmoids.", "Drop it.")
    adapted = [target for target in TARGETS if spec.mixture.adaptable and target in settings.adapted]
    # PEFT could not load either of these.
    if adapted and len(adapted) < len(TARGETS):
        raise InputError(
            f"--lora-targets names only {' and '.join(adapted)} of an expert's projections.",
            f"Name all of {', '.join(TARGETS)}, or none.",
        )
    if adapted and settings.lora_dropout:
        raise InputError(
            "--lora-dropout does not apply to adapters on experts.",
            f"Drop it, or leave {', '.join(TARGETS)} out of --lora-targets.",
        )


def adapts_experts(settings: Settings, spec: ModelSpec) -> bool:
    return bool(spec.mixture and spec.mixture.adaptable) and TARGETS[0] in settings.adapted


def ep_sizes(job: Job) -> list[int]:
    """The replicas that split the experts must take every step together."""
    grid, experts = job.grid, job.spec.mixture.experts if job.spec.mixture else 1
    together = job.settings.grad_sync_size(grid.dp)
    return [
        ep
        for ep in range(1, together + 1)
        if together % ep == 0 and (ep == 1 or experts % (ep * grid.tp) == 0)
    ]


def check_ep(job: Job) -> None:
    grid, mixture = job.grid, job.spec.mixture
    if mixture and grid.ep > 1 and grid.ep not in (sizes := ep_sizes(job)):
        together = job.settings.grad_sync_size(grid.dp)
        group = "replicas" if together == grid.dp else "replicas of a --sync-group"
        split = f"{mixture.experts} experts" + (f" that --tp {grid.tp} splits" if grid.tp > 1 else "")
        raise InputError(
            f"--ep {grid.ep} must divide both the {group}, which are {together}, and the {split}.",
            f"Sizes that work: {', '.join(map(str, sizes))}."
            if together == grid.dp
            else f"Give --sync-group {grid.ep} or a multiple, or change --ep.",
        )


def describe_experts(job: Job) -> Iterator[str]:
    if not (mixture := job.spec.mixture):
        return
    yield f"a token picks {mixture.top_k} of {mixture.experts} experts, so {job.spec.active_parameters:,} are active"
    if weight := job.router_loss_weight:
        yield f"the balancing loss has weight {weight:g}"
    if twice := job.routed_ahead:
        yield f"for the routers' loss {twice} of {job.micro_batches} micro-batches run forward twice"
    if job.steers_routers:
        yield "the routers' biases follow the experts' load"
    if job.settings.method != "full" and not adapts_experts(job.settings, job.spec):
        remedy = "; --lora-targets all-linear adds them" if mixture.adaptable else ""
        yield f"the experts have no adapters{remedy}"
