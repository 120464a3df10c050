"""The kernels around the delta rule's matmuls. A stack arrives as its matrices one below the other."""

import math

from hpcopt.backend.cpu.kernels.language import Floats, Ints, Task, advance, inline, kernel, share, subroutine
from hpcopt.backend.cpu.kernels.matrix import Matrix, Row, floats, known_fp32, up_to
from hpcopt.backend.cpu.kernels.vectors import (
    exp,
    first_lanes,
    fma,
    lane_sum,
    lane_zero,
    load,
    magnitude,
    sigmoid,
    splat,
    store,
    where,
)
from hpcopt.backend.cpu.target import LANES
from hpcopt.backend.ops.recurrent import CHUNK, UNIT_EPS

_SQUARE, _FACTORS = CHUNK * CHUNK, 4 * CHUNK


@subroutine
def _read_gates(gates: Matrix, rates: Row, token: int, head: int, out: Floats) -> None:
    """beta, f, log f, and the slope of log f in a."""
    heads = gates.columns // 2
    a, rate = gates[token, heads + head] + rates[0, heads + head], -lane_zero(exp(rates[0, head]))
    out[0] = lane_zero(sigmoid(gates[token, head]))
    out[2] = rate * (max(lane_zero(a), 0.0) + math.log(1.0 + lane_zero(exp(0.0 - magnitude(a)))))
    out[1], out[3] = lane_zero(exp(splat(out[2]))), rate * lane_zero(sigmoid(a))


@subroutine
def _read_unit(mixed: Matrix, token: int, left: int, dim: int, length: float, out: Floats) -> float:
    """Scales a head to that length, and returns what makes it a unit."""
    head, squares = up_to(mixed, left + dim), splat(0.0)
    for at in range(0, dim, LANES):
        value = head[token, left + at]
        store(out, at, value)
        squares = fma(value, value, squares)
    scale = 1 / math.sqrt(lane_sum(squares) + UNIT_EPS)
    for at in range(0, dim, LANES):
        store(out, at, load(out, at) * (scale * length))
    return scale


@inline
def _rooms(tiles: Matrix, task: Task, dim: int) -> tuple[Floats, Floats, Floats]:
    """For a query, for a key, and for the rest."""
    room = floats(tiles, task.thread, 0)
    return room, advance(room, dim + LANES), advance(room, 2 * (dim + LANES))


@inline
def _to_the_end(f: Floats, e: Floats) -> None:
    e[CHUNK - 1] = 1.0
    for i in range(CHUNK - 1, 0, -1):
        e[i - 1] = e[i] * f[i]


