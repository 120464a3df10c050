"""Shows prepared rows as text, so that a user can see what is trained."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path

from hpcopt.data.token_file import TokenFile
from hpcopt.data.tokenizer import Tokenizer
from hpcopt.layout.batch import NO_TARGET

TARGET_START, TARGET_END = "[[", "]]"
SHOWN_TOKENS = 2048
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show_rows(path: Path, tokenizer: Tokenizer, count: int) -> Iterator[str]:
    """The first rows of a token file, each under a title, with their targets in double brackets."""
    with closing(TokenFile(path)) as file:
        for number, row in enumerate(file.rows(0, count), 1):
            start, length = int(row["start"]), int(row["length"])
            tokens, labels = file.read(start, start + min(length, SHOWN_TOKENS))
            targets = labels != NO_TARGET
            # Nothing comes before a row's first token to predict it.
            targets[:1] = False
            shown = f", of which the first {SHOWN_TOKENS:,} are shown" if length > SHOWN_TOKENS else ""
            side = (", rejected", ", chosen")[number % 2] * file.contents.pairs
            yield f"Row {number}{side}: {length:,} tokens{shown}; targets are in {TARGET_START} {TARGET_END}"
            yield _marked(tokens.tolist(), targets.tolist(), tokenizer)


def _marked(tokens: list[int], targets: list[bool], tokenizer: Tokenizer) -> str:
    def spell(ids: list[int]) -> str:
        if not tokenizer.has_vocabulary:
            return " ".join(map(str, ids))
        return tokenizer.decode(ids)

    # Tokens decoded apart would lose spaces and split characters, so the marks go into the whole text.
    text, parts, token, done = spell(tokens), [], 0, 0
    for is_target, run in groupby(targets):
        token += len(list(run))
        stop = min(len(spell(tokens[:token])), len(text))
        parts.append(TARGET_START + text[done:stop] + TARGET_END if is_target else text[done:stop])
        done = stop
    return CONTROL.sub(lambda found: repr(found[0])[1:-1], "".join(parts))
