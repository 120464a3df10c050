"""Makes prompts of the rows that training reads, and compares a model's answers with the rows' own."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from hpcopt.config.option import Origin
from hpcopt.config.settings import Settings
from hpcopt.data.chat.dropped import THOUGHT
from hpcopt.data.read.columns import NAMES, NAMING_SETTINGS, Columns
from hpcopt.data.read.examples import (
    ROW_LIMIT,
    Chat,
    Example,
    Location,
    Message,
    Preferred,
    Tally,
    Text,
    Tokenised,
)
from hpcopt.data.read.reader import ExampleReader
from hpcopt.data.rewards import Scored
from hpcopt.data.tokenizer.tokenizer import NO_TEMPLATE, Tokenizer
from hpcopt.errors import InputError
from hpcopt.inference.generate import check_prompt, require_vocabulary
from hpcopt.layout.batch import NO_TARGET
from hpcopt.layout.spec import ModelSpec
from hpcopt.store.trained_model import TrainedModel

_LONGEST_TOKEN = 128
"""Characters. A text that would be too long even so is not read to its end."""

Record = dict[str, Any]
"""A line of the output."""

_REASONING_END = re.compile(
    "|".join(map(re.escape, (THOUGHT, "<|channel|>final<|message|>", "<channel|>", "[/THINK]")))
)


@dataclass(frozen=True)
class Prompt:
    row: int
    """Counts the prompts of all files, from 1."""
    place: Location
    ids: list[int]
    shown: str | list[Message] | None
    """As the output has it. None for a row of ids."""
    reference: str | list[int] | None = None
    """The row's own answer."""
    templated: bool = False
    columns: dict[str, Any] = field(default_factory=dict)
    """For rewards."""


@dataclass(frozen=True)
class Policy:
    """The model that is trained, as prompts see it."""

    name: str
    spec: ModelSpec
    own_tokenizer: Tokenizer

    def tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        return self.own_tokenizer


def with_columns(model: TrainedModel, asked: Settings, files: Sequence[Path]) -> Settings:
    """A run's columns serve where the user names none and the first row has them."""
    if model.checkpoint:
        asked = asked.layered(Origin.CHECKPOINT, model.settings.values({"ignore_columns"}))
    if model.checkpoint and not asked.given & set(NAMING_SETTINGS):
        own = asked.layered(Origin.CHECKPOINT, model.settings.values(NAMING_SETTINGS))
        with suppress(InputError):
            next(iter(ExampleReader(files, Columns(own, prompts_alone=True), Tally())), None)
            return own
    return asked


def is_chat(flag: bool | None, system: str | None) -> bool | None:
    if system is not None and flag is False:
        raise InputError("--system would be ignored with --no-chat.", "Drop one.")
    return flag if system is None else True


