"""Brings the state that ranks hold into the stripes that they write."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hpcopt.backend.flat import Flat
from hpcopt.comm.patches import Patches, alltoall
from hpcopt.engine.declare import state_specs
from hpcopt.engine.engine import Engine
from hpcopt.engine.state import Values
from hpcopt.errors import HpcoptError
from hpcopt.layout.job import Job, RankSpec
from hpcopt.layout.spans import Span, overlaps
from hpcopt.layout.state import StateSpec
from hpcopt.layout.stripes import OUTBOX, Patch, Stripes, group_of, saved_specs
from hpcopt.layout.tensors import Tensor


def saved_tensors(job: Job, spec: StateSpec) -> list[Tensor]:
    return [tensor for block in job.whole_table.trained if spec.covers(block) for tensor in block.tensors]


def flat_of(engine: Engine, spec: StateSpec) -> Flat:
    flat = engine.strategy.centre if spec.place == "mpi" else engine.state.flats[spec.name]
    assert flat
    return flat


class Datasets:
    """A checkpoint's datasets in the order of the file. Places count elements from the first one's start."""

    def __init__(self, job: Job) -> None:
        self.specs = saved_specs(state_specs(job), job.settings.saved_state)
        tensors = {spec: saved_tensors(job, spec) for spec in self.specs}
        groups = {
            group_of(spec, member): tensors[spec] for member in range(job.sync_groups) for spec in self.specs
        }
        self._groups = list(groups)
        self._tensors = list(groups.values())
        starts = {id(each): list(accumulate((t.size for t in each), initial=0)) for each in tensors.values()}
        self._starts = [starts[id(each)] for each in self._tensors]
        *self._group_starts, self.size = accumulate((each[-1] for each in self._starts), initial=0)

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        groups = zip(self._groups, self._tensors, strict=True)
        return ((f"{group}/{t.name}", t.shape) for group, tensors in groups for t in tensors)

    def starts(self, group: str) -> dict[str, int]:
        """Of its tensors, by name."""
        number = self._groups.index(group)
        placed = zip(self._tensors[number], self._starts[number], strict=False)
        return {tensor.name: self._group_starts[number] + start for tensor, start in placed}

    def within(self, span: Span) -> Iterator[tuple[str, Tensor, Span]]:
        """Each dataset that it meets, as a whole tensor, and which of its elements."""
        done = span.start
        while done < span.stop:
            group = bisect_right(self._group_starts, done) - 1
            first, starts = self._group_starts[group], self._starts[group]
            index = bisect_right(starts, done - first) - 1
            tensor, start = self._tensors[group][index], first + starts[index]
            stop = min(span.stop, start + tensor.size)
            yield f"{self._groups[group]}/{tensor.name}", tensor, Span(done - start, stop - start)
            done = stop


class StripePiece(NamedTuple):
    spec: StateSpec
    span: Span
    """In that state's flat."""
    writer: int
    turn: int
    patch: Patch


def pieces(part: RankSpec, datasets: Datasets, stripes: Stripes) -> Iterator[StripePiece]:
    """All that a rank could supply."""
    placed = [pair for block in part.table.trained if block.owned for pair in block.placed()]
    for spec in datasets.specs:
        spans, starts = part.held(spec), datasets.starts(group_of(spec, part.member))
        for tensor, place in placed:
            for span in overlaps(spans, place):
                start = stripes.data.start + starts[tensor.name]
                for writer, turn, elements, patch in stripes.cut(tensor, start, span.shifted(-place.start)):
                    yield StripePiece(spec, elements.shifted(place.start), writer, turn, patch)


class StripeExchange:
    """Who sends what is settled once. Of several copies of a value, that in its writer's replica is used."""

    def __init__(self, engine: Engine, datasets: Datasets, stripes: Stripes) -> None:
        """Collective."""
        self._engine, self._world = engine, engine.ranks.world
        self._patches, self._outbox = Patches(self._world), engine.memory.arrays.get(OUTBOX, np.empty(0))
        self._sends = defaultdict[int, list[StripePiece]](list)
        self._receives = defaultdict[int, list[tuple[int, Patch]]](list)
        self.failure: HpcoptError | None = None
        """Why this rank could not read its state. It still takes its turns, so that nobody is left waiting."""
        place, member = engine.lockstep.rank, 0 if engine.strategy.lockstep else engine.part.member
        writers, split = self._world.allgather((place, member)), engine.part.split()
        announced: list[list[tuple[int, ...]]] = [[] for _ in writers]
        for piece in pieces(engine.part, datasets, stripes):
            their_place, their_member = writers[piece.writer]
            is_nearest = split.sharing(their_place, piece.span) == split.sharing(place, piece.span)
            if (piece.spec.sharded or is_nearest) and (their_member == member or not piece.spec.shared):
                self._sends[piece.turn].append(piece)
                if piece.writer != self._world.rank:
                    announced[piece.writer].append((piece.turn, *piece.patch))
        for rank, theirs in enumerate(alltoall(self._world, announced)):
            for turn, *patch in theirs:
                self._receives[turn].append((rank, Patch(*patch)))

    def take_turn(self, turn: int, stripe: Values) -> None:
        """Collective. All receives are posted before any send is waited for, so no rank can block another."""
        for rank, patch in self._receives[turn]:
            self._patches.receive(rank, stripe, patch)
        self._send(self._sends[turn], stripe)
        self._patches.finish()

    def _send(self, turn: Sequence[StripePiece], stripe: Values) -> None:
        used = 0
        for spec, span, writer, _, (offset, rows, width, stride) in turn:
            own = writer == self._world.rank
            if own and rows == 1:
                self._fetch(spec, span, stripe[offset : offset + width])
                continue
            if used + span.size > len(self._outbox):
                self._patches.finish_sends()
                used = 0
            values = self._outbox[used : used + span.size]
            self._fetch(spec, span, values)
            if own:
                strides = (stride * stripe.itemsize, stripe.itemsize)
                as_strided(stripe[offset:], (rows, width), strides)[:] = values.reshape(rows, width)
            else:
                self._patches.send(writer, values)
                used += span.size

    def _fetch(self, spec: StateSpec, span: Span, out: Values) -> None:
        try:
            with flat_of(self._engine, spec).open(span, "read") as values:
                self._engine.backend.download(values, out).wait()
        except HpcoptError as error:
            self.failure = self.failure or error
