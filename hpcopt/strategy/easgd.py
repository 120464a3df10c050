"""Elastic averaging (Zhang, Choromanska and LeCun 2015)."""

from collections.abc import Iterator
from math import inf
from typing import Any

from hpcopt.backend.flat import walk
from hpcopt.backend.ops import Array
from hpcopt.config.settings import Settings
from hpcopt.layout.spans import Span, intersect
from hpcopt.optim.local import Pull
from hpcopt.strategy.periodic import MOVE, SPREAD, Periodic

_MEAN_RULE = ((2, 0.2, 5), (8, 0.1, 10), (16, 0.05, 20), (inf, 0.02, 50))
"""Up to so many replicas: rho, and the period."""
_LEAST_PULL = 0.01
"""Below this share of the way in a period, the mean rule needs hundreds of periods to bring a replica back."""


class Easgd(Periodic):
    """With p replicas, weights x and centre c, an exchange does, from the old values:

    paper rule: x -= (beta / p) (x - c) and c += beta (mean(x) - c)
    mean rule:  c = mean(x); and every step pulls x by learning rate * rho * (x - c)
    """

    @classmethod
    def defaults(cls, settings: Settings, replicas: int) -> dict[str, Any]:
        rho, period = next((rho, period) for most, rho, period in _MEAN_RULE if replicas <= most)
        if settings.easgd_rule == "paper":
            # Its pull, beta / p an exchange, weakens with more replicas, so its period must not grow.
            period = 10 if replicas <= 2 else 4
        return {"easgd_rho": rho, "sync_every": period}

    @classmethod
    def warnings(cls, settings: Settings, replicas: int) -> Iterator[str]:
        pull = settings.learning_rate * settings.easgd_rho * settings.sync_every
        if settings.easgd_rule == "mean" and replicas > 1 and pull < _LEAST_PULL:
            yield (
                f"--easgd-rule mean is too weak here to hold the replicas together: learning rate x rho x "
                f"sync-every is {pull:.2g}, and below {_LEAST_PULL} they drift apart and their mean trains badly. "
                "Use --easgd-rule carry, whose pull does not depend on the learning rate."
            )

    @property
    def pull(self) -> Pull | None:
        settings = self.member.settings
        return Pull(self.centre, settings.easgd_rho, self._scratch) if settings.easgd_rule == "mean" else None

    def _own_moves(self) -> Iterator[tuple[Array, Span, Array]]:
        """For each bucket: this replica's part of the centre's move, its span, and the centre there."""
        member, ops = self.member, self.member.backend.ops
        paper = member.settings.easgd_rule == "paper"
        for span, x, centre in walk(member.buckets, (member.state.master, "update"), (self.centre, "update")):
            move = next(self._scratches)[: span.size]
            ops.combine(move, 1.0, x, -1.0, centre)
            self._measure(span, move, SPREAD)
            ops.combine(move, (member.settings.easgd_beta if paper else 1.0) / member.peers.size, move)
            if paper:
                ops.combine(x, 1.0, x, -1.0, move)
            yield move, span, centre

    def _measure(self, span: Span, values: Array, which: int) -> None:
        for owned in intersect([span], self.member.owned):
            self.member.backend.ops.sum_squares(
                values[owned.shifted(-span.start).slice], self._squares[which : which + 1]
            )

    def _exchange(self) -> None:
        member, ops = self.member, self.member.backend.ops
        for move, span, centre in self._summed(self._own_moves()):
            self._measure(span, move, MOVE)
            ops.combine(centre, 1.0, centre, 1.0, move)
        # Sums over replicas may round differently on each shard, and copies must stay equal.
        member.broadcast_copies(self.centre)
        if member.settings.easgd_rule == "paper":
            member.publish(with_copies=False)
