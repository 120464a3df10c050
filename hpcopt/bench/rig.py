"""The ranks, their device and their transports, set up as for training."""

import os
import platform
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TypeVar

import numpy as np

from hpcopt.backend.ops import Array
from hpcopt.backend.scratch import declare_scratch
from hpcopt.bench.options import SEQUENCES, SIZES, Options
from hpcopt.comm.group import Group
from hpcopt.comm.ranks import Ranks
from hpcopt.config.settings import Settings
from hpcopt.engine.declare import declare, workload_of
from hpcopt.engine.device import open_device, start_backend
from hpcopt.engine.memory import Memory
from hpcopt.engine.sizing import make_job
from hpcopt.engine.transports import Transports, connect
from hpcopt.errors import HpcoptError, InputError
from hpcopt.families.hf_config import read_spec
from hpcopt.layout.buffers import FP32, DType, format_bytes
from hpcopt.layout.job import RankSpec
from hpcopt.store.bench_file import Benchmark, Figure, Machine
from hpcopt.system.console import Display
from hpcopt.training.log.summary import versions

T = TypeVar("T")

_SAMPLE_SECONDS = 1e-3
_FIGURE_SECONDS = 0.1
_SAMPLES = (7, 31)


class Rig:
    """Building it is collective. Every rank holds the same figures."""

    def __init__(self, launched: Group, options: Options) -> None:
        self.options = options
        self.node = launched.split_by_node()
        first = self.node.bcast(launched.rank)
        self.world = launched.split(0, key=first)
        self.backend, self.settings, _ = open_device(options.settings, self.world, self.node)
        self.sizes = SIZES[self.settings.device]
        self.device_settings = self.settings.values({"device", "precision", "threads"})
        self.part = self._part(self.world)
        with self.world.agreed():
            scratch = declare_scratch(self.settings.device, workload_of(self.part))
            memory = Memory(self.part.job, scratch, self.backend)
        start_backend(
            self.backend, self.part, memory, self.world, self.node, Display(self.world.rank == 0).warn
        )
        self.benchmark = Benchmark(self._machine(first), datetime.now(UTC).isoformat(timespec="seconds"))
        self.benchmark.tests = list(options.tests)
        self.nodes = self.benchmark.machine.nodes

    def _part(self, group: Group) -> RankSpec:
        """Of a data-parallel run with ZeRO, whose replicas use every collective."""
        settings = Settings.of(
            **self.device_settings,
            seq_len=self.sizes.attention_tokens,
            global_batch_size=SEQUENCES * group.size,
            micro_batch_size=SEQUENCES,
            zero=True,
            transport=self.settings.transport,
        )
        job = make_job(read_spec(self.sizes.config, "the benchmark's model"), settings, group.size)
        return RankSpec(job, job.grid.position(group.rank))

    def _machine(self, first: int) -> Machine:
        places = self.world.allgather((first, platform.node()))
        names, seen = dict(places), Counter[str]()
        index = {node: number for number, node in enumerate(names)}
        hosts = []
        for name in names.values():  # Containers on different nodes may share a name.
            seen[name] += 1
            hosts.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
        job_ids = filter(None, map(os.environ.get, ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")))
        gpu = self.backend.gpu
        with self.connected(self.world) as links:
            return Machine(
                device=self.backend.name,
                description=self.backend.description,
                precision=self.settings.precision,
                threads=self.settings.threads,
                hosts=hosts,
                nodes=[index[node] for node, _ in places],
                transport=links.description,
                job_id=next(job_ids, None),
                versions=versions(),
                gpu=gpu.name if gpu else None,
                gpu_bytes=gpu.total_bytes if gpu else None,
            )

    @contextmanager
    def connected(self, group: Group) -> Iterator[Transports]:
        """As replicas would be. Their transport, `dp`, takes `part.chunk` elements at a time."""
        part, node = self._part(group), group.split_by_node()
        ranks = Ranks.arrange(group, node, part.job.grid)
        buffers = [buffer for buffer in declare(part) if buffer.name.startswith("comm.")]
        arrays = Memory(part.job, buffers, self.backend).arrays
        links = connect(ranks, self.backend, part.job.settings, arrays)
        yield links
        self.backend.synchronize()
        links.close()
        ranks.free()
        node.free()

    def host(self, rank: int) -> str:
        return self.benchmark.machine.hosts[self.nodes[rank]]

    @property
    def leaders(self) -> list[int]:
        """The first rank of each node."""
        return [rank for rank, node in enumerate(self.nodes) if rank == 0 or self.nodes[rank - 1] != node]

    def scopes(self) -> dict[str, list[int]]:
        """The ranks of the fullest node, and one rank of each node, where those are several."""
        fullest = Counter(self.nodes).most_common(1)[0][0]
        within = [rank for rank, node in enumerate(self.nodes) if node == fullest]
        return {name: ranks for name, ranks in (("within", within), ("between", self.leaders)) if ranks[1:]}

    def on_teams(self, teams: list[list[int]], work: Callable[[Group], T]) -> list[T]:
        """Disjoint teams of ranks work at once, while the rest sleep. Returns each team's first rank's result."""
        rank = self.world.rank
        team = next((index for index, ranks in enumerate(teams) if rank in ranks), len(teams))
        group, result, failure = self.world.split(team), None, None
        try:
            if team < len(teams):
                result = work(group)
        except HpcoptError as error:
            if not error.shared and group.size > 1:
                raise
            failure = error
        with self.world.agreed():
            if failure:
                raise failure
        group.free()
        results = self.world.allgather((team, result) if group.rank == 0 else None)
        by_team = dict(filter(None, results))
        return [by_team[index] for index in range(len(teams))]  # type: ignore[misc]

    def on_ranks(self, ranks: list[int], work: Callable[[Group], T]) -> T:
        return self.on_teams([ranks], work)[0]

    def allocate(self, elements: int, dtype: DType = FP32) -> Array:
        try:
            return self.backend.allocate(elements * dtype.itemsize).view(dtype)
        except MemoryError:
            raise InputError(
                f"{self.host(self.world.rank)} has no room for {format_bytes(elements * dtype.itemsize)} a rank. "
                "Use fewer ranks a node, or for comm and rma a smaller --max-bytes."
            ) from None

    def time(self, work: Callable[[], object], group: Group | None = None) -> list[float]:
        """This rank's seconds a call, after a warm-up. The ranks of a `group` start each sample together."""

        def sample(calls: int) -> float:
            self.backend.synchronize()
            if group:
                group.barrier()
            started = time.perf_counter()
            for _ in range(calls):
                work()
            self.backend.synchronize()
            return (time.perf_counter() - started) / calls

        first = min(sample(1), sample(1))
        first = max(group.allgather(first)) if group else first
        calls = max(1, round(_SAMPLE_SECONDS / first))
        samples = self.options.iters or int(np.clip(_FIGURE_SECONDS / (calls * first), *_SAMPLES))
        return [sample(calls) for _ in range(samples)]

    def check(self, group: Group, right: bool, what: str) -> None:
        """Collective: a figure counts only if every rank got the right answer."""
        with group.agreed():
            if not right:
                raise HpcoptError(
                    f"{what} gave a wrong answer on rank {self.world.rank} on {self.host(self.world.rank)}. "
                    "Do not train there until its hardware and libraries have been checked; see `hpcopt doctor`."
                )

    def add(self, figures: list[Figure]) -> None:
        self.benchmark.figures += figures

    def note(self, text: str) -> None:
        self.benchmark.notes.append(text)
