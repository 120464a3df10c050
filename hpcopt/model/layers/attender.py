"""Attention over the tokens that a rank holds."""

from collections.abc import Iterator

from hpcopt.backend.ops import Array, AttentionArgs, Heads, Ops
from hpcopt.layout.spans import Span


class Attender:
    """`sinks` and `d_sinks` are None where there are none."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def _runs(self, heads: Heads) -> Iterator[tuple[Span, Span]]:
        """Ranges of the query heads that it attends with, each with its range of the shard's."""
        yield Span(0, heads.queries), Span(0, heads.queries)

    def attention(self, args: AttentionArgs, sinks: Array) -> None:
        self._ops.attention(args)
        for own, held in () if sinks is None else self._runs(args.heads):
            columns = own.scaled(args.heads.dim).slice
            self._ops.add_sinks(args.out[:, columns], args.lse[:, own.slice], sinks[held.slice])

    def attention_backward(
        self, args: AttentionArgs, d_out: Array, d_qkv: Array, sinks: Array, d_sinks: Array
    ) -> None:
        self._ops.attention_backward(args, d_out, d_qkv)
        for own, held in () if d_sinks is None else self._runs(args.heads):
            columns = own.scaled(args.heads.dim).slice
            results = d_out[:, columns], args.out[:, columns], args.lse[:, own.slice]
            self._ops.sinks_backward(*results, sinks[held.slice], d_sinks[held.slice])
