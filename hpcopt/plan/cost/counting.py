"""A backend and a transport that only count what the model asks of them, on arrays that hold nothing."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from hpcopt.backend.base import DONE, Pending
from hpcopt.backend.ops import OPERATIONS, Array, AttentionArgs, Groups, Nf4Matrix, Routing
from hpcopt.backend.workload import FEW_GROUPS

Cost = Counter[Any]
"""For each token: `flop` of matmuls, `values` read and written, and under each window of attention the FLOP for a key;
also the `fp32_flop` and the `chunk_calls` of the delta rule.

For the pass: the elements of `weights` and `gradients` that matmuls meet and of those `widened` from NF4; `calls`,
those that stay `uncaptured` by graphs, and the host's `waits`; all-reduces of the residual stream, as `sums`;
and the `trades` of --ep, with the values for each token that are `traded` with each other rank.
"""

_REWRITES = {
    "rope": 0,
    "head_norm": 0,
    "head_norm_backward": 0,
    "add_bias": 0,
    "soft_cap": 0,
    "cross_entropy": 0,
}
_REWRITES |= {"swiglu_backward": 1, "weighted_swiglu_backward": 1, "add_expert_bias": 0}
"""The argument that an operation both reads and writes."""
_COMPUTE_BOUND = ("matmul", "grouped_matmul", "grouped_gradient", "attention", "attention_backward")
_GROUPED_CALLS, _GRADIENT_CALLS = 2, 8
"""Of a grouped matmul and a grouped gradient on a GPU, under an uneven load."""


class Hollow(np.ndarray[Any, Any]):
    """Its items have no bytes."""

    def view(self, *_: Any) -> Any:  # type: ignore[override]
        return self


class HollowState(Hollow):
    """Weights or gradients, whose size does not grow with the tokens."""


def hollow(*shape: int, kind: type[Hollow] = Hollow) -> Array:
    return kind(shape, np.dtype([]))


class Counting:
    """Both the backend and the TP group's transport."""

    capture = None

    def __init__(self, tokens: int, hidden: int, tp: int, rank: int, on_gpu: bool) -> None:
        self.cost, self.beside_sums = Cost(), list[Cost]()
        """The second is the work during each sum that does not block."""
        self.tokens, self._hidden, self.size, self.rank, self._on_gpu = tokens, hidden, tp, rank, on_gpu
        self.ops = SimpleNamespace(**{name: partial(self._call, name) for name in OPERATIONS})
        self.all_reduce, self.start_all_reduce = partial(self._sum, 1), partial(self._start_sum, 1)
        self.reduce_scatter = self.all_gather = partial(self._sum, 0.5)
        self.start_reduce_scatter = partial(self._start_sum, 0.5)

    def trading(self, ep: int) -> Any:
        """The transport of --ep."""

        def trade(send: list[Array], *_: object) -> None:
            self.cost.update(calls=1, uncaptured=1, trades=1, traded=send[-1].size / self.tokens)

        return SimpleNamespace(
            size=ep, rank=0, all_to_all=trade, all_gather=lambda *_: self.cost.update(trades=1)
        )

    def during(self, work: Callable[[], object]) -> Cost:
        earlier, self.cost = self.cost, Cost()
        work()
        cost, self.cost = self.cost, earlier
        earlier.update(cost)
        return cost

    def _each_token(self, name: str, total: Any) -> None:
        self.cost[name] += total / self.tokens

    def _call(self, name: str, *arguments: Any) -> None:
        self.cost["calls"] += 1
        rewritten = [arguments[_REWRITES[name]]] if name in _REWRITES else []
        values = sum(x.size for x in (*arguments, *rewritten) if type(x) is Hollow)
        # A CPU's matmul and attention fetch their operands while they compute, which their measured rates include.
        if self._on_gpu or name not in _COMPUTE_BOUND:
            self._each_token("values", values)
        if count := getattr(self, f"_{name}", None):
            count(*arguments)

    def _matmul(self, a: Array, b: Array, out: Array, *_: object) -> None:
        self._each_token("flop", 2 * a.size * b.shape[1])
        self.cost.update({"gradients": out.size} if isinstance(out, HollowState) else {"weights": b.size})

    def _batched_matmul(self, a: Array, b: Array, out: Array, *_: object) -> None:
        """Only the delta rule has these. Their number grows with the tokens."""
        self._each_token("fp32_flop", 2 * a.size * b.shape[2])
        self._each_token("chunk_calls", 1)
        self.cost["calls"] -= 1

    def _grouped(self, kind: str, matrices: Array, rows: int, groups: Groups, gpu_calls: int) -> None:
        count = len(groups.edges) - 1
        calls = gpu_calls if self._on_gpu and count > FEW_GROUPS else count
        self._each_token("flop", 2 * rows * matrices.size / count)
        self.cost.update({kind: matrices.size, "calls": calls - 1})

    def _grouped_matmul(self, x: Array, groups: Groups, matrices: Array, *_: object) -> None:
        self._grouped("weights", matrices, len(x), groups, _GROUPED_CALLS)

    def _grouped_gradient(
        self, d_out: Array, x: Array, groups: Groups, d_matrices: Array, *_: object
    ) -> None:
        self._grouped("gradients", d_matrices, len(x), groups, _GRADIENT_CALLS)

    def _attention(self, args: AttentionArgs) -> None:
        self.cost.update({args.window: 4 * args.heads.query_width, "uncaptured": 2})

    def _attention_backward(self, args: AttentionArgs, *_: object) -> None:
        self.cost.update({args.window: 10 * args.heads.query_width, "uncaptured": 4})

    def _widen_nf4(self, matrix: Nf4Matrix, out: Array) -> None:
        self.cost["widened"] += out.size

    def _route(self, routing: Routing, *_: object) -> None:
        self._picks = prod(routing.picks.shape)

    def upload(self, host: Array, out: Array) -> Pending:
        return DONE

    def download(self, starts: Array, host: Array) -> Pending:
        """Only a router's result comes to the host. It gives every expert the same load."""
        self.cost["waits"] += 1
        host[:] = np.arange(host.shape[1]) * self._picks // (host.shape[1] - 1)
        return DONE

    def _sum(self, share: Any, x: Array, *_: object) -> None:
        if self.size > 1:
            self.cost.update(
                calls=1, uncaptured=2, sums=share if x.shape == (self.tokens, self._hidden) else 0
            )

    def _start_sum(self, share: float, x: Array, *_: object) -> Any:
        self._sum(share, x)
        before = self.cost.copy()
        return SimpleNamespace(wait=lambda: self.beside_sums.append(self.cost - before))
