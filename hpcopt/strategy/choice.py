"""Which strategy the settings name, and the memory that it needs."""

from hpcopt.config.settings import Settings
from hpcopt.layout.buffers import FP32, FP64, Buffer
from hpcopt.strategy.async_sgd import AsyncSgd
from hpcopt.strategy.base import Member, Strategy
from hpcopt.strategy.diloco import OUTER_MOMENTUM, Diloco
from hpcopt.strategy.easgd import Easgd
from hpcopt.strategy.sync import Sync, Zero


def make_strategy(member: Member) -> Strategy:
    settings = member.settings
    kinds: dict[str, type[Strategy]] = {
        "sync": Zero if settings.zero else Sync,
        "easgd": Easgd,
        "async": AsyncSgd,
        "diloco": Diloco,
    }
    return kinds[settings.strategy](member)


def flat_names(settings: Settings) -> tuple[str, ...]:
    """The fp32 copies of the trained state that the strategy keeps. They live where optimizer state does."""
    own = {"sync": (), "easgd": ("centre",), "async": ("pulled",), "diloco": ("centre",)}[settings.strategy]
    return (*own, *saved_names(settings))


def saved_names(settings: Settings) -> tuple[str, ...]:
    """Those that must be saved beside the centre. They are the same in every replica."""
    return (OUTER_MOMENTUM,) if settings.strategy == "diloco" and settings.outer_momentum else ()


def declare_strategy(settings: Settings, size: int, chunk: int, replicas: int) -> list[Buffer]:
    """What it needs beside those."""
    if settings.strategy == "sync":
        return []
    buffers = [Buffer("strategy.chunk", (chunk,), FP32, "strategy", phase="update")]
    if settings.strategy != "async":
        return [*buffers, Buffer("strategy.squares", (2,), FP64, "strategy")]
    if settings.device != "cpu":
        buffers.append(Buffer("strategy.host_chunk", (chunk,), FP32, "strategy", "host"))
    return [*buffers, Buffer("strategy.window", (-(-size // replicas),), FP32, "strategy", "mpi")]
