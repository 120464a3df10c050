"""What a run tells its user about the strategy."""

from collections.abc import Iterator, Mapping
from typing import Any

from hpcopt.config.groups.base import flag
from hpcopt.config.settings import Settings
from hpcopt.integers import ceil_div
from hpcopt.strategy.choice import strategy_of

_MOST_BARS = 12
_BAR_WIDTH = 30


SLOW_LINK_CHOICES: list[tuple[dict[str, Any], float]] = [
    ({"strategy": "easgd", "compress": "int4"}, 0.017),
    ({"strategy": "easgd", "compress": "int4", "overlap": 1}, 0.036),
    ({"strategy": "easgd", "compress": "topk", "overlap": 1}, 0.036),
]
"""Settings for a slow link, each with its held-out loss above sync's in docs/performance.md. The least first.

int4 with overlap has no such figure, and borrows that of topk, which sends less.
"""
SLOW_LINK_FLAGS = " ".join(f"{flag(name)} {value}" for name, value in SLOW_LINK_CHOICES[0][0].items())


def describe_strategy(settings: Settings, replicas: int) -> str:
    if settings.pool:
        return "one job of a pool" + (
            "" if settings.compress == "none" else f", which exchanges {settings.compress}"
        )
    if strategy_of(settings).lockstep:
        return settings.strategy
    every, delay, size = settings.sync_every, settings.overlap, settings.group_size
    parts = {
        f"{settings.strategy} every {every} step{'s' * (every > 1)}": True,
        f"by the {settings.easgd_rule} rule": settings.strategy == "easgd",
        f"as {settings.compress}": settings.compress != "none",
        f"behind {delay} step{'s' * (delay > 1)}": delay,
        f"between {replicas // size} group{'s' * (replicas > size)} of {size}": size > 1,
    }
    return ", ".join(text for text, applies in parts.items() if applies)


def warnings_about(totals: Mapping[str, Any]) -> Iterator[str]:
    """`totals` is what `Strategy.totals` returned."""
    for number, replica in enumerate(totals.get("replicas", ())):
        if replica["dropped"] > replica["pushes"]:
            yield (
                f"Most of replica {number}'s work was lost: {replica['dropped']:,} of its "
                f"{replica['dropped'] + replica['pushes']:,} pushes were dropped as too stale. "
                "Raise --max-staleness, or leave its node out."
            )


def describe_totals(totals: Mapping[str, Any]) -> Iterator[str]:
    if "staleness_histogram" not in totals:
        return
    counts, replicas = totals["staleness_histogram"], totals["replicas"]
    yield (
        f"Staleness of {sum(counts):,} applied pushes: mean {totals['staleness_mean']:.2f}, "
        f"maximum {totals['staleness_max']}"
    )
    yield from _histogram(counts)
    yield f"Steps by replica: {' '.join(str(replica['steps']) for replica in replicas)}"
    if any(replica["dropped"] for replica in replicas):
        yield f"Dropped pushes by replica: {' '.join(str(replica['dropped']) for replica in replicas)}"


def _histogram(counts: list[int]) -> Iterator[str]:
    width = ceil_div(len(counts), _MOST_BARS)
    bars = {
        str(first) if width == 1 else f"{first}-{first + width - 1}": sum(counts[first : first + width])
        for first in range(0, len(counts), width)
    }
    tallest = max(1, *bars.values())
    for label, count in bars.items():
        yield f"  {label:>7} {'#' * -(-_BAR_WIDTH * count // tallest):<{_BAR_WIDTH}} {count:,}"
