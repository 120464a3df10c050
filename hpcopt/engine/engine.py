"""One rank's part of a training step."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property, partial

import numpy as np

from hpcopt.backend.base import Backend, Pending
from hpcopt.backend.flat import walk
from hpcopt.backend.graphs import Graphs
from hpcopt.comm.ranks import Ranks
from hpcopt.comm.sum_groups import SumGroups
from hpcopt.comm.transport import ring_bytes
from hpcopt.engine.copies import Copies
from hpcopt.engine.memory import Memory
from hpcopt.engine.pace import Pace
from hpcopt.engine.runner import Outcome, Reader, Runner
from hpcopt.engine.state import Values
from hpcopt.engine.teacher import Teacher
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.buffers import FP32
from hpcopt.layout.job import RankSpec
from hpcopt.layout.matrices import rounds_of
from hpcopt.layout.spans import Span, intersect, overlaps, share
from hpcopt.layout.tensors import FusedParam, ParamGroup
from hpcopt.model.between_graphs import between_graphs
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.moe.balance import Balance
from hpcopt.model.objectives.choice import objective_of
from hpcopt.model.stage import fits_graphs
from hpcopt.optim.choice import optimizer_of
from hpcopt.optim.gradient_sum import GradientSum, ShardedSum, gather_shares
from hpcopt.optim.local import LocalOptimizer, clip_factor
from hpcopt.optim.loss_scale import LossScale
from hpcopt.optim.matrices import WholeMatrices
from hpcopt.strategy.choice import strategy_of
from hpcopt.strategy.member import Member


class Engine(Runner):
    def __init__(
        self, part: RankSpec, ranks: Ranks, backend: Backend, memory: Memory, teacher: Teacher | None = None
    ) -> None:
        super().__init__(part, ranks, backend, memory, objective_of(part.job.settings))
        self.teacher = teacher
        self.objective.teacher_logits = teacher.logits if teacher else None
        settings, table, ops, arrays = part.job.settings, part.table, backend.ops, memory.arrays
        kind, links, trained = strategy_of(settings), self.transports, self.state.trained
        copies = partial(Copies, part, ops, links, arrays)
        self._sum_copies = copies(settings.zero).sum
        summing = ShardedSum if settings.zero else GradientSum
        sums = not part.job.zero3 and (kind.lockstep or self.lockstep.size > 1)
        self.gradient_sum = summing(trained, part.buckets, self._sum_groups if sums else None)
        self._steps, self._graphs = 0, Graphs(backend)
        self.optimizer = self._make_optimizer()
        step_tokens = (
            settings.global_batch_size * settings.sequence_tokens * part.job.grad_sync_size // ranks.dp.size
        )
        self.loss_scale = LossScale.start(settings.precision == "fp16", step_tokens)
        owned = intersect(table.trained_spans(lambda block: block.owned), part.buckets)
        group = SumGroups(links.group) if kind.lockstep else self._sum_groups
        self.member = Member(
            settings, backend, ranks.world, ranks.member, ranks.peers, links.dp, group, trained,
            part.buckets, owned, copies(part.job.has_shares).broadcast, self.state.flats, arrays,
            polled=backend.on_host,  # A host that feeds a GPU spends much of a step in one wait.
            gathered_on_use=part.job.zero3,
        )  # fmt: skip
        self.strategy = kind(self.member)
        self._pace = Pace(settings.slowed.get(part.position.replica, 1.0), backend, ranks.world.clock)
        self._stage.between_layers = self._between_layers
        self._counted = intersect(owned, part.lockstep_share)
        dispatch, together = self._stage.dispatch, ranks.world if kind.lockstep else ranks.member
        self._balance = Balance(part, backend, dispatch, together) if dispatch else None

    def _make_optimizer(self) -> LocalOptimizer:
        part, backend, settings = self.part, self.backend, self.part.job.settings
        kind = optimizer_of(settings)

        def updated(wanted: Callable[[FusedParam], bool]) -> list[Span]:
            return intersect(part.table.trained_spans(wanted), part.updated)

        return kind(
            backend.ops,
            settings,
            self.state.trained,
            decayed=updated(lambda block: block.decays and not (kind.needs_matrices and block.is_matrix)),
            undecayed=updated(lambda block: not block.decays),
            joins_spans=not backend.on_host and "reference" not in backend.providers.values(),
            matrices=self._whole_matrices(updated(lambda block: block.is_matrix))
            if kind.needs_matrices
            else None,
        )

    def _gathered_buckets(self, matrices: Sequence[Span]) -> list[Span]:
        """Results come back to shares. Without ZeRO every holder needs them all."""
        job = self.part.job
        if job.grad_sync_size == 1 or job.settings.zero:
            return []
        return [bucket for bucket in self.part.buckets if any(overlaps(matrices, bucket))]

    def _whole_matrices(self, spans: list[Span]) -> WholeMatrices:
        part, gradients = self.part, self.state.trained.gradients
        links = self.transports.matrices, self._sum_groups.dense, self.transports.experts
        group, dense, experts = (between_graphs(link, self._graphs) for link in links)
        lockstep = self._sum_groups._replace(dense=dense, experts=experts)
        buckets = self._gathered_buckets(spans)
        return WholeMatrices(
            self.backend.ops, gradients, spans, rounds_of(part), group, self.memory.arrays,
            partial(gather_shares, gradients, buckets, lockstep), self._over_gradients,
        )  # fmt: skip

    def _load(
        self, sequences: list[TokenSequence], first: int, dropout_step: int | None, tokens: int, slot: int
    ) -> MicroBatch:
        if self.teacher:
            self.teacher.read(sequences, first, tokens)
        return super()._load(sequences, first, dropout_step, tokens, slot)

    def settle(self) -> None:
        super().settle()
        if self.teacher:
            self.teacher.settle()

    def _between_layers(self) -> None:
        self._pace.hold_back()
        self.strategy.between_layers()

    def _wait_for(self, copy: Pending) -> None:
        """The host runs far ahead of a GPU, so this wait is most of the time that an exchange has to travel."""
        if self.part.job.settings.in_background:
            self.backend.wait_polling(copy, self.strategy.between_layers)
        else:
            copy.wait()

    @contextmanager
    def _routed_ahead(self, read: Reader, groups: list[Span], step: int) -> Iterator[Callable[[], None]]:
        """Yields what must precede each backward, for the routers' losses."""
        balance = self._balance
        if balance:
            balance.begin()
        if not (balance and self.part.job.has_router_losses):
            yield lambda: None
            return
        # A sum over all stages would stall 1F1B for good. With one stage, the first forward counts as it is.
        pipelined = self.part.job.grid.pp > 1
        self._pipeline.evaluate(self._batches(read, groups if pipelined else groups[1:], step), None)
        self.settle()
        ahead, cut_short, self._targets = self._targets, self._interrupted, 0

        def weigh() -> None:
            balance.close((ahead + self._targets) * self._reports_metrics * self.loss_scale.value)

        if pipelined:
            weigh()
        yield weigh
        weigh()  # For a replica that had no micro-batch.
        self._interrupted |= cut_short

    def _over_gradients(self, key: Hashable, work: Callable[[], None]) -> None:
        """A call for each chunk, which make one graph where the gradients stay in place."""
        if fits_graphs(self.part.job) and not self.backend.on_host:
            self._graphs.run(key, work)
        else:
            work()

    def _clear_gradients(self) -> None:
        kept = self.part.lockstep_share if self.part.job.zero3 else self.part.buckets
        for _, values in walk(kept, (self.state.trained.gradients, "write")):
            self.backend.ops.fill_zero(values)

    def _sum_squares(self) -> None:
        for _, values in walk(self._counted, (self.state.trained.gradients, "read")):
            self.backend.ops.sum_squares(values, self._figures[1:])

    def _start_sums(self, finished: ParamGroup) -> None:
        self.gradient_sum.start(finished.spans["trained"].start)

    def gradient(self, read: Reader, sequences: Span, step: int) -> Outcome:
        """Leaves the gradient of the loss, summed over targets and scaled, in the state.

        `sequences` is this replica's range of the global batch, which `read` indexes.
        """
        groups = self._groups(sequences)
        if not self._find_baseline(read, groups, self.strategy.lockstep):
            return Outcome(0.0, 0, 0, interrupted=True)
        self._over_gradients("clear", self._clear_gradients)
        read = cache(read) if self.part.job.has_router_losses else read  # Then sequences pass twice.
        with self._pace.slowed(), self._routed_ahead(read, groups, step) as before_backward:
            self._pipeline.train(
                self._batches(read, groups, step),
                len(groups),
                self._figures[:1],
                self.loss_scale.value,
                self._start_sums if self.gradient_sum.starts_early else None,
                before_backward,
            )
        self.settle()
        self.gradient_sum.finish(self._sum_copies)
        self._over_gradients("norm", self._sum_squares)
        outcome, squares = self._read_figures(self.strategy.lockstep)
        outcome.grad_norm = math.sqrt(squares) * self.gradient_scale(outcome)
        outcome.balance = self._balance.figures() if self._balance else {}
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
            if self._balance and self.part.job.steers_routers:
                self._balance.steer(self.state.trained.master)
            with self._pace.slowed():
                self.optimizer.step(learning_rate, clip * self.gradient_scale(outcome), self.strategy.pull)
            self.loss_scale.succeeded()
        self.gradient_sum.after_update()
        self._steps += 1
        outcome.figures = self.strategy.after_update()
        return outcome

    @property
    def sent_bytes(self) -> float:
        """By this rank in this job, to other replicas or with --sync-group to other groups."""
        job = self.part.job
        if not self.strategy.lockstep:
            return self.strategy.sent
        if job.zero3:
            return sum(flat.sent for flat in self._windowed.values()) + self._steps * self._matrix_bytes
        each = (FP32.itemsize + job.dtype.itemsize) / 2 if job.settings.zero else FP32.itemsize
        summed = sum(ring_bytes(self._sum_groups.of(b).size, each * b.size) for b in self.part.buckets)
        return self._steps * (summed + self._matrix_bytes)

    @cached_property
    def _matrix_bytes(self) -> float:
        """That a step sends to other replicas for an optimizer's whole matrices."""
        if not (matrices := self.optimizer.matrices):
            return 0.0
        job, own = self.part.job, self.lockstep.rank
        gathered = FP32.itemsize * sum(bucket.size for bucket in self._gathered_buckets(matrices.spans))
        return (
            matrices.sent_bytes(lambda rank: rank // job.grid.tp != own)
            + ring_bytes(job.grad_sync_size, gathered) / 2
        )

    @contextmanager
    def computing_with_centre(self) -> Iterator[None]:
        member, centre, state = self.member, self.strategy.centre, self.state.trained
        if centre is None:
            yield
            return
        self.strategy.complete()
        weights = state.low or state.master
        # The gradients are dead between steps, so their memory can keep the replica's own weights.
        member.copy(weights, state.gradients, member.computed_with)
        member.copy(centre, self.state.rounding)
        member.broadcast_copies(weights)
        member.gather(weights)
        yield
        member.copy(state.gradients, weights, member.computed_with)

    def _find_baseline(self, read: Reader, groups: list[Span], whole_job: bool) -> bool:
        """False if it was interrupted."""
        if self.objective.baseline_view is None:
            return True
        view = self.objective.views[self.objective.baseline_view]
        outcome = self._forward(lambda index: view(read(index)), groups, whole_job)
        self.objective.baseline = outcome.loss
        return not outcome.interrupted

    def evaluate(self, read: Reader, count: int, centre: bool = True) -> Outcome:
        """The loss of the model that would be exported, or of the replicas' own."""
        with self.computing_with_centre() if centre else nullcontext():
            if not self._find_baseline(read, self._own_groups(count), whole_job=True):
                return Outcome(0.0, 0, 0, interrupted=True)
            return super().evaluate(read, count)

    def score(self, read: Reader, count: int) -> Values:
        """Collective. Each sequence's `reference`, under the model that would be exported."""
        views, width, found = self.objective.views, self.objective.reference_width, []
        mine = share(count, self.part.job.grid.dp, self.part.position.replica)
        for view in views:
            with self.computing_with_centre():
                super().evaluate(lambda index: view(read(index)), count)  # noqa: B023
            self.raise_read_error()
            found.append(np.zeros((count, width // len(views))))
            if self._reports_metrics and self._counts_sequences and self.objective.scores:
                found[-1][mine.slice] = np.concatenate(self.objective.scores)
        return self.ranks.world.sum(np.hstack(found)).astype(np.float32)

    def close(self) -> None:
        self.strategy.close()
        if self.teacher:
            self.teacher.close()
        super().close()