class Prompts:
    def __init__(
        self,
        model: TrainedModel | Policy,
        settings: Settings,
        files: Sequence[Path],
        chat: bool | None,
        system: str | None = None,
        reads_all: bool = False,
        trains: bool = False,
    ) -> None:
        """`chat` is the flag. Without it, plain text is continued and other rows go through the template."""
        chat = is_chat(chat, system)
        self._model, self._files, self._chat, self._system = model, files, chat, system
        self.settings, self.tokenizer = settings, model.tokenizer(settings.chat_template)
        self._encoder = model.tokenizer(NO_TEMPLATE) if chat is False else self.tokenizer
        self._columns = Columns(settings, prompts_alone=not trains, reads_all=reads_all)
        if chat:
            _ = self.tokenizer.template
        self._opening = self.tokenizer.opening(system)

    def reader(self, tally: Tally) -> ExampleReader:
        return ExampleReader(self._files, self._columns, tally)

    def encode(self, row: int, example: Example) -> Prompt:
        assert not isinstance(example, Preferred)  # Without --objective, a pair is its chosen answer.
        try:
            if isinstance(example, Tokenised):
                prompt = self._from_ids(row, example)
            else:
                require_vocabulary(self._model.name, self.tokenizer)
                prompt = (
                    self._from_chat(row, example)
                    if isinstance(example, Chat)
                    else self._from_text(row, example)
                )
            check_prompt(prompt.ids, self._model.spec)
        except InputError as error:
            if str(error).startswith(example.place.file):
                raise
            raise example.place.error(str(error)) from None
        return prompt

    def _from_ids(self, row: int, example: Tokenised) -> Prompt:
        """The answer is the last run of targets, unless that starts the row."""
        if self._opening:
            raise InputError("--system cannot go before a row of token ids.", "Drop it, or give text.")
        ids = example.ids.tolist()
        if example.labels is not None:
            edges = np.flatnonzero(np.diff(example.labels != NO_TARGET, prepend=False, append=False))
            if len(edges) and edges[-2]:
                answer = example.labels[edges[-2] : edges[-1]].tolist()
                stops = self.tokenizer.stop_tokens
                reference = list(takewhile(lambda token: token not in stops, answer))
                return Prompt(row, example.place, ids[: edges[-2]], None, reference)
        return Prompt(row, example.place, ids, None)

    def _from_text(self, row: int, example: Text) -> Prompt:
        text, positions = "", self._model.spec.max_positions
        for block in example.blocks:
            text += block
            if len(text) > min(ROW_LIMIT, _LONGEST_TOKEN * positions):
                raise InputError(
                    f"The text is far longer than the model's max_position_embeddings of {positions:,} tokens. "
                    "Shorten it, or give each prompt a row of a JSONL or CSV file."
                )
        ids = self._encoder.encode_prompt(text, bool(self._chat), self._system)
        return Prompt(row, example.place, ids, text, templated=bool(self._chat))

    def _from_chat(self, row: int, chat: Chat) -> Prompt:
        messages, reference = chat.messages, None
        if messages and messages[-1]["role"] == "assistant":
            *messages, answer = messages
            if answer.get("weight") != 0 and not answer.get("tool_calls"):
                reference = answer["content"]
        if not messages:
            raise InputError("The chat has no message to answer. Add one, or remove the row.")
        shown = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
        alone = len(messages) == 1 and messages[0]["role"] == "user"
        if self._opening and messages[0]["role"] in ("system", "developer"):
            raise InputError("The row has a system message of its own.", "Drop --system, or that message.")
        if self._opening:
            chat = replace(chat, messages=[*self._opening, *chat.messages])
        ids, templated = self._encoder.prompt_ids(chat), self._encoder.chat_template is not None
        return Prompt(row, chat.place, ids, messages[0]["content"] if alone else shown, reference, templated)

    def record(self, prompt: Prompt, tokens: list[int], stopped: bool) -> Record:
        asked = {"prompt_ids": prompt.ids} if prompt.shown is None else {"prompt": prompt.shown}
        record: Record = {"row": prompt.row, "source": str(prompt.place), **asked}
        if self.tokenizer.has_vocabulary:
            # A token's text can depend on the one before, as in the space that opens a word.
            before, decode = [] if prompt.templated else prompt.ids, self.tokenizer.decode
            record["completion"] = decode(before + tokens)[len(decode(before)) :]
        if prompt.shown is None:
            record["completion_ids"] = tokens
        if isinstance(prompt.reference, str):
            same = self._essence(record["completion"]) == self._essence(prompt.reference)
            record |= {"reference": prompt.reference, "exact_match": same}
        elif prompt.reference is not None:
            record |= {"reference_ids": prompt.reference, "exact_match": tokens == prompt.reference}
        return record | {"tokens": len(tokens), "finish_reason": "stop" if stopped else "length"}

    def scored(self, prompt: Prompt, tokens: list[int], record: Record) -> Scored:
        """A prompt that the row has as messages stays so."""
        text, reference = record.get("completion"), prompt.reference
        answer = self._essence(text or "") if isinstance(reference, str) else tokens
        reference = self._essence(reference) if isinstance(reference, str) else reference
        is_chat = isinstance(prompt.shown, str) and any(
            isinstance(prompt.columns.get(key), list) for key in ("prompt", *NAMES["messages"])
        )
        asked = [{"role": "user", "content": prompt.shown}] if is_chat else prompt.shown
        return Scored(str(prompt.place), asked, text, tokens, prompt.columns, answer, reference)

    def _essence(self, answer: str) -> str:
        return _REASONING_END.split(answer)[-1].strip().removesuffix(self._turn_end).rstrip()

    @cached_property
    def _turn_end(self) -> str:
        """Where no token ends a template's turns, the model writes their end as text."""
        with suppress(InputError):
            if not (end := self._encoder.template.turn_end).token:
                return end.text.strip()
        return ""
