"""The carry rule for one job of a pool, whose exchanges are files. The job is one sync group."""

from hpcopt.backend.ops import Array
from hpcopt.config.groups.strategy import StrategyConfig
from hpcopt.config.settings import Settings
from hpcopt.layout.buffers import BYTE, FP32, FP64, Buffer
from hpcopt.layout.codec import Codec
from hpcopt.layout.spans import Span
from hpcopt.strategy.background_sum import codec_of
from hpcopt.strategy.carry import MOVE_BUFFER, Carry
from hpcopt.strategy.periodic import CHUNK, SQUARES

PIECE = 1 << 19
"""The values that are packed together, in every job."""
OUTBOX, PACKED, INBOX, DECODED, PLACED = (
    f"pool.{n}" for n in ("outbox", "packed", "inbox", "decoded", "placed")
)


def sum_codec(settings: StrategyConfig) -> Codec | None:
    """What a sum loses in rounding stays in no replica, so it gets 8 bits whatever the pushes have."""
    return codec_of(settings) and Codec("int8")


def packed_bytes(codec: Codec | None, values: int) -> int:
    return codec.blocks(values) * codec.block_bytes if codec else values * FP32.itemsize


class Pooled(Carry):
    """A push q = compress(x - c) waits in the outbox until a round's move d holds it: x += alpha (d - q)."""

    @classmethod
    def over_mpi(cls, settings: StrategyConfig) -> bool:
        return False

    @classmethod
    def sent_bytes(cls, settings: StrategyConfig, size: float, replicas: int) -> float:
        return 0.0

    @classmethod
    def steps_past_centre(cls, settings: StrategyConfig, step: int) -> int:
        return 0

    @classmethod
    def buffers(cls, settings: Settings, size: int, chunk: int, replicas: int) -> list[Buffer]:
        codec = codec_of(settings)
        piece = max(packed_bytes(each, PIECE) for each in (codec, sum_codec(settings)))
        return [
            *(Buffer(name, (PIECE,), FP32, "strategy") for name in (CHUNK, MOVE_BUFFER, DECODED, PLACED)),
            Buffer(SQUARES, (2,), FP64, "strategy"),
            Buffer(PACKED, (piece,), BYTE, "strategy"),
            Buffer(INBOX, (2, piece), BYTE, "strategy", "host"),
            Buffer(OUTBOX, (packed_bytes(codec, size),), BYTE, "strategy", "host"),
        ]

    def retract(self, piece: Span, push: Array) -> None:
        self._add(self._corrected, piece, -self.member.settings.easgd_alpha, push)

    def move(self, piece: Span, mean: Array, final: bool) -> None:
        """A run ends with its jobs' mean, as no later step could mend an overshoot."""
        if final:
            self._add(self.centre, piece, 1.0, mean)
        else:
            self._move_centre(piece, mean)

    def publish(self) -> None:
        self.member.publish()

    @classmethod
    def weight(cls, settings: Settings, steps: list[int], final: bool) -> float:
        """Of the pushes in a sum, by their jobs' steps. Each batch counts alike, and equal pushes give their mean."""
        jobs = sum(steps) / max(steps)
        if final or "outer_learning_rate" in settings.given:
            return 1 / jobs
        # The settings hold the default rate for one replica, and more of them may take a higher one.
        many, one = (cls.defaults(settings, count)["outer_learning_rate"] for count in (round(jobs), 1))
        return float(many / one / jobs)
