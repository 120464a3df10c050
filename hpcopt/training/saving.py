"""Saves a run's checkpoints, and knows which one it can go back to."""

import math
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hpcopt.engine.runner import Outcome
from hpcopt.layout.spans import Span
from hpcopt.store import snapshot
from hpcopt.store.checkpoint import RunState, checkpoint_path
from hpcopt.store.run_folder import BEST, RunFolder, resume_point
from hpcopt.training.best import Evaluations
from hpcopt.training.metrics import Totals
from hpcopt.training.session import Session

NOT_FINITE = sys.float_info.max
"""The excess loss of weights whose loss is not finite. JSON has no infinity."""
COLLAPSED = NOT_FINITE / 2
"""Of weights so large that a norm overflows and returns zeros, which makes the loss that of a uniform guess."""
EVALUATIONS = "evaluations"
"""Their key in a checkpoint's `progress`."""


class Saver:
    """Finite weights can still be ruined, so each save is probed with a forward pass.

    The *fallback* is the newest checkpoint with the least excess loss. It is never pruned, and under
    --keep-best neither is the one with the lowest held-out loss.
    """

    def __init__(self, session: Session) -> None:
        self._session, resumed = session, session.resumed
        self.saved_at = time.monotonic()
        self._probed = Span(0, session.job.grid.dp)
        self.step = resumed.state.step if resumed else None
        self.path = resumed.path if resumed else None
        """The newest checkpoint, which for a branch lies in another folder at first."""
        self.fallback = (resumed.state.fallback or (resumed.state.step, 0.0)) if resumed else None
        if resumed and not self.is_own:
            self.fallback = (resumed.state.step, 0.0)
        self.evaluations = self._evaluations_so_far()
        self._link_failed = False

    def _evaluations_so_far(self) -> Evaluations:
        """A branch starts counting anew, since the earlier checkpoints are not its own."""
        if not (resumed := self._session.resumed):
            return Evaluations()
        progress = resumed.state.progress
        if self.is_own and EVALUATIONS in progress:
            return Evaluations(progress[EVALUATIONS])
        loss = progress.get("eval_loss")
        return Evaluations([] if loss is None else [(resumed.state.step, loss)])

    @property
    def best_step(self) -> int | None:
        """The step that --keep-best keeps."""
        return self.evaluations.best_step if self._session.job.settings.keep_best else None

    def restore_link(self) -> None:
        """Collective. A kill may have come between a checkpoint and its link, or the run has gone back."""
        session, step = self._session, self.best_step
        had_link = self.is_own and session.resumed and session.resumed.state.settings.get("keep_best")
        if session.job.settings.keep_best or had_link:
            session.in_folder(self._link_best)
        earlier = step is not None and step < session.first_step
        if session.folder and earlier and not checkpoint_path(session.path, step or 0).exists():
            session.display.warn(
                f"Step {step:,} has the lowest held-out loss so far, but no checkpoint. There is no "
                f"{session.path / BEST} until a later step does better."
            )

    def _link_best(self, folder: RunFolder) -> None:
        """The checkpoint is kept even where there can be no link to it."""
        try:
            folder.link_best(self.best_step)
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

    def _probe(self, centre: bool) -> Outcome:
        data, first = self._session.corpus.train, self._probed.start
        return self._session.engine.evaluate(lambda index: data[first + index], self._probed.size, centre)

    def put_off(self, step: int) -> None:
        """In fp16 one sequence may overflow and the next not, so the next probe takes others."""
        self._probed, self.saved_at = self._probed.shifted(self._probed.size), time.monotonic()
        self._session.display.warn(
            f"Step {step:,} is not saved, since the loss of its weights is not finite."
        )

    def excess_loss(self) -> float | None:
        """Collective. How far the loss on a few training sequences is above twice that of a uniform guess.

        None where they cannot be read. Sequences without a target say nothing, so it looks further.
        """
        engine, job = self._session.engine, self._session.job
        outcomes = [self._probe(centre=True)]
        while not (outcomes[0].targets or outcomes[0].interrupted):
            if self._probed.size > len(self._session.corpus.train):
                return None
            self._probed = Span(self._probed.stop, self._probed.stop + 2 * self._probed.size)
            outcomes = [self._probe(centre=True)]
        if engine.strategy.centre:
            outcomes.append(self._probe(centre=False))
        if any(outcome.interrupted for outcome in outcomes):
            return None
        losses = [outcome.loss for outcome in outcomes]
        if not all(map(math.isfinite, losses)):
            return NOT_FINITE
        uniform = math.log(job.spec.vocab)
        if any(math.isclose(loss, uniform, rel_tol=1e-6) for loss in losses):
            return COLLAPSED
        return max(0.0, max(losses) - 2 * uniform)

    def save(self, step: int, excess: float | None, totals: Totals, ahead: list[dict[str, Any]]) -> None:
        """Collective. `excess` is None where the weights could not be probed."""
        session, engine, settings = self._session, self._session.engine, self._session.job.settings
        path, fallback = checkpoint_path(session.path, step), self.fallback
        if fallback is None or (excess is not None and excess <= fallback[1]):
            fallback = (step, excess or 0.0)
        state = RunState(
            step=step,
            sequences=session.sequences_of(step).stop,
            settings=settings.to_json(),
            config=session.source.config,
            layout=asdict(session.job.grid),
            base_fingerprint=session.base_fingerprint,
            data_fingerprint=session.corpus.fingerprint,
            data_sources=session.corpus.sources,
            optimizers=snapshot.optimizer_states(engine),
            strategy=engine.strategy.totals(),
            progress=asdict(totals) | {EVALUATIONS: self.evaluations.all},
            revision=session.source.revision,
            ahead=ahead,
            fallback=fallback,
            date=session.corpus.date,
        )
        session.in_folder(RunFolder.prepare_checkpoint)
        snapshot.save(engine, path, state, session.tokenizer_files, session.corpus.reference)
        self.step, self.path, self.fallback, self.saved_at = step, path, fallback, time.monotonic()
        if settings.keep_best:  # Before pruning, so that the link always leads to a checkpoint.
            session.in_folder(self._link_best)
        spared = (fallback[0], self.best_step)
        session.in_folder(lambda folder: folder.prune(settings.keep_checkpoints, step, spared))

    def roll_back(self) -> Path | None:
        """Collective. Sets aside what follows the last sound checkpoint, and returns where a resume will go on."""
        step = self.fallback[0] if self.fallback and not self.fallback[1] else -1
        self._session.in_folder(lambda folder: folder.mark_diverged(step))
        return self._session.engine.ranks.world.once(lambda: resume_point(self._session.path))
