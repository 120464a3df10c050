"""Which step did best on held-out data, and whether the run still improves."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hpcopt.config.groups.base import flag
from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.integers import ceil_div
from hpcopt.system.console import Warn


class Evaluation(NamedTuple):
    step: int
    loss: float | None
    """None if it was not finite."""
    reward: float | None = None

    @property
    def cost(self) -> tuple[float, float]:
        """A reward comes first, and the loss decides between equal ones."""
        return math.inf if self.reward is None else -self.reward, math.inf if self.loss is None else self.loss


class Evaluations:
    """The same on every rank, and stored in each checkpoint. The loss before training is not among them."""

    def __init__(self, stored: Iterable[Sequence[Any]] = ()) -> None:
        self.all: list[Evaluation] = []
        self.best: Evaluation | None = None
        """The earliest with the lowest cost."""
        self.since_best = 0
        for evaluation in stored:
            self.add(*evaluation)

    def add(self, step: int, loss: float | None, reward: float | None = None) -> None:
        if self.all and self.all[-1].step == step:  # A final exchange has replaced that step's model.
            before = Evaluations(self.all[:-1])
            self.all, self.best, self.since_best = before.all, before.best, before.since_best
        self.all.append(new := Evaluation(step, loss, reward))
        if loss is not None and (self.best is None or new.cost < self.best.cost):
            self.best, self.since_best = new, 0
        else:
            self.since_best += 1

    def repeats(self, loss: float | None) -> bool:
        return bool(self.all) and loss is not None and loss == self.all[-1].loss

    def end_run_at(self, step: int, patience: int) -> bool:
        """Only an evaluated step can be the end, so that the final model has a held-out loss."""
        return 0 < patience <= self.since_best and self.all[-1].step == step


def _asked(settings: Settings) -> list[str]:
    given = (name for name in ("keep_best", "early_stop") if name in settings.given)
    return [name for name in given if getattr(settings, name)]


def check_held_out(settings: Settings, held_out: bool) -> None:
    for name in _asked(settings):
        if not held_out:
            raise InputError(
                f"{flag(name)} compares held-out losses, and nothing is held out.",
                "Give --eval-data or a larger --val-split, or drop it.",
            )


def warn_if_idle(settings: Settings, warn: Warn) -> None:
    every, steps = settings.eval_every, settings.max_steps or 0
    count = ceil_div(steps, every) if every else 1
    # The first evaluation sets the best, and the last ends the run anyway.
    needed = {"keep_best": 2, "early_stop": settings.early_stop + 2}
    for name in _asked(settings):
        if count < needed[name]:
            warn(
                f"{flag(name)} does nothing here: it needs {needed[name]:,} held-out losses, and the run has "
                f"{count:,}. Evaluate more often with --eval-every."
            )
