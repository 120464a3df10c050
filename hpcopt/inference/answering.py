"""Answers the prompts of files: one reading to check and size them, and one to answer. Replicas take them in turn."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

from hpcopt.comm.group import Group
from hpcopt.config.groups.base import flag
from hpcopt.config.settings import Settings
from hpcopt.data.read.columns import COLUMN_SETTINGS
from hpcopt.data.read.examples import Tally
from hpcopt.data.read.sources import find_files
from hpcopt.data.rewards import BUILT_IN, Reward, Rewards, name_of
from hpcopt.errors import InputError
from hpcopt.inference.answers_file import AnswerCounts, AnswersFile
from hpcopt.inference.batch import Batch
from hpcopt.inference.generate import Capacity, generating
from hpcopt.inference.prompts import Prompt, Prompts, Record, with_columns
from hpcopt.inference.replica import AnsweringReplica, Progress
from hpcopt.inference.sampling import Sampling
from hpcopt.integers import ceil_div
from hpcopt.store.trained_model import TrainedModel
from hpcopt.system import signals
from hpcopt.system.console import Display

BATCH_SIZE = 32
_ROWS_A_ROUND = 1000
"""After a rank has tokenised so many, all hear of a bad one."""


@dataclass(frozen=True)
class AnswerRequest:
    data: Sequence[str]
    output: Path
    sampling: Sampling
    chat: bool | None = None
    batch_size: int | None = None
    resume: bool = False
    system: str | None = None
    rewards: Sequence[Reward] = ()


@dataclass(frozen=True)
class Report:
    prompts: int
    counts: AnswerCounts
    """Of the whole output, with what an earlier job wrote."""
    seconds: float
    stopped_by: str | None
    """The signal, if the job is unfinished."""


@dataclass(frozen=True)
class _Survey:
    prompts: int
    longest: int
    digests: dict[str, str]


def _find(request: AnswerRequest, tally: Tally) -> list[Path]:
    """The output may lie in a folder of data."""
    output = os.path.realpath(request.output)
    files = [file for file in find_files(request.data, tally) if os.path.realpath(file) != output]
    if not files or output in map(os.path.realpath, request.data):
        raise InputError(f"--output {request.output} is also the --data.", "Choose a new name.")
    return files


def _survey(prompts: Prompts, tally: Tally, world: Group, progress: Progress) -> _Survey:
    """Collective. Finds a bad row before any work is spent. Each rank reads all rows, and tokenises its share."""
    with world.agreed():
        reader = prompts.reader(tally)
    examples, good, longest, more = iter(reader), 0, 0, True
    while more:
        before, failure = good, None
        try:
            for example in islice(examples, _ROWS_A_ROUND * world.size):
                if good % world.size == world.rank:
                    longest = max(longest, len(prompts.encode(good + 1, example).ids))
                good += 1
            progress(reader.bytes_read, reader.total_bytes)
        except InputError as error:
            failure = error
        earliest = min(world.allgather(good if failure else math.inf))
        with world.agreed():
            if failure and good == earliest:
                raise failure
        more = any(world.allgather(good > before))
    with world.agreed():
        if not good:
            remedy = "".join(f"{line}. " for line in tally.lines()) + "Name files that hold some."
            raise InputError("--data holds no prompts.", remedy[0].upper() + remedy[1:])
    return _Survey(good, world.max([longest])[0], reader.digests)


def _settings(model: TrainedModel, prompts: Prompts, request: AnswerRequest, survey: _Survey) -> Record:
    """What the answers depend on, but for rounding."""
    flags = asdict(request.sampling) | {"chat": request.chat} | prompts.settings.values(COLUMN_SETTINGS)
    flags |= {} if request.system is None else {"system": request.system}
    flags |= {"reward": list(map(name_of, request.rewards))} if request.rewards else {}
    snapshots = [file.parent.name for file in model.weight_files]  # The hub's cache names them by commit.
    return {
        "the model": os.path.realpath(model.name) if os.path.lexists(model.name) else model.name,
        "the model's revision": {"of the base": model.base_revision, "own": snapshots},
        "the data": dict(enumerate(survey.digests.values())),
        "the chat template": {"source": prompts.tokenizer.chat_template},
        **{flag(name): value for name, value in flags.items()},
    }


def _read(prompts: Prompts, survey: _Survey, written: int, ahead: set[int], dp: Group) -> Iterator[Prompt]:
    """This replica's share of the prompts that have no answer yet."""
    reader, changed = prompts.reader(Tally()), InputError("--data changed while it was read.", "Start again.")
    for row, example in enumerate(reader, 1):
        if row > written and row not in ahead and (row - 1) % dp.size == dp.rank:
            prompt = prompts.encode(row, example)
            if row > survey.prompts or len(prompt.ids) > survey.longest:
                raise changed
            yield replace(prompt, columns=reader.row) if isinstance(reader.row, dict) else prompt
    if reader.digests != survey.digests:
        raise changed


def answer_files(
    model: TrainedModel, asked: Settings, request: AnswerRequest, world: Group, display: Display
) -> Report:
    """Collective."""
    with ExitStack() as stack:
        tally, file, rewards = Tally(), None, None
        files = world.once(lambda: _find(request, tally))
        with world.agreed():
            if world.rank == 0:
                rewards = Rewards(request.rewards) if request.rewards else None
                file = stack.enter_context(closing(AnswersFile(request.output, request.resume, files)))
            reads_all = any(reward not in BUILT_IN for reward in request.rewards)
            settings = with_columns(model, asked, files)
            prompts = Prompts(model, settings, files, request.chat, request.system, reads_all)
        prompts.tokenizer.date = world.bcast(prompts.tokenizer.date)
        with display.progress("Reading") as progress:
            survey = _survey(prompts, tally, world, progress)
        display.say(f"Model: {model.description}")
        display.say(f"Prompts: {survey.prompts:,}, the longest of {survey.longest:,} tokens")
        for line in tally.lines():
            display.say(f"  {line}")
        with world.agreed():
            if file:
                file.begin(_settings(model, prompts, request, survey))
        written, ahead = world.bcast((file.counts.answers, set(file.waiting)) if file else (0, set[int]()))
        if written or ahead:
            display.say(f"Resuming: {written + len(ahead):,} are answered already")
        seconds, signal = 0.0, None
        if written < survey.prompts:
            each = ceil_div((survey.prompts - written) * asked.tp, world.size)
            positions = min(survey.longest + request.sampling.max_new_tokens, model.spec.max_positions)
            size = min(request.batch_size or BATCH_SIZE, each)
            capacity = Capacity(size, survey.longest, positions, capped=request.batch_size is None)
            with generating(model, asked, capacity, world, display.warn) as generator:
                started, stops = time.monotonic(), prompts.tokenizer.stop_tokens
                share = _read(prompts, survey, written, ahead, generator.ranks.dp)
                batch = Batch(generator, size, request.sampling, stops, model.spec.max_positions)
                with signals.while_training(), display.progress("Answering") as progress:
                    replica = AnsweringReplica(prompts, share, batch, generator.ranks, file, rewards)
                    signal = replica.run(survey.prompts, progress)
                seconds = time.monotonic() - started
        with world.agreed():
            if file and not signal:
                file.finish()
        return Report(survey.prompts, world.bcast(file.counts if file else AnswerCounts()), seconds, signal)
