"""Fused attention through cuDNN.

A graph has a fixed number of slots for examples, and empty slots cost time. A few sizes are built at the
start; a micro-batch takes the smallest that holds its examples, or several calls of the largest.
"""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hpcopt.backend.cuda.cudnn_graphs import OFFSET_TABLES, Graph, Shape
from hpcopt.backend.cuda.launch import Kernels, blocks_for, row_threads
from hpcopt.backend.cuda.libraries import STREAM, address, cupy, load_library
from hpcopt.backend.cuda.scratch import lay_out
from hpcopt.backend.ops import Array, Examples, Heads
from hpcopt.backend.providers import Declined
from hpcopt.backend.workload import Workload
from hpcopt.layout.buffers import FP32, format_bytes, round_up

PACKED_FAMILIES = (9, 10, 11)
"""Hopper and data-centre Blackwell. The other cards' kernels want padded statistics and workspace."""
SLOTS_A_SEQUENCE = {False: (1, 2, 4, 16), True: (1, 2)}
"""By whether the layout is padded."""
OLDEST = {False: 91002, True: 91801}
TILE = 128
THREADS = 256


@dataclass(frozen=True)
class Plan:
    slots: int
    forward: Graph
    backward: Graph


@dataclass(frozen=True)
class Call:
    plan: Plan
    edges: int
    """The address of its first example's edge."""
    examples: int
    first: int
    tokens: int


def applies(workload: Workload, capability: int) -> bool:
    family, dim = capability // 10, workload.heads.dim
    repeats = family in PACKED_FAMILIES or not workload.deterministic
    fits = dim % 16 == 0 and dim <= (256 if family == 9 else 128)
    return family >= 8 and workload.dtype != FP32 and fits and repeats


