"""How long a step takes: computing, and the transfers that it does not hide.

Every sequence is taken to be one example of full length, with a target for each token.
"""

from dataclasses import dataclass
from math import ceil

from hpcopt.comm.transport import ring_bytes
from hpcopt.layout.job import Job
from hpcopt.layout.spans import chunk_elements, share
from hpcopt.layout.tensors import Role, Tuning
from hpcopt.layout.zero import band_rows, bucket_limit
from hpcopt.model.buffers import attended_by, carried_width
from hpcopt.model.stream import overlaps_sums
from hpcopt.plan.cost.compute import CALL_SECONDS, Compute, fullest_part
from hpcopt.plan.cost.links import Links, all_reduce
from hpcopt.plan.cost.update import iteration_seconds, matrix_elements, matrix_traffic, update_bytes
from hpcopt.plan.cost.work import StageShape, Switches, counts_of, stages_of
from hpcopt.plan.hardware.hardware import Hardware
from hpcopt.plan.hardware.rates import Rates
from hpcopt.store.bench_file import Link
from hpcopt.strategy.choice import strategy_of

DRAG = 0.1
"""An assumption: the share of its time that a hidden transfer still costs, in cores and memory bandwidth."""
_CARRYING_BYTES = 100
"""Read and written for each weight in a packed or overlapped exchange: some 25 passes over fp32."""


@dataclass(frozen=True)
class StepTime:
    """Seconds on the slowest stage. Communication counts only where computing does not hide it."""

    compute: float
    recompute: float
    update: float
    offload: float
    tp: float
    cp: float
    pp: float
    bubble: float
    dp: float
    ep: float = 0.0

    @property
    def total(self) -> float:
        return sum(vars(self).values())


def _waited(transfers: float, cover: float) -> float:
    """What transfers add to a step when they run beside so many seconds of other work."""
    return transfers - (1 - DRAG) * min(transfers, cover)


def _waited_on_one_link(transfers: float, cover: float, blocking: float) -> float:
    """The same beside collectives that the step waits for. One that meets a transfer gets half of the link."""
    return transfers and max(
        _waited(transfers, cover), blocking * transfers / max(transfers, cover + blocking)
    )


