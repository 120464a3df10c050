"""Opens whole matrices of the gradient, each on one rank, wherever their pieces lie."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from math import prod

from hpcopt.backend.flat import Flat, walk
from hpcopt.backend.ops import Array, Ops
from hpcopt.comm.transport import Transport
from hpcopt.layout.buffers import Buffer, DType
from hpcopt.layout.matrices import Batches, MatrixPiece, Pieces, Round, largest_batch, parcel_elements
from hpcopt.layout.spans import Span, box_slices, parcels

_STACK, _PARCELS = "matrices.stack", "matrices.parcels"

Transform = Callable[[Array, Mapping[str, Array]], Array]
"""Given a stack of matrices, which it may overwrite, and the declared buffers, returns a stack of that shape."""


def declare_matrices(batches: Sequence[Batches], dtype: DType, ranks: int) -> list[Buffer]:
    buffers = [Buffer(_STACK, (largest_batch(batches),), dtype, "scratch", phase="update")]
    if ranks > 1:
        buffers.append(
            Buffer(_PARCELS, (2, parcel_elements(batches)), dtype, "communication", phase="update")
        )
    return buffers


class WholeMatrices:
    """`layout/matrices.py` says who takes which."""

    def __init__(
        self,
        ops: Ops,
        gradients: Flat,
        spans: Sequence[Span],
        rounds: Sequence[Round],
        group: Transport,
        arrays: Mapping[str, Array],
        gather_shares: Callable[[], None],
        replay: Callable[[Hashable, Callable[[], None]], None] = lambda key, work: work(),
    ) -> None:
        """`gather_shares` completes the results where a rank updates more than its share. `replay` may use graphs."""
        self._ops, self._gradients, self._rounds, self._group = ops, gradients, rounds, group
        self._arrays, self._gather_shares, self.replay = arrays, gather_shares, replay
        self.spans = spans
        """The pieces of matrices that this rank updates."""

    def sent_bytes(self, counts: Callable[[int], bool]) -> int:
        """In one `transform`, to those ranks of the group that count."""
        given = (pieces for turn in self._rounds for pieces in (turn.lent, turn.results))
        sizes = (
            piece.span.size for pieces in given for peer in filter(counts, pieces) for piece in pieces[peer]
        )
        return int(sum(sizes) * self._arrays[_STACK].itemsize) if self._rounds else 0

    def transform(self, work: Transform) -> None:
        """Collective. Replaces every matrix of the gradient by what `work` makes of it."""
        self.replay(work, partial(self._transform, work))

    def _transform(self, work: Transform) -> None:
        for turn in self._rounds:
            stack = self._arrays[_STACK][: prod(turn.shape)].reshape(turn.shape)
            self._move(stack, turn.lent, turn.borrowed, inward=True)
            result = work(stack, self._arrays) if len(stack) else stack
            self._move(result, turn.returned, turn.results, inward=False)
        self._gather_shares()

    def _copy(self, values: Array, stack: Array, piece: MatrixPiece, inward: bool) -> None:
        """Between consecutive values and their place in the stack."""
        matrix = stack[piece.number]
        if isinstance(piece.where, Span):
            place = matrix.reshape(-1)[piece.where.slice]
            self._ops.combine(*((place, 1.0, values) if inward else (values, 1.0, place)))
        else:
            place = matrix[box_slices(piece.where)]
            self._ops.copy_block(*(values.reshape(place.shape), place)[:: 1 if inward else -1])

    def _move(self, stack: Array, held: Pieces, whole: Pieces, inward: bool) -> None:
        """`held` lie in this rank's gradient and `whole` in its stack. In turns of pairs, so that none waits long."""
        rank, size = self._group.rank, self._group.size
        own = {piece.span: piece for piece in held.get(rank, ())}
        for span, values in walk(list(own), (self._gradients, "read" if inward else "write")):
            self._copy(values, stack, own[span], inward)
        for peer in sorted({*held, *whole} - {rank}, key=lambda peer: (peer + rank) % size):
            capacity = self._arrays[_PARCELS].shape[1]
            pieces = {piece.span: piece for piece in whole.get(peer, ())}
            mine = parcels((piece.span for piece in held.get(peer, ())), capacity)
            theirs = parcels(pieces, capacity)
            for of_gradient, of_stack in zip_longest(mine, theirs, fillvalue=dict[Span, Span]()):
                self._trade(peer, stack, of_gradient, {pieces[s]: at for s, at in of_stack.items()}, inward)

    def _trade(
        self, peer: int, stack: Array, held: dict[Span, Span], whole: dict[MatrixPiece, Span], inward: bool
    ) -> None:
        """One parcel each way. Each piece comes with its place in its parcel."""
        flat_parcel, stack_parcel = (
            memory[: sum(place.size for place in places)]
            for memory, places in zip(self._arrays[_PARCELS], (held.values(), whole.values()), strict=True)
        )
        if inward:
            for span, values in walk(list(held), (self._gradients, "read")):
                self._ops.combine(flat_parcel[held[span].slice], 1.0, values)
            self._group.exchange(peer, flat_parcel, stack_parcel).wait()
        for piece, place in whole.items():
            self._copy(stack_parcel[place.slice], stack, piece, inward)
        if not inward:
            self._group.exchange(peer, stack_parcel, flat_parcel).wait()
            for span, values in walk(list(held), (self._gradients, "write")):
                self._ops.combine(values, 1.0, flat_parcel[held[span].slice])
