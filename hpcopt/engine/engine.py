"""One rank's part of a training step, and of an evaluation."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from hpcopt.backend.base import Backend
from hpcopt.backend.flat import walk
from hpcopt.backend.ops import Array
from hpcopt.comm.ranks import Ranks
from hpcopt.engine.copies import Copies
from hpcopt.engine.interrupt import Interrupt
from hpcopt.engine.memory import Memory
from hpcopt.engine.pace import Pace
from hpcopt.engine.pipeline import Pipeline
from hpcopt.engine.state import State
from hpcopt.engine.transports import connect
from hpcopt.errors import InputError
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.job import Part
from hpcopt.layout.spans import Span, cut, intersect, share
from hpcopt.layout.tensors import ROLES
from hpcopt.model.micro_batch import BatchLoader, MicroBatch
from hpcopt.model.stage import Stage
from hpcopt.model.weights import Weights
from hpcopt.optim.local import LocalOptimizer, clip_factor
from hpcopt.optim.loss_scale import LossScale
from hpcopt.strategy.base import Figures, Member
from hpcopt.strategy.choice import make_strategy

Reader = Callable[[int], TokenSequence]


@dataclass
class Outcome:
    """Of a whole step where replicas run in lockstep, and otherwise of one replica's share."""

    loss_sum: float
    targets: int
    tokens: int
    grad_norm: float = 0.0
    figures: Figures = field(default_factory=dict)
    interrupted: bool = False
    """Whether micro-batches were left out, so that the rest means nothing."""

    @property
    def loss(self) -> float:
        return self.loss_sum / max(1, self.targets)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss_sum) and math.isfinite(self.grad_norm)


