"""A checkpoint's tensors as one range of its file, cut into stripes that each have one writer.

Everything here counts fp32 elements, and a place in the file counts them from its first byte.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP32, Buffer, Place
from hpcopt.layout.job import Job
from hpcopt.layout.spans import Span, chunk_elements
from hpcopt.layout.state import MODEL, StateSpec
from hpcopt.layout.tensors import Tensor

STRIPES, OUTBOX = "checkpoint.stripes", "checkpoint.outbox"
WRITING_THREADS = 2
_STRIPE_ELEMENTS = 1 << 20


def stripe_elements() -> int:
    return min(_STRIPE_ELEMENTS, chunk_elements())


def saved_specs(specs: Sequence[StateSpec], contents: str) -> list[StateSpec]:
    """Shared state comes first, and so `/model` does."""
    saved = sorted((spec for spec in specs if spec.saved), key=lambda spec: not spec.shared)
    if contents == "shared":
        return [spec for spec in saved if spec.shared]
    return [spec for spec in saved if contents == "all" or group_of(spec, 0) == MODEL]


def group_of(spec: StateSpec, member: int) -> str:
    return f"{'' if spec.shared else f'replicas/{member}/'}{spec.saved}"


def saved_elements(job: Job, specs: Sequence[StateSpec]) -> int:
    return sum(
        job.whole_table.parameters(spec.covers) * (1 if spec.shared else job.sync_groups)
        for spec in saved_specs(specs, job.settings.saved_state)
    )


def declare_saving(job: Job, specs: Sequence[StateSpec]) -> list[Buffer]:
    """A background save holds all of a rank's stripes. A blocking one fills one while the others are written."""
    settings, ranks = job.settings, job.grid.size
    if not any(settings.save_interval):
        return []
    total, stripe = saved_elements(job, specs), stripe_elements()
    # The file's header may push them over one more edge.
    count = ceil_div(ceil_div(total, stripe) + 1, ranks)
    slots = count if settings.async_save else min(count, WRITING_THREADS + 1)
    place: Place = "device" if settings.device == "cpu" else "host"
    return [
        Buffer(STRIPES, (slots, min(stripe, total)), FP32, "scratch", place),
        *[Buffer(OUTBOX, (min(stripe, total),), FP32, "communication", place)] * (ranks > 1),
    ]


class Patch(NamedTuple):
    """Where consecutive elements of a shard lie in a stripe: rows of `width`, `stride` apart."""

    offset: int
    rows: int
    width: int
    stride: int


@dataclass(frozen=True)
class Stripes:
    """Their edges are multiples of `length`. Each rank writes neighbouring ones, one in each *turn*."""

    data: Span
    ranks: int
    length: int

    @cached_property
    def _numbers(self) -> Span:
        return Span(self.data.start // self.length, ceil_div(self.data.stop, self.length))

    def _first_of(self, rank: int) -> int:
        return self._numbers.start - (-rank * self._numbers.size // self.ranks)

    def _stripe(self, number: int) -> Span:
        return Span(number, number + 1).scaled(self.length).overlap(self.data)

    @property
    def turns(self) -> int:
        return ceil_div(self._numbers.size, self.ranks)

    def of(self, rank: int) -> list[Span]:
        return [self._stripe(number) for number in range(self._first_of(rank), self._first_of(rank + 1))]

    def cut(self, tensor: Tensor, start: int, elements: Span) -> Iterator[tuple[int, int, Span, Patch]]:
        """Of some of a shard's elements, where the whole tensor lies at `start`: writer, turn, which, and where."""
        width, stride = tensor.row_size, (*tensor.shape, 1)[1]
        corner = start + tensor.box[0].start * stride + sum(span.start for span in tensor.box[1:])
        done = elements.start
        while done < elements.stop:
            row, column = divmod(done, width)
            at = corner + row * stride + column
            number = at // self.length
            stripe, left = self._stripe(number), elements.stop - done
            room = stripe.stop - at
            rows = 0 if column or width == stride else min(left // width, (room - width) // stride + 1)
            if rows <= 0:
                run = min(left, room, left if width == stride else width - column)
                patch = Patch(at - stripe.start, 1, run, run)
            else:
                patch = Patch(at - stripe.start, rows, width, stride)
            writer = (number - self._numbers.start) * self.ranks // self._numbers.size
            yield writer, number - self._first_of(writer), Span(done, done + patch.rows * patch.width), patch
            done += patch.rows * patch.width
