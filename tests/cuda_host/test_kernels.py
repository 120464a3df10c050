"""The shipped kernels and the cuBLAS calls, run on the CPU, against the reference operations."""

import functools
from dataclasses import replace

import card
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcopt.backend import probes
from hpcopt.backend.cuda import compiler
from hpcopt.backend.cuda.fused_layers import FusedLayers
from hpcopt.backend.cuda.launch import Kernels
from hpcopt.backend.cuda.libraries import cupy
from hpcopt.backend.ops import Groups, Heads
from hpcopt.backend.probes import Case, Sizes
from hpcopt.backend.reference import ReferenceOps
from hpcopt.backend.workload import Workload
from hpcopt.layout.buffers import BF16, FP16, FP32, FP64, INT32, PRECISIONS
from tests.backend.codec_checks import CodecChecks
from tests.cuda_host import rig

OPERATIONS = [group[0] for group in probes.GROUPS if group[0] != "attention"]
SHAPES = {
    "aligned": (Heads(4, 2, 16), Sizes((19, 1, 4), 48, 40), 0),
    "shifted": (Heads(4, 2, 16, scale=0.1, cap=1.5), Sizes((9, 4), 48, 40), 1),
    "odd": (Heads(3, 1, 6), Sizes((37,), 67, 259), 0),
    "single": (Heads(1, 1, 2), Sizes((1,), 1, 1), 0),
    "wide": (Heads(18, 3, 144), Sizes((3,), 4360, 8), 0),
    "long rows": (Heads(2, 2, 8), Sizes((3,), 8, 8968), 0),
}
precisions = pytest.mark.parametrize("dtype", PRECISIONS.values(), ids=PRECISIONS)


@functools.cache
def tuned(dtype):
    backend, warnings = rig.started(Workload(dtype, 32, 32, 48, Heads(4, 2, 16)))
    assert not warnings and "reference" not in backend.providers.values()
    return backend.ops


def check_all(dtype, heads, sizes, shift=0, operations=OPERATIONS, seed=0):
    for operation in operations:
        for case in probes.cases(operation, dtype, heads, sizes, seed):
            # Packed bytes are read as words.
            rig.Fenced(
                shift, 4 if operation in ("pack", "unpack", "pack_moment", "unpack_moment") else 1
            ).check(case, tuned(dtype))


@pytest.mark.parametrize(
    ("shape", "precision"),
    # The large shapes try the loops, which are the same for both types of 16 bits.
    [
        (shape, name)
        for shape in SHAPES
        for name in PRECISIONS
        if name != "fp16" or shape not in ("wide", "long rows")
    ],
)
def test_every_operation_agrees_with_the_reference(shape, precision):
    # A batch's cases are squares of the width, which would take 16 GB.
    operations = [
        name for name in OPERATIONS if name != "batched_matmul" or shape not in ("wide", "long rows")
    ]
    check_all(PRECISIONS[precision], *SHAPES[shape], operations)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    dtype=st.sampled_from([FP32, BF16, FP16]),
    heads=st.builds(lambda kv, group, half: Heads(kv * group, kv, 2 * half), *[st.integers(1, 4)] * 3),
    sizes=st.builds(Sizes, st.tuples(st.integers(2, 20)), st.integers(8, 300), st.integers(8, 70)),
    seed=st.integers(0, 99),
)
def test_random_sizes(dtype, heads, sizes, seed):
    check_all(dtype, heads, sizes, seed=seed)


def test_more_rows_than_a_reduction_has_threads():
    reductions = "embedding_backward", "rmsnorm_backward", "bias_backward", "cross_entropy"
    check_all(BF16, Heads(1, 1, 8), Sizes((1100,), 8, 16), operations=reductions)
    check_all(BF16, Heads(1, 1, 8), Sizes((2100,), 8, 1024), operations=["sum_squares"])


@precisions
def test_no_rows(dtype):
    check_all(dtype, Heads(4, 2, 16), Sizes((), 48, 40))


@precisions
def test_no_operation_allocates_or_downloads(dtype):
    for operation in OPERATIONS:
        for case in probes.cases(operation, dtype, Heads(4, 2, 16)):
            probes.run(case, Watched(tuned(dtype)), rig.Fenced().to_device)


class Watched:
    def __init__(self, ops):
        self.ops = ops

    def __getattr__(self, name):
        def call(*arguments):
            card.journal.clear()
            getattr(self.ops, name)(*arguments)
            assert {what for what, _ in card.journal} <= {"cublas", "fill", "kernel"}, name
            # Without experts in the workload, each group with rows is a product. test_grouped.py counts the rest.
            groups = [np.count_nonzero(np.diff(each.edges)) for each in arguments if isinstance(each, Groups)]
            assert len(card.journal) <= max([4, *groups]), name

        return call


