"""One rank's range of layers, with the embedding before and the head after where it holds them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import NamedTuple, TypeVar, cast

from hpcopt.backend.base import Backend
from hpcopt.backend.flat import Access, Flat
from hpcopt.backend.graphs import Graphs
from hpcopt.backend.ops import Array
from hpcopt.comm.transport import Transport
from hpcopt.layout.job import Job, RankSpec
from hpcopt.layout.spans import Span
from hpcopt.layout.tensors import ParamGroup, Tuning
from hpcopt.model.between_graphs import between_graphs
from hpcopt.model.buffers import heads_of, record_depths, segment_length, segments_of, stack_needs
from hpcopt.model.carried import Carried
from hpcopt.model.context import Cache, Context, Saved
from hpcopt.model.layers.attender import Attender
from hpcopt.model.layers.context_parallel import ContextParallel
from hpcopt.model.layers.embedding import Embedding
from hpcopt.model.layers.head import Head, Logits
from hpcopt.model.layers.layer import Layer
from hpcopt.model.layers.linear import Linear
from hpcopt.model.layers.rope import upload_rope_tables
from hpcopt.model.layers.shared_prompts import SharedPrompts
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.moe.dispatch import Dispatch
from hpcopt.model.needs import SavedSpec
from hpcopt.model.objectives.base import Objective
from hpcopt.model.recurrent_cache import RecurrentCache
from hpcopt.model.stream import Stream, most_rows, tile_rows
from hpcopt.model.weights import Weights

T = TypeVar("T")
Finished = Callable[[ParamGroup], None]


def fits_graphs(job: Job) -> bool:
    """Offload and ZeRO stage 3 pass a layer's arrays through windows, and dropout's numbers change with each step."""
    settings = job.settings
    drops = settings.method != "full" and settings.lora_dropout > 0
    return not (job.zero3 or settings.offload == "params" or settings.offload_activations or drops)


class _Record(NamedTuple):
    """Where a layer keeps one thing for backward."""

    name: str
    memory: Array
    spec: SavedSpec
    depth: int
    place: int
    """Among the `depth` layers of its segment that may use this memory."""

    def of(self, batch: MicroBatch, slot: int) -> Array:
        rows = batch.own_rows.size if self.spec.own_rows else batch.size
        return self.memory[
            (slot * self.depth + self.place) % len(self.memory), : None if self.spec.whole else rows
        ]


class Stage:
    """Layers run in segments. With recomputation, segments share their records and keep only their input.

    Those inputs lie in `inputs`, which may be offloaded. Given buffers that were declared without backward,
    it runs forward only.
    """

    def __init__(
        self,
        part: RankSpec,
        backend: Backend,
        tp: Transport,
        weights: Weights,
        arrays: Mapping[str, Array],
        cache: Cache | None = None,
        cp: Transport | None = None,
        inputs: Flat | None = None,
        recurrent: RecurrentCache | None = None,
        ep: Transport | None = None,
    ) -> None:
        spec, settings, ops = part.job.spec, part.job.settings, backend.ops
        self._weights, self._table = weights, part.table
        self._embedding, self._head = cast(Embedding, spec.embedding), cast(Head, spec.head)
        self._stack = cast(tuple[Layer, ...], spec.stack)
        needs = stack_needs(part.shard, Tuning.of(settings))
        self._graphs, self._fits_graphs, self._decodes = Graphs(backend), fits_graphs(part.job), bool(cache)
        # A CPU's graphs are Python objects that no plan counts, so it trains with those of one size alone.
        self._replayed_size = part.job.micro_tokens if settings.device == "cpu" and not cache else None
        self.stream = Stream(part, between_graphs(tp, self._graphs), arrays)
        tables = upload_rope_tables(spec, needs.ropes, backend, arrays["model.rope"]) if needs.ropes else {}
        linear = Linear(ops, settings, arrays)
        cp = cp and between_graphs(cp, self._graphs)
        attender = SharedPrompts(ops, arrays) if settings.facts.shares_prompts else Attender(ops)
        if cp and cp.size > 1:
            attender = ContextParallel(heads_of(part), backend, cp, arrays)
        tile = tile_rows(part) if settings.offload_activations else None
        self.dispatch = Dispatch(part, backend, arrays, ep) if spec.mixture else None
        self.carried = Carried(needs.carried, arrays)
        self._ctx = Context(
            ops, attender, self.stream, self.carried, linear, arrays, tables, part.shard, part.job.dtype,
            tile, self.dispatch, self._on_host, recurrent, cache,
        )  # fmt: skip
        self._inputs, self._input_shape = inputs, (most_rows(part), spec.hidden)
        self._length, self._segments = segment_length(part), segments_of(part)
        self._kept, depths = dict[int, list[list[_Record]]](), record_depths(part)
        for segment in self._segments:
            users = defaultdict[str, Iterator[int]](count)
            for number in range(*segment):
                self._kept[number] = [
                    [
                        _Record(name, arrays[b], needs.records[b], depths[b], next(users[b]))
                        for name, b in branch.items()
                    ]
                    for branch in needs.places[self._stack[number]]
                ]
        self._recorded: tuple[int, int] | None = None
        self.between_layers: Callable[[], None] = lambda: None
        self._batch: MicroBatch
        self._finished: Finished | None = None
        """Both are those of the pass that runs. A replay must not use the ones that it was traced with."""

    def replay(self, key: Hashable, batch: MicroBatch, work: Callable[[], T]) -> T:
        """Runs a pass, as graphs if it repeats. `key` tells it from other passes over batches of that shape."""
        self._batch = batch
        if not (self._graphs.enabled and self._fits_graphs and self._replayed_size in (None, batch.size)):
            return work()
        return self._graphs.run((key, batch.shape), work, self.between_layers)

    def _on_host(self, work: Callable[[MicroBatch], None]) -> None:
        self._graphs.on_host(lambda: work(self._batch))

    def _after_layer(self) -> None:
        if not self._graphs.tracing:
            self.between_layers()
        elif self._replayed_size:  # A CPU's graph holds the host, which exchanges need in every layer.
            self._graphs.on_host(lambda: None)

    @contextmanager
    def _input(self, batch: MicroBatch, slot: int, segment: int, access: Access) -> Iterator[Array | None]:
        """What recomputation keeps of a segment. While it is read, that of the one before is fetched."""
        if self._inputs is None:
            yield None
            return
        (most, hidden), rows = self._input_shape, batch.own_rows.size
        span = Span(0, rows * hidden).shifted((slot * len(self._segments) + segment) * most * hidden)
        with self._inputs.open(span, access, span.shifted(-most * hidden) if segment else None) as values:
            yield values.reshape(rows, hidden)

    def _records(
        self, batch: MicroBatch, slot: int, segment: int, number: int, kept: Array | None
    ) -> list[Saved]:
        records = [
            {each.name: each.of(batch, slot) for each in branch if len(each.memory)}
            for branch in self._kept[number]
        ]
        if number == self._segments[segment].start and kept is not None:
            records[0]["input"] = kept
        return records

    def embed(self, batch: MicroBatch) -> None:
        """Leaves the stage's input in the stream, where a later stage receives its own."""
        assert self._table.embedding
        with self._weights.open(self._table.embedding, self._table.layers[0]) as unit:
            self._embedding.forward(self._ctx, unit, batch)

    def forward(self, batch: MicroBatch, slot: int) -> tuple[Array, Array]:
        """Takes its input from the stream. The output is the sum of the two results."""
        work = partial(self._forward, batch, slot)
        # A cache has state of its own, so the decoder says which of its passes repeat.
        output = work() if self._decodes else self.replay(("forward", slot), batch, work)
        self._recorded = (slot, len(self._segments) - 1)
        return output

    def _forward(self, batch: MicroBatch, slot: int) -> tuple[Array, Array]:
        self._batch = batch
        x, delta = self.stream.own(batch), None
        for segment, span in enumerate(self._segments):
            with self._input(batch, slot, segment, "write") as kept:
                x, delta = self._forward_layers(batch, slot, segment, span, kept, x, delta)
        return x, delta

    def _forward_layers(
        self,
        batch: MicroBatch,
        slot: int,
        segment: int,
        span: Span,
        kept: Array | None,
        x: Array,
        delta: Array | None,
    ) -> tuple[Array, Array]:
        layers = self._table.layers
        for number in range(*span):
            with self._weights.open(layers[number], layers.get(number + 1, self._table.head)) as unit:
                records = self._records(batch, slot, segment, number, kept)
                x, delta = self._stack[number].forward(self._ctx, unit, batch, x, delta, records)
            self._after_layer()
        return x, delta

    def _recompute(self, batch: MicroBatch, slot: int, segment: int, kept: Array) -> None:
        first, last = self._segments[segment].start, self._segments[segment].stop - 1
        x, delta = self._forward_layers(batch, slot, segment, Span(first, last), kept, kept, None)
        with self._weights.open(self._table.layers[last], None) as unit:
            records = self._records(batch, slot, segment, last, kept)
            self._stack[last].forward(self._ctx, unit, batch, x, delta, records, recompute=True)

    def loss(
        self,
        objective: Objective,
        batch: MicroBatch,
        output: tuple[Array, Array],
        loss: Array,
        scale: float | None,
    ) -> None:
        """Adds the objective to `loss`. With a `scale`, also starts the backward of `scale` times it."""
        work = partial(self._loss, objective, batch, output, loss, scale)
        if objective.fits_graphs and batch.is_uniform:  # Otherwise the number of targets varies.
            self.replay((objective, len(batch.targets), scale), batch, work)
        else:
            work()

    def _loss(
        self,
        objective: Objective,
        batch: MicroBatch,
        output: tuple[Array, Array],
        loss: Array,
        scale: float | None,
    ) -> None:
        assert self._table.head
        last_layer = self._table.layers[self._segments[-1].stop - 1]
        with self._weights.open(self._table.head, last_layer, backward=scale is not None) as unit:
            self._head.loss(self._ctx, unit, batch, output, objective.compute, loss, scale)

    @contextmanager
    def logits(self, batch: MicroBatch) -> Iterator[Logits]:
        """Those that a `loss` without a scale has just offered its objective."""
        assert self._table.head
        with self._weights.open(self._table.head, None) as unit:
            yield Logits(self._ctx, unit, self._head, self._head.picked(self._ctx, batch), batch)

    def last_logits(self, batch: MicroBatch, output: tuple[Array, Array], out: Array) -> None:
        """This rank's share of the logits for the token that follows."""
        assert self._table.head
        rstd = self._ctx.arrays["record.input_rstd"][0, : batch.own_rows.size]
        with self._weights.open(self._table.head, None) as unit:
            self._head.last_logits(self._ctx, unit, batch, output, rstd, out)

    def backward(self, batch: MicroBatch, slot: int, finished: Finished | None = None) -> None:
        """Turns the stream's gradient from the output's into the input's, and tells of each finished unit."""
        self._finished, last = finished, (slot, len(self._segments) - 1)
        at_hand, self._recorded = self._recorded == last, None
        key = "backward", slot, at_hand, finished is None
        self.replay(key, batch, partial(self._backward, batch, slot, at_hand))

    def _backward(self, batch: MicroBatch, slot: int, at_hand: bool) -> None:
        """`at_hand` is whether the records still hold the last segment of this batch."""
        if self._table.head and (d_carried := self.carried.all_gradients(batch)) is not None:
            self._ctx.ops.fill_zero(d_carried)
        for segment in reversed(range(len(self._segments))):
            with self._input(batch, slot, segment, "read") as kept:
                if kept is not None and not at_hand:
                    self._recompute(batch, slot, segment, kept)
                self._backward_layers(batch, slot, segment, kept)
            at_hand = False
        self._embedding_backward(batch)

    def _embedding_backward(self, batch: MicroBatch) -> None:
        embedding = self._table.embedding
        if embedding and embedding.spans["trained"].size:
            with self._weights.open(embedding, None, backward=True) as unit:
                self._embedding.backward(self._ctx, unit, batch)

    def _backward_layers(self, batch: MicroBatch, slot: int, segment: int, kept: Array | None) -> None:
        layers, span = self._table.layers, self._segments[segment]
        for number in reversed(range(*span)):
            upcoming = number - 1 if number > span.start else number - self._length
            with self._weights.open(layers[number], layers.get(upcoming), backward=True) as unit:
                records = self._records(batch, slot, segment, number, kept)
                self._stack[number].backward(self._ctx, unit, batch, records)
            if self._finished:
                self._graphs.on_host(partial(self._tell_finished, layers[number]))
            self._after_layer()

    def _tell_finished(self, unit: ParamGroup) -> None:
        assert self._finished
        self._finished(unit)
