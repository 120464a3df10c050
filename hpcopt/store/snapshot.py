"""Moves an engine's state to and from a checkpoint, each rank its own boxes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpcopt.backend.flat import Flat
from hpcopt.engine.declare import state_specs
from hpcopt.engine.engine import Engine
from hpcopt.engine.state import Source, Values
from hpcopt.hdf5.checksum import MODULUS, checksum
from hpcopt.hdf5.reader import mark, write_json
from hpcopt.hdf5.writer import Dataset, ParallelFile
from hpcopt.layout.buffers import FP32
from hpcopt.layout.job import Job
from hpcopt.layout.spans import Box, box_shape, whole
from hpcopt.layout.state import MODEL, StateSpec
from hpcopt.layout.tensors import Tensor
from hpcopt.store.checkpoint import FORMAT_VERSION, KIND, REFERENCE, Checkpoint, RunState, require_finite
from hpcopt.strategy.choice import strategy_of


def _saved(job: Job, contents: str) -> list[StateSpec]:
    """Shared state comes first, and so `/model` does."""
    specs = sorted((spec for spec in state_specs(job) if spec.saved), key=lambda spec: not spec.shared)
    return [spec for spec in specs if contents == "all" or _group(spec, 0) == MODEL]


def _group(spec: StateSpec, replica: int) -> str:
    return f"{'' if spec.shared else f'replicas/{replica}/'}{spec.saved}"


def _groups(job: Job) -> list[str]:
    specs = _saved(job, job.settings.save_contents)
    return list(dict.fromkeys(_group(spec, replica) for replica in range(job.members) for spec in specs))


def checkpoint_bytes(job: Job) -> int:
    """Of its tensors."""
    return len(_groups(job)) * job.whole_table.trained_parameters * FP32.itemsize


def _flat(engine: Engine, spec: StateSpec) -> Flat:
    flat = engine.strategy.centre if spec.place == "mpi" else engine.state.flats[spec.name]
    assert flat
    return flat


def optimizer_states(engine: Engine) -> list[dict[str, Any]]:
    """Collective."""
    scale = engine.loss_scale
    mine = {"count": engine.optimizer.count, "loss_scale": scale.value, "good_steps": scale.good_steps}
    return [mine] if engine.strategy.lockstep else engine.ranks.peers.allgather(mine)


def save(
    engine: Engine,
    path: Path,
    state: RunState,
    tokenizer_files: Mapping[str, str],
    reference: Values | None = None,
) -> None:
    job, world = engine.part.job, engine.ranks.world
    tensors = [tensor for block in job.whole_table.trained for tensor in block.tensors]
    datasets = {f"{group}/{t.name}": Dataset(t.shape, FP32) for group in _groups(job) for t in tensors}
    if reference is not None:
        datasets[REFERENCE] = Dataset(reference.shape, FP32)
    sums = dict.fromkeys(datasets, 0)
    engine.strategy.complete()
    file = ParallelFile(path, datasets, world)
    with file.boxes() as writer:
        for spec in _saved(job, job.settings.save_contents):
            # The replicas divide the writing of what they share.
            spans = engine.part.replica_share if spec.shared else engine.part.lockstep_share
            for tensor, box, values in engine.state.dump(_flat(engine, spec), spans):
                name = f"{_group(spec, engine.part.member)}/{tensor.name}"
                require_finite(name, values)
                sums[name] += checksum(values, box)
                writer.write(name, box, values)
        if reference is not None and world.rank == 0:
            sums[REFERENCE] = checksum(reference, whole(reference.shape))
            writer.write(REFERENCE, whole(reference.shape), reference)
    # Summed in halves, since not every MPI lets unsigned sums wrap around.
    halves = world.sum(np.array([divmod(value % MODULUS, 1 << 32) for value in sums.values()], np.int64))
    totals = [((high << 32) + low) % MODULUS for high, low in halves.tolist()]

    def annotate(out: h5py.File) -> None:
        mark(out, KIND, FORMAT_VERSION)
        out.attrs["step"] = state.step
        write_json(out, "state", asdict(state))
        write_json(out, "tokenizer", dict(tokenizer_files))
        write_json(
            out, "checksums", {name: f"{total:016x}" for name, total in zip(sums, totals, strict=True)}
        )

    file.finish(annotate)


def _members(checkpoint: Checkpoint) -> int:
    return int(checkpoint.state.layout["dp"]) // checkpoint.settings.group_size


def keeps_replicas(job: Job, checkpoint: Checkpoint) -> bool:
    """Whether each replica finds its own weights again, rather than restarting from the centre."""
    return strategy_of(job.settings).lockstep or (
        _members(checkpoint) == job.members and checkpoint.settings.save_contents == "all"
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
        yield f"  it had {_members(checkpoint)} {kind}, so these {job.members} restart from {start}"


@dataclass(frozen=True)
class _WeightedSum:
    sources: Sequence[Source]
    weight: float

    def read(self, tensor: Tensor, box: Box) -> Values:
        total = np.zeros(box_shape(box), np.float32)
        for source in self.sources:
            total += source.read(tensor, box)
        return total * np.float32(self.weight)


def _is_correction(spec: StateSpec) -> bool:
    """What a strategy saves for each replica is still to be added to that replica's weights."""
    return spec.category == "strategy" and not spec.shared


def _restore_weights(engine: Engine, checkpoint: Checkpoint, weights: StateSpec) -> None:
    job, world, replica = engine.part.job, engine.ranks.world, engine.part.member
    if not _restarts_from_mean(job, checkpoint):
        group = _group(weights, replica) if keeps_replicas(job, checkpoint) else MODEL
        with world.agreed():
            engine.state.load_weights(checkpoint.source(group))
        return
    # Each saved replica is read once, by one of the new ones.
    saved = _members(checkpoint)
    parts = [weights, *filter(_is_correction, _saved(job, "all"))]
    olds = range(replica, saved, job.members)
    sources = [checkpoint.source(_group(part, old)) for old in olds for part in parts]
    with world.agreed():
        engine.state.load_weights(_WeightedSum(sources, job.members / saved))
    engine.strategy.average()


def restore(engine: Engine, checkpoint: Checkpoint) -> None:
    """Collective."""
    part, state, strategy = engine.part, engine.state, engine.strategy
    saved = checkpoint.state.optimizers
    replica = part.member % len(saved)
    weights = next(spec for spec in state_specs(part.job) if spec.saved == MODEL)
    _restore_weights(engine, checkpoint, weights)
    with engine.ranks.world.agreed():
        for spec in (spec for spec in _saved(part.job, checkpoint.settings.save_contents) if spec != weights):
            if _is_correction(spec) and not keeps_replicas(part.job, checkpoint):
                continue  # It went into the mean.
            held = part.lockstep_share if spec.sharded else None
            spans = strategy.centre_share if spec.place == "mpi" else held
            state.load(_flat(engine, spec), checkpoint.source(_group(spec, replica)), spans)
    if checkpoint.settings.save_contents == "all":
        engine.optimizer.count = saved[replica]["count"]
    if checkpoint.state.strategy:
        strategy.restore_totals(checkpoint.state.strategy)
    if checkpoint.settings.precision == part.job.settings.precision:
        engine.loss_scale.value = saved[replica]["loss_scale"]
        engine.loss_scale.good_steps = saved[replica]["good_steps"]
