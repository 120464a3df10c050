"""Which ranks sum each bucket of a flat state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from hpcopt.comm.transport import Transport
from hpcopt.layout.holders import starts_within
from hpcopt.layout.spans import Span, shares


class SumGroups(NamedTuple):
    dense: Transport
    experts: Transport | None = None
    expert_spans: Sequence[Span] = ()
    """Under --ep, those that only the ranks of `experts` hold. No bucket crosses their edges."""

    def of(self, bucket: Span) -> Transport:
        return self.experts if self.experts and starts_within(bucket, self.expert_spans) else self.dense

    def shares(self, buckets: Sequence[Span]) -> list[Span]:
        """This rank's."""
        return [
            own for bucket in buckets for own in shares([bucket], self.of(bucket).size, self.of(bucket).rank)
        ]

    @contextmanager
    def together(self) -> Iterator[None]:
        with (
            self.dense.together(),
            self.experts.together() if self.experts and self.expert_spans else nullcontext(),
        ):
            yield
