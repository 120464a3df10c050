"""The fused kernels against the reference."""

import gc
import threading
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcopt.backend import probes
from hpcopt.backend.cpu.fused import FusedOps
from hpcopt.backend.ops import AdamWStep, Heads, SgdStep
from hpcopt.backend.probes import Sizes
from hpcopt.backend.workload import Workload
from hpcopt.layout.buffers import BF16, FP16, FP32, PRECISIONS
from tests.support.fenced import FencedBackend

GROUPS = [group[0] for group in probes.GROUPS]
HEADS = Heads(queries=6, kv=2, dim=22)
LARGE = Sizes(lengths=(150, 1, 60), hidden=401, width=263, windows=(0, 37))
every_precision = pytest.mark.parametrize("dtype", PRECISIONS.values(), ids=PRECISIONS)
seeded = settings(derandomize=True, deadline=None, max_examples=50)
arithmetics = st.sampled_from([(FP32, False), (BF16, True), (BF16, False)])


def fused(dtype=FP32, threads=1, heads=HEADS, sizes=LARGE, backend=None, **options):
    workload = Workload(
        dtype, sum(sizes.lengths), max(sizes.lengths, default=0), sizes.hidden, heads, threads
    )
    return FusedOps(workload, (backend or FencedBackend()).scratch(workload), **options)


def compare(groups, dtype, threads, heads, sizes, alter=lambda case: None, **options):
    backend = FencedBackend()
    ops = fused(dtype, threads, heads, sizes, backend, **options)
    for group in groups:
        for case in probes.cases(group, dtype, heads, sizes):
            alter(case)
            probes.check(case, ops, backend)
    assert backend.margins_intact()


@every_precision
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("group", GROUPS)
def test_matches_the_reference_at_awkward_sizes(group, threads, dtype):
    compare([group], dtype, threads, HEADS, LARGE)


@every_precision
@pytest.mark.parametrize("sizes", [Sizes((), 5, 3), Sizes((1,), 1, 1), Sizes((16, 32), 64, 128)], ids=str)
def test_no_rows_one_value_and_whole_vectors(sizes, dtype):
    compare(GROUPS, dtype, 2, Heads(2, 1, 32), sizes)


@seeded
@given(
    shape=st.tuples(*[st.sampled_from([1, 7, 16, 53, 130])] * 3),
    long_axis=st.integers(0, 2),
    length=st.sampled_from([64, 384, 385, 577, 768, 769, 1100, 1601]),
    arithmetic=arithmetics,
    threads=st.integers(1, 5),
)
def test_matmul_across_block_edges(shape, long_axis, length, arithmetic, threads):
    rows, inner, columns = (length if axis == long_axis else size for axis, size in enumerate(shape))
    dtype, pairs = arithmetic
    compare(["matmul"], dtype, threads, HEADS, Sizes((rows,), inner, columns), pairs=pairs)


@seeded
@given(
    rows=st.sampled_from([1, 2, 3, 4, 15, 17, 32, 49, 64]),
    weights=st.sampled_from([(64, 1100), (769, 97), (1536, 50), (3080, 23), (6144, 13), (6200, 11)]),
    arithmetic=arithmetics,
    threads=st.integers(1, 3),
)
def test_matmul_of_few_rows_with_many_weights(rows, weights, arithmetic, threads):
    dtype, pairs = arithmetic
    compare(["matmul"], dtype, threads, HEADS, Sizes((rows,), *weights), pairs=pairs)


@seeded
@given(
    lengths=st.lists(st.sampled_from([1, 3, 64, 129, 300]), min_size=1, max_size=3),
    window=st.sampled_from([0, 2, 17, 128, 200, 4096]),
    heads=st.sampled_from(
        [Heads(1, 1, 2), Heads(9, 3, 64), Heads(7, 1, 80), Heads(3, 3, 16), Heads(70, 1, 4)]
    ),
    scores=st.sampled_from([{}, {"scale": 0.7}, {"scale": 0.05, "cap": 1.5}, {"cap": 50.0}]),
    threads=st.integers(1, 4),
    arithmetic=arithmetics,
)
def test_attention_across_block_edges(lengths, window, heads, scores, threads, arithmetic):
    (dtype, pairs), sizes = arithmetic, Sizes(tuple(lengths), windows=(window,))
    compare(["attention", "cached_attention"], dtype, threads, replace(heads, **scores), sizes, pairs=pairs)


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize(
    "sizes", [LARGE, Sizes((50,), 33, 1153), Sizes((), 5, 3), Sizes((1,), 1, 1)], ids=str
)
def test_bf16_is_multiplied_both_ways_on_any_processor(sizes, pairs):
    compare(["matmul", "attention", "grouped_matmul", "grouped_gradient"], BF16, 3, HEADS, sizes, pairs=pairs)


@pytest.mark.parametrize("flipped", [False, True])
def test_an_odd_inner_size_pairs_nothing_from_beyond_the_operands(flipped):
    a, b = np.full((2, 40, 40), np.nan, BF16)
    a, b = (a.T[:20, :7], b.T[:7, :20]) if flipped else (a[:20, :7], b[:7, :20])
    a[:], b[:] = 2, 3
    fused(BF16, pairs=True).matmul(a, b, out := np.empty((20, 20), FP32))
    assert (out == 42).all()


