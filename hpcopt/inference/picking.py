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
    """At the temperature, among all tokens."""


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

    def _totals(self, logits: Array) -> NDArray[np.float64]:
        """Each shard's log-sum-exp of each row."""
        # Any numbers do as targets, since their logits are not read.
        targets = self._arrays["decode.places"][: len(logits)]
        stats = self._arrays["decode.picks"][0, : len(logits)]
        self._backend.ops.logit_stats(logits, targets, self._first_token, stats)
        return self._of_shards(stats)[:, :, 0]

    def _uploaded(self, values: NDArray[np.float64]) -> Array:
        self._backend.upload(np.array(values), own := self._arrays["decode.shares"][: len(values)])
        return own

    def _draw(
        self, logits: Array, totals: NDArray[np.float64], numbers: Sequence[float]
    ) -> NDArray[np.float64]:
        """Each row's logit and token, for its number between 0 and 1."""
        rows, (stats, picks) = np.arange(len(logits)), self._arrays["decode.picks"][:, : len(logits)]
        masses = np.exp(totals - totals.max(axis=0))
        ends = masses.cumsum(axis=0)
        wanted = np.array(numbers) * ends[-1]
        shards = (ends <= wanted).sum(axis=0)
        within = np.clip(1 - (ends[shards, rows] - wanted) / masses[shards, rows], 0, 1 - 2**-40)
        self._backend.ops.draw_token(logits, self._first_token, stats, self._uploaded(within), picks)
        return np.asarray(self._of_shards(picks)[shards, rows])

    def pick(self, logits: Array, sampling: Sampling, randoms: Sequence[np.random.Generator]) -> list[Pick]:
        """Collective, and overwrites `logits`."""
        # Top-p of the top k needs their whole mass, and so a sort, which the host does.
        if (sampling.top_k and sampling.top_p < 1) or 0 < sampling.temperature < _COLDEST:
            return [Pick(token, math.nan) for token in map(sampling.pick, self.joined(logits), randoms)]
        ops, picks = self._backend.ops, self._arrays["decode.picks"][1, : len(logits)]
        if sampling.temperature not in (0, 1):
            ops.combine(logits, 1 / sampling.temperature, logits)
        check_finite(totals := self._totals(logits))
        if not sampling.temperature:
            ops.argmax(logits, self._first_token, picks)
            found = self._of_shards(picks)
            return _picks(found[found[:, :, 0].argmax(axis=0), np.arange(len(logits))], totals)
        found = self._draw(logits, totals, [random.random() for random in randoms])
        # Rejection sampling: a token that has too many above it is drawn again, from among those.
        again = np.full(len(logits), sampling.top_k or sampling.top_p < 1, bool)
        while again.any():
            ops.keep_above(logits, self._uploaded(found[:, 0]), counts := picks.reshape(-1)[: len(logits)])
            count, above = self._of_shards(counts).sum(axis=0), self._totals(logits)
            mass = np.exp(np.logaddexp.reduce(above) - np.logaddexp.reduce(totals))
            again &= count >= sampling.top_k if sampling.top_k else mass >= sampling.top_p
            if again.any():
                numbers = [
                    random.random() if due else 0.0 for random, due in zip(randoms, again, strict=True)
                ]
                found[again] = self._draw(logits, above, numbers)[again]
        return _picks(found, totals)
