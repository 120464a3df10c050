"""Finds the answers in what a template makes of a chat."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import pairwise

from hpcopt.data.chat.sandbox import OPEN
from hpcopt.data.chat.template import MARKS, STAND_IN, ChatTemplate, shared_start
from hpcopt.data.read.examples import UNTRAINED, Chat, Message
from hpcopt.errors import InputError

TextSpan = tuple[int, int]

_RESULT = "zqresultqz"
LONGEST_PREAMBLE = 64
"""Characters that a template may put between its generation prompt and an answer, such as `<think>`."""


def render(template: ChatTemplate, chat: Chat) -> tuple[str, list[TextSpan]]:
    """The text, and where in it the targets stand: the answers with their end markers."""
    messages = chat.messages
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if template.marks_answers:
        text, spans = _marked_spans(template.marked_text(messages, chat))
    else:
        text = template.text(messages, chat)
        # Many templates treat the last answer apart.
        contents = _locate_all(template, text, chat, answers)
        contents = contents or _locate_all(template, text, chat, answers[:-1])
        contents += [_locate(template, text, chat, index) for index in answers[len(contents) :]]
        spans = [_widen(template, text, span, before[1]) for before, span in pairwise([(0, 0), *contents])]
    if not any(messages[index].get("weight") == 0 or UNTRAINED in messages[index] for index in answers):
        return text, spans
    if len(spans) != len(answers):
        raise InputError(
            "The chat template does not mark each answer once, so those that are only context cannot be "
            "left out. Name another with --chat-template."
        )
    pairs = zip(spans, answers, strict=True)
    return text, [part for span, index in pairs for part in _trained_parts(text, span, messages[index])]


def _trained_parts(text: str, span: TextSpan, message: Message) -> list[TextSpan]:
    if message.get("weight") == 0:
        return []
    if UNTRAINED not in message:
        return [span]
    content, parts, start = message["content"], [], span[0]
    if (found := text.find(content.strip(), *span)) < 0:
        raise InputError(
            "The chat template rewrites an answer of which only parts are targets, so those cannot be found. "
            "Name another with --chat-template."
        )
    shift = found - (len(content) - len(content.lstrip()))
    for first, last in message[UNTRAINED]:
        parts.append((start, max(found, shift + first)))
        start = min(shift + last, found + len(content.strip()))
    return [(first, last) for first, last in (*parts, (start, span[1])) if first < last]


def _locate_all(template: ChatTemplate, text: str, chat: Chat, answers: list[int]) -> list[TextSpan]:
    """One more rendering finds every answer, if what stands between them does not depend on them. Else none."""
    if not answers:
        return []
    messages = _with_stand_ins(chat.messages, set(answers))
    try:
        between = template.text(messages, chat).split(STAND_IN)
        if not _keeps_tools(template, messages, chat):
            return []
    except InputError:  # A template may insist on the call that a tool answers.
        return []
    if len(between) != len(answers) + 1 or not text.startswith(between[0]):
        return []
    spans, start, marker = [], len(between[0]), template.turn_end.token
    for index, after in zip(answers, between[1:], strict=True):
        message = chat.messages[index]
        copies = () if "tool_calls" in message else (message["content"], message["content"].strip())
        stop = next((start + len(copy) for copy in copies if text.startswith(copy + after, start)), None)
        if stop is None:  # It is rewritten, so it runs up to the marker that ends the turn.
            stop = text.find(after, start)
            if not (marker and marker in after and stop >= 0) or marker in text[start:stop]:
                return []
        spans.append((start, stop))
        start = stop + len(after)
    return spans if start == len(text) else []


def _keeps_tools(template: ChatTemplate, messages: list[Message], chat: Chat) -> bool:
    """Gemma 4 leaves out the results of calls that are gone, and they would pass for a part of the answer."""
    results = sum(message["role"] == "tool" for message in messages)
    probed = [each | {"content": _RESULT} if each["role"] == "tool" else each for each in messages]
    return probed == messages or template.text(probed, chat).count(_RESULT) >= results


def _locate(template: ChatTemplate, text: str, chat: Chat, index: int) -> TextSpan:
    """An answer that the template rewrites (reasoning, tool calls) is what a stand-in changes."""
    if "tool_calls" in chat.messages[index]:
        with suppress(InputError):
            if span := _locate_call(template, text, chat, index):
                return span
    return _changed(text, template.text(_with_stand_ins(chat.messages, {index}), chat))


def _locate_call(template: ChatTemplate, text: str, chat: Chat, index: int) -> TextSpan | None:
    """What follows a call may depend on it, so the stand-in goes into the chat as it was up to there."""
    so_far, message = chat.messages[: index + 1], chat.messages[index]
    shorter = template.text(so_far, chat)
    written = shorter[slice(*_changed(shorter, template.text(_with_stand_ins(so_far, {index}), chat)))]
    calls = [call | {"function": call["function"] | {"name": STAND_IN}} for call in message["tool_calls"]]
    renamed = [*so_far[:-1], message | {"tool_calls": calls}, *chat.messages[index + 1 :]]
    name_at = shared_start(text, template.text(renamed, chat))
    start = text.rfind(written, max(0, name_at - len(written)), name_at + len(written))
    return (start, start + len(written)) if start >= 0 and name_at < len(text) else None


def _changed(text: str, other: str) -> TextSpan:
    start = shared_start(text, other)
    return start, len(text) - shared_start(text[start:][::-1], other[start:][::-1])


def _widen(template: ChatTemplate, text: str, content: TextSpan, earliest: int) -> TextSpan:
    """The model writes all from the generation prompt, if one follows `earliest`, up to and with the end marker."""
    start, stop = content
    end = template.turn_end.text
    if prompt := template.generation_prompt:
        found = text.rfind(prompt, max(earliest, start - len(prompt) - LONGEST_PREAMBLE), start)
        if found >= 0 and not (end.strip() and end.strip() in text[found + len(prompt) : start]):
            start = found + len(prompt)
    for marker in (end, end.lstrip()):
        if text.startswith(marker, stop):
            return start, stop + len(marker)
    earlier = (template.turn_end.token and template.earlier_turn_end) or ""
    return start, stop + len(earlier) if text.startswith(earlier, stop) else stop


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
