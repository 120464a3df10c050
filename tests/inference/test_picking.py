"""Tokens that are picked from sharded logits, against the distribution that the logits give."""

from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

from hpcopt.backend.cpu.backend import CpuBackend
from hpcopt.backend.ops import Heads
from hpcopt.backend.scratch import declare_scratch
from hpcopt.backend.workload import Workload
from hpcopt.inference.picking import Picker
from hpcopt.inference.sampling import Sampling, as_text
from hpcopt.layout.buffers import FP32
from hpcopt.layout.spans import share

ROWS = 20_000
LOGITS = np.append(np.random.default_rng(0).normal(0, 1.5, 40), [-1e4]).astype(np.float32)


def picked(world, sampling):
    own = share(len(LOGITS), world.size, world.rank)
    arrays = {
        "decode.picks": np.zeros((2, ROWS, 2), np.float32),
        "decode.shares": np.zeros(ROWS),
        "decode.places": np.zeros(ROWS, np.int32),
    }
    backend, workload = CpuBackend(), Workload(FP32, 16, 16, 16, Heads(1, 1, 16))
    scratch = {
        b.name: backend.allocate(b.nbytes).view(b.dtype).reshape(b.shape)
        for b in declare_scratch("cpu", workload)
    }
    backend.start(workload, scratch, pytest.fail)
    picker = Picker(backend, world, own.start, arrays)
    randoms = [np.random.default_rng((1, row)) for row in range(ROWS)]
    return [token for token, _ in picker.pick(np.tile(LOGITS[own.slice], (ROWS, 1)), sampling, randoms)]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.8, 0, 0.7), (1.0, 0, 1.0), (2.0, 0, 1.0), (1.5, 6, 1.0), (1.0, 1, 1.0), (2.0, 9, 0.8), (0.0, 0, 1.0)],
)
def test_the_distribution(cluster, temperature, top_k, top_p):
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
    [alone], (sharded, *others) = (cluster.run(ranks, picked, sampling) for ranks in (1, 3))
    assert others == [sharded] * 2 and np.mean(np.array(alone) != sharded) < 1e-3
    p = np.exp((LOGITS.astype(np.float64) - LOGITS.max()) / (temperature or 1e-9))
    p *= (-LOGITS).argsort().argsort() < (top_k or len(p))
    likelier = np.array([p[p > each].sum() for each in p])
    p *= likelier < top_p * p.sum()
    expected, counts = ROWS * p / p.sum(), np.bincount(sharded, minlength=len(p))
    assert not counts[p == 0].any()
    freedom = np.count_nonzero(p) - 1
    chi_squared = ((counts - expected)[p > 0] ** 2 / expected[p > 0]).sum()
    assert chi_squared <= freedom + 4 * np.sqrt(2 * freedom)


def test_streamed_text_survives_long_runs_of_fallback_bytes():
    text, decoder = "x" + "\u1230\u120b\U0001f600" * 9 + "x", tokenizers.decoders.ByteFallback()
    tokenizer = SimpleNamespace(decode=lambda ids: decoder.decode([f"<0x{each:02X}>" for each in ids]))
    assert "".join(as_text(text.encode(), tokenizer)) == text
