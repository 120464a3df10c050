"""Saves a run's checkpoints, and knows which one it can go back to."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from hpcopt.engine.runner import Outcome
from hpcopt.errors import DivergenceError, HpcoptError
from hpcopt.store import snapshot
from hpcopt.store.checkpoint import RunState, checkpoint_path, list_checkpoints, step_of
from hpcopt.store.hf.source import local_weights
from hpcopt.store.run_folder import BEST, CHECKPOINTS, REFERENCE, RunFolder, resume_point
from hpcopt.system.privacy import closed_bits, restrict
from hpcopt.training.log.metrics import Totals
from hpcopt.training.saving.best import Evaluations
from hpcopt.training.saving.deadline import Deadline
from hpcopt.training.saving.probe import NOT_FINITE, Probe
from hpcopt.training.saving.pruning import Unasked
from hpcopt.training.setup.session import Session

EVALUATIONS = "evaluations"
UNASKED = "unasked"
"""Their keys in a checkpoint's `progress`."""

Reason = Literal["step", "time", "best"]
"""Why a checkpoint is saved."""

Progress = Callable[[], tuple[Totals, list[dict[str, Any]]]]
"""Collective. The run's totals, and what replicas have done ahead."""


def run_state(session: Session, step: int, progress: dict[str, Any], ahead: list[dict[str, Any]]) -> RunState:
    """Collective."""
    engine = session.engine
    return RunState(
        step=step,
        sequences=session.sequences_of(step).stop,
        settings=session.job.settings.to_json(),
        config=session.source.config,
        layout=asdict(session.job.grid),
        base_fingerprint=session.base_fingerprint,
        data_fingerprint=session.corpus.fingerprint,
        data_sources=session.corpus.sources,
        source_epochs=session.corpus.epochs_after(session.sequences_of(step).stop),
        source_offsets=session.corpus.mixture.offsets if session.corpus.mixture else [],
        optimizers=snapshot.optimizer_states(engine),
        strategy=engine.strategy.totals(),
        progress=progress,
        revision=session.source.revision,
        ahead=ahead,
        date=session.corpus.date,
    )


def closed_by_weights(session: Session) -> int:
    """To be found once, since the checkpoint that a job began from may be pruned."""
    settings = session.job.settings
    sources = local_weights(None if settings.from_scratch else settings.model, settings.adapter)
    if session.resumed:
        sources.append(session.resumed.path)
    return closed_bits(sources, session.path / CHECKPOINTS)


@dataclass
class _Pending:
    """A save that not all ranks know to have ended."""

    file: snapshot.Unfinished
    state: RunState
    best_step: int | None
    stall: float
    wanted: bool | None = None
    """None until its weights have been probed."""
    publishing: Future[float] | None = None


