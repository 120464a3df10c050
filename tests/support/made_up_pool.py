"""A pool's ledger and log without any training, for the commands that only read them."""

import json
import time
from contextlib import contextmanager

from hpcopt.pool.folder import PoolFolder
from hpcopt.pool.ledger import Round, Seat


def seat(label, silence=0.0, **fields):
    about = {"layout": "tp 2", "device": "H100", "written": time.time() - silence}
    return Seat(label, patience=20.0, about=about, **fields)


@contextmanager
def next_ledger(run):
    folder = PoolFolder(run)
    folder.files.mkdir(parents=True, exist_ok=True)
    folder.refresh()
    yield (ledger := folder.draft())
    assert folder.commit(ledger)


def made_up_pool(run, rounds):
    """`rounds` has each round's lines, which need only a `job`. Every round takes a second."""
    lines = [
        {"round": number, "step_s": 1 / len(own), "job_step_s": 0.25, "loss": 2.0} | line
        for number, own in enumerate(rounds, 1)
        for line in own
    ]
    text = "".join(json.dumps({"step": n, "tokens": 10 * n} | line) + "\n" for n, line in enumerate(lines, 1))
    with next_ledger(run) as ledger:
        ledger.length = 100_000
        ledger.rounds = [Round(len(rounds), "", len(lines), [], {"sent_bytes": 2048}, {}, len(text))]
    (run / "metrics.jsonl").write_text(text)
    return run
