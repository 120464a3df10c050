"""Qwen3-MoE: Qwen3 with experts in all layers or some. A window, if it is on, applies to every layer."""

from hpcopt.families.config import Config
from hpcopt.families.llama import like_llama
from hpcopt.families.mixture import read_mixture, softmax_experts, with_experts
from hpcopt.families.qwen3 import head_norms
from hpcopt.layout.spec import ModelSpec

ARCHITECTURE = "Qwen3MoeForCausalLM"
DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.001,
}


def read(config: Config) -> ModelSpec:
    window = config.window() if config.switch("use_sliding_window") else 0
    biased = config.switch("attention_bias")
    dense = like_llama(config, [window] * config.layers, bias=biased, qk_norms=head_norms(config))
    without = _dense_layers(config)
    mixture = read_mixture(config, 128, config.count("moe_intermediate_size"), dense.layers - len(without))
    return with_experts(config, dense, softmax_experts(mixture, config.switch("norm_topk_prob")), without)


def _dense_layers(config: Config) -> list[int]:
    listed, step = config.values.get("mlp_only_layers") or [], config.count("decoder_sparse_step", 1)
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        raise config.refuse("its mlp_only_layers must be a list of layer numbers")
    return [layer for layer in range(config.layers) if layer in listed or (layer + 1) % step]
