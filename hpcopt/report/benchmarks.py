"""The report's section on one benchmark."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from hpcopt.report.panels import GREY, Panel, Section, colour, stacked_bars
from hpcopt.report.plots import Axis, Line, curves
from hpcopt.store.bench_file import Benchmark, Figure
from hpcopt.store.bench_tables import describe_machine, format_label, format_quantity, tables
from hpcopt.strategy.choice import STRATEGIES

_SIZE = Axis("message size", lambda size: format_label("bytes", round(size)), log_base=2)
_SCOPES = {"within": "within a node", "between": "between nodes", "all": "over all ranks"}
_OPERATIONS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "ping_pong")
_WAYS = ("dp", "tp", "pp", "zero", *(name for name, kind in STRATEGIES.items() if not kind.lockstep))
_MOST_BARS = 8


def _shown(unit: str) -> Callable[[float], str]:
    return partial(format_quantity, unit=unit)


def benchmark_section(name: str, benchmark: Benchmark) -> Section:
    machine = benchmark.machine
    hosts, unnamed = ", ".join(machine.hosts[:8]), len(machine.hosts[8:])
    return Section(
        kind="Benchmark",
        title=name,
        subtitle=f"{describe_machine(machine)}. {benchmark.started}",
        alerts=([] if benchmark.complete else ["The job did not finish."]) + benchmark.findings,
        tiles=list(_tiles(benchmark)),
        panels=[
            *(panel for scope in _SCOPES for panel in _sweeps(benchmark, scope)),
            *(_scaling(benchmark, scaling) for scaling in ("strong", "weak")),
            _slowest(benchmark.select("compute.matmul"), "Matmul rate by rank"),
            _slowest(benchmark.select("compute.memory_bandwidth"), "Memory bandwidth by rank"),
            _slowest(benchmark.select("comm.pairs.bandwidth"), "Bandwidth to other nodes by host"),
            _disk(benchmark),
        ],
        details=tables(benchmark.figures),
        notes=[
            *benchmark.notes,
            f"Hosts: {hosts} and {unnamed:,} more" if unnamed else f"Hosts: {hosts}",
            "Versions: " + ", ".join(f"{part} {version}" for part, version in machine.versions.items()),
        ],
    )


def _tiles(benchmark: Benchmark) -> Iterator[tuple[str, str]]:
    wanted = {
        "matmul a rank": benchmark.select("compute.matmul"),
        "memory a rank": benchmark.select("compute.memory_bandwidth"),
        **{
            f"{what} {place}": benchmark.select(f"comm.{metric}", scope=scope)
            for scope, place in list(_SCOPES.items())[:2]
            for metric, what in (("latency", "latency"), ("bus_bandwidth", "all-reduce"))
        },
        "checkpoint write": benchmark.select("io.checkpoint_write"),
        "MFU on one rank": benchmark.select("train.mfu", ranks=1),
    }
    for title, figures in wanted.items():
        if figures:
            yield title, format_quantity(statistics.median(f.value for f in figures), figures[0].unit)


def _line(name: str, shade: str, figures: Sequence[Figure], x: str) -> Line:
    placed = [(at, figure) for figure in figures if isinstance(at := figure.labels.get(x), int) and at]
    placed.sort(key=lambda item: item[0])
    points = [(at, figure.value) for at, figure in placed]
    return Line(name, shade, points, "marked", [(figure.low, figure.high) for _, figure in placed])


def _sweeps(benchmark: Benchmark, scope: str) -> Iterator[Panel | None]:
    for title, metric, y in (
        ("Bus bandwidth", "bus_bandwidth", Axis("", _shown("B/s"), from_zero=True)),
        ("Time", "time", Axis("", _shown("s"), log_base=10)),
    ):
        lines = []
        for index, operation in enumerate(_OPERATIONS):
            own = metric.removeprefix("bus_") if operation == "ping_pong" else metric
            figures = benchmark.select(f"comm.{operation}.{own}", scope=scope)
            lines.append(_line(operation.replace("_", "-"), colour(index), figures, "bytes"))
        yield curves(f"{title} {_SCOPES[scope]}", lines, _SIZE, y, "Bands lie between the quartiles.")


def _way(figure: Figure) -> str:
    strategy = str(figure.labels.get("strategy"))
    return strategy if strategy in _WAYS else str(figure.labels.get("layout"))


def _scaling(benchmark: Benchmark, scaling: str) -> Panel | None:
    figures = benchmark.select("train.tokens_per_s", scaling=scaling)
    alone, several = ([f for f in figures if f.has({"ranks": 1}) == one] for one in (True, False))
    lines = [
        _line(way, colour(index), alone + own, "ranks")
        for index, way in enumerate(_WAYS)
        if (own := [figure for figure in several if _way(figure) == way])
    ]
    counts = sorted({ranks for line in lines for ranks, _ in line.points})
    ideal = [Line("ideal", GREY, [(n, n * figure.value) for n in counts], "dashed") for figure in alone[:1]]
    y = Axis("tokens/s", log_base=10) if counts and counts[-1] > 8 else Axis("tokens/s", from_zero=True)
    x = Axis("ranks", log_base=2 if y.log_base else None, whole=True)
    caption = "The batch stays the same." if scaling == "strong" else "The batch grows with the ranks."
    return curves(f"{scaling.capitalize()} scaling", ideal + lines, x, y, caption)


def _slowest(figures: Sequence[Figure], title: str) -> Panel | None:
    if len(figures) < 2:
        return None
    ordered, rows = sorted(figures, key=lambda figure: figure.value), []
    for figure in ordered[:_MOST_BARS]:
        rank = f"rank {figure.labels['rank']} on " if "rank" in figure.labels else ""
        rows.append((f"{rank}{figure.labels.get('host', '')}", {"measured": figure.value}))
    caption = ""
    if len(figures) > _MOST_BARS:
        rows.append(("median", {"median": statistics.median(figure.value for figure in figures)}))
        caption = f"The slowest {_MOST_BARS} of {len(figures):,}."
    return stacked_bars(title, rows, _shown(figures[0].unit), caption)


def _disk(benchmark: Benchmark) -> Panel | None:
    rows = [
        (title.format(figure.labels.get("cache")), {"measured": figure.value})
        for name, title in (
            ("plain_write", "plain write"),
            ("checkpoint_write", "checkpoint write"),
            ("checkpoint_read", "checkpoint read, {} cache"),
        )
        for figure in benchmark.select(f"io.{name}")
    ]
    return stacked_bars("Disk", rows, _shown("B/s"), "All ranks together; writes are flushed.")
