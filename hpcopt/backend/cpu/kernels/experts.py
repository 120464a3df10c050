"""Routing, and the experts' kernels on rows that are sorted by expert."""

import math

from numba.core import cgutils

from hpcopt.backend.cpu.kernels.language import (
    I64,
    INT,
    KERNELS,
    TYPES,
    Doubles,
    Floats,
    Ints,
    Task,
    Value,
    inline,
    instruction,
    kernel,
    share,
)
from hpcopt.backend.cpu.kernels.matmul import matmul
from hpcopt.backend.cpu.kernels.matrix import KIND_FP32, MATRIX, Matrix, Row, floats, known_fp32, up_to
from hpcopt.backend.cpu.kernels.vectors import (
    Vector,
    exp,
    first_lanes,
    fma,
    lane_sum,
    lane_zero,
    larger,
    magnitude,
    sigmoid,
    splat,
    where,
)
from hpcopt.backend.cpu.target import LANES

_matmul = KERNELS[matmul.__name__]
_TINY = 1e-20


@instruction(TYPES[Task], INT, INT, INT)
def _task(builder: Value, *fields: Value) -> Value:
    return cgutils.make_anonymous_struct(builder, fields)


@instruction(MATRIX, MATRIX, INT, INT)
def _rows(builder: Value, matrix: Value, top: Value, count: Value) -> Value:
    address, _, _, stride, kind = cgutils.unpack_tuple(builder, matrix, 5)
    itemsize = builder.select(builder.icmp_signed("==", kind, I64(KIND_FP32)), I64(4), I64(2))
    start = builder.add(address, builder.mul(builder.mul(top, stride), itemsize))
    return builder.insert_value(builder.insert_value(matrix, start, 0), count, 1)


@kernel
def grouped_matmul(
    task: Task,
    paired: bool,
    a: Matrix,
    b: Matrix,
    out: Matrix,
    edges: Ints,
    groups: int,
    transposed: bool,
    gradient: bool,
    scale: float,
    accumulate: bool,
    splits: int,
    height: int,
    width: int,
    tiles: Matrix,
) -> None:
    """Each group is a matmul in `splits` parts. The stacked matrices are `b`, or for a `gradient` `out`."""
    each = (out.rows if gradient else b.rows) // groups
    for piece in range(*share(task, groups * splits)):
        group = piece // splits
        top, count = edges[group], edges[group + 1] - edges[group]
        if count:
            right = _rows(b, top, count) if gradient else _rows(b, group * each, each)
            result = _rows(out, group * each, each) if gradient else _rows(out, top, count)
            part, left = _task(piece % splits, splits, task.thread), _rows(a, top, count)
            _matmul(
                part, paired, left, gradient, right, transposed, result, scale, accumulate, 1, False, height, width,
                tiles,
            )  # fmt: skip


@inline
def _key(row: Floats, bias: Row, sigmoids: bool, expert: int) -> float:
    key = row[expert] + floats(bias, 0, 0)[expert] if sigmoids else row[expert]
    return -math.inf if math.isnan(key) else key


@inline
def _best_groups(row: Floats, bias: Row, sigmoids: bool, groups: int, size: int, kept: int) -> int:
    """A bit for each."""
    mask = 0
    for _ in range(kept):
        best, chosen = -math.inf, -1
        for group in range(groups):
            first = second = -math.inf
            for expert in range(group * size, (group + 1) * size):
                key = _key(row, bias, sigmoids, expert)
                first, second = max(first, key), max(second, min(first, key))
            if not mask >> group & 1 and (first + second > best or chosen < 0):
                best, chosen = first + second, group
        mask |= 1 << chosen
    return mask


