"""A training run from its settings to its summary."""

import time
from contextlib import suppress
from typing import Any

from hpcopt.comm.group import Group
from hpcopt.config.rules import check_values
from hpcopt.config.settings import Settings
from hpcopt.errors import HpcoptError
from hpcopt.plan.output.command import with_plan_file
from hpcopt.store import snapshot
from hpcopt.store.run_folder import holds_run
from hpcopt.system import signals
from hpcopt.system.console import Display, OnStep
from hpcopt.training.ending import Ending, finish
from hpcopt.training.log.profile import Profile, describe_profile
from hpcopt.training.log.summary import describe_summary, summarise
from hpcopt.training.loggers.processes import check_loggers
from hpcopt.training.loop import Loop
from hpcopt.training.pool.run import train_in_pool
from hpcopt.training.saving.best import check_held_out, warn_if_idle
from hpcopt.training.saving.deadline import Deadline, seconds_left, seconds_left_now
from hpcopt.training.setup.resume import finished_unsaved
from hpcopt.training.setup.session import Session, open_session
from hpcopt.training.setup.space import check_space


def train(
    settings: Settings,
    world: Group,
    quiet: bool = False,
    started: float | None = None,
    on_step: OnStep | None = None,
) -> dict[str, Any]:
    """Collective. Returns the summary on every rank. The time limit counts from `started`, a monotonic time."""
    started = time.monotonic() if started is None else started
    display = Display(world.rank == 0 and not quiet, on_step if world.rank == 0 else None)
    with world.agreed():
        check_values(settings)
        if world.rank == 0:
            check_loggers(settings)
        # A plan or a checkpoint may still bring held-out files.
        earlier = (settings.plan, settings.resume, settings.branch)
        check_held_out(settings, any((settings.val_split, settings.eval_data, *earlier)))
    if world.once(lambda: with_plan_file(settings).pool):
        return train_in_pool(settings, world, display, started)
    if summary := world.once(lambda: finished_unsaved(settings)):
        display.say(
            f"The run in {settings.output_dir} is complete at step {summary['steps']:,}; it saved no model "
            "(--save-every 0)"
        )
        return summary
    with signals.from_the_start(), open_session(settings, world, display) as session:
        with signals.while_training():
            summary, error = _run(session, started)
        session.engine.close()
        session.engine.ranks.free()
    if error:
        error.shared = True
        raise error
    return summary


def _run(session: Session, started: float) -> tuple[dict[str, Any], HpcoptError | None]:
    world, job, display, step = session.engine.ranks.world, session.job, session.display, session.first_step
    size = snapshot.checkpoint_bytes(job) if any(job.settings.save_interval) else 0
    with world.agreed():
        check_held_out(job.settings, len(session.corpus.held_out) > 0)
        warn_if_idle(job.settings, display.warn)
        if folder := session.folder:
            check_space(folder, job.settings, step, size, session.plan_figures["step_s"], display.warn)
    session.write_plan()
    with world.agreed():
        if folder:
            if job.settings.branch and session.resumed and not holds_run(folder.path):
                folder.record_origin(session.resumed.path)
            folder.begin(step)
            if job.settings.samples:
                folder.begin_rollouts(step, session.corpus.paths)
    left = world.once(lambda: seconds_left(job.settings.time_limit, time.monotonic() - started, display.warn))
    profile = Profile(session.engine) if job.settings.profile else None
    deadline = Deadline(left, size, ask_again=lambda: seconds_left_now(job.settings.time_limit, started))
    status = "failed"
    loop = Loop(session, deadline)
    try:
        ending = finish(session, loop)
        summary, status = _write_summary(session, ending, loop, profile), ending.status
    finally:
        loop.saver.close()
        loop.loggers.close(status, deadline.seconds_to_spare)
    if not ending.error:
        lines = describe_summary(summary, time.monotonic() - started, loop.totals_before, display.warn)
        for line in filter(None, (*lines, ending.whereabouts, ending.best)):
            display.say(line)
    return summary, ending.error


def _write_summary(session: Session, ending: Ending, loop: Loop, profile: Profile | None) -> dict[str, Any]:
    best = loop.saver.evaluations.best
    summary = summarise(session, ending, loop.step, loop.stopped_early, loop.totals, best)
    if profile:
        summary["profile"] = profile.gather()
        for line in describe_profile(summary["profile"]):
            session.display.say(line)
    # The cause of a failure, such as a full disk, matters more than the summary that it also prevents.
    with suppress(*[HpcoptError] if ending.error else []):
        session.restore_folder()
        session.in_folder(lambda folder: folder.write_summary(summary))
    return summary
