"""Seeded cases for every operation, and their comparison with the reference."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from hpcopt.backend.base import Backend
from hpcopt.backend.cpu.scratch import KEYS
from hpcopt.backend.cuda.scratch import CUDNN_TILE, TILE_TOKENS
from hpcopt.backend.ops import OPERATIONS, Array, AttentionArgs, Heads
from hpcopt.backend.probes.attention import AttentionCases
from hpcopt.backend.probes.base import Case, ColumnSlice, Host, Sizes
from hpcopt.backend.probes.core import CoreCases
from hpcopt.backend.probes.experts import ExpertCases
from hpcopt.backend.probes.recurrent import RecurrentCases
from hpcopt.backend.reference import ReferenceOps
from hpcopt.backend.workload import Workload
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import FP64, DType

__all__ = ["Case", "ColumnSlice", "Host", "Sizes"]

GROUPS: tuple[tuple[str, ...], ...] = tuple(
    (name, "attention_backward") if name == "attention" else (name,)
    for name in OPERATIONS
    if name != "attention_backward"
)
"""Operations that one provider must serve together. `cases` knows each group by its first name."""

FP32_TOLERANCE = 1e-5
"""As a share of an array's largest value."""


class Mismatch(AssertionError):
    """A provider's result differs from the reference's."""


class _Cases(CoreCases, AttentionCases, ExpertCases, RecurrentCases):
    pass


def cases(
    operation: str, dtype: DType, heads: Heads, sizes: Sizes | None = None, seed: int = 0
) -> list[Case]:
    """The cases of the group that starts with `operation`."""
    return list(getattr(_Cases(dtype, heads, sizes or Sizes(), seed), operation)())


def _start_up_sizes(operation: str, workload: Workload, on_host: bool) -> list[Sizes]:
    """Just enough to span several of the device's tiles."""
    if operation == "attention" and on_host:
        return [Sizes.within(workload, (KEYS + 3, 1, 4))]
    if operation == "attention":
        # Uneven examples that leave some of cuDNN's slots empty, then as many as plain text has.
        sequences = ceil_div(workload.tokens, workload.seq_len)
        uneven = (2 * CUDNN_TILE + 43, 1, 4, 2)[: 4 if sequences == 3 else 3]
        even = (ceil_div(max(TILE_TOKENS) + 40, sequences),) * sequences
        return [Sizes.within(workload, uneven), Sizes.within(workload, even)]
    if operation == "matmul" and not on_host:
        return [Sizes.within(workload), Sizes((264,), 256, 136)]
    return [Sizes.within(workload)]


def start_up_cases(operation: str, workload: Workload, on_host: bool) -> Iterator[Case]:
    """What a provider must pass before it serves this workload."""
    for sizes in _start_up_sizes(operation, workload, on_host):
        yield from cases(operation, workload.dtype, workload.heads, sizes)


def run(case: Case, provider: object, copy: Callable[[Host], Array]) -> dict[str, Array]:
    """Makes the calls on copies of the case's arrays, and returns the copies by their first use."""
    copies: dict[int, Array] = {}
    named: dict[str, Array] = {}

    def place(value: Any, name: str) -> Any:
        if isinstance(value, ColumnSlice):
            view = place(value.base, name)[..., value.columns]
            return view.swapaxes(-1, -2) if value.transposed else view
        if is_dataclass(value) and not isinstance(value, type):
            moved = [field.name for field in fields(value) if field.name != "edges"]
            return replace(value, **{part: place(getattr(value, part), f"{name}.{part}") for part in moved})
        if isinstance(value, AttentionArgs):
            return AttentionArgs(
                *(place(part, f"{key} of attention") for key, part in value._asdict().items())
            )
        if not isinstance(value, np.ndarray):
            return value
        if id(value) not in copies:
            copies[id(value)] = copy(value)
            if value is not case.private:
                named[name] = copies[id(value)]
        return copies[id(value)]

    for operation, *arguments in case.calls:
        placed = [place(value, f"argument {n} of {operation}") for n, value in enumerate(arguments, 1)]
        getattr(provider, operation)(*placed)
    return named


def _compare(name: str, actual: Host, expected: Host, rounds_midway: bool) -> None:
    got, wanted = actual.astype(FP64), expected.astype(FP64)
    allowed: Any = 0.0
    if expected.dtype.kind not in "iu":
        largest = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
        allowed = FP32_TOLERANCE * largest
        if expected.itemsize == 2:
            # Nearly equal fp32 values can round to neighbours, which lie one unit in the last place apart.
            limits = ml_dtypes.finfo(expected.dtype)  # type: ignore[no-untyped-call]
            size = 2 * largest if rounds_midway else np.abs(wanted)
            allowed = allowed + float(limits.eps) * size + float(limits.smallest_subnormal)
    with np.errstate(invalid="ignore"):
        close = np.isfinite(wanted) & (np.abs(got - wanted) <= allowed)
    wrong = ~(close | (got == wanted) | (np.isnan(got) & np.isnan(wanted)))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise Mismatch(f"{name} holds {got[at]:.7g} at {list(at)} where the reference has {wanted[at]:.7g}")


def compare(case: Case, arrays: dict[str, Array], backend: Backend) -> None:
    """Raises `Mismatch` unless every array of a `run` is as the reference on NumPy leaves it."""
    expected = run(case, ReferenceOps(), np.copy)
    for name, array in arrays.items():
        _compare(name, backend.to_host(array), expected[name], case.rounds_midway)


def check(case: Case, provider: object, backend: Backend) -> None:
    compare(case, run(case, provider, backend.to_device), backend)
