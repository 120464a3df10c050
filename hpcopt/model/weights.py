"""A unit's weights and gradients as arrays, for as long as the model works on that unit."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache

import numpy as np

from hpcopt.backend.flat import Flat
from hpcopt.backend.ops import Array, Nf4Matrix, Ops
from hpcopt.layout.nf4 import BLOCK
from hpcopt.layout.spans import Span, runs_within
from hpcopt.layout.tensors import TOKEN_ROWS, FusedParam, ParamGroup, Role
from hpcopt.layout.zero import bands, beside_table, token_table


def carve(scratch: Array, *shape: int, after: int = 0) -> Array:
    """An array at the start of 1-D scratch memory, or `after` so many elements."""
    return scratch[after : after + math.prod(shape)].reshape(shape)


@lru_cache(maxsize=1024)
def _token_runs(tokens: tuple[int, ...], rows: Span, first_token: int) -> list[tuple[Span, Span]]:
    return [(run.shifted(-first_token), at) for run, at in runs_within(tokens, rows.shifted(first_token))]


class OpenParamGroup:
    def __init__(
        self,
        unit: ParamGroup,
        pieces: Mapping[Role, Array],
        gradients: Array | None,
        then: ParamGroup | None,
        of: "Weights",
    ) -> None:
        self.blocks, self._unit, self._spans = unit.blocks, unit, of.spans(unit)
        self._pieces, self._gradients, self._then, self._of = pieces, gradients, then, of
        self.layer = unit.layer

    def constant(self, key: str) -> Array:
        """A buffer as it was loaded, in fp32 on the host."""
        return self._of.constants[self.blocks[key].tensors[0].name]

    def _start(self, block: FusedParam) -> int:
        return block.span.start - self._spans[block.role].start

    def _token_runs(self, key: str, band: Span) -> list[tuple[Span, Span]]:
        """The rows of that band of this rank's table that trained rows replace, each with the range of those."""
        if (rows := self.blocks.get(key + TOKEN_ROWS)) is None:
            return []
        return _token_runs(rows.tensors[0].tokens, band, self.blocks[key].tensors[0].box[0].start)

    def _with_trained_rows(self, key: str, band: Span, values: Array) -> Array:
        """On every use, since an update or an offload may have come between. Frozen rows are never saved."""
        for replaced, rows in self._token_runs(key, band):
            out = values[replaced.shifted(-band.start).slice]
            self._of.ops.combine(out, 1.0, self.weight(key + TOKEN_ROWS)[rows.slice])
        return values

    def weight(self, key: str) -> Array:
        """An NF4 matrix is widened into scratch memory, and lasts until the next one is."""
        block = self.blocks[key]
        if block.role != "nf4":
            values = carve(self._pieces[block.role], *block.shape, after=self._start(block))
            return self._with_trained_rows(key, Span(0, len(values)), values)
        return self._widen(block, Span(0, block.shape[0]))

    def matrices(self, key: str) -> Iterator[tuple[Span, Array]]:
        """Ranges of a block's rows, with their values: all at once, unless they do not fit where NF4 is widened."""
        block, room = self.blocks[key], self._of.widened
        if block.role != "nf4" or room is None or math.prod(block.shape) <= room.size:
            yield Span(0, block.shape[0]), self.weight(key)
        else:
            yield from ((rows, self._widen(block, rows)) for _, rows in block.rows())

    def _widen(self, block: FusedParam, rows: Span) -> Array:
        stored, layout = self._pieces["nf4"][self._start(block) :], block.nf4
        matrix = Nf4Matrix(
            codes=stored[layout.codes.slice].reshape(layout.rows, -1)[rows.slice],
            block_scales=stored[layout.block_scales.slice].reshape(layout.rows, -1)[rows.slice],
            row_scales=stored[layout.row_scales.slice].view(np.float32)[rows.slice],
            first_column=layout.columns.start % BLOCK,
        )
        widened = carve(self._of.widened, rows.size, block.shape[1])
        self._of.ops.widen_nf4(matrix, widened)
        return widened

    def gradient(self, key: str) -> Array | None:
        block = self.blocks[key]
        if block.role != "trained" or self._gradients is None:
            return None
        return carve(self._gradients, *block.shape, after=self._start(block))

    def band_rows(self, key: str) -> list[Span]:
        """The ranges of this rank's share of a token table that are at hand together."""
        return list(self._of.bands(self._unit)) or [Span(0, self.blocks[key].shape[0])]

    def bands(self, key: str, backwards: bool = False, last: bool = False) -> Iterator[tuple[Span, Array]]:
        """Each with its values. After the unit's `last` pass through them, the next unit is fetched."""
        block, places = self.blocks[key], list(self._of.bands(self._unit).items())[:: -1 if backwards else 1]
        if not places:
            yield Span(0, block.shape[0]), self.weight(key)
            return
        following = [place for _, place in places[1:]]
        then = self._of.first_span(self._then, block.role) if last else None
        for (rows, place), upcoming in zip(places, [*following, then], strict=True):
            with self._of.flats[block.role].open(place, "read", upcoming) as values:
                yield rows, self._with_trained_rows(key, rows, carve(values, rows.size, block.shape[1]))

    @contextmanager
    def band_gradients(self, key: str, band: Span) -> Iterator[list[tuple[Span, Array]]]:
        """The band's trained ranges, each with its gradient."""
        block, place = self.blocks[key], self._of.bands(self._unit).get(band)
        if block.role != "trained":
            d_rows: Array = self.gradient(key + TOKEN_ROWS) if key + TOKEN_ROWS in self.blocks else None
            yield [(replaced, d_rows[rows.slice]) for replaced, rows in self._token_runs(key, band)]
        elif place and self._of.gradients:
            with self._of.gradients.open(place, "update") as values:
                yield [(band, carve(values, band.size, block.shape[1]))]
        else:
            yield [(band, self.gradient(key))]


