"""The public optimizer. docs/api.md is its manual."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, Self

from numpy.typing import NDArray

from hpcopt.api.arrays import Parameters, listed
from hpcopt.api.keywords import (
    AT_THE_START,
    FIXED,
    OF_A_GROUP,
    OF_ALL,
    as_keywords,
    changed,
    fixed_names,
    restored,
    with_defaults,
)
from hpcopt.api.matrices import is_matrix, whole_matrices
from hpcopt.api.member import GRADIENTS, sums_gradients
from hpcopt.api.replica import Replica, check_ranks_agree, group_of, neighbours
from hpcopt.backend.ops import Array
from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.layout.spans import Span, cut, merge
from hpcopt.optim.choice import moment_names, optimizer_of
from hpcopt.optim.local import LocalOptimizer, clip_factor

_STATE_VERSION = 1


def _split_groups(parameters: Iterable[Any]) -> list[tuple[list[Array], dict[str, Any]]]:
    """Each group's arrays and settings."""
    items = listed(parameters, "parameters")
    if not any(isinstance(item, Mapping) for item in items):
        return [(items, {})]
    if not all(isinstance(item, Mapping) and "parameters" in item for item in items):
        raise InputError('Give a list of arrays, or a list of dicts that each hold "parameters": [arrays].')
    groups = [dict(item) for item in items]
    return [(listed(group.pop("parameters"), "parameters of a group"), group) for group in groups]


def _leaves_muon(common: Settings, group: dict[str, Any]) -> bool:
    """Takes a group's "optimizer" out of its settings."""
    if (name := group.pop("optimizer", common.optimizer)) == common.optimizer:
        return False
    if (common.optimizer, name) != ("muon", "adamw"):
        raise InputError(
            f"A group's optimizer is {name!r}. Only under 'muon' may it differ, and then be 'adamw'."
        )
    return True


