"""The training loop. Replicas work at their own pace from one meeting to the next."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from hpcopt.comm.group import Group
from hpcopt.config.settings import Settings
from hpcopt.engine.engine import Reader
from hpcopt.errors import HpcoptError
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.spans import Span, share
from hpcopt.optim.schedule import learning_rate
from hpcopt.store import snapshot
from hpcopt.store.checkpoint import RunState, checkpoint_path
from hpcopt.store.plan_file import write_plan
from hpcopt.store.run_folder import PLAN, RunFolder
from hpcopt.strategy.advice import warnings_about
from hpcopt.system import signals
from hpcopt.system.console import Display, format_loss
from hpcopt.training.deadline import Deadline, seconds_left
from hpcopt.training.meetings import Meetings, Wishes
from hpcopt.training.metrics import Journal, Share, Totals, finite_or_none
from hpcopt.training.profile import Profile, describe_profile
from hpcopt.training.session import Session, open_session, shortfall
from hpcopt.training.space import check_space
from hpcopt.training.summary import describe_ending, summarise

# fp16 may need this many halvings of its loss scale; in other types a few failures in a row mean divergence.
_MOST_SKIPS_IN_A_ROW = {"fp16": 30, "bf16": 5, "fp32": 5}


def train(
    settings: Settings, world: Group, quiet: bool = False, started: float | None = None
) -> dict[str, Any]:
    """Collective. Returns the summary on every rank. The time limit counts from `started`, a monotonic time."""
    started = time.monotonic() if started is None else started
    display = Display(world.rank == 0 and not quiet)
    with signals.from_the_start(), open_session(settings, world, display) as session:
        with signals.while_training():
            summary = _run(session, started)
        session.engine.close()
        session.engine.ranks.free()
    return summary


def _in_folder(session: Session, work: Callable[[RunFolder], None]) -> None:
    """Rank 0 does the work, and all share its failure."""
    with session.engine.ranks.world.agreed():
        if session.folder:
            work(session.folder)


def _run(session: Session, started: float) -> dict[str, Any]:
    world, job, warn = session.engine.ranks.world, session.job, session.display.warn
    step = session.resumed.step if session.resumed else 0
    size = snapshot.checkpoint_bytes(job) if any(job.settings.save_interval) else 0
    _in_folder(session, lambda folder: check_space(folder, job.settings, step, size, warn))
    write_plan(session.path / PLAN, job, session.source.config, world, session.plan_figures)
    _in_folder(session, lambda folder: folder.begin(step))
    left = world.once(lambda: seconds_left(job.settings.time_limit, time.monotonic() - started, warn))
    profile = Profile(session.engine) if job.settings.profile else None
    loop = Loop(session, step, Deadline(left, size))
    loop.run()
    summary = summarise(session, loop.step, loop.totals)
    if profile:
        summary["profile"] = profile.gather()
        for line in describe_profile(summary["profile"]):
            session.display.say(line)
    _in_folder(session, lambda folder: folder.write_summary(summary))
    for line in describe_ending(session, summary, loop.saved_step):
        session.display.say(line)
    return summary


class Loop:
    def __init__(self, session: Session, step: int, deadline: Deadline) -> None:
        self._session, self._engine, self._settings = session, session.engine, session.job.settings
        self._strategy, self._world = session.engine.strategy, session.engine.ranks.world
        self._last = self._settings.max_steps or 0
        self._shortfall = shortfall(self._settings, session.resumed)
        self.step = step
        self.saved_step = step or None
        self.totals = Totals(**session.resumed.progress) if session.resumed else Totals()
        metrics = session.folder.metrics if session.folder else None
        self._journal = Journal(self._engine, metrics, session.display, self.totals, step)
        self._meetings = Meetings(session.engine.ranks, self._strategy.lockstep)
        self._deadline, self._saved_at = deadline, time.monotonic()
        self._skips_in_a_row = 0

    def run(self) -> None:
        display = self._session.display
        if self.step == 0 and self._settings.eval_every and len(self._session.corpus.held_out):
            self.totals.initial_eval_loss = self._evaluate()
            display.say(f"Held-out loss before training: {format_loss(self.totals.initial_eval_loss)}")
        with display.training(self.step, self._last):
            while self.step < self._last and self._run_period():
                pass

    def _next_meeting(self) -> int:
        settings, step = self._settings, self.step
        steps = [self._next_due(period) for period in (settings.eval_every, settings.save_interval[0])]
        others = (settings.stop_after, self._strategy.next_meeting(step))
        return min(*steps, *(other for other in others if other and other > step))

    def _next_due(self, period: int) -> int:
        return min(self._last, (self.step // period + 1) * period) if period else self._last

    def _run_period(self) -> bool:
        """Works up to a meeting and holds it. Returns whether to go on."""
        meeting = self._next_meeting()
        while self._work(meeting, meeting) and not self._meetings.summoned():
            pass
        arrived = time.perf_counter()
        step, wishes = self._meetings.roll_call(self._strategy.reached)
        waited = time.perf_counter() - arrived
        while self._work(step, meeting):
            pass
        arrived = time.perf_counter()
        figures = self._strategy.meet(step, final=step == self._last)
        waited += time.perf_counter() - arrived
        if not self._strategy.lockstep:
            waits = self._world.allgather(waited)
            waited, self._deadline.meeting = sum(waits) / len(waits), max(waits)
        self.step, self.totals.eval_loss = step, None  # An earlier one is not that of these weights.
        if self._is_due(self._settings.eval_every) and len(self._session.corpus.held_out):
            figures["eval_loss"] = self.totals.eval_loss = self._evaluate()
        self._journal.close_period(step, figures, waited)
        return self._act_on(wishes)

    def _act_on(self, wishes: Wishes) -> bool:
        if wishes.diverged:
            raise self._divergence(
                f"The loss or gradient was not finite {_MOST_SKIPS_IN_A_ROW[self._settings.precision]} times in "
                f"a row, by step {self.step}. Those updates were skipped, and no checkpoint holds them."
            )
        asked = wishes.signalled or wishes.out_of_time
        if asked and self.step < self._last:
            cause = "a signal asked for it" if wishes.signalled else "the time limit is near"
            self._session.display.say(f"Stopping after step {self.step:,}: {cause}")
        stops = asked or self.step in (self._settings.stop_after, self._last)
        every, seconds = self._settings.save_interval
        if (every or seconds) and (stops or wishes.save or self._is_due(every)):
            self._save()
            for text in [] if stops else warnings_about(self._strategy.totals()):
                self._session.display.warn(text)
        if self.step == self._last and len(self._session.corpus.held_out) and self.totals.eval_loss is None:
            # After the save, since the held-out data may be at fault and not the weights.
            raise self._divergence("The held-out loss at the end of the run is not finite.")
        return not stops

    def _is_due(self, period: int) -> bool:
        return self.step == self._last or (period > 0 and self.step % period == 0)

    def _sequences(self, step: int) -> Span:
        batch = self._settings.global_batch_size
        return (
            Span(step - 1, step)
            .scaled(batch)
            .shifted(-self._shortfall)
            .overlap(Span(0, self._session.sequences))
        )

    def _reader(self, read: Reader, first: int = 0) -> Reader:
        """Every micro-batch counts as progress, however long the step or the evaluation takes."""

        def read_and_beat(index: int) -> TokenSequence:
            self._session.watchdog.beat()
            return read(first + index)

        return read_and_beat

    def _work(self, limit: int, meeting: int) -> bool:
        """Does the next piece of work up to step `limit`, and returns whether there was one."""
        started, communicated = time.perf_counter(), self._world.clock.seconds
        if (work := self._strategy.claim(limit)) is None:
            return False
        batch, data = self._sequences(work.step), self._session.corpus.train
        mine = share(batch.size, self._session.job.grid.dp, work.share)
        rate = learning_rate(self._settings, work.step)
        outcome = self._engine.step(self._reader(data.__getitem__, batch.start), mine, work.step, rate)
        seconds = time.perf_counter() - started
        self._journal.record(
            Share(work.step, outcome, rate, seconds, self._world.clock.seconds - communicated), meeting
        )
        self._session.watchdog.beat()
        self._deadline.steps.append(seconds)
        self._skips_in_a_row = 0 if outcome.finite else self._skips_in_a_row + 1
        self._make_wishes(work.step)
        return True

    def _make_wishes(self, step: int) -> None:
        wishes, settings, deadline = self._meetings.wishes, self._settings, self._deadline
        wishes.signalled = signals.received() is not None
        wishes.diverged |= self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW[settings.precision]
        if deadline.is_near(self._next_due(settings.eval_every) - step):
            # A guess is no reason to stop: save now, and decide with the time that it took.
            wishes.save, wishes.out_of_time = True, not deadline.save_is_guessed
        interval = settings.save_interval[1]
        if interval and self._world.rank == 0 and time.monotonic() - self._saved_at >= interval:
            wishes.save = True

    @staticmethod
    def _divergence(cause: str) -> HpcoptError:
        error = HpcoptError(
            f"{cause} Use a lower --learning-rate, or a wider --precision, and check the model's weights."
        )
        error.shared = True
        return error

    def _evaluate(self) -> float | None:
        held_out, started = self._session.corpus.held_out, time.monotonic()
        outcome = self._engine.evaluate(self._reader(held_out.__getitem__), len(held_out))
        self._deadline.evaluation = time.monotonic() - started
        loss: float | None = finite_or_none(outcome.loss)
        return loss

    def _save(self) -> None:
        session, engine, started = self._session, self._engine, time.monotonic()
        path = checkpoint_path(session.path, self.step)
        state = RunState(
            step=self.step,
            sequences=self._sequences(self.step).stop,
            settings=self._settings.to_json(),
            config=session.source.config,
            layout=asdict(session.job.grid),
            base_fingerprint=session.base_fingerprint,
            data_fingerprint=session.corpus.fingerprint,
            data_sources=session.corpus.sources,
            optimizers=snapshot.optimizer_states(engine),
            strategy=self._strategy.totals(),
            progress=asdict(self.totals),
        )
        _in_folder(session, RunFolder.prepare_checkpoint)
        snapshot.save(engine, path, state, session.tokenizer_files)
        _in_folder(session, lambda folder: folder.prune(self._settings.keep_checkpoints, path))
        self.saved_step, self._saved_at = self.step, time.monotonic()
        self._deadline.saved(self._saved_at - started)
        self._meetings.wishes.save = False
