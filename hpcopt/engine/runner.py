"""One rank's part of the forward pass. Training, evaluation and generation all stand on it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from hpcopt.backend.base import Backend, Pending
from hpcopt.backend.ops import Array
from hpcopt.comm.ranks import Ranks
from hpcopt.comm.sum_groups import SumGroups
from hpcopt.engine.declare import state_specs
from hpcopt.engine.gathered import windowed
from hpcopt.engine.interrupt import Interrupt
from hpcopt.engine.memory import Memory
from hpcopt.engine.offload import flat_of
from hpcopt.engine.pipeline import Pipeline
from hpcopt.engine.state import State
from hpcopt.engine.transports import connect
from hpcopt.errors import HpcoptError, InputError
from hpcopt.hdf5.checksum import MODULUS
from hpcopt.layout.batch import NO_TARGET, TokenSequence
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import Span, cut, share
from hpcopt.layout.tensors import ROLES
from hpcopt.model.buffers import SEGMENT_INPUTS
from hpcopt.model.micro_batch import BatchLoader, MicroBatch
from hpcopt.model.objectives.base import Objective
from hpcopt.model.stage import Stage
from hpcopt.model.weights import Weights
from hpcopt.strategy.choice import strategy_of

Reader = Callable[[int], TokenSequence]


def _filler(tokens: int, seq_len: int) -> TokenSequence:
    """Stands in for a micro-batch. Without a target it adds nothing to any loss or gradient."""
    edges = np.array([*range(0, tokens, seq_len), tokens], np.int32)
    return TokenSequence(np.zeros(tokens, np.int32), np.full(tokens, NO_TARGET, np.int32), edges)


@dataclass
class Outcome:
    """Of a whole step where replicas run in lockstep, and otherwise of one replica's or sync group's share."""

    loss_sum: float
    targets: int
    tokens: int
    grad_norm: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)
    interrupted: bool = False
    """Whether micro-batches were left out, so that the rest means nothing."""
    sums: dict[str, float] = field(default_factory=dict)
    """The objective's. `targets` is its normaliser."""
    balance: dict[str, Any] = field(default_factory=dict)
    """Of the experts, if the model has any."""

    @property
    def loss(self) -> float:
        return self.loss_sum / max(1, self.targets)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss_sum) and math.isfinite(self.grad_norm)


