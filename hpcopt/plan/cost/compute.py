"""How long a rank computes for one micro-batch: the work that was counted, at the hardware's rates."""

from collections.abc import Callable
from math import ceil
from operator import itemgetter

from hpcopt.backend.cuda.scratch import cudnn_applies
from hpcopt.config.groups.model import TINY
from hpcopt.engine.declare import workload_of
from hpcopt.layout.grid import Position
from hpcopt.layout.job import Job, RankSpec
from hpcopt.model.buffers import attended_by, heads_of
from hpcopt.model.layers.head import logit_rows
from hpcopt.model.stage import fits_graphs
from hpcopt.model.stream import tile_rows
from hpcopt.plan.cost.counting import Cost
from hpcopt.plan.cost.flops import mean_keys
from hpcopt.plan.cost.work import LayerCounts, Passes, fullest_shards
from hpcopt.plan.hardware.gpus import FALLBACK_GPU
from hpcopt.plan.hardware.hardware import Hardware
from hpcopt.plan.hardware.rates import Rates

CALL_SECONDS = 20e-6
"""An assumption: what Python takes to start an operation. A GPU works meanwhile."""
_CALLS_AFTER_A_WAIT = 5
"""The GPU idles from the end of a wait until the host has started a matmul again."""
_BYTES_A_SCORE = 40
"""That blocked attention reads and writes, in forward and backward together."""
_NF4_BYTES = 0.5
_FP32_SLOWER = {(True, 2): 6, (True, 4): 1.5, (False, 2): 2, (False, 4): 1.5}
"""An assumption: small fp32 matmuls against the run's own, by whether on a GPU and by the bytes of a value."""
_CPU_PASSES = 1.5
"""What a use of a matrix costs, in readings of it. It is packed into panels within the cache."""


def attends_in_blocks(job: Job, hardware: Hardware) -> bool:
    """Whether cuDNN leaves attention to the blocked provider."""
    capability = (hardware.gpu or FALLBACK_GPU).capability
    return hardware.device == "cuda" and not cudnn_applies(workload_of(RankSpec(job, Position())), capability)


def _attention_seconds(job: Job, hardware: Hardware, rates: Rates) -> float:
    """For one FLOP."""
    blocked = 1 / rates.matmul + _BYTES_A_SCORE / (14 * job.spec.head_dim) / rates.memory
    return max(1 / rates.attention, blocked) if attends_in_blocks(job, hardware) else 1 / rates.attention


def replays_graphs(job: Job) -> bool:
    """A corpus fills its sequences, so their shapes repeat. The rows that a loaded model is tuned on seldom do."""
    settings = job.settings
    plain_text = settings.from_scratch or settings.recipe == "pretrain" or settings.model == TINY
    return plain_text and fits_graphs(job)


def fullest_part(job: Job) -> RankSpec:
    return RankSpec(job, Position(shard=fullest_shards(job.spec, job.grid.tp)[-1]))


def idle_attention(job: Job) -> float:
    """The share of attention's work that is on padding, where --cp does not divide a rank's heads."""
    if job.grid.cp == 1:
        return 0.0
    part = fullest_part(job)
    return 1 - heads_of(part).queries / (job.grid.cp * attended_by(part).queries)


class Compute:
    """Seconds. Those of layers are for one of the model's mean."""

    def __init__(
        self, job: Job, hardware: Hardware, rates: Rates, counts: LayerCounts, tokens: float
    ) -> None:
        part = RankSpec(job, Position())
        self._rates, self._tokens, self._item = rates, tokens, job.dtype.itemsize
        self._on_gpu, self._replayed = hardware.device == "cuda", replays_graphs(job)
        self._seq_len = job.settings.seq_len
        self._attention = _attention_seconds(job, hardware, rates) / (1 - idle_attention(job))
        self.logit_chunks, self._tiles = ceil(tokens / logit_rows(part)), ceil(tokens / tile_rows(part))
        self.head = self._busy(counts.head) + (self.logit_chunks - 1) * self._weights(counts.head)
        self.forward, self.ending_segment, self.backward = (
            sum(kind.share * self._pass(kind.one_tile[n], kind.two_tiles[n]) for kind in counts.kinds)
            for n in range(len(Passes._fields))
        )
        self.beside_sums = [
            (kind.share, self._busy(cost)) for kind in counts.kinds for cost in kind.beside_sums
        ]
        """For each TP sum of backward: the share of the layers that have it, and the gradient that it overlaps."""

    def _weights(self, cost: Cost) -> float:
        """What does not depend on the number of tokens. A gradient is read and written in fp32."""
        moved = self._item * (1 if self._on_gpu else _CPU_PASSES) * cost["weights"] + 8 * cost["gradients"]
        return (moved + (_NF4_BYTES + self._item) * cost["widened"]) / self._rates.memory

    def _busy(self, cost: Cost) -> float:
        return self._by_token(cost) + self._weights(cost)

    def _by_token(self, cost: Cost) -> float:
        windows = (key for key in cost if isinstance(key, int))
        attention = sum(cost[window] * mean_keys(self._seq_len, window) for window in windows)
        each = cost["flop"] / self._rates.matmul + self._item * cost["values"] / self._rates.memory
        each += cost["fp32_flop"] * _FP32_SLOWER[self._on_gpu, self._item] / self._rates.matmul
        return self._tokens * (each + attention * self._attention)

    def _pass(self, one_tile: Cost, two_tiles: Cost) -> float:
        """Each further tile of tokens takes the weights anew."""

        def in_all(measure: Callable[[Cost], float]) -> float:
            first = measure(one_tile)
            return first + (self._tiles - 1) * (measure(two_tiles) - first) if self._tiles > 1 else first

        busy = self._by_token(one_tile) + in_all(self._weights)
        calls = CALL_SECONDS * in_all(itemgetter("uncaptured" if self._replayed else "calls"))
        if not self._replayed:
            calls += CALL_SECONDS * self._tokens * one_tile["chunk_calls"]
        if not self._on_gpu:
            return busy + calls
        return max(busy + in_all(itemgetter("waits")) * _CALLS_AFTER_A_WAIT * CALL_SECONDS, calls)
