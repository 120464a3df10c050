"""A torch optimizer's step as a replica's local update."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpcopt.api.member import GRADIENTS, sums_gradients
from hpcopt.api.replica import Replica
from hpcopt.comm.group import Group
from hpcopt.errors import InputError
from hpcopt.strategy.base import Figures
from hpcopt.torch.parameters import TorchParameters, param_groups
from hpcopt.torch.tensors import same_memory

_DENSE = 1 << 16
"""More than any number of sparse dimensions."""


class Update:
    def __init__(
        self, replica: Replica, ranks: Group, parameters: TorchParameters, optimizers: Sequence[Optimizer]
    ) -> None:
        """Collective."""
        self._replica = replica
        self._ranks = ranks if replica.strategy.lockstep else replica.member.replica
        """Those that step together."""
        self._parameters, self._optimizers = parameters, optimizers
        self._lockstep, self._running = sums_gradients(replica.settings), False
        self._means = parameters.views(replica.member.arrays[GRADIENTS]) if self._lockstep else []
        with ranks.agreed():
            if replica.strategy.pull and any(group.get("lr") is None for group in param_groups(optimizers)):
                raise InputError(
                    "This rule scales its pull by the learning rate, and a parameter group has no lr.",
                    "Set one, or use another easgd_rule.",
                )

    def refuse_other_steps(self, *_: object) -> None:
        """A hook. Such a step would count twice, or let synchronous replicas drift apart."""
        if not self._running:
            raise InputError(
                "The optimizer was stepped outside the Replicas that wraps it.",
                "Call replicas.step() in its place, or replicas.close() first.",
            )

    def step(self, closure: Callable[[], Any] | None, scaler: Any) -> Figures:
        self._running = True
        with self._elastic_pull():
            try:
                return self._step_with_closure(closure) if closure else self._step(scaler)
            finally:
                self._running = False
                self._parameters.use_copies()

    def _step(self, scaler: Any) -> Figures:
        figures = self._prepare_gradients(scaler)
        for optimizer in self._optimizers:
            if scaler:
                scaler.step(optimizer)
            else:
                optimizer.step()
        return figures

    def _step_with_closure(self, closure: Callable[[], Any]) -> Figures:
        evaluations: list[Figures] = []

        def evaluate() -> Any:
            self._parameters.use_copies()
            self._parameters.write()
            loss = self._mean_loss(closure())
            evaluations.append({"loss": loss} | self._prepare_gradients())
            return loss

        self._parameters.use_masters()
        for optimizer in self._optimizers:
            optimizer.step(evaluate)
        return evaluations[0] if evaluations else {}

    def _prepare_gradients(self, scaler: Any = None) -> Figures:
        if self._lockstep:
            self._average_gradients()
        self._parameters.use_masters()
        if not (limit := self._replica.settings.max_grad_norm):
            return {}
        for optimizer in self._optimizers if scaler else ():
            scaler.unscale_(optimizer)
        return {"grad_norm": float(torch.nn.utils.clip_grad_norm_(self._parameters.tensors, limit))}

    def _average_gradients(self) -> None:
        """A missing gradient counts as zeros, and stays None only where it is None on every rank."""
        tensors, kinds = self._parameters.tensors, []
        for p, mean in zip(tensors, self._means, strict=True):
            gradient = None if p.grad is None else p.grad.detach()
            kinds.append(0 if gradient is None else gradient.sparse_dim() if gradient.is_sparse else _DENSE)
            if gradient is None:
                mean.zero_()
            elif gradient.is_sparse or not same_memory(gradient, mean):
                mean.copy_(gradient.to_dense())
        kinds = self._ranks.max(kinds)
        flat = self._replica.member.arrays[GRADIENTS]
        flat *= self._replica.sum_gradients()
        for p, mean, kind in zip(tensors, self._means, kinds, strict=True):
            if kind:
                gradient = mean.to(p.dtype)
                p.grad = gradient if kind == _DENSE else gradient.to_sparse(kind)

    def _mean_loss(self, loss: Any) -> Any:
        """Replicas that step together must take the same turns in a line search."""
        if not self._lockstep:
            return loss
        mine = math.nan if loss is None else torch.as_tensor(loss, dtype=torch.float64).item()
        mean = float(self._ranks.sum([mine])[0]) / self._ranks.size
        if isinstance(loss, Tensor):
            return torch.full_like(loss, mean)
        return None if loss is None else mean

    @contextmanager
    def _elastic_pull(self) -> Iterator[None]:
        """Adds lr * rho * (centre - weights), from the weights before the block's update."""
        replica, spans = self._replica, self._parameters.spans
        if (pull := replica.strategy.pull) is None:
            yield
            return
        distance = replica.centre()
        distance -= replica.weights
        yield
        rates = {p: float(group["lr"]) for group in param_groups(self._optimizers) for p in group["params"]}
        for p, span in spans.items():
            if p.requires_grad:
                replica.weights[span.slice] += rates.get(p, 0.0) * pull.rho * distance[span.slice]
