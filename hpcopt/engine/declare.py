"""Everything that a rank allocates, as one list."""

from dataclasses import replace
from functools import partial

from hpcopt.backend.scratch import declare_scratch
from hpcopt.backend.workload import Workload
from hpcopt.comm.mpi_transport import STAGING_SLOTS
from hpcopt.engine.gathered import declare_windows
from hpcopt.layout.buffers import BF16, BYTE, FP32, FP64, INT16, LEARNING, TEACHING, Buffer, round_up
from hpcopt.layout.job import Job, RankSpec
from hpcopt.layout.matrices import matrix_dtype, own_batches, parcel_elements
from hpcopt.layout.moments import MOMENT_BLOCK, moment_bytes
from hpcopt.layout.spans import chunk_elements
from hpcopt.layout.state import MODEL, StateSpec
from hpcopt.layout.stripes import declare_saving
from hpcopt.layout.tensors import ROLES, Tuning
from hpcopt.model.buffers import attended_by, carried_width, declare_model, passed_values, stack_needs
from hpcopt.model.decode import declare_sampling
from hpcopt.model.layers.head import logit_rows
from hpcopt.model.micro_batch import declare_batches
from hpcopt.model.moe.rounds import round_rows
from hpcopt.model.objectives.choice import objective_of
from hpcopt.optim.choice import optimizer_of
from hpcopt.optim.matrices import declare_matrices
from hpcopt.strategy.choice import strategy_of

TEACHER = "teacher."
"""Before the names of its buffers."""


def state_specs(job: Job) -> list[StateSpec]:
    settings, strategy = job.settings, strategy_of(job.settings)
    weights_at = job.offload_place if settings.offload == "params" else "device"
    state_at = job.offload_place if settings.offload != "none" else "device"
    optimizer = partial(
        StateSpec, category="optimizer", place=state_at, shared=strategy.lockstep, sharded=settings.zero
    )
    moment = partial(optimizer, dtype=BYTE if settings.optimizer_bits == 8 else FP32)
    computed = partial(StateSpec, place=weights_at, sharded=job.zero3)
    return [
        computed(
            "trained",
            "weights",
            dtype=job.dtype,
            shared=strategy.lockstep,
            saved=None if job.low_precision else MODEL,
        ),
        computed("frozen", "weights", "frozen", job.dtype),
        computed("nf4", "weights", "nf4", BYTE),
        computed("gradients", "gradients", shared=strategy.lockstep),
        *[optimizer("master", saved=MODEL, dtype=INT16 if job.dtype == BF16 else FP32)] * job.low_precision,
        *(
            moment(name, saved=f"optimizer/{name}", signed=signed, skips_matrices=skips_matrices)
            for name, signed, skips_matrices in optimizer_of(settings).moments(settings)
        ),
        *(
            replace(spec, place="mpi" if spec.place == "mpi" else state_at, sharded=job.group_ranks > 1)
            for spec in strategy.state(settings)
        ),
    ]


def _window_sizes(part: RankSpec, spec: StateSpec, size: int) -> list[int]:
    """Two windows take turns, so that one is filled while the other is used. The model's ends get a third."""
    sizes = [min(size, chunk_elements())] * 2
    if spec.by_layers and spec.sharded:
        return [max(sizes[0], part.split(spec.role).largest_packed_piece)] * 2
    if spec.by_layers:
        table, role = part.table, spec.role
        sizes = [max(sizes[0], *(unit.spans[role].size for unit in table.layers.values()))] * 2
        largest = max(unit.spans[role].size for unit in table.units)
        sizes += [largest] if largest > sizes[0] else []
    return sizes


def _elements(part: RankSpec, spec: StateSpec) -> int:
    if not spec.skips_matrices:
        return part.split(spec.role).packed_size if spec.sharded else part.table.size(spec.role)
    spans = part.table.trained_spans(spec.covers)
    size = part.split().packed_within(spans) if spec.sharded else sum(span.size for span in spans)
    return max(1, size)  # Loading is collective, so a rank needs the flat even if it holds nothing.


def _declare_state(part: RankSpec, spec: StateSpec) -> list[Buffer]:
    if not part.table.size(spec.role) or spec.place == "mpi":
        return []
    size = _elements(part, spec)
    windows, buffers = _window_sizes(part, spec, size) if spec.place != "device" else [], []
    if spec.in_8_bits or spec.dtype == INT16:
        # A piece of a moment is opened with the rest of its first and last block.
        opened = part.chunk + 2 * MOMENT_BLOCK
        buffers.append(Buffer(f"{spec.name}.opened", (opened,), FP32, "scratch", phase="update"))
    if spec.in_8_bits:
        size, windows = moment_bytes(size), [moment_bytes(window + MOMENT_BLOCK) for window in windows]
    buffers.append(Buffer(spec.name, (size,), spec.dtype, spec.category, spec.place))
    if spec.by_layers and spec.sharded:
        buffers += declare_windows(spec, part.split(spec.role))
    for index, window in enumerate(windows):
        buffers.append(Buffer(f"{spec.name}.window{index}", (window,), spec.dtype, spec.category))
        if spec.place == "file" and part.job.settings.device != "cpu":
            buffers.append(Buffer(f"{spec.name}.bounce{index}", (window,), spec.dtype, spec.category, "host"))
    return buffers


