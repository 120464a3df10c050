"""The parts of a page, as data. Only the template turns their text into HTML, and it escapes all of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

from hpcopt.store.bench_tables import Table

# Paul Tol's colours, which stay apart for colour-blind readers.
COLOURS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#aa3377", "#66ccee", "#ee7733", "#009988", "#332288")
GREY = "#aab0b8"

_MEMORY = ("weights", "gradients", "optimizer", "strategy", "activations", "scratch", "communication")
_TIME = (
    "computing",
    "recompute",
    "update",
    "offload",
    "tensor parallel",
    "between stages",
    "between replicas",
)
_CATEGORIES = {
    **dict(zip(_MEMORY, COLOURS, strict=False)),
    **dict(zip((*_TIME, "pipeline bubble"), COLOURS, strict=False)),
    **dict.fromkeys(("runtime", "other", "median"), GREY),
    "measured peak": "#59636e",
}
"""Each has its colour in every panel of every report."""


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _colours_of(parts: Iterable[str]) -> dict[str, str]:
    """Parts that are no category, such as operations, get the colours that are left. Grey comes last."""
    ordered = sorted(dict.fromkeys(parts), key=lambda part: _CATEGORIES.get(part, COLOURS[0]) not in COLOURS)
    taken = {_CATEGORIES.get(part) for part in ordered}
    free = cycle([shade for shade in COLOURS if shade not in taken] or COLOURS)
    return {part: _CATEGORIES.get(part) or next(free) for part in ordered}


@dataclass(frozen=True)
class Bar:
    name: str
    total: str
    pieces: list[tuple[str, str, float]]
    """A title, a colour and a width in percent."""


@dataclass(frozen=True)
class Lane:
    name: str
    about: str
    spans: list[tuple[str, float, float]]
    """A colour, and a start and a width in percent."""
    marks: list[tuple[str, str, float]]
    """A title, a colour and a place in percent."""


@dataclass(frozen=True)
class Timeline:
    lanes: list[Lane]
    lane_pixels: int
    ticks: list[tuple[str, float]]
    axis: str


@dataclass(frozen=True)
class Panel:
    """Curves, which are its `svg`, bars or a timeline."""

    title: str
    legend: list[tuple[str, str, str]]
    """A name, a colour and a CSS border style."""
    caption: str
    svg: str = ""
    """Holds no text of the user's: names are in the legend."""
    bars: Sequence[Bar] = ()
    timeline: Timeline | None = None


@dataclass(frozen=True)
class Section:
    kind: str
    title: str
    subtitle: str = ""
    alerts: Sequence[str] = ()
    tiles: Sequence[tuple[str, str]] = ()
    overview: Sequence[Table | None] = ()
    panels: Sequence[Panel | None] = ()
    """None has nothing to show."""
    details: Sequence[Table] = ()
    notes: Sequence[str] = ()


def stacked_bars(
    title: str,
    rows: Sequence[tuple[str, Mapping[str, float]]],
    show: Callable[[float], str],
    caption: str = "",
    to_scale: bool = True,
) -> Panel | None:
    """Each row's parts, end to end. Unless `to_scale`, every bar fills the width."""
    rows = [(name, {part: size for part, size in parts.items() if size > 0}) for name, parts in rows]
    rows = [(name, parts) for name, parts in rows if parts]
    if not rows:
        return None
    colours = _colours_of(part for _, parts in rows for part in parts)
    longest, bars = max(sum(parts.values()) for _, parts in rows), []
    for name, parts in rows:
        total = sum(parts.values())
        full = longest if to_scale else total
        pieces = [
            (f"{part}: {show(parts[part])} ({parts[part] / total:.0%})", shade, 100 * parts[part] / full)
            for part, shade in colours.items()
            if part in parts
        ]
        bars.append(Bar(name, show(total), pieces))
    legend = [(part, shade, "block") for part, shade in colours.items() if len(colours) > 1]
    return Panel(title, legend, caption, bars=bars)