@precisions
def test_sums_repeat_whatever_the_order_of_blocks(dtype):
    for operation in ("embedding_backward", "rmsnorm_backward", "head_norm_backward", "sum_squares"):
        case = probes.cases(operation, dtype, Heads(4, 2, 16), Sizes((70,), 48, 64))[-1]
        runs = []
        for _ in range(3):
            runs.append([array.tobytes() for array in rig.Fenced().results(case, tuned(dtype))])
            check_all(dtype, Heads(1, 1, 2), Sizes((1,)), operations=["add_bias"])  # changes the order
        assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_conversions_are_exact(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(FP32)
    with np.errstate(all="ignore"):
        ties = ((wide[:-1].astype(FP64) + wide[1:]) / 2).astype(FP32)
        values = np.concatenate(
            [wide, ties, np.nextafter(ties, np.float32(np.inf)), np.float32([1e38, -7e4])]
        )
        expected = values.astype(dtype).astype(FP32)
    low, back = np.zeros(values.shape, dtype), np.zeros_like(values)
    case = Case((("combine", low, 1.0, values), ("combine", back, 1.0, low)))
    np.testing.assert_array_equal(rig.Fenced().results(case, tuned(dtype))[0], expected)


def test_the_emulator_notices_a_missing_barrier(monkeypatch):
    source = compiler.source
    monkeypatch.setattr(compiler, "source", lambda *_: source(FP32, True).replace("__syncthreads();", "", 1))
    careless = FusedLayers(Kernels(FP32, 90), rig.Fenced().allocate(256))
    with pytest.raises(probes.Mismatch):
        rig.Fenced().check(probes.cases("rmsnorm", FP32, Heads(1, 1, 2), Sizes((3,), 1024))[0], careless)


def test_combine_keeps_fp64():
    x, y, out = np.array([1 + 2.0**-40, 3]), np.float32([2, 4]), np.zeros(2)
    result = rig.Fenced().results(Case((("combine", out, 1.0, x, 0.5, y),)), tuned(BF16))[0]
    assert result.tolist() == [2 + 2.0**-40, 5]


@precisions
def test_extreme_values(dtype):
    row = np.array([-6e4, -200, -90, -1, 0, 90, 200, 6e4], FP32)
    logits, targets = (
        np.stack([row, row - row.max(), -row]).clip(-6e4).astype(dtype),
        np.array([0, 7, 3], INT32),
    )
    stats, gate_up = np.zeros((3, 2), FP32), np.hstack([logits, np.full_like(logits, 0.5)])
    for call in (
        ("logit_stats", logits, targets, 0, stats),
        ("swiglu", gate_up, np.zeros_like(logits)),
        ("swiglu_backward", np.ones_like(logits), gate_up),
        ("swiglu", gate_up, np.zeros_like(logits), True),
        ("swiglu_backward", np.ones_like(logits), gate_up, True),
        ("soft_cap", logits, 30.0),
    ):
        rig.Fenced().check(Case((call,)), tuned(dtype))


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_overflow_reaches_the_loss_scaler(bad):
    logits, stats, total = np.zeros((1, 600), FP16), np.zeros((1, 2), FP32), np.zeros(1)
    logits[0, 411] = bad
    calls = ("logit_stats", logits, np.zeros(1, INT32), 0, stats), ("sum_squares", logits.astype(FP32), total)
    *_, stats, _, total = rig.Fenced().results(Case(calls), tuned(FP16))
    assert not np.isfinite(stats[0, 0]) and not np.isfinite(total[0])


def test_offsets_past_32_bits():
    """Untouched memory costs nothing here, so a table can be larger than the pretend card."""
    backend, width, rows = rig.Fenced(), 4096, 2**20 + 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(card, "TOTAL_BYTES", 2**34)
        table = backend.allocate(2 * rows * width).view(BF16).reshape(rows, width)
        values = np.arange(width).astype(BF16)[None]
        last, out = backend.to_device(np.array([rows - 1], INT32)), backend.to_device(np.zeros_like(values))
        tuned(BF16).scatter_rows(backend.to_device(values), last, table)
        tuned(BF16).gather_rows(table, last, 0, out)
        assert backend.to_host(table[-1:]).tobytes() == backend.to_host(out).tobytes() == values.tobytes()


@precisions
def test_the_reference_runs_on_device_arrays(dtype):
    for group in probes.GROUPS:
        for case in probes.cases(group[0], dtype, Heads(4, 2, 16), replace(Sizes(), windows=(5,))):
            rig.Fenced().check(case, ReferenceOps(cupy))


class TestCodec(CodecChecks):
    @staticmethod
    def run(case):
        backend = rig.Fenced()
        arrays = backend.results(case, tuned(BF16))
        assert all((backend.to_host(fence) == rig.POISON).all() for fence in backend.fences)
        return arrays
