"""The tests of `hpcopt bench` on real ranks, at small sizes, and with faults put in."""

import copy
import time
from contextlib import ExitStack
from unittest import mock

import pytest

from hpcopt.bench.catalogue import UNITS
from hpcopt.bench.options import SIZES, BenchSizes, Options
from hpcopt.bench.rig import Rig
from hpcopt.bench.suite import measure
from hpcopt.comm.group import Group
from hpcopt.config.settings import Settings
from hpcopt.errors import HpcoptError, InputError

SMALL = BenchSizes(64, 4 << 20, 32, seq_len=16, hidden=32, heads=4, layers=2, vocab=64)


def _measure(world, options, *faults):
    """A fault is a function of the world that returns a patch. Returns the benchmark after each test."""
    stages = []
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(SIZES, cpu=SMALL))
        for fault in faults:
            stack.enter_context(fault(world))
        measure(options, world, lambda so_far: stages.append(copy.deepcopy(so_far)))
    return stages


@pytest.fixture
def bench(cluster, tmp_path):
    def run(ranks, tests, *faults, precision="fp32", **values):
        values = {"min_bytes": 4, "max_bytes": 100, "iters": 2, "steps": 2, "dir": str(tmp_path), **values}
        options = Options(
            Settings.of(device="cpu", threads=1, precision=precision), tuple(tests.split()), **values
        )
        # Buckets of 1,000 elements, so that the larger messages take several.
        env = {"HPCOPT_CHUNK_ELEMENTS": "1000"} if tests == "comm" else {}
        return cluster.run(ranks, _measure, options, *faults, env=env)[0]

    return run


def _after(owner, name, then, applies=True):
    """Patches a method so that `then` gets its arguments after it ran."""
    original = getattr(owner, name)

    def patched(*args, **named):
        result = original(*args, **named)
        if applies:
            then(*args, **named)
        return result

    return mock.patch.object(owner, name, patched)


def _in_rig(change):
    return _after(Rig, "__init__", lambda rig, *_: change(rig))


def _in_transports(name, then, applies):
    original = Rig.connected

    def connected(rig, group):
        stack = ExitStack()
        made = stack.enter_context(original(rig, group))
        stack.enter_context(_after(made.dp, name, then, applies))
        return mock.MagicMock(__enter__=lambda _: made, __exit__=lambda _, *error: stack.__exit__(*error))

    return mock.patch.object(Rig, "connected", connected)


