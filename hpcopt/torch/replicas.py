"""The public wrapper."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from hpcopt.api.calls import check_same_call
from hpcopt.api.keywords import AT_THE_START, OF_A_GROUP, as_keywords, changed, restored, with_defaults
from hpcopt.api.member import GRADIENTS, sums_gradients
from hpcopt.api.replica import DETAILS, Replica, check_ranks_agree, group_of, neighbours, reading_state
from hpcopt.backend.ops import Array
from hpcopt.comm.mpi import threads_may_call
from hpcopt.config.option import Origin, Resume
from hpcopt.config.settings import OPTIONS, Settings
from hpcopt.errors import InputError
from hpcopt.layout.buffers import FP64
from hpcopt.torch.buffers import Buffers
from hpcopt.torch.parameters import TorchParameters, param_groups
from hpcopt.torch.tensors import broadcast, digest, host_copy, is_plain, on_default_stream
from hpcopt.torch.update import Update

_KEYWORDS = AT_THE_START - OF_A_GROUP - {"optimizer"}
_STATE_VERSION = 1


def _listed_optimizers(model: Any, given: Any) -> list[Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    if not isinstance(model, Module):
        raise InputError(f"The model is of type {type(model).__name__}.", "Give a torch.nn.Module.")
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"The optimizer is of type {type(optimizer).__name__}.",
                "Give a torch.optim.Optimizer, or a list of them.",
            )
    return optimizers


def _peak_rate(group: Mapping[str, Any]) -> float:
    """A scheduler may have lowered `lr` already, for its warm-up."""
    return max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr"))


def _momentum(group: Mapping[str, Any]) -> float:
    return float(group["betas"][0] if "betas" in group else group.get("momentum") or 0)


class Replicas:
    """Trains one replica of `model` on each rank of `comm`. Call `step` in place of the optimizer's.

    `optimizer` is a torch optimizer or a list of them. `comm` is an mpi4py communicator, by default the
    world. The settings are the trainer's strategy flags, with underscores, `transport` and `max_grad_norm`.
    Making one is collective, and gives all ranks rank 0's parameters and buffers.
    """

    def __init__(
        self, model: Module, optimizer: Optimizer | Sequence[Optimizer], comm: Any = None, **settings: Any
    ) -> None:
        caller = group_of(comm)
        on_a_node = neighbours(caller)
        with caller.agreed():
            self._optimizers = _listed_optimizers(model, optimizer)
            self._parameters = TorchParameters(model, self._optimizers)
            given = changed(Settings.of(max_grad_norm=0.0), settings, _KEYWORDS)
        # The outer step's defaults suit the momentum that the optimizers have.
        groups = param_groups(self._optimizers)
        given = given.layered(Origin.FLAG, {"adam_beta1": max(caller.allgather(max(map(_momentum, groups))))})
        with caller.agreed():
            common = with_defaults(given, caller.size, on_a_node)
        common = restored(common, {"learning_rate": max(map(_peak_rate, groups))})
        self._buffers, self._device = Buffers(model), self._parameters.device
        self._sums = sums_gradients(common)
        others = self._parameters.frozen | {name: b for name, b in model.named_buffers() if is_plain(b)}
        check_ranks_agree(caller, self._shared_facts(common, others))
        self._at_centre = False
        self._hooks = ExitStack()
        with on_default_stream(self._device):
            flats = [GRADIENTS] * self._sums
            self._replica = Replica(
                "Replicas", self._parameters.spec, common, settings, caller, flats, self._parameters.fill
            )
            # A communicator of its own, since the strategy may have an exchange in flight on the member's.
            self._ranks = self._replica.member.world.split(0)
            try:
                self._update = Update(self._replica, self._ranks, self._parameters, self._optimizers)
            except InputError:
                self._free()
                raise
            self._parameters.attach(self._replica.weights)
            for tensor in others.values() if caller.size > 1 else ():
                broadcast(self._ranks, tensor)
            self._buffers.remember()
        self._add_hooks()
        self._replica.warn()

    def _group_sizes(self) -> list[list[int]]:
        return [[len(group["params"]) for group in each.param_groups] for each in self._optimizers]

    def _layout(self) -> dict[str, str]:
        kinds = ", ".join(type(each).__name__ for each in self._optimizers)
        return self._parameters.layout() | {"optimizer": f"{kinds} with groups of {self._group_sizes()}"}

    def _shared_facts(self, settings: Settings, others: Mapping[str, Tensor]) -> dict[str, Any]:
        facts: dict[str, Any] = as_keywords(settings, _KEYWORDS) | {"device type": self._device.type}
        facts |= self._parameters.layout()
        facts |= {f"tensor {name}": (str(tensor.dtype), tensor.shape) for name, tensor in others.items()}
        facts["list of tensors"] = (list(facts), self._buffers.names)
        # Under the other strategies, replicas may differ in their optimizers.
        if self._sums:
            states = digest([each.state_dict() for each in self._optimizers])
            facts["optimizer's settings or state"] = (self._layout(), states)
        return facts

    def _add_hooks(self) -> None:
        for optimizer in self._optimizers:
            with suppress(AttributeError):  # A wrapper around an optimizer may keep no hooks.
                self._hooks.enter_context(optimizer.register_step_pre_hook(self._update.refuse_other_steps))
        # Unlike a module's hooks, these neither break a compiled graph nor get copied with the model.
        # On a GPU they run in autograd's thread.
        strategy = self._replica.strategy
        serves = strategy.over_mpi(self._replica.settings)
        if serves and (self._device.type == "cpu" or threads_may_call()):
            for p in self._parameters.tensors:
                self._hooks.enter_context(
                    p.register_post_accumulate_grad_hook(lambda _: strategy.between_layers())
                )

    @property
    def steps(self) -> int:
        """How often this rank has called `step`."""
        return self._replica.steps

    def _problem(self, call: str) -> InputError | None:
        if self._at_centre:
            return InputError(
                f"{call}() was called while the model holds the centre.", "Leave that block first."
            )
        return self._parameters.problem()

    def _check_call(self, call: str, problem: InputError | None) -> None:
        when = "" if self._replica.strategy.one_sided else f" after {self.steps} steps"
        check_same_call(self._ranks, f"{call}(){when}", problem)

    @contextmanager
    def _flat_weights(self) -> Iterator[None]:
        """For a block that reads or changes them."""
        with on_default_stream(self._device):
            self._parameters.read()
            yield
            self._parameters.write()

    @contextmanager
    def _collective(self, call: str) -> Iterator[None]:
        self._replica.check_open()
        self._check_call(call, self._problem(call))
        with self._flat_weights():
            yield

    @contextmanager
    def _frozen_kept(self) -> Iterator[None]:
        """An exchange would go on moving a parameter that was frozen later, as by the outer momentum."""
        weights = self._replica.weights
        spans = self._parameters.frozen_since() if self._replica.strategy.centre else []
        kept = {span: weights[span.slice].copy() for span in spans}
        yield
        for span, values in kept.items():
            weights[span.slice] = values

    def _mean_of_frozen(self, out: Array) -> None:
        """Collective. The centre of a parameter that was frozen later is the ranks' mean, so it stands still too."""
        weights, backend = self._replica.weights, self._replica.member.backend
        for span in sorted(set().union(*self._ranks.allgather(self._parameters.frozen_since()))):
            total = self._ranks.sum(backend.to_host(weights[span.slice]).astype(FP64))
            out[span.slice] = backend.to_device((total / self._ranks.size).astype(out.dtype))

    def step(self, closure: Callable[[], Any] | None = None, *, scaler: Any = None) -> dict[str, Any]:
        """The optimizer's step, through a `GradScaler` if given, and an exchange if one is due. Returns figures."""
        replica = self._replica
        replica.check_open()
        problem = self._problem("step")
        if closure is not None and (scaler is not None or not callable(closure)):
            problem = InputError(
                "step() cannot use these arguments.", "Give a function, or scaler=, or neither."
            )
        meets = replica.strategy.next_sync_point(self.steps) == self.steps + 1
        meets &= not replica.settings.overlap or (self.steps + 1) % replica.settings.sync_every == 0
        # A check would make the ranks wait for each other, which is what an overlapped exchange avoids.
        if replica.settings.overlap:
            if problem:
                raise problem
            if meets and self._buffers.names:
                self._check_call("step", None)
        elif meets or problem:
            self._check_call("step", problem)
        with self._flat_weights():
            figures = self._update.step(closure, scaler)
            if meets:
                self._buffers.average(self._ranks, self._device)
            with self._frozen_kept():
                return figures | replica.end_step()

    def average(self) -> None:
        """Collective. Makes every replica and the centre the same average of all replicas, buffers too."""
        with self._collective("average"):
            with self._frozen_kept():
                self._replica.average()
            self._mean_of_frozen(self._replica.weights)
            self._buffers.average(self._ranks, self._device)

    @contextmanager
    def centre(self) -> Iterator[None]:
        """Collective. Within the block the model holds the centre, and the replicas' mean buffers."""
        with self._collective("centre"):
            with self._frozen_kept():
                self._replica.settle()
            self._buffers.average(self._ranks, self._device)
            centre = self._replica.centre()
            self._mean_of_frozen(centre)
        self._at_centre = True
        try:
            with self._parameters.holding(centre):
                yield
        finally:
            self._at_centre = False

    def statistics(self) -> dict[str, Any]:
        """Collective. Under async, the staleness and each replica's steps, pushes and dropped pushes."""
        with self._collective("statistics"):
            return self._replica.strategy.totals()

    def state_dict(self) -> dict[str, Any]:
        """Collective. This rank's model, optimizer state and centre, ready for `torch.save`."""
        replica = self._replica
        with self._collective("state_dict"):
            with self._frozen_kept():
                replica.settle()
            details = {"settings": as_keywords(replica.settings, _KEYWORDS - {"transport"})}
            flats = replica.state(_STATE_VERSION, self._layout(), details)
            return {
                DETAILS: str(flats.pop(DETAILS)),
                "flats": {name: torch.from_numpy(flat) for name, flat in flats.items()},
                "optimizers": host_copy([each.state_dict() for each in self._optimizers]),
                "buffers": host_copy(self._buffers.now()),
                "agreed_buffers": host_copy(self._buffers.agreed),
                "frozen": {name: p.detach() for name, p in self._parameters.frozen.items()},
            }

    def _read_state(self, state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        with reading_state():
            then, now = json.loads(state[DETAILS])["shapes"], self._layout()
            for kind, tensors in self._other_tensors(state).items():
                then |= {f"tensor {name}": str(list(t.shape)) for name, t in state[kind].items()}
                now |= {f"tensor {name}": str(list(t.shape)) for name, t in tensors.items()}
            for name in (name for name in (*now, *then) if then.get(name) != now.get(name)):
                raise InputError(
                    f"The state differs in its {name}: {then.get(name)} there, and {now.get(name)} here.",
                    "Make the model and the optimizer the way that the saved ones were made.",
                )
            saved = [each["param_groups"] for each in state["optimizers"] if "state" in each]
            sizes = [[len(group["params"]) for group in groups] for groups in saved]
            if sizes != self._group_sizes() or list(state["agreed_buffers"]) != self._buffers.names:
                raise ValueError("optimizers or buffers are missing")
            flats = {name: flat.cpu().numpy() for name, flat in state["flats"].items()}
            return self._replica.read_state(flats | {DETAILS: state[DETAILS]}, {"version": _STATE_VERSION})

    def _other_tensors(self, state: Mapping[str, Any]) -> dict[str, dict[str, Tensor]]:
        """By their key in a state, which may leave the frozen ones out."""
        frozen = {"frozen": self._parameters.frozen} if "frozen" in state else {}
        return {"buffers": self._buffers.now()} | frozen

    def _loaded_settings(self, details: Mapping[str, Any]) -> Settings:
        """The saved ones, but for those that the user gave, and async's weights for another number of replicas."""
        replica = self._replica
        kept = set(replica.given)
        if replica.strategy.one_sided and len(details["statistics"]["replicas"]) != replica.member.peers.size:
            kept |= {name for name, option in OPTIONS.items() if option.resume is Resume.BY_REPLICAS}
        saved = {name: value for name, value in details["settings"].items() if name not in kept}
        return restored(replica.settings, saved)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Collective. Restores all that `state_dict` returned. If it fails, it does so everywhere, harmlessly."""
        replica = self._replica
        replica.check_open()
        # The ranks may have taken different numbers of steps, which loading mends.
        check_same_call(self._ranks, "load_state_dict()", self._problem("load_state_dict"))
        with self._ranks.agreed():
            details, flats = self._read_state(state)
        replica.check_states_agree(details, flats)
        if replica.strategy.lockstep:
            check_ranks_agree(self._ranks, {"saved optimizer": digest(state["optimizers"])})
        with self._flat_weights():
            replica.load_state(details, flats, self._loaded_settings(details))
            self._parameters.use_masters()
            try:
                for optimizer, saved in zip(self._optimizers, host_copy(state["optimizers"]), strict=True):
                    optimizer.load_state_dict(saved)
            finally:
                self._parameters.use_copies()
            for kind, tensors in self._other_tensors(state).items():
                for name, tensor in tensors.items():
                    if not torch.equal(tensor.cpu(), state[kind][name].cpu()):
                        tensor.detach().copy_(state[kind][name])
            self._buffers.agreed = {
                name: state["agreed_buffers"][name].to(buffer.device, copy=True)
                for name, buffer in self._buffers.now().items()
            }

    def close(self) -> None:
        """Collective. Frees what MPI and NCCL hold. The model and the optimizer then work alone again."""
        if not self._replica.closed:
            check_same_call(self._ranks, "close()")
            self._hooks.close()
            with on_default_stream(self._device):
                self._free()
            self._parameters.release()

    def _free(self) -> None:
        self._replica.close()
        self._ranks.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error the other ranks may never arrive, and waiting for them would hide it.
        if kind is None:
            self.close()
        else:
            self._hooks.close()
