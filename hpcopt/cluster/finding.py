"""What a check reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "problem"]
    """Training works in spite of a warning, though maybe slowly."""
    text: str
    remedy: str | None = None
