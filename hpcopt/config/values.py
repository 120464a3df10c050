"""Checks settings that come as values, from a run file or from Python, against their types."""

import datetime
import difflib
from collections.abc import Iterable, Mapping
from functools import cache
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from hpcopt.config.groups.base import flag
from hpcopt.config.settings import OPTIONS, Settings, with_tuples, with_zero_as_stage
from hpcopt.errors import InputError

_ELSEWHERE = {"--lr": "--learning-rate", "--batch-size": "--global-batch-size", "--steps": "--max-steps"}
"""What other trainers call our flags."""
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@cache
def kinds() -> dict[str, Any]:
    """Each setting's type, without its None."""
    hints = get_type_hints(Settings)
    return {
        name: next(t for t in get_args(hint) if t is not NoneType) if NoneType in get_args(hint) else hint
        for name, hint in hints.items()
    }


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(_ELSEWHERE.get(word, word), list(known), 1)
    return f" Did you mean {close[0]}?" if close else ""


def refuse_empty(name: str, value: object) -> None:
    if value == "" or (isinstance(value, list | tuple) and "" in value):
        raise InputError(f"{flag(name)} is empty; is a shell variable unset?", "Give it a value, or drop it.")


def checked(given: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """By the settings' names. `origin` is what errors call the place that gave them."""
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = key.strip().lower().replace("-", "_")
        if name not in OPTIONS and name != "zero":
            ours = _ELSEWHERE.get(flag(name), name).lstrip("-").replace("-", "_")
            hint = suggestion(ours, OPTIONS) or " The keys are the flags in --help-all."
            raise InputError(f"{origin}: unknown key {key!r}.{hint}")
        if name in values:
            raise InputError(f"{origin} sets {name} twice, in two spellings. Keep one.")
        if name == "zero" and not isinstance(value, bool):
            raise InputError(f"{origin}: {key} is {value!r}. Give {_TYPE_NAMES[bool]}.")
        try:
            values[name] = value if name == "zero" else _typed(name, value, f"{origin}: {key}")
        except (OverflowError, ValueError, RecursionError):
            raise InputError(
                f"{origin}: the value of {key} is too large.", "See --help-all for what it takes."
            ) from None
    return with_tuples(with_zero_as_stage(values))


def _typed(name: str, value: Any, place: str) -> Any:
    kind = kinds()[name]
    if get_origin(kind) is Literal:
        wanted, fits = f"one of {', '.join(get_args(kind))}", value in get_args(kind)
    elif kind == int | str:
        wanted, fits = "a whole number or text", type(value) in (int, str)
    elif kind == tuple[float, ...]:
        wanted = "a list of numbers"
        fits = isinstance(value, list) and all(type(v) in (int, float) for v in value)
        value = list(map(float, value)) if fits else value
    elif get_origin(kind) is tuple:
        value = [value] if isinstance(value, str) else value
        wanted = "a path or a list of paths" if OPTIONS[name].path else "text or a list of texts"
        fits = isinstance(value, list) and all(isinstance(v, str) for v in value)
    else:
        if isinstance(value, bool) and OPTIONS[name].bare is not None:
            value = OPTIONS[name].bare if value else 0
        elif type(value) in (int, float) and (kind is float or OPTIONS[name].numeric):
            value = kind(value)
        elif isinstance(value, datetime.time) and "TIME" in (OPTIONS[name].metavar or ""):
            value = value.isoformat()
        elif name == "lora_targets" and isinstance(value, list):
            value = ",".join(map(str, value))
        wanted, fits = _TYPE_NAMES[kind], type(value) is kind
    if not fits:
        raise InputError(f"{place} is {value!r}. Give {wanted}.")
    return value
