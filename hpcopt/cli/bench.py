"""`hpcopt bench`."""

import argparse
import math
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from hpcopt.bench.compare import change_table, compare, differences
from hpcopt.bench.csv_file import FIRST_COLUMNS, write_csv
from hpcopt.bench.expect import Limit, parse_bytes, read_limits
from hpcopt.bench.options import TESTS, Options
from hpcopt.cli.flags import flag_adder
from hpcopt.cli.under_mpi import ending_together
from hpcopt.config.groups.base import flag
from hpcopt.config.rules import check_settings
from hpcopt.config.settings import Settings
from hpcopt.config.values import refuse_empty, suggestion
from hpcopt.errors import EXIT_DONE, EXIT_FAILURE, InputError
from hpcopt.store.bench_file import KIND, Benchmark, as_json, read_benchmark, write_benchmark
from hpcopt.store.bench_tables import describe_machine, tables
from hpcopt.store.text_file import check_output

_SETTINGS = ("device", "precision", "threads", "model", "seq_len")
_USED_BY = {
    **dict.fromkeys(("min_bytes", "max_bytes"), ("comm", "rma")),
    **dict.fromkeys(("dir", "model", "seq_len"), ("io", "train")),
    **dict.fromkeys(("output", "csv", "json", "device", "precision", "threads"), TESTS),
    "iters": TESTS,
    "pairs": ("comm",),
    "outlier_tolerance": ("compute", "comm"),
    "steps": ("train",),
    "tolerance": ("compare",),
}
_TOLERANCE = 0.1


def _size(text: str) -> int:
    size = parse_bytes(text)
    if size is None or not 4 <= size <= 1 << 40:
        raise argparse.ArgumentTypeError(
            f"give a size from 4 bytes to 1 TiB, like 4096 or 64MiB, not {text!r}"
        )
    return size


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number above 0, not {text!r}")
    return int(text)


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share < 1:
        raise argparse.ArgumentTypeError(f"give a share below 1, like 0.1 or 10%, not {text!r}")
    return share


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        f"[mpirun -n N] hpcopt bench {{{','.join(TESTS)},all}}... [flags]\n"
        "       hpcopt bench compare OLD.json NEW.json [--tolerance SHARE] [--expect FILE]"
    )
    add = flag_adder(parser)
    add("words TEST", "what to measure, or compare and two files", nargs="+")
    add = flag_adder(parser.add_argument_group("results"))
    add("--output FILE.json", "rewritten as each test ends")
    add("--csv FILE.csv", "the same figures, one a row")
    add("--json", "print the JSON in place of the tables", action="store_true")
    add("--expect FILE.toml", "exit with 1 if a figure is past one of this file's limits")
    add("--tolerance SHARE", "compare: how much worse is a regression (default: 0.1)", type=_share)
    add = flag_adder(parser.add_argument_group("measuring"))
    add("--min-bytes SIZE", "comm, rma: the smallest message (default: 16)", type=_size)
    add("--max-bytes SIZE", "comm, rma: the largest message (default: 64MiB)", type=_size)
    add("--iters N", "samples of each figure (default: 7 to 31; 3 for io)", type=_count)
    add("--pairs", "comm: rotate through pairs of nodes; name slow hosts", action="store_true")
    add("--outlier-tolerance SHARE", "how far below the median is slow (default: 0.2)", type=_share)
    add("--dir DIR", "io, train: a folder that all nodes share (default: the current one)")
    add("--model", "io, train: a preset, folder or config.json; weights are random (default: built in)")
    add("--seq-len N", "io, train: tokens a sequence (default: 128; 2048 on a GPU)", type=_count)
    add("--steps N", "train: timed steps of each run (default: 5)", type=_count)
    add = flag_adder(parser.add_argument_group("device, as in train"))
    add("--device", "where each rank computes", choices=("auto", "cpu", "cuda"))
    add("--precision", "type of weights and activations", choices=("fp32", "bf16", "fp16"))
    add("--threads N", "CPU threads a rank (default: its share of the cores)", type=_count)


def run(args: argparse.Namespace) -> int:
    tests = _tests(args.words)
    for name, value in vars(args).items():
        refuse_empty(name, value)
        is_given = value is not None and value is not False
        if is_given and name in _USED_BY and not set(tests) & set(_USED_BY[name]):
            raise InputError(f"{flag(name)} is only for `bench {'|'.join(_USED_BY[name])}`. Drop it.")
    return _compare(args) if tests == ("compare",) else _measure(args, _options(args, tests))


def _tests(words: list[str]) -> tuple[str, ...]:
    if words[0] == "compare":
        if len(words) != 3:
            raise InputError("compare takes two files. Write `hpcopt bench compare OLD.json NEW.json`.")
        return ("compare",)
    known = (*TESTS, "all")
    for word in words:
        if word not in known:
            hint = suggestion(word, (*known, "compare"))
            raise InputError(f"There is no test {word!r}.{hint} Name some of {', '.join(known)}.")
    return tuple(test for test in TESTS if test in words or "all" in words)


