"""Sequences laid end to end on the device, without padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from hpcopt.backend.base import DONE, Backend
from hpcopt.backend.ops import Array, Examples
from hpcopt.layout.batch import NO_TARGET, TokenSequence
from hpcopt.layout.buffers import INT32, Buffer, round_up
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import Span, share
from hpcopt.model.layers.rope import first_rope_row
from hpcopt.model.layers.shared_prompts import SharingExamples, rows_of

_FIELDS = (
    "tokens",
    "learning_tokens",
    "positions",
    "rope_rows",
    "numbers",
    "target_rows",
    "targets",
    "edges",
)
_SHARING = ("rows", "firsts")
_PADDING = {"tokens": -1, "positions": 0, "rope_rows": 0, "numbers": 0, "targets": NO_TARGET}


@dataclass(frozen=True)
class MicroBatch:
    """This rank's range of the tokens. Under context parallelism padding makes the ranges equally long."""

    tokens: Array
    learning_tokens: Array
    """`tokens`, with -1 for those whose embedding gets no gradient."""
    examples: Examples
    """Of all ranks' tokens."""
    rope_rows: Array
    """Each token's row of the RoPE tables."""
    numbers: Array
    """Each token's place in the global batch."""
    target_rows: Array
    targets: Array
    """One for each of `target_rows`."""
    own_rows: Span
    """The tokens whose residuals this rank holds."""
    dropout_step: int | None
    """None in evaluation."""
    slot: int = 0
    """Of the loader's memory, where its arrays lie."""
    sequences: Sequence[TokenSequence] = ()
    """What it was made from, on the host."""
    first_token: int = 0
    first_target: int = 0
    """How many of each the ranks before this one hold."""
    most_targets: int = 0
    """Under ZeRO stage 3, of any rank that gathers the head with this one."""
    most_tokens: int = 0
    """Under --ep, of any rank that this one trades tokens with."""
    tile_number: int = 0
    routed: dict[tuple[str, int], Array] = field(default_factory=dict)
    """On the host, by router and tile: for each rank of --ep, the edges of its sorted rows of the shard's experts."""

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def unpadded(self) -> int:
        """How many of its tokens belong to a sequence. They come first."""
        left = sum(len(sequence.tokens) for sequence in self.sequences) - self.first_token
        return min(self.size, max(0, left))

    @cached_property
    def is_uniform(self) -> bool:
        """Whether its examples are equally long, as the pieces of long texts are."""
        lengths = np.diff(self.examples.edges)
        return bool((lengths == lengths[0]).all()) and not isinstance(self.examples, SharingExamples)

    @property
    def shape(self) -> tuple[int, int, bytes | None]:
        """Where this is equal, the layers get the same arrays. Attention does only if the batch is uniform."""
        return self.slot, self.size, self.examples.edges.tobytes() if self.is_uniform else None

    def tile(self, number: int, rows: slice) -> "MicroBatch":
        """Some of the tokens, for a sublayer that treats each by itself."""
        first = self.first_token + rows.start
        return replace(
            self, tokens=self.tokens[rows], numbers=self.numbers[rows], first_token=first, tile_number=number
        )


def declare_batches(part: RankSpec) -> list[Buffer]:
    job = part.job
    fields = _FIELDS + _SHARING if job.settings.facts.shares_prompts else _FIELDS
    shape = len(fields), round_up(round_up(job.batch_tokens, job.grid.cp) + 1, 4)
    buffers = [Buffer("batch", (part.slots, *shape), INT32, "scratch")]
    if part.job.settings.device != "cpu":
        # One slot more, so that the host fills in the next batch while this one computes.
        buffers.append(Buffer("batch.host", (part.slots + 1, *shape), INT32, "scratch", "host"))
    return buffers


