"""The report's section on plans."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import PurePath

from hpcopt.layout.buffers import format_bytes
from hpcopt.report.inputs import reporting_misfits
from hpcopt.report.panels import Section, stacked_bars
from hpcopt.report.runs import BarRow, describe_layout, overview_table, show_seconds
from hpcopt.store.plan_file import StoredPlan

_TIMES = {
    "compute": "computing",
    "tp": "tensor parallel",
    "cp": "context parallel",
    "ep": "expert parallel",
    "pp": "between stages",
    "dp": "between replicas",
    "bubble": "pipeline bubble",
}
_MOST_STAGES = 8


def plans_section(plans: Mapping[str, StoredPlan]) -> Section:
    overview, memory, times, commands = [], list[BarRow](), list[BarRow](), []
    for name, plan in plans.items():
        with reporting_misfits(name):
            overview.append(_overview(name, plan))
            memory += _memory(name, plan)
            parts = ((key.removesuffix("_s"), float(s)) for key, s in plan.figures.get("time", {}).items())
            times.append((name, {_TIMES.get(key, key): seconds for key, seconds in parts}))
            commands += [f"{name}: {plan.figures['command']}"] if plan.figures.get("command") else []
    return Section(
        kind="Plan",
        title=next(iter(plans)) if len(plans) == 1 else f"{len(plans)} plans",
        subtitle="Predictions, not measurements.",
        overview=[overview_table(overview)],
        panels=[
            stacked_bars("Planned memory", memory, format_bytes, "The fullest rank of each stage."),
            stacked_bars("Predicted time of a step", times, show_seconds, to_scale=False),
        ],
        notes=commands,
    )


def _overview(name: str, plan: StoredPlan) -> dict[str, str]:
    figures, hardware = plan.figures, plan.hardware
    device = hardware["gpu"] or ("GPU" if hardware["gpus_per_node"] else "CPU rank")
    return {
        "plan": name,
        "model": PurePath(plan.settings.model).name,
        "method": plan.settings.method,
        "hardware": f"{plan.grid.size:,} x {device}",
        "layout": describe_layout(asdict(plan.grid)),
        "fits": {True: "yes", False: "no", None: ""}[figures.get("fits")],
        "peak a rank": format_bytes(figures["peak_bytes"]) if figures.get("peak_bytes") else "",
        "step": show_seconds(figures["step_s"]) if figures.get("step_s") else "",
        "tokens/s": f"{figures['tokens_per_s']:,.0f}" if figures.get("tokens_per_s") else "",
    }


def _memory(name: str, plan: StoredPlan) -> Iterator[BarRow]:
    stages = plan.figures.get("stages", [])
    if not stages:
        yield name, {"buffers": max(totals["device"] for totals in plan.totals)}
    # The ends of a long pipeline hold the most activations and the head.
    half = _MOST_STAGES // 2
    for stage in stages[:half] + stages[half:][-half:]:
        first, stop = stage["layers"]
        title = f"{name}, layers {first}-{stop - 1}" if len(stages) > 1 else name
        yield title, {str(part): float(size) for part, size in stage["bytes"].items()}
