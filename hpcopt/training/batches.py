"""Where the loop gets each step's sequences."""

from typing import Protocol

from hpcopt.engine.runner import Reader
from hpcopt.layout.spans import Span, share
from hpcopt.training.setup.session import Session


class BatchSource(Protocol):
    def batch(self, step: int, replica: int) -> tuple[Reader, Span] | None:
        """A reader of the step's batch, and the places in it that are this replica's. None if it was interrupted."""


class CorpusBatches:
    """The training data in its order, which `read` indexes."""

    def __init__(self, session: Session, read: Reader) -> None:
        self._session, self._read = session, read

    def batch(self, step: int, replica: int) -> tuple[Reader, Span]:
        first, stop = self._session.sequences_of(step)
        mine = share(stop - first, self._session.job.grid.dp, replica)
        return lambda index: self._read(first + index), mine
