"""AsyncSGD whose push and pull are packed, or travel behind the next steps, or both."""

from dataclasses import replace
from typing import Any

from hpcopt.comm.window import atomic_accesses_block
from hpcopt.config.groups.strategy import StrategyConfig
from hpcopt.config.settings import Settings
from hpcopt.layout.buffers import BF16, FP32, Buffer
from hpcopt.strategy.async_sgd import AsyncSgd
from hpcopt.strategy.background_sum import codec_of
from hpcopt.strategy.base import Figures
from hpcopt.strategy.channels import Channel, PackedChannel, PlainChannel, PostingChannel
from hpcopt.strategy.member import Member

_CHANGE = "strategy.change"


class BackgroundAsync(AsyncSgd):
    """x - pulled is what a replica has yet to push. A push adds what it sent to `pulled`, and a pull does

        x += r (c - pulled) and pulled += r (c - pulled)

    So the steps since, and what packing left out, stay in the replica. A push's staleness counts from the
    pull that its first step began with.
    """

    @classmethod
    def defaults(cls, settings: Settings, replicas: int) -> dict[str, Any]:
        plain, rounds = super().defaults(settings, replicas), 2 if settings.overlap else 1
        return plain | {
            "sync_every": max(1, settings.overlap),
            "expected_staleness": rounds * plain["expected_staleness"],
            "max_staleness": 2 * plain["max_staleness"],
        }

    @classmethod
    def sent_bytes(cls, settings: StrategyConfig, size: float, replicas: int) -> float:
        if (codec := codec_of(settings)) is None:
            return super().sent_bytes(settings, size, replicas)
        return size * (codec.block_bytes / codec.block + BF16.itemsize) * (replicas - 1) / replicas

    @classmethod
    def buffers(cls, settings: Settings, size: int, chunk: int, replicas: int) -> list[Buffer]:
        change, usual = Buffer(_CHANGE, (chunk,), FP32, "strategy", phase="update"), super().buffers
        if (codec := codec_of(settings)) is None:
            return [change, *usual(settings, size, chunk, replicas), *PlainChannel.buffers(size)]
        # An owner serves in the middle of a step, so its chunk cannot share the model's scratch.
        lasting = (replace(buffer, phase=None) for buffer in usual(settings, size, chunk, replicas))
        return [change, *lasting, *PackedChannel.buffers(codec, size, chunk, replicas)]

    def __init__(self, member: Member) -> None:
        super().__init__(member)
        self._channel: Channel
        if codec := codec_of(member.settings):
            self._channel = PackedChannel(member, self._shared, codec)
        elif atomic_accesses_block():
            self._channel = PostingChannel(member, self._shared)
            self._progress.duty = self._channel.serve
        else:
            self._channel = PlainChannel(member, self._shared)
        self._staged = self._travelling = False
        self._own = 0
        """This replica's admitted pushes. The next three count the others'."""
        self._at_launch = self._pulled_last = self._begun_with = 0

    @property
    def sent(self) -> float:
        return super().sent + sum(window.moved for window in self._channel.windows)

    def start(self, step: int, fresh_centre: bool) -> None:
        super().start(step, fresh_centre)
        self._begin_afresh()

    def _begin_afresh(self) -> None:
        pushes = self.member.peers.allgather(self._own)
        self._pulled_last = self._begun_with = sum(pushes) - self._own
        self._channel.reset(pushes)
        self.member.world.barrier()

    def between_layers(self) -> None:
        """The exchange leaves only now, or the claim of this step would have queued behind it."""
        self._launch()
        super().between_layers()
        self._channel.serve()

    def _launch(self) -> None:
        if self._staged:
            self._staged = False
            self._channel.launch()

    def _announce(self) -> tuple[Figures, float]:
        self._pushes_at_pull = self._begun_with + self._own
        figures, weight = super()._announce()
        self._own += "staleness" in figures
        return figures, weight

    def after_update(self) -> Figures:
        settings = self.member.settings
        self._tally["steps"] += 1
        self._local_steps += 1
        if self._local_steps >= settings.overlap:
            self._arrive()
        if self._local_steps < settings.sync_every:
            return {}
        figures, weight = self._announce()
        self._stage(weight)
        if not settings.overlap:
            self._arrive()
        self._begun_with = self._pulled_last
        return figures

    def _stage(self, weight: float) -> None:
        member, ops = self.member, self.member.backend.ops
        self._at_launch = member.replica.bcast(self._pushes.read() if self._leads else 0) - self._own
        self._channel.serve()
        self._channel.begin(weight, self._own)
        if not weight:  # The change is given up, as the pull will show.
            member.copy(member.state.master, self._pulled)
        for piece in self._channel.pieces:
            change = member.arrays[_CHANGE][: piece.size]
            ops.fill_zero(change)
            for place, x, pulled in member.walk(piece, (member.state.master, "read"), (self._pulled, "read")):
                ops.combine(change[place], 1.0, x, -1.0, pulled)
            self._channel.stage(piece, change)
            for place, pulled in member.walk(piece, (self._pulled, "update")):
                ops.combine(pulled, 1.0, pulled, 1.0, change[place])
        self._staged = self._travelling = True

    def _arrive(self) -> None:
        if not self._travelling:
            return
        member, ops = self.member, self.member.backend.ops
        self._launch()
        held, self._travelling = self._channel.finish(), False
        self._pulled_last = self._at_launch if held is None else -member.replica.max([-held])[0]
        ratio, master = member.settings.mixing(member.peers.size), member.state.master
        for piece in self._channel.pieces:
            centre = member.arrays[_CHANGE][: piece.size]
            self._channel.fetch(piece, centre)
            for place, x, pulled in member.walk(piece, (master, "update"), (self._pulled, "update")):
                move = centre[place]
                ops.combine(move, ratio, move, -ratio, pulled)
                ops.combine(x, 1.0, x, 1.0, move)
                ops.combine(pulled, 1.0, pulled, 1.0, move)
        member.publish()

    def settle(self, whole: bool = False) -> None:
        """What is left travels as it is, so the centre lacks nothing."""
        self._arrive()
        if not self._local_steps and codec_of(self.member.settings):
            self._add_change(self.member.settings.push_weight)
        self.member.world.barrier()
        self._channel.serve()
        super().settle(whole)
        self._begin_afresh()

    def close(self) -> None:
        self._arrive()
        super().close()
        for window in self._channel.windows:
            window.free()