class Weights:
    def __init__(
        self, ops: Ops, flats: Mapping[Role, Flat], gradients: Flat | None, widened: Array | None,
        band_rows: int | None = None, constants: Mapping[str, Array] | None = None,
    ) -> None:  # fmt: skip
        """With `band_rows` a token table is opened in bands, apart from the rest of its unit."""
        self.ops, self.flats, self.gradients, self.widened = ops, flats, gradients, widened
        self.constants = {} if constants is None else constants
        self.bands = cache(lambda unit: dict(bands(unit, band_rows)) if band_rows else {})
        """The rows of each, with their place."""
        self.spans = cache(lambda unit: beside_table(unit) if band_rows else unit.spans)
        """What `open` opens."""

    def _banded_role(self, unit: ParamGroup) -> Role | None:
        return table.role if self.bands(unit) and (table := token_table(unit)) else None

    def first_span(self, unit: ParamGroup | None, role: Role) -> Span | None:
        """What is worth fetching ahead."""
        if unit and role == self._banded_role(unit):
            return next(iter(self.bands(unit).values()))
        return self.spans(unit)[role] if unit else None

    @contextmanager
    def open(
        self, unit: ParamGroup, then: ParamGroup | None, backward: bool = False
    ) -> Iterator[OpenParamGroup]:
        """`then` is the unit to fetch meanwhile, where weights are offloaded or sharded."""
        spans, banded = self.spans(unit), self._banded_role(unit)
        with ExitStack() as stack:
            pieces = {
                role: stack.enter_context(
                    self.flats[role].open(
                        span, "read", self.first_span(unit if role == banded else then, role)
                    )
                )
                for role, span in spans.items()
                if span.size
            }
            gradients = None
            if backward and self.gradients and "trained" in pieces:
                opened = self.gradients.open(spans["trained"], "update", self.first_span(then, "trained"))
                gradients = stack.enter_context(opened)
            yield OpenParamGroup(unit, pieces, gradients, then, self)
