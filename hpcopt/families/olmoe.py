"""OLMoE: Llama's layers with experts, OLMo 2's norms across all heads, and a limit on q, k and v."""

from hpcopt.families.config import Config
from hpcopt.families.llama import like_llama
from hpcopt.families.mixture import read_mixture, softmax_experts, with_experts
from hpcopt.families.olmo2 import wide_norms
from hpcopt.layout.spec import ModelSpec

ARCHITECTURE = "OlmoeForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 1,
    "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.01,
}


def read(config: Config) -> ModelSpec:
    clip = 0.0 if config.values.get("clip_qkv") is None else config.number("clip_qkv")
    biased = config.switch("attention_bias")
    dense = like_llama(config, [0] * config.layers, bias=biased, qk_norms=wide_norms(config), clip=clip)
    mixture = read_mixture(config, 64, dense.intermediate, dense.layers)
    return with_experts(config, dense, softmax_experts(mixture, config.switch("norm_topk_prob")))