@every_precision
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    "group", ["rmsnorm", "swiglu", "swiglu_backward", "logit_stats", "sum_squares", "adamw"]
)
def test_nan_and_infinity_spread_as_in_the_reference(group, poison, dtype):
    def spoil(case):
        first = next(x for x in case.calls[0][1:] if getattr(x, "dtype", None) != np.int16)
        (first.base if isinstance(first, probes.ColumnSlice) else first).flat[3] = poison

    with np.errstate(all="ignore"):
        compare([group], dtype, 1, HEADS, Sizes(), spoil)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("column", [0, HEADS.query_width, HEADS.rotated_width], ids=["query", "key", "value"])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_attention_passes_on_what_is_not_finite_and_keeps_none_of_it(column, poison, dtype):
    ops = fused(dtype, pairs=True)
    spoilt, clean = probes.cases("attention", dtype, HEADS)
    spoilt.calls[0][1].qkv[2, column] = poison
    results = probes.run(spoilt, ops, np.copy)
    assert not np.isfinite(results["out of attention"]).all()
    assert not np.isfinite(results["argument 3 of attention_backward"]).all()
    probes.check(clean, ops, FencedBackend())


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_16_bit_value_widens_exactly_and_ties_round_to_even(dtype):
    ops, stored = fused(dtype), np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = stored.astype(FP32)
        normal = ~((exact != 0) & (np.abs(exact) < np.finfo(FP32).tiny))
        ops.combine(widened := np.empty_like(exact), 1.0, stored)
        np.testing.assert_array_equal(widened[normal], exact[normal])
        below = exact[normal & (exact != 0)].view(np.uint32)
        half_step = np.uint32(1 << (15 if dtype == BF16 else 12))
        between = np.concatenate([below + half_step - 1, below + half_step, below + half_step + 1]).view(FP32)
        ops.combine(rounded := np.empty(len(between), dtype), 1.0, between)
        np.testing.assert_array_equal(rounded.astype(FP32), between.astype(dtype).astype(FP32))


def test_exp_is_accurate_to_the_last_bits():
    logits = np.linspace(-86, 0, 100_001, dtype=FP32)[None]
    exact = np.exp(logits.astype(np.float64))
    fused().cross_entropy(logits, np.array([-1], np.int32), 0, np.zeros((1, 1, 2), FP32), 1.0, np.zeros(1))
    np.testing.assert_allclose(logits, exact, rtol=1.5e-7)


def test_a_peaked_softmax_keeps_its_many_small_terms():
    logits, stats = np.full((1, 150_000), -17, FP32), np.empty((1, 2), FP32)
    logits[0, :16] = 0
    fused().logit_stats(logits, np.zeros(1, np.int32), 0, stats)
    assert stats[0, 0] == pytest.approx(np.log(np.exp(logits.astype(np.float64)).sum()), abs=1e-6)


@pytest.mark.parametrize("group", GROUPS)
def test_results_repeat_bit_for_bit_and_nothing_large_is_allocated(group):
    ops, case = fused(threads=3), probes.cases(group, FP32, HEADS, LARGE)[-1]
    first = probes.run(case, ops, np.copy)
    for _ in range(3):
        copies = iter([array.copy() for array in _arrays(case)])
        tracemalloc.start()
        again = probes.run(case, ops, lambda _, copies=copies: next(copies))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 32_000
        assert all(again[name].tobytes() == first[name].tobytes() for name in first)


def _arrays(case):
    """In the order in which `probes.run` copies them."""
    found = []
    probes.run(case, fused(), lambda array: found.append(array) or array.copy())
    return found


def test_updates_do_not_depend_on_where_a_chunk_starts():
    ops = fused(threads=3)

    def update(cuts):
        master, gradient, mean, square = np.abs(np.random.default_rng(0).standard_normal((4, 70_001), FP32))
        for at in (slice(*ends) for ends in pairwise((0, *cuts, None))):
            ops.adamw(
                master[at], gradient[at], mean[at], square[at], AdamWStep(0.1, 0.9, 0.99, 1e-8, 0.1, 3), None
            )
            ops.sgd(master[at], gradient[at], mean[at], SgdStep(0.1, 0.9, 0, True, 0.1, 3), None)
            ops.combine(master[at], 0.3, master[at], 0.7, square[at])
        return master.tobytes()

    assert update(()) == update((1, 6, 39, 39, 50_003))


def test_the_caller_keeps_its_denormals():
    fused().combine(tiny := np.full(1, 1e-30, FP32), 1.0, tiny)
    assert tiny[0] * np.float32(1e-10) > 0


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_end_with_their_provider(threads):
    before = set(threading.enumerate())
    ops = fused(threads=threads)
    ops.fill_zero(np.ones(1 << 18, FP32))
    started = set(threading.enumerate()) - before
    assert len(started) == threads - 1
    del ops
    gc.collect()
    assert not any(thread.is_alive() for thread in started)


@every_precision
def test_start_serves_everything_from_the_kernels_even_for_two_tokens(dtype):
    backend, warnings = FencedBackend(), []
    workload = Workload(dtype, tokens=2, seq_len=2, hidden=8, heads=Heads(2, 1, 4))
    backend.start(workload, backend.scratch(workload), warnings.append)
    assert not warnings
    assert set(backend.providers.values()) == {"fused"}
    assert backend.margins_intact()
