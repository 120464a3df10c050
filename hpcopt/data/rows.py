"""Makes an example of a row, unless the row says that it is not to be trained."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from hpcopt.data import switches
from hpcopt.data.cells import Cells
from hpcopt.data.columns import MASKS, Columns, Match
from hpcopt.data.examples import (
    Chat,
    Example,
    Ids,
    Location,
    Message,
    Preferred,
    Row,
    Single,
    Tally,
    Text,
    Tokenised,
    quoted,
)
from hpcopt.data.messages import is_message, is_old_spelling, read_messages, starts_like_messages
from hpcopt.data.tool_calls import read_tools
from hpcopt.layout.batch import NO_TARGET

_YES_OR_NO = re.compile(r"\W*(true|false|yes|no)\W*", re.IGNORECASE)
_LIKE_OBJECTS = re.compile(r"\s*\[\s*\{")


def to_example(row: Row, columns: Columns, tally: Tally) -> Example | None:
    """None, and counted, for a row with nothing in it to train."""
    value = {"text": row.value} if isinstance(row.value, str) else row.value
    if not isinstance(value, dict):
        raise row.place.error(
            f'the row is {quoted(value)}. Write it as an object, such as {{"text": "..."}}.'
        )
    matches = columns.match(tuple(value), row.place)
    if value and not matches:
        raise columns.not_found(list(value), row.place)
    for match in matches:
        cells = Cells(row.place, value, match.columns, row.all_text)
        needed = ["answer" if "answer" in match.columns else next(iter(match.columns))]
        if all(map(cells.has, [*needed, role, "rejected"] if (role := match.schema.preferred) else needed)):
            if "prompt" in match.columns and not (cells.has("prompt") or cells.has("input")):
                tally.add("rows kept although their prompt is empty", row.place)
            build = BUILDERS[match.schema.kind]
            example: Example = _preferred(cells, build, role, tally) if role else build(cells, tally)
            if reason := _reason_to_leave_out(value, match, example, columns):
                tally.add(reason, row.place)
                return None
            return example
    tally.add("rows dropped because their text or answer is empty", row.place)
    return None


def _preferred(cells: Cells, build: Callable[[Cells, Tally], Single], role: str, tally: Tally) -> Preferred:
    """A start that both sides share may stay a target, since it cancels in the loss and in its gradient."""
    if cells.values[role] == cells.values["rejected"]:
        tally.warn("pairs whose answers are the same, and teach nothing", cells.place)
    return Preferred(cells.place, build(cells, tally), build(cells.replacing(role, "rejected"), tally))


def _reason_to_leave_out(
    values: dict[str, Any], match: Match, example: Example, columns: Columns
) -> str | None:
    reason = None
    for column, name in match.others.items():
        value = values[column]
        if name == switches.SPLIT:
            if switches.is_held_out(value) and not columns.held_out:
                reason = f"rows left out because their {column!r} is a test or validation split"
            continue
        state = _verdict(value, example) if name in switches.VERDICTS else switches.trains(name, value)
        if state is None:
            columns.ignored.see(column, value, example.place)
        elif not state:
            reason = f"rows left out because their {column!r} says so"
    return reason


def _verdict(value: Any, example: Example) -> bool | None:
    """Beside plain text, or an answer of yes or no, true and false may as well be the class."""
    if isinstance(example, Chat) and not (
        example.messages and _YES_OR_NO.fullmatch(example.messages[-1]["content"])
    ):
        return switches.as_boolean(value)
    return None


def _mask(cells: Cells, role: str) -> Ids:
    values = cells.items(role)
    states = values if set(map(type, values)) == {int} else list(map(switches.as_switch, values))
    if not set(states) <= {0, 1}:
        raise cells.place.error(f"{cells.columns[role]!r} is {quoted(values)}. It must hold only 0 and 1.")
    return np.array(states, np.int32)


def _tokenised(cells: Cells, tally: Tally) -> Single:
    ids = cells.numbers("ids")
    labels = cells.numbers("labels", NO_TARGET) if cells.has("labels") else None
    attended = cells.numbers("attention_mask") if cells.has("attention_mask") else None
    masks = {role: _mask(cells, role) for role in MASKS if cells.has(role)}
    for name, values in {"labels": labels, "attention_mask": attended, **masks}.items():
        if values is not None and len(values) != len(ids):
            raise cells.place.error(
                f"the row has {len(ids)} input_ids but {len(values)} in {name}. Give one for each token."
            )
    for mask in masks.values():
        labels = np.where(mask, ids if labels is None else labels, np.int32(NO_TARGET))
    if attended is not None and not attended.all():
        tally.add("rows whose padding (attention_mask 0) was removed", cells.place)
        ids, labels = ids[attended != 0], None if labels is None else labels[attended != 0]
    return Tokenised(cells.place, ids, labels)


def _answer_ids(cells: Cells, tally: Tally) -> Single:
    prompt, answer = cells.numbers("ids"), cells.numbers("answer")
    labels = np.concatenate([np.full_like(prompt, NO_TARGET), answer])
    return Tokenised(cells.place, np.concatenate([prompt, answer]), labels)


def _whole(cells: Cells, tally: Tally) -> Single:
    """One side of a pair that holds its own prompt."""
    if _listed(cells, "messages", tally) is None:
        return Text(cells.place, [cells.text("messages")])
    return _chat(cells, tally)


def _listed(cells: Cells, role: str, tally: Tally) -> list[Any] | None:
    """The messages of a column that may also hold plain text."""
    value = cells.values.get(role)
    if isinstance(value, str) and _LIKE_OBJECTS.match(value):
        if not cells.all_text:
            if starts_like_messages(value):
                tally.warn(
                    "prompts or answers that spell out a list of messages, and are taken as text", cells.place
                )
            return None
        value = cells.parsed(role)
        if isinstance(value, str) and starts_like_messages(value):
            raise cells.place.error(f"{quoted(value)} is a damaged list of messages. Write it as JSON.")
        return value if isinstance(value, list) and all(map(is_message, value)) else None
    return [value] if is_message(value) else value if isinstance(value, list) else None


def _turns(cells: Cells, column: str, role: str, tally: Tally) -> tuple[list[Message], bool]:
    """Also says whether the column held messages rather than text."""
    if (items := _listed(cells, column, tally)) is not None:
        return read_messages(items, cells.place, tally), True
    return [{"role": role, "content": cells.text(column)}] * (column in cells.columns), False


def _with_system(cells: Cells, messages: list[Message], tally: Tally) -> list[Message]:
    if not (cells.has("system") and messages):
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": cells.text("system")}, *messages]
    if messages[0]["content"] != cells.text("system"):
        tally.warn(
            "rows whose system column is left out, as their chat has another system message", cells.place
        )
    return messages


def _make_chat(
    cells: Cells, messages: list[Message], plain: tuple[str, str] | None, bare: bool = False
) -> Chat:
    tools = read_tools(cells.items("tools"), cells.place, bare)
    tools += read_tools(cells.items("functions"), cells.place, bare=True) if not tools else []
    variables = cells.parsed("variables") if cells.has("variables") else {}
    if not isinstance(variables, dict):
        raise cells.place.error(
            f"{cells.columns['variables']!r} is {quoted(variables)}. It must be a JSON object."
        )
    variables = {str(name): value for name, value in variables.items() if value is not None}
    return Chat(cells.place, messages, tools or None, None if tools else plain, variables)


def _as_context(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]


def _without_repeat(prompt: list[Message], answer: list[Message]) -> tuple[list[Message], list[Message]]:
    """In preference data an answer is often the whole chat, of which the prompt is the start or one question."""

    def said(messages: list[Message]) -> list[tuple[str, str]]:
        return [(message["role"], message["content"].strip()) for message in messages]

    asked, whole = said(prompt), said(answer)
    for start in range(len(answer) - len(prompt) if prompt else 0):
        if whole[start : start + len(prompt)] == asked:
            return answer[: start + len(prompt)], answer[start + len(prompt) :]
    return prompt, answer


def _chat(cells: Cells, tally: Tally) -> Single:
    stored = cells.parsed("messages")
    items = _transposed(stored, cells.place) if is_message(stored) else cells.items("messages")
    if cells.has("turn_mask"):
        mask = _mask(cells, "turn_mask")
        if len(mask) != len(items):
            raise cells.place.error(
                f"the row has {len(items)} messages but {len(mask)} in {cells.columns['turn_mask']!r}. "
                "Give one for each message, or remove the column."
            )
        items = [
            item if on or not is_message(item) else item | {"train": False}
            for item, on in zip(items, mask, strict=True)
        ]
    messages = read_messages(items, cells.place, tally)
    unanswered = bool(messages) and messages[-1]["role"] != "assistant"
    if cells.has("chosen") and (unanswered or cells.has("rejected")):
        prompt = messages if unanswered else messages[:-1]  # A pair's chat may end in one of its answers.
        messages, answer = _without_repeat(prompt, _turns(cells, "chosen", "assistant", tally)[0])
        messages = _as_context(messages) + answer
    return _make_chat(cells, _with_system(cells, messages, tally), None, is_old_spelling(items))


def _transposed(columns: dict[str, Any], place: Location) -> list[Any]:
    """The datasets library may store a list of messages as a list for each key."""
    if (
        not all(isinstance(values, list) for values in columns.values())
        or len(set(map(len, columns.values()))) > 1
    ):
        raise place.error(f"the messages are {quoted(columns)}. They must be a JSON list.")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _pair(cells: Cells, tally: Tally) -> Single:
    prompt, listed_prompt = _turns(cells, "prompt", "user", tally)
    answer, listed_answer = _turns(cells, "answer", "assistant", tally)
    prompt, answer = _without_repeat(prompt, answer)
    prompt = _with_system(cells, prompt, tally)
    if listed_prompt or listed_answer:
        return _make_chat(cells, _as_context(prompt) + answer, None)
    plain = "\n\n".join(message["content"] for message in prompt), cells.text("answer")
    return _make_chat(cells, prompt + answer, plain)


def _alpaca(cells: Cells, tally: Tally) -> Single:
    history = []
    for exchange in cells.items("history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise cells.place.error(f"history holds {quoted(exchange)}. It must hold [prompt, answer] pairs.")
        history += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    prompt = "\n\n".join(filter(None, (cells.text("prompt"), cells.text("input"))))
    context = [*read_messages(history, cells.place, tally), {"role": "user", "content": prompt}]
    context = _with_system(cells, context, tally)
    answer, listed = _turns(cells, "answer", "assistant", tally)
    if history or (listed and not cells.all_text):
        return _make_chat(cells, context + answer, None)
    plain = "".join(message["content"] + "\n\n" for message in context), cells.text("answer")
    return _make_chat(cells, context + answer, plain)


BUILDERS: dict[str, Callable[[Cells, Tally], Single]] = {
    "ids": _tokenised,
    "answer_ids": _answer_ids,
    "whole": _whole,
    "chat": _chat,
    "pair": _pair,
    "alpaca": _alpaca,
    "text": lambda cells, tally: Text(cells.place, [cells.text("text")]),
}
