"""Checks a row's values and makes an example of them."""

import ast
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from hpcopt.data.columns import Columns, Match, plain_name
from hpcopt.data.examples import (
    ROW_LIMIT,
    Chat,
    Example,
    Ids,
    Location,
    Message,
    Row,
    Tally,
    Text,
    Tokenised,
    quoted,
)
from hpcopt.layout.batch import NO_TARGET

CHAT_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "function",
    "ipython": "ipython",
}
MESSAGE_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
_LIKE_MESSAGES = re.compile(r"\s*\[\s*\{")
_STRING = re.compile(r"""(?<![fF])(?:'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)""", re.DOTALL)
LONGEST_PRINTED_LIST = 100_000
"""Characters outside its strings. Python's parser takes about 500 bytes for each."""
LARGEST_ID = np.iinfo(np.int32).max


def to_example(row: Row, columns: Columns, tally: Tally) -> Example | None:
    """None, and counted, for a row with nothing in it."""
    value = {"text": row.value} if isinstance(row.value, str) else row.value
    if not isinstance(value, dict):
        raise row.place.error(
            f'the row is {quoted(value)}. Write it as an object, such as {{"text": "..."}}.'
        )
    matches = columns.match(tuple(value), row.place)
    if value and not matches:
        raise columns.not_found(list(value), row.place)
    for match in matches:
        cells = _Cells(row.place, value, match, row.all_text)
        if cells.has("answer" if "answer" in match.columns else next(iter(match.columns))):
            if "prompt" in match.columns and not (cells.has("prompt") or cells.has("input")):
                tally.add("rows kept although their prompt is empty", row.place)
            return BUILDERS[match.schema.kind](cells, tally)
    tally.add("rows dropped because their text or answer is empty", row.place)
    return None


class _Cells:
    """A row's values by role."""

    def __init__(self, place: Location, values: dict[str, Any], match: Match, all_text: bool) -> None:
        self.place, self._all_text = place, all_text
        self._columns = match.columns
        self._values = {role: values[name] for role, name in match.columns.items()}

    def has(self, role: str) -> bool:
        value = self._values.get(role)
        if isinstance(value, str):
            return bool(value) and not value.isspace()
        return value not in (None, []) and not (isinstance(value, float) and math.isnan(value))

    def is_list(self, role: str) -> bool:
        value = self._values.get(role)
        if self._all_text and isinstance(value, str) and _LIKE_MESSAGES.match(value):
            items = _parse_cell(value, self.place)
            return isinstance(items, list) and all(map(_is_message, items))
        return isinstance(value, list)

    def text(self, role: str) -> str:
        return _text(self._values[role], self._columns[role], self.place) if self.has(role) else ""

    def items(self, role: str) -> list[Any]:
        value = self._values[role] if self.has(role) else []
        value = _parse_cell(value, self.place) if isinstance(value, str) else value
        if not isinstance(value, list):
            raise self.place.error(f"{self._columns[role]!r} is {quoted(value)}. It must be a JSON list.")
        return value

    def numbers(self, role: str, also: int = 0) -> Ids:
        values = self.items(role)
        if len(values) > ROW_LIMIT:
            raise self.place.too_large()
        plain = set(map(type, values)) == {int} and 0 <= min(values) <= max(values) <= LARGEST_ID
        for value in () if plain else values:
            if (
                type(value) not in (int, float)
                or value % 1
                or not (0 <= value <= LARGEST_ID or value == also)
            ):
                raise self.place.error(
                    f"{self._columns[role]!r} holds {quoted(value)}. "
                    f"It must be a flat list of whole numbers from 0 up{f', or {also}' if also else ''}."
                )
        return np.array(values, np.int32)


