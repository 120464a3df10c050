"""What ranks need: the buffers that they declare, plus an allowance for the runtime."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Literal

from hpcopt.data.tokenizer.files import HUB_ID
from hpcopt.engine.declare import declare, shares_matrices
from hpcopt.layout.buffers import ALIGNMENT, FP32, Buffer, Place, arrange, format_bytes, round_up, tier_of
from hpcopt.layout.grid import Position
from hpcopt.layout.job import Job, RankSpec
from hpcopt.plan.cost.lower_bounds import layer_state, stages_on_node
from hpcopt.plan.cost.work import fullest_shards
from hpcopt.plan.hardware.hardware import Hardware, Node
from hpcopt.strategy.choice import strategy_of

MIB = 2**20
AXES = ("tp", "cp", "pp", "ep")

# Measured by benchmarks/plan_accuracy.py: Python, its libraries, MPI and the compiled kernels.
_CPU_RUNTIME = 142 * MIB
_AFTER_TOKENISING = 11 * MIB
_HUB_CLIENT = 16 * MIB
_WHILE_SAVING = 8 * MIB
# Assumed, since they have not been measured on a GPU.
_CUDA_CONTEXT = 768 * MIB
_NCCL_BUFFERS = 512 * MIB
"""For each communicator."""
_HOST_BESIDE_GPU = 1536 * MIB

_SWITCHED_OFF: dict[str, dict[str, Any]] = {
    "precision": {"precision": "fp32"},
    "method": {"method": "full"},
    "recompute": {"recompute": 0},
    "offload_activations": {"offload_activations": False},
    "sequence_parallel": {"sequence_parallel": False},
    "zero": {"zero_stage": 0},
    "optimizer_bits": {"optimizer_bits": 32},
    "offload": {"offload": "none"},
}


def gpu_runtime(ranks: int) -> int:
    """The least, with one communicator."""
    return _CUDA_CONTEXT + _NCCL_BUFFERS * (ranks > 1)


def _communicators(part: RankSpec) -> int:
    """Of NCCL: one for each group within which the rank sends."""
    job, grid = part.job, part.job.grid
    if job.settings.transport == "mpi":
        return 0
    between_replicas = job.exchange_size > 1 and not strategy_of(job.settings).over_mpi(job.settings)
    groups = (
        grid.tp > 1,
        grid.cp > 1,
        grid.pp > 1,
        job.group_ranks > 1,
        between_replicas,
        grid.ep > 1,
        1 < grid.ep < job.grad_sync_size,
    )
    teachers = (
        sum(size > 1 for size in (grid.tp, grid.cp, grid.pp, grid.ep)) + job.zero3 if job.teacher else 0
    )
    return sum(groups) + teachers + shares_matrices(job) + bool(part.copies["ends"]) + bool(part.copies["kv"])


def runtime_bytes(part: RankSpec) -> int:
    """What a rank's device holds beside its buffers."""
    job = part.job
    if job.settings.device == "cuda":
        return gpu_runtime(job.grid.size) + _NCCL_BUFFERS * max(0, _communicators(part) - 1)
    # MPI sums a bucket through a temporary of its size.
    summing = FP32.itemsize * part.chunk * (job.grid.size > 1)
    first = _AFTER_TOKENISING + _HUB_CLIENT * bool(HUB_ID.fullmatch(job.settings.model))
    saving = _WHILE_SAVING * any(job.settings.save_interval)
    return _CPU_RUNTIME + summing + saving + first * (part.position == Position())


@dataclass(frozen=True)
class Footprint:
    """Of one rank. On a CPU, host memory is the device's."""

    part: RankSpec
    buffers: Sequence[Buffer]
    totals: dict[Place, int]

    @classmethod
    def of(cls, part: RankSpec, buffers: Sequence[Buffer] | None = None) -> "Footprint":
        buffers = declare(part) if buffers is None else buffers
        return cls(part, buffers, arrange(buffers).totals)

    @property
    def on_gpu(self) -> bool:
        return self.part.job.settings.device == "cuda"

    @property
    def device_places(self) -> tuple[Place, ...]:
        return ("device",) if self.on_gpu else ("device", "host", "mpi")

    @property
    def buffer_bytes(self) -> int:
        return sum(self.totals.get(place, 0) for place in self.device_places)

    @property
    def peak_bytes(self) -> int:
        return self.buffer_bytes + runtime_bytes(self.part)

    @property
    def host_bytes(self) -> int:
        if not self.on_gpu:
            return self.peak_bytes
        return self.totals.get("host", 0) + self.totals.get("mpi", 0) + _HOST_BESIDE_GPU

    @property
    def file_bytes(self) -> int:
        return self.totals.get("file", 0)

    def by_category(self, places: Sequence[Place]) -> dict[str, int]:
        """Adds up to the places' totals: of the phases that share memory, only the largest counts."""
        sizes: Counter[str] = Counter()
        tiers: dict[tuple[Place, int], dict[str | None, Counter[str]]] = defaultdict(
            lambda: defaultdict(Counter)
        )
        for b in self.buffers:
            if b.place in places:
                tiers[b.place, tier_of(b)][b.phase][b.category] += round_up(b.nbytes, ALIGNMENT)
        for phases in tiers.values():
            sizes += max(phases.values(), key=lambda phase: phase.total())
        return dict(sizes)


@dataclass(frozen=True)
class Demand:
    """On one resource, where it is scarcest."""

    resource: Literal["GPU memory", "host memory", "disk"]
    needed: int
    present: int

    @property
    def utilization(self) -> float:
        return self.needed / max(1, self.present)

    def __str__(self) -> str:
        holder = "a rank" if self.resource == "GPU memory" else "a node"
        return f"{holder} needs {format_bytes(self.needed)} of {self.resource} and has {format_bytes(self.present)}"


