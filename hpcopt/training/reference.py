"""DPO's reference is the model as the run begins. Its log-probabilities are found once, and checkpoints keep them."""

from collections.abc import Callable

import numpy as np

from hpcopt.data.corpus import Corpus
from hpcopt.data.pairs import Pairs
from hpcopt.engine.engine import Engine
from hpcopt.engine.state import Values
from hpcopt.errors import HpcoptError
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.spans import Span, cut
from hpcopt.system.console import Display

_MICRO_BATCHES_A_ROUND = 64
"""Each round ends in a sum over all ranks."""


def compute_reference(engine: Engine, corpus: Corpus, display: Display, beat: Callable[[], None]) -> Values:
    """Collective. [pairs, 2], for the training pairs and then the held-out ones."""
    total = sum(map(len, corpus.pairs))
    display.say(f"Finding the reference's log-probabilities of {total:,} pairs, once")
    reference, done, job = np.empty((total, 2), np.float32), 0, engine.part.job
    at_once = _MICRO_BATCHES_A_ROUND * job.settings.micro_batch_size * job.grid.dp

    def score(pairs: Pairs, span: Span) -> Values:
        def read(index: int) -> TokenSequence:
            beat()
            progress(done + index * job.grid.dp, total)  # The first replica's pace stands for all.
            return pairs.unshuffled(span.start + index)

        return engine.log_probabilities(read, span.size)

    with display.progress("Reference") as progress:
        for pairs in corpus.pairs:
            for span in cut([Span(0, len(pairs))], at_once):
                reference[done : done + span.size] = score(pairs, span)
                done += span.size
    with engine.ranks.world.agreed():
        if not np.isfinite(reference).all():
            raise HpcoptError(
                f"The model's log-probabilities are not finite in {job.settings.precision}.",
                "Use a wider --precision, and check its weights.",
            )
    return reference
