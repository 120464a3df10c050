"""The public optimizer. docs/api.md is its manual."""

import json
import math
import warnings
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hpcopt.api.arrays import Parameters, listed
from hpcopt.api.keywords import (
    AT_THE_START,
    FIXED,
    OF_A_GROUP,
    OF_ALL,
    as_keywords,
    changed,
    restored,
    without_flags,
)
from hpcopt.api.member import GRADIENTS, WEIGHTS, make_member
from hpcopt.backend.flat import ResidentFlat
from hpcopt.backend.ops import Array
from hpcopt.comm.group import Group
from hpcopt.comm.mpi import mpi
from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.layout.spans import Span, cut, merge
from hpcopt.optim.gradient_sum import GradientSum
from hpcopt.optim.local import LocalOptimizer, clip_factor
from hpcopt.strategy.choice import strategy_of, with_strategy_defaults

_STATE_VERSION = 1
_CENTRE, _DETAILS = "centre", "details"
_NOT_SAVED = (GRADIENTS, "pulled")


def _split_groups(parameters: Iterable[Any]) -> list[tuple[list[Array], dict[str, Any]]]:
    """Each group's arrays and settings."""
    items = listed(parameters, "parameters")
    if not any(isinstance(item, Mapping) for item in items):
        return [(items, {})]
    if not all(isinstance(item, Mapping) and "parameters" in item for item in items):
        raise InputError('Give a list of arrays, or a list of dicts that each hold "parameters": [arrays].')
    groups = [dict(item) for item in items]
    return [(listed(group.pop("parameters"), "parameters of a group"), group) for group in groups]


def _digest(arrays: Mapping[str, NDArray[Any]]) -> tuple[int, ...]:
    return tuple(zlib.crc32(arrays[name].data) for name in sorted(arrays))


