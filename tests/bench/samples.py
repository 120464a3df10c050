"""Benchmarks that are made up, and a file of each format, which every later release must read."""

from pathlib import Path

from hpcopt.bench.catalogue import figure
from hpcopt.store.bench_file import Benchmark, Machine, write_benchmark

FORMAT_1 = Path(__file__).parents[1] / "released" / "earlier" / "benchmark.json"
FORMAT_2 = Path(__file__).parents[1] / "released" / "version-2" / "benchmark.json"
"""From the stand-in for CuPy, so its figures mean nothing."""


def benchmark(*figures, hosts=("a", "b"), description="CPU", precision="fp32", **rest):
    """Each figure is a name, its labels and its samples."""
    machine = Machine("cpu", description, precision, 1, list(hosts), list(range(len(hosts))), "MPI", "7", {})
    made = [figure(name, labels, samples) for name, labels, *samples in figures]
    return Benchmark(machine, "2026-01-01T00:00:00+00:00", made, **{"complete": True, **rest})


def written(path, *figures, **rest):
    write_benchmark(path, benchmark(*figures, **rest))
    return str(path)
