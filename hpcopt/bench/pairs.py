"""Finds slow hosts: disjoint pairs of nodes play ping-pong at once, and then change partners."""

import random
import statistics
from collections.abc import Iterator, Mapping, Sequence

from hpcopt.bench.catalogue import figure
from hpcopt.bench.comm import Messages
from hpcopt.bench.rig import Rig
from hpcopt.comm.group import Group
from hpcopt.store.bench_file import Label
from hpcopt.store.bench_tables import format_quantity

MOST_ROUNDS = 8
# Healthy hosts differ this much in latency by the switches between them.
_SLOW_LATENCY = 2.0


def rounds(nodes: int) -> Iterator[list[tuple[int, int]]]:
    """A round-robin tournament, in which one of an odd number of nodes rests."""
    seats = list(range(nodes + nodes % 2))
    # Neighbours in the job share a switch; in a large job each node should meet strangers as well.
    random.Random(0).shuffle(seats)
    for _ in range(min(MOST_ROUNDS, len(seats) - 1)):
        facing = ((seats[index], seats[-1 - index]) for index in range(len(seats) // 2))
        yield [(min(pair), max(pair)) for pair in facing if nodes not in pair]
        seats.insert(1, seats.pop())


def measure_pairs(rig: Rig) -> None:
    leaders, hosts = rig.leaders, rig.benchmark.machine.hosts
    if len(hosts) < 3:
        rig.note("comm: --pairs needs three nodes or more to tell which end of a slow link is at fault.")
    if len(hosts) < 2:
        return
    elements = rig.options.max_bytes // 4

    def play(pair: Group) -> tuple[float, float]:
        with rig.connected(pair) as links:
            messages = Messages(rig, pair, links.dp, elements)
            small, large = (statistics.median(messages.ping_pong(size)) for size in (1, elements))
        return small, 4 * elements / large

    latencies, bandwidths = ({host: list[float]() for host in hosts} for _ in range(2))
    for pairs in rounds(len(hosts)):
        results = rig.on_teams([[leaders[node] for node in pair] for pair in pairs], play)
        for pair, (latency, bandwidth) in zip(pairs, results, strict=True):
            for node in pair:
                latencies[hosts[node]].append(latency)
                bandwidths[hosts[node]].append(bandwidth)
    for node, host in enumerate(hosts):
        labels: dict[str, Label] = {"node": node, "host": host, "bytes": 4 * elements}
        rig.add([figure("comm.pairs.bandwidth", labels, bandwidths[host])])
        rig.add([figure("comm.pairs.latency", labels, latencies[host])])
    rig.benchmark.findings += slow_hosts(latencies, bandwidths, rig.options.outlier_tolerance)


def slow_hosts(
    latencies: Mapping[str, Sequence[float]], bandwidths: Mapping[str, Sequence[float]], tolerance: float
) -> Iterator[str]:
    """A host is judged by its best partner: a healthy one is slow only with those that are slow with all."""
    usual_latency = statistics.median_low(map(min, latencies.values()))
    usual_bandwidth = statistics.median_high(map(max, bandwidths.values()))
    for host in latencies:
        latency, bandwidth = min(latencies[host]), max(bandwidths[host])
        if latency > _SLOW_LATENCY * usual_latency or bandwidth < (1 - tolerance) * usual_bandwidth:
            yield (
                f"Slow host {host}: at best {format_quantity(bandwidth, 'B/s')} and "
                f"{format_quantity(latency, 's')} with {len(latencies[host])} partners; the median host has "
                f"{format_quantity(usual_bandwidth, 'B/s')} and {format_quantity(usual_latency, 's')}."
            )
