"""All that a pool's jobs agree on, as one small value. A *batch* is the number of one step's sequences."""

import json
import secrets
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hpcopt import __version__
from hpcopt.errors import DamagedFileError, InputError

FORMAT_VERSION = 1
Json = dict[str, Any]


def sealed(value: object) -> bytes:
    """JSON, after a line with its checksum."""
    text = json.dumps(value, default=vars, separators=(",", ":")).encode()
    return b"%08x\n" % zlib.crc32(text) + text


def unsealed(content: bytes, path: Path) -> Json:
    head, _, text = content.partition(b"\n")
    if head != b"%08x" % zlib.crc32(text) or not text:
        raise DamagedFileError(f"{path} fails its checksum.")
    return dict(json.loads(text))


@dataclass
class Seat:
    """A job's place in the pool. A job that loses it must take a new one, under a new number."""

    label: str
    patience: float
    """The seconds of silence after which others may take the seat away."""
    writes: int = 0
    """Changes with every version that the job writes, as its sign of life."""
    published: int = 0
    """The highest number among its parcels that the ledger has named."""
    claims: list[int] = field(default_factory=list)
    awaited: bool = False
    """Whether a round waits a moment for its push."""
    merged_in: int = 0
    """The round that took its last push."""
    about: Json = field(default_factory=dict)
    """For people."""


@dataclass
class Push:
    name: str
    seat: int
    label: str
    batches: list[int]
    base: int
    """The round whose centre it was measured from."""
    opens: bool
    """Whether it asks for a round, rather than joining the next."""


@dataclass
class Round:
    """One centre: that of the round before, moved by the parcel `name`. It holds batches 1 to `top` but for `holes`."""

    number: int
    name: str
    top: int
    holes: list[int]
    totals: Json
    figures: Json | None
    """Of its evaluation. None while that is due, which holds the log back."""
    log_end: int | None = None
    """The size of metrics.jsonl with its lines, once they are written."""

    @property
    def step(self) -> int:
        return self.top - len(self.holes)


class Saved(NamedTuple):
    step: int
    reason: str
    excess: float
    """Of its loss, above that of any sound model."""


