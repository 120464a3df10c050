"""Decides how a run ended, and what its user can do next."""

import math
import shlex
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hpcopt.errors import DivergenceError, HpcoptError
from hpcopt.store.checkpoint import Checkpoint, checkpoint_path
from hpcopt.store.run_folder import BEST, behind_best, origin_of
from hpcopt.system.console import format_loss
from hpcopt.training.log.metrics import Totals
from hpcopt.training.loop import Loop
from hpcopt.training.saving.probe import COLLAPSED, NOT_FINITE
from hpcopt.training.setup.session import Session


@dataclass(frozen=True)
class Ending:
    status: Literal["completed", "stopped", "failed"]
    """`completed` means that a finite, final model is saved, unless saving is off."""
    error: HpcoptError | None = None
    """Why it failed."""
    whereabouts: str = ""
    """What is saved, and where."""
    best: str = ""
    """Which model to use, where that may not be the last."""


def finish(session: Session, loop: Loop) -> Ending:
    """Collective. Runs the loop to its end."""
    try:
        loop.run()
        session.engine.raise_read_error()
        if not loop.is_finished:
            return Ending("stopped", whereabouts=_whereabouts(session, loop, completed=False))
        _check_final_model(session, loop)
        whereabouts = _whereabouts(session, loop, completed=True)
        return Ending("completed", whereabouts=whereabouts, best=_best(session, loop))
    except HpcoptError as error:
        diverged = isinstance(error, DivergenceError)
        if not (diverged or error.shared):
            raise
        # A background save holds work from before the failure. Its own failure must not hide that one.
        try:
            loop.saver.wait()
        except HpcoptError as second:
            session.display.warn(str(second))
        failure = DivergenceError(error.cause, _roll_back(session, loop)) if diverged else error
        return Ending("failed", failure)


def _check_final_model(session: Session, loop: Loop) -> None:
    world = session.engine.ranks.world
    updates = loop.step * (session.job.grid.dp_cp_size // session.job.grad_sync_size)
    if world.bcast(loop.totals.skipped) >= updates:
        loop.saver.fallback = None  # A resume would have no step left in which to do better.
        raise DivergenceError("No update was made, since no step had a finite loss and gradient.")
    held_out, excess = loop.has_held_out, loop.saver.probe.excess_loss()
    if excess == COLLAPSED:
        raise DivergenceError("The weights have grown so large that the model's outputs are all alike.")
    if excess != NOT_FINITE or loop.totals.eval_loss is not None:
        check_not_ruined(session, loop.totals, excess or 0.0)
    if held_out and loop.totals.eval_loss is not None:
        return
    cause = f"The {'held-out loss' if held_out else 'loss'} at the end of the run is not finite."
    if excess == NOT_FINITE:
        raise DivergenceError(cause)
    with world.agreed():
        if held_out:
            raise HpcoptError(
                f"{cause} On training data it is finite.",
                f"Check the held-out data, or evaluate with --precision fp32 {_resume_flags(session)}.",
            )


def check_not_ruined(session: Session, totals: Totals, excess: float) -> None:
    """A model that began badly, or one that only knows its training data too well, has not diverged."""
    uniform = math.log(session.job.spec.vocab)
    first, last = session.engine.ranks.world.bcast((totals.first_loss, totals.loss))
    # A reward has any size.
    held_out = None if session.job.settings.objective == "grpo" else totals.eval_loss
    loss = 2 * uniform + excess if held_out is None else held_out
    fits_training_data = not excess and (last or 0.0) <= uniform
    if loss > 2 * max(uniform, first or 0.0) and not fits_training_data:
        kind = "loss" if held_out is None else "held-out loss"
        raise DivergenceError(
            f"The run has diverged: its final {kind} is {loss:,.1f}, where a uniform guess has {uniform:.1f}."
        )


def _resume_flags(session: Session) -> str:
    return f"--resume auto --output-dir {shlex.quote(str(session.path))}"


def _roll_back(session: Session, loop: Loop) -> str:
    settings, path = session.job.settings, loop.saver.roll_back()
    rate = min(settings.learning_rate / 10, settings.without("learning_rate").learning_rate)
    changes = f"--learning-rate {rate:g}"
    if settings.precision == "fp16":
        gpu = session.engine.backend.gpu
        changes += f" --precision {gpu.default_precision if gpu else 'bf16'}"
    start = f"go on from {path}" if path else "start again"
    return f"Lower the rate: add {changes} {_resume_flags(session)} to {start}."


def _best(session: Session, loop: Loop) -> str:
    best, link = loop.saver.evaluations.best, session.path / BEST
    if best is None or not session.folder:
        return ""
    path, keeps = checkpoint_path(session.path, best.step), session.job.settings.keep_best
    linked = behind_best(link) == path
    if best.loss == loop.totals.eval_loss:
        return f"The last step is the best; {link} names it" if linked and best.step == loop.step else ""
    name, value = ("loss", best.loss) if best.reward is None else ("reward", best.reward)
    text = f"The last step is not the best: step {best.step:,} had a held-out {name} of {format_loss(value)}"
    if keeps and path.exists():
        return f"{text}, and is in {link if linked else path}, which export, eval and generate take"
    if (parent := origin_of(session.path)) and not path.exists() and best.step == _step_in(parent):
        return f"{text}, and is the parent's, in {parent}"
    place = f"is in {path}" if path.exists() else "has no checkpoint"
    return f"{text}, and {place}" + ("" if keeps else "; --keep-best always keeps the best")


def _step_in(path: Path) -> int | None:
    with suppress(HpcoptError), closing(Checkpoint(path)) as checkpoint:
        return checkpoint.state.step
    return None


def _whereabouts(session: Session, loop: Loop, completed: bool) -> str:
    saver, settings, resume = loop.saver, session.job.settings, _resume_flags(session)
    if saver.step == loop.step and not loop.unsaved:
        if not completed:
            return f"Go on from step {loop.step:,} with {resume}"
        return f"The {'model' if saver.best_step in (None, loop.step) else 'last step'} is in {saver.path}"
    if any(settings.save_interval):
        return f"No step was done, so nothing was saved. Start again with {resume}"
    folder = shlex.quote(str(session.path))
    if saver.step is None:
        return f"Metrics are in {folder}; no checkpoint was saved (--save-every 0)"
    lost = "the run's end was" if saver.step == loop.step else f"the steps after {saver.step:,} were"
    return (
        f"Metrics are in {folder}; {lost} not saved (--save-every 0). Step {saver.step:,} is in {saver.path}"
    )
