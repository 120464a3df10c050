"""Carries a SentencePiece model's own files to its export. hpcopt does not read them, but llama.cpp does."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path

from hpcopt.data.tokenizer.files import VOCABULARY
from hpcopt.errors import InputError

SENTENCEPIECE = "tokenizer.model"
FILES = (SENTENCEPIECE, "added_tokens.json")
_FALLS_BACK = re.compile(r'"byte_fallback": ?true')


def read_files(folder: Path | None) -> dict[str, str]:
    """In Base64, since a checkpoint keeps its tokenizer's files as text."""
    if folder is None or not (folder / SENTENCEPIECE).is_file():
        return {}
    try:
        found = (folder / name for name in FILES if (folder / name).is_file())
        return {path.name: base64.b64encode(path.read_bytes()).decode() for path in found}
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.", "Check the file.") from None


def write_files(files: Mapping[str, str], folder: Path) -> None:
    for name in files.keys() & FILES:
        (folder / name).write_bytes(base64.b64decode(files[name]))


def is_missing(files: Mapping[str, str]) -> bool:
    """A tokenizer.json that falls back to bytes was converted from SentencePiece."""
    return SENTENCEPIECE not in files and bool(_FALLS_BACK.search(files.get(VOCABULARY, "")))
