"""Which rank works on which whole matrix, and where the pieces of each lie.

The ranks that sum one gradient of a stage, over all its shards, share the matrices out. Those of one shape form
batches, and in each round every rank takes one. The costliest go first, so that a round's batches are alike.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import inf, prod
from typing import NamedTuple

from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import BF16, FP32, DType
from hpcopt.layout.grid import stage_layers
from hpcopt.layout.holders import Holders
from hpcopt.layout.job import Job, RankSpec
from hpcopt.layout.sharding import tensor_table
from hpcopt.layout.spans import Box, Span, chunk_elements, overlaps, share
from hpcopt.layout.spec import ModelSpec
from hpcopt.layout.tensors import Tensor, Tuning

Shape = tuple[int, ...]

MOST_MATRICES = 1024
"""In a batch."""
BATCH_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 25}
"""A CPU wants a batch in its cache, and a GPU wants few calls."""


class Batches(NamedTuple):
    """So many `times`, `size` matrices of one shape."""

    shape: Shape
    size: int
    times: int


def batches_of(shapes: Mapping[Shape, int], ranks: int, device: str) -> list[Batches]:
    """The costliest first."""
    found = []
    for shape, total in shapes.items():
        count = max(1, min(BATCH_ELEMENTS[device] // prod(shape), ceil_div(total, ranks), MOST_MATRICES))
        times, rest = divmod(total, count)
        found += [Batches(shape, count, times), Batches(shape, rest, 1)]
    return sorted(
        (each for each in found if each.size), key=lambda b: (-b.size * prod(b.shape) * min(b.shape), b)
    )


@lru_cache(maxsize=1024)
def _shapes(spec: ModelSpec, tuning: Tuning, layers: Span) -> Counter[Shape]:
    whole, shapes = tensor_table(spec, tuning), Counter[Shape]()
    groups = [whole.layers[number] for number in range(*layers)]
    if layers.start == 0 and whole.embedding:  # Gemma 4 projects its per-layer inputs there.
        groups.append(whole.embedding)
    for pattern, count in Counter(group.pattern for group in groups).items():
        for block in (block for block in pattern.trained if block.is_matrix):
            for tensor in block.tensors:
                shapes[tensor.shape] += count
    return shapes


def stage_batches(job: Job, layers: Span) -> list[Batches]:
    return batches_of(
        _shapes(job.spec, Tuning.of(job.settings), layers), job.matrix_ranks, job.settings.device
    )


def own_batches(part: RankSpec) -> list[Batches]:
    """Of this rank's stage."""
    return stage_batches(part.job, stage_layers(part.job.spec, part.job.grid.pp)[part.position.stage])


def matrix_dtype(job: Job) -> DType:
    """Of whole matrices and of their pieces as they travel. fp16 lacks the range."""
    return BF16 if job.dtype == BF16 else FP32


def largest_batch(batches: Sequence[Batches]) -> int:
    return max((each.size * prod(each.shape) for each in batches), default=0)


def parcel_elements(batches: Sequence[Batches]) -> int:
    return min(chunk_elements(), largest_batch(batches))


class HeldMatrix(NamedTuple):
    """A shard's part of a matrix."""

    tensor: Tensor
    place: Span
    """In that shard's flat state."""
    owned: bool
    is_expert: bool = False


class ShardMatrices(NamedTuple):
    held: Sequence[HeldMatrix]
    buckets: Sequence[Span]


class MatrixPiece(NamedTuple):
    span: Span
    """In its holder's flat state."""
    number: int
    """Of the matrix, in its batch."""
    where: Span | Box
    """In the matrix: a range of its elements, or else a box."""


Pieces = dict[int, list[MatrixPiece]]
"""By the rank at the other end."""


class Round(NamedTuple):
    shape: Shape
    """Of this rank's batch, which may be empty."""
    lent: Pieces
    borrowed: Pieces
    """What this rank gives to the others' batches, and what its own is made of."""
    returned: Pieces
    results: Pieces
    """What it gets back from them, and how its own is cut up."""