class Optimizer:
    """Trains NumPy or CuPy arrays in place. Each rank of `comm` is one replica of the model.

    `parameters` is a list of arrays, or of groups such as ``{"parameters": [bias], "weight_decay": 0}``.
    `comm` is an mpi4py communicator, by default the world. The settings are the trainer's optimizer and
    strategy flags, with underscores. Making one is collective, and gives all ranks rank 0's values.
    """

    def __init__(
        self, parameters: Iterable[Any], comm: Any = None, *, learning_rate: float, **settings: Any
    ) -> None:
        caller = group_of(comm)
        on_a_node = neighbours(caller)
        with caller.agreed():
            groups = _split_groups(parameters)
            self._parameters = Parameters([array for arrays, _ in groups for array in arrays])
            given = changed(
                Settings.of(max_grad_norm=0.0), {"learning_rate": learning_rate, **settings}, AT_THE_START
            )
            common = with_defaults(given, caller.size, on_a_node)
            on_adamw = [_leaves_muon(common, values) for _, values in groups]
            own = [changed(common, values, OF_A_GROUP) for _, values in groups]
        # A saved state must match this, so it also names the groups that Muon leaves alone.
        self._layout = [
            [*(list(array.shape) for array in arrays), *(["adamw"] if left else [])]
            for (arrays, _), left in zip(groups, on_adamw, strict=True)
        ]
        check_ranks_agree(caller, self._shared_facts(common, own))
        # Momentum may be switched on later.
        flats = (GRADIENTS, *moment_names(common.restating(momentum=0.5)))
        self._replica = Replica(
            "Optimizer", self._parameters.spec, common, settings, caller, flats, self._parameters.read
        )
        self._weights, self._gradients = self._replica.weights, self._replica.member.arrays[GRADIENTS]
        self._parameters.write(self._weights)
        spans = iter(self._parameters.spans)
        self._groups = [
            self._local_optimizer(group_settings, [(array, next(spans)) for array in arrays], left)
            for group_settings, (arrays, _), left in zip(own, groups, on_adamw, strict=True)
        ]
        self._replica.warn()

    def _shared_facts(self, settings: Settings, groups: list[Settings]) -> dict[str, Any]:
        spec = self._parameters.spec
        facts = {"shapes": self._layout, "type": spec.dtype.name, "array library": spec.xp.__name__}
        facts |= as_keywords(settings, AT_THE_START - OF_A_GROUP)
        # Under the other strategies, replicas may differ in their local settings.
        for name in sorted(OF_A_GROUP):
            facts[name] = [getattr(group, name) for group in groups if sums_gradients(settings)]
        return facts

    def _local_optimizer(
        self, settings: Settings, placed: list[tuple[Array, Span]], on_adamw: bool
    ) -> LocalOptimizer:
        member, kind = self._replica.member, optimizer_of(settings)
        whole = [(x, span) for x, span in placed if kind.needs_matrices and not on_adamw and is_matrix(x)]
        taken = {span for _, span in whole}
        pieces = list(cut(merge(span for _, span in placed if span not in taken), member.all_buckets[0].size))
        matrices = whole_matrices(self._replica, kind, whole, self._parameters.spec.dtype) if whole else None
        return kind(member.backend.ops, settings, member.state, pieces, undecayed=[], matrices=matrices)

    def _take_parameters(self) -> None:
        self._replica.check_open()
        self._parameters.read(self._weights)

    @property
    def steps(self) -> int:
        """How often this rank has called `step`."""
        return self._replica.steps

    def step(self, gradients: Iterable[Array]) -> dict[str, Any]:
        """One update from a gradient for each parameter, and an exchange if one is due. Returns figures."""
        self._take_parameters()
        self._parameters.read_gradients(gradients, self._gradients)
        replica, member = self._replica, self._replica.member
        scale = replica.sum_gradients()
        squares = self._parameters.xp.zeros(1)
        for bucket in member.all_buckets:
            member.backend.ops.sum_squares(self._gradients[bucket.slice], squares)
        norm = math.sqrt(member.backend.to_host(squares)[0]) * scale
        if math.isfinite(norm):
            scale *= clip_factor(norm, replica.settings.max_grad_norm)
            for group in self._groups:
                group.step(group.settings.learning_rate, scale, replica.strategy.pull)
        figures = {"grad_norm": norm, "skipped": not math.isfinite(norm)} | replica.end_step()
        self._parameters.write(self._weights)
        return figures

    def _group(self, number: int) -> LocalOptimizer:
        if not isinstance(number, Integral) or number not in range(len(self._groups)):
            raise InputError(f"There is no group {number!r}. They count from 0 to {len(self._groups) - 1}.")
        return self._groups[number]

    def settings(self, group: int = 0) -> dict[str, Any]:
        """The settings now in force, with this group's own."""
        own = self._group(group).settings
        return as_keywords(self._replica.settings, OF_ALL) | as_keywords(own, OF_A_GROUP)

    def configure(self, *, group: int | None = None, **changes: Any) -> None:
        """Changes settings from the next step on, for all groups or for one. If it fails, nothing changes."""
        if group is not None:
            self._group(group).settings = changed(self._group(group).settings, changes, OF_A_GROUP)
            return
        common = changed(self._replica.settings, changes, OF_ALL - FIXED)
        before = self._replica.settings
        for name in sorted(fixed_names(before, common)):
            if getattr(common, name) != getattr(before, name):
                raise InputError(
                    f"{name} cannot change in this way once an Optimizer is made. Make a new one."
                )
        local = {name: value for name, value in changes.items() if name in OF_A_GROUP}
        own = [changed(each.settings, local, OF_A_GROUP) for each in self._groups]
        self._replica.configure(common)
        for each, settings in zip(self._groups, own, strict=True):
            each.settings = settings

    def average(self) -> None:
        """Collective. Makes every replica and the centre the same average of all replicas."""
        self._take_parameters()
        self._replica.average()
        self._parameters.write(self._weights)

    def centre(self) -> list[Array]:
        """A copy of the model that the replicas have agreed on so far. Collective within a sync group."""
        self._take_parameters()
        return self._parameters.views(self._replica.centre())

    def poll(self) -> None:
        """Moves exchanges on and serves other ranks, for calling in the middle of a long computation."""
        self._replica.check_open()
        self._replica.strategy.between_layers()

    def statistics(self) -> dict[str, Any]:
        """Collective. Under async, the staleness and each replica's steps, pushes and dropped pushes."""
        self._replica.check_open()
        return self._replica.strategy.totals()

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Collective. This rank's parameters, optimizer state, centre and settings, ready for `numpy.savez`."""
        self._take_parameters()
        self._replica.settle()
        self._parameters.write(self._weights)
        details = {
            "updates": self._groups[0].count,
            "settings": as_keywords(self._replica.settings, OF_ALL),
            "groups": [as_keywords(group.settings, OF_A_GROUP) for group in self._groups],
        }
        return self._replica.state(_STATE_VERSION, self._layout, details)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Collective. Restores all that `state_dict` returned. If it fails, it does so everywhere, harmlessly."""
        replica = self._replica
        replica.check_open()
        fixed = {"version": _STATE_VERSION, "shapes": self._layout}
        with replica.member.world.agreed():
            details, arrays = replica.read_state(state, fixed)
        replica.check_states_agree(details, arrays)
        common = restored(replica.settings, details["settings"])
        replica.load_state(details, arrays, common)
        for group, values in zip(self._groups, details["groups"], strict=True):
            group.settings, group.count = restored(common, values), details["updates"]
        self._parameters.write(self._weights)

    def close(self) -> None:
        """Collective. Frees what MPI and NCCL hold, and leaves the parameters as they are."""
        self._replica.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error the other ranks may never arrive, and waiting for them would hide it.
        if kind is None:
            self.close()