class Runner:
    def __init__(
        self, part: RankSpec, ranks: Ranks, backend: Backend, memory: Memory, objective: type[Objective]
    ) -> None:
        """Collective. The backend must have been started."""
        self.part, self.ranks, self.backend, self.memory = part, ranks, backend, memory
        settings, arrays = part.job.settings, memory.arrays
        self.objective = objective(settings, backend, ranks.cp)
        self.state = State(part, memory, backend)
        self.transports = connect(ranks, backend, settings, arrays)
        in_step = strategy_of(settings).lockstep
        self.lockstep = ranks.dp if in_step else ranks.group
        """The holders of this shard that sum one gradient, and among which sharded state is split."""
        link = self.transports.dp if in_step else self.transports.group
        self._sum_groups = SumGroups(link, self.transports.experts, part.split().experts)
        self._in_step = self.lockstep if part.job.zero3 else ranks.ep
        """Those that gather weights or trade tokens together, and so run equally many micro-batches."""
        self._windowed = windowed(
            part, state_specs(part.job), self.state.flats, arrays, backend, self._sum_groups
        )
        flats = self.state.flats | self._windowed
        by_role = {role: flats[role] for role in ROLES if role in flats}
        self.weights = Weights(
            backend.ops,
            by_role,
            flats.get("gradients"),
            arrays.get("model.widened"),
            part.job.band_rows,
            self.state.constants,
        )
        self.interrupt = Interrupt(ranks, ranks.cp, self._in_step)
        self.read_error: HpcoptError | None = None
        """Why this rank could not read or sample its data. It interrupts the work, so that a run can still save."""
        self._loader = BatchLoader(part, backend, arrays)
        self._figures = arrays["figures"]
        self._host_figures: Array = arrays.get("figures.host", self._figures)
        self._targets = self._tokens = 0
        self._interrupted = False

    @cached_property
    def _stage(self) -> Stage:
        """Made on first use, since generation declares other buffers."""
        links, arrays = self.transports, self.memory.arrays
        inputs = (
            flat_of(SEGMENT_INPUTS, self.memory, self.backend)
            if SEGMENT_INPUTS in self.memory.buffers
            else None
        )
        return Stage(
            self.part,
            self.backend,
            links.tp,
            self.weights,
            arrays,
            cp=links.cp,
            inputs=inputs,
            ep=links.ep,
        )

    @cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline(
            self._stage,
            self.objective,
            self.backend.ops,
            self.transports.pipeline,
            self.memory.arrays,
            self.part.slots,
        )

    def _groups(self, sequences: Span) -> list[Span]:
        """Of each micro-batch. Some may be empty, to keep in step."""
        groups = list(cut([sequences], self.part.job.settings.micro_batch_size))
        count = self._in_step.max([len(groups)])[0]
        return groups + [Span(0, 0)] * (count - len(groups))

    def settle(self) -> None:
        for flat in self._windowed.values():
            flat.settle()

    def _batches(self, read: Reader, groups: list[Span], dropout_step: int | None) -> Iterator[MicroBatch]:
        self._targets = self._tokens = 0
        self._interrupted = False
        self.backend.ops.fill_zero(self._figures)
        self.objective.begin()
        for index, group in enumerate(groups):
            sequences = self._read(read, group)
            unreadable, tokens = len(sequences) < group.size, sum(len(s.tokens) for s in sequences)
            verdict = self.interrupt.agreed(index == 0, unreadable, tokens)
            self._interrupted |= verdict.stops or verdict.stands_in
            if verdict.stops:
                return
            if verdict.stands_in:  # Earlier stages have run this micro-batch already, and wait for this one.
                sequences = []
            yield self._load(
                sequences, group.start, dropout_step, verdict.tokens or 1, index % self.part.slots
            )

    def _read(self, read: Reader, group: Span) -> list[TokenSequence]:
        try:
            return [read(index) for index in range(*group)]
        except InputError as error:
            self.read_error = error
            return []

    def _load(
        self, sequences: list[TokenSequence], first: int, dropout_step: int | None, tokens: int, slot: int
    ) -> MicroBatch:
        rows = sequences or [_filler(tokens, self.part.job.settings.seq_len)]
        batch = self._loader.load(rows, first, dropout_step, slot)
        batch = batch if sequences else replace(batch, sequences=())
        if self.part.job.zero3 and self.part.table.head:
            batch = replace(batch, most_targets=self.lockstep.max([len(batch.targets)])[0])
        if self.part.job.settings.offload_activations:
            batch = replace(batch, most_tokens=self.ranks.ep.max([batch.size])[0])
        self._targets += self.objective.count(batch)
        if self._counts_sequences:
            self._tokens += sum(sequence.computed for sequence in sequences)
        return batch

    def _wait_for(self, copy: Pending) -> None:
        copy.wait()

    def _read_figures(self, whole_job: bool) -> tuple[Outcome, float]:
        """The one wait for the device in a step."""
        if self._host_figures is not self._figures:
            self._wait_for(self.backend.download(self._figures, self._host_figures))
        loss, squares = self._host_figures
        objective = self.objective
        mine = [objective.loss_sum(loss), self._targets, self._tokens, *objective.sums.values()]
        group = self.ranks.world if whole_job else self.ranks.member
        totals = group.sum(
            [*(mine if self._reports_metrics else [0] * len(mine)), squares, self._interrupted]
        )
        loss, targets, tokens, *others, squares, cut_short = totals.tolist()
        sums = dict(zip(objective.sums, others, strict=True))
        return Outcome(loss, round(targets), round(tokens), interrupted=bool(cut_short), sums=sums), squares

    @property
    def _reports_metrics(self) -> bool:
        """Of the ranks that hold the same tokens, one gives their figures."""
        return bool(self.part.table.head) and self.part.position.shard == 0

    @property
    def _counts_sequences(self) -> bool:
        """Of the ranks that split a sequence, one gives the figures of the whole."""
        return self.part.position.context == 0

    def _own_groups(self, count: int) -> list[Span]:
        return self._groups(share(count, self.part.job.grid.dp, self.part.position.replica))

    def _forward(self, read: Reader, groups: list[Span], whole_job: bool) -> Outcome:
        self._pipeline.evaluate(self._batches(read, groups, None), self._figures[:1])
        self.settle()
        return self._read_figures(whole_job)[0]

    def evaluate(self, read: Reader, count: int) -> Outcome:
        """Collective. The replicas share the sequences."""
        return self._forward(read, self._own_groups(count), whole_job=True)

    def fingerprint(self, own: int) -> str:
        """Collective. Of the frozen weights, from what `State.load_frozen` returned."""
        return f"{sum(self._in_step.allgather(sum(self.ranks.replica.allgather(own)))) % MODULUS:016x}"

    def raise_read_error(self) -> None:
        """Collective."""
        with self.ranks.world.agreed():
            if self.read_error:
                raise self.read_error

    def close(self) -> None:
        """Collective, so not for after an error of one rank."""
        self.interrupt.close()
        self.backend.synchronize()
        self.transports.close()
        self.memory.close()
