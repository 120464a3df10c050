"""What a run prints: a progress bar on a terminal, plain lines in a log."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.progress import Progress

_LOG_SECONDS = 10.0
_LAUNCHER_PROCESSES = ("hydra_pmi_proxy", "mpiexec", "mpirun", "prterun", "orterun")

Warn = Callable[[str], None]
OnStep = Callable[[dict[str, Any]], object]


def _parent_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def on_terminal() -> bool:
    """Whether standard output ends up on a terminal.

    A launcher stands between: MPICH's gives ranks a pipe and Open MPI's a pseudo-terminal, whatever its own
    output is. So where one of them is our ancestor on this host, its output decides.
    """
    with suppress(OSError, ValueError):
        launcher, pid = None, os.getppid()
        while pid > 1:
            if Path(f"/proc/{pid}/comm").read_text().startswith(_LAUNCHER_PROCESSES):
                launcher = pid
            elif launcher:
                break
            pid = _parent_of(pid)
        if launcher:
            return str(Path(f"/proc/{launcher}/fd/1").readlink()).startswith(("/dev/pts/", "/dev/tty"))
    return sys.stdout.isatty()


def _bar(stream: IO[str]) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[text]}", markup=False),
    )
    return Progress(
        *columns, console=Console(file=stream, force_terminal=True), transient=True, refresh_per_second=4
    )


def _print(text: str, stream: IO[str]) -> None:
    """A reader that has gone, as after `| head`, or a log on a full disk must not cost the run."""
    try:
        print(text, file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def aligned(rows: Sequence[Sequence[object]], sides: str, indent: str = "  ") -> Iterator[str]:
    """A table's lines. `sides` has < or > for each column."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell!s:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True))
        yield (indent + "  ".join(cells)).rstrip()


def format_seconds(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02d}:{second:02d}" if hours else f"{minute}:{second:02d}"


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the work done and the work in all. A log gets a line only if the work is long."""
    if on_terminal():
        with _bar(sys.stderr) as bar:
            task = bar.add_task(title, text="")
            yield lambda done, total: bar.update(
                task, completed=done, total=total, text=f"{done / max(1, total):.0%}"
            )
        return
    printed, shown = time.monotonic(), "0%"

    def log(done: int, total: int) -> None:
        nonlocal printed, shown
        if time.monotonic() - printed >= _LOG_SECONDS and (share := f"{done / max(1, total):.0%}") != shown:
            printed, shown = time.monotonic(), share
            _print(f"{title}: {share}", sys.stderr)

    yield log


class Display:
    """Only the one that is `loud`, on rank 0, prints."""

    def __init__(self, loud: bool, on_step: OnStep | None = None) -> None:
        self.loud, self._on_step = loud, on_step
        self._bar: Progress | None = None
        self._steps = self._first = 0
        self._started = self._printed = 0.0
        self._rate: tuple[float, float] = (0.0, 0.0)

    def say(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif self.loud:
            _print(text, sys.stdout)

    def progress(self, title: str) -> AbstractContextManager[Callable[[int, int], None]]:
        return progress_bar(title) if self.loud else nullcontext(lambda done, total: None)

    def warn(self, text: str) -> None:
        if self._bar:
            self.say(f"warning: {text}")
        elif self.loud:
            _print(f"warning: {text}", sys.stderr)

    @contextmanager
    def training(self, done: int, steps: int) -> Iterator[None]:
        self._first, self._steps, self._started = done, steps, time.monotonic()
        if not (self.loud and on_terminal()):
            yield
            return
        with _bar(sys.stdout) as self._bar:
            self._bar.add_task(f"step {done}/{steps}", total=steps, completed=done, text="")
            try:
                yield
            finally:
                self._bar = None

    def step(self, line: Mapping[str, Any]) -> None:
        if self._on_step:
            self._on_step(dict(line))
        step, now = line["step"], time.monotonic()
        tokens, seconds = self._rate = (
            0.9 * self._rate[0] + line["tokens_per_s"] * line["step_s"],
            0.9 * self._rate[1] + line["step_s"],
        )
        left = (now - self._started) / (step - self._first) * (self._steps - step)
        title = f"step {step}/{self._steps}"
        speed = f"{tokens / seconds:,.0f} tokens/s"
        if line.get("mfu"):  # Smoothed like the tokens/s.
            speed += f"  MFU {line['mfu'] / line['tokens_per_s'] * tokens / seconds:.0%}"
        text = f"{_learnt(line)}  {speed}  {format_seconds(left)} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step, description=title, text=text)
        due = not self._bar and (now - self._printed >= _LOG_SECONDS or step == self._steps)
        if due or "eval_loss" in line:
            self._printed = now
            held_out = f"  held-out {_learnt(line, 'eval_')}" if "eval_loss" in line else ""
            sources = [
                f"{key[10:]}: {format_loss(line[key])}" for key in line if key.startswith("eval_loss_")
            ]
            held_out += f" (source {', '.join(sources)})" if sources else ""
            self.say(f"{title}  {text}{held_out}")


def learns_by_reward(line: Mapping[str, Any]) -> bool:
    """Whether a line of metrics is GRPO's, whose loss is only minus its reward."""
    return "reward_std" in line


def _learnt(line: Mapping[str, Any], prefix: str = "") -> str:
    reward, length = line.get(f"{prefix}reward"), line.get(f"{prefix}completion_tokens")
    figures = [] if learns_by_reward(line) else [_loss(line, prefix)]
    figures += [] if reward is None else [f"reward {reward:.4f}"]
    return ", ".join(figures) + ("" if length is None else f" (answers of {length:,.0f} tokens)")


def _loss(line: Mapping[str, Any], prefix: str) -> str:
    loss = f"loss {format_loss(line[prefix + 'loss'])}"
    accuracy, chosen, rejected = (
        line.get(prefix + key) for key in ("reward_accuracy", "chosen_reward", "rejected_reward")
    )
    if None in (accuracy, chosen, rejected):
        return loss
    return f"{loss} (accuracy {accuracy:.0%}; rewards {chosen:+.2f} chosen, {rejected:+.2f} rejected)"


def format_loss(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.4f}"
