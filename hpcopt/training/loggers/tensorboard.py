"""TensorBoard's event files: one for each job, in RUN/tensorboard."""

import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from hpcopt.training.loggers.base import LogRequest

_EVENTS = "events.out.tfevents."


class TensorBoard:
    """It writes the records itself, since `SummaryWriter` hangs once its thread has met a full disk."""

    def __init__(self, request: LogRequest, say: Callable[[str], None]) -> None:
        folder = Path(request.folder, "tensorboard")
        folder.mkdir(exist_ok=True)
        self._mark, self._marked = folder / "next-step", 0
        with suppress(OSError, ValueError):
            self._marked = int(self._mark.read_text())
        # The checkpoint's own step is written again, since a resume may have added its held-out loss.
        self.next_step = min(self._marked, request.first_step)
        # TensorBoard reads files in the order of their names, which the clocks of two nodes might not keep.
        numbers = (path.name.removeprefix(_EVENTS) for path in folder.glob(f"{_EVENTS}*"))
        number = 1 + max((int(text) for text in numbers if text.isdecimal()), default=0)
        self._writer = RecordWriter(str(folder / f"{_EVENTS}{number:06d}"))
        self._write(file_version="brain.Event:2")
        # Makes readers drop what they have from this step on.
        self._write(step=self.next_step, session_log=SessionLog(status=SessionLog.START))
        self.flush()
        say(f"TensorBoard: tensorboard --logdir {shlex.quote(str(folder))}")

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))
        self.next_step = step + 1

    def flush(self) -> None:
        if self.next_step != self._marked:
            self._writer.flush()
            self._mark.write_text(str(self.next_step))
            self._marked = self.next_step

    def close(self, failed: bool) -> None:
        self.flush()
        self._writer.close()
