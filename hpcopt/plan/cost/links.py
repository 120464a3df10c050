"""What collectives take on the links that their groups of ranks span."""

from dataclasses import dataclass
from math import ceil, log2

from hpcopt.comm.transport import ring_bytes
from hpcopt.layout.grid import Grid
from hpcopt.plan.hardware.hardware import Hardware
from hpcopt.plan.hardware.rates import Rates
from hpcopt.store.bench_file import Link


def all_reduce(link: Link, ranks: int, nbytes: float, messages: float = 1) -> float:
    return messages * 2 * ceil(log2(ranks)) * link.latency + ring_bytes(ranks, nbytes) / link.bus_bandwidth


@dataclass(frozen=True)
class Links:
    grid: Grid
    hardware: Hardware
    rates: Rates

    def stays_on_node(self, span: int) -> bool:
        """Of groups that lie within so many neighbouring ranks."""
        return len(self.hardware.nodes) == 1 or self.hardware.common_ranks % span == 0

    def _ring(self, span: int, flows: float) -> Link:
        """The rings that leave a node share its network. One with several ranks on it also uses its links."""
        between, within = self.rates.between, self.rates.within
        if self.stays_on_node(span):
            return within
        rates = [*zip(vars(between).values(), vars(within).values(), strict=True)][1:]
        if flows >= self.hardware.ranks_per_node:
            return Link(between.latency, *(outer / flows for outer, _ in rates))
        return Link(between.latency, *(min(outer / flows, inner) for outer, inner in rates))

    def _strided(self, stride: int, size: int) -> Link:
        return self._ring(stride * size, min(stride, self.hardware.ranks_per_node))

    @property
    def _contexts_on_node(self) -> int:
        return min(self.grid.cp, max(1, self.hardware.ranks_per_node // self.grid.tp))

    def stages(self) -> Link:
        return self._strided(self.grid.tp * self.grid.cp, self.grid.pp)

    def holders(self, replicas: int) -> Link:
        """Between the ranks of so many neighbouring replicas that hold one shard."""
        grid = self.grid
        if replicas == 1:
            return self._strided(grid.tp, grid.cp)
        flows = min(grid.replica_size, self.hardware.ranks_per_node) / self._contexts_on_node
        return self._ring(grid.replica_size * replicas, flows)

    def ring_latency(self, replicas: int) -> float:
        """Of one gather or scatter among those. NCCL has a tree for these only where each node holds one rank."""
        grid, ranks = self.grid, replicas * self.grid.cp
        on_node = min(
            ranks, max(1, self.hardware.ranks_per_node // grid.replica_size) * self._contexts_on_node
        )
        if self.hardware.device == "cpu" or on_node == 1:
            return ceil(log2(ranks)) * self.holders(replicas).latency
        crossings = ceil(ranks / on_node) - 1
        return (ranks - 1 - crossings) * self.rates.within.latency + crossings * self.rates.between.latency

    def members(self, group_size: int) -> Link:
        return self._strided(self.grid.replica_size * group_size, self.grid.dp // group_size)

    def all_to_all(self, axis: str, parcel: float, calls: float) -> float:
        """Among the ranks of --cp or --ep, with so many bytes for each other one. A node's ranks send at once."""
        grid, within, between = self.grid, self.rates.within, self.rates.between
        size, stride = (grid.cp, grid.tp) if axis == "cp" else (grid.ep, grid.replica_size)
        if self.stays_on_node(stride * size):
            return (size - 1) * (calls * within.latency + parcel / within.bandwidth)
        near = min(size - 1, max(1, self.hardware.ranks_per_node // stride))
        leaving = (size - near) * parcel * self.hardware.ranks_per_node
        return (size - 1) * calls * between.latency + max(
            (near - 1) * parcel / within.bandwidth, leaving / between.bandwidth
        )
