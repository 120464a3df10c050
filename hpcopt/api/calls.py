"""Turns collective calls that do not match into an error, where MPI would wait forever."""

import zlib

from hpcopt.comm.group import Group
from hpcopt.errors import InputError


def check_same_call(ranks: Group, call: str, problem: InputError | None = None) -> None:
    """Collective. Raises on all ranks if they describe different calls, or if any has a problem."""
    code = zlib.crc32(call.encode())
    highest, lowest, failed = ranks.max([code, -code, problem is not None])
    if highest == -lowest and not failed:
        return
    calls = ranks.allgather(call)
    with ranks.agreed():
        if problem:
            raise problem
        if not failed and call != calls[0]:
            raise InputError(
                f"Rank 0 called {calls[0]}, and rank {ranks.rank} {call}.",
                "All ranks must make the same calls in the same order.",
            )
