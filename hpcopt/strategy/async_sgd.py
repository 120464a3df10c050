"""Asynchronous SGD: replicas push their changes to a shared centre and pull it, and wait for nobody."""

import math
from collections import Counter as Tally
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcopt.backend.flat import Flat, PartialFlat, walk
from hpcopt.comm.window import Counter, Progress, Window
from hpcopt.config.groups.strategy import StrategyConfig
from hpcopt.config.settings import Settings
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP32, Buffer
from hpcopt.layout.state import MODEL, StateSpec
from hpcopt.strategy.base import Figures, Strategy, Work, has_high_momentum
from hpcopt.strategy.member import Member
from hpcopt.strategy.shared_centre import SharedCentre

_MIXING, _MIXING_FOR_MUON = ("0.5", 1.4), ("0.3", 1.8)
"""The mixing ratio, and the weight of all replicas' pushes together."""


class AsyncSgd(Strategy):
    """A push's staleness is the number of other replicas' pushes that were admitted since its pull."""

    one_sided = True
    centre: Flat

    @classmethod
    def defaults(cls, settings: Settings, replicas: int) -> dict[str, Any]:
        values: dict[str, Any] = {
            "max_staleness": max(10, 2 * replicas),
            "expected_staleness": replicas - 1,
            "push_weight": 1 / replicas,
        }
        if replicas == 1:
            return values
        # Stale pushes add momentum of their own, and on top of 0.9 the centre overshoots.
        values["adam_beta1"], (ratio, weight) = 0.6, _MIXING
        if settings.optimizer == "muon":
            values["momentum"], (ratio, weight) = 0.8, _MIXING_FOR_MUON
        # What a replica keeps of its own steps foretells the pushes that it has not seen, so pushes can weigh more.
        may_mix = settings.is_open("mixing_ratio") or settings.mixing_ratio == ratio
        if may_mix and not (settings.in_background or has_high_momentum(settings)):
            values |= {"mixing_ratio": ratio, "push_weight": weight / replicas}
        return values

    @classmethod
    def state(cls, settings: StrategyConfig) -> list[StateSpec]:
        return [
            StateSpec("centre", "strategy", place="mpi", saved=MODEL),
            StateSpec("pulled", "strategy", shared=False),
        ]

    @classmethod
    def buffers(cls, settings: Settings, size: int, chunk: int, replicas: int) -> list[Buffer]:
        return [
            Buffer("strategy.chunk", (chunk,), FP32, "strategy", phase="update"),
            *[Buffer("strategy.host_chunk", (chunk,), FP32, "strategy", "host")] * (settings.device != "cpu"),
            Buffer("strategy.window", (ceil_div(size, replicas),), FP32, "strategy", "mpi"),
        ]

    def __init__(self, member: Member) -> None:
        super().__init__(member)
        self._shared = SharedCentre(member)
        self.centre = PartialFlat(self._shared, member.buckets)
        self.centre_share = member.spans_of([self._shared.own_part])
        self._counters = Window(member.world, 2, np.dtype(np.int64))
        self._claims, self._pushes = Counter(self._counters, 0), Counter(self._counters, 1)
        self._progress = Progress(member.world, threaded=member.peers.size > 1)
        self._pulled = member.flats["pulled"]
        self._pushes_at_pull = self._local_steps = 0
        self._leads = member.replica.rank == 0
        self._tally: Tally[str] = Tally()
        self._histogram: Tally[int] = Tally()

    @property
    def sent(self) -> float:
        return self._shared.window.moved

    def start(self, step: int, fresh_centre: bool) -> None:
        member = self.member
        super().start(step, fresh_centre)
        member.copy(member.state.master, self._pulled)
        self._pushes_at_pull, self._local_steps = self._pushes.read(), 0
        if member.world.rank == 0:
            self._claims.set(step * member.peers.size)
        member.world.barrier()

    def claim(self, limit: int) -> Work | None:
        replicas = self.member.peers.size
        claimed = self.member.replica.bcast(self._claims.take(limit * replicas) if self._leads else None)
        if claimed is None:
            return None
        self.reached = claimed // replicas + 1
        return Work(self.reached, claimed % replicas)

    def between_layers(self) -> None:
        self._progress.poll()

    def after_update(self) -> Figures:
        self._tally["steps"] += 1
        self._local_steps += 1
        if self._local_steps < self.member.settings.sync_every:
            return {}
        figures = self.push()
        self.pull_centre()
        return figures

    def _admit(self) -> tuple[int, bool]:
        settings = self.member.settings
        bound = math.inf if settings.no_bounded_staleness else settings.max_staleness
        before = self._pushes.take(self._pushes_at_pull + bound + 1)
        if before is None:
            return self._pushes.read() - self._pushes_at_pull, False
        return before - self._pushes_at_pull, True

    def _announce(self) -> tuple[Figures, float]:
        """Counts a push, and returns its figures and its weight, which is zero if it is dropped."""
        member, settings = self.member, self.member.settings
        staleness, admitted = member.replica.bcast(self._admit() if self._leads else (0, False))
        self._local_steps = 0
        self._tally["pushes" if admitted else "dropped"] += 1
        if not admitted:
            return {"dropped": True}, 0.0
        self._histogram[staleness] += 1
        unexpected = max(0, staleness - settings.expected_staleness)
        return {"staleness": staleness}, settings.push_weight * settings.staleness_penalty**unexpected

    def _add_change(self, weight: float) -> None:
        member = self.member
        for span, x, pulled in walk(member.owned, (member.state.master, "read"), (self._pulled, "read")):
            change = self._shared.scratch[: span.size]
            member.backend.ops.combine(change, 1.0, x, -1.0, pulled)
            member.backend.ops.combine(change, weight, change)
            self._shared.add_scratch(member.gapless.locate(span))

    def push(self) -> Figures:
        figures, weight = self._announce()
        if weight:
            self._add_change(weight)
        return figures

    def pull_centre(self, whole: bool = False) -> None:
        member = self.member
        ratio = 1.0 if whole else member.settings.mixing(member.peers.size)
        # Counted first, so that a push that this pull may have missed in part counts as unseen.
        self._pushes_at_pull = member.replica.bcast(self._pushes.read() if self._leads else 0)
        for _, centre, x in walk(member.owned, (self.centre, "read"), (member.state.master, "update")):
            member.backend.ops.combine(x, ratio, centre, 1 - ratio, x)
        member.broadcast_copies(member.state.master)
        member.copy(member.state.master, self._pulled)
        member.publish(with_copies=False)

    def meet(self, step: int, final: bool) -> Figures:
        self.reached = step
        self.settle()
        return {}

    def average(self) -> None:
        """The centre holds all replicas' work already; a mean of their older pulls would lose some."""
        self.settle(whole=True)

    def notice_edits(self) -> None:
        """An edit counts as a local step, so that it is pushed."""
        if self._local_steps:
            return
        member, to_host = self.member, self.member.backend.to_host
        pieces = walk(member.owned, (member.state.master, "read"), (self._pulled, "read"))
        edited = [not np.array_equal(to_host(x), to_host(pulled)) for _, x, pulled in pieces]
        self._local_steps = member.replica.max([any(edited)])[0]

    def settle(self, whole: bool = False) -> None:
        """Leaves nothing unpushed, and every replica with a pull of the centre at rest."""
        if self._local_steps:
            self.push()
        self.member.world.barrier()
        self.pull_centre(whole)
        self.member.world.barrier()

    def summarise(self, shares: Sequence[Figures]) -> Figures:
        values = [share["staleness"] for share in shares if "staleness" in share]
        figures: Figures = {"dropped_pushes": sum("dropped" in share for share in shares)}
        if values:
            figures |= {"staleness_mean": sum(values) / len(values), "staleness_max": max(values)}
        return figures

    def totals(self) -> Figures:
        gathered = self.member.peers.allgather((self._tally, self._histogram))
        histogram: Tally[int] = sum((counts for _, counts in gathered), Tally())
        pushes = max(1, histogram.total())
        return {
            "staleness_mean": sum(value * count for value, count in histogram.items()) / pushes,
            "staleness_max": max(histogram, default=0),
            "staleness_histogram": [histogram[value] for value in range(max(histogram, default=0) + 1)],
            "replicas": [
                {name: tally[name] for name in ("steps", "pushes", "dropped")} for tally, _ in gathered
            ],
        }

    def restore_totals(self, totals: Figures) -> None:
        peers = self.member.peers
        self._tally, self._histogram = Tally(), Tally()
        if len(totals["replicas"]) != peers.size:
            return
        self._tally.update(totals["replicas"][peers.rank])
        if peers.rank == 0:
            self._histogram.update({value: n for value, n in enumerate(totals["staleness_histogram"]) if n})

    def close(self) -> None:
        self.member.world.barrier()
        self._progress.close()
        self._counters.free()
        self._shared.window.free()
