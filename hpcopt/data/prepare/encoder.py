"""Tokenises a stream of examples in batches of bounded size."""

import os
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np
import tokenizers

from hpcopt.data.chat.answers import TextSpan
from hpcopt.data.chat.dropped import Renderer
from hpcopt.data.read.cells import check_characters
from hpcopt.data.read.examples import (
    ROW_LIMIT,
    Chat,
    Example,
    Ids,
    Location,
    Preferred,
    Tally,
    Text,
    Tokenised,
)
from hpcopt.data.read.slices import CONTEXT, SAFE_CUTS
from hpcopt.data.tokenizer.tokenizer import Tokenizer
from hpcopt.data.tokens.token_format import OWN_TOKEN
from hpcopt.data.tokens.token_writer import RowPart
from hpcopt.errors import InputError
from hpcopt.layout.batch import NO_TARGET

CHUNK = 1 << 14
"""Characters of a long text that one core tokenises at a time."""
BATCH_CHARACTERS = (1 << 17) * min(os.cpu_count() or 1, 32)
COST_OF_A_ROW = 64


@dataclass(frozen=True)
class _Job:
    """Text that waits for its tokens."""

    place: Location
    text: str
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    answers: list[TextSpan] | None = None
    """The targets; None is everything."""
    context: str = ""
    """The end of the chunk before, without which a chunk would be tokenised as the start of a text."""
    last: bool = True


class Encoder:
    def __init__(self, tokenizer: Tokenizer, tally: Tally) -> None:
        self._tokenizer = tokenizer
        self._tally = tally
        self.renderer = Renderer(tally)
        self.used_tokenizer = False
        self.used_template = False

    def encode(self, examples: Iterable[Example]) -> Iterator[list[RowPart]]:
        """The library tokenises one batch on all cores while others' results are copied out, and the next is read."""
        with ThreadPoolExecutor(2) as pool:
            running: deque[Future[list[RowPart]]] = deque()
            for batch in self._batches(examples):
                running.append(pool.submit(self._run, batch))
                if len(running) > 2:
                    yield running.popleft().result()
            yield from (each.result() for each in running)

    def _batches(self, examples: Iterable[Example]) -> Iterator[list[_Job | RowPart]]:
        batch: list[_Job | RowPart] = []
        size = 0
        for example in examples:
            for job in self._jobs(example):
                batch.append(job)
                size += COST_OF_A_ROW + len(job.text if isinstance(job, _Job) else job.tokens)
                if size >= BATCH_CHARACTERS:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _jobs(self, example: Example) -> Iterable[_Job | RowPart]:
        if isinstance(example, Preferred):
            absent = RowPart(example.place, np.empty(0, np.int32), np.empty(0, np.int32))
            chosen, rejected = (
                list(self._jobs(side)) if side else [absent] for side in (example.chosen, example.rejected)
            )
            return chosen + rejected if chosen and rejected else []
        if isinstance(example, Tokenised):
            return self._as_it_is(example)
        self.used_tokenizer = True
        if isinstance(example, Text):
            return self._text_jobs(example)
        self.used_template = True
        if not example.messages:
            self._tally.add("empty rows dropped", example.place)
            return []
        if example.plain and self._tokenizer.chat_template is None:
            self._tally.add("prompts joined to their answers without a chat template", example.place)
            prompt, answer = example.plain
            answer = answer.rstrip() if self._tokenizer.ending(answer) else answer
            answers = [(len(prompt), len(prompt) + len(answer))]
            before, after = self._tokenizer.start_tokens, self._end_after(answer)
            return [_Job(example.place, prompt + answer, before, after, answers)]
        return [self._chat_job(example)]

    @property
    def _end(self) -> tuple[int, ...]:
        return () if self._tokenizer.end_token is None else (self._tokenizer.end_token,)

    def _end_after(self, text: str) -> tuple[int, ...]:
        return () if self._tokenizer.ending(text) else self._end

    def _as_it_is(self, row: Tokenised) -> list[RowPart]:
        if not len(row.ids):
            self._tally.add("empty rows dropped", row.place)
            return []
        if row.labels is None or np.array_equal(row.labels, row.ids):
            return [RowPart(row.place, row.ids)]
        return [RowPart(row.place, row.ids, np.where(row.labels == row.ids, np.int32(OWN_TOKEN), row.labels))]

    def _text_jobs(self, text: Text) -> Iterator[_Job]:
        before, context = () if text.context else self._tokenizer.start_tokens, text.context
        for chunk, ends in _chunks(text.blocks):
            last = ends and text.last
            after = self._end_after(context + chunk) if last else ()
            yield _Job(text.place, chunk, before, after, context=context, last=last)
            before, context = (), chunk[-CONTEXT:]

    def _chat_job(self, chat: Chat) -> _Job:
        if sum(len(message["content"]) for message in chat.messages) > ROW_LIMIT:
            raise chat.place.too_large()
        try:
            template = self._tokenizer.template_for(chat)
            self.renderer.check_unread(template, chat)
            if chat.plain and template.is_applied(chat):
                self._tally.add("rows that had been through the chat template already", chat.place)
                prompt, end = self._tokenizer.with_template_start(chat.plain[0]), template.turn_end.text
                text = prompt + self._unclosed(chat.plain[1]).removesuffix(end) + end
                answers = [(len(prompt), len(text))]
            else:
                self._tally.add("rows put through the chat template", chat.place)
                messages = [
                    m | {"content": self._unclosed(m["content"])} if m["role"] == "assistant" else m
                    for m in chat.messages
                ]
                text, answers = self.renderer.render(template, replace(chat, messages=messages))
        except InputError as error:
            has_place = str(error).startswith(f"{chat.place}:")
            raise (error if has_place else chat.place.error(str(error))) from None
        check_characters(text, chat.place)
        last = chat.messages[-1]
        if template.turn_end.token or not answers or last["role"] != "assistant" or last.get("weight") == 0:
            return _Job(chat.place, text, answers=answers)
        # No token ends a turn, so the model must learn to follow the marker with one that stops it.
        self._tally.add("chats closed with the end token, as no token ends the template's turns", chat.place)
        return _Job(chat.place, text, after=self._end, answers=[*answers[:-1], (answers[-1][0], len(text))])

    def _unclosed(self, answer: str) -> str:
        """The template writes the end of the turn."""
        return answer.removesuffix(self._tokenizer.ending(answer))

    def _run(self, batch: list[_Job | RowPart]) -> list[RowPart]:
        jobs = [job for job in batch if isinstance(job, _Job)]
        texts = [job.context + job.text for job in jobs if job.answers is None]
        chats = [job.text for job in jobs if job.answers is not None]
        ids = iter(self._tokenizer.encode_texts(texts) if texts else ())
        encodings = iter(self._tokenizer.encode_with_offsets(chats) if chats else ())
        parts = []
        for job in batch:
            if isinstance(job, RowPart):
                parts.append(job)
            elif job.answers is None:
                parts.append(self._text_part(job, next(ids)))
            else:
                parts.append(_chat_part(job, job.answers, next(encodings)))
        return parts

    def _text_part(self, job: _Job, ids: Ids) -> RowPart:
        if job.context:
            (known,) = self._tokenizer.encode_texts([job.context])
            clean_cut = np.array_equal(ids[: len(known)], known)
            ids = ids[len(known) :] if clean_cut else self._tokenizer.encode_texts([job.text])[0]
        return RowPart(job.place, _enclosed(ids, job)[0], last=job.last)


