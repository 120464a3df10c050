"""Lengths of time as users and Slurm write them."""

import re

from hpcopt.errors import InputError

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WITH_UNITS = re.compile(r"(\d+(?:\.\d+)?)([dhms])")
_WITH_DAYS = re.compile(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+)")


def seconds_of(text: str) -> float | None:
    """Reads 90m, 1h30m, 0, and Slurm's M:S, H:M:S and D-H:M:S. A bare number could mean either, so is None."""
    text = text.strip().lower()
    if len(text) > 40:
        return None
    if text == "0":
        return 0.0
    if text and not _WITH_UNITS.sub("", text):
        return sum(float(count) * _UNITS[unit] for count, unit in _WITH_UNITS.findall(text))
    if match := _WITH_DAYS.fullmatch(text) or _CLOCK.fullmatch(text):
        fields = zip(reversed(match.groups("0")), reversed(_UNITS.values()), strict=False)
        return float(sum(int(count) * unit for count, unit in fields))
    return None


def read_seconds(text: str, flag: str) -> float:
    seconds = seconds_of(text)
    if seconds is None:
        raise InputError(
            f"{flag} {text!r} is not a time. Write it like 45s, 90m, 2h, 12:00:00 or 1-12:00:00."
        )
    return seconds
