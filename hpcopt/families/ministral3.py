"""Ministral 3: Mistral with YaRN, whose queries grow with the logarithm of their position."""

from hpcopt.families import llama
from hpcopt.families.config import Config
from hpcopt.families.rope_config import read_rope, rope_values, with_default_rope
from hpcopt.layout.spec import ModelSpec

ARCHITECTURE = "Ministral3ForCausalLM"
DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 11,
}
_ORIGINAL, _GROWTH = "original_max_position_embeddings", "llama_4_scaling_beta"
_YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}


def read(config: Config) -> ModelSpec:
    config = with_default_rope(config, _YARN | {_ORIGINAL: 16384, _GROWTH: 0.1})
    rope, values = read_rope(config), rope_values(config)
    if growth := values.optional(_GROWTH):
        rope = rope._replace(growth=growth, original_positions=values.count(_ORIGINAL))
    layer = llama.layer(config, llama.attention(rope, config.window()), llama.mlp())
    return llama.model(config, [layer] * config.layers)
