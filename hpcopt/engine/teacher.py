"""A second model on the same ranks, which runs forward on each micro-batch just before the student."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import copy

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array
from hpcopt.comm.ranks import Ranks
from hpcopt.engine.declare import TEACHER
from hpcopt.engine.memory import Memory
from hpcopt.engine.runner import Runner
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.job import RankSpec
from hpcopt.model.context import Context
from hpcopt.model.layers.head import Logits
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.objectives.base import Objective


class _Unscored(Objective):
    def compute(
        self, ctx: Context, logits: Logits, batch: MicroBatch, loss: Array, scale: float | None
    ) -> None:
        """The head's input stays where it is, for `Teacher.logits`."""


class Teacher(Runner):
    def __init__(
        self, part: RankSpec, ranks: Ranks, backend: Backend, memory: Memory, start: Callable[..., None]
    ) -> None:
        """Collective. `backend` and `memory` are the student's."""
        # Providers are chosen for one model's shapes. Both models' work stays in one order on the device.
        backend = copy(backend)
        memory = memory.under(TEACHER, ("frozen", "nf4") if part.job.settings.method != "full" else ())
        start(backend, part, memory)
        super().__init__(part, ranks, backend, memory, _Unscored)

    def read(self, sequences: list[TokenSequence], first: int, tokens: int) -> None:
        self._batch = self._load(sequences, first, None, tokens, 0)
        self._pipeline.evaluate(iter([self._batch]), self._figures[:1])

    def logits(self) -> AbstractContextManager[Logits]:
        """Of the micro-batch that it read last."""
        return self._stage.logits(self._batch)

    def close(self) -> None:
        """The memory is the student's."""
        self.backend.synchronize()
        self.transports.close()
