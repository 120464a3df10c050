"""Moves an engine's state to and from a checkpoint, each rank its own boxes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpcopt.backend.flat import Flat
from hpcopt.engine.engine import Engine
from hpcopt.engine.state import Source, Values
from hpcopt.hdf5.checksum import MODULUS, checksum
from hpcopt.hdf5.reader import mark, write_json
from hpcopt.hdf5.writer import Dataset, ParallelFile
from hpcopt.layout.buffers import FP32
from hpcopt.layout.job import Job
from hpcopt.layout.spans import Box, Span, box_shape
from hpcopt.layout.tensors import Tensor
from hpcopt.optim.local import moment_names
from hpcopt.store.checkpoint import (
    FORMAT_VERSION,
    KIND,
    MODEL,
    Checkpoint,
    RunState,
    replica_prefix,
    require_finite,
)
from hpcopt.strategy.choice import saved_names


@dataclass(frozen=True)
class _Share:
    """What one rank writes of a group of tensors."""

    group: str
    flat: Flat
    spans: Sequence[Span] | None


def _groups(job: Job) -> list[str]:
    own = [MODEL, *(f"optimizer/{name}" for name in moment_names(job.settings))]
    if job.settings.strategy == "sync":
        return own
    if job.settings.save_contents == "centre":
        return [MODEL]
    return [
        MODEL,
        *(f"strategy/{name}" for name in saved_names(job.settings)),
        *(replica_prefix(replica) + group for replica in range(job.grid.dp) for group in own),
    ]


def checkpoint_bytes(job: Job) -> int:
    """Of its tensors."""
    return len(_groups(job)) * job.whole_table.trained_parameters * FP32.itemsize


def _shares(engine: Engine) -> Iterator[_Share]:
    trained, part, centre = engine.state.trained, engine.part, engine.strategy.centre
    prefix, spans = (
        ("", part.replica_share) if centre is None else (replica_prefix(part.position.replica), None)
    )
    if centre is not None:
        yield _Share(MODEL, centre, part.replica_share)
        if part.job.settings.save_contents == "centre":
            return
    for name in saved_names(part.job.settings):
        yield _Share(f"strategy/{name}", engine.state.flats[name], part.replica_share)
    yield _Share(prefix + MODEL, trained.master, spans)
    for name, flat in trained.moments.items():
        yield _Share(f"{prefix}optimizer/{name}", flat, spans)


def optimizer_states(engine: Engine) -> list[dict[str, Any]]:
    """Collective."""
    scale = engine.loss_scale
    mine = {"count": engine.optimizer.count, "loss_scale": scale.value, "good_steps": scale.good_steps}
    return [mine] if engine.strategy.lockstep else engine.ranks.dp.allgather(mine)


def save(engine: Engine, path: Path, state: RunState, tokenizer_files: Mapping[str, str]) -> None:
    job, world = engine.part.job, engine.ranks.world
    tensors = [tensor for block in job.whole_table.trained for tensor in block.tensors]
    datasets = {f"{group}/{t.name}": Dataset(t.shape, FP32) for group in _groups(job) for t in tensors}
    sums = dict.fromkeys(datasets, 0)
    file = ParallelFile(path, datasets, world)
    with file.boxes() as writer:
        for share in _shares(engine):
            for tensor, box, values in engine.state.dump(share.flat, share.spans):
                name = f"{share.group}/{tensor.name}"
                require_finite(name, values)
                sums[name] += checksum(values, box)
                writer.write(name, box, values)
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


def keeps_replicas(job: Job, checkpoint: Checkpoint) -> bool:
    """Whether each replica finds its own weights again, rather than restarting from the centre."""
    return job.settings.strategy == "sync" or (
        checkpoint.state.layout["dp"] == job.grid.dp and checkpoint.settings.save_contents == "all"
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
        yield f"  it had {checkpoint.state.layout['dp']} replicas, so these {job.grid.dp} restart from {start}"


@dataclass(frozen=True)
class _WeightedSum:
    sources: Sequence[Source]
    weight: float

    def read(self, tensor: Tensor, box: Box) -> Values:
        total = np.zeros(box_shape(box), np.float32)
        for source in self.sources:
            total += source.read(tensor, box)
        return total * np.float32(self.weight)


def _restore_weights(engine: Engine, checkpoint: Checkpoint, prefix: str) -> None:
    job, world = engine.part.job, engine.ranks.world
    if not _restarts_from_mean(job, checkpoint):
        with world.agreed():
            engine.state.load_weights(checkpoint.source(prefix * keeps_replicas(job, checkpoint) + MODEL))
        return
    # Each saved replica is read once, by one of the new ones.
    saved, replica = checkpoint.state.layout["dp"], engine.part.position.replica
    sources = [checkpoint.source(replica_prefix(old) + MODEL) for old in range(replica, saved, job.grid.dp)]
    with world.agreed():
        engine.state.load_weights(_WeightedSum(sources, job.grid.dp / saved))
    engine.strategy.average()


def restore(engine: Engine, checkpoint: Checkpoint) -> None:
    """Collective."""
    part, state, strategy = engine.part, engine.state, engine.strategy
    saved = checkpoint.state.optimizers
    replica = part.position.replica % len(saved)
    prefix = replica_prefix(None if strategy.lockstep else replica)
    _restore_weights(engine, checkpoint, prefix)
    with engine.ranks.world.agreed():
        if checkpoint.settings.save_contents == "all":
            engine.optimizer.count = saved[replica]["count"]
            for name, flat in state.trained.moments.items():
                state.load(flat, checkpoint.source(f"{prefix}optimizer/{name}"), part.updated)
            for name in saved_names(part.job.settings):
                state.load(state.flats[name], checkpoint.source(f"strategy/{name}"))
        if strategy.centre is not None:
            state.load(strategy.centre, checkpoint.source(MODEL), strategy.centre_share)
    if checkpoint.state.strategy:
        strategy.restore_totals(checkpoint.state.strategy)
    if checkpoint.settings.precision == part.job.settings.precision:
        engine.loss_scale.value = saved[replica]["loss_scale"]
        engine.loss_scale.good_steps = saved[replica]["good_steps"]