def shares_matrices(job: Job) -> bool:
    return optimizer_of(job.settings).needs_matrices and job.matrix_ranks > 1


def _declare_update(part: RankSpec) -> list[Buffer]:
    job, optimizer = part.job, optimizer_of(part.job.settings)
    if not (optimizer.needs_matrices and (batches := own_batches(part))):
        return []
    dtype = matrix_dtype(job)
    return declare_matrices(batches, dtype, job.matrix_ranks) + optimizer.buffers(batches, dtype)


def _declare_communication(part: RankSpec, backward: bool) -> list[Buffer]:
    job, grid, settings = part.job, part.job.grid, part.job.settings
    stream, mixture = job.micro_tokens * job.spec.hidden, job.spec.mixture
    copies = min(chunk_elements(), sum(span.size for span in part.copies["tp"])) * backward
    tied = min(chunk_elements(), sum(span.size for span in part.copies["ends"])) * backward
    # Sums go in chunks; scatters and gathers take their array whole.
    activations = stream if settings.sequence_parallel else min(stream, chunk_elements())
    activations = max(activations, min(job.micro_tokens * carried_width(part), chunk_elements()))
    bucket = min(chunk_elements(), max(map(part.table.size, ROLES))) if job.zero3 else part.chunk
    sends_state = backward or job.zero3
    largest = {
        "tp": max(activations, copies, 2 * grid.tp * logit_rows(part)) * (grid.tp > 1),
        "dp": bucket * (job.exchange_size > 1 and sends_state),
        "group": bucket * (job.group_ranks > 1 and sends_state),
        "ends": part.chunk * bool(tied),
        "kv": min(chunk_elements(), max((span.size for span in part.copies["kv"]), default=0)) * backward,
        "cp": job.micro_tokens * attended_by(part).width * (grid.cp > 1),
        "pipeline": passed_values(part) * (grid.pp > 1),
        "ep": max(round_rows(part) * job.spec.hidden, grid.ep * (mixture.experts + 1))
        if mixture and grid.ep > 1
        else 0,
        "experts": bucket * (1 < grid.ep < job.grad_sync_size and sends_state),
        "matrices": parcel_elements(own_batches(part)) if backward and shares_matrices(job) else 0,
    }
    scatters = settings.zero and settings.device != "cpu"  # Only a CUDA-aware MPI needs room for that.
    widened = {"tp": job.low_precision or settings.sequence_parallel, "dp": scatters}
    widened |= {"ends": job.low_precision, "kv": job.low_precision, "group": scatters, "experts": scatters}
    sizes = {"comm.copies": copies, "comm.wide": max(largest[name] * used for name, used in widened.items())}
    buffers = [Buffer(name, (size,), FP32, "communication") for name, size in sizes.items() if size]
    boxes = {"forward": not part.table.head, "backward": not part.table.embedding}
    boxes["inbox"] = grid.pp > 1 and carried_width(part) > 0
    buffers += [
        Buffer(f"comm.{name}", (largest["pipeline"],), job.dtype, "communication")
        for name in boxes
        if boxes[name]
    ]
    if settings.device != "cpu":
        buffers += [
            Buffer(
                f"comm.staging.{name}", (STAGING_SLOTS, round_up(4 * size, 16)), BYTE, "communication", "host"
            )
            for name, size in largest.items()
            if size
        ]
        buffers += _declare_warm_up(part, largest, copies, tied)
    return buffers


