"""A logger's process. It sends on what metrics.jsonl gains, until its input ends."""

import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from hpcopt.system.signals import STOP_SIGNALS
from hpcopt.training.loggers.base import FAIL, SAY, WARN, Logger, LogRequest

_POLL_SECONDS = 2.0
_SECONDS_AS_ORPHAN = 10.0
_LONGEST_LINE = 1 << 20


def _scalars(line: dict[str, Any]) -> dict[str, float]:
    """Under the names that transformers uses. A value that was not finite is stored as null."""
    return {
        f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}": (
            math.nan if value is None else value
        )
        for key, value in line.items()
        if key != "step" and (value is None or isinstance(value, int | float))
    }


class _Follower:
    def __init__(self, request: LogRequest, pipe: BinaryIO) -> None:
        self._request, self._offset = request, 0
        self._status, self._ended = "", threading.Event()
        threading.Thread(target=self._wait_for_end, args=(pipe,), daemon=True).start()

    def _wait_for_end(self, pipe: BinaryIO) -> None:
        self._status = pipe.readline().decode().strip()
        self._ended.set()
        if self._status:
            pipe.read()  # Rank 0 keeps the pipe open for as long as it waits.
        time.sleep(_SECONDS_AS_ORPHAN)
        os._exit(1)

    @property
    def _was_killed(self) -> bool:
        """Then the folder may belong to the next job."""
        return self._ended.is_set() and not self._status

    def _new_lines(self) -> Iterator[dict[str, Any]]:
        """The file is opened each time, since rank 0 puts it back if it is removed."""
        with suppress(FileNotFoundError), Path(self._request.metrics).open("rb") as file:
            file.seek(self._offset)
            while not self._was_killed:
                text = file.readline(_LONGEST_LINE)
                if not text.endswith(b"\n") and len(text) < _LONGEST_LINE:
                    return
                self._offset += len(text)
                try:
                    line = json.loads(text)
                except (ValueError, RecursionError):
                    continue
                if isinstance(line, dict) and isinstance(line.get("step"), int):
                    yield line

    def _awaits_evaluation(self, line: dict[str, Any]) -> bool:
        """A stop came first. The next job completes the line, and wandb takes each step only once."""
        request, step = self._request, line["step"]
        every = request.settings["eval_every"]
        due = step == request.settings["max_steps"] or (every and step % every == 0)
        return bool(request.has_held_out and step >= request.first_step and due and "eval_loss" not in line)

    def feed(self, logger: Logger) -> None:
        if logger.next_step == 0 and self._request.initial_eval_loss is not None:
            logger.log(0, _scalars({"eval_loss": self._request.initial_eval_loss}))
        ended = False
        while not ended:
            ended = self._ended.is_set()
            for line in self._new_lines():
                if line["step"] >= logger.next_step and not self._awaits_evaluation(line):
                    logger.log(line["step"], _scalars(line))
            with suppress(FileNotFoundError):  # Rank 0 deals with a folder that is gone.
                logger.flush()
            self._ended.wait(_POLL_SECONDS)
        logger.close(failed=self._status not in ("completed", "stopped"))


def _open(name: str, request: LogRequest, tell: Callable[[str, str], None]) -> Logger:
    if name == "wandb":
        from hpcopt.training.loggers.wandb import Wandb

        return Wandb(request, partial(tell, SAY), partial(tell, WARN))
    # tensorboardX would load PyTorch where it is installed, which takes seconds and 200 MB.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from hpcopt.training.loggers.tensorboard import TensorBoard

    return TensorBoard(request, partial(tell, SAY))


def main(name: str) -> int:
    for number in STOP_SIGNALS:  # A scheduler signals every process, and the last steps are still to come.
        signal.signal(number, signal.SIG_IGN)
    # Libraries get neither pipe: they may print, prompt, or start processes that outlive this one.
    pipe, messages, null = os.fdopen(os.dup(0), "rb"), os.dup(1), os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null, descriptor)

    def tell(kind: str, text: str) -> None:
        with suppress(OSError):
            os.write(messages, f"{kind}{' '.join(text.splitlines())}\n".encode(errors="replace"))

    try:
        request = LogRequest(**json.loads(pipe.readline()))
        follower = _Follower(request, pipe)
        follower.feed(_open(name, request, tell))
    except Exception as error:
        tell(FAIL, f"{type(error).__name__}: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
