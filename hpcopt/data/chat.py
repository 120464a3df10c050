"""Renders chats through a template, and finds the answers in the result."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateSyntaxError

from hpcopt.data.examples import Message
from hpcopt.data.sandbox import CLOSE, OPEN, Sandbox
from hpcopt.errors import InputError

TextSpan = tuple[int, int]

STAND_IN = "\ud802"
"""Takes the place of an answer, to show where the template puts it. No valid text has it."""
MARKS = re.compile(f"[{OPEN}{CLOSE}]")
LONGEST_PREAMBLE = 64
"""Characters that a template may put between its generation prompt and an answer, such as `<think>`."""


@dataclass(frozen=True)
class TurnEnd:
    text: str
    """What closes an answer, with the space before it."""
    token: str | None
    """The one token in which that ends, if the vocabulary has it."""


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str], added_tokens: Collection[str]) -> None:
        self._variables = variables
        self._added_tokens = added_tokens
        try:
            self._sandbox = Sandbox(source)
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f" in line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise InputError(
                f"The chat template is not valid Jinja{line}: {error}. Mend it, or name another with "
                "--chat-template."
            ) from None

    def prompt(self, messages: Sequence[Message]) -> str:
        """The text from which the assistant's next answer is generated."""
        return self._text(messages, None, prompt=True)

    def render(
        self, messages: Sequence[Message], tools: list[Any] | None = None
    ) -> tuple[str, list[TextSpan]]:
        """The text, and where in it the answers stand with their end markers. Weight 0 excludes one."""
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        wanted = [messages[index].get("weight") != 0 for index in answers]
        if self._sandbox.marks_answers:
            text, spans = _marked_spans(self._run(messages, tools, prompt=False))
        else:
            text = self._text(messages, tools)
            contents = self._locate_all(text, messages, tools, answers)
            if contents is None:
                contents = [self._locate(text, messages, tools, index) for index in answers]
            spans = [self._widen(text, span) for span in contents]
        if all(wanted):
            return text, spans
        if len(spans) != len(wanted):
            raise InputError(
                "The chat template does not mark each answer once, so those that are only context cannot be "
                "left out. Name another with --chat-template."
            )
        return text, [span for span, keep in zip(spans, wanted, strict=True) if keep]

    @cached_property
    def turn_end(self) -> TurnEnd:
        text = self._text([*self._opening, {"role": "assistant", "content": STAND_IN}], None)
        if STAND_IN not in text:
            raise InputError(
                "The chat template leaves out the assistant's messages. Name a Jinja template that loops "
                "over `messages` with --chat-template."
            )
        tail = text.rpartition(STAND_IN)[2]
        found = [(tail.index(token), -len(token), token) for token in self._added_tokens if token in tail]
        if not found:
            return TurnEnd(tail.rstrip() or tail, None)
        start, _, token = min(found)
        return TurnEnd(tail[:start] + token, token)

    @cached_property
    def _opening(self) -> list[Message]:
        """The shortest start of a chat that the template accepts."""
        question = [{"role": "user", "content": "?"}]
        try:
            self._text(question, None)
        except InputError:
            return [{"role": "system", "content": "."}, *question]
        return question

    @cached_property
    def _generation_prompt(self) -> str:
        without, text = self._text(self._opening, None), self.prompt(self._opening)
        return text[_shared_start(without, text) :]

    def _locate_all(
        self, text: str, messages: Sequence[Message], tools: list[Any] | None, answers: list[int]
    ) -> list[TextSpan] | None:
        """One more rendering finds every answer, if the template copies them as they are or trimmed."""
        between = self._text(_with_stand_ins(messages, set(answers)), tools).split(STAND_IN)
        if len(between) != len(answers) + 1 or not text.startswith(between[0]):
            return None
        spans, start = [], len(between[0])
        for index, after in zip(answers, between[1:], strict=True):
            content = messages[index]["content"]
            if not text.startswith(content + after, start):
                content = content.strip()
                if not text.startswith(content + after, start):
                    return None
            spans.append((start, start + len(content)))
            start += len(content) + len(after)
        return spans if start == len(text) else None

    def _locate(
        self, text: str, messages: Sequence[Message], tools: list[Any] | None, index: int
    ) -> TextSpan:
        """An answer that the template rewrites (reasoning, tool calls) is what a stand-in changes."""
        other = self._text(_with_stand_ins(messages, {index}), tools)
        start = _shared_start(text, other)
        return start, len(text) - _shared_start(text[start:][::-1], other[start:][::-1])

    def _widen(self, text: str, content: TextSpan) -> TextSpan:
        """The model writes everything from the generation prompt up to and with the end marker."""
        start, stop = content
        if prompt := self._generation_prompt:
            found = text.rfind(prompt, max(0, start - len(prompt) - LONGEST_PREAMBLE), start)
            closed = self.turn_end.text.strip()
            if found >= 0 and not (closed and closed in text[found + len(prompt) : start]):
                start = found + len(prompt)
        for marker in (self.turn_end.text, self.turn_end.text.lstrip()):
            if text.startswith(marker, stop):
                return start, stop + len(marker)
        return start, stop

    def _text(self, messages: Sequence[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        text = self._run(messages, tools, prompt)
        return MARKS.sub("", text) if self._sandbox.marks_answers else text

    def _run(self, messages: Sequence[Message], tools: list[Any] | None, prompt: bool) -> str:
        chat = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompt}
        try:
            return self._sandbox.render({**self._variables, **chat})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(
                f"The chat template failed: {str(error)[:300] or type(error).__name__}. "
                "Mend the chat, or name another template with --chat-template."
            ) from None


def _shared_start(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071


def _with_stand_ins(messages: Sequence[Message], indices: Collection[int]) -> list[Message]:
    stand_in = {"role": "assistant", "content": STAND_IN}
    return [stand_in if index in indices else message for index, message in enumerate(messages)]


def _marked_spans(marked: str) -> tuple[str, list[TextSpan]]:
    spans, depth, start = [], 0, 0
    for removed, mark in enumerate(MARKS.finditer(marked)):
        depth += 1 if mark[0] == OPEN else -1
        if mark[0] == OPEN and depth == 1:
            start = mark.start() - removed
        elif depth == 0:
            spans.append((start, mark.start() - removed))
    return MARKS.sub("", marked), spans
