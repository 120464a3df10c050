"""EASGD's carry rule, which is DiLoCo (Douillard et al. 2023) with exchanges that may be small, and late."""

from collections import deque
from collections.abc import Iterator, Sequence
from math import sqrt
from typing import Any

from hpcopt.backend.flat import Flat, walk
from hpcopt.backend.ops import Array, SgdStep
from hpcopt.config.groups.strategy import StrategyConfig
from hpcopt.config.settings import Settings
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP32, Buffer
from hpcopt.layout.spans import Span, cut
from hpcopt.layout.state import StateSpec
from hpcopt.strategy.background_sum import BackgroundSum, codec_of, declare_sums, sent_bytes
from hpcopt.strategy.base import Figures, has_high_momentum
from hpcopt.strategy.member import Member
from hpcopt.strategy.periodic import MOVE, SPREAD, Periodic

_VELOCITY, _CORRECTION, MOVE_BUFFER = "outer_momentum", "correction", "strategy.move"

_TUNED: dict[str, dict[str, Any]] = {
    "none": {"sync_every": 3, "outer_learning_rate": 0.8, "outer_momentum": 0.45, "adam_beta1": 0.5},
    "topk": {"sync_every": 2, "outer_learning_rate": 1.0, "outer_momentum": 0.5, "adam_beta1": 0.6},
}
_TUNED_FOR_MUON: dict[str, dict[str, Any]] = {
    "none": {"sync_every": 2, "outer_learning_rate": 0.65, "outer_momentum": 0.65, "momentum": 0.75},
    "topk": {"outer_momentum": 0.6, "momentum": 0.7, "topk_fraction": 0.09},
}
"""docs/performance.md has the runs that found these. Quantised exchanges take those of plain ones."""


def _pieces(settings: StrategyConfig, size: int, chunk: int) -> tuple[int, int]:
    """Their length, and how many leave at one step. Under overlap they take turns, to load the link evenly."""
    turns = settings.sync_every if settings.overlap else 1
    at_once = ceil_div(size, turns * chunk)
    return ceil_div(size, turns * at_once), at_once


def _outer_step(settings: StrategyConfig, replicas: int) -> SgdStep:
    """From the replicas' summed change. The velocity starts as zeros, so no step needs to count as the first."""
    return SgdStep(
        settings.outer_learning_rate, settings.outer_momentum, dampening=0.0, nesterov=True,
        weight_decay=0.0, count=2, gradient_scale=-1 / replicas,
    )  # fmt: skip


