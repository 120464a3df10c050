"""Each rule as a few lines of serial NumPy. `update(replica, step, x)` is a local optimizer's change."""

import numpy as np


def local_optimizer(name, gradient, rate, decay):
    """`gradient(replica, step, x)`; each replica has moments of its own."""
    moments = {}

    def update(replica, step, x):
        g, (m, v, count) = gradient(replica, step, x), moments.get(replica, (0, 0, 0))
        count += 1
        if name == "sgd":
            u = m = 0.9 * m + g + decay * x
        else:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            u = m / (1 - 0.9**count) / (np.sqrt(v / (1 - 0.999**count)) + 1e-8) + decay * x
        moments[replica] = m, v, count
        return -rate * u

    return update


def periodic(rule, update, start, p, steps, tau, *, beta=0.9, pull=0.0, rate=1.0, momentum=0.0):
    """Returns the replicas, the centre, and the spread and the centre's move at each exchange."""
    x, c, velocity, figures = np.tile(start, (p, 1)), start, 0, []
    for step in range(1, steps + 1):
        x = np.array([x[i] + update(i, step, x[i]) - pull * (x[i] - c) for i in range(p)])
        if step % tau and step != steps:
            continue
        old, spread = c, np.sqrt(np.sum((x - c) ** 2) / p)
        if rule == "paper":
            x, c = x - beta / p * (x - c), c + beta * (x.mean(0) - c)
        elif rule == "mean":
            c = x.mean(0)
        else:
            velocity = momentum * velocity + (c - x.mean(0))
            c = c - rate * (c - x.mean(0) + momentum * velocity)
            x = np.tile(c, (p, 1))
        figures.append((spread, np.linalg.norm(c - old)))
    return x, c, figures


def rounded(values, levels):
    """One block of int8 or int4."""
    step = np.abs(values).max() / levels
    return np.rint(values / step) * step if step else values


def largest(values, kept):
    """One block of topk: the larger and the smaller of the kept values each share a magnitude."""
    sizes, out = np.abs(values), np.zeros_like(values)
    top = np.argsort(-sizes)[:kept]
    for half in (top[sizes[top] >= sizes[top].mean()], top[sizes[top] < sizes[top].mean()]):
        out[half] = np.sign(values[half]) * sizes[half].sum() / max(1, len(half))
    return out


def carry(update, start, p, steps, due, *, rate, momentum, alpha=1.0, delay=0, pack=None, repack=None):
    """`due(step)` lists the slices that leave at a step. Returns the replicas and the centre."""
    x, c, velocity, late = np.tile(start, (p, 1)), start.copy(), np.zeros_like(start), {}
    for step in range(1, steps + 1):
        x += [update(i, step, x[i]) for i in range(p)]
        x += late.pop(step, 0)
        late[step + delay] = np.zeros_like(x)
        for piece in due(step):
            q = np.array([pack(row) if pack else row for row in x[:, piece] - c[piece]])
            mean = (repack(q.sum(0)) if repack else q.sum(0)) / p
            velocity[piece] = momentum * velocity[piece] + mean
            move = rate * (mean + momentum * velocity[piece])
            c[piece] += move
            late[step + delay][:, piece] = alpha * (move - q)
        x += late.pop(step, 0)
    return x, c


def overlapped(update, start, p, order, *, weight, penalty, expected, bound):
    """AsyncSGD with a push after every step, whose pull is applied one step later."""
    x, c = np.tile(start, (p, 1)), start
    steps, log, fetched = [0] * p, [], [start] * p
    others, at_fetch, begun_with = np.zeros((3, p), int)
    for i in order:
        steps[i] += 1
        change, s = update(i, steps[i], x[i]), int(others[i] - begun_with[i])
        x[i] = fetched[i] + change
        log.append(s if s <= bound else None)
        if s <= bound:
            c = c + weight * penalty ** max(0, s - expected) * change
            others += np.arange(p) != i
        fetched[i], begun_with[i], at_fetch[i] = c, at_fetch[i], others[i]
    return x, c, log


def asynchronous(update, start, p, order, *, tau, weight, penalty, expected, bound, ratio):
    """Replicas step in this order. Returns them, the centre, and each push's staleness or None if dropped."""
    x, pulled, c = np.tile(start, (p, 1)), np.tile(start, (p, 1)), start
    steps, unseen, log = [0] * p, np.zeros(p, int), []
    for i in order:
        steps[i] += 1
        x[i] += update(i, steps[i], x[i])
        if steps[i] % tau:
            continue
        s = int(unseen[i])
        log.append(s if s <= bound else None)
        if s <= bound:
            c = c + weight * penalty ** max(0, s - expected) * (x[i] - pulled[i])
            unseen += 1
        pulled[i] = x[i] = (1 - ratio) * x[i] + ratio * c
        unseen[i] = 0
    return x, c, log
