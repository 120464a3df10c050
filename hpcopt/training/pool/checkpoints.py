"""A pool's checkpoints. All have the first job's settings, and are written in the job's own folder and then moved."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from hpcopt.config.settings import Settings
from hpcopt.engine.engine import Engine
from hpcopt.errors import DivergenceError, InputError
from hpcopt.pool.folder import POOL
from hpcopt.pool.ledger import Json, Ledger, Round, Saved
from hpcopt.pool.lines import by_job
from hpcopt.pool.worker import Founding, Kept
from hpcopt.store import snapshot
from hpcopt.store.checkpoint import RunState, checkpoint_path
from hpcopt.store.plan_file import write_plan
from hpcopt.store.run_folder import CHECKPOINTS, METRICS, PLAN, SUMMARY, link_best
from hpcopt.system import signals
from hpcopt.system.console import format_loss
from hpcopt.system.privacy import closed_bits, restrict
from hpcopt.system.publish import publish, reporting_failure
from hpcopt.training.ending import Ending, check_not_ruined
from hpcopt.training.log.by_source import BySource
from hpcopt.training.log.metrics import Totals, finite_or_none, objective_metrics
from hpcopt.training.log.summary import summarise
from hpcopt.training.loop import MOST_SKIPS_IN_A_ROW
from hpcopt.training.saving.best import Evaluations, check_held_out, warn_if_idle
from hpcopt.training.saving.probe import COLLAPSED, NOT_FINITE, Probe
from hpcopt.training.saving.pruning import Unasked
from hpcopt.training.saving.saver import EVALUATIONS, closed_by_weights, run_state
from hpcopt.training.setup.session import Session
from hpcopt.training.setup.space import check_space

ROUND = "pool_round"
"""In a checkpoint's `progress`, the name of its round."""


def _kept(settings: Settings, saved: Sequence[Saved], best: int | None, final: bool) -> list[Saved]:
    """What any run keeps, and the newest two for new jobs."""
    asked = [each.step for each in saved if each.reason != "base"]
    timed = Unasked([each.step for each in saved if each.reason == "time"])
    steps = set(asked) - timed.outdated(settings.keep_checkpoints, asked)
    fallback = min(reversed(saved), key=lambda each: each.excess)
    needed = (fallback, *saved[-1 if final else -2 :])
    return [each for each in saved if each.step in steps or each.step == best or each in needed]


@contextmanager
def interruptible(engine: Engine) -> Iterator[None]:
    engine.interrupt.requested = lambda: bool(signals.received())
    yield
    engine.interrupt.requested = lambda: False


