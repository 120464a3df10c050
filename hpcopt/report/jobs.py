"""A pool's jobs over time."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from matplotlib.ticker import MaxNLocator

from hpcopt.report.job_history import Drop, JobHistory, Slice
from hpcopt.report.panels import COLOURS, Lane, Panel, Timeline
from hpcopt.report.plots import short_number, time_unit
from hpcopt.store.bench_tables import Table, format_quantity
from hpcopt.system.console import format_seconds

_WORK = {"on time": "#7fa6cc", "partly late": "#e6dc9c", "mostly late": COLOURS[3]}
_CAUSES = ("#cc3311", "#1f2328", COLOURS[4], COLOURS[2])
"""The last is for all the rarer ones, if there are more."""
_WHOLE_POOL = "the whole pool"
_PIXELS, _NAME_PIXELS = 900, 12
"""The height that the rows aim at, and that which a name needs."""


def _causes(drops: Sequence[Drop]) -> Iterator[tuple[str, str, list[Drop]]]:
    """The legend's words for each, its colour, and its drops."""
    by_cause: dict[str, list[Drop]] = {}
    for drop in drops:
        # Silences of different lengths are one cause.
        by_cause.setdefault(re.sub(r"\d[\d,]*", "N", drop.why), []).append(drop)
    groups = sorted(by_cause.items(), key=lambda pair: -len(pair[1]))
    if len(groups) > len(_CAUSES):
        rare = len(_CAUSES) - 1
        groups[rare:] = [("other causes", [drop for _, group in groups[rare:] for drop in group])]
    for (cause, group), colour in zip(groups, _CAUSES, strict=False):
        why = group[0].why if len({drop.why for drop in group}) == 1 else cause
        yield f"{sum(drop.batches for drop in group):,} dropped: {textwrap.shorten(why, 160)}", colour, group


def _stretches(job: str, slices: Sequence[Slice]) -> Iterator[tuple[str, float, float]]:
    def kind(piece: Slice) -> str:
        steps, late = piece.steps[job], piece.late[job]
        return list(_WORK)[(late > 0) + (2 * late > steps)] if steps else ""

    for name, group in groupby(slices, kind):
        if name and (pieces := list(group)):
            yield name, pieces[0].start, pieces[-1].end


def _job_rows(history: JobHistory) -> dict[str, list[str]]:
    steps, late, dropped = Counter[str](), Counter[str](), Counter[str]()
    for piece in history.slices():
        steps.update(piece.steps)
        late.update(piece.late)
    for drop in history.drops:
        dropped[drop.job] += drop.batches
    return {
        job: [
            job or _WHOLE_POOL,
            *(f"{counts[job]:,}" for counts in (steps, late, dropped)),
            format_quantity(seconds / steps[job], "s") if steps[job] else "",
        ]
        for job, seconds in history.jobs.items()
    }


def jobs_panel(name: str, history: JobHistory) -> Panel | None:
    if history.seconds <= 0:
        return None
    slices, rows, percent = history.slices(), _job_rows(history), 100 / history.seconds
    height = min(18, max(3, _PIXELS // len(rows)))
    every, lanes, kinds = math.ceil(_NAME_PIXELS / height), {}, set()
    for number, (job, row) in enumerate(rows.items()):
        stretches = list(_stretches(job, slices))
        kinds |= {kind for kind, _, _ in stretches}
        spans = [(_WORK[kind], start * percent, (end - start) * percent) for kind, start, end in stretches]
        about = "{}: steps {}, late {}, dropped {}".format(*row)
        lanes[job] = Lane("" if number % every else row[0], about, spans, [])
    legend = [(kind, colour, "block") for kind, colour in _WORK.items() if kind in kinds]
    for words, colour, drops in _causes(history.drops):
        legend.append((words, colour, "mark"))
        for drop in drops:
            about = f"{rows[drop.job][0]}: dropped {drop.batches:,}: {drop.why}"
            lanes[drop.job].marks.append((about, colour, drop.seconds * percent))
    unit, scale = time_unit(history.seconds)
    values = MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(0, end := history.seconds / scale)
    ticks = [(short_number(value), 100 * value / end) for value in values if value <= end]
    caption = (
        "A bar spans the rounds that took a job's steps; late ones were still used. A mark is where the pool "
        "dropped batches, to train them again. Time in which the pool rested is left out."
    )
    if every > 1:
        caption += f" One row in {every} is named: point at any for its job, or see All figures."
    timeline = Timeline(list(lanes.values()), height, ticks, f"{unit} of training")
    return Panel(f"Jobs of {name} over time", legend, caption, timeline=timeline)


def job_tables(name: str, history: JobHistory) -> Iterator[Table]:
    if rows := list(_job_rows(history).values()):
        yield Table(f"Jobs of {name}", ["job", "steps", "late", "dropped", "mean step"], rows)
    if rows := [
        [d.job or _WHOLE_POOL, format_seconds(d.seconds), f"{d.batches:,}", d.why] for d in history.drops
    ]:
        yield Table(f"Dropped work of {name}", ["job", "at", "batches", "cause"], rows)
