"""A strategy over one flat array. The local update, and the arrays' owner, are the caller's."""

import json
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcopt.api.arrays import FlatSpec
from hpcopt.api.keywords import as_keywords, fixed_names, restored, without_flags
from hpcopt.api.member import GRADIENTS, WEIGHTS, make_member, strategy_state, with_strategy_memory
from hpcopt.backend.flat import Flat, PartialFlat, ResidentFlat
from hpcopt.backend.ops import Array
from hpcopt.comm.group import Group
from hpcopt.comm.mpi import mpi
from hpcopt.comm.sum_groups import SumGroups
from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.optim.gradient_sum import GradientSum
from hpcopt.strategy.base import Figures
from hpcopt.strategy.choice import strategy_of

CENTRE, DETAILS = "centre", "details"
_NOT_SAVED = (GRADIENTS, "pulled")

HostArrays = dict[str, NDArray[Any]]


def group_of(comm: Any) -> Group:
    comm = mpi().COMM_WORLD if comm is None else comm
    if not isinstance(comm, mpi().Intracomm) or comm == mpi().COMM_NULL:
        raise InputError("comm is no communicator that this rank is in. Give one such as MPI.COMM_WORLD.")
    return Group(comm)


def neighbours(ranks: Group) -> int:
    """Collective. The largest size for groups of consecutive ranks that keeps each within a node."""
    node = ranks.split_by_node()
    nodes = ranks.allgather(node.bcast(ranks.rank))
    node.free()
    return gcd(*(len(list(run)) for _, run in groupby(nodes)))


def check_ranks_agree(ranks: Group, mine: Mapping[str, Any]) -> None:
    first = ranks.bcast(mine)
    with ranks.agreed():
        for name in (name for name in mine if mine[name] != first.get(name)):
            raise InputError(f"Ranks 0 and {ranks.rank} differ in their {name}. Give all ranks the same.")


@contextmanager
def reading_state() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"The state is not whole ({error!r}). Give what state_dict returned.") from None


def _digest(arrays: HostArrays) -> tuple[int, ...]:
    return tuple(zlib.crc32(arrays[name].data) for name in sorted(arrays))


