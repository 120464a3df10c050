"""A rank's flat state, and how whole tensors move in and out of it."""

import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.base import Backend
from hpcopt.backend.flat import Flat, PartialFlat, walk
from hpcopt.backend.narrow_flats import QuantizedFlat, SplitFlat
from hpcopt.backend.reference import ReferenceOps
from hpcopt.engine.declare import state_specs
from hpcopt.engine.memory import Memory
from hpcopt.engine.offload import flat_of
from hpcopt.engine.readers import Readers, Want
from hpcopt.engine.readers import Source as Source
from hpcopt.engine.readers import Values as Values
from hpcopt.hdf5.checksum import MODULUS, checksum
from hpcopt.layout.buffers import BF16, FP32
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import Box, Span, box_shape, chunk_elements, cut, intersect
from hpcopt.layout.state import StateSpec
from hpcopt.layout.tensors import FusedParam, Role, Tensor
from hpcopt.layout.zero import SHARE_ALIGNMENT
from hpcopt.model.init.nf4 import quantise
from hpcopt.optim.choice import moment_names
from hpcopt.optim.local import Trained

# Loading and saving work through host temporaries, which must stay small beside the declared buffers.
_PIECE_ELEMENTS = 1 << 19


def piece_elements() -> int:
    return min(_PIECE_ELEMENTS, chunk_elements())