class Carry(Periodic):
    """A replica sends q = compress(x - c). The centre takes a Nesterov step d along mean(q), and then

        x += alpha (d - q)

    So what was not sent stays in the replica. Under overlap that correction is made some steps later.
    """

    @classmethod
    def defaults(cls, settings: Settings, replicas: int) -> dict[str, Any]:
        kind = "topk" if settings.compress == "topk" else "none"
        tuned = _TUNED[kind] | (_TUNED_FOR_MUON[kind] if settings.optimizer == "muon" else {})
        if settings.optimizer == "muon" and kind == "none":
            # Orthogonalised steps are equally long however noisy, so the mean of more of them is shorter.
            tuned["outer_learning_rate"] = round(
                tuned["outer_learning_rate"] * sqrt(min(16, max(4, replicas)) / 4), 2
            )
        if has_high_momentum(settings):
            tuned = tuned | {"outer_learning_rate": 1.0, "outer_momentum": 0.0}
        return tuned | {"sync_every": max(tuned["sync_every"], settings.overlap)}

    @classmethod
    def over_mpi(cls, settings: StrategyConfig) -> bool:
        return settings.in_background

    @classmethod
    def fixed(cls, settings: StrategyConfig) -> set[str]:
        names = super().fixed(settings)
        if settings.strategy == "easgd":
            names.add("easgd_rule")
        if settings.overlap:
            names.add("sync_every")
        return names

    @classmethod
    def sent_bytes(cls, settings: StrategyConfig, size: float, replicas: int) -> float:
        return sent_bytes(codec_of(settings), size, replicas)

    @classmethod
    def state(cls, settings: StrategyConfig) -> list[StateSpec]:
        specs = super().state(settings)
        if settings.outer_momentum:
            specs.append(StateSpec(_VELOCITY, "strategy", saved=f"strategy/{_VELOCITY}"))
        if settings.overlap:
            specs.append(StateSpec(_CORRECTION, "strategy", shared=False, saved=_CORRECTION))
        return specs

    @classmethod
    def buffers(cls, settings: Settings, size: int, chunk: int, replicas: int) -> list[Buffer]:
        length, at_once = _pieces(settings, size, chunk)
        buffers = super().buffers(settings, size, length, replicas)
        buffers.append(Buffer(MOVE_BUFFER, (length,), FP32, "strategy", phase="update"))
        if cls.over_mpi(settings):
            buffers += declare_sums(codec_of(settings), length, at_once * max(1, settings.overlap), replicas)
        return buffers

    @classmethod
    def steps_past_centre(cls, settings: StrategyConfig, step: int) -> int:
        # Under overlap, of the piece that was sent longest ago.
        steps = settings.sync_every - 1 if settings.overlap else step % settings.sync_every
        leaves_a_rest = settings.in_background or settings.easgd_alpha < 1
        return min(step, max(1, steps)) if leaves_a_rest else steps

    def __init__(self, member: Member) -> None:
        super().__init__(member)
        settings = member.settings
        self._pieces = list(cut([Span(0, member.gapless.size)], len(self._scratch)))
        self._move = member.arrays[MOVE_BUFFER]
        self._sums = BackgroundSum(member, codec_of(settings)) if self.over_mpi(settings) else None
        self._in_flight: deque[Sequence[Span]] = deque()
        self._corrected: Flat = member.flats.get(_CORRECTION, member.state.master)

    def next_sync_point(self, step: int) -> int:
        return step + 1 if self.member.settings.overlap else super().next_sync_point(step)

    def between_layers(self) -> None:
        """What a sync point sent leaves only now, or the sync point's own small messages would queue behind it."""
        if self._sums:
            self._sums.poll()

    def _turn(self, step: int) -> Sequence[Span]:
        period = self.member.settings.sync_every
        return self._pieces[step % period :: period]

    def meet(self, step: int, final: bool) -> Figures:
        delay = self.member.settings.overlap
        if final and not self.member.settings.ends_with_outer_step:
            self.average()  # The replicas' exact mean holds all that they have not sent.
            return {}
        if not delay:
            return super().meet(step, final)
        if len(self._in_flight) == delay:
            self._receive()
        self._correct(self._turn(step - delay))
        self._send(self._turn(step))
        return {}

    def _exchange(self) -> None:
        if self._sums:
            self._send(self._pieces)
            self.complete()
        else:
            for total, piece in self._summed(self._distances()):
                self._move_centre(piece, total)
        self.member.publish()

    def distance(self, piece: Span) -> Array:
        """x - c. Only a tensor's owner sends it, since its copies lie in other blocks and would round differently."""
        member, ops = self.member, self.member.backend.ops
        flats = (member.state.master, self.centre, member.flats.get(_CORRECTION))
        distance = next(self._scratches)[: piece.size]
        ops.fill_zero(distance)
        for place, x, centre, pending in member.walk(piece, *((flat, "read") for flat in flats)):
            ops.combine(distance[place], 1.0, x, -1.0, centre)
            if pending is not None:  # Zero, unless a resume on another layout has changed the turns.
                ops.combine(distance[place], 1.0, distance[place], 1.0, pending)
        ops.sum_squares(distance, self._squares[SPREAD : SPREAD + 1])
        return distance

    def _distances(self) -> Iterator[tuple[Array, Span]]:
        for piece in self._pieces:
            distance = self.distance(piece)
            self._add(self._corrected, piece, -self.member.settings.easgd_alpha, distance)
            yield distance, piece

    def _send(self, pieces: Sequence[Span]) -> None:
        assert self._sums
        for piece in pieces:
            sent = self.distance(piece)
            self._sent += self._sums.send(sent)
            self._add(self._corrected, piece, -self.member.settings.easgd_alpha, sent)
        self._in_flight.append(pieces)

    def _add(self, flat: Flat, piece: Span, factor: float, values: Array) -> None:
        for place, x in self.member.walk(piece, (flat, "update")):
            self.member.backend.ops.combine(x, 1.0, x, factor, values[place])

    def _receive(self) -> None:
        assert self._sums
        for piece in self._in_flight.popleft():
            self._sums.receive(self._scratch[: piece.size])
            self._move_centre(piece, self._scratch[: piece.size])

    def _move_centre(self, piece: Span, total: Array) -> None:
        member, ops, move = self.member, self.member.backend.ops, self._move[: piece.size]
        ops.fill_zero(move)
        outer = _outer_step(member.settings, member.peers.size)
        for place, velocity in member.walk(piece, (member.flats.get(_VELOCITY), "update")):
            ops.sgd(move[place], total[place], velocity, outer, None)
        ops.sum_squares(move, self._squares[MOVE : MOVE + 1])
        self._add(self.centre, piece, 1.0, move)
        self._add(self._corrected, piece, member.settings.easgd_alpha, move)

    def _correct(self, pieces: Sequence[Span]) -> None:
        member, ops = self.member, self.member.backend.ops
        spans = member.spans_of(pieces)
        for _, x, pending in walk(spans, (member.state.master, "update"), (self._corrected, "update")):
            ops.combine(x, 1.0, x, 1.0, pending)
            ops.fill_zero(pending)
        self.member.publish()

    def complete(self) -> None:
        """The centre moves early, but corrections keep their step, so the run is the same with or without."""
        while self._in_flight:
            self._receive()

    def average(self) -> None:
        self.complete()
        if self.member.settings.overlap:
            self._correct(self._pieces)
        super().average()

    def close(self) -> None:
        self.complete()
        if self._sums:
            self._sums.close()
