"""Puts a chat together from a row's columns: its system message, history, prompt and answer."""

from collections.abc import Iterable
from typing import Any

from hpcopt.data.chat.messages import (
    is_message,
    is_old_spelling,
    messages_in,
    read_messages,
    read_transcript,
    without_keys,
)
from hpcopt.data.chat.tool_calls import read_tools
from hpcopt.data.read.cells import Cells, as_text
from hpcopt.data.read.columns import Columns
from hpcopt.data.read.examples import Chat, Location, Message, Preferred, Text, quoted
from hpcopt.data.read.switches import plain_name
from hpcopt.data.read.unread import is_prose

Plain = tuple[str, str] | None


def read_pair(cells: Cells, columns: Columns) -> Preferred:
    """The messages that both sides start with are context."""
    chosen = ChatReader(cells, columns, "chosen" if cells.has("chosen") else "answer").read()
    rejected = ChatReader(cells, columns, "rejected").read()
    if isinstance(chosen, Chat) and isinstance(rejected, Chat):
        for number, both in enumerate(zip(chosen.messages[:-1], rejected.messages[:-1], strict=False)):
            one, other = as_context(both)
            if one != other:
                break
            chosen.messages[number] = rejected.messages[number] = one
    return Preferred(cells.place, chosen, rejected)


