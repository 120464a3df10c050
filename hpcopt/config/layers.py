"""What a plan file, an adapter and a checkpoint add beneath the user's settings. The callers read the files."""

import math
from collections.abc import Set
from pathlib import Path
from typing import Any

from hpcopt.config.groups.base import flag
from hpcopt.config.groups.model import ALL_LINEAR, RARE_TARGETS, TINY
from hpcopt.config.option import Origin, Resume
from hpcopt.config.settings import ADAPTER_SETTINGS, OPTIONS, Settings
from hpcopt.errors import InputError


def _names(*policies: Resume) -> set[str]:
    return {name for name, option in OPTIONS.items() if option.resume in policies}


_SHAPING = _names(Resume.FIXED, Resume.BY_REPLICAS, Resume.LOWER)
_LENGTH = _names(Resume.LENGTH)
BATCH_SHAPE = {"seq_len", "global_batch_size"}
_STAGE = {name for name, option in OPTIONS.items() if option.group in ("data", "steps", "optimizer")}
_STAGE -= {"objective", "optimizer", "momentum", "dampening", "nesterov"}
"""What a branch may change. The rest decides which tensors a checkpoint holds, and what they mean."""
_BELONGS_TO = {
    "data": {"text_column", "prompt_column", "completion_column", "data_weights"}
    | {"chosen_column", "rejected_column", "ignore_columns", "encoding"},
    "val_split": {"eval_data"},
    "eval_data": {"val_split"},
}
"""A branch that gives the first drops the parent's values of the others."""
REFITTED = {"global_batch_size", "val_split", "eval_every", "keep_best"}
"""Where nobody gave them they suited the parent's data, so a branch on other data chooses them anew."""
_PURPOSE = {"recipe", "method", "objective", "from_scratch", "adapter", "branch"}
_RULE = {"optimizer", "strategy", "easgd_rule", "compress", "overlap"}


def applying(settings: Settings, names: Set[str]) -> set[str]:
    """Those that would not be ignored."""
    return {name for name in names if all(need.holds(settings) for need in OPTIONS[name].needs)}


def planned_names(settings: Settings) -> set[str]:
    """What a plan rests on, whether or not the user gave it."""
    return applying(settings, {name for name, option in OPTIONS.items() if option.planned or option.searched})


def _by_replicas(earlier: Settings) -> set[str]:
    """Those whose defaults follow the number of replicas. The carry rule's period does not."""
    return _names(Resume.BY_REPLICAS) - ({"sync_every"} if earlier.carries else set())


def _by_length(earlier: Settings) -> set[str]:
    """Those whose defaults follow the number of steps."""
    of_muon = {"learning_rate", "momentum"} if earlier.optimizer == "muon" else set()
    return {"warmup_steps", "decay_steps", "eval_every"} | of_muon


def _reopened(settings: Settings, earlier: Settings) -> set[str]:
    """--offload-activations needs recomputation, so a flag for either overrules an earlier layout's other."""
    if "recompute" in settings.given and not settings.recompute:
        return {"offload_activations"}
    return {"recompute"} if settings.offload_activations and not earlier.recompute else set()


def _earlier_defaults(settings: Settings, earlier: Settings) -> dict[str, Any]:
    """What nobody gave for a plan or a first attempt, except where it followed from something that is now changed."""
    changed = {name for name in settings.given if getattr(settings, name) != getattr(earlier, name)}
    leaves_tiny = "model" in changed and TINY in (settings.model.lower(), earlier.model)
    if changed & _PURPOSE or leaves_tiny or earlier.branch:
        return {}
    names = earlier.entries.keys() & (_SHAPING | _names(Resume.CARRY) | {"epochs"})
    if changed & _RULE:
        names -= {name for name in names if OPTIONS[name].group in ("optimizer", "strategy")}
    if "lora_rank" in changed:
        names -= {"lora_alpha"}
    if changed & {"tp", "pp", "cp", "sync_group"}:
        names -= _by_replicas(earlier)
    if settings.given & _LENGTH:
        names -= {"epochs"}
    if changed & (BATCH_SHAPE | _LENGTH):
        names -= _by_length(earlier)
    return earlier.values(names - earlier.given)


