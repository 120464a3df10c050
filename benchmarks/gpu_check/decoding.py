"""Decodes one sequence with graphs and without: python -m benchmarks.gpu_check.decoding RUN TOKENS"""

import json
import os
import statistics
import sys
import time

import numpy as np

from hpcopt.comm.group import Group
from hpcopt.config.settings import Settings
from hpcopt.inference.generate import Capacity, generating
from hpcopt.inference.loaded import open_on_ranks


def _refuse(warning: str) -> None:
    sys.exit(f"error: {warning}")


def _decode(run: str, tokens: int, without: str) -> tuple[float, list[np.ndarray]]:
    os.environ["HPCOPT_WITHOUT"] = without
    world, seconds = Group.world(), []
    with (
        open_on_ranks(run, None, world, None) as model,
        generating(
            model, Settings.of(device="cuda"), Capacity(1, 2, 2 + tokens), world, _refuse
        ) as generator,
    ):
        slot = generator.cache.reserve(2 + tokens)
        assert slot
        logits = [generator.next_logits([(slot, [1, 2])])[0]]
        for _ in range(tokens):
            started = time.perf_counter()
            logits.append(generator.next_logits([(slot, [int(logits[-1].argmax())])])[0])
            seconds.append(time.perf_counter() - started)
    return 1 / statistics.median(seconds), logits


if __name__ == "__main__":
    (on, ours), (off, plain) = (_decode(sys.argv[1], int(sys.argv[2]), without) for without in ("", "graphs"))
    print(json.dumps({"on": on, "off": off, "same_logits": bool(np.array_equal(ours, plain))}))