class ChatReader:
    """Takes the answer from the column of that `role`, if the row has one."""

    def __init__(self, cells: Cells, columns: Columns, role: str) -> None:
        self._cells, self._columns, self._role, self._place = cells, columns, role, cells.place
        self._tools = cells.items("tools")
        self._bare_tools = False
        self._prompt_columns = cells.filled("prompt") + cells.filled("input")

    def read(self) -> Chat | Text:
        cells, plain = self._cells, None
        if cells.has("messages"):
            messages = self._from_messages()
        elif "prompt" in cells.roles or "input" in cells.roles:
            messages, plain = self._from_prompt()
        else:
            messages, whole = self._turns(cells.name(self._role))
            self._check_has_prompt(messages, whole)
            if whole and not messages:
                return Text(self._place, [whole])
            if whole and messages[-1]["role"] == "assistant":
                prompt = whole[: whole.rindex(messages[-1]["content"])].rstrip(" ")
                plain = prompt, whole[len(prompt) :]
        if history := self._history():
            messages, plain = history + messages, None
        if cells.has("system") and messages:
            messages = self._with_system(messages)
            plain = plain and (f"{cells.text('system')}\n\n{plain[0]}", plain[1])
        tools = read_tools(self._tools, self._place, self._bare_tools)
        tools = tools or read_tools(cells.items("functions"), self._place, bare=True)
        return Chat(self._place, messages, tools or None, None if tools else plain, _variables(cells))

    def _read(self, items: list[Any]) -> list[Message]:
        if ignored := self._columns.ignored:
            items = [without_keys(item, ignored) if isinstance(item, dict) else item for item in items]
        return read_messages(items, self._place, self._cells.tally)

    def _turns(self, name: str) -> tuple[list[Message], str | None]:
        """A column's messages, and its text. A transcript has both."""
        value = self._cells.take(name)
        is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
        if is_texts and name in self._prompt_columns:
            return [], as_text("\n\n".join(value), name, self._place)
        if (found := messages_in(value, self._place)) is None:
            text = self._cells.text_in(name)
            return read_transcript(text), text
        items, tools = found
        self._tools = self._tools or tools
        return self._read(items), None

    def _from_messages(self) -> list[Message]:
        cells, role = self._cells, self._role
        stored = cells.parsed("messages")
        items = _transposed(stored, self._place) if is_message(stored) else cells.as_list("messages", stored)
        if cells.has("loss_mask"):
            if len(mask := cells.mask("loss_mask")) != len(items):
                raise self._place.error(
                    f"the row has {len(items)} messages but {len(mask)} in {cells.name('loss_mask')!r}. "
                    "Give one for each message, or remove the column."
                )
            both = zip(items, mask, strict=True)
            items = [item if on or not is_message(item) else item | {"train": False} for item, on in both]
        messages, self._bare_tools = self._read(items), is_old_spelling(items)
        answered = bool(messages) and messages[-1]["role"] == "assistant"
        # A pair's chat may end in one of its answers.
        if cells.has(role) and (not answered or (role != "answer" and cells.has("rejected"))):
            return self._answered(as_context(messages[: -1 if answered else None]))[0]
        return messages

    def _from_prompt(self) -> tuple[list[Message], Plain]:
        if not (names := self._prompt_columns):
            self._cells.tally.add("rows kept although their prompt is empty", self._place)
        found = {name: self._turns(name) for name in names}
        listed = [message for messages, _ in found.values() for message in messages]
        texts = {name: text for name, (messages, text) in found.items() if text and not messages}
        text = "\n\n".join(self._each_once(texts))
        if listed:
            if text and listed[-1]["role"] == "user":
                text = f"{listed.pop()['content']}\n\n{text}"
            prompt = as_context(listed) + ([{"role": "user", "content": text}] if text else [])
            asked = None if names[1:] else found[names[0]][1]
        else:
            # A `prompt` is written to be continued, and a question is not.
            is_prompt = "prompt" in self._columns.named or [*map(plain_name, names)] in ([], ["prompt"])
            runs_on = is_prompt and not names[1:]
            prompt, asked = [{"role": "user", "content": text}], text if runs_on else text + "\n\n"
        messages, answer = self._answered(prompt)
        return messages, None if asked is None or answer is None else (asked, answer)

    def _each_once(self, texts: dict[str, str]) -> Iterable[str]:
        """A column called `prompt` is often made from the others, and at times from the answer too."""
        name = next((name for name in texts if plain_name(name) == "prompt"), None)
        if name is None:
            return texts.values()
        whole, others = texts[name].strip(), {n: text.strip() for n, text in texts.items() if n != name}
        again = [n for n, text in others.items() if text == whole or (text in whole and is_prose(text))]
        answer = self._cells.values[self._cells.name(self._role)] if self._cells.has(self._role) else None
        if again and isinstance(answer, str) and whole.endswith(answer.strip()):
            again = [name]
        return [text for other, text in texts.items() if other not in again]

    def _answered(self, prompt: list[Message]) -> tuple[list[Message], str | None]:
        """Also gives the answer's text. A pair often has whole chats, of which the prompt is a part or a flat copy."""
        if not self._cells.has(self._role):
            return prompt, ""
        answer, text = self._turns(name := self._cells.name(self._role))
        if text is not None and not answer:
            return [*prompt, {"role": "assistant", "content": text}], text
        asked, whole = ([(m["role"], m["content"].strip()) for m in turns] for turns in (prompt, answer))
        for start in range(len(answer) - len(prompt) if prompt else 0):
            if whole[start : start + len(prompt)] == asked:
                return as_context(answer[: start + len(prompt)]) + answer[start + len(prompt) :], None
        starts_a_chat = answer and answer[0]["role"] in ("system", "user")
        if not (starts_a_chat and prompt and prompt[-1]["role"] == "user"):
            return prompt + answer, None
        flat, before = "\n".join(said for _, said in asked), whole[:-1]
        is_flat_copy = all(said in flat for who, said in before if who != "system")
        if is_flat_copy or any(flat in said for _, said in before):
            return as_context(answer[:-1]) + answer[-1:], None
        raise self._place.error(
            f"{name!r} is a whole chat, and the row has another prompt besides: {quoted(flat)}. "
            "Put that into the chat, or leave its column out with --ignore-columns."
        )

    def _check_has_prompt(self, messages: list[Message], whole: str | None) -> None:
        """Without a column for it, it must stand at the start of both sides."""
        cells = self._cells
        if messages:
            has_prompt = len(messages) > 1 or cells.has("history")
        else:
            other = "chosen" if self._role == "rejected" else "rejected"
            has_prompt = cells.has(other) and str(whole).split()[:1] == cells.text(other).split()[:1]
        if not has_prompt:
            raise self._place.error(
                f"{cells.name(self._role)!r} is an answer, and the row has no prompt. Name that with "
                "--prompt-column, or plain text with --text-column."
            )

    def _history(self) -> list[Message]:
        items = []
        for item in self._cells.items("history"):
            if isinstance(item, list) and len(item) == 2:
                items += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
            elif is_message(item):
                items.append(item)
            else:
                raise self._place.error(f"history holds {quoted(item)}. It must hold [prompt, answer] pairs.")
        return self._read(items)

    def _with_system(self, messages: list[Message]) -> list[Message]:
        name, system = self._cells.name("system"), self._cells.text("system")
        if messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": system}, *messages]
        if system.strip() not in messages[0]["content"]:
            raise self._place.error(
                f"the chat has another system message than {name!r} holds. Remove that message, or add "
                f"--ignore-columns {name}."
            )
        return messages


def _transposed(columns: dict[str, Any], place: Location) -> list[Any]:
    """The datasets library may store a list of messages as a list for each key."""
    are_lists = all(isinstance(values, list) for values in columns.values())
    if not are_lists or len(set(map(len, columns.values()))) > 1:
        raise place.error(f"the messages are {quoted(columns)}. They must be a JSON list.")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _variables(cells: Cells) -> dict[str, Any]:
    variables = cells.parsed("chat_template_kwargs") if cells.has("chat_template_kwargs") else {}
    if not isinstance(variables, dict):
        raise cells.place.error(f"chat_template_kwargs is {quoted(variables)}. It must be a JSON object.")
    return {str(name): value for name, value in variables.items() if value is not None}


def as_context(messages: Iterable[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]
