"""Qwen3.5 with experts in every layer, beside a shared one that has a gate of its own."""

from dataclasses import replace

from hpcopt.families import qwen3_5_text
from hpcopt.families.config import Config
from hpcopt.families.mixture import read_mixture, shared_expert, softmax_experts, with_experts
from hpcopt.layout.spec import ModelSpec

ARCHITECTURE = "Qwen3_5MoeForCausalLM"
DEFAULTS = qwen3_5_text.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.001,
}


def read(config: Config) -> ModelSpec:
    width = config.count("shared_expert_intermediate_size")
    mixture = read_mixture(config, 256, config.count("moe_intermediate_size"), config.layers)
    shared = shared_expert("mlp.shared_expert", width, "mlp.shared_expert_gate")
    experts = softmax_experts(replace(mixture, adaptable=False), True, shared=shared)
    return with_experts(config, qwen3_5_text.read(config.given(intermediate_size=width)), experts)