class Saver:
    """Each save is probed with a forward pass.

    The *fallback* is the newest checkpoint with the least excess loss. It is never pruned, and under
    --keep-best neither is the one with the lowest held-out loss.

    Under --async-save one checkpoint at a time is on its way, and `step`, `path` and `fallback` lag until `wait`.
    In lockstep the next step's forward pass has those very weights, so it serves as their probe.
    """

    def __init__(self, session: Session, deadline: Deadline) -> None:
        """Collective."""
        self._session, self._deadline, resumed = session, deadline, session.resumed
        saves = any(session.job.settings.save_interval)
        self._writer = snapshot.Writer(session.engine) if saves else None
        self._pending: _Pending | None = None
        self.saved_at = time.monotonic()
        self.probe = Probe(session)
        self.step = resumed.state.step if resumed else None
        self.path = resumed.path if resumed else None
        """The newest checkpoint, which for a branch lies in another folder at first."""
        own_fallback = resumed.state.fallback if resumed and self.is_own else None
        self.fallback = own_fallback or ((resumed.state.step, 0.0) if resumed else None)
        self.evaluations = self._evaluations_so_far()
        stored = resumed.state.progress.get(UNASKED, {}) if resumed and self.is_own else {}
        self._unasked = Unasked(stored.get("timed", ()), stored.get("bests", ()))
        self._link_failed = False
        self._closed_at_start = closed_by_weights(session) if session.folder else 0

    def _restrict(self, path: Path) -> None:
        """A model can give its data away, so it is no more open than the token files or the weights it began from."""
        restrict(path, self._closed_at_start | closed_bits(self._session.corpus.paths, path))

    def _evaluations_so_far(self) -> Evaluations:
        """A branch starts counting anew, since the earlier checkpoints are not its own. So does a new measure."""
        if not (resumed := self._session.resumed):
            return Evaluations()
        then, now = resumed.state.settings, self._session.job.settings
        if (tuple(then.get("reward", ())), then.get("teacher")) != (now.reward, now.teacher):
            self._session.display.say("The reward or the teacher is another, so the best step is sought anew")
            return Evaluations()
        progress = resumed.state.progress
        if self.is_own and EVALUATIONS in progress:
            return Evaluations(progress[EVALUATIONS])
        loss = progress.get("eval_loss")
        return Evaluations([] if loss is None else [(resumed.state.step, loss)])

    @property
    def best_step(self) -> int | None:
        """The step that --keep-best keeps."""
        best = self.evaluations.best
        return best.step if best and self._session.job.settings.keep_best else None

    def restore_link(self) -> None:
        """Collective. A kill may have come between a checkpoint and its link, or the run has gone back."""
        session, step = self._session, self.best_step
        had_link = self.is_own and session.resumed and session.resumed.state.settings.get("keep_best")
        if session.job.settings.keep_best or had_link:
            session.in_folder(lambda folder: self._link_best(folder, step))
        earlier = step is not None and step < session.first_step
        if session.folder and earlier and not checkpoint_path(session.path, step or 0).exists():
            session.display.warn(
                f"Step {step:,} has the lowest held-out loss so far, but no checkpoint. There is no "
                f"{session.path / BEST} until a later step does better."
            )

    def _link_best(self, folder: RunFolder, step: int | None) -> None:
        """The checkpoint is kept even where there can be no link to it."""
        try:
            folder.link_best(step)
        except OSError as error:
            if not self._link_failed:
                self._session.display.warn(
                    f"Cannot make the link {folder.path / BEST}: {error.strerror}. The best checkpoint is "
                    "still kept, and best_step in summary.json names it."
                )
            self._link_failed = True

    @property
    def is_own(self) -> bool:
        return self.path is not None and self.path.parent.parent.resolve() == self._session.path.resolve()

    def _put_off(self, step: int) -> None:
        self.probe.move_on()
        self.saved_at = time.monotonic()
        self._session.display.warn(
            f"Step {step:,} is not saved, since the loss of its weights is not finite."
        )

    def save(self, step: int, reason: Reason, stops: bool, progress: Progress) -> bool:
        """Collective, after `wait`. Returns whether it did not put the save off."""
        assert self._writer and not self._pending
        session, engine, started = self._session, self._session.engine, time.monotonic()
        behind = session.job.settings.async_save and not stops
        behind = behind and not engine.ranks.world.max([self._deadline.needs_timed_save])[0]
        probes_now = not (behind and engine.strategy.lockstep)
        excess = self.probe.excess_loss() if probes_now else None
        # A stop saves even such weights, since fp16 may overflow on one sequence and not on the next.
        if excess == NOT_FINITE and not (stops or step == self.best_step):
            self._put_off(step)
            self._deadline.saved(time.monotonic() - started)
            return False
        self._note(step, reason)
        state = self._state(step, *progress())
        session.in_folder(self._prepare)
        file = self._writer.start(checkpoint_path(session.path, step), behind)
        self._pending = pending = _Pending(file, state, self.best_step, time.monotonic() - started)
        if probes_now:
            self._keep(pending, excess)
        if behind:
            self._deadline.saving_behind()
        else:
            self.wait()
        self.saved_at = time.monotonic()
        return True

    def _note(self, step: int, reason: Reason) -> None:
        """A step that is saved again keeps the stronger of its reasons."""
        timed, bests = set(self._unasked.timed), set(self._unasked.bests)
        was_asked = self.is_own and step == self.step and step not in timed | bests
        if reason == "step" or was_asked:
            timed, bests = timed - {step}, bests - {step}
        elif reason == "time":
            timed, bests = timed | {step}, bests - {step}
        elif step not in timed:
            bests.add(step)
        self._unasked = Unasked(sorted(timed), sorted(bests))

    def _prepare(self, folder: RunFolder) -> None:
        folder.prepare_checkpoint()
        self._restrict(folder.path / CHECKPOINTS)

    def _state(self, step: int, totals: Totals, ahead: list[dict[str, Any]]) -> RunState:
        progress = asdict(totals) | {EVALUATIONS: self.evaluations.all, UNASKED: asdict(self._unasked)}
        state = run_state(self._session, step, progress, ahead)
        return deepcopy(state)  # Training may go on before it is written.

    def _keep(self, pending: _Pending, excess: float | None) -> None:
        """`excess` is None where the weights could not be probed."""
        fallback = self.fallback
        if fallback is None or (excess is not None and excess <= fallback[1]):
            fallback = (pending.state.step, excess or 0.0)
        pending.state, pending.wanted = replace(pending.state, fallback=fallback), True

    def after_step(self, outcome: Outcome) -> None:
        """A step without a target changes no weight, so the next one can still be the probe."""
        if (pending := self._pending) and pending.wanted is None and outcome.targets:
            excess, step = self.probe.excess([outcome.loss]), pending.state.step
            if excess != NOT_FINITE or step == pending.best_step:
                self._keep(pending, excess)
            else:
                pending.wanted = False
                self._put_off(step)

    def has_failed(self) -> bool:
        """Never waits, and moves a background save on. If it has failed, `wait` tries it again."""
        if not (pending := self._pending):
            return False
        if not pending.publishing and pending.file.poll() and pending.wanted is not None:
            thread = ThreadPoolExecutor(1, "hpcopt-publish")
            pending.publishing = thread.submit(self._publish, pending)
            thread.shutdown(wait=False)
        return bool(pending.publishing and pending.publishing.done() and pending.publishing.exception())

    def _publish(self, pending: _Pending) -> float:
        """On rank 0, once all stripes are on disk. Returns the seconds that the whole save took."""
        folder, settings, state = self._session.folder, self._session.job.settings, pending.state
        assert folder
        started = time.monotonic()
        folder.confirm()  # If another job has the folder now, a file of this name is that job's.
        if pending.wanted:
            assert state.fallback
            self._restrict(pending.file.partial)
            pending.file.publish(state, self._session.tokenizer_files, self._session.corpus.reference)
            if settings.keep_best:  # Before pruning, so that the link always leads to a checkpoint.
                self._link_best(folder, pending.best_step)
            with suppress(OSError):
                (folder.path / REFERENCE).unlink()
            steps = [step for step in map(step_of, list_checkpoints(folder.path)) if step <= state.step]
            old = Unasked(**state.progress[UNASKED]).outdated(settings.keep_checkpoints, steps)
            folder.remove_checkpoints(old - {state.fallback[0], pending.best_step or -1})
        else:
            pending.file.discard()
        return pending.stall + pending.file.seconds + time.monotonic() - started

    def wait(self) -> None:
        """Collective. Afterwards no checkpoint is on its way."""
        if not (pending := self._pending):
            return
        self._pending = None
        if pending.wanted is None:  # No step has changed the weights since.
            self._keep(pending, self.probe.excess_loss())
        try:
            self._finish(pending)
        except DivergenceError:
            raise
        except HpcoptError as error:
            if self._session.engine.ranks.world.bcast(pending.file.is_published):
                raise
            self._try_again(pending, error)

    def _finish(self, pending: _Pending) -> None:
        pending.file.wait()
        publish = pending.publishing.result if pending.publishing else lambda: self._publish(pending)
        self._deadline.saved(self._session.engine.ranks.world.once(publish))
        if pending.wanted:
            self.step, self.path = pending.state.step, pending.file.path
            self.fallback = pending.state.fallback

    def _try_again(self, failed: _Pending, error: HpcoptError) -> None:
        """A parallel file system drops a node's writes now and then, and a folder that went can be made again."""
        assert self._writer
        session = self._session
        session.restore_folder()
        session.in_folder(self._prepare)
        session.display.warn(f"{error.cause} Trying once more.")
        self._finish(replace(failed, file=self._writer.restart(failed.file.path), publishing=None))

    def close(self) -> None:
        """A save is still on its way only if this rank failed alone. Half a file would just fill the disk."""
        if not (pending := self._pending):
            return
        pending.file.cancel()
        with suppress(HpcoptError):
            if pending.publishing:
                pending.publishing.result()
            elif folder := self._session.folder:
                folder.confirm()
                pending.file.discard()

    def roll_back(self) -> Path | None:
        """Collective. Sets aside what follows the last sound checkpoint, and returns where a resume will go on."""
        step = self.fallback[0] if self.fallback and not self.fallback[1] else -1
        self._session.in_folder(lambda folder: folder.mark_diverged(step))
        return self._session.engine.ranks.world.once(lambda: resume_point(self._session.path))