class Optimizer:
    """Trains NumPy or CuPy arrays in place. Each rank of `comm` is one replica of the model.

    `parameters` is a list of arrays, or of groups such as ``{"parameters": [bias], "weight_decay": 0}``.
    `comm` is an mpi4py communicator, by default the world. The settings are the trainer's optimizer and
    strategy flags, with underscores. Making one is collective, and gives all ranks rank 0's values.
    """

    def __init__(
        self, parameters: Iterable[Any], comm: Any = None, *, learning_rate: float, **settings: Any
    ) -> None:
        comm = mpi().COMM_WORLD if comm is None else comm
        if not isinstance(comm, mpi().Intracomm) or comm == mpi().COMM_NULL:
            raise InputError("comm is no communicator that this rank is in. Give one such as MPI.COMM_WORLD.")
        caller = Group(comm)
        with caller.agreed():
            groups = _split_groups(parameters)
            self._parameters = Parameters([array for arrays, _ in groups for array in arrays])
            given = changed(
                Settings.of(max_grad_norm=0.0), {"learning_rate": learning_rate, **settings}, AT_THE_START
            )
            self._settings = common = with_strategy_defaults(given, caller.size)
            own = [changed(common, values, OF_A_GROUP) for _, values in groups]
        self._layout = [[list(array.shape) for array in arrays] for arrays, _ in groups]
        self._check_ranks_agree(caller, common, own)
        self._member = member = make_member(self._parameters, common, caller)
        self._weights, self._gradients = member.arrays[WEIGHTS], member.arrays[GRADIENTS]
        spans = iter(self._parameters.spans)
        self._own_settings = own
        self._groups = [
            self._local_optimizer(group_settings, [next(spans) for _ in arrays])
            for group_settings, (arrays, _) in zip(own, groups, strict=True)
        ]
        if caller.rank == 0:
            self._parameters.read(self._weights)
        member.transport.all_reduce(self._weights)
        self._parameters.write(self._weights)
        self._strategy = strategy_of(common)(member)
        self._sum = GradientSum(
            member.state, member.buckets, member.transport if self._strategy.lockstep else None
        )
        self._strategy.start(0, fresh_centre=True)
        self._steps, self._closed = 0, False
        for text in self._strategy.warnings(common, caller.size) if caller.rank == 0 else ():
            warnings.warn(without_flags(text), stacklevel=2)

    def _check_ranks_agree(self, ranks: Group, settings: Settings, groups: list[Settings]) -> None:
        mine = {"shapes": self._layout, "type": self._parameters.dtype.name}
        mine["array library"] = self._parameters.xp.__name__
        mine |= as_keywords(settings, AT_THE_START - OF_A_GROUP)
        # Under the other strategies, replicas may differ in their local settings.
        for name in sorted(OF_A_GROUP):
            mine[name] = [getattr(group, name) for group in groups if strategy_of(settings).lockstep]
        first = ranks.bcast(mine)
        with ranks.agreed():
            for name in (name for name in mine if mine[name] != first[name]):
                raise InputError(f"Ranks 0 and {ranks.rank} differ in their {name}. Give all ranks the same.")

    def _local_optimizer(self, settings: Settings, spans: list[Span]) -> LocalOptimizer:
        member = self._member
        pieces = list(cut(merge(spans), member.buckets[0].size))
        return LocalOptimizer(member.backend.ops, settings, member.state, decayed=pieces, undecayed=[])

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This Optimizer is closed. Make a new one.")

    def _take_parameters(self) -> None:
        self._check_open()
        self._parameters.read(self._weights)

    def _take_edits(self) -> None:
        """Before a pull that no step precedes, which would otherwise undo them."""
        self._take_parameters()
        self._strategy.notice_edits()

    @property
    def steps(self) -> int:
        """How often this rank has called `step`."""
        return self._steps

    def step(self, gradients: Iterable[Array]) -> dict[str, Any]:
        """One update from a gradient for each parameter, and an exchange if one is due. Returns figures."""
        self._take_parameters()
        self._parameters.read_gradients(gradients, self._gradients)
        strategy, member = self._strategy, self._strategy.member
        self._sum.finish(member.share_copies)
        scale = 1 / member.peers.size if strategy.lockstep else 1.0
        squares = self._parameters.xp.zeros(1)
        for bucket in member.buckets:
            member.backend.ops.sum_squares(self._gradients[bucket.slice], squares)
        norm = math.sqrt(member.backend.to_host(squares)[0]) * scale
        if math.isfinite(norm):
            scale *= clip_factor(norm, self._settings.max_grad_norm)
            for group in self._groups:
                group.step(group.settings.learning_rate, scale, strategy.pull)
        figures = {"grad_norm": norm, "skipped": not math.isfinite(norm)} | strategy.after_update()
        meets = strategy.next_meeting(self._steps) == self._steps + 1
        self._steps += 1
        if meets:
            figures |= strategy.meet(self._steps, final=False)
        self._parameters.write(self._weights)
        return figures

    def _group(self, number: int) -> Settings:
        if not isinstance(number, Integral) or number not in range(len(self._groups)):
            raise InputError(f"There is no group {number!r}. They count from 0 to {len(self._groups) - 1}.")
        return self._own_settings[number]

    def settings(self, group: int = 0) -> dict[str, Any]:
        """The settings now in force, with this group's own."""
        return as_keywords(self._settings, OF_ALL) | as_keywords(self._group(group), OF_A_GROUP)

    def configure(self, *, group: int | None = None, **changes: Any) -> None:
        """Changes settings from the next step on, for all groups or for one. If it fails, nothing changes."""
        if group is not None:
            self._own_settings[group] = changed(self._group(group), changes, OF_A_GROUP)
            self._apply(self._settings, self._own_settings)
            return
        common = changed(self._settings, changes, OF_ALL - FIXED)
        local = {name: value for name, value in changes.items() if name in OF_A_GROUP}
        self._apply(common, [changed(each, local, OF_A_GROUP) for each in self._own_settings])

    def _apply(self, common: Settings, own: list[Settings]) -> None:
        self._settings, self._own_settings = common, own
        self._strategy.member = replace(self._member, settings=common)
        for group, settings in zip(self._groups, own, strict=True):
            group.settings = settings

    def average(self) -> None:
        """Collective. Makes every replica and the centre the same average of all replicas."""
        self._take_edits()
        self._strategy.average()
        self._parameters.write(self._weights)

    def _flat_centre(self) -> Array:
        centre = self._parameters.xp.zeros_like(self._weights)
        self._member.copy(self._strategy.centre or self._member.state.master, ResidentFlat(centre))
        return centre

    def centre(self) -> list[Array]:
        """A copy of the model that the replicas have agreed on so far, shaped like the parameters."""
        self._take_parameters()
        return self._parameters.views(self._flat_centre())

    def poll(self) -> None:
        """Serves other ranks' pulls and pushes. Needed only where MPI does not grant THREAD_MULTIPLE."""
        self._check_open()
        self._strategy.between_layers()

    def statistics(self) -> dict[str, Any]:
        """Collective. Under async, the staleness and each replica's steps, pushes and dropped pushes."""
        self._check_open()
        return self._strategy.totals()

    def _saved_arrays(self) -> dict[str, Array]:
        return {name: self._member.arrays[name] for name in self._member.flats if name not in _NOT_SAVED}

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Collective. This rank's parameters, optimizer state, centre and settings, ready for `numpy.savez`."""
        self._take_edits()
        self._strategy.settle()
        self._parameters.write(self._weights)
        arrays = self._saved_arrays() | ({_CENTRE: self._flat_centre()} if self._strategy.centre else {})
        details = {
            "version": _STATE_VERSION,
            "shapes": self._layout,
            "steps": self._steps,
            "updates": self._groups[0].count,
            "settings": as_keywords(self._settings, OF_ALL),
            "groups": [as_keywords(group.settings, OF_A_GROUP) for group in self._groups],
            "statistics": self._strategy.totals(),
        }
        state = {name: self._member.backend.to_host(array) for name, array in arrays.items()}
        return state | {_DETAILS: np.array(json.dumps(details))}

    def _read_state(self, state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        names = {*self._saved_arrays(), *([_CENTRE] if self._strategy.centre else [])}
        try:
            details = json.loads(str(state[_DETAILS]))
            saved = {name: details[name] for name in ("version", "shapes")} | details["settings"]
            now = {"version": _STATE_VERSION, "shapes": self._layout} | self.settings()
            for name in ("version", "shapes", *sorted(FIXED)):
                if saved[name] != now[name]:
                    raise InputError(
                        f"The state was saved with {name} {saved[name]}, and this Optimizer has {now[name]}. "
                        "Make it the way that the saved one was made."
                    )
            dtype, size = self._parameters.dtype, self._parameters.size
            return details, {name: np.ascontiguousarray(state[name], dtype).reshape(size) for name in names}
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"The state is not whole ({error!r}). Give what state_dict returned.") from None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Collective. Restores all that `state_dict` returned. If it fails, it does so everywhere, harmlessly."""
        self._check_open()
        member, strategy = self._member, self._strategy
        with member.world.agreed():
            details, arrays = self._read_state(state)
        if not strategy.one_sided and len(set(member.world.allgather(details["steps"]))) > 1:
            raise InputError("The ranks' states are from different steps. Load those of one state_dict call.")
        if strategy.lockstep and len(set(member.world.allgather(_digest(arrays)))) > 1:
            raise InputError("The ranks' states differ, and sync needs them equal. Load the same on all.")
        for name, array in self._saved_arrays().items():
            member.backend.upload(arrays[name], array).wait()
        if strategy.centre:
            centre = ResidentFlat(member.backend.to_device(arrays[_CENTRE]))
            member.copy(centre, strategy.centre, strategy.centre_share)
        common = restored(self._settings, details["settings"])
        self._apply(common, [restored(common, values) for values in details["groups"]])
        for group in self._groups:
            group.count = details["updates"]
        self._steps = details["steps"]
        strategy.restore_totals(details["statistics"])
        strategy.start(self._steps, fresh_centre=False)
        self._parameters.write(self._weights)

    def close(self) -> None:
        """Collective. Frees what MPI and NCCL hold, and leaves the parameters as they are."""
        if not self._closed:
            self._closed = True
            self._strategy.close()
            self._member.transport.close()
            self._member.replica.free()
            self._member.world.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error the other ranks may never arrive, and waiting for them would hide it.
        if kind is None:
            self.close()
