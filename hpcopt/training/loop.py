"""The training loop. Replicas work at their own pace from one sync point to the next."""

import time
from dataclasses import replace
from typing import Any

from hpcopt.errors import DivergenceError
from hpcopt.optim.schedule import learning_rate
from hpcopt.strategy.advice import warnings_about
from hpcopt.strategy.base import Figures, Work
from hpcopt.system import signals
from hpcopt.system.console import format_loss
from hpcopt.training.batches import BatchSource, CorpusBatches
from hpcopt.training.log.by_source import BySource
from hpcopt.training.log.metrics import (
    ROLLOUTS,
    MetricsLog,
    Result,
    Totals,
    finite_or_none,
    held_out_figures,
    objective_metrics,
)
from hpcopt.training.loggers.processes import Loggers
from hpcopt.training.rollouts import Sampler
from hpcopt.training.saving.deadline import Deadline
from hpcopt.training.saving.saver import Reason, Saver
from hpcopt.training.setup.session import Session
from hpcopt.training.sync_points import Request, SyncPoints

# fp16 may need this many halvings of its loss scale; in other types a few failures in a row mean divergence.
MOST_SKIPS_IN_A_ROW = {"fp16": 30, "bf16": 5, "fp32": 5}
STOPS = {
    Request.SIGNAL: "a signal asked for it",
    Request.TIME_LIMIT: "the time limit is near",
    Request.FOLDER_LOST: "the run folder was removed, and is made again for this checkpoint",
    Request.UNREADABLE: "the data can no longer be read or scored",
}


