"""Which of a pool's jobs contributed when, gathered from its log in little memory."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MOST_SLICES = 200


@dataclass
class Slice:
    """Whole rounds that follow each other, with each job's steps in them."""

    start: float
    end: float
    steps: Counter[str] = field(default_factory=Counter)
    late: Counter[str] = field(default_factory=Counter)


class Drop(NamedTuple):
    job: str
    """Empty if the whole pool went back."""
    seconds: float
    batches: int
    why: str


@dataclass
class JobHistory:
    jobs: dict[str, float] = field(default_factory=dict)
    """The seconds that each has spent on steps, in the order in which they appeared."""
    drops: list[Drop] = field(default_factory=list)
    _slices: list[Slice] = field(default_factory=lambda: [Slice(0.0, 0.0)])
    _round: float | None = None

    @property
    def seconds(self) -> float:
        return self._slices[-1].end

    def _is_wide(self, piece: Slice) -> bool:
        return piece.end - piece.start > self.seconds / MOST_SLICES

    def add(self, job: str, step: Mapping[str, float], dropped: Any) -> None:
        self.drop(dropped)
        if step.get("round") != self._round and self._is_wide(self._slices[-1]):
            self._slices.append(Slice(self.seconds, self.seconds))
        last, self._round = self._slices[-1], step.get("round")
        last.end += step["step_s"]
        last.steps[job] += 1
        last.late[job] += "late" in step
        self.jobs[job] = self.jobs.get(job, 0.0) + step.get("job_step_s", 0.0)

    def drop(self, dropped: Iterable[Mapping[str, Any]]) -> None:
        with suppress(LookupError, TypeError, ValueError, OverflowError):  # The line's step still counts.
            for each in dropped:
                self.drops.append(
                    Drop(str(each["job"]), self.seconds, int(each["batches"]), str(each["why"]))
                )
                self.jobs.setdefault(self.drops[-1].job, 0.0)

    def slices(self) -> list[Slice]:
        """The early ones were cut while the run was short, and are joined here."""
        joined: list[Slice] = []
        for piece in self._slices:
            if joined and not self._is_wide(joined[-1]):
                last = joined.pop()
                piece = Slice(last.start, piece.end, last.steps + piece.steps, last.late + piece.late)
            joined.append(piece)
        return joined
