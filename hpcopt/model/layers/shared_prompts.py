"""Answers to one prompt share its rows of the stream. Only attention sees a copy of them before each answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.ops import Array, AttentionArgs, Examples, Heads, Ops
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.buffers import FP32, Buffer
from hpcopt.layout.job import Job
from hpcopt.model.layers.attender import Attender
from hpcopt.model.weights import carve


@dataclass(frozen=True)
class SharingExamples(Examples):
    rows: Array
    """For each token of the examples, its row of the stream."""
    firsts: Array
    """For each row, the first token that has it."""


def rows_of(sequences: Sequence[TokenSequence]) -> NDArray[np.int64]:
    """As `SharingExamples.rows`."""
    found, used = [], 0
    for sequence in sequences:
        prompt, used = np.arange(sequence.shared) + used, used + sequence.shared
        for own in np.diff(sequence.edges) - sequence.shared:
            found += [prompt, np.arange(own) + used]
            used += own
    return np.concatenate(found)


def declare_copies(job: Job, heads: Heads, backward: bool) -> list[Buffer]:
    if not job.settings.facts.shares_prompts:
        return []
    widths = {"qkv": heads.width, "out": heads.query_width}
    widths |= {f"d_{name}": width for name, width in widths.items() if backward}
    sizes = {name: (job.batch_tokens * width, job.dtype) for name, width in widths.items()}
    sizes["lse"] = job.batch_tokens * heads.queries, FP32
    sizes |= {"sums": (job.micro_tokens * heads.width, FP32)} if backward else {}
    return [
        Buffer(f"copies.{name}", (size,), kind, "scratch", phase="layer")
        for name, (size, kind) in sizes.items()
    ]


class SharedPrompts(Attender):
    def __init__(self, ops: Ops, arrays: Mapping[str, Array]) -> None:
        super().__init__(ops)
        self._arrays = arrays

    def _room(self, name: str, like: Array, rows: Array) -> Array:
        return carve(self._arrays[f"copies.{name}"], len(rows), like.shape[1])

    def _copied(self, args: AttentionArgs, rows: Array, names: Sequence[str]) -> AttentionArgs:
        copies = {name: self._room(name, getattr(args, name), rows) for name in ("qkv", "out", "lse")}
        for name in names:
            self._ops.gather_rows(getattr(args, name), rows, 0, copies[name])
        return args._replace(**copies)

    def attention(self, args: AttentionArgs, sinks: Array) -> None:
        if not isinstance(examples := args.examples, SharingExamples):
            super().attention(args, sinks)
            return
        super().attention(copied := self._copied(args, examples.rows, ["qkv"]), sinks)
        self._ops.gather_rows(copied.out, examples.firsts, 0, args.out)
        self._ops.gather_rows(copied.lse, examples.firsts, 0, args.lse)

    def attention_backward(
        self, args: AttentionArgs, d_out: Array, d_qkv: Array, sinks: Array, d_sinks: Array
    ) -> None:
        if not isinstance(examples := args.examples, SharingExamples):
            super().attention_backward(args, d_out, d_qkv, sinks, d_sinks)
            return
        ops, rows = self._ops, examples.rows
        ops.fill_zero(d_results := self._room("d_out", d_out, rows))
        ops.scatter_rows(d_out, examples.firsts, d_results)  # Nothing read the other copies' results.
        copied, d_copies = self._copied(args, rows, ["qkv", "out", "lse"]), self._room("d_qkv", d_qkv, rows)
        super().attention_backward(copied, d_results, d_copies, sinks, d_sinks)
        ops.fill_zero(sums := self._room("sums", d_qkv, examples.firsts))
        ops.embedding_backward(d_copies, rows, 0, sums)
        ops.combine(d_qkv, 1.0, sums)
