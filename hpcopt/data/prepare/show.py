"""Shows prepared rows as text, so that a user can see what is trained."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path

from hpcopt.data.tokenizer.tokenizer import Tokenizer
from hpcopt.data.tokens.token_file import TokenFile
from hpcopt.layout.batch import NO_TARGET

TARGET_START, TARGET_END = "[[", "]]"
SHOWN_TOKENS = 2048
CUT = "<<cut here>>"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show_rows(path: Path, tokenizer: Tokenizer, count: int, seq_len: int) -> Iterator[str]:
    """The first rows or pairs of a token file, each under a title, with their targets in double brackets."""
    with closing(TokenFile(path)) as file:
        for number, row in enumerate(file.rows(0, count * (2 if file.contents.pairs else 1)), 1):
            start, length = int(row["start"]), int(row["length"])
            title = f"Row {number}"
            if file.contents.marked:
                if not length:
                    continue
                title = f"Answer {(number + 1) // 2}, {'good' if number % 2 else 'bad'}"
            elif file.contents.pairs:
                title = f"Pair {(number + 1) // 2}, {'chosen' if number % 2 else 'rejected'}"
            is_cut = length > seq_len and (file.contents.pairs or not row["runs_on"])
            shown = min(length, SHOWN_TOKENS)
            tokens, labels = file.read(start, start + shown)
            targets = labels != NO_TARGET
            # Nothing comes before a row's first token to predict it.
            targets[:1] = False
            cut = min(seq_len, shown) if is_cut else shown
            notes = f", cut to --seq-len {seq_len:,}" if is_cut else ""
            notes += f", of which the first {shown:,} are shown" if shown < length else ""
            yield f"{title}: {length:,} tokens{notes}; targets are in {TARGET_START} {TARGET_END}"
            text = _marked(tokens[:cut].tolist(), targets[:cut].tolist(), tokenizer)
            lost = _marked(tokens[cut:].tolist(), [False] * (shown - cut), tokenizer)
            yield text + CUT + lost if cut < shown else text


def _marked(tokens: list[int], targets: list[bool], tokenizer: Tokenizer) -> str:
    def spell(ids: list[int]) -> str:
        return tokenizer.decode(ids) if tokenizer.has_vocabulary else " ".join(map(str, ids))

    # Tokens decoded apart would lose spaces and split characters, so the marks go into the whole text.
    text, parts, token, done = spell(tokens), [], 0, 0
    for is_target, run in groupby(targets):
        token += len(list(run))
        stop = min(len(spell(tokens[:token])), len(text))
        parts.append(TARGET_START + text[done:stop] + TARGET_END if is_target else text[done:stop])
        done = stop
    return CONTROL.sub(lambda found: repr(found[0])[1:-1], "".join(parts))
