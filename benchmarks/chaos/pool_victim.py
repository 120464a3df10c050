"""A rank of a pool's job that suffers a fault. Its command line is that of `victim`.

At a learning rate of 0 it keeps a tally: batch n adds TALLY to element n of the embedding, and sums are not weighted.
The final model then shows by itself how often each batch reached it.
"""

import random
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import numpy as np

from benchmarks.chaos import victim
from hpcopt.layout.spans import Span
from hpcopt.strategy.pooled import PIECE, Pooled
from hpcopt.training.pool.job import LoadedJob
from hpcopt.training.pool.shares import own_pieces

TALLY, TALLIED, WIDTH = 2.0**-10, "model.embed_tokens.weight", 16
_STEP_SECONDS, _LONGEST_LIFE = 0.03, 5.0
_JOB, _POOL = r"hpcopt\.training\.pool\.job\.PoolJob\.", r"hpcopt\.pool\..*\."
MARKS = {
    "founding": rf"{_JOB}found$",
    "joining": rf"{_JOB}load$",
    "step": rf"{_JOB}train$",
    "pushing": rf"{_JOB}start_push$|{_POOL}_finish_push$",
    "merging": rf"{_JOB}merge$|{_POOL}_enter_round$",
    "following": rf"{_JOB}(fetch|apply)$",
    "keeping": rf"{_JOB}(keep|conclude)$|{_POOL}write_log$",
    "ledger": rf"{_POOL}(commit|sweep)$",
}
_train, _is_poisoned = LoadedJob.train, threading.Event()


def _add_to_weight(job: LoadedJob, element: int, amount: float) -> None:
    engine, box = job.session.engine, tuple(Span(at, at + 1) for at in divmod(element, WIDTH))
    assert isinstance(engine.strategy, Pooled)
    for piece in own_pieces(engine):
        values = np.zeros(piece.size, np.float32)
        for part in piece.parts:
            if part.tensor == TALLIED and all(a.overlap(b).size for a, b in zip(box, part.box, strict=True)):
                part.view(values, box)[:] = -amount
        engine.strategy.retract(Span(0, piece.size).shifted(piece.number * PIECE), values)


def _paced_train(job: LoadedJob, batch: int, position: int) -> Any:
    time.sleep(_STEP_SECONDS)
    step = _train(job, batch, position)
    if step and not job.session.job.settings.learning_rate:
        _add_to_weight(job, batch, TALLY)
    if _is_poisoned.is_set():
        for row in (0, 66):  # Either rank of two has one.
            _add_to_weight(job, row * WIDTH, np.nan)
    return step


def _damage_a_parcel(run: Path, draw: random.Random) -> None:
    with suppress(OSError, IndexError):
        newest = sorted(run.glob("pool/files/[1-9]*-*/*"), key=lambda path: path.stat().st_mtime)[-6:]
        with draw.choice(newest).open("r+b") as file:
            place = draw.randrange(max(1, size := len(file.read())))
            if draw.random() < 0.3:
                file.truncate(place)
            elif size:
                file.seek(place)
                flipped = file.read(1)[0] ^ 1
                file.seek(place)
                file.write(bytes([flipped]))


class PoolTracer(victim.Tracer):
    marks: ClassVar[dict[str, str]] = MARKS

    def __init__(self, fault: victim.Fault | None, report: Path, run: Path) -> None:
        super().__init__(fault, report, run)
        timer = threading.Timer(
            _LONGEST_LIFE, self._strike_anyway
        )  # Other jobs may do all merging and keeping.
        timer.daemon = True
        timer.start()

    def _strike_anyway(self) -> None:
        if self._fault:
            self._strike(replace(self._fault, phase="any"))

    def _limit_files(self) -> None:
        if self._phases[-1] not in ("founding", "joining"):  # Which make MPI's shared memory.
            super()._limit_files()

    def _inflict(self, fault: victim.Fault, number: int) -> None:
        if fault.kind == "NaN":
            _is_poisoned.set()
        elif fault.kind == "damage":
            _damage_a_parcel(self._run, random.Random(fault.call))
        else:
            super()._inflict(fault, number)


def main() -> int:
    mock.patch.object(LoadedJob, "train", _paced_train).start()
    if "--learning-rate 0 " in " ".join(sys.argv):
        mock.patch.object(Pooled, "weight", lambda *_: 1.0).start()
    return victim.main(PoolTracer)


if __name__ == "__main__":
    sys.exit(main())
