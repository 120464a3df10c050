"""The report's section on runs, which share every plot."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any, TypeVar

from hpcopt.config.groups.base import flag
from hpcopt.config.layers import applying
from hpcopt.config.settings import OPTIONS
from hpcopt.layout.buffers import counted, format_bytes
from hpcopt.report.inputs import Run, reporting_misfits
from hpcopt.report.jobs import job_tables, jobs_panel
from hpcopt.report.panels import Panel, Section, colour, stacked_bars
from hpcopt.report.plots import Axis, Line, curves, time_unit
from hpcopt.store.bench_tables import Table, format_quantity
from hpcopt.store.pool_inspection import state_of
from hpcopt.store.run_folder import METRICS
from hpcopt.system.console import learns_by_reward

T = TypeVar("T")
Runs = Mapping[str, Run]
BarRow = tuple[str, dict[str, float]]

show_seconds = partial(format_quantity, unit="s")

_STEP = Axis("step", whole=True)
_NAMED_OPERATIONS = 5
_OTHER = "other"
_BOOKKEEPING = ("output_dir", "resume", "plan", "pool")


def describe_layout(layout: Mapping[str, int]) -> str:
    split = [name for name in ("tp", "cp", "pp", "dp", "ep") if layout.get(name, 1) > 1]
    return " x ".join(f"{name} {layout[name]}" for name in split) or "1 rank"


def overview_table(rows: list[dict[str, str]]) -> Table:
    return Table("", list(rows[0]), [list(map(str, row.values())) for row in rows])


def _from_each(runs: Runs, pick: Callable[[str, Run], Iterator[T]]) -> list[T]:
    found: list[T] = []
    for name, run in runs.items():
        with reporting_misfits(f"The summary of {name}"):
            found += pick(name, run)
    return found


def runs_section(runs: Runs) -> Section:
    longest = max((run.last["seconds"] for run in runs.values() if run.steps), default=0)
    unit, scale = time_unit(longest)
    return Section(
        kind="Training",
        title=next(iter(runs)) if len(runs) == 1 else f"{len(runs)} runs",
        alerts=_from_each(runs, _alerts),
        overview=[overview_table(_from_each(runs, _overview)), differences(runs)],
        panels=[
            *_learning(runs, "tokens", "tokens", Axis("tokens")),
            *_learning(runs, "time", "seconds", Axis(f"{unit} of training"), scale),
            _by_step(
                runs, "Answer length", "completion_tokens", "tokens", "eval_completion_tokens", "held out"
            ),
            *(jobs_panel(name, run.history) for name, run in runs.items()),
            _by_step(runs, "Learning rate", "learning_rate", ""),
            _by_step(runs, "Gradient norm", "grad_norm", "before clipping"),
            _step_time(runs),
            _memory(runs),
            _by_step(runs, "Speed", "tokens_per_s", "tokens/s"),
            _by_step(
                runs, "Staleness", "staleness_mean", "pushes since the pull", "staleness_max", "the most"
            ),
            _staleness_counts(runs),
            _by_step(
                runs, "Spread", "spread", "distance from the centre", "centre_moved", "the centre's move"
            ),
        ],
        details=[
            *_from_each(runs, _profile_table),
            *(table for name, run in runs.items() for table in job_tables(name, run.history)),
        ],
    )


def _alerts(name: str, run: Run) -> Iterator[str]:
    if run.summary.get("status") == "failed":
        yield f"{name} failed. {run.summary.get('error', '')}".strip()
    if run.ledger_fault:
        yield f"{name}: {run.ledger_fault}"
    if run.bad_lines:
        yield f"{name}: damaged lines of {METRICS} left out: {run.bad_lines:,} (first: line {run.first_bad_line:,})"


def _overview(name: str, run: Run) -> Iterator[dict[str, str]]:
    summary, last = run.summary, run.last
    row = {"run": name, "status": state_of(run.ledger) if run.ledger else summary.get("status", "unfinished")}
    row |= dict.fromkeys(("model", "method", "layout", "strategy"), "")
    settings = {}
    # A run that failed may have had no time to describe itself.
    if summary and (summary["status"] != "failed" or {"settings", "layout"} <= summary.keys()):
        settings, row["layout"] = summary["settings"], describe_layout(summary["layout"])
    if run.is_pool:  # Each job has its own layout.
        row["layout"] = f"pool of {counted(len(run.history.jobs.keys() - {''}), 'job')}"
        settings = run.settings.values({"model", "method", "strategy"}) if run.settings else settings
    if settings:
        row["model"] = PurePath(settings["model"]).name
        row |= {key: settings[key] for key in ("method", "strategy")}
    totals = run.ledger.last.totals if run.ledger and run.ledger.rounds else summary
    row["steps"] = f"{last.get('step', 0):,}"
    row["tokens/s"] = f"{last['tokens'] / last['seconds']:,.0f}" if last.get("seconds") else ""
    row["sent"] = format_bytes(totals["sent_bytes"]) if totals.get("sent_bytes") else ""
    figure, named = ("reward", "reward ") if learns_by_reward(last) else ("loss", "")
    for title, key in (("loss", figure), ("held out", f"eval_{figure}")):
        row[title] = f"{named}{last[key]:.4f}" if key in last else ""
    loss, step = run.best or (0.0, 0)
    yield row | {"best": f"{named}{0.0 - loss if named else loss:.4f} at step {step:,}" if run.best else ""}


def _show_setting(name: str, value: Any) -> str:
    if value is None or value == ():
        return OPTIONS[name].default_text or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    values = value if isinstance(value, tuple) else [value]
    return " ".join(f"{each:.6g}" if isinstance(each, float) else str(each) for each in values)


def _in_effect(name: str, run: Run) -> Iterator[tuple[str, dict[str, str]]]:
    """The run's settings, without those that its method, optimizer or strategy ignores."""
    if settings := run.settings:
        used = applying(settings, settings.entries.keys() - _BOOKKEEPING)
        yield name, {setting: _show_setting(setting, settings.entries[setting].value) for setting in used}