def with_plan(settings: Settings, plan: Settings, left_open: Set[str], same_ranks: bool) -> Settings:
    """`left_open` is what the plan could not settle without the data."""
    dropped = {"plan", *left_open}
    if "strategy" in settings.given:
        dropped |= {"zero_stage"} - plan.given
    if "method" in settings.given and settings.method == "full":
        dropped |= set(ADAPTER_SETTINGS)
    if not same_ranks:
        dropped |= _by_replicas(plan) - plan.given
    if plan.max_steps is None or plan.epochs is not None:  # The data has a say in the number of steps.
        dropped |= _by_length(plan) - plan.given
    dropped |= _reopened(settings, plan)
    defaults = {
        name: value for name, value in _earlier_defaults(settings, plan).items() if name not in dropped
    }
    settings = settings.layered(Origin.PLAN, plan.values(plan.given - dropped))
    settings = settings.layered(Origin.CHECKPOINT, defaults)
    return settings.layered(Origin.PLANNER, plan.values(planned_names(plan) - dropped))


def with_adapter_shape(settings: Settings, saved: Settings) -> Settings:
    """`saved` are the settings of the adapter that a new run goes on with. Its method and dropout may change."""
    if settings.from_scratch:
        raise InputError(f"--from-scratch would discard the base of {settings.adapter}.", "Drop it.")
    if "method" in settings.given and settings.method == "full":
        raise InputError(
            f"{settings.adapter} is an adapter, which --method full cannot go on with.",
            "Drop that flag, or name the model that `hpcopt export --merge` makes of it.",
        )
    if settings.method == "auto":
        settings = settings.restating(method=saved.method)
    names = ("method", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets")
    settings = settings.layered(Origin.CHECKPOINT, saved.values(names))
    unnamed = set(RARE_TARGETS if ALL_LINEAR in (settings.lora_targets, saved.lora_targets) else ())
    for name, same in (
        ("lora_rank", settings.lora_rank == saved.lora_rank),
        ("lora_alpha", math.isclose(settings.lora_alpha, saved.lora_alpha)),
        ("lora_targets", set(settings.adapted) - unnamed == set(saved.adapted) - unnamed),
    ):
        if not same:
            raise InputError(
                f"{flag(name)} is {getattr(settings, name)}, but {settings.adapter} has {getattr(saved, name)}.",
                "Drop the flag, or start new adapters on the model that `hpcopt export --merge` makes of it.",
            )
    return settings


def is_same(name: str, settings: Settings, first: Settings) -> bool:
    """A run stores its paths as absolute ones."""
    now, then = getattr(settings, name), getattr(first, name)
    if not (OPTIONS[name].path and now and then):
        return bool(now == then)
    now, then = ([value] if isinstance(value, str) else value for value in (now, then))
    return [Path(path).resolve() for path in now] == [Path(path).resolve() for path in then]


def with_first_attempt(settings: Settings, first: Settings, *, diverged: bool, same_ranks: bool) -> Settings:
    """For a run that ended before its first checkpoint. The same flags or none repeat it; others replace it."""
    describing = (_SHAPING | _names(Resume.MOVE)) - (_names(Resume.LOWER) if diverged else set())
    if named := settings.given & describing:
        named |= settings.given & _LENGTH
        same_names = named == first.given & (describing | _LENGTH)
        if not (same_names and all(is_same(name, settings, first) for name in named)):
            return settings
    defaults = _earlier_defaults(settings.without(*named), first)
    if not named:
        settings = settings.layered(
            Origin.PLAN, first.values(first.given - settings.given - _names(Resume.JOB))
        )
    dropped = set() if same_ranks else {*_by_replicas(first), "precision"}
    if not same_ranks and first.has_centre:  # Each replica needs a sequence.
        dropped |= {"global_batch_size", *_by_length(first)}
    return settings.layered(Origin.CHECKPOINT, {n: v for n, v in defaults.items() if n not in dropped})


def repeats(settings: Settings, done: Settings) -> bool:
    """Whether no flag asks for another run than the one that is `done`."""
    names = settings.given & (_SHAPING | _names(Resume.MOVE, Resume.LENGTH))
    if settings.method == "auto":
        names -= {"method"}
    if done.epochs is not None and (settings.max_steps or 0) > (done.max_steps or 0) and "epochs" in names:
        names -= {"max_steps"}  # The epochs were the shorter.
    return all(is_same(name, settings, done) for name in names)


def _with_groups_that_fit(resumed: Settings, typed: Set[str], ranks: int) -> Settings:
    """An inherited --sync-group, and the ZeRO within it, give way to the ranks that there are."""
    if not (ranks and resumed.has_centre) or resumed.sync_group == "node":
        return resumed
    if "sync_group" not in typed:
        replicas = max(1, ranks // (resumed.tp * resumed.cp * resumed.pp))
        resumed = resumed.restating(sync_group=str(math.gcd(resumed.group_size, replicas)))
    if "zero_stage" not in typed and resumed.group_size == resumed.cp == 1:
        return resumed.without("zero_stage")
    return resumed


def with_checkpoint(
    settings: Settings, saved: Settings, path: Path, *, saved_replicas: int, ranks: int, diverged: bool
) -> Settings:
    """Takes what the user left open, and refuses a change to what shaped the run."""
    if settings.method == "auto":  # It chose once, and the checkpoint holds the outcome.
        settings = settings.restating(method=saved.method)
    for name in sorted(_SHAPING & settings.given):
        now, then = getattr(settings, name), getattr(saved, name)
        if now != then and not (diverged and OPTIONS[name].resume is Resume.LOWER and now < then):
            raise InputError(
                f"{flag(name)} is {now}, but {path} was trained with {then}.",
                "Drop the flag to go on, or change it in a new --output-dir with --branch."
                if name in _STAGE
                else "Drop the flag to go on, or export the run and start a new one from it.",
            )
    names = _SHAPING | _names(Resume.MOVE, Resume.CARRY)
    if settings.pool:  # Its jobs may have any devices.
        names -= {"precision"} - saved.given
    if not settings.given & _LENGTH:
        names |= _LENGTH
    grid = settings.given & {"tp", "pp", "cp"}
    if settings.values(grid) == saved.values(grid) and ranks % (saved.tp * saved.cp * saved.pp) == 0:
        # Another device or replica count wants another micro-batch, unless the user chose it.
        names |= _names(Resume.LAYOUT) - ({"micro_batch_size"} - saved.given) - _reopened(settings, saved)
        if not (saved.offloads and settings.layered(Origin.CHECKPOINT, saved.values(names)).offloads):
            names.remove("offload_dir")
    resumed = settings.layered(Origin.CHECKPOINT, saved.values(names), saved.given)
    resumed = _with_groups_that_fit(resumed, settings.given, ranks).knowing(token_ids=saved.token_rows)
    replica_size = resumed.tp * resumed.cp * resumed.pp
    if ranks and resumed.ep > 1 and "ep" not in settings.given and resumed.sync_group != "node":
        replicas = max(1, ranks // replica_size)
        resumed = resumed.restating(ep=math.gcd(resumed.ep, resumed.grad_sync_size(replicas)))
    if ranks != saved_replicas * replica_size or resumed.sync_group != saved.sync_group:
        return resumed.without(*_by_replicas(saved) - resumed.given)
    return resumed


def with_parent(
    settings: Settings, saved: Settings, path: Path, *, saved_replicas: int, ranks: int
) -> Settings:
    """Like `with_checkpoint`, for the first job of a --branch. `ranks` is 0 where they are not known yet."""
    given = settings.given
    parent = saved.layered(Origin.FLAG, settings.values(given & _STAGE))
    branch = with_checkpoint(
        settings, parent, path, saved_replicas=saved_replicas, ranks=ranks, diverged=False
    )
    dropped = {name for changed in given & _BELONGS_TO.keys() for name in _BELONGS_TO[changed]}
    dropped |= _STAGE - applying(branch, _STAGE)
    if given & {"lr_schedule", *_LENGTH}:
        dropped |= {"decay_steps"} - saved.given
    changed = {name for name in given & _STAGE if not is_same(name, settings, saved)}
    if "data" in changed:
        dropped |= REFITTED - saved.given
    if changed & (BATCH_SHAPE | _LENGTH):
        dropped |= {"eval_every"} - saved.given
    if not ranks or (given | dropped) & BATCH_SHAPE:  # Another layout may now be the best.
        dropped |= _names(Resume.LAYOUT) - saved.given
    return branch.without(*dropped - given).restating(branch=str(path.absolute()))