def _options(args: argparse.Namespace, tests: tuple[str, ...]) -> Options:
    given = {name: value for name, value in vars(args).items() if value is not None}
    settings = Settings.of(**{name: given[name] for name in _SETTINGS if name in given})
    check_settings(settings)
    if args.max_bytes:
        given.setdefault("min_bytes", min(Options.min_bytes, args.max_bytes))
    given.setdefault("max_bytes", max(Options.max_bytes, args.min_bytes or 0))
    options = Options(
        settings, tests, **{k: v for k, v in given.items() if k in Options.__dataclass_fields__}
    )
    if options.min_bytes > options.max_bytes:
        raise InputError(
            f"--min-bytes {options.min_bytes} is above --max-bytes {options.max_bytes}. Swap them."
        )
    return options


def _say(lines: Iterable[str]) -> None:
    """Names of hosts and files may hold letters that the locale lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _limits(args: argparse.Namespace) -> list[Limit]:
    return read_limits(Path(args.expect)) if args.expect else []


def _breaches(limits: list[Limit], tests: Collection[str], benchmark: Benchmark) -> list[str]:
    """One file of limits serves jobs that run only some of the tests."""
    applying = [limit for limit in limits if limit.name.partition(".")[0] in tests]
    breaches = [breach for limit in applying for breach in limit.breaches(benchmark)]
    if limits:
        verdict = "not met" if breaches else "met"
        idle = len(limits) - len(applying)
        left = f"; {idle} are for tests that did not run" if idle else ""
        print(
            *breaches, f"Expectations {verdict} ({len(applying)} checked{left}).", sep="\n", file=sys.stderr
        )
    return breaches


def _compare(args: argparse.Namespace) -> int:
    paths, limits = [Path(word) for word in args.words[1:]], _limits(args)
    old, new = map(read_benchmark, paths)
    tolerance = _TOLERANCE if args.tolerance is None else args.tolerance
    shared, missing = compare(old, new)
    if not shared:
        raise InputError(
            f"{paths[0]} and {paths[1]} share no figure. Run the same tests with the same flags."
        )
    if changed := differences(old, new):
        _say([f"The machines differ: {'; '.join(changed)}", ""])
    better = [change for change in shared if change.exceeds(tolerance) and change.loss < 0]
    worse = [change for change in shared if change.exceeds(tolerance) and change.loss > 0]
    for title, changes in (("Better", better), ("Worse", worse)):
        if changes:
            _say([*change_table(title, changes).lines(), ""])
    if missing:
        _say([f"{paths[1]} lacks {len(missing)} of the figures, such as {missing[0].title}."])
    if not new.complete:
        _say([f"{paths[1]} is from a job that did not finish."])
    _say([f"Of {len(shared)} figures, {len(worse)} are worse by more than {tolerance:.0%}."])
    breaches = _breaches(limits, [*new.tests, *(figure.test for figure in new.figures)], new)
    return EXIT_FAILURE if worse or breaches or not new.complete else EXIT_DONE


class _Results:
    """Rank 0 checks where they will go before anything is measured, and then shows and writes what is new."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self.limits = args, _limits(args)
        self._figures = self._notes = 0
        if args.output and args.csv and os.path.realpath(args.output) == os.path.realpath(args.csv):
            raise InputError("--output and --csv name the same file. Give each its own.")
        for name, mark in (("output", KIND), ("csv", ",".join(FIRST_COLUMNS))):
            if getattr(args, name):
                check_output(Path(getattr(args, name)), flag(name), mark)

    def update(self, benchmark: Benchmark) -> None:
        if self._args.output:
            write_benchmark(Path(self._args.output), benchmark)
        if self._args.csv:
            write_csv(Path(self._args.csv), benchmark)
        if not self._args.json:
            self._show(benchmark)
        elif benchmark.complete:
            print(as_json(benchmark), end="", flush=True)

    def _show(self, benchmark: Benchmark) -> None:
        if not self._figures + self._notes:
            _say([describe_machine(benchmark.machine)])
        for table in tables(benchmark.figures[self._figures :]):
            _say(["", *table.lines()])
        for note in benchmark.notes[self._notes :]:
            _say([note])
        self._figures, self._notes = len(benchmark.figures), len(benchmark.notes)
        if benchmark.complete and benchmark.findings:
            _say(["", *benchmark.findings])


def _measure(args: argparse.Namespace, options: Options) -> int:
    with ending_together() as world:
        from hpcopt.bench.suite import measure

        results = world.once(lambda: _Results(args))
        benchmark = measure(options, world, lambda so_far: world.once(lambda: results.update(so_far)))
        missed = world.once(lambda: bool(_breaches(results.limits, options.tests, benchmark)))
    return EXIT_FAILURE if missed else EXIT_DONE