def _pieces(number: int, held: HeldMatrix, spans: Iterator[Span]) -> Iterator[MatrixPiece]:
    tensor, start = held.tensor, held.place.start
    for span in spans:
        if tensor.row_size == tensor.shape[1]:
            yield MatrixPiece(span, number, span.shifted(tensor.box[0].start * tensor.row_size - start))
        else:
            boxes = tensor.boxes(span.shifted(-start))
            yield from (MatrixPiece(within.shifted(start), number, box) for within, box in boxes)


def plan_rounds(
    shards: Sequence[ShardMatrices], holders: Holders, rank: int, sharded: bool, device: str
) -> list[Round]:
    """For one of `holders` x shards ranks, numbered with the shard last. `shards` has those of each part of --ep.

    Each holder of a shard gets back only its share of every bucket. If `sharded`, that is also all it has to give.
    """
    tp = len(shards) // holders.ep
    ranks, names = holders.size * tp, defaultdict[Shape, dict[str, None]](dict)
    by_name = [defaultdict[str, list[HeldMatrix]](list) for _ in shards]
    for shard, found in zip(shards, by_name, strict=True):
        for held in shard.held:
            found[held.tensor.name].append(held)
            names[held.tensor.shape][held.tensor.name] = None
    waiting = {shape: iter(of_shape) for shape, of_shape in names.items()}
    batches = [
        (each.shape, [next(waiting[each.shape]) for _ in range(each.size)])
        for each in batches_of({shape: len(of_shape) for shape, of_shape in names.items()}, ranks, device)
        for _ in range(each.times)
    ]

    def pieces(batch: list[str], worker: int, holder: int, inward: bool) -> list[MatrixPiece]:
        place, has_all = holder // tp, inward and not sharded
        shard = holders.part(place) * tp + holder % tp
        buckets, found = shards[shard].buckets, list[MatrixPiece]()
        for number, name in enumerate(batch):
            for held in (held for held in by_name[shard].get(name, ()) if held.owned or not inward):
                sharing = holders.sharing(place, held.is_expert)
                if not has_all:
                    found += _pieces(number, held, _shared(buckets, held.place, *sharing))
                elif sharing == holders.sharing(worker // tp, held.is_expert):
                    found += _pieces(number, held, overlaps(buckets, held.place))
        return found

    def nonempty(peers: int, find: Callable[[int], list[MatrixPiece]]) -> Pieces:
        return {peer: found for peer in range(peers) if (found := find(peer))}

    def one_round(theirs: list[tuple[Shape, list[str]]]) -> Round:
        shape, own = theirs[rank] if rank < len(theirs) else ((0, 0), [])
        return Round(
            (len(own), *shape),
            lent=nonempty(len(theirs), lambda peer: pieces(theirs[peer][1], peer, rank, True)),
            borrowed=nonempty(ranks, lambda peer: pieces(own, rank, peer, True)),
            returned=nonempty(len(theirs), lambda peer: pieces(theirs[peer][1], peer, rank, False)),
            results=nonempty(ranks, lambda peer: pieces(own, rank, peer, False)),
        )

    return [one_round(batches[first : first + ranks]) for first in range(0, len(batches), ranks)]


def _shared(buckets: Sequence[Span], within: Span, holders: int, place: int) -> Iterator[Span]:
    for index in range(bisect_right(buckets, (within.start, inf)) - 1, bisect_left(buckets, (within.stop,))):
        bucket = buckets[index]
        if (both := share(bucket.size, holders, place).shifted(bucket.start).overlap(within)).size:
            yield both


def rounds_of(part: RankSpec) -> list[Round]:
    job, shards = part.job, []
    for replica, shard in product(range(job.grid.ep), range(job.grid.tp)):
        other = RankSpec(job, replace(part.position, replica=replica, shard=shard))
        blocks = (block for block in other.table.trained if block.is_matrix)
        held = [
            HeldMatrix(tensor, place, block.owned, block.rule == "expert")
            for block in blocks
            for tensor, place in block.placed()
        ]
        shards.append(ShardMatrices(held, other.buckets))
    rank = part.holder % job.grad_sync_size * job.grid.tp + part.position.shard
    return plan_rounds(shards, job.holders, rank, job.settings.zero, job.settings.device)
