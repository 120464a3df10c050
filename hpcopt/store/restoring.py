"""Fills an engine from a checkpoint, which is read once and checked as it passes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hpcopt.engine.declare import state_specs
from hpcopt.engine.engine import Engine
from hpcopt.engine.readers import Readers, Source, Values
from hpcopt.hdf5.checksum import MODULUS
from hpcopt.layout.job import Job
from hpcopt.layout.spans import Box, box_shape
from hpcopt.layout.state import MODEL, StateSpec
from hpcopt.layout.stripes import group_of, saved_specs
from hpcopt.layout.tensors import Tensor
from hpcopt.store.checkpoint import Checkpoint
from hpcopt.store.striping import flat_of, saved_tensors
from hpcopt.strategy.choice import strategy_of


def _members(checkpoint: Checkpoint) -> int:
    return int(checkpoint.state.layout["dp"]) // checkpoint.settings.group_size


def keeps_replicas(job: Job, checkpoint: Checkpoint) -> bool:
    """Whether each replica finds its own weights again, rather than restarting from the centre."""
    return strategy_of(job.settings).lockstep or (
        _members(checkpoint) == job.sync_groups and checkpoint.settings.save_contents == "all"
    )


def _restarts_from_mean(job: Job, checkpoint: Checkpoint) -> bool:
    """The centre lacks the steps since the last exchange, and the replicas' mean has them."""
    has_replicas = checkpoint.settings.save_contents == "all"
    return has_replicas and not keeps_replicas(job, checkpoint) and checkpoint.steps_past_centre > 0


def describe_restart(job: Job, checkpoint: Checkpoint) -> Iterator[str]:
    if checkpoint.settings.save_contents == "centre":
        yield "  it holds the centre alone, so the replicas restart from that with fresh optimizer state"
        if lost := checkpoint.steps_past_centre:
            yield f"  the centre is that of step {checkpoint.state.step - lost:,}; later local steps are left out"
    elif not keeps_replicas(job, checkpoint):
        start = "their mean" if _restarts_from_mean(job, checkpoint) else "its centre"
        kind = "replicas" if job.settings.group_size == checkpoint.settings.group_size == 1 else "sync groups"
        yield f"  it had {_members(checkpoint)} {kind}, so these {job.sync_groups} restart from {start}"


@dataclass(frozen=True)
class _WeightedSum:
    sources: Sequence[Source]
    weight: float

    def read(self, tensor: Tensor, box: Box) -> Values:
        total = np.zeros(box_shape(box), np.float32)
        for source in self.sources:
            total += source.read(tensor, box)
        return total * np.float32(self.weight)


class _Summed:
    """A group of a checkpoint, with the checksums of what this rank has read of it."""

    def __init__(self, checkpoint: Checkpoint, group: str) -> None:
        self._checkpoint, self.group, self.sums = checkpoint, group, Counter[str]()

    def read(self, tensor: Tensor, box: Box) -> Values:
        values, part = self._checkpoint.read_with_checksum(f"{self.group}/{tensor.name}", box)
        self.sums[tensor.name] += part
        return values


class _Restorer:
    def __init__(self, engine: Engine, checkpoint: Checkpoint) -> None:
        self._engine, self._checkpoint, self._job = engine, checkpoint, engine.part.job
        self._checked: set[str] = set()

    def _readers(self, shared: bool) -> Readers:
        ranks = self._engine.ranks
        return Readers(ranks.world if shared else ranks.member, ranks.world)

    def _check(self, readers: Readers, spec: StateSpec, *sources: _Summed) -> None:
        names = [tensor.name for tensor in saved_tensors(self._job, spec)]
        # Summed in halves, since not every MPI lets unsigned sums wrap around.
        mine = [divmod(source.sums[name] % MODULUS, 1 << 32) for source in sources for name in names]
        halves = readers.group.sum(np.array(mine, np.int64)).tolist()
        datasets = [f"{source.group}/{name}" for source in sources for name in names]
        with readers.world.agreed():
            for dataset, (high, low) in zip(datasets, halves, strict=True):
                self._checkpoint.check(dataset, (high << 32) + low)
        self._checked.update(source.group for source in sources)

    def load_weights(self, weights: StateSpec) -> None:
        job, checkpoint, replica = self._job, self._checkpoint, self._engine.part.member
        if not _restarts_from_mean(job, checkpoint):
            group = group_of(weights, replica) if keeps_replicas(job, checkpoint) else MODEL
            source, readers = _Summed(checkpoint, group), self._readers(shared=group == MODEL)
            self._engine.state.load_weights(source, readers)
            self._check(readers, weights, source)
            return
        # Each saved replica is read once, by one of the new ones.
        saved, readers = _members(checkpoint), self._readers(shared=False)
        parts = [weights, *filter(_is_correction, saved_specs(state_specs(job), "all"))]
        olds = range(replica, saved, job.sync_groups)
        sources = [_Summed(checkpoint, group_of(part, old)) for old in olds for part in parts]
        self._engine.state.load_weights(_WeightedSum(sources, job.sync_groups / saved), readers)
        self._check(readers, weights, *sources)
        self._engine.strategy.average()
        self._engine.state.load_constants(_Summed(checkpoint, MODEL), self._readers(shared=True))

    def load(self, spec: StateSpec, replica: int) -> None:
        engine = self._engine
        source, readers = _Summed(self._checkpoint, group_of(spec, replica)), self._readers(spec.shared)
        spans = engine.strategy.centre_share if spec.place == "mpi" else engine.part.held(spec)
        engine.state.load(flat_of(engine, spec), source, readers, spans, saved_tensors(self._job, spec))
        self._check(readers, spec, source)

    def verify_the_rest(self) -> None:
        """What this job has no place for, such as the state of replicas that it no longer has."""
        world = self._engine.ranks.world
        checked = set[str]().union(*world.allgather(self._checked))
        rest = [name for name in self._checkpoint.checksums if name.rpartition("/")[0] not in checked]
        with world.agreed():
            self._checkpoint.verify(rest[world.rank :: world.size], tokenizer=False)


def _is_correction(spec: StateSpec) -> bool:
    """What a strategy saves for each replica is still to be added to that replica's weights."""
    return spec.category == "strategy" and not spec.shared


def restore(engine: Engine, checkpoint: Checkpoint) -> None:
    """Collective. If any tensor is damaged, all ranks raise `DamagedFileError`, and the state is of no use."""
    job, saved, restorer = engine.part.job, checkpoint.state.optimizers, _Restorer(engine, checkpoint)
    replica, specs = engine.part.member % len(saved), state_specs(job)
    weights = next(spec for spec in specs if spec.saved == MODEL)
    restorer.load_weights(weights)
    for spec in saved_specs(specs, checkpoint.settings.saved_state):
        went_into_mean = _is_correction(spec) and not keeps_replicas(job, checkpoint)
        if spec != weights and not went_into_mean:
            restorer.load(spec, replica)
    restorer.verify_the_rest()
    if checkpoint.settings.save_contents == "all":
        engine.optimizer.count = saved[replica]["count"]
    if checkpoint.state.strategy:
        engine.strategy.restore_totals(checkpoint.state.strategy)
    if checkpoint.settings.precision == job.settings.precision:
        engine.loss_scale.value = saved[replica]["loss_scale"]
        engine.loss_scale.good_steps = saved[replica]["good_steps"]
