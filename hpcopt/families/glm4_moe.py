"""GLM-4.5: grouped-query attention that turns half of each head, and DeepSeek-V3's experts."""

from hpcopt.families import llama
from hpcopt.families.config import Config
from hpcopt.families.deepseek_v3 import with_sigmoid_experts
from hpcopt.families.qwen3 import head_norms
from hpcopt.families.rope_config import read_rope
from hpcopt.layout.spec import ModelSpec

ARCHITECTURE = "Glm4MoeForCausalLM"
DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "routed_scaling_factor": 1.0,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
}


def read(config: Config) -> ModelSpec:
    norms = head_norms(config) if config.switch("use_qk_norm") else None
    biased = config.switch("attention_bias")
    attention = llama.attention(read_rope(config, partial=True), qkv_bias=biased, qk_norms=norms)
    dense = llama.model(config, [llama.layer(config, attention, llama.mlp())] * config.layers)
    return with_sigmoid_experts(config, dense, 128)