@dataclass
class Ledger:
    format_version: int = FORMAT_VERSION
    hpcopt_version: str = __version__
    """Of the jobs that have seats."""
    identity: str = ""
    """Tells it from a pool that was later made in the same folder."""
    asked: Json = field(default_factory=dict)
    """The first job's flags, for a job that must make the pool in its place."""
    founded: list[str] = field(default_factory=list)
    """The files that were made for the run folder, in the founder's own."""
    length: int = 0
    joined: int = 0
    """The last seat's number."""
    seats: dict[int, Seat] = field(default_factory=dict)
    pushes: list[Push] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    """From the older of two checkpoints on. None before the pool is made."""
    merger: int = 0
    """Only spares the others the same work: the first merge to be entered counts."""
    parcel_seconds: float = 0.0
    """What a merge takes for each push, and for the sum."""
    keeper: int = 0
    """The seat that makes the pool, evaluates or saves."""
    checkpoints: list[Saved] = field(default_factory=list)
    evaluations: list[tuple[int, float | None]] = field(default_factory=list)
    dropped: list[Json] = field(default_factory=list)
    """Work that was given up since the last round."""
    failure: str = ""
    """Why the last founder was refused, or why the last keeper found the centre diverged."""
    stopped_early: bool = False
    finished: bool = False

    @classmethod
    def read(cls, content: bytes, path: Path) -> "Ledger":
        stored = unsealed(content, path)
        if stored["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{path} is of a pool in format {stored['format_version']}, made by hpcopt {stored['hpcopt_version']}, "
                f"and this job's hpcopt {__version__} has format {FORMAT_VERSION}.",
                "Give the job the pool's version.",
            )
        stored["seats"] = {int(number): Seat(**seat) for number, seat in stored["seats"].items()}
        stored["pushes"] = [Push(**push) for push in stored["pushes"]]
        stored["rounds"] = [Round(**each) for each in stored["rounds"]]
        stored["checkpoints"] = [Saved(*saved) for saved in stored["checkpoints"]]
        return cls(**stored)

    @property
    def last(self) -> Round:
        return self.rounds[-1]

    @property
    def is_trained(self) -> bool:
        return self.stopped_early or self.last.step == self.length

    @property
    def is_open(self) -> bool:
        """Whether a round is wanted. Once all batches are taken, no later push need come to ask for one."""
        return any(push.opens for push in self.pushes) or bool(self.pushes and not next(self.free(), None))

    @property
    def merge_seconds(self) -> float:
        return self.parcel_seconds * (len(self.seats) + 1)

    def round(self, number: int) -> Round | None:
        index = number - self.rounds[0].number
        return self.rounds[index] if 0 <= index < len(self.rounds) else None

    @property
    def bases(self) -> list[Round]:
        """The rounds that a job can start from."""
        steps = {saved.step for saved in self.checkpoints}
        return [each for each in self.rounds if each.step in steps]

    def add_seat(self, seat: Seat) -> None:
        """Another version may go on with a pool that rests."""
        if self.seats and self.hpcopt_version != __version__:
            raise InputError(
                f"The pool's jobs run hpcopt {self.hpcopt_version}, and this one runs {__version__}.",
                "Give it their version, or first stop them all with SIGTERM.",
            )
        self.hpcopt_version, self.identity = __version__, self.identity or secrets.token_hex(8)
        self.joined += 1
        self.seats[self.joined] = seat

    def _taken(self) -> set[int]:
        pushed, claimed = (p.batches for p in self.pushes), (seat.claims for seat in self.seats.values())
        return set(chain(*pushed, *claimed))

    def free(self) -> Iterator[int]:
        """Whatever is not in the centre, pushed or claimed. So no batch can be lost, however a job ends."""
        taken, rest = self._taken(), range(self.last.top + 1, self.length + 1)
        return (batch for batch in chain(self.last.holes, rest) if batch not in taken and not self.is_trained)

    def grant(self, number: int, used: list[int], count: int) -> None:
        """Unused claims go back, so that the earliest batches come first. The last ones are shared out."""
        seat = self.seats[number]
        seat.claims = list(used)
        fair = (self.length - self.last.step - len(self._taken())) // (2 * len(self.seats))
        seat.claims += islice(self.free(), min(count, max(1, fair)))

    def unseat(self, number: int) -> None:
        """Its pushes stay. An evaluation that it owes lapses, except the last."""
        del self.seats[number]
        if self.merger == number:
            self.merger = 0
        if self.keeper == number:
            self.keeper = 0
            for each in self.rounds:
                if each.figures is None and each.step < self.length:
                    each.figures = {}

    def drop(self, label: str, batches: list[int], why: str) -> None:
        if batches:
            self.dropped.append({"job": label, "batches": len(batches), "why": why})

    def reject(self, push: Push, why: str) -> None:
        """Its job's weights hold that work too, so the job must start again from the centre."""
        self.pushes.remove(push)
        self.drop(push.label, push.batches, why)
        if push.seat in self.seats:
            self.unseat(push.seat)

    def add_round(self, name: str, pushes: list[Push], totals: Json) -> None:
        last, batches = self.last, {batch for push in pushes for batch in push.batches}
        top = max(last.top, *batches)
        holes = [batch for batch in chain(last.holes, range(last.top + 1, top + 1)) if batch not in batches]
        self.rounds.append(Round(last.number + 1, name, top, holes, totals, {}))
        names = {push.name for push in pushes}
        self.pushes, self.merger = [push for push in self.pushes if push.name not in names], 0
        merged = {push.seat for push in pushes}
        for number, seat in self.seats.items():
            if number in merged:
                seat.merged_in = self.last.number
            else:
                seat.awaited = False

    def rewind(self, to: Round, staying: int = 0) -> None:
        """The batches of later rounds are free again, and every job that may hold them loses its seat."""
        self.rounds = [each for each in self.rounds if each.number <= to.number]
        self.checkpoints = [saved for saved in self.checkpoints if saved.step <= to.step]
        self.evaluations = [each for each in self.evaluations if each[0] <= to.step]
        self.pushes, self.stopped_early = [], False
        for number in self.seats.keys() - {staying}:
            self.unseat(number)

    def trim(self) -> None:
        """Forgets the rounds that no job needs: two checkpoints stay usable, in case one is damaged."""
        for base in [each for each in self.bases[:-1] if each.log_end is not None][-1:]:
            self.rounds = [each for each in self.rounds if each.number >= base.number]

    def is_garbage(self, name: str) -> bool:
        """Of a job's folder SEAT or a parcel SEAT-NUMBER. Once true it stays so, so an old ledger may judge."""
        seat, _, parcel = name.partition("-")
        if not seat.isdecimal() or int(seat) > self.joined:
            return False
        if any(push.name == name for push in self.pushes) or any(each.name == name for each in self.rounds):
            return False
        own = self.seats.get(int(seat))
        return own is None or (parcel.isdecimal() and int(parcel) <= own.published)