@pytest.mark.long
def test_all_tests_give_every_figure_as_each_ends(bench, tmp_path):
    stages = bench(2, "compute comm rma io train")
    assert [stage.figures[-1].test for stage in stages] == ["compute", "comm", "rma", "io", "train"]
    assert [stage.complete for stage in stages] == [False] * 4 + [True]
    found = stages[-1]
    assert {figure.name for figure in found.figures} == {name for name in UNITS if "pairs" not in name}
    assert len({figure.title for figure in found.figures}) == len(found.figures)
    assert not list(tmp_path.iterdir())
    assert found.link("within") and all(
        figure.value > 0 for figure in found.figures if figure.unit != "share"
    )
    ways = {(f.labels["layout"], f.labels["strategy"]) for f in found.select("train.mfu", scaling="weak")}
    assert ways == {
        ("dp", "easgd"),
        ("dp", "diloco"),
        ("dp", "async"),
        *((way, "sync") for way in ("dp", "tp", "pp", "zero")),
    }
    sync, easgd = (
        found.typical("train.sent_bytes", scaling="weak", layout="dp", strategy=name, ranks=2)
        for name in ("sync", "easgd")
    )
    assert 0 < easgd <= sync / 2
    one, two = (found.typical("train.tokens_per_s", scaling="strong", layout="dp", ranks=n) for n in (1, 2))
    assert found.typical("train.efficiency", scaling="strong", layout="dp", ranks=2) == pytest.approx(
        two / one / 2
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_one_rank_in_low_precision_says_what_it_left_out(bench, precision):
    found = bench(1, "compute comm rma", precision=precision)[-1]
    assert found.machine.precision == precision and {figure.test for figure in found.figures} == {"compute"}
    assert [note.split(":")[0] for note in found.notes if "left out" in note] == ["comm", "rma"]


def test_bandwidths_follow_nccl_tests(bench):
    found = bench(3, "comm", min_bytes=8, max_bytes=10_000)[-1]
    sizes = [figure.labels["bytes"] for figure in found.select("comm.all_reduce.time")]
    assert sizes == [8, 32, 128, 512, 2048, 8192, 10_000]
    for name, factor in (
        ("all_reduce", 4 / 3),
        ("reduce_scatter", 2 / 3),
        ("all_gather", 2 / 3),
        ("all_to_all", 2 / 3),
    ):
        seconds, algorithm, bus = (
            found.typical(f"comm.{name}.{metric}", bytes=10_000, ranks=3)
            for metric in ("time", "algorithm_bandwidth", "bus_bandwidth")
        )
        assert (algorithm, bus) == pytest.approx((10_000 / seconds, factor * 10_000 / seconds))
    assert found.typical("comm.bus_bandwidth") == found.typical("comm.all_reduce.bus_bandwidth", bytes=10_000)


def _a_node_each(world):
    return mock.patch.object(Group, "split_by_node", lambda group: group.split(group.rank))


def _slow_link(world):
    return _in_transports("exchange", lambda *_, **__: time.sleep(0.02), world.rank == 2)


@pytest.mark.long
def test_pairs_name_the_host_whose_messages_are_delayed(bench):
    found = bench(3, "", _a_node_each, _slow_link, pairs=True, iters=3)[-1]
    hosts = found.machine.hosts
    assert len(set(hosts)) == 3
    assert any(finding.startswith(f"Slow host {hosts[2]}:") for finding in found.findings)
    assert found.select("comm.pairs.latency", node=2)[0].low >= 0.01


def _slow_matmul(world):
    return _in_rig(
        lambda rig: _after(rig.backend.ops, "matmul", lambda *_: time.sleep(0.05), world.rank == 1).start()
    )


def test_compute_names_the_rank_that_is_delayed(bench):
    findings = bench(2, "compute", _slow_matmul)[-1].findings
    assert [finding.split(" on ")[0] for finding in findings if "matmul" in finding] == ["Slow rank 1"]


def _spoil(array):
    array.reshape(-1)[-1] += 100


class Wrong:
    """Spoils one element of what an operation or a collective gives on rank 1."""

    def __init__(self, name, argument):
        self.name, self.argument = name, argument

    def _spoil(self, *args):
        if (array := args[self.argument]) is not None:
            _spoil(array)

    def __call__(self, world):
        if self.name in ("matmul", "attention_backward", "combine"):
            return _in_rig(
                lambda rig: _after(rig.backend.ops, self.name, self._spoil, world.rank == 1).start()
            )
        return _in_transports(self.name, self._spoil, world.rank == 1)


def _wrong_window(world):
    from hpcopt.comm.window import Window

    return _after(Window, "read", lambda _, owner, start, out: _spoil(out))


def _wrong_restore(world):
    from hpcopt.store import restoring

    def spoil(engine, checkpoint):
        if checkpoint.path.name == "checkpoint.h5":
            engine.memory.arrays["trained"][...] += 1

    return _after(restoring, "restore", spoil)


def _wrong_replicas(world):
    from hpcopt.engine.engine import Engine

    def spoil(engine, *_):
        if engine.ranks.world.size > 1:
            engine.memory.arrays["trained"][...] *= 1.5

    return _after(Engine, "step", spoil)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("test", "fault", "message"),
    [
        ("compute", Wrong("matmul", 2), "A matmul gave a wrong answer on rank 1 on "),
        ("compute", Wrong("attention_backward", 2), "Attention gave a wrong answer on rank 1"),
        ("compute", Wrong("combine", 0), "memory gave a wrong answer on rank 1"),
        ("comm", Wrong("all_reduce", 0), "all_reduce of 100 bytes gave a wrong answer on rank 1"),
        ("comm", Wrong("reduce_scatter", 0), "reduce_scatter of 100 bytes gave a wrong answer on rank 1"),
        ("comm", Wrong("all_gather", 0), "all_gather of 100 bytes gave a wrong answer on rank 1"),
        ("comm", Wrong("exchange", 1), "A message of 4 bytes gave a wrong answer"),
        ("rma", _wrong_window, "Get_accumulate of 100 bytes gave a wrong answer"),
        ("io", _wrong_restore, "round trip gave a wrong answer"),
        ("train", _wrong_replicas, "Training .* gave a wrong answer"),
    ],
)
def test_a_wrong_answer_ends_the_benchmark_on_all_ranks(bench, tmp_path, test, fault, message):
    with pytest.raises(HpcoptError, match=message):
        bench(2, test, fault, min_bytes=100)
    assert not list(tmp_path.iterdir())


def test_a_missing_folder_is_refused_before_anything_is_measured(bench, tmp_path):
    with pytest.raises(InputError, match="Cannot write to --dir"):
        bench(2, "compute io", Wrong("matmul", 2), dir=str(tmp_path / "missing"))


def _cpu_seconds_while_another_works(world):
    with mock.patch.dict(SIZES, cpu=SMALL):
        rig = Rig(world, Options(Settings.of(threads=1, device="cpu")))
    before = time.thread_time()
    rig.on_ranks([0], lambda _: time.sleep(0.6))
    return time.thread_time() - before


def test_idle_ranks_sleep(cluster):
    assert cluster.run(2, _cpu_seconds_while_another_works)[1] < 0.3
