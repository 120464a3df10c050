"""gpt-oss: sinks, a window on every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace

from hpcopt.backend.ops import Gating, Glu
from hpcopt.families.config import Config
from hpcopt.families.llama import like_llama
from hpcopt.families.mixture import read_mixture, with_experts
from hpcopt.families.rope_config import with_default_rope
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.moe.experts import Experts
from hpcopt.model.moe.router import Router

ARCHITECTURE = "GptOssForCausalLM"
DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_experts_per_tok": 4,
    "router_aux_loss_coef": 0.001,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read(config: Config) -> ModelSpec:
    config, biased = with_default_rope(config, _YARN), config.switch("attention_bias")
    dense = like_llama(config, config.windows_except_every(2), bias=biased, sinks="self_attn.sinks")
    mixture = replace(read_mixture(config, 128, dense.intermediate, dense.layers), biased=True)
    router = Router("mlp.router", Gating(renormalise=True), "mlp.router.bias")
    glu = Glu(config.number("swiglu_alpha"), config.number("swiglu_limit"), shift=1.0)
    return with_experts(config, dense, Experts("mlp.experts", mixture, router, glu=glu))
