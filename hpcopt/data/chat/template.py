"""A chat template, and what it expects of the messages that it is given."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateSyntaxError

from hpcopt.data.chat.sandbox import CLOSE, OPEN, Sandbox
from hpcopt.data.chat.tool_calls import with_text_arguments
from hpcopt.data.read.examples import REASONING, Chat, Message
from hpcopt.errors import InputError

STAND_IN = "\ud802"
"""Takes the place of an answer, to show where the template puts it. No valid text has it."""
MARKS = re.compile(f"[{OPEN}{CLOSE}]")
_LIKE_A_MARKER = re.compile(
    r"\s*+(?:<s>|<bos>)?\s*+(<[|\uff5c][\w\u2581]+[|\uff5c]>|\[INST\]|<start_of_turn>)"
)


@dataclass(frozen=True)
class TurnEnd:
    text: str
    """What closes an answer, with the space before it."""
    token: str | None
    """The one token in which that ends, if the vocabulary has it."""


class ChatTemplate:
    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        added_tokens: Collection[str],
        origin: str = "",
        now: Callable[[], datetime] = datetime.now,
    ) -> None:
        self.name = f"the chat template of {origin}" if origin else "the chat template"
        self._words = frozenset(re.findall(r"\w+", source))
        self._added_tokens = added_tokens
        self._variables = {**variables, "strftime_now": lambda form: now().strftime(form)}
        self.knows_think_tags = "</think>" in source
        try:
            self._sandbox = Sandbox(source)
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f" in line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise InputError(
                f"The chat template is not valid Jinja{line}: {error}. Mend it, or name another with "
                "--chat-template."
            ) from None
        self.marks_answers = self._sandbox.marks_answers

    def mentions(self, word: str) -> bool:
        return word in self._words

    def text(self, messages: Sequence[Message], chat: Chat | None = None, prompt: bool = False) -> str:
        """`chat` brings tools and variables. With `prompt`, the text from which the next answer is generated."""
        text = self.marked_text(messages, chat, prompt)
        return MARKS.sub("", text) if self.marks_answers else text

    def marked_text(self, messages: Sequence[Message], chat: Chat | None = None, prompt: bool = False) -> str:
        return self._run([self._as_expected(message) for message in messages], chat, prompt)

    @cached_property
    def turn_end(self) -> TurnEnd:
        text = self.text([*self.opening, {"role": "assistant", "content": STAND_IN}])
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
    def earlier_turn_end(self) -> str | None:
        """The token that closes both questions and earlier answers. OLMo 3 closes only the last with another."""
        turns = [{"role": role, "content": STAND_IN} for role in ("assistant", "user")]
        try:
            _, after_answer, after_question = self.text([*self.opening, *turns]).split(STAND_IN)
        except (InputError, ValueError):
            return None
        shared = after_answer[: shared_start(after_answer, after_question)]
        return max(filter(shared.startswith, self._added_tokens), key=len, default=None)

    @cached_property
    def stop_tokens(self) -> list[str]:
        """Those that end an answer. In harmony the end of earlier turns also parts a reasoning from its answer."""
        last, earlier = self.turn_end.token, self.earlier_turn_end
        answer = {"role": "assistant", "content": STAND_IN, REASONING: STAND_IN}
        with suppress(InputError):
            reasoned = self.text([*self.opening, answer])
            if earlier and any(earlier in between for between in reasoned.split(STAND_IN)[1:-1]):
                earlier = None
        return [token for token in (last, earlier) if token and last]

    @cached_property
    def opening(self) -> list[Message]:
        """The shortest start of a chat that the template accepts."""
        question = [{"role": "user", "content": "?"}]
        try:
            self.text(question)
        except InputError:
            return [{"role": "system", "content": "."}, *question]
        return question

    @cached_property
    def generation_prompt(self) -> str:
        without, text = self.text(self.opening), self.text(self.opening, prompt=True)
        return text[shared_start(without, text) :]

    @cached_property
    def _question_end(self) -> str:
        """What stands between a question and its answer."""
        asked = [*self.opening[:-1], {"role": "user", "content": STAND_IN}]
        return self.text(asked, prompt=True).partition(STAND_IN)[2].strip()

    def is_applied(self, chat: Chat) -> bool:
        """Whether the row's prompt has been through this template already."""
        if not chat.plain:
            return False
        (prompt, answer), end = chat.plain, self._question_end
        has_marker = end in prompt + answer and any(token in end for token in self._added_tokens)
        if not (has_marker or (end and prompt.rstrip().endswith(end))):
            if found := _LIKE_A_MARKER.match(prompt):
                raise InputError(
                    f"the prompt starts with {found[1]}, as if it had been through another template than "
                    f"{self.name}. Give rows of messages, or train them as they are with --chat-template none."
                )
            return False
        if chat.messages[0]["role"] == "system":
            raise InputError(
                "the prompt has been through the template, and the row has a system message besides. "
                "Put that into the prompt, or leave its column out with --ignore-columns."
            )
        return True

    def _as_expected(self, message: Message) -> Message:
        if message["role"] == "developer" and not self.mentions("developer"):
            message = message | {"role": "system"}
        if REASONING in message:
            message = message | dict.fromkeys(("reasoning", "thinking"), message[REASONING])
        if "tool_calls" in message and self._wants_text_arguments:
            message = message | {"tool_calls": list(map(with_text_arguments, message["tool_calls"]))}
        return message

    @cached_property
    def _wants_text_arguments(self) -> bool:
        """Such a template fails on an object, or prints it as Python does."""

        def writes_well(arguments: object) -> bool:
            call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": arguments}}
            messages = [*self.opening, {"role": "assistant", "content": "", "tool_calls": [call]}]
            try:
                return "{'k': 'v'}" not in self._run(messages, None, False)
            except InputError:
                return False

        return not writes_well({"k": "v"}) and writes_well('{"k": "v"}')

    def _run(self, messages: Sequence[Message], chat: Chat | None, prompt: bool) -> str:
        given: dict[str, Any] = {"documents": None, **self._variables, **(chat.variables if chat else {})}
        given |= {"messages": messages, "tools": chat and chat.tools, "add_generation_prompt": prompt}
        try:
            return self._sandbox.render(given)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(
                f"The chat template failed: {str(error)[:300] or type(error).__name__}. "
                "Mend the chat, or name another template with --chat-template."
            ) from None


def shared_start(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071
