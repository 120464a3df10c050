"""The layouts that a question leaves open, grid by grid, and which of them fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product
from math import inf
from typing import Any, NamedTuple

from hpcopt.config.option import Origin
from hpcopt.config.rules import check_settings
from hpcopt.errors import InputError
from hpcopt.integers import ceil_div
from hpcopt.layout.grid import tp_sizes
from hpcopt.layout.job import Job
from hpcopt.model.moe.expert_settings import ep_sizes
from hpcopt.optim.choice import moment_names
from hpcopt.plan.cost.lower_bounds import layer_bytes, state_bytes, working_bytes
from hpcopt.plan.cost.memory import gpu_runtime, utilization
from hpcopt.plan.search.request import PlanRequest, SearchScope

_SHORT_SEGMENTS = (1, 2, 4)
_FEWEST_TOKENS = 1024
"""Of a sequence, for each rank of an open --cp."""


class Choice(NamedTuple):
    """A value for each setting that the search may choose on a grid."""

    zero_stage: int
    sequence_parallel: bool
    micro_batch_size: int
    recompute: int
    offload_activations: bool
    offload: str
    optimizer_bits: int


_SAVINGS = {"recompute": 0, "offload_activations": False, "offload": "none", "optimizer_bits": 32}
"""These trade time for memory, unless they have this value."""
_STATE = ("zero_stage", "offload", "optimizer_bits")
_WORKING = ("sequence_parallel", "micro_batch_size", "recompute", "offload_activations")
"""What the two parts of a rank's memory depend on."""

_Options = dict[str, tuple[Any, ...]]


class OnGrid:
    """The layouts with one choice of tp, cp, pp and ep."""

    def __init__(self, question: PlanRequest, base: Job) -> None:
        self._question, self.base = question, base
        settings, grid = base.settings, base.grid
        micro, half = settings.micro_batch_size, ceil_div(base.spec.layers, 2 * grid.pp)
        is_open, far = question.settings.is_open, question.reach is SearchScope.ALL
        # Whoever gives --offload none wants nothing to leave the device.
        may_offload = far and (is_open("offload") or settings.offload != "none")
        may_recompute = is_open("recompute") or settings.recompute
        moves_state = question.reach >= SearchScope.OFFLOAD
        in_place_of_offload = moves_state and is_open("offload")
        zero_stages = (0, 1, 3) if far and not settings.decodes else (0, 1)
        # Two segments recompute only half of the layers.
        segments = tuple(dict.fromkeys((0, *_SHORT_SEGMENTS, half)))
        options: _Options = {
            "zero_stage": zero_stages if base.grad_sync_size > 1 else (0,),
            "sequence_parallel": (False, True) if grid.tp > 1 and not settings.decodes else (False,),
            "micro_batch_size": tuple(micro >> halvings for halvings in range(micro.bit_length())),
            "recompute": (1,) if settings.offload_activations else segments,
            "offload_activations": (False, True) if may_offload and may_recompute else (False,),
            "offload": ("none", "optimizer", "params") if moves_state else ("none",),
            "optimizer_bits": (32, 8) if in_place_of_offload and moment_names(settings) else (32,),
        }
        self._options: _Options = {
            name: options[name] if is_open(name) else (getattr(settings, name),) for name in Choice._fields
        }
        self.plainest = {name: values[0] for name, values in self._options.items()}
        """The defaults, but for what a given flag implies."""
        self._segment = self._options["recompute"][:2][-1]
        """The shortest. Offloaded inputs take no room on the device, so they go with no other."""
        self._bytes: dict[tuple[Any, ...], int] = {}

    def job(self, choice: Choice) -> Job:
        base = self.base
        return Job(base.spec, base.settings.layered(Origin.PLANNER, choice._asdict()), base.grid)

    def _room(self, limit: float) -> float:
        """For the first rank's buffers. Its node also holds the other shards of its stage."""
        hardware, grid = self._question.hardware, self.base.grid
        if hardware.device_bytes is not None:
            return limit * hardware.device_bytes - gpu_runtime(grid.size) + 1
        host = hardware.nodes[0].host_bytes
        return limit * host / grid.tp + 1 if host and hardware.device == "cpu" else inf

    def _is_searched(self, choice: Choice) -> bool:
        """Moments in 8 bits cost a little loss, so they are tried in place of offload, and not to speed it up."""
        both = all(getattr(choice, name) != self.plainest[name] for name in ("offload", "optimizer_bits"))
        return not both and (not choice.offload_activations or choice.recompute == self._segment)

    def _may_fit(self, choice: Choice, room: float) -> bool:
        """By lower bounds that many layouts have in common, the cheapest first."""
        total = 0
        for bound, names in ((layer_bytes, _STATE), (state_bytes, _STATE), (working_bytes, _WORKING)):
            key = (bound, *(getattr(choice, name) for name in names))
            if key not in self._bytes:
                self._bytes[key] = bound(self.job(choice))
            adds_to_state = bound is working_bytes
            total = total + self._bytes[key] if adds_to_state else self._bytes[key]
            if total > room:
                return False
        return True

    def _choices(self, limit: float) -> Iterator[Choice]:
        """At the smallest micro-batch, those with the most savings first. Some that do not fit remain."""
        options = self._options | {"micro_batch_size": self._options["micro_batch_size"][-1:]}
        choices = map(Choice._make, product(*(values[::-1] for values in options.values())))
        room = self._room(limit)
        return (choice for choice in choices if self._is_searched(choice) and self._may_fit(choice, room))

    def leanest(self, limit: float) -> Iterator[Choice]:
        """Whichever layout here needs the least memory is among these, unless that is over the limit."""
        return reversed([*self._choices(limit)])

    def guess(self) -> Job:
        """At that layout: every saving on, and the shortest segments."""
        last = Choice._make(values[-1] for values in self._options.values())
        return self.job(
            last._replace(recompute=self._segment, optimizer_bits=self.plainest["optimizer_bits"])
        )

    def fits(self, choice: Choice, ends_only: bool = False) -> bool:
        hardware, limit = self._question.hardware, self._question.limit
        if not self._may_fit(choice, self._room(limit)):
            return False
        job = self.job(choice)
        return utilization(job, hardware, limit, ends_only) <= limit and is_allowed(job)

    @cached_property
    def can_fit(self) -> bool:
        return any(map(self.fits, self._choices(self._question.limit)))

    @cached_property
    def is_hopeless(self) -> bool:
        """Quicker than `can_fit` for a long pipeline, but it may miss a grid where nothing fits."""
        return not any(self.fits(choice, ends_only=True) for choice in self._choices(self._question.limit))

    def unsaving(self) -> Iterator[Choice]:
        """Every other layout here is one of these with more savings, and so is slower than that one."""
        options = self._options
        off = {name: (value,) for name, value in _SAVINGS.items() if value in options[name]}
        return map(Choice._make, product(*(options | off).values()))

    def saving_more(self, choice: Choice) -> Iterator[Choice]:
        """The next layouts to try in place of one that does not fit."""
        room = self._room(self._question.limit)
        for leaner in self._one_saving_more(choice):
            yield from [leaner] if self._may_fit(leaner, room) else self.saving_more(leaner)

    def _one_saving_more(self, choice: Choice) -> Iterator[Choice]:
        """Savings are added in a fixed order, so that no layout is reached twice."""
        for name, off in reversed(_SAVINGS.items()):
            if getattr(choice, name) == off:
                more = (choice._replace(**{name: value}) for value in self._options[name] if value != off)
                yield from filter(self._is_searched, more)
            elif off in self._options[name]:
                return


