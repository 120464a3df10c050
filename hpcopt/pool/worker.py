"""What the protocol asks of a job. Its ranks answer in `training/pool`, and a simulation in the tests."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from hpcopt.pool.ledger import Json, Ledger, Round, Saved

Fault = Literal["damaged", "not finite", "missing"]


@dataclass(frozen=True)
class Founding:
    length: int
    totals: Json
    files: list[str]
    """Of the job's own folder, for the run folder. Among them is the checkpoint of step 0."""


@dataclass(frozen=True)
class Terms:
    """What follows from a job's settings and layout."""

    period: int
    period_is_fixed: bool
    eval_every: int | None
    """None without held-out data."""
    save_steps: int
    save_seconds: float
    about: Json


@dataclass(frozen=True)
class Kept:
    """What evaluating and saving have changed."""

    figures: Json
    evaluations: list[tuple[int, float | None]]
    checkpoints: list[Saved]
    stops_early: bool


class Worker(Protocol):
    """A *parcel* is a folder with a push or a round's sum. Its `index` says which rank's file holds what."""

    def found(self, own: Path, asked: Json) -> Founding:
        """Prepares the data and the first weights in the job's own folder."""

    def load(self, own: Path, base: Round) -> Terms:
        """Starts afresh from that round's checkpoint."""

    def must_stop(self) -> bool: ...

    def train(self, batch: int, position: int) -> Json | None:
        """Returns the step's metrics, or None if it was interrupted. The rate is that of step `position`."""

    def start_push(self, parcel: Path) -> Json:
        """Returns its `index`, `bytes` and `source_tokens`. The files are written behind training."""

    def pushed(self, wait: float) -> float | None:
        """The seconds that writing took, once it is done."""

    def merge(
        self, parcel: Path, pushes: Mapping[Path, str], steps: list[int], final: bool
    ) -> str | dict[Path, Fault]:
        """Writes the weighted sum of the pushes of jobs with so many steps. Returns its index, or what is wrong."""

    def fetch(self, parcel: Path, index: str, wait: float) -> float | Fault | None:
        """Reads and checks a sum behind training. The seconds that it took, once it is here."""

    def apply(self, parcel: Path, index: str, holds_push: bool, final: bool) -> bool:
        """Returns whether it could still be read. If not, the job's centre is of no use."""

    def keep(self, ledger: Ledger, at: Round, evaluates: bool, reason: str | None) -> Kept | None:
        """Evaluates the centre, and saves it if there is a reason or it is the best.

        None if a signal cut the last evaluation short, which then stays due.
        """

    def conclude(self, ledger: Ledger) -> None:
        """Writes the summary."""