class Loop:
    def __init__(self, session: Session, deadline: Deadline) -> None:
        self._session, self._engine, self._settings = session, session.engine, session.job.settings
        self._strategy, self._world = session.engine.strategy, session.engine.ranks.world
        self._last, self._deadline, resumed = self._settings.max_steps or 0, deadline, session.resumed
        self.step = session.first_step
        self.has_held_out = len(session.corpus.held_out) > 0
        self.totals = Totals.from_json(resumed.state.progress) if resumed else Totals()
        self.totals_before = replace(self.totals)
        self._sources = BySource(session, self.totals)
        self._sampler = Sampler(session, session.task) if session.task else None
        self._sampled = self._sampler if self._settings.samples else None
        self._batches: BatchSource = self._sampled or CorpusBatches(session, self._sources.read)
        self.saver = Saver(session, deadline)
        self.requests = Request.NONE
        """Those of the last sync point."""
        self.evaluation_due = False
        """Whether this step's held-out loss is still to be found."""
        self._file = session.folder.metrics if session.folder else None
        self._log = MetricsLog(self._engine, session.folder, session.display, self.totals, self.step)
        ahead = resumed.state.ahead if resumed and resumed.keeps_replicas else []
        self._done_ahead = self._log.restore(ahead)
        self.loggers = Loggers(session)
        self._sync_points = SyncPoints(session.engine.ranks, self._strategy.lockstep)
        self._engine.interrupt.requested = self._is_interrupted
        self._skips_in_a_row, self._save_cost = 0, 0.0
        self._held_out_metrics: Figures = {}
        self.unsaved = not self.saver.is_own and self.step > 0

    @property
    def stopped_early(self) -> bool:
        """Whether --early-stop ends the run at this step."""
        patience = self._settings.early_stop
        return self.step < self._last and self.saver.evaluations.end_run_at(self.step, patience)

    @property
    def is_finished(self) -> bool:
        return self.stopped_early or (self.step == self._last and not self.evaluation_due)

    @property
    def _is_best(self) -> bool:
        """Whether --keep-best wants this step's checkpoint."""
        return self.step == self.saver.best_step

    def run(self) -> None:
        self.saver.restore_link()
        going = self._begin()
        self.loggers.start(self.totals.initial_eval_loss)
        with self._session.display.training(self.step, self._last):
            while going:
                going = self._run_period()
        self._count_sent()

    def _count_sent(self) -> None:
        """Collective."""
        sent = round(self._world.sum([self._engine.sent_bytes])[0])
        self.totals.sent_bytes = self.totals_before.sent_bytes + sent
        self.totals.source_tokens = self._sources.tokens(self.totals.tokens)

    def _begin(self) -> bool:
        """Makes up for what the job before left undone at this step. Returns whether steps remain."""
        resumed, totals = self._session.resumed, self.totals
        if self.step == totals.initial_step < self._last:
            if self._settings.eval_every and self.has_held_out and totals.initial_eval_loss is None:
                totals.initial_eval_loss = loss = self._evaluate()
                totals.initial_eval_reward = reward = self._held_out_metrics.get("eval_reward")
                if not self.evaluation_due:
                    shown = held_out_figures(self._settings, loss, reward)
                    texts = (f"{name} before training: {format_loss(value)}" for name, value in shown.items())
                    self._session.display.say(f"Held-out {'; '.join(texts)}")
            return not (self.evaluation_due and self._conclude_period())
        figures: Figures = {}
        if resumed and self.step == self._last != resumed.state.settings["max_steps"]:  # It was cut short.
            self.unsaved = True
            if resumed.steps_past_centre:
                figures, totals.eval_loss = self._strategy.meet(self.step, final=True), None
        if totals.eval_loss is None:
            figures |= self._evaluate_if_due()
            self.unsaved |= "eval_loss" in figures and (self._is_best or self.stopped_early)
        if self._file and figures:
            self._file.amend(self.step, **{name: finite_or_none(value) for name, value in figures.items()})
        to_conclude = self.evaluation_due or self.is_finished or (self._is_best and self.unsaved)
        return not (to_conclude and self._conclude_period())

    def _run_period(self) -> bool:
        """Works up to a sync point and holds it. Returns whether to go on."""
        step, waited = self._work_to_sync_point()
        arrived, figures = time.perf_counter(), {}
        if step > self.step:
            figures = self._strategy.meet(step, final=step == self._last)
        else:
            self._strategy.settle()
        waited += time.perf_counter() - arrived
        if not self._strategy.lockstep:
            waits = self._world.allgather(waited)
            waited, self._deadline.sync_point = sum(waits) / len(waits), max(waits)
        if step > self.step:
            self.step, self.totals.eval_loss, self.unsaved = step, None, True
            figures |= self._evaluate_if_due()
        self._log.close_period(step, figures, waited)
        return not self._conclude_period()

    def _work_to_sync_point(self) -> tuple[int, float]:
        """Returns the last step that all replicas have done, and the seconds spent waiting for them."""
        self._sync_points.clear_requests()
        limit = sync_point = self._next_sync_point()
        waited = 0.0
        while True:
            early = self._work_up_to(limit, sync_point)
            arrived = time.perf_counter()
            reached = self._strategy.reached
            furthest, any_early, self.requests = self._sync_points.gather_requests(reached, early)
            waited += time.perf_counter() - arrived
            if not any_early:
                return limit, waited
            if self.requests & Request.URGENT:
                # Slower replicas have no time to catch up, so the checkpoint keeps what the others did ahead.
                # That would replace the best model where it has already reached the centre.
                self.unsaved |= not (self._strategy.lockstep or (self._is_best and self._strategy.one_sided))
                return min(self._log.last_whole_step(), sync_point), waited
            limit = furthest

    def _next_sync_point(self) -> int:
        settings, step = self._settings, self.step
        steps = [self._next_due(period) for period in (settings.eval_every, settings.save_interval[0])]
        others = (settings.stop_after, self._strategy.next_sync_point(step))
        return min(*steps, *(other for other in others if other and other > step))

    def _next_due(self, period: int) -> int:
        return min(self._last, (self.step // period + 1) * period) if period else self._last

    def _is_due(self, period: int) -> bool:
        return self.step == self._last or (period > 0 and self.step % period == 0)

    def _work_up_to(self, limit: int, sync_point: int) -> bool:
        """Returns whether a request ended the work early."""
        while work := self._strategy.claim(limit):
            if work not in self._done_ahead and (
                not self._work(work, sync_point) or self._sync_points.is_requested()
            ):
                return True
        return False

    def _work(self, work: Work, sync_point: int) -> bool:
        """Returns whether the work was done, rather than interrupted."""
        started, communicated = time.perf_counter(), self._world.clock.seconds
        group, grid = self._engine.ranks.group, self._session.job.grid
        if not (batch := self._batches.batch(work.step, (work.share * group.size + group.rank) // grid.cp)):
            self._make_urgent_requests()
            return False
        read, mine = batch
        rate = learning_rate(self._settings, work.step, self._last)
        read = self._log.utilisation.watching(self._session.beating(read))
        outcome = self._engine.step(read, mine, work.step, rate)
        self._sources.end_step(done=not outcome.interrupted)
        if outcome.interrupted:
            self._make_urgent_requests()
            return False
        if self._sampled:
            outcome.figures = outcome.figures | {ROLLOUTS: self._sampled.records}
        seconds = time.perf_counter() - started
        comm_seconds = self._world.clock.seconds - communicated
        self._log.record(Result(work, outcome, rate, seconds, comm_seconds), sync_point)
        self.saver.after_step(outcome)
        self._session.watchdog.beat()
        self._deadline.steps.append(seconds)
        self._skips_in_a_row = 0 if outcome.finite else self._skips_in_a_row + 1
        self._make_requests(work.step)
        return True

    def _make_urgent_requests(self) -> None:
        if signals.received():
            self._sync_points.request(Request.SIGNAL)
        if self._session.folder and self._session.folder.is_lost:
            self._sync_points.request(Request.FOLDER_LOST)
        if self._engine.read_error:
            self._sync_points.request(Request.UNREADABLE)
        if self.saver.has_failed():  # The next save begins by dealing with that on all ranks.
            self._sync_points.request(Request.SAVE)

    def _is_interrupted(self) -> bool:
        self._make_urgent_requests()
        return self._sync_points.urgent()

    def _make_requests(self, step: int) -> None:
        settings, deadline, request = self._settings, self._deadline, self._sync_points.request
        self._make_urgent_requests()
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW[settings.precision]:
            request(Request.DIVERGED)
        if deadline.is_near(self._next_due(settings.eval_every) - step):
            # A guess is no reason to stop: save now, and decide with the time that it took.
            request(Request.SAVE if deadline.save_is_guessed else Request.TIME_LIMIT)
        interval = settings.seconds_between_saves(self._save_cost)
        if interval and self._world.rank == 0 and time.monotonic() - self.saver.saved_at >= interval:
            request(Request.SAVE)

    def _poll_requests(self) -> None:
        """Collective. After a phase that may have been long."""
        self._make_urgent_requests()
        self.requests = self._sync_points.gather_requests()[2]

    def _evaluate_if_due(self) -> Figures:
        if not (self.has_held_out and self._is_due(self._settings.eval_every)):
            self.evaluation_due = False
            return {}
        self.totals.eval_loss = loss = self._evaluate()
        if self.evaluation_due:
            return {}
        evaluations = self.saver.evaluations
        self.totals.eval_reward = reward = self._held_out_metrics.get("eval_reward")
        # Between two exchanges the centre stands still, which says nothing about the run's progress.
        lags = self.step < self._last and self._strategy.steps_past_centre(self._settings, self.step)
        if not (lags and evaluations.repeats(loss)):
            evaluations.add(self.step, loss, reward)
        return {"eval_loss": loss, **self._sources.losses, **self._held_out_metrics}

    def _evaluate(self) -> float | None:
        """Leaves `evaluation_due` set where an urgent request comes first."""
        self.evaluation_due = True
        if self.requests & Request.URGENT:
            return None
        started = time.monotonic()
        of_data = self._sources.evaluate
        outcome, of_answers = self._sampler.evaluate(of_data) if self._sampler else (of_data(), {})
        self._deadline.evaluation, self.evaluation_due = time.monotonic() - started, outcome.interrupted
        self._poll_requests()
        self._held_out_metrics = objective_metrics(self._engine.objective, [outcome], "eval_")
        self._held_out_metrics |= self._world.bcast(of_answers) if self._sampler else {}
        loss: float | None = None if outcome.interrupted else finite_or_none(outcome.loss)
        return self._world.bcast(loss)  # Ranks decide by it, so they must not differ in its last bit.

    def _conclude_period(self) -> bool:
        """Saves if that is due, and returns whether the run ends here."""
        settings, requests = self._settings, self.requests
        last = self.step == self._last or self.stopped_early
        if Request.DIVERGED in requests:
            raise DivergenceError(
                f"The loss or gradient was not finite {MOST_SKIPS_IN_A_ROW[settings.precision]} times in "
                f"a row, by step {self.step:,}."
            )
        stops = self._announce_stop() or last or (self.step == settings.stop_after and self.unsaved)
        every, seconds = settings.save_interval
        if (every or seconds) and (stops or self._is_best or Request.SAVE in requests or self._is_due(every)):
            self._save(stops)
            if not stops:
                for text in warnings_about(self._strategy.totals()):
                    self._session.display.warn(text)
                self._poll_requests()
                if stops := self._announce_stop():
                    self._save(stops)
        return stops

    def _announce_stop(self) -> bool:
        causes = [cause for request, cause in STOPS.items() if request in self.requests]
        if causes and not self.is_finished:
            self._session.display.say(f"Stopping after step {self.step:,}: {causes[0]}")
        return bool(causes)

    def _reason_to_save(self) -> Reason:
        settings = self._settings
        if self._is_due(settings.save_interval[0]) or self.step == settings.stop_after or self.stopped_early:
            return "step"
        return "best" if self._is_best and not self.requests else "time"

    def _save(self, stops: bool) -> None:
        started = time.monotonic()
        self.saver.wait()
        if not (self._session.restore_folder() or self.unsaved):
            return
        if self.saver.save(self.step, self._reason_to_save(), stops, self._progress):
            self.unsaved, self._save_cost = False, time.monotonic() - started
            with self._world.agreed():
                if self._file:
                    self._file.amend(self.step, save_s=self._save_cost)

    def _progress(self) -> tuple[Totals, list[dict[str, Any]]]:
        self._count_sent()
        return self.totals, self._log.ahead()
