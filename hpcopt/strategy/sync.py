"""Synchronous data parallelism."""

from hpcopt.strategy.base import Strategy


class Sync(Strategy):
    """All replicas sum one gradient, which leaves nothing to agree on."""

    lockstep = True
    traffic = "gradients"

    def next_meeting(self, step: int) -> int:
        return step + 1
