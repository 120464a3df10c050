"""The loss on held-out data. Replicas share the sequences."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from hpcopt.comm.group import Group
from hpcopt.config.settings import Settings
from hpcopt.data.corpus import TokenSequences
from hpcopt.engine.pipeline import Pipeline
from hpcopt.errors import HpcoptError
from hpcopt.inference.held_out import open_held_out
from hpcopt.inference.loaded import MACHINE_SETTINGS, Loaded, load, open_on_ranks, sized
from hpcopt.layout.spans import cut, share
from hpcopt.model.head import cross_entropy
from hpcopt.model.micro_batch import BatchLoader, MicroBatch
from hpcopt.model.stage import Stage
from hpcopt.system.console import Display, progress_bar

LAYOUT_SETTINGS = (*MACHINE_SETTINGS, "pp", "micro_batch_size")


@dataclass(frozen=True)
class Score:
    model: str
    eval_loss: float
    """The mean over targets, in nats."""
    perplexity: float | None
    """None where it is past the largest float."""
    targets: int
    tokens: int
    sequences: int
    seq_len: int
    precision: str


def _sums(loaded: Loaded, sequences: TokenSequences, progress: Callable[[int, int], None]) -> list[float]:
    """The loss, the targets and the tokens of the whole job."""
    part, backend, arrays, links = loaded.part, loaded.backend, loaded.memory.arrays, loaded.transports
    stage = Stage(part, backend, links.tp, loaded.weights, arrays, cross_entropy)
    loader = BatchLoader(part, backend, arrays)
    mine = share(len(sequences), part.job.grid.dp, part.position.replica)
    counts = [0, 0]

    def batches() -> Iterator[MicroBatch]:
        for group in cut([mine], part.job.settings.micro_batch_size):
            batch = loader.load([sequences[index] for index in range(*group)], group.start, None)
            counts[:] = counts[0] + len(batch.targets), counts[1] + batch.size
            yield batch
            progress(group.stop - mine.start, mine.size)

    Pipeline(stage, backend.ops, links.pipeline, arrays, part.slots).evaluate(
        batches(), arrays["figures"][:1]
    )
    speaks = part.table.head and part.position.shard == 0
    figures = [backend.to_host(arrays["figures"])[0], *counts] if speaks else [0, 0, 0]
    return list(loaded.ranks.world.sum(figures).tolist())


def evaluate(name: str, base: str | None, asked: Settings, world: Group, display: Display) -> Score:
    """Collective. `asked` holds data and layout settings."""
    with open_on_ranks(name, base, world) as model, open_held_out(model, asked, world) as held_out:
        for line in (f"Model: {model.description}", *held_out.lines):
            display.say(line)
        settings = sized(asked, len(held_out.sequences), held_out.seq_len)
        bar = progress_bar("Evaluating") if display.loud else nullcontext(lambda done, total: None)
        with load(model, settings, world, display.warn) as loaded, bar as progress:
            total, targets, tokens = _sums(loaded, held_out.sequences, progress)
        loss, precision = total / targets, loaded.part.job.settings.precision
        with world.agreed():
            if not math.isfinite(loss):
                raise HpcoptError(
                    f"The loss of {model.name} is not finite in {precision}. Use a wider --precision, and check "
                    "the model's weights."
                )
        perplexity = math.exp(loss) if loss < 700 else None
        counts = round(targets), round(tokens), len(held_out.sequences)
        return Score(model.name, loss, perplexity, *counts, held_out.seq_len, precision)
