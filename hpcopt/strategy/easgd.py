"""Elastic averaging (Zhang, Choromanska and LeCun 2015)."""

from hpcopt.backend.ops import Array
from hpcopt.optim.local import Pull
from hpcopt.strategy.periodic import MOVE, Periodic


class Easgd(Periodic):
    """With p replicas, weights x and centre c, an exchange does, from the old values:

    paper rule: x -= (beta / p) (x - c) and c += beta (mean(x) - c)
    mean rule:  c = mean(x); and every step pulls x by learning rate * rho * (x - c)
    """

    @property
    def pull(self) -> Pull | None:
        settings = self.member.settings
        return Pull(self.centre, settings.easgd_rho, self._scratch) if settings.easgd_rule == "mean" else None

    def _before_sum(self, distance: Array, x: Array) -> None:
        member, ops = self.member, self.member.backend.ops
        paper = member.settings.easgd_rule == "paper"
        ops.combine(distance, (member.settings.easgd_beta if paper else 1.0) / member.peers.size, distance)
        if paper:
            ops.combine(x, 1.0, x, -1.0, distance)

    def _exchange(self) -> None:
        member, ops = self.member, self.member.backend.ops
        for span, move, _, centre in self._summed_distances():
            self._measure(span, move, MOVE)
            ops.combine(centre, 1.0, centre, 1.0, move)
        # Sums over replicas may round differently on each shard, and copies must stay equal.
        member.share_copies(self.centre)
        if member.settings.easgd_rule == "paper":
            member.round_weights()
