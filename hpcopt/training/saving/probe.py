"""Finite weights can still be ruined, so what is saved is first tried on a few training sequences."""

import math
import sys
from collections.abc import Sequence

from hpcopt.engine.runner import Outcome
from hpcopt.layout.spans import Span
from hpcopt.training.setup.session import Session

NOT_FINITE = sys.float_info.max
"""The excess loss of weights whose loss is not finite. JSON has no infinity."""
COLLAPSED = NOT_FINITE / 2
"""Of weights so large that a norm overflows and returns zeros, which makes the loss that of a uniform guess."""


class Probe:
    def __init__(self, session: Session) -> None:
        self._session, self._probed = session, Span(0, session.job.grid.dp)

    def move_on(self) -> None:
        """In fp16 one sequence may overflow and the next not."""
        self._probed = self._probed.shifted(self._probed.size)

    def _probe(self, centre: bool) -> Outcome:
        data, first = self._session.corpus.train, self._probed.start
        return self._session.engine.evaluate(lambda index: data[first + index], self._probed.size, centre)

    def excess_loss(self) -> float | None:
        """Collective. How far the loss on a few training sequences is above twice that of a uniform guess.

        None where they cannot be read.
        """
        if (excess := self._probe_excess()) != COLLAPSED:
            return excess
        # A barely trained model may have the loss of a uniform guess by chance, but not on other sequences too.
        self.move_on()
        return self._probe_excess()

    def _probe_excess(self) -> float | None:
        """Sequences without a target say nothing, so it looks further."""
        engine = self._session.engine
        outcomes = [self._probe(centre=True)]
        while not (outcomes[0].targets or outcomes[0].interrupted):
            if self._probed.size > len(self._session.corpus.train):
                return None
            self._probed = Span(self._probed.stop, self._probed.stop + 2 * self._probed.size)
            outcomes = [self._probe(centre=True)]
        if engine.strategy.centre:
            outcomes.append(self._probe(centre=False))
        if any(outcome.interrupted for outcome in outcomes):
            return None
        return self.excess([outcome.loss for outcome in outcomes])

    def excess(self, losses: Sequence[float]) -> float:
        if not all(map(math.isfinite, losses)):
            return NOT_FINITE
        uniform = math.log(self._session.job.spec.vocab)
        if any(math.isclose(loss, uniform, rel_tol=1e-6) for loss in losses):
            return COLLAPSED
        return max(0.0, max(losses) - 2 * uniform)