NO_DEMAND = Demand("host memory", 0, 0)


def _node_total(sizes: Sequence[int], first: int, ranks: int) -> int:
    replicas, rest = divmod(ranks, len(sizes))
    return replicas * sum(sizes) + sum(sizes[(first + rank) % len(sizes)] for rank in range(rest))


def node_needs(replica: Sequence[Footprint], hardware: Hardware) -> list[tuple[Node, int, int]]:
    """The host memory and the disk of each kind of node, all its ranks together."""
    host, files = [rank.host_bytes for rank in replica], [rank.file_bytes for rank in replica]
    grid, needs = replica[0].part.job.grid, []
    host, files = (
        [size for first in range(0, len(sizes), grid.tp) for size in sizes[first : first + grid.tp] * grid.cp]
        for sizes in (host, files)
    )
    for first, node in hardware.placements(grid.replica_size):
        on_disk = _node_total(files, first, node.ranks)
        needs.append((node, _node_total(host, first, node.ranks) + on_disk * node.disk_is_memory, on_disk))
    return needs


def _own_demand(rank: Footprint, hardware: Hardware) -> Demand:
    if hardware.device_bytes is None:
        return NO_DEMAND
    needed = rank.peak_bytes
    # NCCL cannot serve ranks that share a card, so they have no further communicators.
    if hardware.ranks_per_gpu > 1:
        needed = rank.buffer_bytes + gpu_runtime(rank.part.job.grid.size)
    return Demand("GPU memory", needed, hardware.device_bytes)


def tightest(replica: Sequence[Footprint], hardware: Hardware) -> Demand:
    """`replica` has a footprint for each of `Job.parts`."""
    demands = [_own_demand(rank, hardware) for rank in replica]
    for node, host, disk in node_needs(replica, hardware):
        if node.host_bytes is not None:
            demands.append(Demand("host memory", host, node.host_bytes))
        if node.disk_bytes is not None:
            demands.append(Demand("disk", disk, node.disk_bytes))
    return max(demands, key=lambda demand: demand.utilization)


def footprints(job: Job) -> list[Footprint]:
    return [Footprint.of(part) for part in job.parts()]


def _fullest_of(job: Job, stage: int) -> Footprint:
    shards = fullest_shards(job.spec, job.grid.tp)
    ranks = (Footprint.of(RankSpec(job, Position(0, stage, shard))) for shard in shards)
    return max(ranks, key=lambda rank: rank.buffer_bytes)


def like_fullest_shards(job: Job) -> list[Footprint]:
    """Quicker than `footprints`: each stage's fullest shard stands for the rest."""
    return [rank for stage in range(job.grid.pp) for rank in [_fullest_of(job, stage)] * job.grid.tp]


def _first_node_utilization(hardware: Hardware, host: float, disk: float) -> float:
    node = hardware.nodes[0]
    return max(
        (host + disk * node.disk_is_memory) / (node.host_bytes or inf), disk / (node.disk_bytes or inf)
    )


def utilization(job: Job, hardware: Hardware, give_up: float = inf, ends_only: bool = False) -> float:
    """Of the scarcest resource. A result over `give_up` may be too low, since the search needs no more.

    The first node's needs start as a lower bound, which each stage that is declared raises. With
    `ends_only` the result is such a bound too.
    """
    grid, node, stages = job.grid, hardware.nodes[0], dict[int, Footprint]()
    state, runtime = layer_state(job), _HOST_BESIDE_GPU if hardware.device == "cuda" else _CPU_RUNTIME
    in_host = state["host"] + state["device"] * (hardware.device == "cpu")
    ranks, layers = stages_on_node(job.spec, grid.tp * grid.cp, grid.pp, node.ranks)
    host, disk = node.ranks * runtime + sum(layers) * in_host, sum(layers) * state["file"]
    if (used := _first_node_utilization(hardware, host, disk)) > give_up:
        return used
    # The ends are the likeliest to be full.
    for stage in dict.fromkeys([0, grid.pp - 1, *range(grid.pp)]):
        rank = stages[stage] = _fullest_of(job, stage)
        host += ranks[stage] * (rank.host_bytes - runtime) - layers[stage] * in_host
        disk += ranks[stage] * rank.file_bytes - layers[stage] * state["file"]
        used = max(_own_demand(rank, hardware).utilization, _first_node_utilization(hardware, host, disk))
        if used > give_up or (ends_only and stage == grid.pp - 1):
            return used
    return tightest([stages[rank // grid.tp] for rank in range(grid.tp * grid.pp)], hardware).utilization


def _fullest(job: Job) -> Footprint:
    return max(like_fullest_shards(job), key=lambda rank: rank.buffer_bytes)


def savings(job: Job) -> dict[str, int]:
    """For each technique in use, what the fullest rank would need more without it."""
    fullest = _fullest(job)
    without = {
        name: replace(job, settings=job.settings.restating(**off)) for name, off in _SWITCHED_OFF.items()
    }
    without |= {name: replace(job, grid=replace(job.grid, **{name: 1})) for name in AXES}
    needed = {name: _fullest(other) for name, other in without.items() if other != job}
    needed["shared_scratch"] = Footprint.of(fullest.part, [replace(b, phase=None) for b in fullest.buffers])
    return {name: rank.buffer_bytes - fullest.buffer_bytes for name, rank in needed.items()}
