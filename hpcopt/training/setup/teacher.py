"""Loads the model that runs beside the one that is trained."""

from hpcopt.engine.engine import Engine
from hpcopt.engine.readers import Readers
from hpcopt.errors import InputError
from hpcopt.inference.loaded import open_on_ranks
from hpcopt.layout.sharding import tensor_table
from hpcopt.layout.tensors import Tuning
from hpcopt.store.hf.weights import Resized
from hpcopt.store.start import Start, find_start


def load_teacher(engine: Engine, start: Start) -> None:
    """Collective. No checkpoint holds it, so every job reads it from its own files."""
    if not (teacher := engine.teacher):
        return
    world, settings = engine.ranks.world, engine.part.job.settings
    readers = Readers(world, world)
    if settings.teacher:
        with open_on_ranks(settings.teacher, None, world) as model:
            with world.agreed():
                weights = Resized(model.whole_weights(), tensor_table(model.spec, Tuning()).tensors)
            teacher.state.load_for_forward(weights, readers)
        return
    first = start if start.first else world.once(lambda: _first_start(start))
    assert first.first and first.base
    teacher.state.constants.update(engine.state.constants)
    teacher.state.load_for_forward(first.first, readers)
    if settings.method != "full" and settings.offload == "params":  # Otherwise the two share one base.
        teacher.state.load_frozen(first.base, readers)


def _first_start(resumed: Start) -> Start:
    try:
        return find_start(resumed.settings, weights=True, commit=resumed.source.revision)
    except InputError as error:
        raise InputError(f"--kl-beta needs the model that this run began from. {error}") from None
