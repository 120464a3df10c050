"""The results as text."""

import textwrap
from collections.abc import Iterator, Mapping

from benchmarks.gpu_check import speed
from benchmarks.gpu_check.results import Result

_NAME, _VERDICT, _WIDTH = 30, 9, 120
MFU_TARGET = 0.55
SPEED_TARGETS = (
    ("against the best PyTorch", speed.PLAIN, (speed.EAGER, speed.COMPILED), 1.2),
    ("LoRA against PEFT", speed.LORA, (speed.PEFT,), 2.0),
)


def _row(name: str, verdict: str, *texts: str) -> str:
    indent = _NAME + _VERDICT
    lines = [line for text in texts for line in textwrap.wrap(text, _WIDTH - indent)]
    return (f"{name:{_NAME}}{verdict:{_VERDICT}}" + f"\n{'':{indent}}".join(lines)).rstrip()


def result_row(result: Result) -> str:
    detail = f"{result.detail} ({result.seconds:.0f} s)".lstrip() if result.seconds else result.detail
    return _row(result.name, result.verdict, *result.faults, detail)


def _targets(results: Mapping[str, Result]) -> Iterator[str]:
    def figure(name: str, key: str = "tokens_per_s") -> float | None:
        return results[name].figures.get(key) if name in results else None

    if mfu := figure(speed.PLAIN, "mfu"):
        yield _row("MFU", f"{mfu:.1%}", f"target {MFU_TARGET:.0%}")
    for title, ours, peers, target in SPEED_TARGETS:
        rate, rates = figure(ours), {peer: figure(peer) for peer in peers}
        if rate and any(rates.values()):
            lacking = "".join(f"; without a figure for '{peer}'" for peer in peers if not rates[peer])
            yield _row(
                title, f"{rate / max(filter(None, rates.values())):.2f}x", f"target {target:g}x{lacking}"
            )


def _operations(results: Mapping[str, Result]) -> Iterator[str]:
    timed = {name: times for name, result in results.items() if (times := result.figures.get("operation_ms"))}
    if timed:
        yield " " * 24 + "".join(f"{name.removeprefix('speed, '):>24}" for name in timed)
    for operation in dict.fromkeys(operation for times in timed.values() for operation in times):
        cells = [(times.get(operation, 0), sum(times.values())) for times in timed.values()]
        yield f"  {operation:22}" + "".join(f"{ms:14.1f} ms{ms / total:7.1%}" for ms, total in cells)


def report(heading: str, results: Mapping[str, Result]) -> str:
    """The table comes last, since the end of an output is what gets read."""
    warnings = {text: name for name, result in reversed(results.items()) for text in result.warnings}
    sections = {
        "Warnings, each with the first check that met it": [f"{by}: {text}" for text, by in warnings.items()],
        "Operations in one step, timed on the GPU": list(_operations(results)),
        heading: [result_row(result) for result in results.values()],
        "Targets, which are set for the default shape on an H100": list(_targets(results)),
    }
    return "\n\n".join("\n".join([title, *lines]) for title, lines in sections.items() if lines) + "\n"
