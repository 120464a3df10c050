"""Runs micro-batches through the stages, one forward then one backward at a time (1F1B)."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping

from hpcopt.backend.base import DONE
from hpcopt.backend.ops import Array, Ops
from hpcopt.comm.transport import Transport
from hpcopt.model.micro_batch import MicroBatch
from hpcopt.model.objectives.base import Objective
from hpcopt.model.stage import Finished, Stage
from hpcopt.model.weights import carve


class _Link:
    """To a neighbouring stage. A posted send leaves with the next receive, or alone when it is flushed.

    In the steady state two neighbours send to each other at once, and only as a pair can those not deadlock.
    """

    def __init__(self, ops: Ops, transport: Transport, peer: int, outbox: Array, inbox: Array) -> None:
        """What is carried beside the stream travels with it in one message, by way of `inbox`."""
        self._ops, self._transport, self._peer, self._outbox, self._inbox = (
            ops,
            transport,
            peer,
            outbox,
            inbox,
        )
        self._posted: Array | None = None
        self._pending = DONE

    def wait(self) -> None:
        self._pending.wait()
        self._pending = DONE

    def post(self, x: Array, delta: Array | None, carried: Array | None) -> None:
        self.wait()
        self._posted = self._outbox[: x.size + (0 if carried is None else carried.size)]
        self._ops.combine(carve(self._posted, *x.shape), 1.0, x, 1.0, delta)
        if carried is not None:
            self._ops.combine(self._posted[x.size :], 1.0, carried)

    def flush(self, receive: Array | None = None) -> None:
        if self._posted is None and receive is None:
            return
        self.wait()
        self._pending = self._transport.exchange(self._peer, self._posted, receive)
        self._posted = None

    def receive(self, x: Array, carried: Array | None) -> None:
        self.flush(x if carried is None else self._inbox[: x.size + carried.size])
        self.wait()
        if carried is not None:
            self._ops.combine(x, 1.0, carve(self._inbox, *x.shape))
            self._ops.combine(carried, 1.0, carve(self._inbox, carried.size, after=x.size))


class Pipeline:
    def __init__(
        self,
        stage: Stage,
        objective: Objective,
        ops: Ops,
        transport: Transport,
        arrays: Mapping[str, Array],
        slots: int,
    ) -> None:
        self._stage, self._objective, self._slots = stage, objective, slots
        rank, last = transport.rank, transport.size - 1
        self._lead = last - rank
        inbox = arrays.get("comm.inbox")
        self._previous = _Link(ops, transport, rank - 1, arrays["comm.backward"], inbox) if rank > 0 else None
        self._next = _Link(ops, transport, rank + 1, arrays["comm.forward"], inbox) if rank < last else None

    def _forward(self, batch: MicroBatch, slot: int, loss: Array | None, scale: float | None) -> None:
        carried = self._stage.carried.all_values(batch)
        if self._previous:
            self._previous.receive(self._stage.stream.own(batch), carried)
        else:
            self._stage.embed(batch)
        output = self._stage.forward(batch, slot)
        if self._next:
            self._next.post(*output, carried)
        elif loss is not None:
            self._stage.loss(self._objective, batch, output, loss, scale)

    def _backward(self, batch: MicroBatch, slot: int, finished: Finished | None) -> None:
        gradient, carried = self._stage.stream.own_gradient(batch), self._stage.carried.all_gradients(batch)
        if self._next:
            self._next.receive(gradient, carried)
        self._stage.backward(batch, slot, finished)
        if self._previous:
            self._previous.post(gradient, None, carried)

    def _drain(self) -> None:
        for link in (self._previous, self._next):
            if link:
                link.wait()

    def train(
        self,
        batches: Iterator[MicroBatch],
        count: int,
        loss: Array,
        scale: float,
        finished: Finished | None,
        before_backward: Callable[[], None],
    ) -> None:
        """`finished` hears of each unit whose gradient is complete for all `count` micro-batches.

        `batches` may end early, at the same one on all stages.
        """
        waiting: deque[tuple[MicroBatch, int]] = deque()

        def backward() -> None:
            batch, index = waiting.popleft()
            before_backward()
            self._backward(batch, index % self._slots, finished if index == count - 1 else None)

        for index, batch in enumerate(batches):
            waiting.append((batch, index))
            self._forward(batch, index % self._slots, loss, scale)
            if len(waiting) > self._lead:
                backward()
            elif self._next:
                self._next.flush()
        while True:
            if self._previous:
                self._previous.flush()
            if not waiting:
                break
            backward()
        self._drain()

    def evaluate(self, batches: Iterator[MicroBatch], loss: Array | None) -> None:
        """Without a `loss` the head is left out."""
        for batch in batches:
            self._forward(batch, 0, loss, None)
            if self._next:
                self._next.flush()
        self._drain()
