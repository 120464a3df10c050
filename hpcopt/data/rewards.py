"""Functions that score answers, called as TRL calls them."""

import asyncio
import inspect
import math
import numbers
import re
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Any, NamedTuple

from hpcopt.data.read.examples import Message, quoted
from hpcopt.errors import HpcoptError, InputError
from hpcopt.system.paths import user_path

Reward = str | Callable[..., Any]
"""A built-in one's name, FILE.py:FUNCTION, or the function."""
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,100})(?:\.\d{1,100})?")


class Scored(NamedTuple):
    """An answer, with all that a reward may ask for."""

    place: str
    prompt: str | list[Message] | None
    completion: str | None
    completion_ids: list[int]
    columns: dict[str, Any]
    answer: object
    reference: object
    """What the built-in ones compare: the completion without its reasoning, and the row's own, if it has one."""


def _last_number(text: object) -> Fraction | None:
    found = _NUMBER.findall(text) if isinstance(text, str) else []
    return Fraction(found[-1].replace(",", "")) if found else None


def _exact_match(each: Scored) -> float | None:
    return None if each.reference is None else float(each.answer == each.reference)


def _final_number(each: Scored) -> float | None:
    wanted = _last_number(each.reference)
    return None if wanted is None else float(_last_number(each.answer) == wanted)


BUILT_IN = {"exact_match": _exact_match, "final_number": _final_number}


GIVEN: dict[str, Callable[..., Any]] = {}
"""The functions of the running `hpcopt.fit`, by name. Settings hold only text."""


def located(name: str) -> str:
    """So that a run finds it from any folder."""
    file, _, function = name.rpartition(":")
    return f"{user_path(file).absolute()}:{function}" if file else name


def total(scores: Mapping[str, float | None]) -> float | None:
    given = [score for score in scores.values() if score is not None]
    return sum(given) if given else None


def _load(name: str) -> Callable[..., Any]:
    if name in GIVEN:
        return GIVEN[name]
    file, _, function = name.rpartition(":")
    if not (file.endswith(".py") and (path := user_path(file)).is_file()):
        raise InputError(
            f"--reward {name} names no function.", f"Give {', '.join(BUILT_IN)}, or FILE.py:FUNCTION."
        )
    sys.path.append(str(path.absolute().parent))  # For the modules beside it.
    try:
        found = runpy.run_path(str(path), run_name=path.stem).get(function)
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} failed to load: {type(error).__name__}: {error}.", "Mend it.") from error
    if not callable(found):
        raise InputError(f"{file} has no function {function!r}.", "Write --reward FILE.py:FUNCTION.")
    return found  # type: ignore[no-any-return]


def name_of(reward: Reward) -> str:
    if isinstance(reward, str):
        return reward.rpartition(":")[2]
    return getattr(reward, "__name__", type(reward).__name__)


def _keywords(answers: Sequence[Scored]) -> dict[str, list[Any]]:
    """A chat's completion is a list of one message."""
    names = dict.fromkeys(
        name for each in answers for name in each.columns if name not in ("prompt", "completion")
    )
    return {name: [each.columns.get(name) for each in answers] for name in names} | {
        "prompts": [each.prompt for each in answers],
        "completions": [
            [{"role": "assistant", "content": each.completion}]
            if isinstance(each.prompt, list)
            else each.completion
            for each in answers
        ],
        "completion_ids": [each.completion_ids for each in answers],
    }


class Rewards:
    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._functions = {
            name_of(reward): _load(reward) if isinstance(reward, str) and reward not in BUILT_IN else reward
            for reward in rewards
        }
        if len(self._functions) < len(rewards):
            raise InputError("Two rewards have the same name.", "Rename or drop one.")

    def score(self, answers: Sequence[Scored]) -> list[dict[str, float | None]]:
        """For each answer, by the rewards' names. None says that a reward does not apply to it."""
        scores = {name: self._of(name, answers) for name in self._functions if answers}
        return [dict(zip(scores, own, strict=True)) for own in zip(*scores.values(), strict=True)]

    def _of(self, name: str, answers: Sequence[Scored]) -> list[float | None]:
        def failure(each: Scored, what: str) -> HpcoptError:
            return HpcoptError(
                f"{each.place}: the reward {name} {what}.", "Mend it, and go on with --resume."
            )

        if isinstance(function := self._functions[name], str):
            return list(map(BUILT_IN[function], answers))
        try:
            result = function(**_keywords(answers))
            if inspect.iscoroutine(result):
                with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has an event loop already.
                    result = thread.submit(asyncio.run, result).result()
            values = list(result.tolist() if hasattr(result, "tolist") else result)
        except (Exception, SystemExit) as error:
            for each in answers if len(answers) > 1 else ():  # To find the row.
                self._of(name, [each])
            raise failure(answers[0], f"failed with {type(error).__name__}: {error}") from error
        if len(values) != len(answers):
            raise failure(answers[0], f"gave {len(values)} values for {len(answers)} completions")
        values = [value.item() if hasattr(value, "item") else value for value in values]
        for each, value in zip(answers, values, strict=True):
            if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
                raise failure(each, f"gave {quoted(value)}, in place of a finite number or None")
        return [None if value is None else float(value) for value in values]