@kernel
def pick_experts(
    task: Task, scores: Matrix, log_totals: Floats, picks: Ints, each: int, sigmoids: bool, groups: int, kept: int,
    bias: Row,
) -> None:  # fmt: skip
    """Each pick is the best of those that rank below the one before."""
    scores, size = known_fp32(scores), scores.columns // groups
    for token in range(*share(task, scores.rows)):
        row, limit, last = floats(scores, token, 0), math.inf, -1
        for at in range(0, bias.columns, LANES):
            scores[token, at] = sigmoid(scores[token, at]) if sigmoids else scores[token, at] + bias[0, at]
        allowed = _best_groups(row, bias, sigmoids, groups, size, kept) if kept < groups else 0
        for turn in range(each):
            best, chosen = -math.inf, -1
            for expert in range(scores.columns):
                is_barred = allowed != 0 and not allowed >> expert // size & 1
                key = -math.inf if is_barred else _key(row, bias, sigmoids, expert)
                if (key > best or chosen < 0) and (key < limit or (key == limit and expert > last)):
                    best, chosen = key, expert
            limit, last = best, chosen
            picks[token * each + turn] = chosen
        peak, sums = 0.0 if sigmoids else row[picks[token * each]], splat(0.0)
        for at in range(0, scores.columns, LANES):
            value = scores[token, at] if sigmoids else exp(scores[token, at] - peak)
            scores[token, at] = value
            sums += where(first_lanes(scores.columns - at), value, 0.0)
        total = lane_sum(sums) + _TINY
        log_totals[token] = peak + math.log(total)
        for at in range(0, scores.columns, LANES):
            scores[token, at] *= 1 / total


@inline
def _divisor(
    row: Floats, log_total: float, picks: Ints, first: int, each: int, renormalise: bool, sigmoids: bool
) -> float:
    """What turns a token's scores into weights, but for the scale."""
    if not renormalise:
        return math.exp(-log_total) if sigmoids else 1.0
    total = 0.0
    for pick in range(first, first + each):
        total += row[picks[pick]]
    return total + _TINY


@kernel
def sort_picks(
    task: Task, scores: Matrix, log_totals: Floats, picks: Ints, each: int, renormalise: bool, sigmoids: bool,
    scale: float, places: Ints, tokens: Ints, experts: Ints, weights: Floats, starts: Ints, sums: Doubles,
) -> None:  # fmt: skip
    """A counting sort in one part. `starts[expert + 1]` moves from that expert's first row to its end."""
    for expert in range(scores.columns + 1):
        starts[expert] = 0
    for pick in range(scores.rows * each):
        starts[picks[pick] + 1] += 1
    before = 0
    for expert in range(scores.columns):
        starts[expert + 1], before = before, before + starts[expert + 1]
    for token in range(scores.rows):
        row = floats(scores, token, 0)
        total = _divisor(row, log_totals[token], picks, token * each, each, renormalise, sigmoids)
        for pick in range(token * each, (token + 1) * each):
            place = places[pick] = starts[picks[pick] + 1]
            starts[picks[pick] + 1] += 1
            tokens[place], experts[place], weights[place] = (
                token,
                picks[pick],
                row[picks[pick]] / total * scale,
            )
        for expert in range(scores.columns):
            sums[expert] += row[expert]
        sums[scores.columns] += log_totals[token] * log_totals[token]


@kernel
def route_backward(
    task: Task, d_weights: Floats, first_row: int, rows: int, scores: Matrix, log_totals: Floats, picks: Ints,
    places: Ints, each: int, renormalise: bool, sigmoids: bool, scale: float, d_sums: Floats,
) -> None:  # fmt: skip
    for token in range(*share(task, scores.rows)):
        row, first = floats(scores, token, 0), token * each
        total = _divisor(row, log_totals[token], picks, first, each, renormalise, sigmoids)
        mean, of_picks = -2.0 * d_sums[scores.columns] * log_totals[token], 0.0
        for expert in range(scores.columns):
            mean += row[expert] * d_sums[expert]
        for pick in range(first, first + each):
            if 0 <= places[pick] - first_row < rows:
                of_picks += d_weights[places[pick] - first_row] * scale * row[picks[pick]] / total
        to_sigmoid = math.exp(log_totals[token]) if sigmoids else 0.0
        for expert in range(scores.columns):
            slope = d_sums[expert] - mean - (0.0 if renormalise or sigmoids else of_picks)
            for pick in range(first, first + each):
                if picks[pick] == expert:
                    own = d_weights[places[pick] - first_row] if 0 <= places[pick] - first_row < rows else 0.0
                    slope += (own * scale - (of_picks if renormalise else 0.0)) / total
            row[expert] *= slope * (1 - row[expert] * to_sigmoid)


