"""A centre that is spread over the replicas' RMA windows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hpcopt.backend.flat import Access
from hpcopt.backend.ops import Array
from hpcopt.comm.window import Window
from hpcopt.layout.spans import Span, share
from hpcopt.strategy.member import Member


class SharedCentre:
    """A `Flat` of pieces, whose consecutive parts lie with the peers. No access involves the part's owner."""

    def __init__(self, member: Member) -> None:
        self._backend = member.backend
        total, peers = member.gapless.size, member.peers
        self.parts = [
            (owner, share(total, peers.size, i)) for i, owner in enumerate(peers.allgather(member.world.rank))
        ]
        self.own_part = self.parts[peers.rank][1]
        self.scratch = member.arrays["strategy.chunk"]
        self.window = Window(member.world, self.parts[0][1].size, self.scratch.dtype)
        self._host = member.arrays.get("strategy.host_chunk", self.scratch)

    def _for_pieces(self, span: Span, access: Callable[[int, int, Array], None]) -> None:
        with self.window.together():
            for owner, part in self.parts:
                if (piece := part.overlap(span)).size:
                    access(owner, piece.start - part.start, self._host[piece.shifted(-span.start).slice])

    def _to_host(self, span: Span) -> None:
        if self._host is not self.scratch:
            self._backend.download(self.scratch[: span.size], self._host[: span.size]).wait()

    @contextmanager
    def open(self, span: Span, access: Access, then: Span | None = None) -> Iterator[Array]:
        if access != "write":
            self._for_pieces(span, self.window.read)
            if self._host is not self.scratch:
                self._backend.upload(self._host[: span.size], self.scratch[: span.size]).wait()
        yield self.scratch[: span.size]
        if access != "read":
            self._to_host(span)
            self._for_pieces(span, self.window.write)

    def add_scratch(self, span: Span) -> None:
        """Adds the start of `scratch` to this span of the centre."""
        self._to_host(span)
        self._for_pieces(span, self.window.add)
