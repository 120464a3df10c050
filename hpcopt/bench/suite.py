"""Runs the tests that were asked for, and hands the results over as each one ends."""

from collections.abc import Callable
from contextlib import ExitStack

from hpcopt.bench.comm import measure_comm
from hpcopt.bench.compute import measure_compute
from hpcopt.bench.io import measure_io
from hpcopt.bench.options import Options
from hpcopt.bench.pairs import measure_pairs
from hpcopt.bench.rig import Rig
from hpcopt.bench.rma import measure_rma
from hpcopt.bench.scaling import measure_scaling
from hpcopt.bench.workload import open_workload
from hpcopt.comm.group import Group
from hpcopt.store.bench_file import Benchmark


def measure(options: Options, world: Group, after_test: Callable[[Benchmark], object]) -> Benchmark:
    """Collective. Every rank calls `after_test` with the results so far."""
    rig = Rig(world, options)
    asked = {*options.tests, "pairs"} if options.pairs else set(options.tests)
    tests = {"compute": measure_compute, "comm": measure_comm, "pairs": measure_pairs, "rma": measure_rma}
    with ExitStack() as stack:
        if asked & {"io", "train"}:
            workload = stack.enter_context(open_workload(rig))
            tests["io"] = lambda rig: measure_io(rig, workload)
            tests["train"] = lambda rig: measure_scaling(rig, workload)
        chosen = [name for name in tests if name in asked]
        for name in chosen:
            tests[name](rig)
            rig.benchmark.complete = name == chosen[-1]
            after_test(rig.benchmark)
    rig.world.free()
    rig.node.free()
    return rig.benchmark