def _enclosed(ids: Ids, job: _Job) -> tuple[Ids, int]:
    """Adds the start and end tokens that the text does not spell out itself. Also says where `ids` start."""
    before = () if tuple(ids[: len(job.before)]) == job.before else job.before
    after = () if tuple(ids[len(ids) - len(job.after) :]) == job.after else job.after
    return np.concatenate([np.array(before, np.int32), ids, np.array(after, np.int32)]), len(before)


def _chat_part(job: _Job, answers: list[TextSpan], encoding: tokenizers.Encoding) -> RowPart:
    """A token is a target if any of its characters is in an answer."""
    tokens, shift = _enclosed(np.array(encoding.ids, np.int32), job)
    labels = np.full(len(tokens), NO_TARGET, np.int32)
    labels[len(tokens) - len(job.after) :] = OWN_TOKEN
    inner, offsets = labels[shift:], encoding.offsets
    for start, stop in answers:
        first = bisect_right(offsets, start, key=itemgetter(1))
        inner[first : bisect_left(offsets, stop, key=itemgetter(0))] = OWN_TOKEN
    return RowPart(job.place, tokens, labels)


def _chunks(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Divides a text where that does not change its tokens. The flag marks the last chunk."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > 2 * CHUNK:
            cuts = (pattern.search(text, start + CHUNK, start + 2 * CHUNK) for pattern in SAFE_CUTS)
            stop = next((cut.end() for cut in cuts if cut), start + CHUNK)
            yield text[start:stop], False
            start = stop
        text = text[start:]
    yield text, True
