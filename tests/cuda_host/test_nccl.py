"""How many calls NCCL gets, and what it does to memory."""

import sys
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest

from hpcopt.backend.cuda import nccl
from hpcopt.backend.cuda.backend import CudaBackend
from hpcopt.backend.reference import ReferenceOps
from hpcopt.comm.group import Group
from hpcopt.comm.ranks import Ranks
from hpcopt.comm.sum_groups import SumGroups
from hpcopt.config.settings import Settings
from hpcopt.engine.declare import declare
from hpcopt.engine.device import check_free_memory, start_backend
from hpcopt.engine.memory import Memory
from hpcopt.engine.sizing import make_job
from hpcopt.engine.transports import connect
from hpcopt.layout.buffers import FP32
from hpcopt.layout.job import RankSpec
from hpcopt.optim.gradient_sum import ShardedSum
from hpcopt.store.hf.source import find_model


def part_of(model, ranks, rank, **values):
    job = make_job(find_model(model).spec, Settings.of(model=model, device="cuda", **values), ranks)
    return RankSpec(job, job.grid.position(rank))


@pytest.mark.parametrize("replicas", [48, 64, 504])
def test_zero_makes_two_calls_a_bucket(replicas):
    part, backend = part_of("qwen3-4b", replicas, 5, zero=True), CudaBackend(0)
    with mock.patch("cupy.cuda.nccl.NcclCommunicator"), mock.patch.object(nccl.NcclTransport, "_check"):
        transport = nccl.NcclTransport(backend, 5, replicas, lambda value: value)
    piece = backend.allocate(4 * part.split().largest_bucket).view(FP32)
    flat = SimpleNamespace(open=lambda span, *_: nullcontext(piece[: span.size]))
    summing = ShardedSum(mock.Mock(gradients=flat, low=flat), part.buckets, SumGroups(transport))
    summing.finish(lambda _: None)
    summing.after_update()
    calls = Counter(name for name, *_ in transport._comm.method_calls)
    fewest = -(-part.table.size("trained") // 2**26)
    assert calls.total() == 2 * len(part.buckets) <= 2 * (fewest + 1)
    assert calls["allReduce"] <= 2, "only the last bucket may be uneven"


def _start_and_close():
    import card

    world, warnings = Group.world(), []
    part = part_of("tiny", 4, world.rank, tp=2, zero=True, seq_len=32, precision="fp32")
    ranks, backend = Ranks.arrange(world, world, part.job.grid), CudaBackend(world.rank)
    memory = Memory(part.job, declare(part), backend)
    start_backend(backend, part, memory, world, world, warnings.append)
    kept = [memory.arrays[b.name] for b in memory.buffers.values() if b.category in ("weights", "gradients")]
    for array in kept:
        array.fill(3)
    check_free_memory(backend, part, memory, world, warnings.append)
    assert not warnings
    transports = connect(ranks, backend, part.job.settings, memory.arrays)
    check_free_memory(backend, part, memory, world, warnings.append)
    assert len(warnings) == 1 and "lack of memory" in warnings[0]
    assert kept and all((backend.to_host(array) == 3).all() for array in kept)
    assert transports.carriers == {"tp": "NCCL", "gradients": "NCCL"}
    transports.close()
    assert sum(what == "nccl" and call[0] == "destroy" for what, call in card.journal) == 2
    sys.stdout.write("passed\n")


def test_memory_is_judged_with_what_nccl_takes_and_communicators_are_destroyed():
    from tests.cuda_host import rig

    # One kind of call in the tp group and five among the replicas leave under 256 MiB of 2 GiB.
    words = "-m", "mpi4py", "-m", "tests.cuda_host.test_nccl", "_start_and_close"
    assert (
        rig.python(*words, ranks=4, env=rig.environment(gpus=4, bytes=2**31, nccl_bytes=310 << 20)).count(
            "passed"
        )
        == 4
    )


def _carriers():
    world, windows = Group.world(), "MPI windows through pinned host memory"
    backend = CudaBackend(world.rank)
    backend.ops = ReferenceOps(sys.modules["cupy"])
    for values, carriers, description in [
        ({"strategy": "async"}, {"centre": "MPI windows"}, windows),
        (
            {"strategy": "async", "tp": 2},
            {"tp": "NCCL", "centre": "MPI windows"},
            f"NCCL; the centre in {windows}",
        ),
        ({"strategy": "diloco", "pp": 2}, {"pipeline": "NCCL", "centre": "NCCL"}, "NCCL"),
        ({"transport": "mpi"}, {"gradients": "MPI"}, "MPI through pinned host memory (--transport mpi)"),
    ]:
        part = part_of("tiny", 4, world.rank, seq_len=8, **values)
        arrays = Memory(part.job, declare(part), backend).arrays
        transports = connect(Ranks.arrange(world, world, part.job.grid), backend, part.job.settings, arrays)
        assert (transports.carriers, transports.description) == (carriers, description)
        assert isinstance(transports.dp, nccl.NcclTransport) == (carriers.get("centre") == "NCCL")
        transports.close()
    sys.stdout.write("passed\n")


def test_the_summary_names_what_carries_what():
    from tests.cuda_host import rig

    words = "-m", "mpi4py", "-m", "tests.cuda_host.test_nccl", "_carriers"
    assert rig.python(*words, ranks=4, env=rig.environment(gpus=4)).count("passed") == 4


if __name__ == "__main__":
    globals()[sys.argv[1]]()
