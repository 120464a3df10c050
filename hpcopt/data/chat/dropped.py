"""Checks that all of a chat reaches what the template makes of it, and restores or refuses what does not."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from hpcopt.data.chat.answers import TextSpan, render
from hpcopt.data.chat.template import ChatTemplate, shared_start
from hpcopt.data.read.examples import REASONING, UNTRAINED, Chat, Message, Tally
from hpcopt.data.read.switches import plain_name
from hpcopt.data.read.unread import refuse_switch, refuse_text
from hpcopt.errors import InputError

REMEMBERED_SHAPES = 1024
THINK, THOUGHT = "<think>", "</think>"
_HIDDEN = THOUGHT.replace("/", "\ud803")
"""Carries the end of the reasoning through a template that would cut there. It is as long, so spans hold."""
_OUR_KEYS = frozenset({"role", "content", "tool_calls", "tool_call_id", REASONING, UNTRAINED})
_WORD = re.compile(r"\w+")
_SYSTEM = ("system", "developer")


class ChatPiece(NamedTuple):
    message: int
    kind: str
    """text, reasoning or calls; or tools, which belong to no message."""

    @property
    def probe(self) -> str:
        return f"zq{self.message}{self.kind}qz"


_TOOLS = ChatPiece(0, "tools")


class Renderer:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._shapes: dict[object, list[ChatPiece]] = {}

    def render(self, template: ChatTemplate, chat: Chat) -> tuple[str, list[TextSpan]]:
        dropped = self._dropped(template, chat)
        if restored := self._with_reasoning(template, chat, dropped):
            self._tally.add("rows whose reasoning the template would cut, and is kept", chat.place)
            chat, dropped = restored, self._dropped(template, restored)
        text, answers = render(template, chat)
        if ChatPiece(0, "text") in dropped and (insertion := _system_at_inference(template, chat, text)):
            self._tally.add("rows whose system message is put where it stands at inference", chat.place)
            at, words = insertion
            text, dropped = text[:at] + words + text[at:], [p for p in dropped if p != ChatPiece(0, "text")]
            shift = len(words)
            answers = [(a + shift if a >= at else a, b + shift if b > at else b) for a, b in answers]
        for piece in _rewritten(chat, text, dropped):
            if chat.messages[piece.message]["role"] in _SYSTEM:  # Some take switches out, at inference too.
                self._tally.warn(f"rows whose system message {template.name} rewrites", chat.place)
            else:
                dropped = [*dropped, piece]
        self._report(template, chat, dropped)
        return text.replace(_HIDDEN, THOUGHT), answers

    def check_unread(self, template: ChatTemplate, chat: Chat) -> None:
        for message in chat.messages:
            for key in sorted(message.keys() - _OUR_KEYS):
                read = message[key] == 0 if key == "weight" else template.mentions(key)
                if not (read or (key == "name" and message["role"] == "tool")):
                    name, said = key.removeprefix("content."), [m["content"] for m in chat.messages]
                    judges = message["role"] == "assistant" and message.get("weight") != 0
                    refuse_switch(name, plain_name(name), message[key], chat.place, judges)
                    refuse_text(name, message[key], chat.place, said)
                    self._tally.ignore("message keys", key)
        for name in chat.variables:
            if not template.mentions(name):
                self._tally.ignore("template variables", name)

    def _dropped(self, template: ChatTemplate, chat: Chat) -> list[ChatPiece]:
        """Found with a probe in place of each piece, once for all chats of the same shape."""
        messages = [_probed(index, message) for index, message in enumerate(chat.messages)]
        turns = tuple((m["role"], m["content"], REASONING in m, "tool_calls" in m) for m in messages)
        shape = template, turns, bool(chat.tools), repr(chat.variables)
        if shape not in self._shapes:
            if len(self._shapes) >= REMEMBERED_SHAPES:
                self._shapes.clear()
            self._shapes[shape] = []
            probes = replace(chat, tools=chat.tools and [_named(tool, _TOOLS) for tool in chat.tools])
            with suppress(InputError):  # A template may ask for certain text; `_rewritten` still checks that.
                found = set(re.findall(r"zq\d+[a-z]+?qz", template.text(messages, probes)))
                self._shapes[shape] = [piece for piece in _pieces(chat) if piece.probe not in found]
        return self._shapes[shape]

    def _with_reasoning(self, template: ChatTemplate, chat: Chat, dropped: list[ChatPiece]) -> Chat | None:
        """Where the data or the template shows how reasoning is written, the last turn keeps it."""
        messages = list(chat.messages)
        for index, kind in dropped:
            message = chat.messages[index]
            if kind != "reasoning" or index < _last_question(chat) or UNTRAINED in message:
                continue
            content = message["content"]
            if THOUGHT not in content and template.knows_think_tags:
                content = f"{THINK}\n{message[REASONING].strip()}\n{THOUGHT}\n\n{content}"
                message = {key: value for key, value in message.items() if key != REASONING}
            if THOUGHT in content:
                messages[index] = message | {"content": content.replace(THOUGHT, _HIDDEN)}
        return replace(chat, messages=messages) if messages != chat.messages else None

    def _report(self, template: ChatTemplate, chat: Chat, lost: list[ChatPiece]) -> None:
        """Inference drops the reasoning of earlier turns too. Any other loss changes what is learnt."""
        for index, kind in lost:
            if kind != "reasoning" or index >= _last_question(chat):
                what = {"text": f"{chat.messages[index]['role']} message's text", "calls": "tool calls"}
                other = ", or add --ignore-columns tools" if kind == "tools" else ""
                if kind == "reasoning" and REASONING in chat.messages[index]:
                    other = f", or add --ignore-columns {REASONING}"
                raise InputError(
                    f"{template.name} drops the {what.get(kind, kind)}. "
                    f"Name a template that does not with --chat-template{other}."
                )
        if lost:
            self._tally.add("rows whose earlier turns' reasoning the template drops", chat.place)


def _last_question(chat: Chat) -> int:
    return max((index for index, message in enumerate(chat.messages) if message["role"] == "user"), default=0)


def _divided(message: Message) -> tuple[str, str]:
    """The reasoning that stands in the content, and the rest."""
    if message["role"] != "assistant":
        return "", message["content"]
    reasoning, _, text = message["content"].rpartition(THOUGHT)
    return reasoning.replace(THINK, "", 1).strip(), text


def _pieces(chat: Chat) -> list[ChatPiece]:
    pieces = []
    for index, message in enumerate(chat.messages):
        reasoning, text = _divided(message)
        has = {
            "text": text.strip(),
            "reasoning": reasoning or REASONING in message,
            "calls": "tool_calls" in message,
        }
        pieces += [ChatPiece(index, kind) for kind, value in has.items() if value]
    return [*pieces, _TOOLS] if chat.tools else pieces


def _probed(index: int, message: Message) -> Message:
    (reasoning, text), thought = _divided(message), ChatPiece(index, "reasoning").probe
    content = ChatPiece(index, "text").probe if text.strip() else ""
    probed = message | {"content": f"{THINK}\n{thought}\n{THOUGHT}\n\n{content}" if reasoning else content}
    if REASONING in message:
        probed[REASONING] = thought
    if "tool_calls" in message:
        probed["tool_calls"] = [_named(call, ChatPiece(index, "calls")) for call in message["tool_calls"]]
    return probed


def _named(tool: Any, piece: ChatPiece) -> Any:
    if not isinstance(tool, dict):
        return piece.probe
    if "function" in tool:
        return tool | {"function": _named(tool["function"], piece)}
    return tool | {"name": piece.probe}


def _rewritten(chat: Chat, text: str, dropped: list[ChatPiece]) -> list[ChatPiece]:
    """What a template cuts for the words in it, which no probe shows. Escaping and trimming lose nothing."""
    lost, start = [], 0
    for index, message in enumerate(chat.messages):
        content = _divided(message)[1].strip()
        if (found := text.find(content, start)) >= 0:
            start = found if message["role"] not in _SYSTEM else start
        elif ChatPiece(index, "text") not in dropped and not _has_words(text, content):
            lost.append(ChatPiece(index, "text"))
    return lost


def _has_words(text: str, content: str) -> bool:
    start = 0
    return all((start := text.find(word[0], start)) >= 0 for word in _WORD.finditer(content))


def _system_at_inference(template: ChatTemplate, chat: Chat, text: str) -> tuple[int, str] | None:
    """Some templates put it before a question only while that is unanswered. Gives the place, and what goes there."""
    asked = chat.messages[: _last_question(chat) + 1]
    if asked[0]["role"] not in _SYSTEM:
        return None
    try:
        whole, bare = template.text(asked, chat), template.text(asked[1:], chat)
    except InputError:
        return None
    start = shared_start(whole, bare)
    words = whole[start : start + len(whole) - len(bare)]
    is_inserted = words and whole == bare[:start] + words + bare[start:]
    return (start, words) if is_inserted and text.startswith(bare[:start]) else None
