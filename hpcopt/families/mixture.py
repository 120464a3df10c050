"""What the mixtures of experts share: a dense family's layers, with experts in place of the MLP."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, cast

from hpcopt.backend.ops import Gating
from hpcopt.families.config import MOST_PARAMETERS, Config
from hpcopt.layout.spec import ModelSpec, MoeSpec
from hpcopt.model.layers.layer import Layer
from hpcopt.model.moe.experts import Experts
from hpcopt.model.moe.router import Router
from hpcopt.model.moe.shared_expert import SharedExpert

COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
"""transformers takes one for another."""
_PICKS = "num_experts_per_tok"
_MOST_EXPERTS = 4096


def _expert_count(config: Config, default: int) -> int:
    counts = {key: config.count(key) for key in COUNT_KEYS if config.values.get(key) is not None}
    if len(set(counts.values())) > 1:
        raise config.refuse(f"its {' and '.join(counts)} differ; keep one")
    count = next(iter(counts.values()), default)
    if count > _MOST_EXPERTS:
        raise config.refuse(f"it has {count:,} experts in a layer; use at most {_MOST_EXPERTS:,}")
    return count


def read_mixture(
    config: Config, default_count: int, width: int, layers: int, picks_key: str = _PICKS
) -> MoeSpec:
    count, picks = _expert_count(config, default_count), config.count(picks_key)
    if picks > count:
        raise config.refuse(f"its {picks_key} ({picks}) is more than its {count} experts")
    return MoeSpec(count, picks, width, layers, config.optional("router_aux_loss_coef"))


def softmax_experts(mixture: MoeSpec, renormalise: bool, name: str = "mlp", **fields: Any) -> Experts:
    return Experts(f"{name}.experts", mixture, Router(f"{name}.gate", Gating(renormalise)), **fields)


def shared_expert(name: str, width: int, gate: str = "") -> SharedExpert:
    return SharedExpert((f"{name}.gate_proj", f"{name}.up_proj"), f"{name}.down_proj", width=width, gate=gate)


def with_experts(
    config: Config, dense: ModelSpec, experts: Experts, dense_layers: Collection[int] = ()
) -> ModelSpec:
    if not experts.mixture.expert_layers:
        return dense
    stack = (
        layer
        if n in dense_layers
        else replace(layer, branches=(layer.branches[0], replace(layer.branches[1], sublayer=experts)))
        for n, layer in enumerate(cast(tuple[Layer, ...], dense.stack))
    )
    spec = replace(dense, stack=tuple(stack), mixture=experts.mixture)
    if spec.parameters > MOST_PARAMETERS:
        raise config.refuse(f"it has {spec.parameters:,} parameters; use at most {MOST_PARAMETERS:,}")
    return spec
