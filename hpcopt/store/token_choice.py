"""Chooses the tokens whose rows are trained beside the adapters, and finds those that a model never learnt."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hpcopt.config.groups.model import NO_TOKENS
from hpcopt.config.settings import Settings
from hpcopt.data.tokenizer.files import CONFIG, VOCABULARY
from hpcopt.data.tokenizer.tokenizer import Tokenizer
from hpcopt.data.tokens.token_file import TokenFile
from hpcopt.engine.state import Source
from hpcopt.errors import InputError
from hpcopt.layout.spans import Span, cut, share
from hpcopt.layout.tensors import Tensor
from hpcopt.store.hf.source import ModelSource
from hpcopt.store.hf.weights import token_tables

AUTO = "auto"

_ALIKE = 0.05
"""Of a typical row's length. The markers of SmolLM2-135M are 0.02 from another row; its Instruct's are 0.12."""
_AT_EACH_END = 1024
_BAND = 64
_SAMPLED_BANDS = 32
_TOKENS_SEARCHED = 1 << 22
"""Of each source."""


@dataclass(frozen=True)
class Chosen:
    tokens: Mapping[str, int] = field(default_factory=dict)
    guessed: bool = False
    """Whether `auto` took every marker, for want of the weights."""
    if_used: frozenset[int] = frozenset()
    """Those that only `auto` asks for. A row that the data never uses would learn nothing."""


def tokenizer_size(tokenizer: Tokenizer) -> int:
    """One more than its largest id."""
    if not tokenizer.has_vocabulary:
        raise InputError(
            f"--grow-vocab needs the model's {VOCABULARY}, and it has none.", "Add it, or drop that."
        )
    tokenizer.encode_texts([""])  # Refuses damaged files, which are read below.
    files = tokenizer.files()
    stored, config = json.loads(files[VOCABULARY]), json.loads(files[CONFIG])
    vocabulary = stored["model"]["vocab"]
    ids = [*vocabulary.values()] if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
    ids += [token["id"] for token in stored.get("added_tokens") or ()]
    return int(max([*ids, *map(int, config.get("added_tokens_decoder") or ())])) + 1


def choose_tokens(
    words: Sequence[str], tokenizer: Tokenizer, source: ModelSource, base: Source | None
) -> Chosen:
    """`words` are those of --train-tokens. Without a `base` to look at, `auto` is every marker."""
    if NO_TOKENS in words and len(words) > 1:
        raise InputError(f"--train-tokens names {NO_TOKENS} beside other tokens.", "Drop one or the other.")
    tokens = {word: _token_id(word, tokenizer, source) for word in words if word not in (AUTO, NO_TOKENS)}
    if AUTO not in words:
        return Chosen(tokens)
    markers = _markers(tokenizer, source)
    if base is not None:
        markers = _never_learnt(markers, source, base)
    if_used = frozenset(markers.values()).difference(tokens.values())
    return Chosen(markers | tokens, base is None and bool(markers), if_used)


def tokens_used(tokens: Iterable[int], files: Iterable[Path]) -> set[int]:
    """Those that stand near the start of some token file."""
    wanted, used = np.array(list(tokens), np.int32), set[int]()
    for path in files if wanted.size else ():
        with closing(TokenFile(path)) as file:
            for ids in file.read(0, min(file.contents.tokens, _TOKENS_SEARCHED)):
                used.update(wanted[np.isin(wanted, ids)].tolist())
    return used


def unlearnt_in_data(
    tokenizer: Tokenizer, source: ModelSource, base: Source, settings: Settings, files: Iterable[Path]
) -> list[str]:
    """The markers that the model never learnt, that stay frozen, and that the token files use."""
    markers = _markers(tokenizer, source)
    frozen = {text: token for text, token in markers.items() if token not in settings.token_rows}
    unlearnt = _never_learnt(frozen, source, base)
    used = tokens_used(unlearnt.values(), files)
    return [text for text, token in unlearnt.items() if token in used]


def _markers(tokenizer: Tokenizer, source: ModelSource) -> dict[str, int]:
    markers = {}
    with suppress(InputError):  # Rows of ids need no tokenizer that works.
        markers = dict(tokenizer.markers)
        if markers and (stop := source.notes.stop_token) is not None:
            markers[tokenizer.decode([stop])] = stop
    return {text: token for text, token in markers.items() if token < source.new_tokens.start}


def _token_id(word: str, tokenizer: Tokenizer, source: ModelSource) -> int:
    if match := re.fullmatch(r"id:([0-9]{1,10})", word):
        ids = [int(match[1])]
    else:
        ids = tokenizer.encode_texts([word.encode(errors="replace").decode()])[0].tolist()
    if len(ids) != 1:
        raise InputError(
            f"--train-tokens names {word!r}, which is {len(ids)} tokens for this tokenizer.",
            "Give each token as an argument of its own, as its text or as id:NUMBER. A new token must be "
            "added to the tokenizer first.",
        )
    if ids[0] >= source.spec.vocab:
        raise InputError(
            f"--train-tokens names {word!r}, and {source.name} has rows only for ids below {source.spec.vocab}.",
            "Add --grow-vocab if the tokenizer has that token.",
        )
    return ids[0]


def _never_learnt(markers: Mapping[str, int], source: ModelSource, base: Source) -> dict[str, int]:
    """A row that training never told apart is close to zero, to the mean row, or to another such row."""
    if not markers:
        return {}
    tokens, vocab = list(markers.values()), source.new_tokens.start
    gaps = np.min([_gaps(tokens, table, vocab, base) for table in token_tables(source.spec)], axis=0)
    return {text: token for (text, token), gap in zip(markers.items(), gaps, strict=True) if gap < _ALIKE}


def _gaps(tokens: list[int], table: Tensor, vocab: int, base: Source) -> list[float]:
    """Each token's distance to the nearest of those, in typical lengths. Only a few thousand rows are read."""

    def read(rows: Span) -> np.ndarray:
        return base.read(table, (rows, Span(0, table.shape[1]))).astype(np.float64)

    own = np.concatenate([read(Span(token, token + 1)) for token in tokens])
    total, lengths = np.zeros(table.shape[1]), []
    for part in (share(vocab, _SAMPLED_BANDS, index) for index in range(min(vocab, _SAMPLED_BANDS))):
        sample = read(Span(part.start, min(part.stop, part.start + _BAND)))
        total += sample.sum(axis=0)
        lengths += np.linalg.norm(sample, axis=1).tolist()
    squares = (own * own).sum(axis=1)
    nearest = np.minimum(squares, ((own - total / len(lengths)) ** 2).sum(axis=1))
    for band in cut([Span(0, vocab)], _BAND):
        at_an_end = band.start < _AT_EACH_END or band.stop > vocab - _AT_EACH_END
        if not (at_an_end or any(band.start - _BAND <= token < band.stop + _BAND for token in tokens)):
            continue  # No added tokens lie here.
        others = read(band)
        distances = squares[:, None] + (others * others).sum(axis=1) - 2 * own @ others.T
        distances[np.array(tokens)[:, None] == np.arange(*band)] = np.inf
        nearest = np.minimum(nearest, distances.min(axis=1))
    return list(np.sqrt(nearest.clip(0)) / (np.median(lengths) or 1))
