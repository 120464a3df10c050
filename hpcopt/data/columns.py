"""Tells from a row's column names what kind of example it holds."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hpcopt.config.settings import DataConfig
from hpcopt.data.examples import Location, quoted
from hpcopt.errors import InputError

SEPARATORS = re.compile(r"[\s_\-\ufeff]+")
REMEMBERED_HEADERS = 256

Spellings = dict[str, tuple[str, ...]]
"""The column names that can fill each role."""


@dataclass(frozen=True)
class Schema:
    kind: str
    required: Spellings
    optional: Spellings = field(default_factory=dict)


SYSTEM: Spellings = {"system": ("system", "system_prompt")}

# Data sets often carry a `text` that was made from their other columns, so that comes last.
SCHEMAS = (
    Schema("ids", {"ids": ("input_ids",)}, {"labels": ("labels",), "mask": ("attention_mask",)}),
    Schema(
        "chat", {"messages": ("messages", "conversations", "conversation")}, {"tools": ("tools",), **SYSTEM}
    ),
    Schema("pair", {"prompt": ("prompt",), "answer": ("completion", "response")}, SYSTEM),
    Schema(
        "alpaca",
        {"prompt": ("instruction",), "answer": ("output", "response")},
        {"input": ("input", "context"), "history": ("history",), **SYSTEM},
    ),
    Schema("text", {"text": ("text",)}),
)


@dataclass(frozen=True)
class Match:
    schema: Schema
    columns: dict[str, str]
    """The row's own name for each role that it fills."""


def plain_name(name: str) -> str:
    """A name without what people vary: letter case, spaces, dashes and underscores."""
    return SEPARATORS.sub("", name).casefold()


class Columns:
    def __init__(self, settings: DataConfig) -> None:
        self.chosen = _chosen_schema(settings)
        self._schemas = (self.chosen,) if self.chosen else SCHEMAS
        self._matches: dict[tuple[str, ...], list[Match]] = {}

    def match(self, names: tuple[str, ...], place: Location) -> list[Match]:
        """The kinds of example that a row with these columns can be, the preferred one first."""
        if names not in self._matches:
            if len(self._matches) >= REMEMBERED_HEADERS:
                self._matches.clear()
            matches = (_match(schema, names, place) for schema in self._schemas)
            self._matches[names] = [match for match in matches if match]
        return self._matches[names]

    def used(self, names: Sequence[str], place: Location) -> list[str]:
        matches = self.match(tuple(names), place)
        if not matches:
            raise self.not_found(names, place)
        return [name for name in names if any(name in match.columns.values() for match in matches)]

    def not_found(self, names: Sequence[str], place: Location) -> InputError:
        found = ", ".join(quoted(name) for name in names[:12]) or "none"
        if self.chosen:
            wanted = " and ".join(repr(names[0]) for names in self.chosen.required.values())
            return place.error(f"the flags ask for {wanted}, but the columns are {found}. Name those.")
        return place.error(
            f"no known kind of row has these columns: {found}. Name them with --text-column, or with "
            "--prompt-column and --completion-column. Known without flags: text; prompt and completion; "
            "messages; conversations; instruction and output; input_ids."
        )


def _chosen_schema(settings: DataConfig) -> Schema | None:
    text, prompt, answer = settings.text_column, settings.prompt_column, settings.completion_column
    if text and (prompt or answer):
        raise InputError("--text-column excludes --prompt-column and --completion-column. Give one kind.")
    if text:
        return Schema("text", {"text": (text,)})
    if not (prompt or answer):
        return None
    prompt, answer = prompt or "prompt", answer or "completion"
    if prompt == answer:
        raise InputError(f"Prompts and answers are both in the column {prompt!r}. Name two columns.")
    return Schema("pair", {"prompt": (prompt,), "answer": (answer,)})


def _match(schema: Schema, names: Sequence[str], place: Location) -> Match | None:
    found = {role: _find(options, names) for role, options in (schema.required | schema.optional).items()}
    if not all(found[role] for role in schema.required):
        return None
    for same in found.values():
        if len(same) > 1:
            raise place.error(f"the columns {same[0]!r} and {same[1]!r} mean the same. Rename or remove one.")
    return Match(schema, {role: same[0] for role, same in found.items() if same})


def _find(options: Iterable[str], names: Sequence[str]) -> list[str]:
    for option in options:
        if same := [name for name in names if plain_name(name) == plain_name(option)]:
            return same
    return []