class TimeModel:
    def __init__(self, job: Job, hardware: Hardware, rates: Rates) -> None:
        self._job, self._rates, self._links = job, rates, Links(job.grid, hardware, rates)
        self._settings, self._spec, self._grid = settings, spec, grid = job.settings, job.spec, job.grid
        self._counts = counts = counts_of(spec, Tuning.of(settings), grid.tp, Switches.of(settings))
        self._item, self._full = job.dtype.itemsize, settings.method == "full"
        self._on_gpu, self._batches = settings.device == "cuda", job.micro_batches
        self._period = strategy_of(settings).period(settings)
        sequences = share(settings.global_batch_size, grid.dp, 0).size
        self._tokens = sequences * settings.computed_tokens / (self._batches * grid.cp)
        self._compute = Compute(job, hardware, rates, counts, self._tokens)
        self._teaching = 0.0, 0.0
        """The teacher's forward, for each of the student's layers and for the head."""
        if teacher := job.teacher:
            theirs = counts_of(teacher.spec, Tuning.of(teacher.settings), grid.tp, Switches.of(settings))
            cost = Compute(teacher, hardware, rates, theirs, self._tokens)
            self._teaching = cost.forward * teacher.spec.layers / spec.layers, cost.head / 3
        self._carried_bytes = (
            self._tokens * self._item * carried_width(fullest_part(job)) if grid.pp > 1 else 0
        )
        self._ranks, self._zero3 = job.grad_sync_size, job.zero3
        self._holders = self._links.holders(self._ranks // grid.cp)
        among_fewer = ring_bytes(self._ranks // grid.ep, 1) / ring_bytes(self._ranks, 1) if grid.ep > 1 else 1
        self._held, self._divided, self._sent = (counts.sizes(weight) for weight in (1, grid.ep, among_fewer))
        """A layer's elements: on a rank; on the ranks in lockstep, which divide them; and as they load a ring."""

    def _bytes(self, sizes: dict[Role, float]) -> float:
        return self._item * (sizes["trained"] + sizes["frozen"]) + sizes["nf4"]

    def _recomputed(self, stage: StageShape) -> int:
        """The segment that forward has just left is still there when backward follows at once."""
        length = self._settings.recompute
        if not length:
            return 0
        return (stage.layers - 1) // length * length if stage.last or self._batches == 1 else stage.layers

    def _repeated(self, stage: StageShape) -> float:
        """The layers that run forward again for a micro-batch: recomputed, or routed ahead to balance experts."""
        return self._recomputed(stage) + stage.layers * self._job.routed_ahead / self._batches

    def _segments(self, stage: StageShape) -> int:
        """That are recomputed."""
        return ceil(self._recomputed(stage) / (self._settings.recompute or 1))

    def _tables(self, stage: StageShape) -> int:
        """The elements of its embedding and head."""
        count = 1 if self._spec.tied and self._grid.pp == 1 else stage.first + stage.last
        return count * self._counts.table

    def _trained(self, stage: StageShape, sizes: dict[Role, float]) -> float:
        return stage.layers * sizes["trained"] + self._full * self._tables(stage)

    def _tp_sums(self, stage: StageShape) -> float:
        """All-reduces of the stream for a micro-batch."""
        ends = stage.first * self._counts.embedding["sums"] + stage.last * self._counts.head["sums"]
        return ends + self._in_layers(stage, "sums")

    def _in_layers(self, stage: StageShape, collective: str) -> float:
        forward, ending_segment, backward = self._counts.collectives[collective]
        return stage.layers * (forward + backward) + self._again(stage, forward, ending_segment)

    def _again(self, stage: StageShape, forward: float, ending_segment: float) -> float:
        """What the repeated layers add, given a layer's figure for each of those passes."""
        return self._repeated(stage) * forward - self._segments(stage) * (forward - ending_segment)

    def _stream_bytes(self, summed: bool = False) -> float:
        # MPI cannot add 16-bit floats.
        return self._tokens * self._spec.hidden * (4 if summed and not self._on_gpu else self._item)

    def _cp_trades(self, stage: StageShape) -> float:
        """In forward's parcels. Backward trades twice as much."""
        return 3 * stage.layers + self._repeated(stage)

    def _cp_parcel(self, stage: StageShape) -> float:
        """For each other rank of --cp, in a micro-batch."""
        heads = attended_by(fullest_part(self._job))
        return self._cp_trades(stage) * self._tokens * (heads.width + heads.query_width) * self._item

    def _ep_parcel(self, stage: StageShape) -> float:
        """For each other rank of --ep, in a micro-batch whose tokens spread evenly."""
        return self._in_layers(stage, "traded") * self._tokens * self._item

    def _own_bytes(self) -> float:
        """Of the rank's rows of the stream."""
        return self._stream_bytes() / (self._grid.tp if self._settings.sequence_parallel else 1)

    def _pp_bytes(self, stage: StageShape) -> float:
        return (2 - stage.first - stage.last) * (self._own_bytes() + self._carried_bytes)

    def _tied_bytes(self, stage: StageShape) -> int:
        """Its gradient, and its weights too where every step corrects them."""
        times = 2 if self._settings.carries and self._settings.overlap else 1
        return 4 * times * self._tables(stage) * (self._spec.tied and self._full and self._grid.pp > 1)

    def _summed_bytes(self, stage: StageShape) -> float:
        """The all-reduce that moves as much as the replicas in lockstep do in a step."""
        if self._zero3:
            return self._batches * sum(nbytes for nbytes, _ in self._sharded(stage).values()) / 2
        return ((4 + self._item) / 2 if self._settings.zero else 4) * self._trained(stage, self._sent)

    def _gathered_bytes(self, stage: StageShape) -> float:
        """The same for the weights that a sync group gathers after its exchanges, for each step."""
        settings = self._settings
        width = (self._item if settings.zero else 4) / 2 * (self._job.group_ranks > 1 and not self._zero3)
        return (
            width
            * self._trained(stage, self._sent)
            / (1 if settings.overlap and settings.carries else self._period)
        )

    def _exchanged_bytes(self, stage: StageShape) -> float:
        """What a rank sends for the strategy in one exchange."""
        settings, kind = self._settings, strategy_of(self._settings)
        share = self._trained(stage, self._divided) / self._job.group_ranks
        return 0.0 if kind.lockstep else kind.sent_bytes(settings, share, self._job.sync_groups)

    def _offload_rate(self) -> float:
        return self._rates.host if self._job.offload_place == "host" else self._rates.disk

    def _reopened(self, stage: StageShape) -> float:
        """The layers whose weights backward fetches. It finds the one that was recomputed last still at hand."""
        return stage.layers + self._repeated(stage) - self._segments(stage)

    def _offloaded_bytes(self, stage: StageShape) -> list[float]:
        """Moved for a micro-batch: beside forward, and beside the head and backward."""
        settings, moved = self._settings, [0.0, 0.0]
        if settings.offload == "params":
            sizes = self._divided if self._zero3 else self._held
            again = self._bytes(sizes) * self._reopened(stage) + self._item * self._tables(stage)
            moved = [self._bytes(sizes) * stage.layers, again + 8 * self._trained(stage, sizes)]
            moved = [nbytes / (self._ranks if self._zero3 else 1) for nbytes in moved]
        if settings.offload_activations:
            kept = self._own_bytes() * ceil(stage.layers / (settings.recompute or 1))
            moved = [nbytes + kept for nbytes in moved]
        return moved

    def _sharded(self, stage: StageShape) -> dict[str, tuple[float, float]]:
        """What ZeRO stage 3 gathers and scatters for a micro-batch: the whole arrays' bytes, and the calls."""
        counts, limit = self._counts, bucket_limit(self._settings, self._ranks)
        gathers = sum(ceil(size / limit) for size in self._held.values())
        again, scatters = self._reopened(stage), ceil(self._held["trained"] / limit)
        bands = ceil(counts.table / min(limit, band_rows(self._spec, self._grid.tp) * self._spec.hidden))
        # The head's table passes twice for each chunk of logits, and its gradient once.
        chunks, d_table = stage.last * self._compute.logit_chunks, 4 * self._full * counts.table
        return {
            "embedding": (
                stage.first * (self._item * counts.table + d_table),
                stage.first * bands * (1 + self._full),
            ),
            "forward": (stage.layers * self._bytes(self._sent), stage.layers * gathers),
            "head": (chunks * (2 * self._item * counts.table + d_table), chunks * bands * (2 + self._full)),
            "backward": (
                again * self._bytes(self._sent) + 4 * stage.layers * self._sent["trained"],
                again * gathers + stage.layers * scatters,
            ),
        }

    def _gathering(self, stage: StageShape) -> tuple[float, list[float]]:
        """Its seconds: those that nothing can hide, and those beside forward and beside backward."""
        if not self._zero3:
            return 0.0, [0.0, 0.0]
        sharded = self._sharded(stage)
        seconds = {name: self._one_way(*moved) for name, moved in sharded.items()}
        # A gradient's window is zeroed, and each share is copied into its window or added out of it.
        passed = sum(nbytes for nbytes, _ in sharded.values())
        experts = {role: size - self._sent[role] for role, size in self._divided.items()}
        passed += stage.layers * 2 * self._bytes(experts) + 4 * stage.layers * experts["trained"]
        copied = (4 * self._trained(stage, self._held) + 2.5 * passed / self._ranks) / self._rates.memory
        covered = min(seconds["head"], self._compute.head)
        exposed = copied + seconds["embedding"] + seconds["head"] - covered
        return exposed, [seconds["forward"], covered + seconds["backward"]]

    def _beside(
        self, gathers: float, copies: float, busy: float, tp: float, cp: float
    ) -> tuple[float, float]:
        """What stage 3 and offload add to a pass that computes, and waits for --tp and --cp in between."""
        if not self._on_gpu:
            return gathers, copies  # On a CPU they take the cores that would compute.
        one_link = self._rates.one_link
        on_one_link = cp + tp * (one_link or self._holders is self._rates.within)
        waited = _waited_on_one_link(gathers, busy + tp + cp - on_one_link, on_one_link)
        if one_link and self._job.offload_place == "host":
            return waited, _waited_on_one_link(gathers + copies, busy, tp + cp) - waited
        return waited, _waited(copies, busy + tp + cp + waited)

    def _hidden_of_tp(self, all_reducing: float) -> float:
        """The seconds of a layer's sums that pass beside its weights' gradients."""
        if not overlaps_sums(self._job) or self._settings.transport == "mpi":
            return 0.0
        summing = all_reducing / 2 if self._settings.sequence_parallel else all_reducing
        return sum(share * (summing - _waited(summing, cover)) for share, cover in self._compute.beside_sums)

    def _micro_batch(self, stage: StageShape) -> dict[str, float]:
        grid, layer = self._grid, self._compute
        compute = stage.layers * (layer.forward + layer.backward) + stage.last * layer.head
        compute += stage.layers * self._teaching[0] + stage.last * self._teaching[1]
        if self._settings.is_marked:  # KTO's pass for its baseline.
            compute += stage.layers * layer.forward + stage.last * layer.head / (3 if self._full else 2)
        recompute = self._again(stage, layer.forward, layer.ending_segment)
        tp = cp = ep = pp = offload = 0.0
        if grid.tp > 1:
            each = all_reduce(self._rates.within, grid.tp, self._stream_bytes(True))
            tp = self._tp_sums(stage) * each - stage.layers * self._hidden_of_tp(each)
        if grid.cp > 1:
            # Each value is also copied once into or out of its parcel.
            parcel, packing = self._cp_parcel(stage), 2 * grid.cp / self._rates.memory
            cp = self._links.all_to_all("cp", parcel, 2 * self._cp_trades(stage)) + parcel * packing
        if grid.ep > 1:
            ep = self._links.all_to_all("ep", self._ep_parcel(stage), self._in_layers(stage, "trades"))
        if grid.pp > 1:
            link = self._links.stages()
            pp = 2 * link.latency + self._pp_bytes(stage) / link.bandwidth
        dp, gathering = self._gathering(stage)
        forward, computing = stage.layers * layer.forward, compute + recompute
        passes = zip(gathering, self._offloaded_bytes(stage), (forward, computing - forward), strict=True)
        for gathers, moved, busy in passes:
            if gathers or moved:
                part = busy / computing if computing else 0.5
                waits = self._beside(gathers, moved / self._offload_rate(), busy, part * tp, part * (cp + ep))
                dp, offload = dp + waits[0], offload + waits[1]
        return vars(StepTime(compute, recompute, 0.0, offload, tp, cp, pp, 0.0, dp, ep))

    def _after_backward(self, stage: StageShape) -> dict[str, float]:
        settings, trained = self._settings, self._trained(stage, self._divided)
        state, rest, opened = update_bytes(self._job, stage.layers, trained, self._trained(stage, self._held))
        away = {"none": 0, "optimizer": state, "params": state + rest}[settings.offload]
        parts = {
            "update": (state + rest + opened) / self._rates.memory,
            "offload": away / self._offload_rate(),
        }
        parts["update"] += iteration_seconds(self._job, stage.layers, self._rates)
        tied = self._tied_bytes(stage)
        parts["pp"] = all_reduce(self._links.stages(), 2, tied) if tied else 0.0
        if settings.in_background:
            moved = _CARRYING_BYTES * trained / self._job.group_ranks / self._period
            parts["update"] += moved / self._rates.memory
        parts["dp"] = self._gradient_sum(stage) + self._exchange(stage)
        axis = "dp" if self._ranks > 1 else "tp"
        parts[axis] = parts.get(axis, 0.0) + self._sharing_matrices(stage)
        return parts

    def _shared_results(self, stage: StageShape) -> float:
        """Without ZeRO, the bytes of what the optimizer made of whole matrices, which all holders then gather."""
        return 0.0 if self._settings.zero else 4 * matrix_elements(self._job, stage.layers)

    def _sharing_matrices(self, stage: StageShape) -> float:
        sent, messages = matrix_traffic(self._job, stage.layers)
        if not sent:
            return 0.0
        link, gathered = self._holders if self._ranks > 1 else self._rates.within, self._shared_results(stage)
        seconds = self._staged(messages * (link.latency + CALL_SECONDS) + sent / link.bandwidth, sent)
        return seconds + (
            self._one_way(gathered, ceil(gathered / 4 / chunk_elements())) if self._ranks > 1 else 0
        )

    def _staged(self, seconds: float, nbytes: float) -> float:
        """Between GPUs MPI takes each bucket over the bus twice, beside the transfer of another."""
        over_mpi = self._on_gpu and self._settings.transport == "mpi"
        return max(seconds, 2 * nbytes / self._rates.host) if over_mpi else seconds

    def _over(self, link: Link, ranks: int, sent: float, values: float) -> float:
        """Seconds for sums of so many values, in which a rank sends so many bytes."""
        seconds = all_reduce(link, ranks, 0, ceil(values / chunk_elements())) + sent / link.bus_bandwidth
        return self._staged(seconds, sent / ring_bytes(ranks, 1))

    def _one_way(self, nbytes: float, calls: float) -> float:
        """Seconds for gathers or scatters of so many bytes among the ranks in lockstep."""
        latency = calls * self._links.ring_latency(self._ranks // self._grid.cp)
        seconds = latency + ring_bytes(self._ranks, nbytes / 2) / self._holders.bus_bandwidth
        return self._staged(seconds, nbytes / 2)

    def _gradient_sum(self, stage: StageShape) -> float:
        settings, ranks, trained = self._settings, self._ranks, self._trained(stage, self._sent)
        if ranks == 1 or self._zero3:
            return 0.0
        gather = ring_bytes(ranks, self._gathered_bytes(stage)) / self._holders.bus_bandwidth
        if settings.zero:
            buckets = ceil(trained / bucket_limit(settings, ranks))
            seconds = self._one_way(4 * trained, buckets)
            gather += self._one_way(self._item * trained, buckets)
        else:
            seconds = self._over(self._holders, ranks, ring_bytes(ranks, 4 * trained), trained)
        if self._on_gpu and settings.offload != "params":
            # The layers' buckets leave during the last backward; the embedding's is final only after it.
            late = seconds * self._full * stage.first * self._counts.table / trained
            seconds = late + _waited(seconds - late, stage.layers * self._compute.backward)
        return seconds + gather

    def _exchange(self, stage: StageShape) -> float:
        settings, sent = self._settings, self._exchanged_bytes(stage)
        if not sent:
            return 0.0
        link = self._links.members(settings.group_size)
        seconds = self._over(
            link, self._job.sync_groups, sent, self._trained(stage, self._divided) / self._job.group_ranks
        )
        # Pieces that take turns use every step; a push and its pull use only those that they overlap.
        hiding = self._period if settings.overlap and settings.carries else settings.overlap
        computing = self._batches * stage.layers * (self._compute.forward + self._compute.backward)
        return max(0.0, seconds - hiding * computing) / self._period

    def step(self) -> StepTime:
        stages = stages_of(self._spec, self._grid.pp)
        batches = {stage: self._micro_batch(stage) for stage in stages}
        seconds = {stage: sum(parts.values()) for stage, parts in batches.items()}
        slowest = max(seconds, key=seconds.__getitem__)
        parts = {name: self._batches * value for name, value in batches[slowest].items()}
        parts["bubble"] = sum(seconds[stage] * count for stage, count in stages.items()) - seconds[slowest]
        for name, value in max(map(self._after_backward, stages), key=lambda end: sum(end.values())).items():
            parts[name] = parts.get(name, 0.0) + value
        return StepTime(**parts)

    def _between_replicas(self, stage: StageShape) -> float:
        within = ring_bytes(
            self._job.grad_sync_size,
            self._summed_bytes(stage) + self._gathered_bytes(stage) + self._shared_results(stage) / 2,
        )
        return within + self._exchanged_bytes(stage) / self._period

    def traffic(self) -> dict[str, int]:
        """The most bytes that a rank sends in a step, by kind of parallelism."""
        grid, stages = self._grid, stages_of(self._spec, self._grid.pp)
        sent = {
            "tp": self._batches
            * max(map(self._tp_sums, stages))
            * ring_bytes(grid.tp, self._stream_bytes(True)),
            "cp": self._batches * max(map(self._cp_parcel, stages)) * (grid.cp - 1),
            "ep": self._batches * max(map(self._ep_parcel, stages)) * (grid.ep - 1),
            "pp": max(self._batches * self._pp_bytes(stage) + self._tied_bytes(stage) for stage in stages),
            "dp": max(map(self._between_replicas, stages)),
        }
        sent["dp" if self._ranks > 1 else "tp"] += max(matrix_traffic(self._job, s.layers)[0] for s in stages)
        return {name: round(nbytes) for name, nbytes in sent.items()}
