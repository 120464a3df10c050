"""What the training loop asks of a strategy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from hpcopt.backend.flat import Flat, walk
from hpcopt.backend.ops import Array
from hpcopt.comm.transport import ring_bytes
from hpcopt.config.groups.strategy import StrategyConfig
from hpcopt.config.settings import Settings
from hpcopt.layout.buffers import FP32, Buffer
from hpcopt.layout.spans import Span
from hpcopt.layout.state import StateSpec
from hpcopt.optim.local import Pull
from hpcopt.strategy.member import Member

Figures = dict[str, Any]
_HIGH_MOMENTUM = 0.8


def has_high_momentum(settings: Settings) -> bool:
    """Whether the local optimizer keeps so much that a centre with longer steps, or momentum, would overshoot."""
    if settings.optimizer == "sgd":
        return settings.momentum >= _HIGH_MOMENTUM
    if settings.optimizer == "muon":
        return not settings.is_open("momentum") and settings.momentum > _HIGH_MOMENTUM
    return not settings.is_open("adam_beta1") and settings.adam_beta1 >= _HIGH_MOMENTUM


@dataclass(frozen=True)
class Work:
    """One replica's share of one step's global batch."""

    step: int
    share: int


class Strategy:
    """Replicas work alone until a *sync point*, which falls on the same step for all of them.

    Its traits are the class's own attributes and methods, so that plans and files can read them.
    Every other method is called on all ranks of a replica; `start`, `meet`, `totals` and `close` on all replicas.
    """

    lockstep: ClassVar[bool] = False
    """Whether replicas share one gradient, one loss and one optimizer state."""
    one_sided: ClassVar[bool] = False
    """Whether replicas exchange through MPI windows, each at its own pace, so that no run repeats another."""
    traffic: ClassVar[str] = "centre"
    """What travels between replicas."""

    @classmethod
    def defaults(cls, settings: Settings, replicas: int) -> dict[str, Any]:
        """Those that differ from the options' own."""
        return {}

    @classmethod
    def state(cls, settings: StrategyConfig) -> list[StateSpec]:
        """What it keeps beside the replica's weights. That on the device moves with the optimizer's state."""
        return []

    @classmethod
    def buffers(cls, settings: Settings, size: int, chunk: int, replicas: int) -> list[Buffer]:
        """Its other memory, for `size` trained elements."""
        return []

    @classmethod
    def period(cls, settings: StrategyConfig) -> int:
        """Steps between exchanges."""
        return 1 if cls.lockstep else settings.sync_every

    @classmethod
    def sent_bytes(cls, settings: StrategyConfig, size: float, replicas: int) -> float:
        """By one rank in one exchange, for `size` trained elements."""
        return ring_bytes(replicas, FP32.itemsize * size)

    @classmethod
    def over_mpi(cls, settings: StrategyConfig) -> bool:
        """Whether its traffic goes through host memory and MPI, even where NCCL could serve."""
        return cls.one_sided

    @classmethod
    def steps_past_centre(cls, settings: StrategyConfig, step: int) -> int:
        """Of an unfinished run at a sync point: the steps that only the replicas hold."""
        return 0

    @classmethod
    def fixed(cls, settings: StrategyConfig) -> set[str]:
        """The settings that its memory depends on, so that they cannot change once it is built."""
        return {"strategy", "sync_group", "compress", "topk_fraction", "overlap"}

    @classmethod
    def warnings(cls, settings: Settings, replicas: int) -> Iterator[str]:
        return iter(())

    centre: Flat | None = None
    """The model that is evaluated and exported, where that is not the replica's own."""
    centre_share: Sequence[Span]
    """What this rank fills in when the centre is set."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.centre_share = member.buckets
        self.reached = 0
        """The last step that this replica has worked on."""
        self._sent = 0.0

    @property
    def sent(self) -> float:
        """The bytes that this rank has moved between its peers and itself."""
        return self._sent

    @property
    def pull(self) -> Pull | None:
        """What the local optimizer adds to each update."""
        return None

    def start(self, step: int, fresh_centre: bool) -> None:
        """Once the weights are loaded, and the centre too unless `fresh_centre`."""
        self.reached = step
        if self.centre and fresh_centre:
            self.member.copy(self.member.state.master, self.centre, self.centre_share)

    def claim(self, limit: int) -> Work | None:
        """The next work up to step `limit`."""
        if self.reached >= limit:
            return None
        self.reached += 1
        return Work(self.reached, self.member.peers.rank)

    def next_sync_point(self, step: int) -> int | None:
        """The first step after `step` at which the strategy itself needs a sync point."""
        return None

    def between_layers(self) -> None:
        """A chance to serve other replicas during a long step."""

    def after_update(self) -> Figures:
        """Also called after a skipped update. Returns figures for this replica's work."""
        return {}

    def meet(self, step: int, final: bool) -> Figures:
        return {}

    def notice_edits(self) -> None:
        """The weights may have been changed outside a step."""

    def complete(self) -> None:
        """Called on all replicas before the centre is read. Waits for what is on its way there."""

    def settle(self) -> None:
        """Called on all replicas. Afterwards the declared state and `totals` hold everything."""
        self.complete()

    def _count_sum(self, values: Array) -> None:
        self._sent += ring_bytes(self.member.peers.size, values.nbytes)

    def average(self) -> None:
        """Sets every replica, and the centre, to the replicas' mean. Called on all of them."""
        member = self.member
        for _, x in walk(member.buckets, (member.state.master, "update")):
            member.transport.all_reduce(x)
            self._count_sum(x)
            member.backend.ops.combine(x, 1 / member.peers.size, x)
        member.publish()
        if self.centre:
            member.copy(member.state.master, self.centre)

    def summarise(self, shares: Sequence[Figures]) -> Figures:
        """Rank 0 merges what `after_update` returned for the shares of one step."""
        return {}

    def totals(self) -> Figures:
        """For the summary and checkpoints; collective over all ranks."""
        return {}

    def restore_totals(self, totals: Figures) -> None:
        pass

    def close(self) -> None:
        pass
