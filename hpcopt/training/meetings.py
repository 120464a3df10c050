"""Brings replicas that run at their own pace to the same step, to save or to stop."""

from dataclasses import astuple, dataclass

from hpcopt.comm.mailbox import Mailbox
from hpcopt.comm.ranks import Ranks

_TAG = 2


@dataclass
class Wishes:
    save: bool = False
    signalled: bool = False
    out_of_time: bool = False
    diverged: bool = False


class Meetings:
    """A rank with a wish summons every replica. All then agree on the furthest step reached, and meet there.

    Scheduled meetings begin with the same roll call, so a summons can never leave a replica waiting alone.
    """

    def __init__(self, ranks: Ranks, lockstep: bool) -> None:
        self._ranks, self._lockstep = ranks, lockstep
        self._mailbox = Mailbox(ranks.world, _TAG)
        self._summoning = False
        self.wishes = Wishes()

    def summoned(self) -> bool:
        """After each step, on all ranks of a replica."""
        if self._lockstep:
            return False
        ranks = self._ranks
        if any(astuple(self.wishes)) and not self._summoning:
            self._summoning = True
            for leader in range(0, ranks.world.size, ranks.replica.size):
                self._mailbox.post(leader, None)
        return ranks.replica.bcast(ranks.leads and self._mailbox.has_mail())

    def roll_call(self, reached: int) -> tuple[int, Wishes]:
        """Returns the step of the meeting, and what any rank wishes."""
        world, mine = self._ranks.world, self.wishes
        step, summoned, *wishes = world.max([reached, self._summoning, *astuple(mine)])
        if summoned:
            summonses = round(world.sum([self._summoning])[0])
            for _ in range(summonses if self._ranks.leads else 0):
                self._mailbox.take()
            self._mailbox.flush()
        mine.save = self._summoning = False
        return step, Wishes(*map(bool, wishes))
