"""Allocates the declared buffers: one block for each place, cut into views."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import TypeVar

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array
from hpcopt.engine.scratch_file import ScratchFile
from hpcopt.errors import InputError
from hpcopt.layout.buffers import Buffer, Place, arrange, format_bytes
from hpcopt.layout.job import Job

T = TypeVar("T")


def ways_to_save_memory(job: Job) -> str:
    settings = job.settings
    ways = {
        "a smaller --micro-batch-size": settings.micro_batch_size > 1,
        "--recompute 1": settings.recompute != 1,
        "--offload-activations": not settings.offload_activations,
        "--precision bf16": not job.low_precision,
        "--ep": bool(job.spec.mixture) and job.grad_sync_size > job.grid.cp and job.grid.ep == 1,
        "--zero": job.grad_sync_size > 1 and not settings.zero,
        "--zero-stage 3": job.grad_sync_size > 1 and not job.zero3,
        "--optimizer-bits 8": settings.optimizer_bits != 8 and settings.method == "full",
        "--offload optimizer": settings.offload == "none" and settings.method == "full",
        "--offload params": settings.offload != "params",
        "--method lora": settings.method == "full",
        "--method qlora": settings.method != "qlora",
    }
    return (
        ", ".join(way for way, applies in ways.items() if applies) + " or more ranks with --tp, --cp or --pp"
    )


class Memory:
    def __init__(self, job: Job, buffers: Sequence[Buffer], backend: Backend) -> None:
        self.buffers = {buffer.name: buffer for buffer in buffers}
        self.arrangement = arrange(buffers)
        totals, offsets = self.arrangement.totals, self.arrangement.offsets
        self.blocks = {
            place: self._allocate(job, backend, place) for place in ("device", "host") if place in totals
        }
        self.file = (
            ScratchFile(job.settings.offload_dir, totals["file"], backend.use) if "file" in totals else None
        )
        self.arrays: dict[str, Array] = {
            b.name: self.blocks[b.place][offsets[b.name] :][: b.nbytes].view(b.dtype).reshape(b.shape)
            for b in buffers
            if b.place in self.blocks
        }

    def _allocate(self, job: Job, backend: Backend, place: Place) -> Array:
        needed = self.arrangement.totals[place]
        try:
            return backend.allocate(needed) if place == "device" else backend.allocate_host(needed)
        except MemoryError:
            free = backend.free_bytes() if place == "device" else None
            raise InputError(
                f"Out of {place} memory: a rank on {backend.description} needs {format_bytes(needed)}"
                f"{'' if free is None else f', and {format_bytes(free)} is free'}. "
                f"Try {ways_to_save_memory(job) if place == 'device' else '--offload-dir or fewer ranks a node'}."
            ) from None

    def under(self, prefix: str, shared: Collection[str]) -> "Memory":
        """The buffers whose names start so, without that start; and the `shared` ones, unless it has its own."""

        def renamed(values: Mapping[str, T]) -> dict[str, T]:
            own = {
                name.removeprefix(prefix): each for name, each in values.items() if name.startswith(prefix)
            }
            return {name: values[name] for name in shared if name in values} | own

        view = copy(self)
        view.buffers, view.arrays = renamed(self.buffers), renamed(self.arrays)
        view.arrangement = replace(self.arrangement, offsets=renamed(self.arrangement.offsets))
        return view

    def close(self) -> None:
        if self.file:
            self.file.close()