@kernel
def fill_chunks(
    task: Task, mixed: Matrix, gates: Matrix, rates: Row, positions: Ints, key_heads: int, factors: Floats,
    queries: Matrix, keys: Matrix, reading: Matrix, erasing: Matrix, writing: Matrix, values: Matrix, tiles: Matrix,
) -> None:  # fmt: skip
    queries, keys, reading = known_fp32(queries), known_fp32(keys), known_fp32(reading)
    erasing, writing, values = known_fp32(erasing), known_fp32(writing), known_fp32(values)
    heads, dim = gates.columns // 2, keys.columns
    q, k, gate = _rooms(tiles, task, dim)
    for item in range(*share(task, keys.rows // CHUNK)):
        first, head, own, a = item // heads * CHUNK, item % heads, advance(factors, item * _FACTORS), 1.0
        for i in range(CHUNK):
            own[i], own[CHUNK + i] = 1.0, 0.0
            if first + i < mixed.rows:
                _read_gates(gates, rates, first + i, head, gate)
                own[i], own[CHUNK + i] = gate[1] if positions[first + i] else 0.0, gate[0]
            a = own[2 * CHUNK + i] = a * own[i]
        _to_the_end(own, advance(own, 3 * CHUNK))
        left, start = head // (heads // key_heads) * dim, 2 * key_heads * dim + head * values.columns
        for i in range(CHUNK):
            source = mixed if first + i < mixed.rows else up_to(mixed, 0)  # Which reads as zeros.
            token, row, beta, a = (
                min(first + i, mixed.rows - 1),
                item * CHUNK + i,
                own[CHUNK + i],
                own[2 * CHUNK + i],
            )
            if source.columns:
                _read_unit(mixed, token, left, dim, 1 / math.sqrt(dim), q)
                _read_unit(mixed, token, key_heads * dim + left, dim, 1.0, k)
            for at in range(0, dim, LANES):
                query, key = (load(q, at), load(k, at)) if source.columns else (splat(0.0), splat(0.0))
                queries[row, at], keys[row, at], reading[row, at] = query, key, query * a
                erasing[row, at], writing[row, at] = key * (beta * a), key * own[3 * CHUNK + i]
            for at in range(0, values.columns, LANES):
                values[row, at] = source[token, start + at] * beta


@subroutine
def _unit_backward(
    mixed: Matrix,
    token: int,
    left: int,
    length: float,
    stack: Matrix,
    row: int,
    group: int,
    unit: Floats,
    total: Floats,
) -> None:
    """From the gradients of the value heads that share this head."""
    stack, along = known_fp32(stack), splat(0.0)
    scale = _read_unit(mixed, token, left, stack.columns, 1.0, unit)
    for at in range(0, stack.columns, LANES):
        d_unit = splat(0.0)
        for member in range(group):
            d_unit += stack[row + member * CHUNK, at]
        store(total, at, d_unit)
        along = fma(d_unit, load(unit, at), along)
    head, pull = up_to(mixed, left + stack.columns), -lane_sum(along)
    for at in range(0, stack.columns, LANES):
        head[token, left + at] = fma(load(unit, at), pull, load(total, at)) * (scale * length)


@kernel
def fill_chunks_backward(
    task: Task, mixed: Matrix, gates: Matrix, rates: Row, positions: Ints, key_heads: int, factors: Floats,
    queries: Matrix, keys: Matrix, reading: Matrix, erasing: Matrix, writing: Matrix, values: Matrix,
    d_rates: Floats, tiles: Matrix,
) -> None:  # fmt: skip
    queries, keys, reading = known_fp32(queries), known_fp32(keys), known_fp32(reading)
    erasing, writing, values = known_fp32(erasing), known_fp32(writing), known_fp32(values)
    heads, dim = gates.columns // 2, keys.columns
    (q, k, e), group, length = _rooms(tiles, task, dim), heads // key_heads, 1 / math.sqrt(dim)
    in_a, in_e, d_beta, gate = (
        advance(e, CHUNK),
        advance(e, 2 * CHUNK),
        advance(e, 3 * CHUNK),
        advance(e, 4 * CHUNK),
    )
    for shared in range(*share(task, keys.rows // CHUNK // group)):
        chunk, left = shared // key_heads, shared % key_heads * dim
        first, count = chunk * CHUNK, min(CHUNK, mixed.rows - chunk * CHUNK)
        for item in range(shared * group, (shared + 1) * group):
            head, own, a, earlier = item % heads, advance(factors, item * _FACTORS), 1.0, 0.0
            start = 2 * key_heads * dim + head * values.columns
            v = up_to(mixed, start + values.columns)
            _to_the_end(own, e)
            for i in range(count):
                token, row, beta, a = first + i, item * CHUNK + i, own[CHUNK + i], a * own[i]
                _read_unit(mixed, token, left, dim, length, q)
                _read_unit(mixed, token, key_heads * dim + left, dim, 1.0, k)
                read = erased = written = valued = splat(0.0)
                for at in range(0, dim, LANES):
                    d_read, d_erased, d_written = (
                        reading[row, at] * a,
                        erasing[row, at] * a,
                        writing[row, at] * e[i],
                    )
                    read, erased = fma(load(q, at), d_read, read), fma(load(k, at), d_erased, erased)
                    written = fma(load(k, at), d_written, written)
                    queries[row, at] += d_read
                    keys[row, at] += fma(d_erased, beta, d_written)
                for at in range(0, values.columns, LANES):
                    valued = fma(v[token, start + at], values[row, at], valued)
                    v[token, start + at] = values[row, at] * beta
                in_a[i], d_beta[i] = (
                    lane_sum(fma(erased, beta, read)),
                    own[3 * CHUNK + i] + lane_sum(erased + valued),
                )
                in_e[i], earlier = earlier, earlier + lane_sum(written)
            later = d_rate = d_bias = 0.0
            for i in range(count - 1, -1, -1):
                token, later = first + i, later + in_a[i]
                d_log = own[2 * CHUNK + i] + later + in_e[i] if positions[token] else 0.0
                _read_gates(gates, rates, token, head, gate)
                d_rate, d_bias = d_rate + d_log * gate[2], d_bias + d_log * gate[3]
                up_to(gates, head + 1)[token, head] = d_beta[i] * gate[0] * (1 - gate[0])
                up_to(gates, heads + head + 1)[token, heads + head] = d_log * gate[3]
            d_rates[2 * chunk * heads + head], d_rates[(2 * chunk + 1) * heads + head] = d_rate, d_bias
        for i in range(count):
            row = shared * group * CHUNK + i
            _unit_backward(mixed, first + i, left, length, queries, row, group, q, k)
            _unit_backward(mixed, first + i, key_heads * dim + left, 1.0, keys, row, group, q, k)


@inline
def _decay(f: Floats, beta: Floats, scores: Floats, gram: Floats, with_beta: bool) -> None:
    for at in range(0, CHUNK, LANES):
        decay = splat(0.0)
        for i in range(CHUNK):
            below, place = decay * f[i], i * CHUNK + at
            decay = where(first_lanes(i - at), below, where(first_lanes(i + 1 - at), 1.0, 0.0))
            store(scores, place, load(scores, place) * decay)
            store(gram, place, load(gram, place) * (below * beta[i] if with_beta else below))


@kernel
def solve_chunks(
    task: Task, count: int, factors: Floats, scores: Floats, grams: Floats, inverses: Floats
) -> None:
    for item in range(*share(task, count)):
        f, gram, inverse = (
            advance(factors, item * _FACTORS),
            advance(grams, item * _SQUARE),
            advance(inverses, item * _SQUARE),
        )
        _decay(f, f, advance(scores, item * _SQUARE), gram, False)
        for i in range(CHUNK):
            for at in range(0, CHUNK, LANES):
                total = splat(0.0)
                for j in range(at, i):
                    total = fma(load(inverse, j * CHUNK + at), gram[i * CHUNK + j], total)
                store(inverse, i * CHUNK + at, total * -f[CHUNK + i])
            inverse[i * CHUNK + i] = 1.0


@kernel
def solve_chunks_backward(
    task: Task, count: int, factors: Floats, scores: Floats, grams: Floats, d_scores: Floats, d_systems: Floats,
    d_factors: Floats,
) -> None:  # fmt: skip
    for item in range(*share(task, count)):
        f, d_f, base = advance(factors, item * _FACTORS), advance(d_factors, item * _FACTORS), item * _SQUARE
        for i in range(2 * CHUNK):
            d_f[i], d_f[2 * CHUNK + i] = f[i], 0.0
        for at in range(0, CHUNK, LANES):
            moved = splat(0.0)
            for i in range(CHUNK - 1, at, -1):
                place = base + i * CHUNK + at
                solved = load(d_systems, place) * load(grams, place)
                moved += fma(solved, f[CHUNK + i], load(d_scores, place) * load(scores, place))
                d_f[2 * CHUNK + i] += lane_sum(where(first_lanes(i - at), moved, 0.0))
                d_f[3 * CHUNK + i] += lane_sum(solved)
        d_gram = advance(d_systems, base)
        _decay(f, advance(f, CHUNK), advance(d_scores, base), d_gram, True)
        for i in range(CHUNK):
            for j in range(i):
                d_gram[j * CHUNK + i] = d_gram[i * CHUNK + j]


@kernel
def decay_state(task: Task, state: Matrix, factors: Floats, out: Matrix, accumulate: bool) -> None:
    state, out = known_fp32(state), known_fp32(out)
    for item in range(*share(task, state.rows)):
        decay = factors[item * _FACTORS + 3 * CHUNK - 1]
        for at in range(0, state.columns, LANES):
            out[item, at] = fma(state[item, at], decay, out[item, at] if accumulate else splat(0.0))


@kernel
def decay_state_backward(
    task: Task, d_out: Matrix, state: Matrix, factors: Floats, d_factors: Floats
) -> None:
    d_out, state = known_fp32(d_out), known_fp32(state)
    for item in range(*share(task, state.rows)):
        total = splat(0.0)
        for at in range(0, state.columns, LANES):
            total = fma(d_out[item, at], state[item, at], total)
        d_log = lane_sum(total) * factors[item * _FACTORS + 3 * CHUNK - 1]
        for i in range(CHUNK):
            d_factors[item * _FACTORS + 2 * CHUNK + i] += d_log


@kernel
def delta_step(
    task: Task, mixed: Matrix, gates: Matrix, rates: Row, key_heads: int, slots: Ints, dim: int, states: Matrix,
    out: Matrix, tiles: Matrix,
) -> None:  # fmt: skip
    states, heads = known_fp32(states), gates.columns // 2
    q, k, gate = _rooms(tiles, task, dim)
    for item in range(*share(task, out.rows)):
        token, head = item // heads, item % heads
        left, top = head // (heads // key_heads) * dim, (slots[token] * heads + head) * dim
        _read_gates(gates, rates, token, head, gate)
        _read_unit(mixed, token, left, dim, 1 / math.sqrt(dim), q)
        _read_unit(mixed, token, key_heads * dim + left, dim, 1.0, k)
        beta, f = gate[0], gate[1]
        for at in range(0, out.columns, LANES):
            known = result = splat(0.0)
            for i in range(dim):
                known = fma(states[top + i, at], k[i], known)
            news = fma(known, -f, mixed[token, 2 * key_heads * dim + head * out.columns + at]) * beta
            for i in range(dim):
                state = states[top + i, at] = fma(news, k[i], states[top + i, at] * f)
                result = fma(state, q[i], result)
            out[item, at] = result
