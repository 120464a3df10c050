"""The run folder: saving, evaluating, logging and stopping."""

import re
from typing import Literal

from hpcopt.config.groups.base import (
    COUNT,
    NOT_NEGATIVE,
    WITH_CENTRE,
    SettingsGroup,
    option,
)
from hpcopt.config.option import Need, Resume
from hpcopt.config.units import read_seconds, seconds_of
from hpcopt.errors import InputError
from hpcopt.integers import ceil_div

LOGGERS = ("tensorboard", "wandb")
TIMED_KEPT = 2
"""By --keep-checkpoints auto: a resume needs another where the newest is damaged."""
_AUTO_SECONDS, _AUTO_FACTOR = (60.0, 1800.0), 100
_SAVING = (Need("a --save-every above 0", lambda s: any(s.save_interval)),)


# fmt: off
class RunConfig(SettingsGroup, group="run", resume=Resume.JOB):
    recipe: Literal["finetune", "pretrain"] | None = option(
        None, "the run's purpose: finetune is --method lora; pretrain gives loaded weights the defaults of "
        "--from-scratch, except the learning rate", resume=Resume.FIXED)
    output_dir: str = option("runs", "the run folder", "DIR", default_text="a new folder under runs/", path=True)
    pool: str | None = option(
        None, "in place of --output-dir: train one model together with every other job that names this folder",
        "DIR", path=True)
    save_every: str = option(
        "auto", "steps, or a time such as 30m, between checkpoints; 0 saves nothing", "auto|STEPS|TIME",
        default_text="100 times what a save costs, from 1 to 30 minutes", resume=Resume.CARRY, numeric=True,
        check=lambda s: s.save_interval)
    keep_checkpoints: int | str = option(
        "auto", "auto keeps those asked for by step, the best, the newest and two timed ones; N keeps the best and "
        "the newest N", "auto|all|N", needs=_SAVING, resume=Resume.CARRY, check=lambda s: s.check_kept())
    save_contents: Literal["all", "centre"] = option(
        "all", "centre leaves the replicas' own weights and all optimizer state out of checkpoints",
        needs=(Need(WITH_CENTRE[0].words, lambda s: s.strategy != "sync" or s.save_contents == "all"), *_SAVING),
        resume=Resume.CARRY)
    async_save: bool = option(
        False, "write checkpoints behind training, from a copy of the state in host memory", needs=_SAVING,
        default_text="on for pre-training, if the memory allows it", resume=Resume.CARRY)
    stop_after: int | None = option(None, "save and stop after this step; the schedule stays", "STEP", bounds=COUNT)
    eval_every: int = option(
        lambda s: max(10, ceil_div(s.max_steps, 5)) if s.max_steps else 0,
        "steps between held-out losses; 0 is at the end alone", "N", bounds=NOT_NEGATIVE,
        default_text="a tenth of a fine-tune; otherwise a fifth of the run, and at least 10", resume=Resume.CARRY)
    keep_best: bool = option(
        False, "save at each lowest held-out loss so far, and keep that checkpoint", needs=_SAVING,
        default_text="on for fine-tuning, if at least 8 rows are held out",
        resume=Resume.CARRY)
    early_stop: int = option(
        0, "end after so many held-out losses without a new lowest; 0 is off", "EVALUATIONS", bounds=NOT_NEGATIVE,
        resume=Resume.CARRY)
    report_to: tuple[str, ...] = option(
        (), "also log to tensorboard, wandb or both", "LOGGER", resume=Resume.CARRY, check=lambda s: s.loggers)
    resume: str | None = option(
        None, "a checkpoint to go on from; auto is the newest in the run folder", "auto|FILE", path=True)
    branch: str | None = option(
        None, "begin a new run with a checkpoint's weights, moments and step; rate, schedule, data, batch and "
        "--seq-len may change", "CHECKPOINT", resume=Resume.CARRY, path=True)
    plan: str | None = option(None, "take the settings from a plan file; flags win", "FILE", path=True)
    time_limit: str | None = option(
        None, "save and stop in time before this, such as 90m or 12:00:00", "TIME", default_text="the batch job's",
        numeric=True, check=lambda s: read_seconds(s.time_limit or "0", "--time-limit"))
    hang_timeout: str = option(
        "30m", "print stacks and end the job when a rank makes no progress for so long; 0 is off", "TIME",
        numeric=True, check=lambda s: s.hang_seconds)
    profile: bool = option(False, "time every operation and collective")
    slowdown: str | None = option(
        None, "for benchmarks: make one replica compute so many times slower", "REPLICA:FACTOR",
        check=lambda s: s.slowed)

    @property
    def save_interval(self) -> tuple[int, float]:
        """Steps and seconds between checkpoints; at most one of them is not zero. For auto, the longest."""
        if self.save_every == "auto":
            return 0, _AUTO_SECONDS[1]
        if re.fullmatch(r"[0-9]{1,18}", self.save_every.strip()):
            return int(self.save_every), 0.0
        if (seconds := seconds_of(self.save_every)) is None:
            raise InputError(
                f"--save-every {self.save_every!r} is neither a number of steps nor a time.",
                "Write it like 100, 90s, 30m or 1h30m.",
            )
        return 0, seconds

    def seconds_between_saves(self, cost: float) -> float:
        """`cost` is how long the last save held training up. Frequent saves would fill a disk that keeps them all."""
        if self.save_every != "auto" or self.keep_checkpoints == "all":
            return self.save_interval[1]
        return min(max(_AUTO_SECONDS[0], _AUTO_FACTOR * cost), _AUTO_SECONDS[1])

    @property
    def saved_state(self) -> str:
        """A pool's jobs go on from the centre and its momentum, which they share."""
        return "shared" if self.pool else self.save_contents

    def check_kept(self) -> None:
        kept = self.keep_checkpoints
        if kept not in ("auto", "all") and not (isinstance(kept, int) and kept >= 1):
            raise InputError(f"--keep-checkpoints is {kept!r}.", "Give auto, all, or a number that is at least 1.")

    @property
    def loggers(self) -> tuple[str, ...]:
        if unknown := sorted(set(self.report_to) - {*LOGGERS, "none"}):
            raise InputError(f"--report-to names {unknown[0]!r}.", f"Use {', '.join(LOGGERS)} or none.")
        return tuple(name for name in LOGGERS if name in self.report_to)

    @property
    def hang_seconds(self) -> float:
        return read_seconds(self.hang_timeout, "--hang-timeout")

    @property
    def slowed(self) -> dict[int, float]:
        """How many times slower a replica computes, for the one that --slowdown names."""
        if self.slowdown is None:
            return {}
        match = re.fullmatch(r"(\d{1,9}):(\d{1,6}(?:\.\d+)?)", self.slowdown.strip())
        if match is None or float(match[2]) < 1:
            raise InputError(
                f"--slowdown is {self.slowdown!r}.",
                "Give a replica, counted from 0, and a factor of at least 1, like 1:3.",
            )
        return {int(match[1]): float(match[2])}
