"""Lets the ranks of a replica give up a step or an evaluation at the same micro-batch."""

from collections.abc import Callable
from typing import NamedTuple

from hpcopt.comm.group import Group
from hpcopt.comm.mailbox import Mailbox
from hpcopt.comm.ranks import Ranks

_TAG = 3


class Verdict(NamedTuple):
    stops: bool
    stands_in: bool
    """Whether this later stage could not read the micro-batch, so that it runs a filler and the step is dropped."""
    tokens: int
    """As the first stage read it."""


class Interrupt:
    """The first stage decides, and each stage tells the next. A collective would stall the pipeline."""

    def __init__(self, ranks: Ranks, *holders: Group) -> None:
        """`holders` have this same shard, and cannot run a micro-batch without each other."""
        self._together, self._pipeline = (ranks.tp, *holders), ranks.pipeline
        self._mailbox = Mailbox(ranks.pipeline, _TAG)
        self.requested: Callable[[], bool] = lambda: False
        """Asked on every rank between two micro-batches."""

    def agreed(self, first: bool, unreadable: bool, tokens: int) -> Verdict:
        """A request lets the `first` micro-batch run. One that the first stage could not read never runs."""
        stage = self._pipeline.rank
        requested = not first and self.requested()  # Asking also passes a later stage's signal on.
        stops = stands_in = False
        if stage == 0:
            stops = self._any(unreadable or requested)
        else:
            stops, tokens = self._mailbox.take()
            stands_in = not stops and self._any(unreadable)
        if stage + 1 < self._pipeline.size:
            self._mailbox.post(stage + 1, (stops, tokens))
        return Verdict(stops, stands_in, tokens)

    def _any(self, wanted: bool) -> bool:
        for group in self._together:
            wanted = bool(group.max([wanted])[0])
        return wanted

    def close(self) -> None:
        self._mailbox.flush()
