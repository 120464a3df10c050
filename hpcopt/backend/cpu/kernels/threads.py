"""Hands the parts of a launch to the threads, through counters on a shared board."""

import time

from llvmlite import ir
from numba.core import cgutils

from hpcopt.backend.cpu.kernels.language import (
    BYTES,
    I8,
    I32,
    I64,
    INT,
    VOID,
    Bytes,
    Longs,
    Task,
    Value,
    call,
    inline,
    instruction,
    kernel,
)

ENTRY = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I64, I64, I64])

UNCLAIMED, UNFINISHED, FUNCTION, ARGUMENTS, PARTS, DISMISSED = 0, 64, 128, 136, 144, 192
"""Offsets on the board. Each counter has a cache line to itself."""

PATIENCE_NANOSECONDS = 50_000_000
"""How long an idle thread looks for work before it sleeps. A woken thread may start on a busy core."""


def _slot(builder: Value, board: Value, at: Value) -> Value:
    return builder.bitcast(builder.gep(board, [at]), I64.as_pointer())


@instruction(INT, BYTES, INT)
def _read(builder: Value, board: Value, at: Value) -> Value:
    return builder.load_atomic(_slot(builder, board, at), "acquire", 8)


@instruction(VOID, BYTES, INT, INT)
def _write(builder: Value, board: Value, at: Value, value: Value) -> None:
    builder.atomic_rmw("xchg", _slot(builder, board, at), value, "acq_rel")


@instruction(INT, BYTES, INT)
def _count_down(builder: Value, board: Value, at: Value) -> Value:
    """Returns the count from before."""
    return builder.atomic_rmw("sub", _slot(builder, board, at), I64(1), "acq_rel")


@instruction(INT, BYTES)
def _address(builder: Value, pointer: Value) -> Value:
    return builder.ptrtoint(pointer, I64)


@instruction(VOID, INT, INT, INT, INT, INT)
def _enter(builder: Value, function: Value, arguments: Value, *task: Value) -> None:
    entry = builder.inttoptr(function, ENTRY.as_pointer())
    builder.call(entry, [builder.inttoptr(arguments, I8.as_pointer()), *task])


@instruction(VOID)
def _give_way(builder: Value) -> None:
    call(builder, "sched_yield", I32)


@instruction(INT)
def _nanoseconds(builder: Value) -> Value:
    now = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
    call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), now)
    seconds, rest = cgutils.unpack_tuple(builder, builder.load(now))
    return builder.add(builder.mul(seconds, I64(10**9)), rest)


@inline
def _do_part(board: Bytes, thread: int) -> bool:
    if _read(board, UNCLAIMED) <= 0:
        return False
    ticket = _count_down(board, UNCLAIMED)
    if ticket <= 0:
        return False
    # The launch cannot end, so the board cannot change, until this part is counted as finished.
    parts = _read(board, PARTS)
    _enter(_read(board, FUNCTION), _read(board, ARGUMENTS), parts - ticket, parts, thread)
    _count_down(board, UNFINISHED)
    return True


@inline
def _launch(board: Bytes, function: int, arguments: int, parts: int, thread: int) -> None:
    if parts == 1:
        _enter(function, arguments, 0, 1, thread)
        return
    _write(board, FUNCTION, function)
    _write(board, ARGUMENTS, arguments)
    _write(board, PARTS, parts)
    _write(board, UNFINISHED, parts)
    _write(board, UNCLAIMED, parts)
    while _read(board, UNFINISHED) > 0:
        if not _do_part(board, thread):
            _give_way()


@kernel
def launch(task: Task, board: Bytes, function: int, arguments: Bytes) -> None:
    _launch(board, function, _address(arguments), task.parts, task.thread)


@kernel
def launch_all(task: Task, board: Bytes, launches: Longs, count: int) -> None:
    """One after another. Each is a function, the address of its arguments, and its parts."""
    for at in range(0, 3 * count, 3):
        _launch(board, launches[at], launches[at + 1], launches[at + 2], task.thread)


@kernel
def serve(task: Task, board: Bytes) -> None:
    """Returns once no work has come for a while."""
    last_work = _nanoseconds()
    while not _read(board, DISMISSED) and _nanoseconds() - last_work < PATIENCE_NANOSECONDS:
        if _do_part(board, task.thread):
            last_work = _nanoseconds()
        else:
            _give_way()


@kernel
def dismiss(task: Task, board: Bytes) -> None:
    _write(board, DISMISSED, 1)