def _parse_cell(cell: str, place: Location) -> Any:
    """A list that a table holds as JSON, or as pandas prints it."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell.strip())
    if len(cell) - sum(len(found[0]) - 1 for found in _STRING.finditer(cell)) > LONGEST_PRINTED_LIST:
        raise place.error(f"{quoted(cell)} is not JSON, and too long for a printed list. Write it as JSON.")
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(cell.strip())
    return cell


def _is_message(item: Any) -> bool:
    keys = item if isinstance(item, dict) else ()
    return {"role", "content"} <= {MESSAGE_KEYS.get(plain_name(str(key))) for key in keys}


def _text(value: Any, name: str, place: Location) -> str:
    if isinstance(value, int | float | Decimal):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    if not isinstance(value, str):
        raise place.error(f"{name!r} is {quoted(value)}. It must be text.")
    if len(value) > ROW_LIMIT:
        raise place.too_large()
    check_characters(value, place)
    return value


def check_characters(text: str, place: Location) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise place.error(f"{text[error.start]!r} is half of a character. Mend or remove the row.") from None


def _message(item: Any, place: Location) -> Message:
    """A message as templates expect it, from OpenAI's or ShareGPT's spelling."""
    pairs = item.items() if isinstance(item, dict) else ()
    message: Message = {
        MESSAGE_KEYS.get(plain_name(str(key)), str(key)): value for key, value in pairs if value is not None
    }
    if "role" not in message or not ("content" in message or message.get("tool_calls")):
        raise place.error(f"a message is {quoted(item)}. It needs a role and content, or from and value.")
    role = CHAT_ROLES.get(plain_name(str(message["role"])))
    if role is None:
        raise place.error(
            f"a message has the role {quoted(message['role'])}. Use system, user, assistant or tool."
        )
    content = message.get("content", "")
    parts = content if isinstance(content, list) else [content]
    text = "".join(_text(_part_text(part), "content", place) for part in parts)
    return message | {"role": role, "content": text}


def _part_text(part: Any) -> Any:
    return part.get("text", part) if isinstance(part, dict) else part


def _turns(cells: _Cells, column: str, role: str) -> list[Message]:
    if cells.is_list(column):
        return [_message(item, cells.place) for item in cells.items(column)]
    return [{"role": role, "content": cells.text(column)}]


def _system(cells: _Cells) -> list[Message]:
    return [{"role": "system", "content": cells.text("system")}] if cells.has("system") else []


def _tokenised(cells: _Cells, tally: Tally) -> Example:
    ids = cells.numbers("ids")
    labels = cells.numbers("labels", NO_TARGET) if cells.has("labels") else None
    mask = cells.numbers("mask") if cells.has("mask") else None
    for name, values in (("labels", labels), ("attention_mask", mask)):
        if values is not None and len(values) != len(ids):
            raise cells.place.error(
                f"the row has {len(ids)} input_ids but {len(values)} in {name}. Give one for each token."
            )
    if mask is not None and not mask.all():
        tally.add("rows whose padding (attention_mask 0) was removed", cells.place)
        ids, labels = ids[mask != 0], None if labels is None else labels[mask != 0]
    return Tokenised(cells.place, ids, labels)


def _chat(cells: _Cells, tally: Tally) -> Example:
    messages = [_message(item, cells.place) for item in cells.items("messages")]
    if messages and messages[0]["role"] != "system":
        messages = _system(cells) + messages
    return Chat(cells.place, messages, cells.items("tools") or None)


def _pair(cells: _Cells, tally: Tally) -> Example:
    system, prompt = _system(cells), _turns(cells, "prompt", "user")
    answer = _turns(cells, "answer", "assistant")
    if cells.is_list("prompt") or cells.is_list("answer"):
        context = [message | {"weight": 0} for message in system + prompt]
        return Chat(cells.place, context + answer)
    plain = "\n\n".join(message["content"] for message in system + prompt)
    return Chat(cells.place, system + prompt + answer, plain=(plain, cells.text("answer")))


def _alpaca(cells: _Cells, tally: Tally) -> Example:
    history = []
    for exchange in cells.items("history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise cells.place.error(f"history holds {quoted(exchange)}. It must hold [prompt, answer] pairs.")
        for role, content in zip(("user", "assistant"), exchange, strict=True):
            history.append(_message({"role": role, "content": content}, cells.place))
    prompt = "\n\n".join(filter(None, (cells.text("prompt"), cells.text("input"))))
    context = [*_system(cells), *history, {"role": "user", "content": prompt}]
    plain = "".join(message["content"] + "\n\n" for message in context), cells.text("answer")
    return Chat(cells.place, context + _turns(cells, "answer", "assistant"), plain=None if history else plain)


BUILDERS: dict[str, Callable[[_Cells, Tally], Example]] = {
    "ids": _tokenised,
    "chat": _chat,
    "pair": _pair,
    "alpaca": _alpaca,
    "text": lambda cells, tally: Text(cells.place, [cells.text("text")]),
}
