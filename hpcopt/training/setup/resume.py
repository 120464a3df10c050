"""Finds the checkpoint to go on from, and holds the resumed run to what it was."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from hpcopt.comm.group import Group
from hpcopt.config.layers import repeats, with_checkpoint, with_first_attempt, with_parent
from hpcopt.config.rules import check_values
from hpcopt.config.settings import Settings
from hpcopt.data.batches.corpus import RunData
from hpcopt.data.prepare.reuse import describe_change
from hpcopt.errors import DamagedFileError, InputError
from hpcopt.layout.spec import ModelSpec
from hpcopt.plan.output.command import with_plan_file
from hpcopt.store.checkpoint import Checkpoint, checkpoint_path, list_checkpoints, step_of
from hpcopt.store.plan_file import read_plan
from hpcopt.store.run_folder import (
    BEST,
    CHECKPOINTS,
    DAMAGED,
    PLAN,
    PULSE,
    RunFolder,
    final_summary,
    has_diverged,
    has_finished,
    holds_pool,
    holds_run,
    named_by_user,
    origin_of,
    resume_point,
)
from hpcopt.store.start import branch_point
from hpcopt.system.console import Warn
from hpcopt.system.paths import user_path
from hpcopt.system.watchdog import Watchdog


def _named_folder(settings: Settings) -> Path | None:
    if "output_dir" in settings.given or settings.pool:
        return user_path(settings.output_dir)
    if settings.resume == "auto":
        raise InputError("--resume auto needs --output-dir, the folder of the run. Add it.")
    if settings.resume and not settings.branch and Path(settings.resume).parent.name == CHECKPOINTS:
        return user_path(settings.resume).parent.parent
    return None


@contextmanager
def lock_folder(settings: Settings, world: Group) -> Iterator[tuple[Path, RunFolder | None, Watchdog]]:
    """Comes before any look at the folder, so that what is seen there stays true. Rank 0 holds the lock."""
    with ExitStack() as stack:
        with world.agreed():
            check_values(settings)
            folder, named = None, _named_folder(settings)
            if world.rank == 0:
                if named and holds_pool(named):
                    raise InputError(
                        f"{named} holds a pool.", f"Join it with --pool {named}, or use another folder."
                    )
                folder = RunFolder(named) if named else RunFolder.named_after(settings.model)
                stack.callback(folder.close)
        path = world.bcast(folder.path if folder else Path())
        with closing(Watchdog(settings.hang_seconds, path / PULSE, world.rank, world.size)) as watchdog:
            yield path, folder, watchdog


def _same_file(path: Path, other: Path | None) -> bool:
    return other is not None and path.exists() and other.exists() and path.samefile(other)


def _made_the_branch(name: str, origin: Path | None) -> bool:
    """A run folder and its `best` name another checkpoint as that run goes on."""
    path = user_path(name).absolute()
    run = path.parent if path.name == BEST else path
    return origin is not None and (
        origin == path
        or origin.parent.parent == run
        or _same_file(path, origin)
        or _same_file(run, origin.parent.parent)
    )


def _candidates(settings: Settings, folder: Path) -> list[Path]:
    """Newest first. Refuses whatever would overwrite a run."""
    own, origin = list_checkpoints(folder), origin_of(folder)
    if settings.branch:
        if settings.resume not in (None, "auto"):
            raise InputError("--branch and --resume both name a checkpoint.", "Drop one of them.")
        if not holds_run(folder):
            return [branch_point(settings.branch)]
        if not _made_the_branch(settings.branch, origin):
            raise InputError(
                f"{folder} holds a run that did not branch from {settings.branch}, and is never overwritten.",
                "Give the branch an --output-dir of its own.",
            )
        return _candidates(settings.without("branch").restating(resume="auto"), folder)
    named = None if settings.resume in (None, "auto") else named_by_user(user_path(str(settings.resume)))
    if named and named.is_dir():
        raise InputError(f"--resume {named} is a folder.", f"Use --resume auto --output-dir {named}.")
    # The command that made a branch goes on with it, even once the other run has pruned that checkpoint.
    if settings.resume == "auto" or (named and (named.absolute() == origin or _same_file(named, origin))):
        if not own and has_finished(folder):
            raise InputError(
                f"{folder} holds a finished run without checkpoints, which cannot go on with other settings.",
                "Use another --output-dir.",
            )
        starts_afresh = not (own or origin or has_diverged(folder))
        if starts_afresh and any((folder / CHECKPOINTS).glob(f"*{DAMAGED}")):
            raise InputError(
                f"{folder} has only damaged checkpoints, and the run is not started afresh.",
                "Put a whole one back, or use another --output-dir.",
            )
        if origin and not own and not origin.exists():
            raise InputError(
                f"{folder} has no checkpoint yet, and {origin}, from which it branched, is gone.",
                "Put that back, or branch from another into a new --output-dir.",
            )
        return [*own[::-1], *([origin] if origin and origin.exists() else [])]
    if holds_run(folder) and not (named and (not named.exists() or _same_file(named, resume_point(folder)))):
        raise InputError(
            f"{folder} already holds a run, which is never overwritten.",
            "Use another --output-dir, or --resume auto to go on from its newest checkpoint.",
        )
    return [named] if named else []


def finished_unsaved(settings: Settings) -> dict[str, Any] | None:
    """The summary of the run that these settings go on with, if it is complete and its end was not saved."""
    if "output_dir" not in settings.given or not (settings.resume or settings.branch):
        return None
    folder, parent = user_path(settings.output_dir), settings.branch or str(settings.resume)
    if parent != "auto" and not _made_the_branch(parent, origin_of(folder)):
        return None
    summary = final_summary(folder)
    if not (summary and "settings" in summary) or checkpoint_path(folder, summary["steps"]).exists():
        return None
    done = Settings.from_json(summary["settings"])
    unsaved = not any(done.save_interval)
    return summary if unsaved and repeats(with_plan_file(settings), done) else None


def _open(path: Path, world: Group, own: bool, verify: bool) -> Checkpoint:
    with ExitStack() as unless_whole:
        with world.agreed():
            checkpoint = unless_whole.enter_context(closing(Checkpoint(path)))
            if own and checkpoint.state.step != step_of(path):
                raise InputError(
                    f"{path} holds step {checkpoint.state.step}. Give it its own name, or move it away."
                )
            share = list(checkpoint.checksums)[world.rank :: world.size]
            checkpoint.verify(share if verify else (), tokenizer=world.rank == 0)
        unless_whole.pop_all()
    return checkpoint


def find_checkpoint(
    settings: Settings, folder: Path, world: Group, warn: Warn, verify: bool
) -> Checkpoint | None:
    """Without `verify`, damage to its tensors shows only when they are loaded."""
    candidates = world.once(lambda: _candidates(settings, folder))
    newest = settings.resume == "auto" or settings.branch is not None
    for path in candidates:
        try:
            return _open(path, world, newest and path.parent == folder / CHECKPOINTS, verify)
        except DamagedFileError as error:
            if settings.resume != "auto" and len(candidates) == 1:
                raise
            if path == candidates[-1]:
                error.cause = (
                    f"No checkpoint in {folder} is whole, and the run is not started afresh. {error.cause}"
                )
                raise
            warn(f"Passing over step {step_of(path)}: {error.cause}")
    return None


def _as_first_attempt(settings: Settings, folder: Path, ranks: int) -> Settings:
    first = read_plan(folder / PLAN)
    same_ranks = ranks == first.grid.size
    return with_first_attempt(settings, first.settings, diverged=has_diverged(folder), same_ranks=same_ranks)


def as_branch(settings: Settings, folder: Path, checkpoint: Checkpoint, ranks: int) -> Settings | None:
    """The settings of a --branch that has no checkpoint of its own yet. None for any other run."""
    if checkpoint.path.parent == folder / CHECKPOINTS:
        return None
    if not settings.branch:
        first = read_plan(folder / PLAN).settings if (folder / PLAN).exists() else settings
        if not (first.branch and _same_file(Path(first.branch), checkpoint.path)):
            return None
        settings = _as_first_attempt(settings, folder, ranks)
    replicas = checkpoint.state.layout["dp"]
    return with_parent(settings, checkpoint.settings, checkpoint.path, saved_replicas=replicas, ranks=ranks)


def with_earlier_jobs(
    settings: Settings, folder: Path, checkpoint: Checkpoint | None, ranks: int, warn: Warn
) -> Settings:
    """Adds the layer that the checkpoint leaves, or else a job that ended before its first."""
    if checkpoint:
        path, replicas = checkpoint.path, checkpoint.state.layout["dp"]
        diverged = has_diverged(folder) or has_diverged(path.parent.parent)
        return with_checkpoint(
            settings, checkpoint.settings, path, saved_replicas=replicas, ranks=ranks, diverged=diverged
        )
    if not holds_run(folder):
        return settings
    warn(f"{folder} has no checkpoint yet, so its run starts again from step 0.")
    if not (folder / PLAN).exists():
        return settings
    return _as_first_attempt(settings, folder, ranks)


def check_same_model(spec: ModelSpec, name: str, checkpoint: Checkpoint) -> None:
    for field, now, then in spec.differences(checkpoint.spec):
        raise InputError(
            f"--model {name} has {field} {now}, but {checkpoint.path} was trained with {then}.",
            f"Use the model that it came from, {checkpoint.settings.model}.",
        )
    # A full fine-tune keeps nothing of its first weights to compare, so the name must do. A folder may move.
    saved, path = checkpoint.settings, user_path(name)
    before = Path(saved.model)
    if saved.method != "full" or saved.from_scratch or name == saved.model:
        return
    moved = before.is_absolute() and not before.exists()
    if not (moved or (path.exists() and before.exists() and path.samefile(before))):
        raise InputError(
            f"--model is {name}, but {checkpoint.path} was trained from {saved.model}. "
            "Drop the flag to go on, or start a new run in another --output-dir."
        )


def check_may_end(checkpoint: Checkpoint) -> None:
    if checkpoint.steps_past_centre and checkpoint.settings.save_contents == "centre":
        raise InputError(
            f"The run cannot end at step {checkpoint.state.step:,}: {checkpoint.path} holds only a centre "
            "that lacks the last steps.",
            "Raise --max-steps or --epochs, or export that checkpoint as it is.",
        )


def check_same_base(fingerprint: str | None, name: str, checkpoint: Checkpoint) -> None:
    if fingerprint != checkpoint.state.base_fingerprint:
        raise InputError(
            f"The weights of {name} are not those that the adapters in {checkpoint.path} were trained on. "
            f"Give --model the base model as it was then ({checkpoint.settings.model})."
        )


def check_same_data(corpus: RunData, checkpoint: Checkpoint) -> None:
    if corpus.fingerprint != checkpoint.state.data_fingerprint:
        raise InputError(
            describe_change(checkpoint.state.data_sources, corpus.sources, checkpoint.path),
            "Put the data and its tokenizer back as they were, give the run's own tokens.h5 to --data, or go on "
            "with the new data in a --branch.",
        )
