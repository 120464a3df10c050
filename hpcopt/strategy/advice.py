"""What a run tells its user about the strategy."""

from collections.abc import Iterator, Mapping
from typing import Any

from hpcopt.config.settings import Settings

_LEAST_PULL = 0.01
"""Below this share of the way in a period, the mean rule needs hundreds of periods to bring a replica back."""
_MOST_BARS = 12
_BAR_WIDTH = 30


def warnings_at_start(settings: Settings, replicas: int) -> Iterator[str]:
    pull = settings.learning_rate * settings.easgd_rho * settings.sync_every
    if settings.strategy == "easgd" and settings.easgd_rule == "mean" and replicas > 1 and pull < _LEAST_PULL:
        yield (
            f"--easgd-rule mean is too weak here to hold the replicas together: learning rate x rho x "
            f"sync-every is {pull:.2g}, and below {_LEAST_PULL} they drift apart and their mean trains badly. "
            "Use --easgd-rule paper, whose pull does not depend on the learning rate."
        )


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
    width = -(-len(counts) // _MOST_BARS)
    bars = {
        str(first) if width == 1 else f"{first}-{first + width - 1}": sum(counts[first : first + width])
        for first in range(0, len(counts), width)
    }
    tallest = max(1, *bars.values())
    for label, count in bars.items():
        yield f"  {label:>7} {'#' * -(-_BAR_WIDTH * count // tallest):<{_BAR_WIDTH}} {count:,}"