class CudnnAttention:
    def __init__(self, workload: Workload, kernels: Kernels, work: Array, capability: int) -> None:
        if not applies(workload, capability):
            raise Declined
        # The frontend and cuDNN open these by name, which finds a wheel's copy only once it is loaded.
        for name in ("cudart", "nvrtc", "cublas"):
            load_library(name)
        library = load_library("cudnn")
        self._cudnn = importlib.import_module("cudnn")
        # Left alone, the frontend prefers another cuDNN that a site's module puts on LD_LIBRARY_PATH.
        self._cudnn._pybind_module._set_dlhandle_cudnn(library._handle)
        padded = capability // 10 not in PACKED_FAMILIES
        if (version := self._cudnn.backend_version()) < OLDEST[padded]:
            raise RuntimeError(
                f"cuDNN {version} is too old for packed examples on this card; use {OLDEST[padded]}"
            )
        self._handle = self._cudnn.create_handle()  # on the default stream
        self._launch = kernels.launch
        sequences = blocks_for(workload.tokens, workload.seq_len)
        sizes = [sequences * slots for slots in SLOTS_A_SEQUENCE[padded]]
        length, tokens = round_up(workload.seq_len, TILE), round_up(workload.tokens, TILE)
        self._shape = Shape(
            workload.dtype, workload.heads, sizes[-1], length, tokens, 0, padded, workload.deterministic
        )
        self._lay_out(work)
        self._plans = {
            window: self._build(window if window < workload.seq_len else 0, sizes)
            for window in workload.windows
        }

    def _lay_out(self, work: Array) -> None:
        shape, heads = self._shape, self._shape.heads
        self._offsets_pitch = round_up(shape.slots + 1, 32)
        self._stats_bytes = (
            4 * heads.queries * (shape.slots * shape.length if shape.padded else shape.tokens + TILE)
        )
        # cuDNN sizes its fp32 sums by the gradients' strides, so they go to compact arrays first.
        kv_bytes = 2 * shape.tokens * heads.kv * heads.dim
        parts = {"d_q": 2 * shape.tokens * heads.query_width, "d_k": kv_bytes, "d_v": kv_bytes}
        parts |= {"lengths": 4 * shape.slots, "offsets": 8 * len(OFFSET_TABLES) * self._offsets_pitch}
        self._at = lay_out(parts | {"stats": self._stats_bytes}, address(work))
        self._room = address(work) + work.nbytes - self._at["end"]

    def _build(self, window: int, sizes: list[int]) -> list[Plan]:
        fixed = {
            name: self._at["offsets"] + 8 * n * self._offsets_pitch for n, name in enumerate(OFFSET_TABLES)
        }
        fixed["lengths"] = self._at["lengths"]
        plans: list[Plan] = []
        for slots in sizes:
            shape = replace(self._shape, slots=slots, window=window)
            graphs = [Graph(self._cudnn, self._handle, shape, fixed, backward) for backward in (False, True)]
            needed = max(graph.build() for graph in graphs)
            if needed > self._room:
                break
            plans.append(Plan(slots, *graphs))
        if plans:
            return plans
        if self._shape.deterministic:  # that backward's workspace is quadratic in the length
            raise Declined
        raise RuntimeError(
            f"cuDNN wants {format_bytes(needed)} of workspace; the cap is {format_bytes(self._room)}"
        )

    def _calls(self, examples: Examples, window: int) -> Iterator[Call]:
        """Describes each share of the examples to cuDNN before it yields it."""
        plans, edges, done = self._plans[window], examples.edges, 0
        while (left := len(edges) - 1 - done) > 0:
            plan = next((plan for plan in plans if plan.slots >= left), plans[-1])
            count, first = min(left, plan.slots), int(edges[done])
            call = Call(
                plan,
                address(examples.device_edges) + 4 * done,
                count,
                first,
                int(edges[done + count]) - first,
            )
            tables = self._at["lengths"], self._at["offsets"], self._offsets_pitch, *self._shape.widths
            self._launch(
                "describe_examples", self._shape.dtype, 1, THREADS, (), plan.slots, call.edges, count, *tables
            )
            yield call
            done += count

    def _move_statistics(self, call: Call, lse: Array, to_cudnn: bool) -> None:
        shape, queries = self._shape, self._shape.heads.queries
        grid = call.examples, min(64, blocks_for(call.tokens * queries, call.examples * THREADS))
        rest = address(lse), self._at["stats"], call.edges, shape.length * shape.padded, int(to_cudnn)
        self._launch("move_statistics", shape.dtype, grid, THREADS, (), queries, *rest)

    @staticmethod
    def _row(array: Array, call: Call) -> int:
        start: int = address(array) + 2 * call.first * array.shape[1]
        assert start % 16 == 0, "cuDNN needs activations that start on 16 bytes"
        return start

    def _addresses(self, call: Call, qkv: Array, out: Array) -> dict[str, int]:
        q, heads = self._row(qkv, call), self._shape.heads
        keys, values = q + 2 * heads.query_width, q + 2 * heads.rotated_width
        return {"q": q, "k": keys, "v": values, "o": self._row(out, call), "stats": self._at["stats"]}

    def attention(
        self, qkv: Array, heads: Heads, examples: Examples, window: int, out: Array, lse: Array
    ) -> None:
        assert heads == self._shape.heads
        for call in self._calls(examples, window):
            call.plan.forward.run(self._addresses(call, qkv, out), self._at["end"])
            self._move_statistics(call, lse, to_cudnn=False)

    def attention_backward(
        self,
        d_out: Array,
        qkv: Array,
        heads: Heads,
        examples: Examples,
        window: int,
        out: Array,
        lse: Array,
        d_qkv: Array,
    ) -> None:
        gradients = {name: self._at[name] for name in ("d_q", "d_k", "d_v")}
        for call in self._calls(examples, window):
            # A tile that passes an example's end reads these too, and masking does not undo a NaN.
            cupy.cuda.runtime.memsetAsync(self._at["stats"], 0, self._stats_bytes, STREAM)
            self._move_statistics(call, lse, to_cudnn=True)
            addresses = self._addresses(call, qkv, out) | gradients | {"d_o": self._row(d_out, call)}
            call.plan.backward.run(addresses, self._at["end"])
            arrays, threads = (*gradients.values(), self._row(d_qkv, call)), row_threads(heads.query_width)
            self._launch(
                "join_heads", qkv.dtype, call.tokens, threads, arrays, heads.dim, heads.queries, heads.kv
            )
