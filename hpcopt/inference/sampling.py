"""Picks tokens from logits, and turns them into text as they come."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcopt.data.tokenizer.tokenizer import Tokenizer
from hpcopt.errors import HpcoptError, InputError

_UNFINISHED = "\ufffd"
_CONTEXT = 16


class LogitsError(HpcoptError):
    pass


def check_finite(logits: NDArray[Any]) -> None:
    if not np.isfinite(logits).all():
        raise LogitsError(
            "The logits are not finite. Use a wider --precision, and check the model's weights."
        )


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def check(self) -> None:
        for flag, value, holds, wanted in (
            ("max-new-tokens", self.max_new_tokens, self.max_new_tokens >= 1, "1 or more"),
            ("temperature", self.temperature, 0 <= self.temperature < math.inf, "a finite number, 0 or more"),
            ("top-k", self.top_k, self.top_k >= 0, "0 or more"),
            ("top-p", self.top_p, 0 < self.top_p <= 1, "a number above 0 and at most 1"),
            ("seed", self.seed, self.seed >= 0, "0 or more"),
        ):
            if not holds:
                raise InputError(f"--{flag} is {value}. Give {wanted}.")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise InputError(
                "--top-k and --top-p would be ignored without --temperature. Give one, such as 0.7."
            )

    def pick(self, logits: NDArray[np.float32], random: np.random.Generator) -> int:
        check_finite(logits)
        if not self.temperature:
            return int(logits.argmax())
        narrowed = self.top_k or self.top_p < 1
        values = np.sort(logits)[::-1][: self.top_k or None] if narrowed else logits
        with np.errstate(over="ignore"):
            sums = np.exp((values.astype(np.float64) - logits.max()) / self.temperature).cumsum()
        kept = sums[np.searchsorted(sums, self.top_p * sums[-1])]
        place = int(np.searchsorted(sums, random.random() * kept, "right"))
        if not narrowed:
            return place
        # The token at that place of a stable argsort, which would take many times as long as the sort.
        return int(np.flatnonzero(logits == values[place])[place - (logits > values[place]).sum()])


def _context(ids: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """The last few, from where a character starts. Decoding all for each token would take quadratic time."""
    ends = (ids[-count:] for count in range(_CONTEXT, 2 * _CONTEXT))
    return list(next((end for end in ends if not tokenizer.decode(end).startswith(_UNFINISHED)), ids))


def as_text(tokens: Iterable[int], tokenizer: Tokenizer, before: Sequence[int] = ()) -> Iterator[str]:
    """The text of each token, held back while a character still lacks some of its bytes.

    A token's text can depend on the one before, as in the space that opens a word; `before` is that context.
    """
    ids = _context(before, tokenizer)
    text = tokenizer.decode(ids)
    shown = len(text)
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)
        if not text.endswith(_UNFINISHED) and len(text) > shown:
            yield text[shown:]
            ids = _context(ids, tokenizer)
            shown = len(text := tokenizer.decode(ids))
    if len(text) > shown:
        yield text[shown:]