class Engine:
    def __init__(self, part: Part, ranks: Ranks, backend: Backend, memory: Memory) -> None:
        """The backend must have been started."""
        self.part, self.ranks, self.backend, self.memory = part, ranks, backend, memory
        settings, table, ops, arrays = part.job.settings, part.table, backend.ops, memory.arrays
        self.state = State(part, memory, backend)
        self.transports = links = connect(ranks, backend, settings, arrays)
        flats, trained = self.state.flats, self.state.trained
        by_role = {role: flats[role] for role in ROLES if role in flats}
        stage = Stage(
            part,
            backend,
            links.tp,
            Weights(ops, by_role, trained.gradients, arrays.get("model.widened")),
            arrays,
        )
        self._pipeline = Pipeline(stage, ops, links.pipeline, arrays, part.slots)
        self._loader = BatchLoader(part, backend, arrays)
        self._copies = Copies(part, ops, links.tp, links.ends, arrays)
        self._figures = arrays["figures"]
        self._host_figures: Array = arrays.get("figures.host", self._figures)
        self.optimizer = LocalOptimizer(
            ops,
            settings,
            trained,
            decayed=intersect(table.trained_spans(lambda block: block.decays), part.updated),
            undecayed=intersect(table.trained_spans(lambda block: not block.decays), part.updated),
        )
        self.loss_scale = LossScale.start(settings.precision == "fp16", self._step_tokens())
        owned = intersect(table.trained_spans(lambda block: block.owned), part.buckets)
        self.member = Member(
            settings, backend, ranks.world, ranks.replica, ranks.dp, links.dp, trained,
            part.buckets, owned, self._copies.share, flats, arrays,
        )  # fmt: skip
        self.strategy = make_strategy(self.member)
        self._pace = Pace(settings.slowed.get(part.position.replica, 1.0), backend, ranks.world.clock)
        stage.between_layers = self._between_layers
        self._counted = intersect(owned, part.replica_share) if self.strategy.lockstep else owned
        self.interrupt = Interrupt(ranks)
        self.read_error: InputError | None = None
        """Why this rank could not read its data. It interrupts the work, so that the run can still save."""
        self._targets = self._tokens = 0
        self._interrupted = False

    def _between_layers(self) -> None:
        self._pace.hold_back()
        self.strategy.between_layers()

    def _step_tokens(self) -> int:
        job = self.part.job
        sharing = 1 if job.settings.strategy == "sync" else job.grid.dp
        return job.settings.global_batch_size * job.settings.seq_len // sharing

    def _batches(self, read: Reader, groups: list[Span], dropout_step: int | None) -> Iterator[MicroBatch]:
        self._targets = self._tokens = 0
        self._interrupted = False
        self.backend.ops.fill_zero(self._figures)
        for index, group in enumerate(groups):
            sequences = self._read(read, group)
            self._interrupted = self.interrupt.agreed(first=index == 0, unreadable=not sequences)
            if self._interrupted:
                return
            if self.read_error and not sequences:  # Earlier stages have run this micro-batch already.
                raise self.read_error
            yield self._load(sequences, group.start, dropout_step)

    def _read(self, read: Reader, group: Span) -> list[TokenSequence]:
        try:
            return [read(index) for index in range(*group)]
        except InputError as error:
            self.read_error = error
            return []

    def _load(self, sequences: list[TokenSequence], first: int, dropout_step: int | None) -> MicroBatch:
        batch = self._loader.load(sequences, first, dropout_step)
        self._targets += len(batch.targets)
        self._tokens += batch.size
        return batch

    def _read_figures(self, whole_job: bool) -> tuple[Outcome, float]:
        """The one wait for the device in a step."""
        if self._host_figures is not self._figures:
            self.backend.download(self._figures, self._host_figures).wait()
        loss, squares = self._host_figures
        speaks = self.part.table.head and self.part.position.shard == 0
        mine = [loss, self._targets, self._tokens] if speaks else [0, 0, 0]
        group = self.ranks.world if whole_job else self.ranks.replica
        loss, targets, tokens, squares, cut_short = group.sum([*mine, squares, self._interrupted]).tolist()
        return Outcome(loss, round(targets), round(tokens), interrupted=bool(cut_short)), squares

    def gradient(self, read: Reader, sequences: Span, step: int) -> Outcome:
        """Leaves the gradient of the loss, summed over targets and scaled, in the state.

        `sequences` is this replica's range of the global batch, which `read` indexes.
        """
        ops, strategy, gradients = self.backend.ops, self.strategy, self.state.trained.gradients
        for _, values in walk(self.part.buckets, (gradients, "write")):
            ops.fill_zero(values)
        groups = list(cut([sequences], self.part.job.settings.micro_batch_size))
        with self._pace.slowed():
            self._pipeline.train(
                self._batches(read, groups, step),
                len(groups),
                self._figures[:1],
                self.loss_scale.value,
                lambda unit: strategy.gradients_final(unit.spans["trained"].start),
            )
        strategy.reduce_gradients(lambda: self._copies.sum(gradients))
        for _, values in walk(self._counted, (gradients, "read")):
            ops.sum_squares(values, self._figures[1:])
        outcome, squares = self._read_figures(strategy.lockstep)
        outcome.grad_norm = math.sqrt(squares) * self.gradient_scale(outcome)
        return outcome

    def gradient_scale(self, outcome: Outcome) -> float:
        """Turns the stored gradient into that of the mean loss."""
        return 1 / (self.loss_scale.value * max(1, outcome.targets))

    def step(self, read: Reader, sequences: Span, step: int, learning_rate: float) -> Outcome:
        """A step that is interrupted, has no targets or has a gradient that is not finite changes no weight."""
        outcome = self.gradient(read, sequences, step)
        if outcome.interrupted:
            return outcome
        if not outcome.finite:
            self.loss_scale.overflowed()
        elif outcome.targets:
            clip = clip_factor(outcome.grad_norm, self.part.job.settings.max_grad_norm)
            with self._pace.slowed():
                self.optimizer.step(learning_rate, clip * self.gradient_scale(outcome), self.strategy.pull)
            self.loss_scale.succeeded()
        outcome.figures = self.strategy.after_update()
        return outcome

    @contextmanager
    def _computing_with_centre(self) -> Iterator[None]:
        member, centre, state = self.member, self.strategy.centre, self.state.trained
        if centre is None:
            yield
            return
        weights = state.low or state.master
        # The gradients are dead between steps, so their memory can keep the replica's own weights.
        member.copy(weights, state.gradients)
        member.copy(centre, weights)
        member.share_copies(weights)
        yield
        member.copy(state.gradients, weights)

    def evaluate(self, read: Reader, count: int, centre: bool = True) -> Outcome:
        """The loss of the model that would be exported, or of the replicas' own. They share the sequences."""
        mine = share(count, self.part.job.grid.dp, self.part.position.replica)
        groups = list(cut([mine], self.part.job.settings.micro_batch_size))
        with self._computing_with_centre() if centre else nullcontext():
            self._pipeline.evaluate(self._batches(read, groups, None), self._figures[:1])
        return self._read_figures(whole_job=True)[0]

    def close(self) -> None:
        self.strategy.close()
        self.interrupt.close()
        self.backend.synchronize()
        self.transports.close()
        self.memory.close()
