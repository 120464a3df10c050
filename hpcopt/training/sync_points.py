"""Brings replicas that run at their own pace together, to save or to stop."""

from enum import Flag, auto

from hpcopt.comm.mailbox import Mailbox
from hpcopt.comm.ranks import Ranks

_TAG = 2


class Request(Flag):
    NONE = 0
    SAVE = auto()
    TIME_LIMIT = auto()
    DIVERGED = auto()
    SIGNAL = auto()
    FOLDER_LOST = auto()
    UNREADABLE = auto()
    URGENT = SIGNAL | FOLDER_LOST | UNREADABLE
    """These stop the run within a micro-batch. The others wait until all replicas are at one step."""


class SyncPoints:
    """A rank with a request posts it to each replica's first rank, and all come to a sync point.

    Scheduled sync points gather requests too, so a request can never leave a replica waiting alone.
    """

    def __init__(self, ranks: Ranks, lockstep: bool) -> None:
        self._ranks, self._lockstep = ranks, lockstep
        self._mailbox = Mailbox(ranks.world, _TAG)
        self._posts = self._received = 0
        self._own = self._heard = self._agreed = Request.NONE

    def request(self, request: Request) -> None:
        self._own |= request

    def _pending(self) -> Request:
        ranks = self._ranks
        while ranks.leads and self._mailbox.has_mail():
            self._heard |= self._mailbox.take()
            self._received += 1
        if news := self._own & ~(self._heard | self._agreed):
            self._heard |= news
            self._posts += 1
            for leader in ranks.leaders:
                self._mailbox.post(leader, news)
        return self._heard & ~self._agreed

    def urgent(self) -> bool:
        """Between micro-batches; one rank's view."""
        return bool((self._pending() | self._agreed) & Request.URGENT)

    def is_requested(self) -> bool:
        """After each step, on all ranks of a sync group. In lockstep requests are gathered anyway."""
        return not self._lockstep and self._ranks.member.bcast(bool(self._pending()))

    def gather_requests(self, reached: int = 0, early: bool = False) -> tuple[int, bool, Request]:
        """Returns the furthest step, whether any replica came `early`, and all requests since `clear_requests`."""
        world = self._ranks.world
        own = [request in self._own for request in Request]
        step, any_early, posted, *made = world.max([reached, early, self._posts, *own])
        if posted:
            posts = round(world.sum([self._posts])[0])
            for _ in range(posts - self._received if self._ranks.leads else 0):
                self._mailbox.take()
            self._mailbox.flush()
        for request, is_made in zip(Request, made, strict=True):
            self._agreed |= request if is_made else Request.NONE
        self._own, self._heard, self._posts, self._received = Request.NONE, Request.NONE, 0, 0
        return step, bool(any_early), self._agreed

    def clear_requests(self) -> None:
        self._agreed = Request.NONE
