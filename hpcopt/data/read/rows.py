"""Makes an example of a row, unless the row says that it is not to be trained."""

import re
from typing import Any

import numpy as np

from hpcopt.data.read import switches
from hpcopt.data.read.cells import Cells, is_filled
from hpcopt.data.read.chats import ChatReader, as_context, read_pair
from hpcopt.data.read.columns import MASKS, Columns
from hpcopt.data.read.examples import (
    Chat,
    DataRow,
    Example,
    Ids,
    Preferred,
    Single,
    Tally,
    Text,
    Tokenised,
    quoted,
)
from hpcopt.data.read.unread import is_heading, refuse_switch, refuse_text
from hpcopt.layout.batch import NO_TARGET

_YES_OR_NO = re.compile(r"\W*(true|false|yes|no)\W*", re.IGNORECASE)
_ABOUT_THE_ROW = ("meta", "metadata")
_LABELS = (*switches.VERDICTS, "ktotag")


def to_example(row: DataRow, columns: Columns, tally: Tally) -> Example | None:
    """None, and counted, for a row with nothing in it to train."""
    value = {"text": row.value} if isinstance(row.value, str) else row.value
    if not isinstance(value, dict):
        raise row.place.error(
            f'the row is {quoted(value)}. Write it as an object, such as {{"text": "..."}}.'
        )
    header = columns.header(tuple(value), row.place)
    if value and not header.is_known:
        raise columns.not_found(list(value), row.place)
    cells = Cells(row.place, value, header.roles, tally)
    if (kind := columns.kind(header.roles, cells.has)) is None:
        tally.add("rows dropped because their text or answer is empty", row.place)
        return None
    example: Example
    if columns.are_pairs(header.roles):
        example = _pair_of_ids(cells) if kind == "ids" else read_pair(cells, columns)
    elif kind == "chat":
        example = ChatReader(cells, columns, "answer" if cells.has("answer") else "chosen").read()
    else:
        example = _tokenised(cells) if kind == "ids" else Text(row.place, [cells.text("text")])
    unread = {name: plain for name, plain in header.plain.items() if name not in cells.read}
    if columns.is_marked and not isinstance(example, Preferred):
        example = _marked(example, cells, unread)
    if reason := _reason_to_leave_out(cells, unread, example, columns):
        tally.add(reason, row.place)
        return None
    for name, plain in unread.items():
        if is_filled(value[name]) and not columns.reads_all:
            _check_unread(cells, name, plain, example, columns)
    return example


def _marked(answer: Single, cells: Cells, unread: dict[str, str]) -> Preferred:
    """Takes the label out of `unread`."""
    name = next((name for name, plain in unread.items() if plain in _LABELS), None)
    if name is None or isinstance(answer, Text):
        raise cells.place.error(
            "--objective kto needs an answer with a label. Give the columns prompt, completion and label, or a pair."
        )
    if (is_good := switches.as_switch(cells.values[name])) is None:
        raise cells.place.error(
            f"{quoted(name)} is {quoted(cells.values[name])}. Mark good answers true or 1, and bad ones false or 0."
        )
    del unread[name]
    if isinstance(answer, Chat):  # The label is about the last answer.
        answer.messages[:-1] = as_context(answer.messages[:-1])
    return Preferred(cells.place, answer, None) if is_good else Preferred(cells.place, None, answer)


def _reason_to_leave_out(
    cells: Cells, unread: dict[str, str], example: Example, columns: Columns
) -> str | None:
    """Takes the switches that it can obey out of `unread`."""
    for name, plain in list(unread.items()):
        value = cells.values[name]
        if plain == switches.SPLIT:
            if switches.is_held_out(value) and not columns.held_out:
                return f"rows left out because their {name!r} is a test or validation split"
            state: bool | None = True
        else:
            state = _verdict(value, example) if plain in switches.VERDICTS else switches.trains(plain, value)
        if state is False:
            return f"rows left out because their {name!r} says so"
        if state:
            del unread[name]
    if isinstance(example, Preferred) and _is_tie(example):
        return "pairs left out because their answers are the same"
    return None


def _is_tie(pair: Preferred) -> bool:
    if isinstance(pair.chosen, Tokenised) and isinstance(pair.rejected, Tokenised):
        return np.array_equal(pair.chosen.ids, pair.rejected.ids)
    return pair.chosen == pair.rejected


def _verdict(value: Any, example: Example) -> bool | None:
    """Beside plain text, or an answer of yes or no, true and false may as well be the class."""
    if not isinstance(example, Chat):
        return None
    is_yes_or_no = example.messages and _YES_OR_NO.fullmatch(example.messages[-1]["content"])
    return None if is_yes_or_no else switches.as_boolean(value)


def _check_unread(cells: Cells, name: str, plain: str, example: Example, columns: Columns) -> None:
    value = cells.values[name]
    sides = [example.chosen, example.rejected] if isinstance(example, Preferred) else [example]
    sides = [side for side in sides if side]
    if not columns.prompts_alone:
        refuse_switch(name, plain, value, cells.place, judges=isinstance(sides[0], Chat))
    is_meant = "text" in columns.named or name in cells.roles.get("rejected", ())
    has_role = any(name in own for own in cells.roles.values())
    heads_text = isinstance(example, Text) and not has_role and is_heading(plain, value)
    if not (is_meant or heads_text or plain in _ABOUT_THE_ROW or isinstance(sides[0], Tokenised)):
        read = [message["content"] for side in sides if isinstance(side, Chat) for message in side.messages]
        read += [text for side in sides if isinstance(side, Text) for text in side.blocks]
        refuse_text(name, value, cells.place, read)
    cells.tally.ignore("columns", name)


def _tokenised(cells: Cells) -> Tokenised:
    ids = cells.numbers("input_ids" if cells.has("input_ids") else "prompt_ids")
    labels = cells.numbers("labels", NO_TARGET) if cells.has("labels") else None
    attended = cells.numbers("attention_mask") if cells.has("attention_mask") else None
    masks = {role: cells.mask(role) for role in MASKS if cells.has(role)}
    for name, values in {"labels": labels, "attention_mask": attended, **masks}.items():
        if values is not None and len(values) != len(ids):
            raise cells.place.error(
                f"the row has {len(ids)} input_ids but {len(values)} in {name}. Give one for each token."
            )
    for mask in masks.values():
        labels = np.where(mask, ids if labels is None else labels, np.int32(NO_TARGET))
    if attended is not None and not attended.all():
        cells.tally.add("rows whose padding (attention_mask 0) was removed", cells.place)
        ids, labels = ids[attended != 0], None if labels is None else labels[attended != 0]
    return Tokenised(cells.place, ids, labels)


def _pair_of_ids(cells: Cells) -> Preferred:
    prompt = cells.numbers("prompt_ids")

    def side(answer: Ids) -> Tokenised:
        labels = np.concatenate([np.full_like(prompt, NO_TARGET), answer])
        return Tokenised(cells.place, np.concatenate([prompt, answer]), labels)

    return Preferred(cells.place, side(cells.numbers("chosen_ids")), side(cells.numbers("rejected_ids")))
