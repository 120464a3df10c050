"""The GPU's scratch memory. No CuPy is needed to size it."""

from dataclasses import dataclass

from hpcopt.backend.ops import Heads
from hpcopt.backend.workload import FEW_GROUPS, Workload
from hpcopt.integers import ceil_div
from hpcopt.layout.buffers import ALIGNMENT, BYTE, FP32, Buffer, round_up

MIB = 2**20

CUBLAS, WORK, STAGING = "cuda.cublas", "cuda.work", "cuda.staging"

STAGING_SLOTS = 4
"""For each direction."""
STAGING_SLOT_BYTES = 4 * MIB

KEY_ALIGNMENT = 8
"""Tensor cores want rows that start on 16 bytes."""
TILE_TOKENS = (512, 256, 128, 64, 32, 16)
CACHE_TILE = 256
"""The keys that a block of `cached_attention` takes at a time, one for each thread."""
CUDNN_TILE = 128
PACKED_FAMILIES = (9, 10, 11)
"""Hopper and data-centre Blackwell. The other cards' kernels want padded statistics and workspace."""
BLOCKED_SLOWDOWN = 3
"""An estimate of blocked attention's time against cuDNN's: 40 bytes a score, at 1,024 tokens on an H100."""
LEAST_PADDED_ROWS = 64
"""Up to so many rows, an expert's gradient takes as long as reading and writing it does."""


def cudnn_takes(heads: Heads, capability: int) -> bool:
    return not heads.cap and heads.dim % 16 == 0 and heads.dim <= (256 if capability // 10 == 9 else 128)


def cudnn_applies(workload: Workload, capability: int) -> bool:
    family = capability // 10
    repeats = family in PACKED_FAMILIES or not workload.deterministic
    takes_heads = workload.heads_are_alike and cudnn_takes(workload.heads, capability)
    return family >= 8 and workload.dtype != FP32 and takes_heads and repeats


def lay_out(sizes: dict[str, int], start: int = 0) -> dict[str, int]:
    """Aligned places for parts of the given bytes, and under `end` the first free one."""
    places = {}
    for name, size in sizes.items():
        places[name] = start
        start += round_up(size, ALIGNMENT)
    return places | {"end": start}


@dataclass(frozen=True)
class Tiling:
    """Blocked attention's memory when it takes `tokens` queries at a time."""

    workload: Workload
    tokens: int

    def parts(self) -> dict[str, int]:
        work, heads = self.workload, self.workload.heads
        keys = round_up(min(work.tokens, work.seq_len + self.tokens + KEY_ALIGNMENT), KEY_ALIGNMENT)
        scores = heads.queries * min(self.tokens, work.tokens) * keys
        stacked = work.tokens * heads.query_width * work.dtype.itemsize
        # In fp32 the softmax works in place.
        narrow = 2 * scores if work.dtype.itemsize == 2 else 0
        return {
            "queries": stacked,
            "d_out": stacked,
            "d_kv": 4 * work.tokens * 2 * heads.kv * heads.dim,
            "scores": 4 * scores,
            "d_weights": 4 * scores,
            "weights": narrow,
            "d_scores": narrow,
        }

    @property
    def nbytes(self) -> int:
        return lay_out(self.parts())["end"]


def group_tables_bytes(groups: int) -> int:
    return round_up(7 * 8 * groups, ALIGNMENT)


def _experts_bytes(work: Workload) -> int:
    rows = 2 * work.expert_rows + LEAST_PADDED_ROWS * work.experts
    padded = rows * work.expert_width * work.dtype.itemsize if work.experts > FEW_GROUPS else 0
    return group_tables_bytes(work.experts) + padded


def work_bytes(workload: Workload) -> int:
    """Room that operations use in turn: attention's tiles or cuDNN's workspace, experts' rows, and partial sums.

    cuDNN's backward keeps dQ, and dK and dV for every query head, in fp32: 12 bytes for each value of Q.
    On Ampere it pads every example to the full length, and spare room lets it take twice as many at once.
    """
    heads = workload.heads
    tokens = ceil_div(workload.tokens, workload.seq_len) * round_up(workload.seq_len, CUDNN_TILE)
    sums = tokens * 13 * heads.query_width
    for_cudnn = sums + min(sums, 256 * MIB) + 2 * tokens * heads.width + 16 * MIB
    for_tiles = Tiling(workload, TILE_TOKENS[-1]).nbytes
    return round_up(max(for_cudnn, for_tiles, _experts_bytes(workload)), ALIGNMENT)


def declare(workload: Workload) -> list[Buffer]:
    return [
        Buffer(CUBLAS, (32 * MIB,), BYTE, "scratch"),  # NVIDIA's advice for Hopper
        Buffer(WORK, (work_bytes(workload),), BYTE, "scratch"),
        Buffer(STAGING, (2, STAGING_SLOTS, STAGING_SLOT_BYTES), BYTE, "communication"),
    ]
