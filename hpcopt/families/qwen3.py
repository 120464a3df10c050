"""Qwen3: Qwen2 with a norm on each query and key head instead of biases."""

from hpcopt.families import qwen2
from hpcopt.families.config import Config
from hpcopt.families.llama import like_llama, refuse_attention_bias
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.attention import HeadNorms

ARCHITECTURE = "Qwen3ForCausalLM"
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def read(config: Config) -> ModelSpec:
    refuse_attention_bias(config)
    norms = HeadNorms(("self_attn.q_norm", "self_attn.k_norm"), config.norm_eps)
    return like_llama(config, qwen2.later_windows(config), head_norms=norms)
