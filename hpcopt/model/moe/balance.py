"""The routers' losses, and the experts' load.

As in transformers the balancing loss is `experts * sum(load * score)`, of each expert's picks and its router
score as means over all layers and all tokens of a step. So backward
can begin only once every token has been routed.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.base import Backend
from hpcopt.backend.flat import Flat, walk
from hpcopt.comm.group import Group
from hpcopt.layout.job import RankSpec
from hpcopt.layout.spans import overlaps
from hpcopt.model.moe.dispatch import Dispatch

_STEERING_RATE = 1e-3
"""DeepSeek-V3's."""


class Balance:
    def __init__(self, part: RankSpec, backend: Backend, dispatch: Dispatch, group: Group) -> None:
        """`group` is all the ranks that work on one gradient."""
        assert part.job.spec.mixture
        self._part, self._backend, self._dispatch, self._group = part, backend, dispatch, group
        self._mixture, self._weight = part.job.spec.mixture, part.job.router_loss_weight
        self._loads: dict[str, NDArray[np.float64]] = {}
        self._figures: dict[str, Any] | None = None

    def begin(self) -> None:
        self._dispatch.start_tally()
        self._figures = None

    def close(self, loss_factor: float = 0.0) -> None:
        """Collective; only the first call in a step counts. Sets the gradient of the routers' scores.

        Summed over the group, `loss_factor` is the stored gradient over that of the mean loss.
        """
        if self._figures is not None:
            return
        part, experts, picks = self._part, self._mixture.experts, self._mixture.top_k
        counts, own_sums = self._dispatch.end_tally()
        by_layer, first = np.zeros((part.job.spec.layers, experts)), min(part.table.layers)
        by_layer[first:][: len(counts)] = np.reshape(list(counts.values()), (-1, experts))
        own = np.append(by_layer, own_sums)
        reports = part.position.shard == 0  # All ranks of a TP group route alike, and sum their gradients.
        sums = self._group.sum(np.append(own if reports else np.zeros_like(own), loss_factor))
        by_layer, scores = sums[: by_layer.size].reshape(by_layer.shape), sums[by_layer.size : -2]
        squares, loss_factor = sums[-2:]
        self._loads = dict(zip(counts, by_layer[first:], strict=False))
        rows, z_weight = max(1.0, by_layer.sum() / picks), part.job.settings.router_z_loss
        load = by_layer.sum(axis=0) / rows
        self._figures = {
            "router_loss": float(experts * load @ scores / rows),
            **({"router_z_loss": float(squares / rows)} if z_weight else {}),
            "expert_load": (load / picks).tolist(),
            "max_expert_load": float((by_layer.max(axis=1) / np.maximum(1, by_layer.sum(axis=1))).max()),
        }
        if part.job.has_router_losses and reports:
            d_sums = np.append(self._weight * experts * load, z_weight) / rows * loss_factor
            self._backend.upload(d_sums.astype(np.float32), self._dispatch.d_sums).wait()

    def steer(self, master: Flat) -> None:
        """Raises the bias of each expert that had less than the mean load, and lowers the others'."""
        room = self._dispatch.room
        for unit in self._part.table.layers.values():
            for block in (block for block in unit.blocks.values() if block.tensors[0].name in self._loads):
                [(_, place)], loads = block.placed(), self._loads[block.tensors[0].name]
                steps = (_STEERING_RATE * np.sign(loads.mean() - loads)).astype(np.float32)
                self._backend.upload(steps, room).wait()
                for span, biases in walk(list(overlaps(self._part.updated, place)), (master, "update")):
                    self._backend.ops.combine(
                        biases, 1.0, biases, 1.0, room[span.shifted(-place.start).slice]
                    )

    def figures(self) -> dict[str, Any]:
        """Collective."""
        self.close()
        assert self._figures
        return self._figures


def merge_balance(shares: Sequence[tuple[int, dict[str, Any]]]) -> dict[str, Any]:
    """The figures of replicas that work alone, each with its tokens. Their order does not matter."""
    if not (shares := [share for share in shares if share[1]]):
        return {}
    weights, total = [tokens for tokens, _ in shares], max(1, sum(tokens for tokens, _ in shares))

    def mean(values: Sequence[float]) -> float:
        return math.fsum(weight * value for weight, value in zip(weights, values, strict=True)) / total

    losses, loads, peaks = (
        [figures[name] for _, figures in shares] for name in ("router_loss", "expert_load", "max_expert_load")
    )
    z_losses = [figures["router_z_loss"] for _, figures in shares if "router_z_loss" in figures]
    return {
        "router_loss": mean(losses),
        **({"router_z_loss": mean(z_losses)} if z_losses else {}),
        "expert_load": [round(mean(expert), 6) for expert in zip(*loads, strict=True)],
        "max_expert_load": round(max(peaks), 6),
    }
