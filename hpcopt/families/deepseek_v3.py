"""DeepSeek-V3: latent attention, and after some dense layers sigmoid routers and a shared expert."""

import math
from dataclasses import replace

from hpcopt.backend.ops import Gating
from hpcopt.families import llama
from hpcopt.families.config import Config
from hpcopt.families.mixture import read_mixture, shared_expert, with_experts
from hpcopt.families.rope_config import read_rope, rope_values
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.layers.latent_attention import LatentAttention, LatentSizes
from hpcopt.model.moe.experts import Experts
from hpcopt.model.moe.router import Router

ARCHITECTURE = "DeepseekV3ForCausalLM"
DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "norm_topk_prob": True,
}
# The publisher's own code has other values of these, and transformers takes no notice of them.
_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def read(config: Config) -> ModelSpec:
    attention = _attention(config)
    stack = [llama.layer(config, attention, llama.mlp())] * config.layers
    return with_sigmoid_experts(config, llama.model(config.given(head_dim=attention.head_dim), stack), 256)


def _attention(config: Config) -> LatentAttention:
    ranks = config.whole("q_lora_rank"), config.count("kv_lora_rank")
    sizes = LatentSizes(*ranks, config.count("qk_rope_head_dim"), config.count("v_head_dim"))
    dim, heads = config.count("qk_nope_head_dim") + sizes.turning, config.count("num_attention_heads")
    if sizes.turning % 2 or sizes.value > dim:
        raise config.refuse(
            f"its qk_rope_head_dim must be even, and its v_head_dim at most a key's {dim} features"
        )
    if config.count("num_key_value_heads", heads) != heads or config.switch("attention_bias"):
        raise config.refuse(
            "latent attention has a KV head for each head and no attention_bias; correct those keys"
        )
    rope = read_rope(config.given(head_dim=sizes.turning))._replace(features=sizes.turning)
    gain = 1 + 0.1 * rope_values(config).optional("mscale_all_dim") * math.log(max(1, rope.factor))
    inputs = f"self_attn.{'q_a_proj' if sizes.queries else 'q_proj'}", "self_attn.kv_a_proj_with_mqa"
    scale, interleaved = gain**2 / dim**0.5, config.switch("rope_interleave")
    return LatentAttention(
        inputs,
        "self_attn.o_proj",
        rope,
        head_dim=dim,
        score_scale=scale,
        sizes=sizes,
        interleaved=interleaved,
    )


def with_sigmoid_experts(config: Config, dense: ModelSpec, default_count: int) -> ModelSpec:
    for key, value in _ASSUMED.items():
        if config.values.get(key, value) != value:
            raise config.refuse(f"its {key} is {config.values[key]!r}; use a model with {value!r}")
    without = range(min(config.whole("first_k_dense_replace"), dense.layers))
    width = config.count("moe_intermediate_size")
    mixture = replace(read_mixture(config, default_count, width, dense.layers - len(without)), sigmoid=True)
    groups, kept = config.count("n_group", 1), config.count("topk_group", 1)
    size = mixture.experts // groups
    if mixture.experts % groups or size < 2 or kept > groups or kept * size < mixture.top_k:
        raise config.refuse(
            f"its n_group ({groups}) must divide its {mixture.experts} experts into groups of two or more, "
            f"and topk_group ({kept}) of those must hold the {mixture.top_k} picks"
        )
    renormalise, scale = config.switch("norm_topk_prob"), config.number("routed_scaling_factor")
    gating = Gating(renormalise, True, scale, groups, kept)
    router = Router("mlp.gate", gating, "mlp.gate.e_score_correction_bias")
    shared = shared_expert("mlp.shared_experts", width * config.count("n_shared_experts"))
    return with_experts(config, dense, Experts("mlp.experts", mixture, router, shared=shared), without)
