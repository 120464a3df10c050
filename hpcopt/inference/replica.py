"""Replicas answer their prompts alone, between sync points, at which they hand the answers to rank 0."""

import time
from collections.abc import Callable, Iterator

from hpcopt.comm.ranks import Ranks
from hpcopt.data.rewards import Rewards, Scored, total
from hpcopt.errors import HpcoptError
from hpcopt.inference.answers_file import AnswersFile
from hpcopt.inference.batch import Batch
from hpcopt.inference.prompts import Prompt, Prompts, Record
from hpcopt.system import signals

MEETING_SECONDS = 1.0
BATCHES_AHEAD = 32
"""How far replicas may run ahead of the first missing answer. It bounds what waits in rank 0's memory."""

Progress = Callable[[int, int], None]


class AnsweringReplica:
    def __init__(
        self,
        prompts: Prompts,
        share: Iterator[Prompt],
        batch: Batch,
        ranks: Ranks,
        file: AnswersFile | None,
        rewards: Rewards | None,
    ) -> None:
        """Only rank 0 has the `file` and the `rewards`."""
        self._rewards, self._scores = rewards, ranks.world.bcast(bool(rewards))
        self._prompts, self._share, self._batch, self._ranks, self._file = prompts, share, batch, ranks, file
        self._next: Prompt | None = None
        self._records: list[tuple[Record, Scored | None]] = []
        self._failure: HpcoptError | None = None
        """Kept for the sync point, so that no replica's answers are lost."""

    def run(self, prompts: int, progress: Progress) -> str | None:
        """Collective. Ends when the file has so many answers, or returns the signal that stopped it."""
        world = self._ranks.world
        while (written := self._meet()) < prompts:
            progress(written + len(self._file.waiting if self._file else ()), prompts)
            if world.max([bool(signals.received())])[0]:
                return next(filter(None, world.allgather(signals.received())))
            self._work(min(prompts, written + BATCHES_AHEAD * self._batch.size * self._ranks.dp.size))
        return None

    def _meet(self) -> int:
        """Returns the number of answers in the file."""
        gathered = self._ranks.dp.gather(self._records) if self._ranks.leads else []
        self._records = []
        with self._ranks.world.agreed():
            if self._file:
                self._add(self._file, [answer for theirs in gathered for answer in theirs])
            if self._failure:
                raise self._failure
        return self._ranks.world.bcast(self._file.counts.answers if self._file else 0)

    def _add(self, file: AnswersFile, answers: list[tuple[Record, Scored | None]]) -> None:
        records = [record for record, _ in answers]
        if self._rewards:
            scores = self._rewards.score([each for _, each in answers if each])
            for record, own in zip(records, scores, strict=True):
                record |= {"reward": total(own)} | ({"rewards": own} if len(own) > 1 else {})
        file.add(records)

    def _work(self, last_row: int) -> None:
        """A replica that is alone waits for nobody, so it meets after every pass."""
        due, late = time.monotonic() + (MEETING_SECONDS if self._ranks.dp.size > 1 else 0), False
        while True:
            try:
                self._admit(last_row)
            except HpcoptError as error:  # Reading may fail on one rank alone.
                self._failure = error
            if self._ranks.tp.max([late or bool(self._failure) or not self._batch.running])[0]:
                return
            try:
                for answer in self._batch.step():
                    prompt, tokens = answer.prompt, answer.tokens
                    record = self._prompts.record(prompt, tokens, answer.stopped)
                    scored = self._prompts.scored(prompt, tokens, record) if self._scores else None
                    self._records.append((record, scored))
            except HpcoptError as error:
                self._failure = error
                return
            late = time.monotonic() >= due

    def _admit(self, last_row: int) -> None:
        while prompt := self._next or next(self._share, None):
            self._next = prompt
            if prompt.row > last_row or not self._batch.admit(prompt):
                return
            self._next = None
