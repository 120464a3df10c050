"""A rank that follows the phases of its run, and suffers a fault at a given function call in one of them.

python -m benchmarks.chaos.victim ORDER.json WORDS... runs `hpcopt WORDS...`. Counting calls, where a clock would
do, reaches phases that last a millisecond, and gives a seed the same moments on a busy machine.
"""

import inspect
import json
import os
import re
import resource
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, ClassVar

from hpcopt.system.publish import publish_bytes

MARKS = {
    "tokenising": r"hpcopt\.training\.setup\.tokenising\.tokenise$",
    "plan": r"hpcopt\.(training\.setup\.planning\.plan_run|.*\.write_plan)$",
    "training": r"hpcopt\.engine\..*\.step$",
    "evaluating": r"hpcopt\.engine\..*\.evaluate$",
    "exchange": r"hpcopt\.(strategy\..*\.(after_update|meet)|optim\.gradient_sum\..*\.finish)$",
    "saving": r"hpcopt\.(training|store)\..*\._?save$",
    "ending": r"hpcopt\.training\..*\.summarise$",
}
"""The functions within which a rank is in each phase."""
PHASES = ("start", *MARKS)
_LASTING = ("training", "ending")
"""These go on after their function has returned."""


@dataclass(frozen=True)
class Fault:
    kind: str
    """A signal without its SIG, `disk` or `damage`. The last is a KILL as far as the rank can tell."""
    phase: str
    rank: int
    call: int
    room: int = 0
    """For `disk`, the size past which no file can be written."""


class Tracer:
    marks: ClassVar[dict[str, str]] = MARKS

    def __init__(self, fault: Fault | None, report: Path, run: Path) -> None:
        self.calls = Counter[str]()
        self._fault, self._report, self._run = fault, report, run
        self._phases = ["start"]
        self._marks: dict[CodeType, str | None] = {}
        self._room: int | None = None

    def on_call(self, frame: FrameType, *_: object) -> Any:
        if (code := frame.f_code) not in self._marks:
            self._marks[code] = _mark(frame, self.marks)
        if (mark := self._marks[code]) is None:
            return None
        if mark:
            self._phases[0] = mark if mark in _LASTING else self._phases[0]
            self._phases.append(mark)
            self._limit_files()
            frame.f_trace_lines = False
        phase, fault = self._phases[-1], self._fault
        self.calls[phase] += 1
        if fault and phase == fault.phase and self.calls[phase] > fault.call and _can_strike(fault):
            self._strike(fault)
        return self._on_return if mark else None

    def _on_return(self, _frame: FrameType, event: str, _value: object) -> Any:
        if event == "return":
            self._phases.pop()
            self._limit_files()
        return self._on_return

    def _limit_files(self) -> None:
        """Set-up is spared, since the limit would also hit the shared memory that MPI makes then."""
        if self._room is not None:
            most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (most if self._phases[-1] == "start" else self._room, most)
            )

    def _strike(self, fault: Fault) -> None:
        self._fault = None
        number = signal.Signals.__members__.get(f"SIG{fault.kind}", signal.SIGKILL)
        facts = {
            "pid": os.getpid(),
            "phase": fault.phase,
            "handled": signal.getsignal(number) != signal.SIG_DFL,
            "checkpoints": sorted(path.name for path in self._run.glob("checkpoints/*.h5")),
            "segments": re.findall(
                r"/dev/shm/mpich_shm_\w+$", Path("/proc/self/maps").read_text(), re.MULTILINE
            ),
        }
        publish_bytes(self._report, json.dumps(facts).encode())
        self._inflict(fault, number)

    def _inflict(self, fault: Fault, number: int) -> None:
        if fault.kind == "disk":
            self._room = fault.room
            self._limit_files()
        else:
            os.kill(os.getpid(), number)


def _mark(frame: FrameType, marks: dict[str, str]) -> str | None:
    """None for code that is not hpcopt's, and empty for a function that begins no phase."""
    name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
    if not name.startswith("hpcopt.") or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return None
    return next((phase for phase, pattern in marks.items() if re.match(pattern, name)), "")


def _can_strike(fault: Fault) -> bool:
    """A rank that freezes before MPI has started is for the launcher to notice."""
    return fault.kind != "STOP" or "mpi4py.MPI" in sys.modules


def main(tracer_type: type[Tracer] = Tracer) -> int:
    from hpcopt.cli.main import main as hpcopt

    path, words = Path(sys.argv[1]), sys.argv[2:]
    order = json.loads(path.read_text())
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK", 0))
    fault = order["fault"] and Fault(**order["fault"])
    if order.get("untraced") or (fault and fault.rank != rank):
        return hpcopt(words)
    tracer = tracer_type(fault, Path(order["report"]), Path(order["run"]))
    sys.settrace(tracer.on_call)
    try:
        return hpcopt(words)
    finally:
        sys.settrace(None)
        if not fault:
            path.with_name(f"calls-{rank}.json").write_text(json.dumps(tracer.calls))


if __name__ == "__main__":
    sys.exit(main())
