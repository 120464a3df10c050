"""Sizes that are too large for the tests. Each is compared with a run on one rank.

python -m benchmarks.limits tensor    one tensor of over 2 GiB (needs 10 GiB of memory and 10 GiB of disk)
python -m benchmarks.limits ranks     32 ranks of the tiny model (needs 7 GiB of memory)
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

from benchmarks.measure import MPIRUN
from hpcopt.errors import EXIT_DONE, EXIT_RESUMABLE
from hpcopt.families.presets import PRESETS
from hpcopt.store.checkpoint import checkpoint_path

HIDDEN, VOCAB = 128, 4_200_000
EMBEDDING = "model/model.embed_tokens.weight"


def train(ranks: int, folder: Path, *flags: object) -> list[float]:
    """Returns the losses."""
    words = ("timeout", 1800, MPIRUN, "-n", ranks, sys.executable, "-m")
    common = ("--device", "cpu", "--val-split", 0, "--resume", "auto", "--output-dir", folder)
    done = subprocess.run(
        list(map(str, (*words, "hpcopt.train", *common, *flags))), stdout=subprocess.DEVNULL
    )
    if done.returncode not in (EXIT_DONE, EXIT_RESUMABLE):
        sys.exit(done.returncode)
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def compare_losses(found: list[float], expected: list[float]) -> None:
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    print(f"{len(found)} losses are within {np.abs(np.divide(found, expected) - 1).max():.1e} of one rank's.")


def largest_differences(left: Path, right: Path) -> tuple[float, float]:
    """Before byte 2^31 of the embedding, and after it."""
    edge, band = (1 << 31) // (4 * HIDDEN), 1 << 16
    with h5py.File(left) as one, h5py.File(right) as two:
        bands = (slice(start, start + band) for start in range(0, VOCAB, band))
        gaps = [float(np.abs(one[EMBEDDING][rows] - two[EMBEDDING][rows]).max()) for rows in bands]
    return max(gaps[: edge // band]), max(gaps[edge // band :])


def large_tensor(folder: Path) -> None:
    config = PRESETS["tiny"] | {"vocab_size": VOCAB, "num_hidden_layers": 1, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    rows = ([5 + row, VOCAB - 1 - row, VOCAB - 50 - row, 9] for row in range(2))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows))
    flags = (
        "--model",
        folder / "config.json",
        "--from-scratch",
        "--data",
        folder / "rows.jsonl",
        "--seq-len",
        4,
    )
    flags += ("--global-batch-size", 2, "--max-steps", 2, "--optimizer", "sgd", "--momentum", 0)
    flags += ("--learning-rate", 0.1, "--save-every", 1)
    alone, split = folder / "alone", folder / "split"
    expected = train(1, alone, *flags)
    train(2, split, *flags, "--tp", 1, "--pp", 1, "--stop-after", 1)
    errors = largest_differences(checkpoint_path(split, 1), checkpoint_path(alone, 1))
    updates = largest_differences(checkpoint_path(alone, 2), checkpoint_path(alone, 1))
    print(f"An embedding of {4 * HIDDEN * VOCAB:,} bytes, summed over 2 replicas and saved by both:")
    for side, error, update in zip(("before", "after"), errors, updates, strict=True):
        print(f"  {side} byte 2^31 it is within {error:.1e} of one rank's; a step moves it by {update:.1e}")
        assert error < 1e-4 * update
    print("Resumed with --tp 2:")
    compare_losses(train(2, split, *flags, "--tp", 2), expected)


def many_ranks(folder: Path) -> None:
    flags = ("--max-steps", 5, "--seq-len", 32)
    train(32, folder / "many", *flags, "--tp", 4, "--pp", 2, "--stop-after", 4)
    print("4 steps on 32 ranks (tp 4 x pp 2 x dp 4), and one more on one rank from their checkpoint:")
    compare_losses(train(1, folder / "many", *flags), train(1, folder / "alone", *flags))


if __name__ == "__main__":
    cases = {"tensor": large_tensor, "ranks": many_ranks}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    with tempfile.TemporaryDirectory() as scratch:
        cases[parser.parse_args().case](Path(scratch))
