"""What the engine asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array
from hpcopt.comm.group import Group
from hpcopt.config.settings import Settings
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.buffers import Buffer
from hpcopt.layout.job import RankSpec
from hpcopt.model.context import Context
from hpcopt.model.layers.head import Logits
from hpcopt.model.micro_batch import MicroBatch

View = Callable[[TokenSequence], TokenSequence]


class Objective(ABC):
    """The loss and each metric are sums over a step, which are then divided by the sum of `count`."""

    metrics: ClassVar[Mapping[str, str]] = {}
    """For each of `sums`, the name of its mean in metrics.jsonl."""
    reference_width: ClassVar[int] = 0
    """How many log-probabilities of the run's first model it needs as each sequence's `reference`.

    Given sequences without one, `compute` appends them to `scores`. The run finds them once, and saves them.
    """
    views: ClassVar[Sequence[View]] = (lambda sequence: sequence,)
    """What is scored of a sequence for its `reference`, each in a pass of its own."""
    baseline_view: ClassVar[int | None] = None
    """Given one of those, all sequences of a step first pass forward as that, and their loss becomes `baseline`."""
    baseline = 0.0
    teacher_logits: Callable[[], AbstractContextManager[Logits]] | None = None
    """For the same micro-batch, where the job has a teacher."""
    fits_graphs: ClassVar[bool] = False
    """Whether `compute` only calls operations, with numbers that follow from the batch's shape."""

    def __init__(self, settings: Settings, backend: Backend, cp: Group) -> None:
        """`cp` are the ranks that split each sequence. All ranks' shares of a sum are added up."""
        self.settings, self.backend, self.cp = settings, backend, cp
        self.begin()

    @classmethod
    def buffers(cls, part: RankSpec) -> list[Buffer]:
        return []

    def begin(self) -> None:
        """Before each step and each evaluation."""
        self.sums = dict.fromkeys(self.metrics, 0.0)
        self.scores: list[Array] = []
        """Where it is asked to score sequences, a row for each."""

    def count(self, batch: MicroBatch) -> int:
        """This rank's share of the normaliser."""
        return len(batch.targets)

    def loss_sum(self, on_device: float) -> float:
        """This rank's share, given what `compute` has added to its `loss`."""
        return on_device

    def means(self, sums: Mapping[str, float], count: int) -> dict[str, float]:
        return {metric: sums[name] / max(1, count) for name, metric in self.metrics.items()}

    def concern(self, line: Mapping[str, Any]) -> str | None:
        """What a line of metrics.jsonl shows to be going wrong, though the loss does not."""
        return None

    @abstractmethod
    def compute(
        self, ctx: Context, logits: Logits, batch: MicroBatch, loss: Array, scale: float | None
    ) -> None:
        """Adds a micro-batch's loss to `loss[0]`.

        Given a scale, it runs `Logits.backward` on every chunk, for that multiple of the loss. One that needs
        whole sequences first may go through the chunks twice.
        """