class Checkpoints:
    """Every method is collective."""

    def __init__(self, session: Session, run: Path, sources: BySource) -> None:
        self._session, self._run, self._sources = session, run, sources
        self._world, self._settings = session.engine.ranks.world, session.job.settings
        self._writer, self._probe = snapshot.Writer(session.engine), Probe(session)
        self.has_held_out = len(session.corpus.held_out) > 0
        self._closed = 0
        if session.folder:
            self._closed = closed_by_weights(session) | closed_bits(session.corpus.paths, session.path)

    def _evaluate(self) -> Json:
        """Empty if it was interrupted."""
        if not self.has_held_out:
            return {}
        outcome = self._sources.evaluate()
        self._session.engine.raise_read_error()
        if outcome.interrupted:
            return {}
        metrics = objective_metrics(self._session.engine.objective, [outcome], "eval_")
        figures = {"eval_loss": outcome.loss, **self._sources.losses, **metrics}
        return self._world.bcast({name: finite_or_none(value) for name, value in figures.items()})

    def _write(self, state: RunState) -> Path:
        session, path = self._session, checkpoint_path(self._session.path, state.step)
        with self._world.agreed(), reporting_failure(path):
            if session.folder:
                path.parent.mkdir(exist_ok=True)
                restrict(path.parent, self._closed)
        file = self._writer.start(path)
        file.wait()
        with self._world.agreed():
            if session.folder:
                restrict(file.partial, self._closed)
                file.publish(state, session.tokenizer_files, session.corpus.reference)
        return path

    def found(self) -> Founding:
        session, job = self._session, self._session.job
        settings = job.settings.restating(output_dir=str(self._run), pool=str(self._run))
        with self._world.agreed():
            check_held_out(settings, self.has_held_out)
            if session.folder:
                size, seconds = snapshot.checkpoint_bytes(job), session.plan_figures["step_s"]
                check_space(session.folder, settings, 0, size, seconds, session.display.warn)
                restrict(self._run / POOL, self._closed)  # Pushes give as much away as checkpoints.
                session.folder.begin(0)
        warn_if_idle(settings, session.display.warn)
        plan = replace(job, settings=settings)
        write_plan(session.path / PLAN, plan, session.source.config, self._world, session.plan_figures)
        totals = Totals(source_tokens=self._sources.tokens(0))
        if settings.eval_every and self.has_held_out:
            totals.initial_eval_loss = self._evaluate()["eval_loss"]
            session.display.say(f"Held-out loss before training: {format_loss(totals.initial_eval_loss)}")
        state = run_state(session, 0, asdict(totals) | {ROUND: ""}, [])
        self._write(replace(state, settings=settings.to_json()))

        def made() -> list[str]:
            with reporting_failure(session.path):
                names = sorted(path.name for path in session.path.iterdir() if not path.name.startswith("."))
            if taken := [name for name in names if os.path.lexists(self._run / name)]:
                raise InputError(
                    f"The pool would replace {self._run / taken[0]}.",
                    "Move that away, or use another folder.",
                )
            return names

        return Founding(settings.max_steps or 0, asdict(totals), self._world.once(made))

    def _check(self, at: Round, figures: Json, final: bool) -> float:
        """Returns the centre's excess loss."""
        for _ in range(MOST_SKIPS_IN_A_ROW[self._settings.precision]):
            if (excess := self._probe.excess_loss() or 0.0) != NOT_FINITE:
                break
            self._probe.move_on()
        try:
            if excess >= COLLAPSED:
                raise DivergenceError(f"The pool has diverged by step {at.step:,}.")
            if final:
                check_not_ruined(self._session, Totals.from_json(at.totals | figures), excess)
        except DivergenceError as error:  # On all ranks.
            earlier = f"Earlier checkpoints are in {self._run / CHECKPOINTS}."
            error = DivergenceError(error.cause, f"{earlier} Start a new pool with a lower --learning-rate.")
            error.shared = True
            raise error from None
        return excess

    def keep(self, ledger: Ledger, at: Round, evaluates: bool, reason: str | None) -> Kept | None:
        session, settings = self._session, self._settings
        with interruptible(session.engine):
            figures, evaluations = self._evaluate() if evaluates else {}, Evaluations(ledger.evaluations)
        if evaluates and self.has_held_out and not figures and at.step == ledger.length:
            return None
        if figures:
            evaluations.add(at.step, loss := figures["eval_loss"])
            session.display.say(f"step {at.step}/{ledger.length}  held-out loss {format_loss(loss)}")
        stops_early = at.step < ledger.length and evaluations.end_run_at(at.step, settings.early_stop)
        best = evaluations.best.step if evaluations.best and settings.keep_best else None
        final, saved = stops_early or at.step == ledger.length, ledger.checkpoints
        if reason := "step" if final else reason or ("base" if best == at.step else None):
            assert session.resumed
            newest = Saved(at.step, reason, self._check(at, figures, final))
            saved = _kept(settings, [*saved, newest], best, final)
            progress = at.totals | {"eval_loss": figures.get("eval_loss"), EVALUATIONS: evaluations.all}
            sequences = session.sequences_of(at.step).stop
            state = replace(session.resumed.state, step=at.step, sequences=sequences)
            epochs = session.corpus.epochs_after(sequences)
            path = self._write(replace(state, progress=progress | {ROUND: at.name}, source_epochs=epochs))
            self._move(path, checkpoint_path(self._run, at.step))
        with suppress(OSError):  # summary.json names the best step too.
            if session.folder and settings.keep_best:
                link_best(self._run, best, session.path)
        return Kept(figures, [(step, loss) for step, loss, _ in evaluations.all], saved, stops_early)

    def _move(self, own: Path, target: Path) -> None:
        with self._world.agreed(), reporting_failure(target):
            if self._session.folder:
                publish(own, target)

    def conclude(self, ledger: Ledger) -> None:
        session, last = self._session, ledger.last
        assert session.resumed
        totals = Totals.from_json(last.totals | (last.figures or {}))
        best = Evaluations(ledger.evaluations).best
        summary = summarise(session, Ending("completed"), last.step, ledger.stopped_early, totals, best)
        summary["settings"] = session.resumed.state.settings
        with self._world.agreed(), reporting_failure(self._run / METRICS):
            if session.folder:
                with (self._run / METRICS).open("rb") as lines:
                    summary["strategy"] = {"rounds": last.number, "jobs": by_job(lines)}
                session.folder.write_summary(summary)
        self._move(session.path / SUMMARY, self._run / SUMMARY)