def differences(runs: Runs) -> Table | None:
    """A setting that only some runs use is shown if a user gave it."""
    values, rows = dict(_from_each(runs, _in_effect)), []
    given = {setting for run in runs.values() if run.settings for setting in run.settings.given}
    for setting in OPTIONS:
        cells = [own.get(setting, "") for own in values.values()]
        if len(set(cells) if setting in given else set(cells) - {""}) > 1:
            rows.append([flag(setting), *cells])
    return Table("Settings that differ", ["", *values], rows) if rows else None


_OBJECTIVES = {
    "dpo": "DPO",
    "kto": "KTO",
    "grpo": "GRPO",
    "distill": "Distillation",
    "on-policy": "On-policy distillation",
}


def _learning(runs: Runs, against: str, key: str, x: Axis, scale: float = 1) -> Iterator[Panel | None]:
    """A panel for each objective, since their losses mean different things."""
    by_figure: dict[tuple[str, str], list[Line]] = {}
    for index, (name, run) in enumerate(runs.items()):
        kind: str = run.settings.objective if run.settings else "sft"
        kind = "on-policy" if run.settings and run.settings.on_policy else kind
        shown = [] if learns_by_reward(run.last) else [("loss", kind)]
        shown += [("reward", "sft")] if {"reward", "eval_reward"} & run.last.keys() else []
        for figure, objective in shown:
            trained, held_out = (
                [(a / scale, b) for a, b in run.points(key, y)] for y in (figure, f"eval_{figure}")
            )
            lines = by_figure.setdefault((figure, objective), [])
            lines += [Line(name, colour(index), trained), Line("", colour(index), held_out, "dots")]
    for (figure, objective), lines in by_figure.items():
        title = figure.capitalize() if objective == "sft" else f"{_OBJECTIVES[objective]} {figure}"
        caption = f"Dots are held-out {figure}." if any(line.points for line in lines[1::2]) else ""
        yield curves(f"{title} against {against}", lines, x, Axis(figure), caption)