@kernel
def sum_picks(
    task: Task, x: Matrix, places: Ints, each: int, first_row: int, out: Matrix, accumulate: bool
) -> None:
    for token in range(*share(task, out.rows)):
        for at in range(0, out.columns, LANES):
            total = out[token, at] if accumulate else splat(0.0)
            for pick in range(token * each, (token + 1) * each):
                if 0 <= places[pick] - first_row < x.rows:
                    total += x[places[pick] - first_row, at]
            out[token, at] = total


@inline
def _clamped(gate: Vector, up: Vector, limit: float, shift: float) -> tuple[Vector, Vector]:
    return where(splat(limit) < gate, limit, gate), larger(
        -limit, where(splat(limit) < up, limit, up)
    ) + shift


@kernel
def weighted_swiglu(
    task: Task, gate_up: Matrix, weights: Floats, out: Matrix, alpha: float, limit: float, shift: float,
    cubic: float, squash: bool,
) -> None:  # fmt: skip
    for row in range(*share(task, out.rows)):
        weight = sigmoid(splat(weights[row])) if squash else splat(weights[row])
        for at in range(0, out.columns, LANES):
            gate, up = _clamped(gate_up[row, at], gate_up[row, out.columns + at], limit, shift)
            out[row, at] = gate * sigmoid(gate * fma(gate * gate, cubic, alpha)) * up * weight


@kernel
def weighted_swiglu_backward(
    task: Task, d_out: Matrix, gate_up: Matrix, weights: Floats, alpha: float, limit: float, shift: float,
    cubic: float, squash: bool,
) -> None:  # fmt: skip
    gates, most = up_to(gate_up, d_out.columns), splat(limit)
    for row in range(*share(task, d_out.rows)):
        weight, d_weight = sigmoid(splat(weights[row])) if squash else splat(weights[row]), splat(0.0)
        for at in range(0, d_out.columns, LANES):
            raw_gate, raw_up = gates[row, at], gate_up[row, d_out.columns + at]
            gate, up = _clamped(raw_gate, raw_up, limit, shift)
            openness = sigmoid(gate * fma(gate * gate, cubic, alpha))
            passed = d_out[row, at] * openness
            d_weight = fma(passed * gate, up, d_weight)
            d_gate = (
                passed * weight * up * fma(gate * fma(gate * gate, 3 * cubic, alpha), 1.0 - openness, 1.0)
            )
            gates[row, at] = where(most < raw_gate, 0.0, d_gate)
            gate_up[row, d_out.columns + at] = where(most < magnitude(raw_up), 0.0, passed * weight * gate)
        weights[row] = lane_sum(d_weight) * (lane_zero(weight * (1.0 - weight)) if squash else 1.0)


@kernel
def add_expert_bias(task: Task, x: Matrix, experts: Ints, first: int, biases: Matrix, weights: Row) -> None:
    for row in range(*share(task, x.rows)):
        weight = floats(weights, 0, 0)[row] if weights.columns else 1.0
        for at in range(0, x.columns, LANES):
            x[row, at] = fma(biases[experts[row] - first, at], weight, x[row, at])


@kernel
def expert_bias_backward(
    task: Task, d_out: Matrix, experts: Ints, first: int, d_biases: Matrix, weights: Row
) -> None:
    start, stop = share(task, d_biases.rows)
    for row in range(d_out.rows):
        if start <= experts[row] - first < stop:
            own, weight = experts[row] - first, floats(weights, 0, 0)[row] if weights.columns else 1.0
            for at in range(0, d_out.columns, LANES):
                d_biases[own, at] = fma(d_out[row, at], weight, d_biases[own, at])


@kernel
def expert_bias_dots(
    task: Task, d_out: Matrix, experts: Ints, first: int, biases: Matrix, d_weights: Floats
) -> None:
    for row in range(*share(task, d_out.rows)):
        dots = splat(0.0)
        for at in range(0, d_out.columns, LANES):
            dots = fma(d_out[row, at], biases[experts[row] - first, at], dots)
        d_weights[row] += lane_sum(dots)
