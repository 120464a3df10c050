"""Looks inside a run. These functions run on the test cluster's ranks."""

import numpy as np

from hpcopt.config.settings import Settings
from hpcopt.layout.spans import box_slices, share
from hpcopt.system.console import Display
from hpcopt.training.setup.session import open_session


def first_gradient(world, values, reference=None):
    """The first step's loss, and on rank 0 its whole gradient by tensor name."""
    with open_session(Settings.of(**values), world, Display(loud=False)) as session:
        engine, job = session.engine, session.job
        if reference is not None:
            session.corpus.set_reference(reference)
        sequences = min(job.settings.global_batch_size, session.sequences)
        mine = share(sequences, job.grid.dp, engine.part.position.replica)
        outcome = engine.gradient(session.corpus.train.__getitem__, mine, 1)
        return outcome.loss, whole_gradient(world, engine, outcome)


def whole_gradient(world, engine, outcome):
    """On rank 0, by tensor name. Closes the engine."""
    boxes = list(engine.state.dump(engine.state.trained.gradients, engine.part.lockstep_share))
    boxes = [box for box in boxes if not box[0].is_buffer]
    scale = engine.gradient_scale(outcome)
    engine.close()
    engine.ranks.free()  # MPICH has only 2,048 communicators.
    gradients = {}
    for theirs in world.comm.gather(boxes) or []:
        for tensor, box, part in theirs:
            gradients.setdefault(tensor.name, np.zeros(tensor.shape, np.float32))[box_slices(box)] = (
                part * scale
            )
    return gradients


def relative_error(found, expected):
    """Never NaN, which `max` would pass over."""
    error = np.linalg.norm(found.astype(np.float64) - expected)
    return error and np.nan_to_num(error / np.linalg.norm(expected.astype(np.float64)), nan=np.inf)
