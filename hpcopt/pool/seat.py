"""One job's seat in a pool: how it changes the ledger, shows that it lives, and notices who does not."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

from hpcopt.errors import HpcoptError
from hpcopt.pool.folder import PoolFolder
from hpcopt.pool.ledger import Ledger, Seat

PATIENCE = 20.0
"""The least seconds of silence after which a job counts as dead, unless --hang-timeout is shorter."""
MISSING_SECONDS = 90.0
"""NFS may deny a file for a minute."""
SECONDS_A_SEAT = 2.0
"""Of patience, so that signs of life do not crowd the ledger of a large pool."""


class Unseated(Exception):
    """The job must take a new seat, and start again from a checkpoint."""


class Clock:
    """A job's own. No reading of it is ever compared with another job's."""

    now, sleep = staticmethod(time.monotonic), staticmethod(time.sleep)

    @contextmanager
    def repeating(self, work: Callable[[], object], seconds: float) -> Iterator[None]:
        ended = threading.Event()

        def repeat() -> None:
            with suppress(Unseated, HpcoptError):  # The job's next change meets the same.
                while not ended.wait(seconds):
                    work()

        thread = threading.Thread(target=repeat, name="hpcopt-seat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


class OwnSeat:
    def __init__(
        self,
        folder: PoolFolder,
        clock: Clock,
        label: str,
        patience: float,
        is_stuck: Callable[[], bool] = lambda: False,
    ) -> None:
        self.folder, self.clock, self._least_patience = folder, clock, patience
        self._is_stuck, self.longest_turn = is_stuck, 0.0
        """The second is the time between two chances to write."""
        self._seen: dict[Hashable, tuple[object, float]] = {}
        self.number, self._parcels, self._stuck = 0, 0, (-1, 0.0)
        folder.refresh()
        while not folder.ledger.finished:
            ledger = folder.draft()
            ledger.add_seat(Seat(label, patience, about={"written": time.time()}))
            if folder.commit(ledger):
                self.number = ledger.joined
                break
            self._catch_up()
        self._written = self._looked = clock.now()

    @property
    def ledger(self) -> Ledger:
        return self.folder.ledger

    @property
    def seat(self) -> Seat:
        if self.number not in self.ledger.seats:
            raise Unseated
        return self.ledger.seats[self.number]

    def _catch_up(self) -> None:
        pause = 0.002
        while not self.folder.refresh(outdated=True):
            self.clock.sleep(pause := min(2 * pause, 2.0))
            if pause > 0.1:  # The draft may have failed for another reason than a successor.
                return self._check_not_stuck(2 * pause)
        return None

    def _check_not_stuck(self, waited: float) -> None:
        """Adds up waits, rather than reading the clock, since the job may have been frozen."""
        version, before = self._stuck
        self._stuck = self.folder.version, waited + (before if version == self.folder.version else 0.0)
        if self._stuck[1] > 2 * MISSING_SECONDS:
            raise self.folder.gone()

    def change(self, edit: Callable[[Ledger], object] = lambda _: None) -> bool:
        """`edit` gets the newest ledger, perhaps several times, and returns False to leave it as it is."""
        while True:
            writes, ledger = self.seat.writes + 1, self.folder.draft()
            seat = ledger.seats[self.number]
            seat.writes, seat.about["written"] = writes, time.time()
            seat.patience = self._patience(ledger)
            if edit(ledger) is False:
                return False
            if not self.folder.commit(ledger):
                self._catch_up()
                if self.seat.writes != writes:
                    continue
            self._written = self.clock.now()
            return True

    def _patience(self, ledger: Ledger) -> float:
        crowding = SECONDS_A_SEAT * len(ledger.seats) * min(1.0, self._least_patience / PATIENCE)
        return max(self._least_patience, 6 * self.longest_turn, crowding)

    def look(self, at_most_every: float = 0.0) -> None:
        """Reads the news, shows a sign of life if one is due, and takes silent jobs' seats away."""
        if self.clock.now() - self._looked >= at_most_every:
            self.folder.refresh()
            self._looked = self.clock.now()
        if max(self.clock.now() - self._written, self.longest_turn) > self.seat.patience / 3:
            self.change()
        if self._silent(self.ledger):
            self.change(self._unseat_silent)

    def unchanged(self, what: Hashable, value: object) -> float:
        """For how long this job has seen it have that value."""
        if what not in self._seen or self._seen[what][0] != value:
            self._seen[what] = value, self.clock.now()
        return self.clock.now() - self._seen[what][1]

    def _silent(self, ledger: Ledger) -> list[int]:
        others = ((number, seat) for number, seat in ledger.seats.items() if number != self.number)
        return [number for number, seat in others if self.unchanged(number, seat.writes) > seat.patience]

    def _unseat_silent(self, ledger: Ledger) -> bool:
        for number in (silent := self._silent(ledger)):
            seat = ledger.seats[number]
            ledger.drop(seat.label, seat.claims, f"it was silent for {seat.patience:.0f} s")
            ledger.unseat(number)
        return bool(silent)

    @contextmanager
    def busy(self, however_long: bool = False) -> Iterator[None]:
        """Around work of unknown length, which must leave the ledger alone."""

        def show_life() -> None:
            if however_long or not self._is_stuck():
                self.change()

        with self.clock.repeating(show_life, self.seat.patience / 4):
            yield

    def new_parcel(self) -> str:
        self._parcels += 1
        self.folder.open_parcel(name := f"{self.number}-{self._parcels}")
        return name

    def publish(self, ledger: Ledger) -> None:
        ledger.seats[self.number].published = self._parcels

    def leave(self, edit: Callable[[Ledger], object] = lambda _: None) -> bool:
        """Returns whether the job still had its seat."""

        def leave(ledger: Ledger) -> None:
            edit(ledger)
            if self.number in ledger.seats:
                ledger.unseat(self.number)

        try:
            return self.change(leave)
        except Unseated:
            return False
