"""The matrices among a user's arrays, for an optimizer that needs them whole."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from hpcopt.api.member import allocate
from hpcopt.api.replica import Replica
from hpcopt.backend.ops import Array
from hpcopt.comm.sum_groups import SumGroups
from hpcopt.layout.buffers import DType
from hpcopt.layout.holders import Holders
from hpcopt.layout.matrices import HeldMatrix, ShardMatrices, batches_of, plan_rounds
from hpcopt.layout.spans import Span, cut, merge, overlaps, whole
from hpcopt.layout.tensors import Tensor
from hpcopt.optim.gradient_sum import gather_shares
from hpcopt.optim.local import LocalOptimizer
from hpcopt.optim.matrices import WholeMatrices, declare_matrices


def is_matrix(array: Array) -> bool:
    return bool(array.ndim == 2 and min(array.shape) > 1)


def whole_matrices(
    replica: Replica, kind: type[LocalOptimizer], placed: Sequence[tuple[Array, Span]], dtype: DType
) -> WholeMatrices:
    """The ranks that sum one gradient share them out."""
    member, group = replica.member, replica.summing
    backend, gradients, buckets = member.backend, member.state.gradients, member.all_buckets
    held = [HeldMatrix(Tensor(str(span), x.shape, whole(x.shape), "zeros"), span, True) for x, span in placed]
    rounds = plan_rounds([ShardMatrices(held, buckets)], Holders(group.size), group.rank, False, backend.name)
    batches = batches_of(Counter(x.shape for x, _ in placed), group.size, backend.name)
    buffers = declare_matrices(batches, dtype, group.size) + kind.buffers(batches, dtype)
    spans = list(cut(merge(span for _, span in placed), buckets[0].size))
    shared = [bucket for bucket in buckets if group.size > 1 and any(overlaps(spans, bucket))]
    arrays = {buffer.name: allocate(backend, buffer.shape, buffer.dtype) for buffer in buffers}
    gather = partial(gather_shares, gradients, shared, SumGroups(group))
    return WholeMatrices(backend.ops, gradients, spans, rounds, group, arrays, gather)
