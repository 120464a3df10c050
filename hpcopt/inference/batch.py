"""Continuous batching: when an answer ends, the next prompt takes its place."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from hpcopt.inference.generate import Generator
from hpcopt.inference.prompts import Prompt
from hpcopt.inference.sampling import Sampling
from hpcopt.model.decode import Slot


@dataclass
class Answer:
    prompt: Prompt
    slot: Slot
    key: tuple[int, ...]
    """With the seed, it decides the draws."""
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    log_p: list[float] = field(default_factory=list)
    """Of each token, and of the stop token."""
    stop: int | None = None
    """The stop token that ended it, if one did."""

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    @property
    def unread(self) -> list[int]:
        return self.tokens[-1:] or self.prompt.ids[len(self.slot.tokens) :]


class Batch:
    """One replica's. Its ranks decide alike, since they see the same prompts and logits."""

    def __init__(
        self, generator: Generator, size: int, sampling: Sampling, stops: Collection[int], max_positions: int
    ) -> None:
        self._generator, self.size, self._sampling = generator, size, sampling
        self._stops, self._max_positions = stops, max_positions
        self.running: list[Answer] = []

    def _sibling(self, prompt: Prompt) -> Slot | None:
        """Of another answer to that prompt, which can spare this one its pass."""
        if self._generator.cache.recurrent or len(prompt.ids) == 1:
            return None
        return next((answer.slot for answer in self.running if answer.prompt is prompt), None)

    def admit(self, prompt: Prompt, key: tuple[int, ...] = ()) -> bool:
        """False if there is no room for it in the next pass."""
        sibling, cache = self._sibling(prompt), self._generator.cache
        tokens = (1 if sibling else len(prompt.ids)) + sum(len(answer.unread) for answer in self.running)
        if len(self.running) == self.size or tokens > self._generator.pass_tokens:
            return False
        if slot := cache.reserve(min(len(prompt.ids) + self._sampling.max_new_tokens, self._max_positions)):
            key = key or (prompt.row,)
            answer = Answer(prompt, slot, key, np.random.default_rng((self._sampling.seed, *key)))
            if sibling:
                cache.copy(sibling, slot, len(prompt.ids) - 1)
            # A pass takes the prompts first.
            self.running.insert(len(self.running) if sibling else 0, answer)
        return slot is not None

    def answer(self, asked: Iterable[tuple[Prompt, tuple[int, ...]]]) -> Iterator[list[Answer]]:
        """Yields after each pass what has ended. Answers to one prompt wait until the first has read it."""
        pending = deque(asked)
        while pending or self.running:
            waiting: list[tuple[Prompt, tuple[int, ...]]] = []
            while pending and len(self.running) + len(waiting) < self.size:
                if (sibling := self._sibling(pending[0][0])) and not sibling.tokens:
                    waiting.append(pending.popleft())
                elif self.admit(*pending[0]):
                    pending.popleft()
                else:
                    break
            pending.extendleft(reversed(waiting))
            yield list(self.step())

    def clear(self) -> None:
        while self.running:
            self._generator.cache.release(self.running.pop().slot)

    def step(self) -> Iterator[Answer]:
        """Adds a token to each answer, and yields those that have ended."""
        feeds = [(answer.slot, answer.unread) for answer in self.running]
        tokens = self._generator.next_tokens(feeds, self._sampling, [each.random for each in self.running])
        answers, self.running = self.running, []
        for answer, (token, log_p) in zip(answers, tokens, strict=True):
            answer.log_p.append(log_p)
            if token in self._stops:
                answer.stop = token
            else:
                answer.tokens.append(token)
            if answer.stopped or len(answer.prompt.ids) + len(answer.tokens) == answer.slot.rows.size:
                self._generator.cache.release(answer.slot)
                yield answer
            else:
                self.running.append(answer)
