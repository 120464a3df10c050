"""One job's life in a pool. Between two steps it follows the centre, pushes, and takes its turn at merging."""

import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from hpcopt.errors import DamagedFileError, DivergenceError, HpcoptError, InputError
from hpcopt.pool.folder import PoolFolder
from hpcopt.pool.keeping import Keeper
from hpcopt.pool.ledger import Json, Ledger, Push, Round, Saved
from hpcopt.pool.lines import round_lines
from hpcopt.pool.period import LOOKS_A_ROUND, period_for
from hpcopt.pool.seat import MISSING_SECONDS, Clock, OwnSeat, Unseated
from hpcopt.pool.worker import Fault, Terms, Worker

_LINGER = 0.1
"""The share of a round that a job may wait for the rest of an exchange, rather than train past it."""
_MOST_VAIN_WAITS = 5
"""Jobs of one speed fall into step within so many rounds. Others then try only every tenth."""
_LONGEST_PAUSE = 2.0


@dataclass(frozen=True)
class Participant:
    folder: PoolFolder
    worker: Worker
    label: str
    patience: float
    asked: Json
    say: Callable[[str], None]
    show: Callable[[list[Json]], None]
    """Gets the lines of each new round."""
    clock: Clock = field(default_factory=Clock)
    is_stuck: Callable[[], bool] = lambda: False
    """Asked from another thread, during long work."""

    def run(self) -> bool:
        """Returns whether the run is finished, rather than this job stopped."""
        take_seat = partial(OwnSeat, self.folder, self.clock, self.label, self.patience, self.is_stuck)
        while not (own := take_seat()).ledger.finished:
            try:
                if not ((start := self._start(own)) and _Shift(self, own, *start).work()):
                    own.leave()
                    return False
            except _Again:
                pass
            except Unseated:
                if not own.ledger.finished:
                    self.say("This job has lost its place in the pool, and starts again from the centre")
            except HpcoptError as error:
                # Without a seat the job's files are swept away, which is the cause of any failure.
                if own.leave(partial(self._fail, own, error)):
                    raise
            finally:
                if own.number not in own.ledger.seats:
                    self.folder.adopt()
                    self.folder.remove([self.folder.files / str(own.number)])
        return True

    def _fail(self, own: OwnSeat, error: HpcoptError, ledger: Ledger) -> None:
        ledger.drop(self.label, ledger.seats[own.number].claims, f"it failed. {error.cause}")
        if isinstance(error, InputError) and not ledger.rounds and ledger.keeper == own.number:
            ledger.asked, ledger.failure = {}, error.cause
        if isinstance(error, DivergenceError) and ledger.keeper == own.number:
            ledger.failure = error.cause

    def _start(self, own: OwnSeat) -> tuple[Terms, Round] | None:
        """Waits for the pool or makes it, and loads its newest checkpoint. None if the job must stop first."""
        pause, path = 0.02, self.folder.files / str(own.number)
        while not own.ledger.rounds:
            if not own.ledger.keeper and own.change(lambda ledger: self._offer_to_found(own, ledger)):
                self._found(own, path)
                raise _Again
            if self.worker.must_stop():
                return None
            if pause == 0.02 and (founder := own.ledger.seats.get(own.ledger.keeper)):
                self.say(f"Waiting for job {founder.label} to make the pool")
            self.clock.sleep(pause := min(1.2 * pause, _LONGEST_PAUSE, self.patience / 8))
            own.look()
        if self.worker.must_stop():
            return None
        self.folder.adopt()
        base = own.ledger.bases[-1]
        try:
            with own.busy():
                return self.worker.load(path, base), base
        except HpcoptError as error:
            own.change()
            if base.name in {each.name for each in own.ledger.bases}:
                if not (isinstance(error, CheckpointFault) and own.change(lambda new: _pass_over(new, base))):
                    raise
                self.say(f"Passing over step {base.step:,}: {error.cause}")
            own.leave()
            raise _Again from None

    def _offer_to_found(self, own: OwnSeat, ledger: Ledger) -> bool:
        if ledger.rounds or ledger.keeper:
            return False
        if ledger.failure and not self.asked.keys() & {"model", "data"}:
            raise InputError(
                f"The job that began this pool was refused: {ledger.failure}",
                "Start one with --model or --data.",
            )
        agrees = all(
            ledger.asked.get(name, value) == value
            for name, value in json.loads(json.dumps(self.asked)).items()
        )
        ledger.failure = ""
        ledger.keeper, ledger.asked = own.number, ledger.asked | self.asked if agrees else self.asked
        return True

    def _found(self, own: OwnSeat, path: Path) -> None:
        asked = own.ledger.asked
        with own.busy():
            founding = self.worker.found(path, asked)

        def enter(ledger: Ledger) -> None:
            ledger.length, ledger.asked = founding.length, {}
            ledger.founded = [f"{path.name}/{name}" for name in founding.files]
            ledger.rounds = [Round(0, "", 0, [], founding.totals, {}, log_end=0)]
            ledger.checkpoints = [Saved(0, "base", 0.0)]

        own.leave(enter)


