"""What a logger is told, and what it must do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

SAY, WARN, FAIL = "hpcopt says: ", "hpcopt warns: ", "hpcopt fails: "
"""Begin the lines that a logger's process sends to rank 0."""


@dataclass(frozen=True)
class LogRequest:
    """The first line of a logger's input, as JSON. The second and last is the run's status."""

    folder: str
    metrics: str
    first_step: int
    """The step after which this job begins. An earlier job may have logged later ones."""
    initial_eval_loss: float | None
    has_held_out: bool
    settings: dict[str, Any]


class Logger(Protocol):
    next_step: int
    """Where it wants to begin; it has the steps before."""

    def log(self, step: int, scalars: Mapping[str, float]) -> None: ...
    def flush(self) -> None: ...
    def close(self, failed: bool) -> None: ...
