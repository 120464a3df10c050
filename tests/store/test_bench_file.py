import json
import os
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcopt.errors import InputError
from hpcopt.store.bench_file import FORMAT_VERSION, Link, read_benchmark, write_benchmark
from hpcopt.store.bench_tables import MOST_ROWS, format_quantity, tables
from hpcopt.store.text_file import check_output, replace_text
from tests.bench.samples import FORMAT_1, FORMAT_2, benchmark


def test_the_first_format_calibrates_a_plan():
    found = read_benchmark(FORMAT_1)
    names = ("compute.matmul", "compute.memory_bandwidth", "io.checkpoint_write", "io.checkpoint_read")
    assert [found.typical(name) for name in names] == [5e10, 8e9, 1e9, None]
    assert found.link("between") == Link(latency=2e-6, bandwidth=2e10, bus_bandwidth=1e10)
    assert (found.link("within"), found.machine.threads, found.machine.gpu) == (None, 4, None)


@pytest.mark.parametrize(("version", "card"), [(1, ("NVIDIA H100 80GB HBM3", 159 << 29)), (2, (None, None))])
def test_only_the_first_format_names_its_gpu_in_the_description(tmp_path, version, card):
    def on_gpu(content):
        content["format_version"] = version
        content["machine"] |= {"device": "cuda", "description": "GPU 3, NVIDIA H100 80GB HBM3 with 79.5 GiB"}

    machine = read_benchmark(_changed(tmp_path, on_gpu)).machine
    assert (machine.gpu, machine.gpu_bytes) == card


def test_the_second_format_names_its_gpu():
    machine = read_benchmark(FORMAT_2).machine
    assert (machine.gpu, machine.gpu_bytes) == ("Stand-in GPU", 2**31)


def test_what_is_written_is_read_back(tmp_path):
    original = replace(read_benchmark(FORMAT_1), findings=['é "x"\n'], complete=False)
    write_benchmark(tmp_path / "b.json", original)
    assert read_benchmark(tmp_path / "b.json") == original
    assert os.listdir(tmp_path) == ["b.json"]  # noqa: PTH208


def _changed(folder, change, encoding="utf-8"):
    content = json.loads(FORMAT_1.read_text())
    change(content)
    (folder / "b.json").write_text(json.dumps(content), encoding=encoding)
    return folder / "b.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_from_a_later_release_are_passed_over(tmp_path, encoding):
    def add(content):
        content["power"] = content["machine"]["racks"] = content["figures"][0]["histogram"] = [1]

    assert read_benchmark(_changed(tmp_path, add, encoding)) == read_benchmark(FORMAT_1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(format_version=FORMAT_VERSION + 1), "Upgrade hpcopt"),
        (lambda c: c.update(kind="other"), "holds no benchmark"),
        (lambda c: c["figures"][1].update(value=float("nan")), r"figures\[1\].value is NaN"),
        (lambda c: c["figures"][1].update(value=-1), r"figures\[1\].value is -1"),
        (lambda c: c["figures"][0].update(value="fast"), r'figures\[0\].value is "fast"'),
        (lambda c: c["machine"].pop("precision"), "machine.precision is missing"),
        (lambda c: c["machine"].update(hosts=["a"]), "a rank without a host"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read_benchmark(_changed(tmp_path, change))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), st.sampled_from([None, True, 0, -1, 1e300, "", "\ud800", [], [[]], {}, {"a": []}]))
def test_any_one_changed_value_is_refused_or_usable(tmp_path_factory, data, value):
    def change(content):
        while True:
            key = data.draw(
                st.sampled_from(list(content) if isinstance(content, dict) else range(len(content)))
            )
            if not (isinstance(content[key], dict | list) and content[key]) or data.draw(st.booleans()):
                content[key] = value
                return
            content = content[key]

    path = _changed(tmp_path_factory.getbasetemp(), change)
    try:
        found = read_benchmark(path)
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert found.machine.threads > 0 and found.link("within") is None
        assert all(line.encode() for table in tables(found.figures) for line in list(table.lines())[1:])


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (989e12, "FLOP/s", "989 TFLOP/s"),
        (999.7e6, "B/s", "1 GB/s"),
        (2.346e-6, "s", "2.35 us"),
        (1e-3, "s", "1 ms"),
        (4321, "s", "4320 s"),
        (0, "B/s", "0 B/s"),
        (0.8765, "share", "87.6%"),
    ],
)
def test_quantities(value, unit, text):
    assert format_quantity(value, unit) == text


def test_a_table_of_many_ranks_keeps_the_slowest():
    figures = [("compute.matmul", {"rank": n, "host": f"n{n}"}, 1e9 * (200 - n)) for n in range(100)]
    (table,) = tables(benchmark(*figures).figures)
    assert len(table.rows) == MOST_ROWS
    assert table.rows[0][:3] == ["99", "n99", "101 GFLOP/s"]


def test_an_output_replaces_only_its_own_kind(tmp_path):
    path = tmp_path / "out"
    path.write_text("my thesis")
    with pytest.raises(InputError, match="another kind of file"):
        check_output(path, "--output", "a result")
    check_output(path, "--output", "thesis")
    for bad in (tmp_path, tmp_path / "missing" / "out"):
        with pytest.raises(InputError, match="Cannot write --output"):
            check_output(bad, "--output", "a result")


def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("target")
    replace_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "new"
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    replace_text(tmp_path / "pipe", "new")
    assert os.read(reader, 9) == b"new" and (tmp_path / "pipe").is_fifo()
    os.close(reader)