class State:
    def __init__(self, part: RankSpec, memory: Memory, backend: Backend) -> None:
        self._part, self._backend = part, backend
        self.flats: dict[str, Flat] = {}
        self.constants: dict[str, Values] = {}
        """The model's buffers, which rounding would change, as they were loaded."""
        self._arrays, self._quantized = memory.arrays, list[QuantizedFlat]()
        for spec in state_specs(part.job):
            if spec.name in memory.buffers:  # Otherwise it is empty, in windows, or of no use to inference.
                self.flats[spec.name] = self._opened(spec, flat_of(spec.name, memory, backend))
        self._rest = self.flats["master"] if "master.opened" in self._arrays else None
        if self._rest:
            self.flats["master"] = self._split(self._rest)

    def _opened(self, spec: StateSpec, flat: Flat) -> Flat:
        if spec.in_8_bits:
            flat = QuantizedFlat(self._backend, flat, spec.signed, self._arrays[f"{spec.name}.opened"])
            self._quantized.append(flat)
        if spec.sharded:
            held = self._part.held(spec) if spec.skips_matrices else self._part.share_of(spec.role)
            return PartialFlat(flat, held, SHARE_ALIGNMENT)
        return PartialFlat(flat, self._part.table.trained_spans(spec.covers)) if spec.skips_matrices else flat

    def _split(self, rest: Flat | None) -> SplitFlat:
        return SplitFlat(self._backend, self.flats["trained"], rest, self._arrays["master.opened"])

    @property
    def rounding(self) -> Flat:
        """The weights that the model computes with, to be written in fp32 and rounded as the master is."""
        return self._split(None) if self._rest else self.flats["trained"]

    @cached_property
    def trained(self) -> Trained:
        return Trained(
            master=self.flats.get("master", self.flats["trained"]),
            low=self.flats["trained"] if "master" in self.flats else None,
            gradients=self.flats["gradients"],
            moments={name: self.flats[name] for name in moment_names(self._part.job.settings)},
            rest=self._rest,
            quantized=self._quantized,
        )

    def _pieces(
        self, blocks: Sequence[FusedParam], spans: Sequence[Span] | None
    ) -> Iterator[tuple[Tensor, Box, Span]]:
        """The boxes of the blocks' tensors that lie within `spans`, each with its place in the flat."""
        for block in blocks:
            for tensor, place in block.placed():
                most = piece_elements() // tensor.row_size * tensor.row_size or piece_elements()
                for piece in cut([place] if spans is None else intersect([place], spans), most):
                    for local, box in tensor.boxes(piece.shifted(-place.start)):
                        yield tensor, box, local.shifted(place.start)

    def _put(self, flat: Flat, span: Span, values: NDArray[np.generic]) -> None:
        with flat.open(span, "write") as out:
            if out.dtype == BF16 and values.dtype == FP32 and flat is self.flats.get("trained"):
                # As a split master rounds, so that all replicas, and `eval`, see the same weights.
                exact, values = np.ascontiguousarray(values), np.empty(values.shape, BF16)
                ReferenceOps().split_master(exact, values, None)
            self._backend.upload(np.ascontiguousarray(values, out.dtype).reshape(-1), out).wait()

    def _put_rows(self, flat: Flat, span: Span, rows: Span, box: Box, values: Values) -> None:
        """Some of the `rows` that fill `span`."""
        self._put(
            flat, box[0].shifted(-rows.start).scaled(span.size // rows.size).shifted(span.start), values
        )

    def _wants(
        self, flat: Flat, blocks: Sequence[FusedParam], spans: Sequence[Span] | None
    ) -> Iterator[Want]:
        for tensor, box, span in self._pieces(blocks, spans):
            yield Want(tensor, box, partial(self._put_rows, flat, span, box[0]))

    def _constant_wants(self, role: Role) -> Iterator[Want]:
        def put(values: Values, box: Box, read: Values) -> None:
            values[box[0].slice] = read

        for block in self._part.table.blocks:
            if block.role == role and (tensor := block.tensors[0]).is_buffer:
                self.constants[tensor.name] = np.empty(tensor.shape, FP32)
                yield Want(tensor, tensor.box, partial(put, self.constants[tensor.name]))

    def _whole_tensors(self, trained: bool) -> list[Tensor]:
        blocks = self._part.job.whole_table.blocks
        return [
            tensor for block in blocks if (block.role == "trained") == trained for tensor in block.tensors
        ]

    def load(
        self,
        flat: Flat,
        source: Source,
        readers: Readers,
        spans: Sequence[Span] | None = None,
        tensors: Sequence[Tensor] | None = None,
        constants: bool = False,
    ) -> None:
        """Collective, as all loading is. Fills a flat that is laid out like the trained weights, or `spans` of it.

        `tensors` are those that any rank wants, if not all. With `constants`, the source has the model's weights.
        """
        wants = self._wants(flat, self._part.table.trained, spans)
        wants = chain(wants, self._constant_wants("trained")) if constants else wants
        readers.serve(source, self._whole_tensors(True) if tensors is None else tensors, wants)

    def load_constants(self, source: Source, readers: Readers) -> None:
        """In place of those that came with the trained weights."""
        if buffers := [tensor for tensor in self._whole_tensors(True) if tensor.is_buffer]:
            readers.serve(source, buffers, self._constant_wants("trained"))

    def _kept(self, role: Role) -> list[Span]:
        """Of the weights that the model computes with."""
        part = self._part
        return part.share_of(role) if part.job.zero3 else [Span(0, part.table.size(role))]

    def load_for_forward(self, source: Source, readers: Readers) -> None:
        self.load(self.flats["trained"], source, readers, self._kept("trained"), constants=True)

    def load_weights(self, source: Source, readers: Readers) -> None:
        part, master, low = self._part, self.trained.master, self.trained.low
        if not part.job.settings.zero:
            self.load(master, source, readers, constants=True)
            with readers.world.agreed():
                stale = part.buckets if low and not self._rest else []
                for _, wide, narrow in walk(stale, (master, "read"), (low, "write")):
                    self._backend.ops.combine(narrow, 1.0, wide)
            return
        wants = [
            *self._wants(low or master, part.table.trained, self._kept("trained")),
            *self._constant_wants("trained"),
        ]
        if low:
            wants += self._wants(master, part.table.trained, part.updated)
        readers.serve(source, self._whole_tensors(True), wants)

    def load_frozen(self, source: Source, readers: Readers) -> int:
        """Returns this rank's part of their checksum, taken before any rounding."""
        sums: list[int] = []

        def count(want: Want, box: Box, values: Values) -> None:
            own = (
                box[0],
                *(held.overlap(got) for held, got in zip(want.tensor.box[1:], box[1:], strict=True)),
            )
            counted = values if own == box else np.ascontiguousarray(values[:, own[1].slice])
            sums.append(named_checksum(want.tensor, counted, own))
            want.put(box, values)

        wants = (
            want._replace(put=partial(count, want)) if counts else want
            for want, counts in self._frozen_wants()
        )
        readers.serve(source, self._whole_tensors(False), chain(wants, self._constant_wants("frozen")))
        return sum(sums) % MODULUS

    def _frozen_wants(self) -> Iterator[tuple[Want, bool]]:
        """Each with whether this rank counts it for the checksum."""
        frozen, nf4 = self._kept("frozen"), self._kept("nf4")
        job = self._part.job
        counts_all = job.zero3 or self._part.position.replica % job.grid.ep == 0
        for block in self._part.table.blocks:
            counts = block.owned and (counts_all or block.rule == "expert")
            if block.role == "nf4":
                wants = self._nf4_wants(block, intersect([block.span], nf4))
                yield from ((want, counts and has_first) for want, has_first in wants)
            elif block.role == "frozen":
                yield from ((want, counts) for want in self._wants(self.flats["frozen"], [block], frozen))

    def _nf4_wants(self, block: FusedParam, kept: Sequence[Span]) -> Iterator[tuple[Want, bool]]:
        """Whole rows, since a row has one scale. Of the ranks that keep some bytes, one has the first code."""
        for tensor, stacked in block.rows():
            held, columns = tensor.box
            shift = stacked.start - held.start
            put = partial(self._put_nf4, block, shift, columns, kept)
            for rows in cut([held], max(1, piece_elements() // tensor.shape[1])):
                if intersect(places := _nf4_places(block, rows.shifted(shift)), kept):
                    counts = any(span.start <= places[-1].start < span.stop for span in kept)
                    yield Want(tensor, (rows, Span(0, tensor.shape[1])), put), counts

    def _put_nf4(
        self, block: FusedParam, shift: int, columns: Span, kept: Sequence[Span], box: Box, values: Values
    ) -> None:
        places = _nf4_places(block, box[0].shifted(shift))
        for place, stored in zip(places, quantise(values).shard(columns), strict=True):
            for span in intersect([place], kept):
                self._put(self.flats["nf4"], span, stored[span.shifted(-place.start).slice])

    def dump(self, flat: Flat, spans: Sequence[Span] | None = None) -> Iterator[tuple[Tensor, Box, Values]]:
        """The boxes that this rank owns of a flat that is laid out like the trained weights."""
        owned = [block for block in self._part.table.trained if block.owned]
        for tensor, box, span in self._pieces(owned, spans):
            with flat.open(span, "read") as values:
                host = self._backend.to_host(values)
            yield tensor, box, host.reshape(box_shape(box))


def _nf4_places(block: FusedParam, rows: Span) -> list[Span]:
    """Of those rows' row scales, block scales and codes."""
    layout = block.nf4
    regions = (layout.row_scales, layout.block_scales, layout.codes)
    return [rows.scaled(r.size // layout.rows).shifted(block.span.start + r.start) for r in regions]


def named_checksum(tensor: Tensor, values: Values, box: Box) -> int:
    """Weighted by the name, so that a sum over tensors notices two that have swapped places."""
    return checksum(values, box) * (2 * zlib.crc32(tensor.name.encode()) + 1)
