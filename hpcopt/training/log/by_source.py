"""The tokens that each source of a mixture has given, and the held-out loss of each."""

import numpy as np

from hpcopt.engine.runner import Outcome
from hpcopt.layout.batch import TokenSequence
from hpcopt.strategy.base import Figures
from hpcopt.training.log.metrics import Totals
from hpcopt.training.setup.session import Session


class BySource:
    def __init__(self, session: Session, before: Totals) -> None:
        self._corpus, self._engine, self._beating = session.corpus, session.engine, session.beating
        self._before, self._all_before = before.source_tokens, before.tokens
        self._read: dict[int, int] = {}
        self._tokens = np.zeros(len(self._corpus.source_prints), np.int64)
        self.losses: Figures = {}
        """Of the last evaluation."""

    def read(self, index: int) -> TokenSequence:
        sequence = self._corpus.train[index]
        self._read[index] = len(sequence.tokens)
        return sequence

    def end_step(self, done: bool) -> None:
        """All ranks of a replica read the same sequences, so its leader counts."""
        if done and self._corpus.mixture and self._engine.ranks.leads:
            for index, tokens in self._read.items():
                self._tokens[self._corpus.mixture.locate(index)[0]] += tokens
        self._read.clear()

    def tokens(self, in_all: int) -> list[int]:
        """Collective. Without a mixture, the data is one source."""
        if not self._corpus.mixture:
            return [self._before[0] + in_all - self._all_before if self._before else in_all]
        return list((self._engine.ranks.world.sum(self._tokens) + (self._before or 0)).tolist())

    def evaluate(self) -> Outcome:
        """Collective. The loss over all held-out targets."""
        if not (sources := self._corpus.held_out_by_source):
            held_out = self._corpus.held_out
            return self._engine.evaluate(self._beating(held_out.__getitem__), len(held_out))
        loss_sum, targets, tokens, sums = 0.0, 0, 0, dict[str, float]()
        for number, held_out in sources.items():
            outcome = self._engine.evaluate(self._beating(held_out.__getitem__), len(held_out))
            if outcome.interrupted:
                return outcome
            self.losses[f"eval_loss_{number}"] = outcome.loss
            loss_sum += outcome.loss_sum
            targets += outcome.targets
            tokens += outcome.tokens
            sums = {name: sums.get(name, 0.0) + value for name, value in outcome.sums.items()}
        return Outcome(loss_sum, targets, tokens, sums=sums)
