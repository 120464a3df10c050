"""Curves as SVG."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axis import Axis as Ruler
from matplotlib.figure import Figure

from hpcopt.report.panels import Panel

MOST_POINTS = 500

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hpcopt",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": "#aab0b8",
    "axes.labelcolor": "#59636e",
    "grid.color": "#eaedf0",
    "xtick.color": "#59636e",
    "ytick.color": "#59636e",
}


def short_number(value: float) -> str:
    for scale, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= scale:
            return f"{value / scale:.4g}{letter}"
    return f"{value:.4g}"


def time_unit(longest: float) -> tuple[str, int]:
    """Its name and its seconds."""
    return ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 300 else ("seconds", 1)


@dataclass(frozen=True)
class Axis:
    title: str
    show: Callable[[float], str] = short_number
    log_base: int | None = None
    from_zero: bool = False
    whole: bool = False


@dataclass(frozen=True)
class Line:
    name: str
    """Empty for a line that belongs to another."""
    colour: str
    points: Sequence[tuple[float, float]]
    style: Literal["solid", "dashed", "dots", "marked"] = "solid"
    band: Sequence[tuple[float, float]] = ()
    """A low and a high value for each point."""


def thinned(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Means of neighbours, so that a long run makes a small file."""
    groups = np.array_split(np.array(points, float), min(len(points), MOST_POINTS))
    return [tuple(group.mean(axis=0).tolist()) for group in groups]


def _rule(ruler: Ruler, axis: Axis) -> None:
    ruler.set_label_text(axis.title)
    if axis.log_base:
        low, high = ruler.get_view_interval()
        # A span of less than a factor of the base may hold none of its powers.
        dense = axis.log_base == 10 and high < 100 * low
        ruler.set_major_locator(ticker.LogLocator(axis.log_base, (1, 2, 5) if dense else (1,), numticks=8))
        ruler.set_minor_locator(ticker.NullLocator())
    else:
        ruler.set_major_locator(ticker.MaxNLocator(6, integer=axis.whole, steps=[1, 2, 5, 10]))
    ruler.set_major_formatter(ticker.FuncFormatter(lambda value, _: axis.show(value)))


def _svg(lines: Sequence[Line], x: Axis, y: Axis) -> str:
    figure = Figure(figsize=(5.4, 3.0), layout="constrained")
    axes = figure.subplots()
    for line in lines:
        marked = line.style in ("dots", "marked") or len(line.points) == 1
        xs, ys = zip(*(line.points if line.band else thinned(line.points)), strict=True)
        dashes = {"dashed": "--", "dots": "none"}.get(line.style, "-")
        (drawn,) = axes.plot(
            xs, ys, color=line.colour, ls=dashes, lw=1.4, marker="o" if marked else "", ms=3.5
        )
        if line.style == "dots":  # They would vanish among the noisy lines of the same colours.
            drawn.set(zorder=3, markersize=5, markeredgecolor="black", markeredgewidth=0.7)
        if line.band:
            lows, highs = zip(*line.band, strict=True)
            axes.fill_between(xs, lows, highs, color=line.colour, alpha=0.15, lw=0)
    if x.log_base:
        axes.set_xscale("log", base=x.log_base)
    if y.log_base:
        axes.set_yscale("log", base=y.log_base)
    if y.from_zero:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    _rule(axes.xaxis, x)
    _rule(axes.yaxis, y)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def curves(title: str, lines: Sequence[Line], x: Axis, y: Axis, caption: str = "") -> Panel | None:
    def fits(value: float, axis: Axis) -> bool:
        return math.isfinite(value) and (value > 0 or not axis.log_base)

    lines = [line for line in lines if any(fits(a, x) and fits(b, y) for a, b in line.points)]
    if not lines:
        return None
    # The user's matplotlibrc must not change the page, nor call for LaTeX.
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        svg = _svg(lines, x, y)
    legend = [(n.name, n.colour, "dashed" if n.style == "dashed" else "solid") for n in lines if n.name]
    return Panel(title, legend, caption, svg)
