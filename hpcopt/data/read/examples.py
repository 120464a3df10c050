"""What the readers make of a file, before it is tokenised."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcopt.errors import InputError

ROW_LIMIT = 16_000_000
"""Characters a row. The longest novels have about five million."""

Message = dict[str, Any]
REASONING = "reasoning_content"
UNTRAINED = "untrained spans"
"""A message's key for the stretches of its content that are no targets."""
WARNING = "Warning: "
MOST_LISTED = 24
Ids = NDArray[np.int32]


class Location(NamedTuple):
    """Where something stands in the user's files."""

    file: str
    number: int = 0
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}" if self.number else self.file

    def error(self, problem: str) -> InputError:
        return InputError(f"{self}: {problem}")

    def too_large(self) -> InputError:
        return self.error(
            f"the row has more than {ROW_LIMIT:,} characters, which is the limit. Look for a quote that "
            "is never closed, divide the row, or save long text as a .txt file, which may have any size."
        )


class DataRow(NamedTuple):
    place: Location
    value: Any


@dataclass(frozen=True)
class Text:
    """Every token is a target. A whole file comes in blocks, to be read once."""

    place: Location
    blocks: Iterable[str]
    context: str = ""
    """If this is a later slice of a long text, what comes right before it."""
    last: bool = True


@dataclass(frozen=True)
class Chat:
    """The assistant's messages are the targets."""

    place: Location
    messages: list[Message]
    tools: list[Any] | None = None
    plain: tuple[str, str] | None = None
    """The prompt and the answer for a model without a template, if the row can do without one."""
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template."""


@dataclass(frozen=True)
class Tokenised:
    place: Location
    ids: Ids
    labels: Ids | None


Single = Text | Chat | Tokenised


@dataclass(frozen=True)
class Preferred:
    """An answer that is marked good or bad lacks the other side."""

    place: Location
    chosen: Single | None
    rejected: Single | None


Example = Single | Preferred


@dataclass
class Tally:
    """Counts what the user should hear about, with the place where each thing first happened."""

    counts: dict[str, int] = field(default_factory=dict)
    first: dict[str, Location] = field(default_factory=dict)
    ignored: dict[str, list[str]] = field(default_factory=dict)
    """The names of the columns, message keys and template variables that nothing reads."""

    def add(self, what: str, place: Location, count: int = 1) -> None:
        self.counts[what] = self.counts.get(what, 0) + count
        self.first.setdefault(what, place)

    def warn(self, what: str, place: Location) -> None:
        self.add(WARNING + what, place)

    def ignore(self, what: str, name: str) -> None:
        names = self.ignored.setdefault(what, [])
        if name not in names and len(names) <= MOST_LISTED:
            names.append(name)

    def lines(self) -> list[str]:
        lines = [f"{what}: {count:,} (first: {self.first[what]})" for what, count in self.counts.items()]
        for what, names in self.ignored.items():
            listed = ", ".join(map(quoted, names[:MOST_LISTED]))
            more = " and more" if len(names) > MOST_LISTED else ""
            lines.append(f"{what} that are ignored: {listed}{more}")
        return lines


def quoted(value: object) -> str:
    """A user's value, short and printable."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):
        return "a value that is too large to print"
    return text if len(text) <= 60 else text[:57] + "..."
