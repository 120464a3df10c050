"""Mixtral: Mistral with experts, whose weights always sum to one for a token."""

from hpcopt.families.config import Config
from hpcopt.families.llama import like_llama
from hpcopt.families.mixture import read_mixture, softmax_experts, with_experts
from hpcopt.layout.spec import ModelSpec

ARCHITECTURE = "MixtralForCausalLM"
DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001,
}


def read(config: Config) -> ModelSpec:
    dense = like_llama(config, [config.window()] * config.layers)
    mixture = read_mixture(config, 8, dense.intermediate, dense.layers)
    experts = softmax_experts(mixture, True, "block_sparse_moe", projections=("w1", "w3", "w2"))
    return with_experts(config, dense, experts)
