"""The commands as functions, for a notebook or a script under `mpirun`. Every rank calls them alike."""

import json
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from hpcopt.comm.group import Group
from hpcopt.comm.mpi import abort_on_exit, ask_for_serialized
from hpcopt.config.settings import Settings
from hpcopt.config.values import checked, refuse_empty
from hpcopt.data.read.columns import COLUMN_SETTINGS
from hpcopt.data.rewards import GIVEN, Reward, name_of
from hpcopt.errors import HpcoptError, InputError
from hpcopt.inference import evaluate as evaluating
from hpcopt.inference.answering import AnswerRequest, answer_files
from hpcopt.inference.held_out import DATA_SETTINGS
from hpcopt.inference.loaded import MACHINE_SETTINGS, open_on_ranks
from hpcopt.inference.sampling import Sampling
from hpcopt.layout.buffers import PRECISIONS
from hpcopt.store.hf import export as exporting
from hpcopt.store.trained_model import open_model
from hpcopt.system import signals
from hpcopt.system.console import Display, OnStep
from hpcopt.system.paths import naming_failure, user_path
from hpcopt.training.run import train

Name = str | os.PathLike[str]
Data = Name | Sequence[Name] | Iterable[Mapping[str, Any]]
"""Files, folders or globs; or rows, such as a list of dicts or a `datasets.Dataset`."""


def _plain(value: Any) -> Any:
    """As a run file would hold it."""
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON has no {type(value).__name__}")
    return value.tolist()


class _Call:
    def __init__(self, function: str, world: Group, stack: ExitStack, beside: Name | None) -> None:
        self._function, self.world, self._stack, self._beside = function, world, stack, beside

    def temporary(self, name: str) -> Path:
        """On rank 0. Other nodes may have to read it, and they do not share a temporary folder."""
        folder = None
        if self.world.size > 1:
            nearby = user_path(os.fspath(self._beside or "run")).absolute().parents
            folder = next(parent for parent in nearby if parent.is_dir())
        with naming_failure(
            f"{self._function} cannot keep its {name} in {folder or 'TMPDIR'}", "Give files instead."
        ):
            return Path(
                self._stack.enter_context(tempfile.TemporaryDirectory(prefix=".hpcopt-", dir=folder)), name
            )

    def _written(self, name: str, rows: Iterable[object]) -> str:
        with (path := self.temporary(f"{name}.jsonl")).open("w", encoding="utf-8") as file:
            for number, row in enumerate(rows, 1):
                try:
                    if not isinstance(row, Mapping):
                        raise TypeError(f"it is a {type(row).__name__}")
                    file.write(json.dumps(dict(row), default=_as_list) + "\n")
                except (TypeError, ValueError) as error:
                    raise InputError(
                        f"{self._function}: row {number} of {name} cannot be used: {error}.",
                        "Give dicts of text, numbers and lists; of a DataFrame, .to_dict('records').",
                    ) from None
        return str(path)

    def files(self, name: str, data: Data) -> list[str]:
        """Collective. Rank 0's rows count."""

        def find() -> list[str]:
            entries = iter([data] if isinstance(data, str | os.PathLike) else data)
            if (first := next(entries, None)) is None:
                raise InputError(f"{self._function}: {name} is empty.", "Give it files or rows.")
            if isinstance(first, str | os.PathLike) and isinstance(data, str | os.PathLike | list | tuple):
                return list(map(_plain, chain([first], entries)))
            return [self._written(name, chain([first], entries))]

        return self.world.once(find)

    def settings(self, given: Mapping[str, Any], names: Collection[str] | None = None) -> Settings:
        """Collective. None leaves a setting open."""
        given = {name: value for name, value in given.items() if value is not None}
        files = {name: self.files(name, given[name]) for name in ("data", "eval_data") if name in given}
        with self.world.agreed():
            values = checked({name: _plain(value) for name, value in (given | files).items()}, self._function)
            for name, value in values.items():
                refuse_empty(name, value)
                if names is not None and name not in names:
                    raise InputError(
                        f"{self._function} does not take {name}.", f"It takes {', '.join(names)}."
                    )
        return Settings.of(**values)


