"""Things that go wrong on one rank. As a program: `faults RANK STEP FAULT WORDS...` runs `hpcopt WORDS...`."""

import ctypes
import errno
import fcntl
import io
import math
import os
import platform
import resource
import signal
import struct
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from hpcopt.comm.mpi import launched_as
from hpcopt.config.groups.base import flag
from hpcopt.config.settings import Settings
from hpcopt.engine.engine import Engine
from tests.support.runs import Run

FLOCK_AND_FCNTL = {"x86_64": (73, 72), "aarch64": (32, 25)}.get(platform.machine())


@contextmanager
def files_limited_to(size):
    """Writes past this size fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or before[0], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def lose_file_locks():
    """From here on the kernel answers every request for a lock as a Lustre mount without them does."""
    load, if_equal, answer = 0x20, 0x15, 0x06
    flock, fcntl_call = FLOCK_AND_FCNTL
    commands = (fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW)
    program = [
        (load, 0, 0, 0),
        (if_equal, 7, 0, flock),
        (if_equal, 0, 5, fcntl_call),
        (load, 0, 0, 24),
        *((if_equal, 4 - index, 0, command) for index, command in enumerate(commands)),
        (answer, 0, 0, 0x7FFF0000),
        (answer, 0, 0, 0x00050000 | errno.ENOSYS),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    prctl, no_new_privileges, seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(seccomp, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0


def _freeze_before(function, rank):
    """Where the run's own watchdog is not yet there, or is gone."""
    mock.patch("hpcopt.system.watchdog.OUTER_SECONDS", 10).start()
    if launched_as()[0] == rank:
        mock.patch(function, lambda *_, **__: os.kill(os.getpid(), signal.SIGSTOP)).start()


def _poison(engine):
    """Only this rank's gradient, as one overflow would."""
    reduce = engine.gradient_sum.finish

    def reduce_and_poison(sum_copies):
        del engine.gradient_sum.finish
        reduce(sum_copies)
        engine.state.trained.gradients.array[:] = math.nan

    engine.gradient_sum.finish = reduce_and_poison


def _scale_weights(engine, factor):
    engine.state.trained.master.array[:] *= factor


FAULTS = {
    "raise": lambda engine: 1 / 0,
    "exit": lambda engine: sys.exit(0),
    "sleep": lambda engine: time.sleep(1000),
    "dawdle": lambda engine: time.sleep(0.25),
    "linger": lambda engine: time.sleep(3),
    "nan": _poison,
    "ruin": lambda engine: engine.state.trained.master.array[-400:].fill(3e38),
    "collapse": lambda engine: _scale_weights(engine, 1e20),
    "spike": lambda engine: _scale_weights(engine, 5),
    "overflow": lambda engine: engine.state.trained.moments["exp_avg_sq"].array.fill(math.inf),
}


@contextmanager
def at_steps(rank, steps, fault):
    """`fault` is in `FAULTS`, or is a signal's name, and comes before each of the steps. Rank None is all."""
    step = Engine.step

    def faulty_step(engine, read, sequences, number, rate):
        if rank in (None, engine.ranks.world.rank) and number in steps:
            FAULTS[fault](engine) if fault in FAULTS else os.kill(os.getpid(), signal.Signals[fault])
        return step(engine, read, sequences, number, rate)

    with mock.patch.object(Engine, "step", faulty_step):
        yield


@contextmanager
def at_first_steps(rank, count, fault):
    """For async, where a rank cannot know which steps it will get. The others wait until it has had them."""
    step, taken = Engine.step, []

    def faulty_step(engine, *arguments):
        taken.append(None)
        if len(taken) <= count:
            engine.ranks.world.barrier()
            if engine.ranks.world.rank == rank:
                FAULTS[fault](engine)
        return step(engine, *arguments)

    with mock.patch.object(Engine, "step", faulty_step):
        yield


def _train(world, values, fault, arguments):
    from hpcopt.training.run import train

    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed), fault(*arguments):
        train(Settings.of(**values), world)
    return printed.getvalue()


def train_with(train, ranks, fault=at_steps, arguments=(0, (), ""), env=None, **values):
    """Trains on the test cluster within `fault(*arguments)`. Returns the run and what it printed."""
    values = train.settings(**values)
    printed = train.cluster.run(ranks, _train, values, fault, arguments, env=env)[0]
    return Run(Path(values["output_dir"])), printed


def as_flags(values):
    for name, value in values.items():
        if value is False:
            yield flag(f"no_{name}")
            continue
        yield flag(name)
        yield from [] if value is True else value if isinstance(value, tuple) else [str(value)]


if __name__ == "__main__":
    from hpcopt.cli.main import main
    from hpcopt.comm.mpi import mpi

    rank, step, fault, *words = sys.argv[1:]
    if fault == "no-locks":
        mpi()
        lose_file_locks()
    if fault.startswith("freeze:"):
        _freeze_before(fault.removeprefix("freeze:"), int(rank))
    with at_steps(int(rank), [int(step)], fault):
        sys.exit(main(words))
