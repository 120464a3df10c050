"""The trainer's settings as keyword arguments, held to the same rules."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from hpcopt.config.option import Layered, Origin
from hpcopt.config.rules import check_settings
from hpcopt.config.settings import OPTIONS, Settings
from hpcopt.errors import InputError
from hpcopt.strategy.choice import strategy_of, with_strategy_defaults

OF_A_GROUP = frozenset(
    {
        *("learning_rate", "weight_decay"),
        *("adam_beta1", "adam_beta2", "adam_eps"),
        *("momentum", "dampening", "nesterov"),
    }
)
FIXED = frozenset({"optimizer", "strategy"})
OF_ALL = (
    OF_A_GROUP
    | FIXED
    | {"max_grad_norm"}
    | {name for name, option in OPTIONS.items() if option.group == "strategy"}
)
AT_THE_START = OF_ALL | {"transport"}
"""The transport belongs to the machine, so it is no part of the saved settings."""
_KINDS = get_type_hints(Settings)


def without_flags(message: str) -> str:
    return re.sub(r"--([a-z\d-]+)", lambda match: match[1].replace("-", "_"), message)


@contextmanager
def naming_keywords() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(without_flags(error.cause), without_flags(error.remedy)) from None


def _typed(name: str, value: Any) -> Any:
    kind, is_bool = _KINDS[name], isinstance(value, bool | np.bool_)
    if get_origin(kind) is Literal:
        if isinstance(value, str) and value in get_args(kind):
            return value
        raise InputError(f"{name} is {value!r}. Give one of {', '.join(map(repr, get_args(kind)))}.")
    if name in ("mixing_ratio", "sync_group"):
        return None if value is None else str(value)
    accepted, wanted = {
        bool: (is_bool, "True or False"),
        int: (isinstance(value, Integral) and not is_bool, "a whole number"),
        float: (isinstance(value, Real) and not is_bool, "a number"),
    }[kind]
    if not accepted:
        raise InputError(f"{name} is {value!r}. Give {wanted}.")
    return kind(value)


def restored(settings: Layered, values: Mapping[str, Any]) -> Settings:
    """With these values, and nothing counted as given."""
    earlier = {name: entry.value for name, entry in settings.entries.items()}
    return Settings(facts=settings.facts).layered(Origin.DEFAULT, earlier | dict(values))


def changed(settings: Layered, changes: Mapping[str, Any], allowed: Collection[str]) -> Settings:
    """Only the changes can be refused as ignored: an earlier setting may lie idle for a while."""
    for name in changes:
        if name not in allowed:
            raise InputError(f"{name!r} cannot be set here. Use some of {', '.join(sorted(allowed))}.")
    values = {name: _typed(name, value) for name, value in changes.items()}
    result = restored(settings, {}).layered(Origin.FLAG, values)
    with naming_keywords():
        check_settings(result)
    return result


def with_defaults(given: Settings, ranks: int, on_a_node: int) -> Settings:
    """The strategy's, but without async's mixing: its heavier pushes would also magnify a user's edits."""
    with naming_keywords():
        return with_strategy_defaults(given.layered(Origin.RECIPE, {"mixing_ratio": None}), ranks, on_a_node)


def fixed_names(*settings: Settings) -> set[str]:
    """What cannot change from one of these to another."""
    return {"optimizer"}.union(*(strategy_of(each).fixed(each) for each in settings))


def as_keywords(settings: Layered, names: Collection[str]) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in sorted(names)}