class Replica:
    """A step is `sum_gradients`, the caller's update of `weights` with `strategy.pull`, and `end_step`."""

    def __init__(
        self,
        owner: str,
        spec: FlatSpec,
        settings: Settings,
        given: Collection[str],
        caller: Group,
        local_flats: Sequence[str],
        fill: Callable[[Array], None],
    ) -> None:
        """Collective. `owner` is the public class, for messages, and `given` names the settings that its user chose.

        Rank 0 calls `fill` on the zeroed weights.
        """
        self._owner, self._spec, self.settings, self.given = owner, spec, settings, frozenset(given)
        self._local = make_member(spec, settings, caller, local_flats)
        self.member = member = with_strategy_memory(self._local, settings)
        self.weights = member.arrays[WEIGHTS]
        if caller.rank == 0:
            fill(self.weights)
        for transport in (member.transport, member.group.dense):
            transport.all_reduce(self.weights)
        self.strategy = strategy_of(settings)(member)
        self.summing = member.transport if self.strategy.lockstep else member.group.dense
        self._sum = GradientSum(member.state, member.all_buckets, SumGroups(self.summing))
        self.strategy.start(0, fresh_centre=True)
        self.steps, self.closed = 0, False

    def warn(self) -> None:
        """For the public constructor to call."""
        world = self.member.world
        for text in self.strategy.warnings(self.settings, self.member.peers.size) if world.rank == 0 else ():
            warnings.warn(without_flags(text), stacklevel=3)

    def check_open(self) -> None:
        if self.closed:
            raise InputError(f"This {self._owner} is closed. Make a new one.")

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.strategy.member = replace(self.member, settings=settings)

    def sum_gradients(self) -> float:
        """Over the replicas, if they step together. Returns the factor that makes the sum a mean."""
        self._sum.finish(self.member.broadcast_copies)
        return 1 / self.summing.size

    def end_step(self) -> Figures:
        """Makes the exchange that is due. Also after a skipped update."""
        strategy = self.strategy
        figures = strategy.after_update()
        meets = strategy.next_sync_point(self.steps) == self.steps + 1
        self.steps += 1
        if meets:
            figures = figures | strategy.meet(self.steps, final=False)
        strategy.between_layers()
        return figures

    def average(self) -> None:
        # Here and in `settle`, a pull that no step precedes would otherwise undo the user's edits.
        self.strategy.notice_edits()
        self.strategy.average()

    def settle(self) -> None:
        self.strategy.notice_edits()
        self.strategy.settle()

    def _whole(self, flat: Flat) -> Array:
        whole = self._spec.xp.zeros_like(self.weights)
        self.member.copy(flat, ResidentFlat(whole))
        self.member.gather(ResidentFlat(whole))
        return whole

    def centre(self) -> Array:
        """A copy. Where the strategy has none, of the weights. Collective within a sync group."""
        return self._whole(self.strategy.centre or self.member.state.master)

    def _saved_flats(self) -> dict[str, Flat]:
        flats = {name: flat for name, flat in self.member.flats.items() if name not in _NOT_SAVED}
        return flats | ({CENTRE: self.strategy.centre} if self.strategy.centre else {})

    def state(self, version: int, shapes: Any, details: dict[str, Any]) -> HostArrays:
        """Collective, after `settle`. The `details` are the caller's, and hold its "settings"."""
        details = {"version": version, "shapes": shapes, "steps": self.steps, **details}
        state = {name: self.member.backend.to_host(self._whole(f)) for name, f in self._saved_flats().items()}
        return state | {DETAILS: np.array(json.dumps(details | {"statistics": self.strategy.totals()}))}

    def read_state(
        self, state: Mapping[str, Any], fixed: Mapping[str, Any]
    ) -> tuple[dict[str, Any], HostArrays]:
        """Its details and flats. `fixed` holds the version and the shapes that it must have."""
        with reading_state():
            details = json.loads(str(state[DETAILS]))
            saved = {name: details[name] for name in ("version", "shapes")} | details["settings"]
            then = restored(Settings(), details["settings"])  # An older state lacks the newer settings.
            # A rule that was left to its default gives way to the saved one.
            names = fixed_names(then, self.settings) - ({"easgd_rule"} - self.given)
            saved |= as_keywords(then, names)
            for name, now in (dict(fixed) | as_keywords(self.settings, names)).items():
                if saved[name] != now:
                    raise InputError(
                        f"The state was saved with {name} {saved[name]}, and this {self._owner} has {now}. "
                        "Make it the way that the saved one was made."
                    )
            dtype, size = self._spec.dtype, self._spec.size
            names = {*self._local.flats, *(spec.name for spec in strategy_state(then))} - set(_NOT_SAVED)
            return details, {name: np.ascontiguousarray(state[name], dtype).reshape(size) for name in names}

    def check_states_agree(self, details: Mapping[str, Any], arrays: HostArrays) -> None:
        world, strategy = self.member.world, self.strategy
        if not strategy.one_sided and len(set(world.allgather(details["steps"]))) > 1:
            raise InputError("The ranks' states are from different steps. Load those of one state_dict call.")
        if strategy.lockstep and len(set(world.allgather(_digest(arrays)))) > 1:
            raise InputError("The ranks' states differ, and sync needs them equal. Load the same on all.")

    def load_state(self, details: Mapping[str, Any], arrays: HostArrays, settings: Settings) -> None:
        """Collective."""
        self.strategy.settle()  # What is still on its way would land on the loaded state.
        if strategy_of(settings) is not type(self.strategy):
            self.strategy.close()
            self.member = with_strategy_memory(self._local, settings)
            self.strategy = strategy_of(settings)(self.member)
        member, strategy = self.member, self.strategy
        for name, flat in self._saved_flats().items():
            held = member.buckets if isinstance(flat, PartialFlat) else member.all_buckets
            source = ResidentFlat(member.backend.to_device(arrays[name]))
            member.copy(source, flat, strategy.centre_share if name == CENTRE else held)
        self.configure(settings)
        self.steps = details["steps"]
        strategy.restore_totals(details["statistics"])
        strategy.start(self.steps, fresh_centre=False)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.strategy.close()
            member = self.member
            for transport in (member.transport, member.group.dense):
                transport.close()
            for group in (member.replica, member.peers, member.world):
                group.free()
