"""Picks, for each operation, the first provider that agrees with the reference on this machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import cast

from hpcopt.backend import probes
from hpcopt.backend.base import Backend
from hpcopt.backend.ops import OPERATIONS, Ops
from hpcopt.backend.workload import Workload

Candidate = tuple[str, Callable[[], object]]
"""A name, and a factory without arguments for an object that has some of the methods of `Ops`."""

Warn = Callable[[str], None]


class Declined(Exception):
    """Raised by a factory whose provider does not apply to this workload or card. Nobody is warned."""


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, probes.Mismatch) else f"{type(error).__name__}: {error}"


@contextmanager
def _noting(failures: list[str], what: str) -> Iterator[None]:
    """Ends the block at an error, and notes it unless the provider has declined."""
    try:
        yield
    except Declined:
        pass
    except MemoryError:  # A slower provider would need more still.
        raise
    except Exception as error:
        failures.append(f"{what} ({reason(error)}).")


def _check(provider: object, operation: str, backend: Backend, workload: Workload) -> None:
    for case in probes.start_up_cases(operation, workload, backend.on_host):
        probes.check(case, provider, backend)


def choose_providers(
    backend: Backend, workload: Workload, candidates: Sequence[Candidate], warn: Warn
) -> tuple[Ops, dict[str, str]]:
    """Returns the operations and who serves each. Failures are warned of, and kept in `backend.fallbacks`.

    The last candidate is the reference, which serves the rest unchecked. A factory is called only while one
    of the operations has no provider.
    """
    *tuned, (last_name, last_factory) = candidates
    chosen: dict[str, tuple[str, object]] = {}
    failures: list[str] = []
    for name, factory in tuned:
        unserved, provider = [group for group in probes.GROUPS if group[0] not in chosen], None
        with _noting(failures, f"The {name} provider cannot load, so a slower one serves"):
            provider = factory() if unserved else None
        for group in unserved:
            if all(hasattr(provider, operation) for operation in group):
                with _noting(
                    failures, f"The {name} provider failed its check of {group[0]}, so a slower one serves"
                ):
                    _check(provider, group[0], backend, workload)
                    chosen.update(dict.fromkeys(group, (name, provider)))
    for failure in failures:
        warn(failure)
    backend.fallbacks += failures
    if len(chosen) < len(OPERATIONS):
        chosen = dict.fromkeys(OPERATIONS, (last_name, last_factory())) | chosen
    methods = {operation: getattr(chosen[operation][1], operation) for operation in OPERATIONS}
    return cast(Ops, SimpleNamespace(**methods)), {
        operation: chosen[operation][0] for operation in OPERATIONS
    }