def _by_step(runs: Runs, title: str, key: str, y: str, second: str = "", meaning: str = "") -> Panel | None:
    lines = []
    for index, (name, run) in enumerate(runs.items()):
        lines.append(Line(name, colour(index), run.points("step", key)))
        lines.append(Line("", colour(index), run.points("step", second), "dashed"))
    return curves(title, lines, _STEP, Axis(y, from_zero=True), f"Dashed is {meaning}." if second else "")


def _staleness_counts(runs: Runs) -> Panel | None:
    def line(name: str, run: Run) -> Iterator[Line]:
        counts = run.summary.get("strategy", {}).get("staleness_histogram", [])
        points = [(float(staleness), float(count)) for staleness, count in enumerate(counts)]
        yield Line(name, colour(list(runs).index(name)), points, "marked")

    x, y = Axis("staleness", whole=True), Axis("pushes", from_zero=True, whole=True)
    return curves("Pushes by staleness", _from_each(runs, line), x, y)


def _time_parts(name: str, run: Run) -> Iterator[BarRow]:
    parts: dict[str, float] = {}
    for row in run.summary.get("profile", {}).get("rows", []):
        part = str(row["name"]).removesuffix("_backward") if row["kind"] == "operation" else str(row["kind"])
        parts[part] = parts.get(part, 0.0) + row["seconds"]
    if not parts and run.steps and not run.is_pool:  # A pool's steps overlap.
        talking = run.comm_seconds / run.steps
        parts = {"computing": run.last["seconds"] / run.steps - talking, "communication": talking}
    yield name, parts


def _step_time(runs: Runs) -> Panel | None:
    rows, shares = _from_each(runs, _time_parts), Counter[str]()
    kept = ("computing", "communication", _OTHER)
    for _, parts in rows:
        shares.update(
            {part: s / sum(parts.values()) for part, s in parts.items() if s > 0 and part not in kept}
        )
    named = [*(part for part, _ in shares.most_common(_NAMED_OPERATIONS)), *kept]
    merged = []
    for name, parts in rows:
        rest = sum(seconds for part, seconds in parts.items() if part not in named[:-1])
        merged.append((name, {part: parts.get(part, 0) for part in named} | {_OTHER: rest}))
    caption = "The mean step."
    if any("computing" in parts for _, parts in rows):
        caption += " Training with --profile splits computing by operation."
    return stacked_bars("Where a step's time goes", merged, show_seconds, caption, to_scale=False)


def _memory_rows(name: str, run: Run) -> Iterator[BarRow]:
    if ranks := run.summary.get("ranks"):
        fullest = max(ranks, key=lambda rank: rank["peak_bytes"])
        buffers = {str(part): float(size) for part, size in fullest["bytes"].items()}
        name += "'s last job" * run.is_pool
        yield f"{name}, planned", buffers | {"runtime": fullest["planned_bytes"] - sum(buffers.values())}
        yield f"{name}, measured", {"measured peak": float(fullest["peak_bytes"])}


def _memory(runs: Runs) -> Panel | None:
    rows = _from_each(runs, _memory_rows)
    return stacked_bars("Memory, planned and measured", rows, format_bytes, "The fullest rank.")


def _profile_table(name: str, run: Run) -> Iterator[Table]:
    profile: dict[str, Any] = run.summary.get("profile", {})
    if profile.get("step_s"):
        rows = [
            [
                str(row["name"]),
                f"{row['calls']:,.0f}" if row["calls"] else "",
                show_seconds(row["seconds"]),
                f"{row['seconds'] / profile['step_s']:.1%}",
                show_seconds(row["slowest_rank_seconds"]),
            ]
            for row in profile["rows"]
        ]
        yield Table(f"A step of {name}", ["operation", "calls", "time", "share", "slowest rank"], rows)
