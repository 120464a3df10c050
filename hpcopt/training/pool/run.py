"""Trains as one job of a pool. Rank 0 follows the protocol, and tells the others what to do."""

import os
import platform
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hpcopt.comm.group import Group
from hpcopt.config.layers import repeats
from hpcopt.config.option import Resume
from hpcopt.config.rules import check_pool
from hpcopt.config.settings import OPTIONS, Settings
from hpcopt.errors import HpcoptError, InputError
from hpcopt.plan.output.command import with_absolute_paths
from hpcopt.pool.folder import POOL, PoolFolder
from hpcopt.pool.ledger import Json, Ledger
from hpcopt.pool.lines import describe_dropped, describe_jobs
from hpcopt.pool.participant import Participant
from hpcopt.pool.seat import PATIENCE
from hpcopt.pool.worker import Worker
from hpcopt.store.checkpoint import checkpoint_path
from hpcopt.store.run_folder import BEST, final_summary, holds_run
from hpcopt.system import signals
from hpcopt.system.console import Display, format_loss, format_seconds
from hpcopt.system.paths import naming_failure, user_path
from hpcopt.training.pool.job import PoolJob
from hpcopt.training.saving.deadline import Deadline, seconds_left, seconds_left_now
from hpcopt.training.setup.planning import take_plan


class _Alone(BaseException):
    """Carries a failure of rank 0 alone past the protocol, since the other ranks cannot be reached again."""


@dataclass(frozen=True)
class _AllRanks:
    """On rank 0, has each method called on every rank's job."""

    job: PoolJob
    world: Group

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            self.world.once(lambda: (name, arguments))
            try:
                return getattr(self.job, name)(*arguments)
            except HpcoptError as error:
                if error.shared or self.world.size == 1:
                    raise
                raise _Alone from error

        return call


def _serve(job: PoolJob, world: Group) -> None:
    while order := world.once(lambda: cast(Any, None)):
        try:
            getattr(job, order[0])(*order[1])
        except HpcoptError as error:
            if not error.shared:  # Otherwise rank 0 has it too, and decides.
                raise


def _label() -> str:
    env = os.environ
    if "SLURM_ARRAY_JOB_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env.get('SLURM_ARRAY_TASK_ID')}"
    if "SLURM_JOB_ID" in env:
        return f"{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID', os.getpid())}"
    return f"{platform.node().partition('.')[0]}-{os.getpid()}"


def _asked(settings: Settings) -> Json:
    """What describes the run rather than this job, for any working folder."""
    of_a_job = Resume.JOB, Resume.LAYOUT
    own = {name for name, option in OPTIONS.items() if option.group == "layout" or option.resume in of_a_job}
    folders = {name: user_path(getattr(settings, name)) for name in settings.given & {"model", "adapter"}}
    absolute = {name: str(path.absolute()) for name, path in folders.items() if os.path.exists(path)}  # noqa: PTH110
    return with_absolute_paths(settings).restating(**absolute).values(settings.given - own)


class _News:
    """Prints the pool's progress, and whose work was late or dropped."""

    def __init__(self, folder: PoolFolder, display: Display, stack: ExitStack) -> None:
        self._folder, self._display, self._stack = folder, display, stack
        self._late, self._begun = set[str](), 0

    def show(self, lines: list[Json]) -> None:
        if not self._begun:
            self._begun = lines[-1]["step"] + 1  # This job has not seen how long the first round took.
            self._stack.enter_context(self._display.training(self._begun - 1, self._folder.ledger.length))
        for line in lines:
            for dropped in line.get("dropped", ()):
                self._display.say(describe_dropped(dropped))
            if "late" in line and line["job"] not in self._late:
                self._late.add(line["job"])
                self._display.say(
                    f"Work of job {line['job']} came late, at step {line['step']:,}, and is still used"
                )
            if line["step"] >= self._begun:  # The pool may have gone back.
                self._display.step(line)


def _lead(
    settings: Settings, folder: PoolFolder, worker: Worker, display: Display, is_stuck: Callable[[], bool]
) -> None:
    with naming_failure(f"Cannot write to --pool {folder.run}", "Name a folder that you may write to."):
        if holds_run(folder.run) and not (folder.run / POOL).is_dir():
            raise InputError(
                f"{folder.run} holds a run that is no pool, and is never overwritten.", "Use another folder."
            )
        folder.files.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        patience, news = min(PATIENCE, settings.hang_seconds or PATIENCE), _News(folder, display, stack)
        Participant(
            folder, worker, _label(), patience, _asked(settings), display.say, news.show, is_stuck=is_stuck
        ).run()


def _check_repeats(settings: Settings, run: Path) -> None:
    """For a job that found the pool finished, and so has met no checkpoint's checks."""
    if (summary := final_summary(run)) and not repeats(settings, Settings.from_json(summary["settings"])):
        raise InputError(f"{run} holds a finished pool with other settings.", "Use another folder.")


def _outcome(run: Path, ledger: Ledger, display: Display, seconds: float) -> Json:
    step = ledger.last.step if ledger.rounds else 0
    if not ledger.finished:
        display.say(f"This job's work is in the pool, which is at step {step:,}. Go on with --pool {run}")
        return {"status": "stopped", "steps": step}
    summary = final_summary(run) or {"status": "completed", "steps": step}  # NFS may not show it yet.
    for line in describe_jobs(summary.get("strategy", {}).get("jobs", {})):
        display.say(line)
    totals, loss = ledger.last.totals, (ledger.last.figures or {}).get("eval_loss")
    before = "" if (first := totals.get("initial_eval_loss")) is None else f"{format_loss(first)} -> "
    held_out = "" if loss is None else f", held-out loss {before}{format_loss(loss)}"
    if totals["skipped"]:
        display.warn(
            f"{totals['skipped']:,} of the steps were skipped, since their loss or gradient was not finite."
        )
    display.say(
        f"Finished at step {step:,} after {format_seconds(seconds)} of this job, "
        f"{totals['tokens'] / totals['seconds']:,.0f} tokens/s in the pool: "
        f"loss {format_loss(totals['loss'])}{held_out}"
    )
    display.say(f"The model is in {checkpoint_path(run, step)}")
    if summary.get("best_step") not in (None, step) and (run / BEST).exists():
        display.say(
            f"Step {summary['best_step']:,} was better, and export, eval and generate take it from {run / BEST}"
        )
    return summary


def train_in_pool(settings: Settings, world: Group, display: Display, started: float) -> Json:
    """Collective. Returns the summary if the run is finished, and otherwise only a `status` and the `steps`."""
    settings = take_plan(settings, world, display.warn)
    with world.agreed():
        check_pool(settings)
    folder = PoolFolder(user_path(str(settings.pool)).absolute())
    left = world.once(lambda: seconds_left(settings.time_limit, time.monotonic() - started, display.warn))
    deadline = Deadline(left, 0, ask_again=lambda: seconds_left_now(settings.time_limit, started))
    failure = None
    with signals.from_the_start():
        job = PoolJob(settings, folder.run, world, display, deadline)
        if world.rank:
            _serve(job, world)
        else:
            try:
                _lead(settings, folder, cast(Worker, _AllRanks(job, world)), display, job.is_stuck)
            except HpcoptError as error:
                failure = error
            except _Alone as alone:
                raise cast(HpcoptError, alone.__cause__) from None
            world.once(lambda: None)
        job.close()

    def end() -> Json:
        if failure:
            raise failure
        folder.sweep()
        if not job.has_opened:
            _check_repeats(settings, folder.run)
        return _outcome(folder.run, folder.ledger, display, time.monotonic() - started)

    return world.once(end)
