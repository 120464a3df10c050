"""Every figure that a benchmark can hold, with its unit."""

import statistics
from collections.abc import Mapping, Sequence

from hpcopt.store.bench_file import Figure, Label

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
_SWEPT = {"time": "s", "algorithm_bandwidth": "B/s", "bus_bandwidth": "B/s"}
_RMA_ARRAYS = ("get_accumulate", "accumulate")

UNITS = {
    "compute.matmul": "FLOP/s",
    "compute.attention": "FLOP/s",
    "compute.memory_bandwidth": "B/s",
    "comm.latency": "s",
    "comm.bandwidth": "B/s",
    "comm.bus_bandwidth": "B/s",
    **{f"comm.{name}.{metric}": unit for name in COLLECTIVES for metric, unit in _SWEPT.items()},
    "comm.ping_pong.time": "s",
    "comm.ping_pong.bandwidth": "B/s",
    "comm.pairs.latency": "s",
    "comm.pairs.bandwidth": "B/s",
    **{f"rma.{name}.time": "s" for name in (*_RMA_ARRAYS, "fetch_and_op", "compare_and_swap")},
    **{f"rma.{name}.bandwidth": "B/s" for name in _RMA_ARRAYS},
    "io.checkpoint_write": "B/s",
    "io.plain_write": "B/s",
    "io.share_of_plain": "share",
    "io.checkpoint_read": "B/s",
    "train.tokens_per_s": "tokens/s",
    "train.mfu": "share",
    "train.comm_share": "share",
    "train.sent_bytes": "B",
    "train.efficiency": "share",
    "train.best_matmul": "FLOP/s",
}


def lower_is_better(name: str) -> bool:
    return UNITS[name] in ("s", "B") or name == "train.comm_share"


def figure(
    name: str, labels: Mapping[str, Label], samples: Sequence[float], value: float | None = None
) -> Figure:
    """Its value is the median, unless one is given."""
    quartiles = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else [samples[0]] * 3
    return Figure(
        name=name,
        labels=dict(labels),
        unit=UNITS[name],
        better="lower" if lower_is_better(name) else "higher",
        value=quartiles[1] if value is None else value,
        low=quartiles[0],
        high=quartiles[2],
        samples=len(samples),
    )


def rate(name: str, labels: Mapping[str, Label], amount: float, seconds: Sequence[float]) -> Figure:
    """Its value comes from the median time, so that it agrees with the figure for that."""
    return figure(name, labels, [amount / sample for sample in seconds], amount / statistics.median(seconds))
