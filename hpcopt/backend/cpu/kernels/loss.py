"""Cross-entropy, KL divergence and the next token, over a shard of the vocabulary."""

import math

from hpcopt.backend.cpu.kernels.language import Doubles, Floats, Ints, Task, inline, kernel, round_up, share
from hpcopt.backend.cpu.kernels.matrix import Matrix, up_to
from hpcopt.backend.cpu.kernels.vectors import (
    cap_slope,
    exp,
    first_lanes,
    lane_max,
    lane_sum,
    lane_zero,
    larger,
    splat,
    to_fp64,
    where,
)
from hpcopt.backend.cpu.target import LANES


@kernel
def logit_stats(task: Task, logits: Matrix, targets: Ints, first_token: int, stats: Floats) -> None:
    whole = logits.columns // LANES * LANES
    for row in range(*share(task, logits.rows)):
        peaks = tail = where(first_lanes(logits.columns - whole), logits[row, whole], -math.inf)
        for at in range(0, whole, LANES):
            peaks = larger(logits[row, at], peaks)
        peak = lane_max(peaks)
        # In fp32 the peak's 1 would swallow the many small terms.
        total = to_fp64(exp(tail - peak))
        for at in range(0, whole, LANES):
            total += to_fp64(exp(logits[row, at] - peak))
        target = targets[row] - first_token
        stats[2 * row] = peak + math.log(lane_sum(total))
        stats[2 * row + 1] = lane_zero(logits[row, target]) if 0 <= target < logits.columns else 0.0


@inline
def _whole_log_sum_exp(stats: Floats, shards: int, rows: int, row: int) -> float:
    peak, total = stats[2 * row], 0.0
    for shard in range(shards):
        peak = max(peak, stats[2 * (shard * rows + row)])
    for shard in range(shards):
        total += lane_zero(exp(stats[2 * (shard * rows + row)] - peak))
    lse: float = peak + math.log(total)
    return lse


@kernel
def cross_entropy(
    task: Task,
    logits: Matrix,
    targets: Ints,
    first_token: int,
    stats: Floats,
    shards: int,
    differentiate: bool,
    scale: float,
    cap: float,
    z_weight: float,
    is_weighted: bool,
    weights: Floats,
    losses: Doubles,
) -> None:
    loss = 0.0
    for row in range(*share(task, logits.rows)):
        lse, chosen = _whole_log_sum_exp(stats, shards, logits.rows, row), 0.0
        for shard in range(shards):
            chosen += stats[2 * (shard * logits.rows + row) + 1]
        loss += lse - chosen
        if differentiate:
            target, pull = targets[row] - first_token, 1.0 + 2.0 * z_weight * lse
            factor = scale * weights[row] if is_weighted else scale
            ours = 0 <= target < logits.columns
            at_target = logits[row, target] if ours else splat(0.0)
            for at in range(0, logits.columns, LANES):
                logit = logits[row, at]
                logits[row, at] = (
                    exp(logit - lse) * (cap_slope(logit, cap) if cap else splat(1.0)) * (factor * pull)
                )
            if ours:
                slope = cap_slope(at_target, cap) * factor if cap else splat(factor)
                up_to(logits, target + 1)[row, target] = (exp(at_target - lse) * pull - 1.0) * slope
    losses[task.part] = loss


@kernel
def kl_divergence(
    task: Task, p: Matrix, q: Matrix, p_stats: Floats, q_stats: Floats, shards: int, out: Floats
) -> None:
    for row in range(*share(task, p.rows)):
        p_lse = _whole_log_sum_exp(p_stats, shards, p.rows, row)
        q_lse, total = _whole_log_sum_exp(q_stats, shards, p.rows, row), to_fp64(splat(0.0))
        for at in range(0, p.columns, LANES):
            log_p = p[row, at] - p_lse
            term = exp(log_p) * (log_p - (q[row, at] - q_lse))
            total += to_fp64(where(first_lanes(p.columns - at), term, 0.0))
        out[row] = lane_sum(total)


@kernel
def kl_gradient(
    task: Task,
    p: Matrix,
    q: Matrix,
    p_stats: Floats,
    q_stats: Floats,
    shards: int,
    is_reversed: bool,
    reverse: Floats,
    scale: float,
    cap: float,
) -> None:
    for row in range(*share(task, p.rows)):
        p_lse = _whole_log_sum_exp(p_stats, shards, p.rows, row)
        q_lse = _whole_log_sum_exp(q_stats, shards, p.rows, row)
        for at in range(0, q.columns, LANES):
            logit, log_q = p[row, at], q[row, at] - q_lse
            log_p = logit - p_lse
            pull = exp(log_p) * (log_p - log_q - reverse[row]) if is_reversed else exp(log_p) - exp(log_q)
            pull = pull * (cap_slope(logit, cap) if cap else splat(1.0)) * scale
            p[row, at] = where(first_lanes(q.columns - at), pull, 0.0)
        for at in range(round_up(q.columns, LANES), p.columns, LANES):
            p[row, at] = splat(0.0)


@kernel
def draw_token(
    task: Task, logits: Matrix, first_token: int, stats: Floats, shares: Doubles, drawn: Floats
) -> None:
    for row in range(*share(task, logits.rows)):
        lse, total = stats[2 * row], to_fp64(splat(0.0))
        for at in range(0, logits.columns, LANES):
            total += to_fp64(where(first_lanes(logits.columns - at), exp(logits[row, at] - lse), 0.0))
        # Where rounding leaves something of the share, the last token that is possible takes it.
        left, start, left_at_start = shares[row] * lane_sum(total), 0, 0.0
        for at in range(0, logits.columns, LANES):
            mass = lane_sum(to_fp64(where(first_lanes(logits.columns - at), exp(logits[row, at] - lse), 0.0)))
            if mass > 0:
                start, left_at_start, left = at, left, left - mass
            if left < 0:
                break
        column, left = start, left_at_start
        for at in range(start, min(start + LANES, logits.columns)):
            mass = lane_zero(exp(logits[row, at] - lse))
            if mass > 0 and left >= 0:
                column, left = at, left - mass
        drawn[2 * row], drawn[2 * row + 1] = lane_zero(logits[row, column]), first_token + column


@kernel
def keep_above(task: Task, logits: Matrix, floors: Doubles, dropped: float, counts: Floats) -> None:
    for row in range(*share(task, logits.rows)):
        floor, count = splat(floors[row]), splat(0.0)
        for at in range(0, logits.columns, LANES):
            logit = where(first_lanes(logits.columns - at), logits[row, at], -math.inf)
            count += where(floor < logit, 1.0, 0.0)
            logits[row, at] = where(floor < logit, logit, dropped)
        counts[row] = lane_sum(count)


@kernel
def argmax(task: Task, logits: Matrix, first_token: int, best: Floats) -> None:
    for row in range(*share(task, logits.rows)):
        peak, column = -math.inf, 0
        for at in range(0, logits.columns, LANES):
            largest = lane_max(where(first_lanes(logits.columns - at), logits[row, at], -math.inf))
            if largest > peak:
                peak, column = largest, at
        while column + 1 < logits.columns and lane_zero(logits[row, column]) < peak:
            column += 1
        best[2 * row], best[2 * row + 1] = peak, first_token + column