@contextmanager
def _calling(function: str, beside: Name | None = None) -> Iterator[_Call]:
    ask_for_serialized()
    world = Group.world()
    try:
        with ExitStack() as stack:
            yield _Call(f"hpcopt.{function}", world, stack, beside)
            world.barrier()
    except BaseException as error:
        if world.size > 1 and not (isinstance(error, HpcoptError) and error.shared):
            abort_on_exit()  # The other ranks would wait for this one for ever.
        raise


def fit(*, on_step: OnStep | None = None, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """`hpcopt train`, with its flags as keywords. Returns what summary.json holds.

    `data` and `eval_data` may also be rows, and `reward` functions.
    On rank 0, `on_step` gets each line of metrics.jsonl.
    """
    with _calling("fit", settings.get("pool") or settings.get("output_dir")) as call:
        given = settings.get("reward") or []
        rewards = [given] if callable(given) or isinstance(given, str) else list(given)
        GIVEN.update({name_of(each): each for each in rewards if callable(each)})
        names = [name_of(each) if callable(each) else each for each in rewards]
        try:
            return train(
                call.settings(settings | {"reward": names or None}), call.world, quiet, on_step=on_step
            )
        finally:
            GIVEN.clear()


def evaluate(
    run: Name, *, base: Name | None = None, revision: str | None = None, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """`hpcopt eval`. Returns what its --json prints."""
    with _calling("evaluate") as call:
        asked = call.settings(settings, DATA_SETTINGS + evaluating.LAYOUT_SETTINGS)
        display = Display(call.world.rank == 0 and not quiet)
        return asdict(evaluating.evaluate(os.fspath(run), _plain(base), asked, call.world, display, revision))


def generate(
    run: Name, prompts: str | Iterable[str] | None = None, *, data: Data | None = None, system: str | None = None,
    reward: Reward | Sequence[Reward] = (),
    chat: bool | None = None, max_new_tokens: int = Sampling.max_new_tokens, temperature: float = Sampling.temperature,
    top_k: int = Sampling.top_k, top_p: float = Sampling.top_p, seed: int = Sampling.seed,
    batch_size: int | None = None, base: Name | None = None, revision: str | None = None, quiet: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:  # fmt: skip
    """`hpcopt generate`, for some texts or for the rows of `data`. Returns a dict for each, with its `completion`."""
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed)
    with _calling("generate") as call:
        world, display = call.world, Display(call.world.rank == 0 and not quiet)
        with world.agreed():
            sampling.check()
            if (prompts is None) == (data is None):
                raise InputError("hpcopt.generate needs either prompts or data.", "Give one of them.")
            if batch_size is not None and batch_size < 1:
                raise InputError(f"batch_size is {batch_size}.", "Give 1 or more.")
        asked = call.settings(settings, ("chat_template", *COLUMN_SETTINGS, *MACHINE_SETTINGS))
        texts = [prompts] if isinstance(prompts, str) else prompts or ()
        rows = ({"prompt": text} for text in texts)
        files = call.files("prompts", rows) if data is None else call.files("data", data)
        output = world.once(lambda: call.temporary("answers.jsonl"))
        rewards = [reward] if isinstance(reward, str) or callable(reward) else reward
        request = AnswerRequest(files, output, sampling, chat, batch_size, False, system, rewards)
        with signals.from_the_start(), open_on_ranks(os.fspath(run), _plain(base), world, revision) as model:
            stopped_by = answer_files(model, asked, request, world, display).stopped_by
        with world.agreed():
            if stopped_by:
                raise HpcoptError(
                    f"Stopped by {stopped_by}.", "The command `hpcopt generate --data` can resume."
                )
        return world.once(lambda: [json.loads(line) for line in output.read_bytes().splitlines()])


def export(
    run: Name, to: Name, *, merge: bool | None = None, dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    max_shard_size: int | str = exporting.SHARD_BYTES, base: Name | None = None, revision: str | None = None,
) -> Path:  # fmt: skip
    """`hpcopt export`, on rank 0 while the others wait. Returns the new folder."""

    def write() -> Path:
        refuse_empty("to", to)
        if dtype not in ("auto", *PRECISIONS):
            raise InputError(f"dtype is {dtype!r}.", f"Give auto, {', '.join(PRECISIONS)}.")
        most = exporting.shard_size(str(max_shard_size))
        with open_model(os.fspath(run), _plain(base), verify=False, revision=revision) as model:
            exporting.export(model, Path(to), merge, dtype, most)
        return user_path(os.fspath(to))

    with _calling("export") as call:
        return call.world.once(write)
