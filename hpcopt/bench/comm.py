"""Collectives and ping-pong over a sweep of sizes, with the bandwidths that nccl-tests defines."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.ops import Array
from hpcopt.bench.catalogue import COLLECTIVES, figure, rate
from hpcopt.bench.options import Options
from hpcopt.bench.rig import Rig
from hpcopt.comm.group import Group
from hpcopt.comm.transport import Transport
from hpcopt.layout.spans import Span, cut, even_chunk, share, share_edges
from hpcopt.store.bench_file import Figure, Label


def sweep(options: Options) -> list[int]:
    """Numbers of fp32 elements, each four times the last, that end at the largest."""
    first, last = options.min_bytes // 4, options.max_bytes // 4
    return [*(size for power in range(32) if (size := first << 2 * power) < last), last]


def bus_factor(collective: str, ranks: int) -> float:
    """The share of the array that crosses each rank's link in a ring."""
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


def pattern(span: Span) -> NDArray[np.float32]:
    """Small whole numbers, whose sums are exact, with a prime period that shows a misplaced piece."""
    return np.resize(np.roll(np.arange(251, dtype=np.float32), -span.start), span.size)


def measure_comm(rig: Rig) -> None:
    scopes = rig.scopes()
    if not scopes:
        rig.note("comm: left out, since it needs two ranks or more. Start it with mpirun or srun.")
    for scope, ranks in scopes.items():
        rig.add(rig.on_ranks(ranks[:2], partial(_ping_pongs, rig, scope)))
        rig.add(rig.on_ranks(ranks, partial(_collectives, rig, scope)))
    if len(scopes) > 1:
        rig.add(_collectives(rig, "all", rig.world))


class Messages:
    """Arrays of up to `elements`, which travel in the buckets that training cuts its gradients into."""

    def __init__(self, rig: Rig, group: Group, transport: Transport, elements: int) -> None:
        self._rig, self._group, self._transport = rig, group, transport
        with group.agreed():
            self._array = rig.allocate(elements)
            self._received = rig.allocate(min(elements, rig.part.chunk) + group.size)

    def _buckets(self, elements: int, parts: int = 1) -> list[tuple[Span, Array]]:
        most = even_chunk(elements, self._rig.part.chunk, parts)
        return [(span, self._array[span.slice]) for span in cut([Span(0, elements)], most)]

    def _parcels(self, elements: int) -> Array:
        """What each rank sends this one of a bucket, in an all-to-all."""
        size, own = self._group.size, share(elements, self._group.size, self._group.rank).size
        return self._received[: size * own].reshape(size, own)

    def _call(self, collective: str, bucket: Array) -> Callable[[], object]:
        if collective == "all_to_all":
            parts = [bucket[slice(*ends)] for ends in pairwise(share_edges(bucket.size, self._group.size))]
            return partial(self._transport.all_to_all, parts, list(self._parcels(bucket.size)))
        edges = () if collective == "all_reduce" else (share_edges(bucket.size, self._group.size),)
        return partial(getattr(self._transport, collective), bucket, *edges)

    def _is_right(self, collective: str, span: Span, bucket: Array) -> bool:
        backend, rank, size = self._rig.backend, self._group.rank, self._group.size
        base, edges = pattern(span), share_edges(span.size, size)
        backend.upload(base + rank % 7, bucket).wait()
        self._call(collective, bucket)()
        if collective == "all_to_all":
            sent = base[edges[rank] : edges[rank + 1]] + np.arange(size)[:, None] % 7
            others = np.arange(size) != rank
            return np.array_equal(backend.to_host(self._parcels(span.size))[others], sent[others])
        if collective == "all_gather":
            expected = base + np.repeat(np.arange(size) % 7, np.diff(edges))
        else:
            expected = size * base + sum(other % 7 for other in range(size))
        defined = slice(edges[rank], edges[rank + 1]) if collective == "reduce_scatter" else slice(None)
        return np.array_equal(backend.to_host(bucket)[defined], expected[defined])

    def collective(self, name: str, elements: int) -> list[float]:
        rig, buckets = self._rig, self._buckets(elements, 1 if name == "all_reduce" else self._group.size)
        calls = [self._call(name, bucket) for _, bucket in buckets]
        rig.backend.ops.fill_zero(self._array[:elements])  # Anything else would overflow in repeated sums.
        seconds = self._group.allgather(rig.time(lambda: [call() for call in calls], self._group))
        rights = [self._is_right(name, span, bucket) for span, bucket in buckets]
        rig.check(self._group, all(rights), f"{name} of {4 * elements:,} bytes")
        return [max(of_ranks) for of_ranks in zip(*seconds, strict=True)]

    def ping_pong(self, elements: int) -> list[float]:
        """Half a round trip between the group's two ranks."""
        rig, buckets, rank = self._rig, self._buckets(elements), self._group.rank

        def carry(*senders: int) -> None:
            for sender in senders:
                for _, bucket in buckets:
                    way = (bucket, None) if rank == sender else (None, bucket)
                    self._transport.exchange(1 - rank, *way).wait()

        seconds = self._group.bcast(rig.time(partial(carry, 0, 1), self._group))
        for sender in range(2):
            for span, bucket in buckets:
                rig.backend.upload(pattern(span) + rank, bucket).wait()
            carry(sender)
            right = all(np.array_equal(rig.backend.to_host(b), pattern(span) + sender) for span, b in buckets)
            rig.check(self._group, right, f"A message of {4 * elements:,} bytes")
        return [sample / 2 for sample in seconds]


def _ping_pongs(rig: Rig, scope: str, pair: Group) -> list[Figure]:
    sizes = sweep(rig.options)
    with rig.connected(pair) as links:
        messages = Messages(rig, pair, links.dp, sizes[-1])
        figures = [figure("comm.latency", {"scope": scope}, messages.ping_pong(1))]
        for elements in sizes:
            seconds = messages.ping_pong(elements)
            labels: dict[str, Label] = {"scope": scope, "bytes": 4 * elements}
            figures.append(figure("comm.ping_pong.time", labels, seconds))
            figures.append(rate("comm.ping_pong.bandwidth", labels, 4 * elements, seconds))
    return [*figures, rate("comm.bandwidth", labels, 4 * sizes[-1], seconds)]


def _collectives(rig: Rig, scope: str, group: Group) -> list[Figure]:
    sizes, figures = sweep(rig.options), list[Figure]()
    with rig.connected(group) as links:
        messages = Messages(rig, group, links.dp, sizes[-1])
        for name in COLLECTIVES:
            for elements in sizes:
                seconds = messages.collective(name, elements)
                nbytes = 4 * elements
                moved = nbytes * bus_factor(name, group.size)
                labels: dict[str, Label] = {"scope": scope, "ranks": group.size, "bytes": nbytes}
                figures.append(figure(f"comm.{name}.time", labels, seconds))
                figures.append(rate(f"comm.{name}.algorithm_bandwidth", labels, nbytes, seconds))
                figures.append(rate(f"comm.{name}.bus_bandwidth", labels, moved, seconds))
                if name == "all_reduce" and elements == sizes[-1]:
                    figures.append(rate("comm.bus_bandwidth", labels, moved, seconds))
    return figures