class BatchLoader:
    def __init__(self, part: RankSpec, backend: Backend, arrays: Mapping[str, Array]) -> None:
        self._part, self._backend = part, backend
        self._device = arrays["batch"]
        self._host = arrays.get("batch.host", self._device)
        self._uploads = [DONE] * len(self._host)
        self._next = 0

    def load(
        self, sequences: Sequence[TokenSequence], first: int, dropout_step: int | None, slot: int = 0
    ) -> MicroBatch:
        """`first` is the first sequence's place in the global batch. It replaces the batch in that `slot`."""
        fields, first_token, first_target = self._own_fields(self._fields(sequences, first))
        names = _FIELDS + _SHARING if "rows" in fields else _FIELDS
        staged = self._host is not self._device
        turn, self._next = self._next if staged else slot, (self._next + 1) % len(self._host)
        self._uploads[turn].wait()
        for row, name in zip(self._host[turn][: len(names)], names, strict=True):
            row[: len(fields[name])] = fields[name]
        if staged:
            self._uploads[turn] = self._backend.upload(self._host[turn], self._device[slot])
        arrays = {name: self._device[slot, i, : len(fields[name])] for i, name in enumerate(names)}
        places = [arrays.pop(name) for name in ("edges", "positions", *names[len(_FIELDS) :])]
        examples = (SharingExamples if "rows" in fields else Examples)(fields["edges"], *places)
        own_rows = self._part.rows(len(fields["tokens"]))
        return MicroBatch(
            **arrays,
            examples=examples,
            own_rows=own_rows,
            dropout_step=dropout_step,
            slot=slot,
            sequences=sequences,
            first_token=first_token,
            first_target=first_target,
        )

    def _fields(self, sequences: Sequence[TokenSequence], first: int) -> dict[str, Array]:
        job = self._part.job
        tokens = np.concatenate([sequence.tokens for sequence in sequences])
        targets = np.concatenate([sequence.targets for sequence in sequences])
        starts = accumulate((len(sequence.tokens) for sequence in sequences), initial=0)
        ends = [sequence.edges[1:] + start for sequence, start in zip(sequences, starts, strict=False)]
        edges = np.concatenate([[0], *ends]).astype(np.int32)
        numbers = [
            np.arange(len(s.tokens)) + i * job.settings.sequence_tokens
            for i, s in enumerate(sequences, first)
        ]
        lengths = np.diff(edges)
        positions = np.arange(len(tokens)) - edges[:-1].repeat(lengths)
        fields = {
            "tokens": tokens,
            "positions": positions,
            "rope_rows": positions + first_rope_row(job.spec, lengths).repeat(lengths),
            "numbers": np.concatenate(numbers),
            "targets": targets,
            "edges": edges,
        }
        if all(sequence.computed == len(sequence.tokens) for sequence in sequences):
            return fields
        firsts = np.unique(rows := rows_of(sequences), return_index=True)[1]
        by_row = {name: fields[name][firsts] for name in ("tokens", "rope_rows", "numbers", "targets")}
        return fields | by_row | {"rows": rows, "firsts": firsts}

    def _own_fields(self, fields: dict[str, Array]) -> tuple[dict[str, Array], int, int]:
        """Also returns how many tokens and targets lie before them."""
        job, cp = self._part.job, self._part.job.grid.cp
        if padding := -len(fields["tokens"]) % cp:
            fields |= {name: np.append(fields[name], [value] * padding) for name, value in _PADDING.items()}
        held = share(len(fields["tokens"]), cp, self._part.position.context)
        tokens, targets = fields["tokens"][held.slice], fields["targets"][held.slice]
        target_rows = np.flatnonzero(targets != NO_TARGET)
        own = {
            "tokens": tokens,
            "learning_tokens": np.where(tokens == job.spec.pad_token, -1, tokens),
            "rope_rows": fields["rope_rows"][held.slice],
            "numbers": fields["numbers"][held.slice],
            "target_rows": target_rows,
            "targets": targets[target_rows],
        }
        return fields | own, held.start, int(np.count_nonzero(fields["targets"][: held.start] != NO_TARGET))
