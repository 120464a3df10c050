"""An objective's reference is the model as the run begins. It scores the data once, and checkpoints keep that."""

import io
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from hpcopt.config.settings import Settings
from hpcopt.data.batches.corpus import Corpus, longest_row
from hpcopt.engine.engine import Engine
from hpcopt.engine.state import Values
from hpcopt.errors import HpcoptError, InputError
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.spans import Span, cut
from hpcopt.model.objectives.choice import objective_of
from hpcopt.store.checkpoint import Checkpoint
from hpcopt.store.run_folder import REFERENCE
from hpcopt.system.console import Display
from hpcopt.system.publish import publish_bytes
from hpcopt.training.setup.branch import has_same_data

_MICRO_BATCHES_A_ROUND = 64
"""Each round ends in a sum over all ranks."""
_SECONDS_BETWEEN_WRITES = 30
_NONE_KNOWN = np.empty((0, 0), np.float32)


def inherited_reference(settings: Settings, corpus: Corpus, saved: Checkpoint | None) -> Values:
    """The first rows of the reference that a checkpoint has. A branch on other data begins a new one."""
    if not (saved and objective_of(settings).reference_width and has_same_data(corpus, saved)):
        return _NONE_KNOWN
    then, shorter = saved.settings, min(settings.seq_len, saved.settings.seq_len)
    if _held_out_share(settings) != _held_out_share(then):
        raise _other_data(f"--val-split or --eval-data holds out other {settings.batch_entry}s", saved)
    if settings.seq_len != then.seq_len and longest_row(corpus.paths) > shorter:
        raise _other_data(f"--seq-len {settings.seq_len} cuts {settings.batch_entry}s otherwise", saved)
    same_held_out = corpus.fingerprint == saved.state.data_fingerprint
    return saved.reference()[: None if same_held_out else len(corpus.train)]


def _held_out_share(settings: Settings) -> float:
    return 0.0 if settings.eval_data else settings.val_split


def _other_data(change: str, parent: Checkpoint) -> InputError:
    return InputError(
        f"{change} than {parent.path}, which has the reference of its own {parent.settings.batch_entry}s alone.",
        "Drop the flag, or export that run and start a new one, whose reference it then is.",
    )


class _Pass:
    """Over the training sequences and then the held-out ones."""

    def __init__(self, engine: Engine, corpus: Corpus, beat: Callable[[], None]) -> None:
        self._engine, self._corpus, self._beat = engine, corpus, beat
        self._world, self._job = engine.ranks.world, engine.part.job
        self._path = Path(self._job.settings.output_dir, REFERENCE)
        self._key = f"{corpus.fingerprint} {self._job.settings.seq_len} {len(corpus.train)}"
        self.total = sum(map(len, corpus.sides))

    def _score(self, span: Span, progress: Callable[[int, int], None] = lambda *_: None) -> Values:
        first, last = self._corpus.sides[0], self._corpus.sides[-1]

        def read(index: int) -> TokenSequence:
            self._beat()
            # The first replica's pace stands for all.
            progress(span.start + index * self._job.grid.dp, self.total)
            place = span.start + index
            return first.unshuffled(place) if place < len(first) else last.unshuffled(place - len(first))

        return self._engine.score(read, span.size)

    def _read(self) -> Values:
        with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(self._path) as file:
            if file["key"] == self._key:
                return np.asarray(file["reference"], np.float32)
        return _NONE_KNOWN

    def _write(self, known: Values) -> None:
        np.savez(content := io.BytesIO(), key=self._key, reference=known)
        publish_bytes(self._path, content.getvalue())

    def of_earlier_job(self) -> Values:
        """No name tells whether the weights are still the same, so some sequences are scored again."""
        known = self._world.once(self._read)
        if not len(known):
            return known
        again = self._score(Span(0, min(len(known), self._job.settings.micro_batch_size * self._job.grid.dp)))
        return known if np.allclose(again, known[: len(again)], rtol=1e-5) else _NONE_KNOWN

    def complete(self, known: Values, progress: Callable[[int, int], None]) -> Values:
        # The rows past the known ones are written below.
        reference = np.resize(known, (self.total, self._engine.objective.reference_width))
        written_at = time.monotonic()
        at_once = _MICRO_BATCHES_A_ROUND * self._job.settings.micro_batch_size * self._job.grid.dp
        for span in cut([Span(len(known), self.total)], at_once):
            reference[span.slice] = self._score(span, progress)
            with self._world.agreed():
                if not np.isfinite(reference[span.slice]).all():
                    raise HpcoptError(
                        f"The model's log-probabilities are not finite in {self._job.settings.precision}.",
                        "Use a wider --precision, and check its weights.",
                    )
                due = span.stop == self.total or time.monotonic() - written_at > _SECONDS_BETWEEN_WRITES
                if due and self._world.rank == 0:
                    self._write(reference[: span.stop])
                    written_at = time.monotonic()
        return reference


def compute_reference(
    engine: Engine, corpus: Corpus, display: Display, beat: Callable[[], None], known: Values
) -> Values:
    """Collective. [sequences, width]. Until a checkpoint has it, the run folder keeps what has been found."""
    scoring, noun = _Pass(engine, corpus, beat), engine.part.job.settings.batch_entry
    if not len(known) and len(known := scoring.of_earlier_job()):
        display.say(f"An earlier job found the reference's log-probabilities of {len(known):,} {noun}s")
    if len(known) == scoring.total:
        return known
    display.say(f"Finding the reference's log-probabilities of {scoring.total - len(known):,} {noun}s, once")
    with display.progress("Reference") as progress:
        return scoring.complete(known, progress)
