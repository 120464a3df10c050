"""Each backward of the reference against finite differences of its forward, in fp64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcopt.backend.ops import (
    AttentionArgs,
    CacheRows,
    DropoutMask,
    Examples,
    Gating,
    Glu,
    Groups,
    Heads,
    Routing,
)
from hpcopt.backend.reference import ReferenceOps

OPS = ReferenceOps()
HEADS = Heads(queries=4, kv=2, dim=6)
TOKENS = 5


@pytest.fixture
def noise():
    random = np.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape)


def assert_gradient(loss, x, gradient):
    """Along random directions, so that every element counts."""
    random, step, original = np.random.default_rng(1), 1e-6, x.copy()
    for _ in range(3):
        direction, values = random.standard_normal(x.shape), []
        for sign in (1, -1):
            x[...] = original + sign * step * direction
            values.append(loss())
        x[...] = original
        slope = (values[0] - values[1]) / (2 * step)
        assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-7)


def test_rmsnorm(noise):
    x, delta, weight, d_out, d_later = (
        noise(TOKENS, 7),
        noise(TOKENS, 7),
        noise(7),
        noise(TOKENS, 7),
        noise(TOKENS, 7),
    )
    total, out, rstd = noise(TOKENS, 7), noise(TOKENS, 7), noise(TOKENS)

    def loss():
        OPS.rmsnorm(x, delta, weight, 0.1, total, out, rstd)
        return (out * d_out + total * d_later).sum()

    loss()
    d_total, d_weight = d_later.copy(), np.ones(7)
    OPS.rmsnorm_backward(d_out, total, weight, rstd, d_total, d_weight)
    for argument, gradient in ((x, d_total), (delta, d_total), (weight, d_weight - 1)):
        assert_gradient(loss, argument, gradient)


def test_head_norm(noise):
    qkv, weights, d_out = noise(TOKENS, HEADS.width), noise(2, HEADS.dim), noise(TOKENS, HEADS.width)
    raw, rstd = noise(TOKENS, HEADS.rotated_width), noise(TOKENS, HEADS.queries + HEADS.kv)

    def loss():
        OPS.head_norm(out := qkv.copy(), HEADS, weights, 0.1, raw, rstd)
        return (out * d_out).sum()

    loss()
    d_qkv, d_weights = d_out.copy(), np.ones_like(weights)
    OPS.head_norm_backward(d_qkv, HEADS, weights, raw, rstd, d_weights)
    assert_gradient(loss, qkv, d_qkv)
    assert_gradient(loss, weights, d_weights - 1)


def test_a_norm_that_two_ranks_split(noise):
    x, weight, d_out = noise(TOKENS, 7), noise(7), noise(TOKENS, 7)
    halves, sums, rstd = (slice(3), slice(3, 7)), noise(2, TOKENS), noise(TOKENS)

    def normed():
        return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 0.1) * weight

    out, raw, d_x, d_weight = x.copy(), noise(TOKENS, 7), d_out.copy(), np.ones(7)
    for half, own in zip(halves, sums, strict=True):
        OPS.row_dots(x[:, half], x[:, half], None, own)
    for half in halves:
        OPS.split_norm(out[:, half], weight[half], sums.sum(axis=0), 7, 0.1, raw[:, half], rstd)
    np.testing.assert_allclose(out, normed(), atol=1e-12)
    for half, own in zip(halves, sums, strict=True):
        OPS.row_dots(d_out[:, half], raw[:, half], weight[half], own)
    for half in halves:
        dots = sums.sum(axis=0)
        OPS.split_norm_backward(d_x[:, half], weight[half], raw[:, half], rstd, dots, 1 / 7, d_weight[half])
    assert_gradient(lambda: (normed() * d_out).sum(), x, d_x)
    assert_gradient(lambda: (normed() * d_out).sum(), weight, d_weight - 1)


def test_clip(noise):
    x, d_out = noise(TOKENS, 7), noise(TOKENS, 7)
    OPS.clip(out := x.copy(), 0.5, raw := noise(TOKENS, 7))
    np.testing.assert_array_equal(out, x.clip(-0.5, 0.5))
    OPS.clip_backward(d_x := d_out.copy(), 0.5, raw)
    assert_gradient(lambda: (x.clip(-0.5, 0.5) * d_out).sum(), x, d_x)


def test_cross_entropy_through_a_soft_cap(noise):
    logits, targets, stats = 3 * noise(TOKENS, 9), np.arange(TOKENS, dtype=np.int32), noise(1, TOKENS, 2)

    def loss():
        capped = 2 * np.tanh(logits / 2)
        return (np.log(np.exp(capped).sum(axis=1)) - capped[targets, targets]).sum()

    OPS.soft_cap(values := logits.copy(), 2.0)
    OPS.logit_stats(values, targets, 0, stats[0])
    OPS.cross_entropy(values, targets, 0, stats, 1.0, total := np.zeros(1), 2.0)
    assert total[0] == pytest.approx(loss(), rel=1e-12)
    assert_gradient(loss, logits, values)


def test_bias(noise):
    x, bias, d_out, d_bias = noise(TOKENS, 7), noise(7), noise(TOKENS, 7), np.ones(7)

    def loss():
        OPS.add_bias(out := x.copy(), bias)
        return (out * d_out).sum()

    OPS.bias_backward(d_out, d_bias)
    assert_gradient(loss, bias, d_bias - 1)


def test_embedding_shard_with_repeated_and_foreign_tokens(noise):
    table, rows, d_out = noise(4, 7), np.array([3, 0, 3, 6, 7], np.int32), noise(TOKENS, 7)

    def loss():
        OPS.gather_rows(table, rows, 3, out := noise(TOKENS, 7))
        return (out * d_out).sum()

    OPS.embedding_backward(d_out, rows, 3, d_table := np.ones_like(table))
    assert_gradient(loss, table, d_table - 1)


def test_rope(noise):
    qkv, d_out, angles = noise(TOKENS, HEADS.width), noise(TOKENS, HEADS.width), noise(4, HEADS.dim // 2)
    positions, table = np.array([0, 1, 2, 3, 0], np.int32), np.hstack([np.cos(angles), np.sin(angles)])

    def loss():
        OPS.rope(out := qkv.copy(), HEADS, positions, table)
        return (out * d_out).sum()

    OPS.rope(d_qkv := d_out.copy(), HEADS, positions, table, inverse=True)
    assert_gradient(loss, qkv, d_qkv)


@pytest.mark.parametrize("gelu", [False, True])
def test_swiglu(noise, gelu):
    gate_up, d_out = 3 * noise(TOKENS, 14), noise(TOKENS, 7)

    def loss():
        OPS.swiglu(gate_up, out := noise(TOKENS, 7), gelu)
        return (out * d_out).sum()

    OPS.swiglu_backward(d_out, d_gate_up := gate_up.copy(), gelu)
    assert_gradient(loss, gate_up, d_gate_up)


@pytest.mark.parametrize(
    ("gating", "glu"),
    [
        (Gating(False), Glu()),
        (Gating(True), Glu(1.7, 1.5, 1.0)),
        (Gating(True, True, 2.5), Glu(1.6, cubic=0.07)),
        (Gating(False, True), Glu(squashes_weights=True)),
    ],
)
def test_routed_experts_of_which_a_rank_holds_the_last_three(noise, gating, glu):
    experts, picks, tokens = 5, 2, 9
    logits, x, matrices = noise(tokens, experts), noise(tokens, 4), noise(3 * 6, 4)
    d_out, d_sums, rows = noise(tokens, 3), noise(experts + 1), tokens * picks

    def forward():
        *indices, starts = (
            np.zeros(n, np.int32) for n in ((tokens, picks), (tokens, picks), rows, rows, experts + 1)
        )
        routing = Routing(logits.copy(), noise(tokens), *indices, noise(rows), starts)
        OPS.route(routing, gating, np.zeros(experts), sums := np.zeros(experts + 1))
        first = int(routing.starts[2])
        own, groups = x[routing.tokens[first:]], Groups(routing.starts[2:] - first)
        OPS.grouped_matmul(own, groups, matrices, True, gate_up := noise(len(own), 6))
        OPS.weighted_swiglu(gate_up, routing.weights[first:], inner := noise(len(own), 3), glu)
        OPS.sum_picks(inner, routing.places, first, out := noise(tokens, 3), False)
        return (out * d_out).sum() + sums @ d_sums, routing, first, own, groups, gate_up

    _, routing, first, own, groups, gate_up = forward()
    np.testing.assert_array_equal(routing.picks, np.argsort(-logits)[:, :picks])
    OPS.weighted_swiglu_backward(
        d_out[routing.tokens[first:]], gate_up, d_weights := routing.weights[first:], glu
    )
    OPS.grouped_gradient(gate_up, own, groups, d_matrices := np.zeros_like(matrices))
    OPS.route_backward(d_weights, first, routing, gating, d_sums)
    assert_gradient(lambda: forward()[0], matrices, d_matrices)
    assert_gradient(lambda: forward()[0], logits, routing.scores)


def test_dropout_is_its_own_backward(noise):
    x, d_out = noise(TOKENS, 400), noise(TOKENS, 400)
    mask = DropoutMask(99, 0.25, np.arange(TOKENS, dtype=np.int32), 3)

    def loss():
        OPS.dropout(x, mask, out := np.empty_like(x))
        return (out * d_out).sum()

    OPS.dropout(d_out, mask, d_x := np.empty_like(x))
    assert_gradient(loss, x, d_x)
    assert (d_x == 0).mean() == pytest.approx(0.25, abs=0.03)


def test_cross_entropy_over_two_shards(noise):
    logits, targets = 3 * noise(TOKENS, 9), np.array([0, 3, 4, 8, 8], np.int32)

    def loss():
        return 0.5 * (np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(TOKENS), targets]).sum()

    shards, stats = {0: logits[:, :4].copy(), 4: logits[:, 4:].copy()}, noise(2, TOKENS, 2)
    for (first, shard), own in zip(shards.items(), stats, strict=True):
        OPS.logit_stats(shard, targets, first, own)
    for first, shard in shards.items():
        OPS.cross_entropy(shard, targets, first, stats, 0.5, total := np.ones(1))
        assert total[0] == pytest.approx(1 + 2 * loss(), rel=1e-12)
    assert_gradient(loss, logits, np.hstack(list(shards.values())))


def whole_matrix_attention(qkv, heads, lengths, window):
    example, token = np.repeat(np.arange(len(lengths)), lengths), np.arange(len(qkv))
    behind = token[:, None] - token
    visible = (example[:, None] == example) & (behind >= 0) & (behind < (window or len(qkv)))
    columns, outputs = np.split(qkv, heads.queries + 2 * heads.kv, axis=1), []
    for head in range(heads.queries):
        key = heads.queries + head * heads.kv // heads.queries
        scores = columns[head] @ columns[key].T * (heads.scale or 1 / np.sqrt(heads.dim))
        weights = np.exp(heads.cap * np.tanh(scores / heads.cap) if heads.cap else scores) * visible
        outputs.append(weights / weights.sum(axis=1, keepdims=True) @ columns[key + heads.kv])
    return np.hstack(outputs)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 9, 64, 70, 130]), min_size=1, max_size=3),
    window=st.sampled_from([0, 1, 5, 64, 67]),
    heads=st.sampled_from([HEADS, Heads(3, 1, 4), Heads(2, 2, 2), Heads(2, 1, 4, scale=0.9, cap=1.5)]),
)
def test_attention(lengths, window, heads):
    random, tokens = np.random.default_rng(0), sum(lengths)
    qkv, d_out = (random.standard_normal((tokens, width)) for width in (heads.width, heads.query_width))
    edges = np.cumsum([0, *lengths]).astype(np.int32)
    examples = Examples(edges, edges, np.concatenate([np.arange(n, dtype=np.int32) for n in lengths]))
    out, lse, d_qkv = np.empty_like(d_out), np.empty((tokens, heads.queries)), np.full_like(qkv, np.nan)

    OPS.attention(args := AttentionArgs(qkv, heads, examples, window, out, lse))
    OPS.attention_backward(args, d_out, d_qkv)

    np.testing.assert_allclose(out, whole_matrix_attention(qkv, heads, lengths, window), atol=1e-12)
    assert_gradient(lambda: (whole_matrix_attention(qkv, heads, lengths, window) * d_out).sum(), qkv, d_qkv)


@pytest.mark.parametrize("window", [0, 3])
def test_attention_to_a_cache_equals_attention_in_one_pass(noise, window):
    qkv, out = noise(12, HEADS.width), noise(12, HEADS.query_width)
    edges = np.array([(0 if token < 7 else 7, token + 1) for token in range(12)], np.int32)
    OPS.cached_attention(qkv, HEADS, qkv[:, HEADS.query_width :], CacheRows(edges, edges), window, out)
    np.testing.assert_allclose(out, whole_matrix_attention(qkv, HEADS, [7, 5], window), atol=1e-12)


def test_argmax_takes_the_first_of_equals(noise):
    logits = np.rint(noise(40, 9))
    OPS.argmax(logits, 7, best := noise(40, 2))
    np.testing.assert_array_equal(best.T, [logits.max(axis=1), 7 + logits.argmax(axis=1)])