def needs_wide_search(question: PlanRequest, job: Job) -> bool:
    """Whether the search went past `SearchScope.RESIDENT` for it."""
    far = {
        "offload": job.settings.offload != "none",
        "offload_activations": job.settings.offload_activations,
        "optimizer_bits": job.settings.optimizer_bits == 8,
        "zero_stage": job.zero3,
        "cp": job.grid.cp > 1,
        "tp": job.grid.tp > job.spec.kv_heads,
    }
    return any(used and question.settings.is_open(name) for name, used in far.items())


def is_allowed(job: Job) -> bool:
    with suppress(InputError):
        check_settings(job.settings)
        return True
    return False


def _tp_sizes(question: PlanRequest, plain: Job) -> list[int]:
    if not question.settings.is_open("tp"):
        return [plain.grid.tp]
    most = inf if question.reach is SearchScope.ALL else question.spec.kv_heads
    return [tp for tp in tp_sizes(question.spec, plain.settings.tp_uneven) if tp <= most]


def cp_sizes(plain: Job) -> list[int]:
    if plain.spec.recurrent_heads or plain.spec.most_kv_heads:
        return [1]
    most = min(plain.grid.size, max(1, plain.settings.seq_len // _FEWEST_TOKENS))
    return [cp for cp in range(1, most + 1) if plain.grid.size % cp == 0]


def grids_of(question: PlanRequest) -> list[OnGrid]:
    """Each has the batch that the flags alone imply. Bad settings are refused here."""
    plain, hardware, spec = question.job(), question.hardware, question.spec
    if hardware.common_ranks % plain.grid.tp:
        raise InputError(
            f"--tp {plain.grid.tp} would split a layer across nodes, since it does not divide the ranks of each. "
            f"Start a multiple of {plain.grid.tp} ranks on each node, or use --pp between nodes."
        )
    # No choice of the planner's: the batch keeps its origin, so the data may still change it.
    batch = plain.settings.global_batch_size
    question = replace(question, settings=question.settings.restating(global_batch_size=batch))
    is_open, grids = question.settings.is_open, []
    pps = range(1, spec.layers + 1) if is_open("pp") else [plain.grid.pp]
    # Whoever gives both --tp and --pp expects the other ranks to be replicas.
    splits = is_open("cp") and question.reach is SearchScope.ALL and (is_open("tp") or is_open("pp"))
    cps = cp_sizes(plain) if splits else [plain.grid.cp]
    for cp, tp, pp in product(cps, _tp_sizes(question, plain), pps):
        if hardware.common_ranks % tp == 0 and hardware.ranks % (tp * cp * pp) == 0:
            with suppress(InputError):
                on_grid = question.fixing(tp=tp, cp=cp, pp=pp)
                grids.append(OnGrid(question, base := on_grid.job()))
                split = ep_sizes(base)[1:] if is_open("ep") else ()
                grids += [OnGrid(question, on_grid.fixing(ep=ep).job()) for ep in split]
    return [grid for grid in grids if question.replicas in (None, grid.base.grid.dp)]