def _largest_bucket(part: RankSpec) -> int:
    """In fp32 values. Under NCCL, ZeRO's buckets are several chunks long."""
    job = part.job
    itemsizes = {"trained": FP32.itemsize, "frozen": job.dtype.itemsize, "nf4": 1}
    roles = ROLES if job.zero3 else ROLES[:1]
    return max(-(-part.split(role).largest_bucket * itemsizes[role] // FP32.itemsize) for role in roles)


def _declare_warm_up(part: RankSpec, largest: dict[str, int], copies: int, tied: int) -> list[Buffer]:
    """The largest message of each group that NCCL may serve. They share the memory of other scratch."""
    job, grid = part.job, part.job.grid
    summed = max(
        job.micro_tokens * max(job.spec.hidden, carried_width(part)),
        copies * FP32.itemsize // job.dtype.itemsize,
    )
    bucket = _largest_bucket(part) if job.settings.zero else 0
    dp, group, experts = (largest[name] and max(largest[name], bucket) for name in ("dp", "group", "experts"))
    messages = {
        "tp": (summed * (grid.tp > 1), job.dtype),
        "pipeline": (largest["pipeline"], job.dtype),
        "ends": (tied, FP32),
        "kv": (largest["kv"], FP32),
        "cp": (2 * grid.cp * largest["cp"], job.dtype),
        "dp": (0 if strategy_of(job.settings).over_mpi(job.settings) else dp, FP32),
        "group": (group, FP32),
        "ep": (2 * largest["ep"], job.dtype),
        "experts": (experts, FP32),
        "matrices": (
            largest["matrices"] and max(largest["matrices"], 2 * job.matrix_ranks),
            matrix_dtype(job),
        ),
    }
    return [
        Buffer(f"comm.warm_up.{name}", (size,), dtype, "communication", phase=f"warm up {name}")
        for name, (size, dtype) in messages.items()
        if size
    ]


def workload_of(part: RankSpec) -> Workload:
    job, settings = part.job, part.job.settings
    experts = {}
    if mixture := job.spec.mixture:
        width = min(2 * mixture.width, job.spec.hidden) if settings.method == "full" else settings.lora_rank
        experts = {
            "experts": part.shard.experts.size,
            "expert_rows": round_rows(part),
            "expert_width": width,
        }
    return Workload(
        dtype=job.dtype,
        tokens=job.batch_tokens,
        seq_len=settings.seq_len,
        hidden=max(job.spec.hidden, part.table.widest_norm),
        heads=attended_by(part),
        threads=settings.threads,
        deterministic=settings.deterministic,
        windows=tuple(sorted(set(job.spec.windows))),
        heads_are_alike=len(stack_needs(part.shard, Tuning.of(settings)).heads) == 1,
        **experts,
    )


def _declare(part: RankSpec, state: list[StateSpec], passes: list[Buffer], backward: bool) -> list[Buffer]:
    device = part.job.settings.device
    return [
        *(buffer for spec in state for buffer in _declare_state(part, spec)),
        Buffer("figures", (2,), FP64, "scratch"),
        *([] if device == "cpu" else [Buffer("figures.host", (2,), FP64, "scratch", "host")]),
        *declare_batches(part),
        *passes,
        *_declare_communication(part, backward),
        *declare_scratch(device, workload_of(part)),
    ]


def _lending(buffer: Buffer) -> Buffer:
    phases = {"record.": LEARNING, f"{TEACHER}record.": TEACHING}
    phase = next((phase for start, phase in phases.items() if buffer.name.startswith(start)), None)
    return replace(buffer, phase=buffer.phase or phase)


def _declare_teacher(part: RankSpec, students: list[Buffer]) -> list[Buffer]:
    """Its last hidden states last until the student's head, whose chunks of logits it follows."""
    chunks = {buffer.name: buffer for buffer in students if buffer.name in ("head.logits", "head.stats")}
    buffers = []
    for buffer in declare_forward(part, declare_model(part, backward=False)):
        phase = TEACHER + buffer.phase if buffer.phase and buffer.name != "head.picked" else None
        if not (buffer.name in ("frozen", "nf4") and buffer.place == "device"):  # The student's serve.
            own = chunks.get(buffer.name, replace(buffer, phase=phase))
            buffers.append(replace(own, name=TEACHER + own.name))
    return buffers


def declare(part: RankSpec) -> list[Buffer]:
    """For training."""
    job, settings = part.job, part.job.settings
    size = part.split().share_size if job.group_ranks > 1 else part.table.size("trained")
    exchange = strategy_of(settings).buffers(settings, size, min(size, part.chunk), job.sync_groups)
    specs = state_specs(job)
    saving = declare_saving(job, specs)
    passes = declare_model(part) + objective_of(settings).buffers(part)
    if settings.decodes:
        passes += declare_sampling(part, passes)
    if teacher := part.teacher:
        passes += _declare_teacher(teacher, passes)
    if (settings.decodes or teacher) and job.grid.pp == 1:  # Then no record outlives its micro-batch.
        passes = [_lending(buffer) for buffer in passes]
    return _declare(part, specs, passes + _declare_update(part) + exchange + saving, backward=True)


def declare_forward(part: RankSpec, model: list[Buffer]) -> list[Buffer]:
    """For inference, whose own buffers are `model`."""
    weights = [spec for spec in state_specs(part.job) if spec.category == "weights"]
    return _declare(part, weights, model, backward=False)
