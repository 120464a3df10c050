"""What EASGD's rules share: local steps, and an Allreduce every tau of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import cycle
from typing import Any

from hpcopt.backend.flat import Flat
from hpcopt.config.groups.strategy import StrategyConfig
from hpcopt.config.settings import Settings
from hpcopt.layout.buffers import FP32, FP64, Buffer
from hpcopt.layout.state import MODEL, StateSpec
from hpcopt.strategy.base import Figures, Strategy
from hpcopt.strategy.member import Member

SPREAD, MOVE = 0, 1
CHUNK, _NEXT_CHUNK, SQUARES = "strategy.chunk", "strategy.next_chunk", "strategy.squares"


class Periodic(Strategy, ABC):
    """Every replica holds the same centre, which changes only at an exchange."""

    centre: Flat

    @classmethod
    def state(cls, settings: StrategyConfig) -> list[StateSpec]:
        return [StateSpec("centre", "strategy", saved=MODEL)]

    @classmethod
    def buffers(cls, settings: Settings, size: int, chunk: int, replicas: int) -> list[Buffer]:
        # A second chunk is prepared while the first is summed. Offloaded state opens only one at a time.
        overlaps = replicas > 1 and settings.device != "cpu" and settings.offload == "none"
        buffers = [
            Buffer(CHUNK, (chunk,), FP32, "strategy", phase="update"),
            Buffer(SQUARES, (2,), FP64, "strategy"),
        ]
        if overlaps and not settings.in_background:
            buffers.append(Buffer(_NEXT_CHUNK, (chunk,), FP32, "strategy", phase="update"))
        return buffers

    @classmethod
    def steps_past_centre(cls, settings: StrategyConfig, step: int) -> int:
        return step % settings.sync_every

    def __init__(self, member: Member) -> None:
        super().__init__(member)
        self.centre = member.flats["centre"]
        self._scratch, self._squares = member.arrays[CHUNK], member.arrays[SQUARES]
        self._scratches = cycle((self._scratch, member.arrays.get(_NEXT_CHUNK, self._scratch)))

    def next_sync_point(self, step: int) -> int:
        period = self.member.settings.sync_every
        return (step // period + 1) * period

    def meet(self, step: int, final: bool) -> Figures:
        member = self.member
        if not final and step % member.settings.sync_every:
            return {}
        member.backend.ops.fill_zero(self._squares)
        self._exchange()
        squares = member.world.sum(member.backend.to_host(self._squares)) / member.peers.size
        return {"spread": math.sqrt(squares[SPREAD]), "centre_moved": math.sqrt(squares[MOVE])}

    @abstractmethod
    def _exchange(self) -> None:
        """Also measures the centre's move."""

    def _summed(self, items: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
        """Yields each item once its first entry, a part of the next of `_scratches`, is summed over the replicas."""
        transport, started = self.member.transport, []
        for item in items:
            self._count_sum(item[0])
            if _NEXT_CHUNK not in self.member.arrays:
                transport.all_reduce(item[0])
                yield item
                continue
            # A sum is waited for only once the next has started, so that it hides their copies.
            started.append((transport.start_all_reduce(item[0]), item))
            if len(started) == 2:
                pending, earlier = started.pop(0)
                pending.wait()
                yield earlier
        for pending, last in started:
            pending.wait()
            yield last