class _Again(Unseated):
    """The job has given its seat up itself."""


class CheckpointFault(DamagedFileError):
    """Of the checkpoint that a job starts from."""


def _pass_over(ledger: Ledger, base: Round) -> bool:
    ledger.checkpoints = [saved for saved in ledger.checkpoints if saved.step != base.step]
    return bool(ledger.bases)


@dataclass
class _Leaving:
    """A push whose files are being written."""

    push: Push
    about: Json
    packing_seconds: float
    sent_in: int
    """The newest round when it left."""


class _Shift:
    """The work of one seat."""

    def __init__(self, job: Participant, own: OwnSeat, terms: Terms, base: Round) -> None:
        self._job, self._own, self._terms, self._worker = job, own, terms, job.worker
        self._folder, self._clock, self._keeper = job.folder, job.clock, Keeper(own, job.worker, terms)
        self._at = self._pushed_at = base.number
        """The round whose centre this job has; and that with its last push."""
        self._news_from = own.ledger.last.number
        self._steps: list[Json] = []
        """Since the last push."""
        self._leaving: _Leaving | None = None
        self._is_owed = False
        """Whether its last push is still to come back in a round."""
        self._step_seconds = self._push_seconds = self._fetch_seconds = 0.0
        self._vain_waits = 0.0
        self._epoch = -math.inf
        """What turns this job's clock into the pool's seconds of training."""

    def work(self) -> bool:
        """Returns whether the run is finished."""
        own, pause = self._own, 0.0
        own.change(lambda ledger: ledger.seats[own.number].about.update(self._terms.about))
        while True:
            started = self._clock.now()
            self._exchange()
            if own.ledger.finished:
                return True
            if self._worker.must_stop():
                self._stop()
                return own.ledger.finished
            if self._train():
                own.longest_turn, pause = max(0.9 * own.longest_turn, self._clock.now() - started), 0.0
            else:
                self._clock.sleep(pause := min(1.3 * pause + 0.002, _LONGEST_PAUSE, own.seat.patience / 8))

    @property
    def _cost(self) -> float:
        return self._push_seconds + self._own.ledger.merge_seconds + self._fetch_seconds

    @property
    def _period(self) -> int:
        if self._terms.period_is_fixed or not self._step_seconds:
            return self._terms.period
        ledger = self._own.ledger
        return period_for(
            self._terms.period, self._cost / self._step_seconds, ledger.length / max(1, len(ledger.seats))
        )

    @property
    def _round_seconds(self) -> float:
        return self._period * self._step_seconds

    def _brief(self, seconds: float) -> float:
        """How long to wait for what should take so long."""
        budget = _LINGER * self._round_seconds
        return 2 * budget if seconds < budget else 0.0

    def _exchange(self) -> None:
        self._own.look(at_most_every=self._round_seconds / LOOKS_A_ROUND if self._steps else 0.0)
        self._follow()
        pushes = self._wants_to_push()
        if pushes:
            self._start_push(opens=len(self._steps) >= self._period or not self._next_batch())
        self._finish_push(self._brief(self._push_seconds) if pushes else 0.0)
        if self._is_owed and len(self._steps) > self._period and not self._own.ledger.is_open:
            self._own.change(self._ask_for_round)
        self._close_round()
        if pushes and not self._leaving and self._brief(self._cost):
            self._linger()
        if self._at == self._own.ledger.last.number:
            self._keeper.do_duty(self._own.ledger.last)

    def _ask_for_round(self, ledger: Ledger) -> bool:
        """A push that missed its round waits for the next, which no other job may be left to open."""
        waiting = [push for push in ledger.pushes if push.seat == self._own.number and not push.opens]
        for push in waiting:
            push.opens = True
        return bool(waiting)

    def _linger(self) -> None:
        """Steps that are taken before the round comes back start from an older centre, and are worth less."""
        if self._vain_waits > _MOST_VAIN_WAITS:
            self._vain_waits -= 0.1
            return
        budget = _LINGER * self._round_seconds + self._cost
        end = self._clock.now() + budget
        while self._is_owed and self._own.seat.awaited and self._clock.now() < end:
            self._clock.sleep(budget / 8)
            self._own.look()
            self._close_round()
        self._vain_waits = max(0.0, self._vain_waits + (1 if self._is_owed else -0.25))

    def _close_round(self) -> None:
        if not self._leaving and self._is_round_due() and self._own.change(self._offer_to_merge):
            self._merge()
        self._follow()

    def _next_batch(self) -> int | None:
        own = self._own
        used = [step["batch"] for step in self._steps] + (self._leaving.push.batches if self._leaving else [])

        def left() -> set[int]:
            return set(own.seat.claims).difference(used)

        if not left() and next(own.ledger.free(), None):
            own.change(lambda ledger: ledger.grant(own.number, used, max(self._period, len(used))))
        return min(left(), default=None)

    def _train(self) -> bool:
        own = self._own
        if not self._steps and self._at < own.ledger.last.number - 1:  # It is catching up.
            return False
        if (batch := self._next_batch()) is None:
            return False
        position, started = max(batch, own.ledger.last.step + 1), self._clock.now()
        if self._step_seconds:
            step = self._worker.train(batch, position)
        else:
            with own.busy(however_long=True):  # It may compile, and nothing says how long it should take.
                step = self._worker.train(batch, position)
        if step:
            self._steps.append(step | {"batch": batch})
            self._step_seconds = _smoothed(self._step_seconds, self._clock.now() - started)
        return True

    def _wants_to_push(self) -> bool:
        if not self._steps or self._is_owed:
            return False
        if "skipped" in self._steps[-1] and self._next_batch():  # A broken job must not use batches up.
            return False
        missed_a_round = self._at > self._pushed_at
        is_due = len(self._steps) >= self._period or self._own.ledger.is_open or missed_a_round
        return is_due or not self._next_batch()

    def _start_push(self, opens: bool) -> None:
        started, name = self._clock.now(), self._own.new_parcel()
        batches = [step["batch"] for step in self._steps]
        push = Push(name, self._own.number, self._job.label, batches, self._pushed_at, opens)
        with self._own.busy():
            about = self._worker.start_push(self._folder.files / name) | {"steps": self._steps}
        self._leaving = _Leaving(push, about, self._clock.now() - started, self._own.ledger.last.number)
        self._steps, self._is_owed = [], True

    def _finish_push(self, wait: float) -> None:
        if not (leaving := self._leaving) or (seconds := self._worker.pushed(wait)) is None:
            return
        own, push, started = self._own, leaving.push, self._clock.now()
        self._folder.describe_parcel(push.name, leaving.about)

        def enter(ledger: Ledger) -> None:
            is_late = any(each.opens for each in ledger.pushes) or ledger.last.number > leaving.sent_in
            ledger.pushes.append(replace(push, opens=push.opens and not is_late))
            ledger.seats[own.number].awaited = ledger.is_open
            own.publish(ledger)
            ledger.grant(own.number, [step["batch"] for step in self._steps], len(push.batches) + 1)

        own.change(enter)
        self._leaving = None
        self._push_seconds = _smoothed(
            self._push_seconds, leaving.packing_seconds + seconds + self._clock.now() - started
        )

    def _is_round_due(self) -> bool:
        own, ledger = self._own, self._own.ledger
        if not ledger.is_open:
            return False
        if ledger.merger not in (0, own.number):  # Its own claim is left from a merge that came to nothing.
            waited = own.unchanged("merger", (ledger.merger, ledger.last.number))
            usual = 3 * ledger.merge_seconds + 2 * self._step_seconds + 0.1 * own.seat.patience
            return waited > (usual if ledger.parcel_seconds else 30 * own.seat.patience)
        pushed = {push.seat for push in ledger.pushes}
        awaited = any(seat.awaited and seat.claims and n not in pushed for n, seat in ledger.seats.items())
        grace = 1.5 * self._step_seconds + 2 * self._push_seconds + self._round_seconds / LOOKS_A_ROUND
        return own.unchanged("open", ledger.last.number) > grace or not awaited

    def _offer_to_merge(self, ledger: Ledger) -> bool:
        is_due, ledger.merger = self._is_round_due(), self._own.number
        return is_due

    def _merge(self) -> None:
        own, folder, ledger, started = self._own, self._folder, self._own.ledger, self._clock.now()
        pushes, faults = list[tuple[Push, Json]](), dict[str, Fault]()
        for push in ledger.pushes:
            try:
                if about := folder.about(push.name):
                    pushes.append((push, about))
                else:
                    faults[push.name] = "missing"
            except DamagedFileError:
                faults[push.name] = "damaged"
        while pushes:
            name, steps = own.new_parcel(), dict.fromkeys((push.seat for push, _ in pushes), 0)
            for push, _ in pushes:
                steps[push.seat] += len(push.batches)
            indexes = {folder.files / push.name: sys.intern(about["index"]) for push, about in pushes}
            final = ledger.last.step + sum(steps.values()) == ledger.length
            with own.busy():
                index = self._worker.merge(folder.files / name, indexes, list(steps.values()), final)
            if isinstance(index, str):
                self._enter_round(ledger, name, index, pushes, started)
                break
            own.change()
            # Another job may have been faster, and have swept the pushes away.
            if own.ledger.last.name != ledger.last.name:
                return
            faults |= {path.name: fault for path, fault in index.items()}
            pushes = [(push, about) for push, about in pushes if push.name not in faults]
        if faults:
            own.change(lambda ledger: self._reject(ledger, faults))
        self._keeper.write_log()
        folder.sweep()

    def _is_lost(self, name: str, fault: Fault) -> bool:
        return fault != "missing" or self._own.unchanged(name, fault) > MISSING_SECONDS

    def _reject(self, ledger: Ledger, faults: dict[str, Fault]) -> None:
        for push in [push for push in ledger.pushes if push.name in faults]:
            if self._is_lost(push.name, faults[push.name]):
                ledger.reject(push, f"its push was {faults[push.name]}")

    def _enter_round(
        self, seen: Ledger, name: str, index: str, pushes: list[tuple[Push, Json]], started: float
    ) -> None:
        own, merged = self._own, [push for push, _ in pushes]
        names = {push.name for push in merged}
        lines, totals = round_lines(seen, pushes, self._clock.now() + self._epoch)
        self._folder.describe_parcel(name, {"index": index, "lines": lines})

        def enter(ledger: Ledger) -> bool:
            if ledger.last.name != seen.last.name or not names <= {push.name for push in ledger.pushes}:
                return False
            ledger.add_round(name, merged, totals)
            ledger.dropped = ledger.dropped[len(seen.dropped) :]
            ledger.parcel_seconds = _smoothed(
                ledger.parcel_seconds, (self._clock.now() - started) / (len(merged) + 1)
            )
            own.publish(ledger)
            self._keeper.take_duty(ledger)
            return True

        own.change(enter)

    def _follow(self, wait: float | None = None) -> None:
        """Applies the rounds that have arrived."""
        own = self._own
        self._epoch = max(self._epoch, own.ledger.last.totals["seconds"] - self._clock.now())
        while self._at < own.ledger.last.number:
            held = own.ledger.round(self._at)
            if held and held.figures is None and own.ledger.keeper == own.number:
                self._keeper.do_duty(held)
            if (following := own.ledger.round(self._at + 1)) is None:  # It is too slow to follow.
                self._hand_in()
                self._start_again()
            started, parcel = self._clock.now(), self._folder.files / following.name
            owes_duty = own.ledger.keeper == own.number
            patient = owes_duty or not self._step_seconds or following is not own.ledger.last
            state: float | Fault | None = "missing"
            try:
                if about := self._folder.about(following.name):
                    brief = own.seat.patience / 8 if patient else self._brief(self._fetch_seconds)
                    state = self._worker.fetch(parcel, about["index"], brief if wait is None else wait)
                    if isinstance(state, float):
                        started = self._clock.now() - state
                        self._apply(following, about)
            except DamagedFileError:
                state = "damaged"
            if isinstance(state, str) and self._is_lost(following.name, state):
                self._keeper.lose(following, state)
                self._start_again()
            if not isinstance(state, float):
                return
            self._fetch_seconds = _smoothed(self._fetch_seconds, self._clock.now() - started)
            if following.number < own.ledger.last.number:
                own.look(at_most_every=own.seat.patience / 8)

    def _apply(self, following: Round, about: Json) -> None:
        ledger = self._own.ledger
        holds_push = self._own.seat.merged_in == following.number
        parcel, final = self._folder.files / following.name, following.step == ledger.length
        with self._own.busy():
            is_whole = self._worker.apply(parcel, about["index"], holds_push, final)
        if not is_whole:
            self._start_again()
        self._at = following.number
        if holds_push or not (self._steps or self._is_owed):
            self._pushed_at, self._is_owed = self._at, False
        if self._at > self._news_from:
            self._job.show(about["lines"])

    def _start_again(self) -> NoReturn:
        lost = [step["batch"] for step in self._steps]
        self._own.leave(lambda ledger: ledger.drop(self._job.label, lost, "it could not read a round"))
        raise Unseated

    def _hand_in(self) -> None:
        for _ in range(2):
            while self._leaving:
                self._finish_push(self._own.seat.patience / 8)
                self._own.look()
            if self._steps:
                self._start_push(opens=False)

    def _stop(self) -> None:
        """The last job to go brings the centre into a checkpoint, for export."""
        own = self._own
        self._hand_in()

        def leave_to_others(ledger: Ledger) -> bool:
            ledger.unseat(own.number)
            return bool(ledger.seats)

        if own.change(leave_to_others):
            return
        if own.ledger.pushes:
            self._merge()
        self._follow(wait=own.seat.patience / 2)
        if self._at == own.ledger.last.number:
            self._keeper.do_duty(own.ledger.last, stops=True)


def _smoothed(before: float, now: float) -> float:
    """Quick to fall, since a first measurement may hold a compilation."""
    return now if now < before / 2 or not before else 0.7 * before + 0.3 * now
