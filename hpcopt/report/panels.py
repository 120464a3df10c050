"""The parts of a page, as data. Only the template turns their text into HTML, and it escapes all of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hpcopt.store.bench_tables import Table

# Paul Tol's colours, which stay apart for colour-blind readers.
COLOURS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#aa3377", "#66ccee", "#ee7733", "#009988", "#332288")
GREY = "#aab0b8"


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


@dataclass(frozen=True)
class Curves:
    title: str
    svg: str
    """Holds no text of the user's: names are in the legend."""
    legend: list[tuple[str, str, str]]
    """A name, a colour and a CSS border style."""
    caption: str = ""


@dataclass(frozen=True)
class BarSegment:
    title: str
    colour: str
    percent: float


@dataclass(frozen=True)
class Bar:
    name: str
    total: str
    pieces: list[BarSegment]


@dataclass(frozen=True)
class Bars:
    title: str
    bars: list[Bar]
    legend: list[tuple[str, str, str]]
    caption: str = ""


@dataclass(frozen=True)
class Section:
    kind: str
    title: str
    subtitle: str = ""
    alerts: Sequence[str] = ()
    tiles: Sequence[tuple[str, str]] = ()
    overview: Table | None = None
    panels: Sequence[Curves | Bars | None] = ()
    """None has nothing to show."""
    details: Sequence[Table] = ()
    notes: Sequence[str] = ()


def stacked_bars(
    title: str,
    rows: Sequence[tuple[str, Mapping[str, float]]],
    show: Callable[[float], str],
    caption: str = "",
    grey: str = "",
    to_scale: bool = True,
) -> Bars | None:
    """Each row's parts, end to end. Unless `to_scale`, every bar fills the width."""
    rows = [(name, {part: size for part, size in parts.items() if size > 0}) for name, parts in rows]
    rows = [(name, parts) for name, parts in rows if parts]
    if not rows:
        return None
    names = list(dict.fromkeys(part for _, parts in rows for part in parts))
    colours = {part: colour(index) for index, part in enumerate(part for part in names if part != grey)}
    colours |= {grey: GREY} if grey in names else {}
    longest, bars = max(sum(parts.values()) for _, parts in rows), []
    for name, parts in rows:
        total = sum(parts.values())
        pieces = [
            BarSegment(
                f"{part}: {show(parts[part])} ({parts[part] / total:.0%})",
                shade,
                100 * parts[part] / (longest if to_scale else total),
            )
            for part, shade in colours.items()
            if part in parts
        ]
        bars.append(Bar(name, show(total), pieces))
    legend = [(part, shade, "block") for part, shade in colours.items() if len(colours) > 1]
    return Bars(title, bars, legend, caption)
