"""Picks tokens where the logits lie. The host gets two numbers a row from each shard, and chooses the shard."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcopt.backend.base import Backend
from hpcopt.backend.ops import Array
from hpcopt.comm.group import Group
from hpcopt.inference.sampling import Sampling, check_finite

_COLDEST = 1e-3
"""Logits that are divided by less may overflow fp32."""


class Pick(NamedTuple):
    token: int
    log_p: float
    """At the temperature."""


def _picks(found: NDArray[np.float64], totals: NDArray[np.float64]) -> list[Pick]:
    """From each row's logit and token, and each shard's log-sum-exp."""
    return list(map(Pick, map(int, found[:, 1]), (found[:, 0] - np.logaddexp.reduce(totals)).tolist()))


class Picker:
    def __init__(self, backend: Backend, tp: Group, first_token: int, arrays: Mapping[str, Array]) -> None:
        self._backend, self._tp, self._first_token, self._arrays = backend, tp, first_token, arrays

    def _of_shards(self, own: Array) -> NDArray[np.float64]:
        return np.array(self._tp.allgather(self._backend.to_host(own)), np.float64)

    def joined(self, logits: Array) -> NDArray[np.float32]:
        """All shards' logits, on the host."""
        own = self._backend.to_host(logits)
        return own if self._tp.size == 1 else np.concatenate(self._tp.allgather(own), axis=1)

    def pick(self, logits: Array, sampling: Sampling, randoms: Sequence[np.random.Generator]) -> list[Pick]:
        """Collective, and overwrites `logits`. Top-k and top-p need a sort, which the host does."""
        if sampling.top_k or sampling.top_p < 1 or 0 < sampling.temperature < _COLDEST:
            return [Pick(token, math.nan) for token in map(sampling.pick, self.joined(logits), randoms)]
        ops, rows, first = self._backend.ops, np.arange(len(logits)), self._first_token
        stats, picks = (each[: len(rows)] for each in self._arrays["decode.picks"])
        if sampling.temperature not in (0, 1):
            ops.combine(logits, 1 / sampling.temperature, logits)
        # Any numbers do as targets, since their logits are not read.
        ops.logit_stats(logits, self._arrays["decode.places"][: len(rows)], first, stats)
        check_finite(totals := self._of_shards(stats)[:, :, 0])
        if not sampling.temperature:
            ops.argmax(logits, first, picks)
            found = self._of_shards(picks)
            return _picks(found[found[:, :, 0].argmax(axis=0), rows], totals)
        masses = np.exp(totals - totals.max(axis=0))
        ends = masses.cumsum(axis=0)
        wanted = np.array([random.random() for random in randoms]) * ends[-1]
        shards = (ends <= wanted).sum(axis=0)
        within = np.clip(1 - (ends[shards, rows] - wanted) / masses[shards, rows], 0, 1 - 2**-40)
        self._backend.upload(within, shares := self._arrays["decode.shares"][: len(rows)])
        ops.draw_token(logits, first, stats, shares, picks)
        return _picks(self._of_shards(picks)[shards, rows], totals)
