"""Everything that a rank allocates, as one list."""

from dataclasses import dataclass

from hpcopt.backend.scratch import declare_scratch
from hpcopt.backend.workload import Workload
from hpcopt.comm.mpi_transport import STAGING_SLOTS
from hpcopt.layout.buffers import BYTE, FP32, FP64, Buffer, Category, DType, round_up
from hpcopt.layout.job import Part
from hpcopt.layout.spans import Span, chunk_elements
from hpcopt.layout.tensors import ROLES, Role
from hpcopt.model.buffers import declare_model, heads_of, logit_rows, most_rows
from hpcopt.model.micro_batch import declare_batches
from hpcopt.optim.local import moment_names
from hpcopt.strategy.choice import declare_strategy, flat_names
from hpcopt.strategy.periodic import declare_overlap


@dataclass(frozen=True)
class FlatSpec:
    name: str
    size: int
    dtype: DType
    category: Category
    offloaded: bool
    by_unit: Role | None = None
    """The role by whose units the model opens it; other flats are only walked in chunks."""
    partial: bool = False
    """Whether it holds only what this rank's optimizer updates."""


def flat_specs(part: Part) -> list[FlatSpec]:
    job, settings, table = part.job, part.job.settings, part.table
    params, state = settings.offload == "params", settings.offload != "none"
    specs = [
        FlatSpec(role, table.size(role), BYTE if role == "nf4" else job.dtype, "weights", params, role)
        for role in ROLES
    ]
    specs.append(FlatSpec("gradients", table.size("trained"), FP32, "gradients", params, "trained"))
    for name in (("master",) if job.low_precision else ()) + moment_names(settings):
        specs.append(FlatSpec(name, part.optimizer_size, FP32, "optimizer", state, partial=settings.zero))
    specs += [FlatSpec(name, table.size("trained"), FP32, "strategy", state) for name in flat_names(settings)]
    return [spec for spec in specs if spec.size]


def _window_sizes(part: Part, spec: FlatSpec) -> list[int]:
    """Two windows take turns, so that one is filled while the other is used. The model's ends get a third."""
    sizes = [min(spec.size, chunk_elements())] * 2
    if spec.by_unit:
        table, role = part.table, spec.by_unit
        sizes = [max(sizes[0], *(unit.spans[role].size for unit in table.layers.values()))] * 2
        largest = max(unit.spans[role].size for unit in table.units)
        sizes += [largest] if largest > sizes[0] else []
    return sizes


def _declare_flat(part: Part, spec: FlatSpec) -> list[Buffer]:
    job = part.job
    if not spec.offloaded:
        return [Buffer(spec.name, (spec.size,), spec.dtype, spec.category)]
    buffers = [Buffer(spec.name, (spec.size,), spec.dtype, spec.category, job.offload_place)]
    for index, size in enumerate(_window_sizes(part, spec)):
        buffers.append(Buffer(f"{spec.name}.window{index}", (size,), spec.dtype, spec.category))
        if job.offload_place == "file" and job.settings.device != "cpu":
            buffers.append(Buffer(f"{spec.name}.bounce{index}", (size,), spec.dtype, spec.category, "host"))
    return buffers


def replicated_spans(part: Part) -> list[Span]:
    return part.table.trained_spans(lambda block: block.rule == "replicated") if part.job.grid.tp > 1 else []


def tied_spans(part: Part) -> list[Span]:
    return part.table.trained_spans(lambda block: block.tied)


def _declare_communication(part: Part) -> list[Buffer]:
    job, grid, settings = part.job, part.job.grid, part.job.settings
    stream = job.micro_tokens * job.spec.hidden
    copies = min(chunk_elements(), sum(span.size for span in replicated_spans(part)))
    # Sums go in chunks; scatters and gathers take their array whole.
    activations = stream if settings.sequence_parallel else min(stream, chunk_elements())
    largest = {
        "tp": max(activations, copies, 2 * grid.tp * logit_rows(part)) * (grid.tp > 1),
        "dp": part.chunk * (grid.dp > 1),
        "ends": part.chunk * bool(tied_spans(part)),
        "pipeline": most_rows(part) * job.spec.hidden * (grid.pp > 1),
    }
    widened = {"tp": job.low_precision or settings.sequence_parallel, "dp": settings.zero}
    widened["ends"] = job.low_precision
    sizes = {"comm.copies": copies, "comm.wide": max(largest[name] * used for name, used in widened.items())}
    buffers = [Buffer(name, (size,), FP32, "communication") for name, size in sizes.items() if size]
    for name, held in (("comm.forward", not part.table.head), ("comm.backward", not part.table.embedding)):
        if held:
            buffers.append(Buffer(name, (most_rows(part), job.spec.hidden), job.dtype, "communication"))
    if settings.device != "cpu":
        buffers += [
            Buffer(
                f"comm.staging.{name}", (STAGING_SLOTS, round_up(4 * size, 16)), BYTE, "communication", "host"
            )
            for name, size in largest.items()
            if size
        ]
        buffers += _declare_warm_up(part, largest["pipeline"], copies)
    return buffers


def _declare_warm_up(part: Part, sent: int, copies: int) -> list[Buffer]:
    """The largest message of each group that NCCL may serve. They share the memory of other scratch."""
    job, grid = part.job, part.job.grid
    summed = max(job.micro_tokens * job.spec.hidden, copies * FP32.itemsize // job.dtype.itemsize)
    messages = {
        "tp": (summed * (grid.tp > 1), job.dtype),
        "pipeline": (sent, job.dtype),
        "ends": (min(chunk_elements(), sum(span.size for span in tied_spans(part))), FP32),
        "dp": (part.chunk * (grid.dp > 1 and job.settings.strategy != "async"), FP32),
    }
    return [
        Buffer(f"comm.warm_up.{name}", (size,), dtype, "communication", phase=f"warm up {name}")
        for name, (size, dtype) in messages.items()
        if size
    ]


def workload_of(part: Part) -> Workload:
    job, settings = part.job, part.job.settings
    return Workload(
        dtype=job.dtype,
        tokens=job.micro_tokens,
        seq_len=settings.seq_len,
        hidden=job.spec.hidden,
        heads=heads_of(part),
        threads=settings.threads,
        deterministic=settings.deterministic,
        windows=tuple(sorted(set(job.spec.windows))),
    )


def declare(part: Part) -> list[Buffer]:
    job = part.job
    return [
        *(buffer for spec in flat_specs(part) for buffer in _declare_flat(part, spec)),
        Buffer("figures", (2,), FP64, "scratch"),
        *([] if job.settings.device == "cpu" else [Buffer("figures.host", (2,), FP64, "scratch", "host")]),
        *declare_batches(part),
        *declare_model(part),
        *declare_strategy(job.settings, part.table.size("trained"), part.chunk, job.grid.dp),
        *declare_overlap(job.settings, part.chunk, job.grid.dp),
        *_declare_communication(part),
        *declare_scratch(job.settings.device, workload_of(part)),
    ]
