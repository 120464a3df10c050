"""`hpcopt bench all` on the stand-in. Its figures mean nothing there, but every answer is checked."""

import sys

import pytest

from hpcopt.bench.catalogue import UNITS
from hpcopt.bench.options import SIZES, BenchSizes
from hpcopt.cli.main import main
from hpcopt.store.bench_file import read_benchmark


@pytest.mark.parametrize(("tests", "gpus", "transport"), [("all", 2, "NCCL"), ("comm", 1, "pinned")])
def test_every_answer_is_right(tmp_path, tests, gpus, transport):
    from tests.cuda_host import rig

    words = [tests, "--device", "cuda", "--iters", "1", "--min-bytes", "4K", "--max-bytes", "4K"]
    words += ["--steps", "1", "--dir", tmp_path] if tests == "all" else []
    words += ["--output", tmp_path / "b.json"]
    rig.python("-m", "tests.cuda_host.test_bench", *words, ranks=2, env=rig.environment(gpus=gpus))
    found = read_benchmark(tmp_path / "b.json")
    assert (found.machine.device, found.machine.precision) == ("cuda", "bf16")
    assert transport in found.machine.transport
    expected = {name for name in UNITS if "pairs" not in name and (tests == "all" or name.startswith(tests))}
    assert {figure.name for figure in found.figures} == expected


if __name__ == "__main__":
    SIZES["cuda"] = BenchSizes(64, 4 << 20, 32, seq_len=8, hidden=64, heads=4, layers=2, vocab=64)
    sys.exit(main(["bench", *sys.argv[1:]]))
