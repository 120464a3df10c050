"""Turns the typed settings into flags and run-file keys."""

import argparse
import os
import string
from collections.abc import Callable, Collection, Set
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from hpcopt.config.groups.base import flag
from hpcopt.config.option import Origin
from hpcopt.config.settings import OPTIONS, Settings, with_tuples
from hpcopt.config.values import checked, kinds, refuse_empty
from hpcopt.errors import InputError
from hpcopt.store.text_file import read_toml


def flag_adder(group: argparse._ActionsContainer) -> Callable[..., None]:
    """Its function takes a flag as the help shows it: `add("--nodes N", "of the job", type=int)`."""

    def add(usage: str, text: str, **details: Any) -> None:
        names = usage.split()
        if names[-1][0].isupper():
            details["metavar"] = names.pop()
        group.add_argument(*names, help=text, **details)

    return add


def add_settings(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    parser.add_argument(
        "--config", metavar="FILE", help="a TOML run file whose keys are these flags; flags win"
    )
    group_of = cache(parser.add_argument_group)
    for name, option in OPTIONS.items():
        if names is not None and name not in names:
            continue
        add = partial(group_of(option.group).add_argument, default=argparse.SUPPRESS)
        default = option.default_text or option.default
        shown = "" if default in (None, ()) or default is False else f" (default: {default})"
        add(flag(name), help=(option.help + shown).replace("%", "%%"), **_details(name))
        if name == "zero_stage":
            add("--zero", action=_Zero, dest=name, help="the same as --zero-stage 1")


class _Zero(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, args: argparse.Namespace, values: Any, word: str | None = None) -> None:
        args.zero_stage = 0 if word == "--no-zero" else max(1, getattr(args, "zero_stage", 0))


def _details(name: str) -> dict[str, Any]:
    kind, option = kinds()[name], OPTIONS[name]
    if kind is bool:
        return {"action": "store_true" if name.startswith("no_") else argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if kind == int | str:
        return {"type": lambda word: int(word) if word.isdecimal() else word, "metavar": option.metavar}
    if name == "lora_targets":
        return {"nargs": "+", "action": "extend", "metavar": option.metavar}
    if get_origin(kind) is tuple:
        return {"nargs": "+", "action": "extend", "type": get_args(kind)[0], "metavar": option.metavar}
    bare = {} if option.bare is None else {"nargs": "?", "const": option.bare}
    return {"type": kind, "metavar": option.metavar, **bare}


def read_settings(args: argparse.Namespace, unexpanded: Collection[str] = ()) -> Settings:
    """`unexpanded` names the run file's paths whose variables only the job will have."""
    flags = with_tuples({name: value for name, value in vars(args).items() if name in OPTIONS})
    if isinstance(flags.get("lora_targets"), tuple):
        flags["lora_targets"] = ",".join(flags["lora_targets"])
    from_file = _read_run_file(Path(args.config), unexpanded) if args.config else {}
    settings = Settings.of(**flags).layered(Origin.RUN_FILE, from_file)
    for name, value in settings.values(settings.given).items():
        refuse_empty(name, value)
    return settings


def only(settings: Settings, names: Set[str]) -> Settings:
    """A run file also holds the optimizer and the layout of training, which eval and generate do not take."""
    return settings.without(*settings.given - names)


def add_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = (
        "a run folder (its best step if it kept one), FOLDER/last, a checkpoint, a model's folder, a hub "
        "id or a PEFT adapter"
    )
    add("run", metavar="RUN", help=kinds)
    add("--base", metavar="MODEL", help="where the base model is, if it has moved")
    text = "a branch, tag or commit of the hub model or base"
    add("--revision", dest="run_revision", metavar="NAME", help=text)  # Of RUN, and so no setting.


def _read_run_file(path: Path, unexpanded: Collection[str]) -> dict[str, Any]:
    given = read_toml(path, "--config", "`seq-len = 512`, in UTF-8.")
    for key in (key for key, value in given.items() if isinstance(value, dict)):
        raise InputError(f"{path} has a table [{key}]. Put every key at the top level.")
    values, keys = checked(given, path), {key.strip().lower().replace("-", "_"): key for key in given}
    paths = [name for name in values if OPTIONS[name].path and name not in unexpanded]
    return values | {name: _expanded(values[name], f"{path}: {keys[name]}") for name in paths}


def _expanded(value: str | tuple[str, ...], place: str) -> str | tuple[str, ...]:
    """A path in a run file gets what the shell would have done for a flag."""
    if isinstance(value, tuple):
        return tuple(str(_expanded(path, place)) for path in value)
    try:
        return os.path.expanduser(string.Template(value).substitute(os.environ))  # noqa: PTH111
    except KeyError as error:
        raise InputError(
            f"{place} uses ${error.args[0]}, which is not set. Set it, or write the path out."
        ) from None
    except ValueError:
        raise InputError(f"{place} has a $ that names no variable. Write $$ for the sign itself.") from None
