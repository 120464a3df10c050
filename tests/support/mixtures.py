"""Small mixtures of experts, with every special setting away from its neutral value."""

from tests.support.runs import small_config
from tests.support.specimens import GEMMA4, SPECIMENS, YARN

_ROUTER = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.3}
_SIGMOIDS = {
    "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "n_shared_experts": 2,
    "routed_scaling_factor": 1.7, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1,
}  # fmt: skip
_LATENT = {
    "num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 20, "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 10, "v_head_dim": 12, "rope_theta": 100.0, "head_dim": 6,
}  # fmt: skip

MIXTURES = {
    "mixtral": small_config(
        "mixtral", num_local_experts=5, intermediate_size=28, sliding_window=9, rope_theta=500.0, **_ROUTER
    ),
    # Under --pp 2 the first stage has no experts.
    "qwen3_moe": small_config(
        "qwen3_moe", num_experts=7, moe_intermediate_size=24, norm_topk_prob=True, num_hidden_layers=6,
        decoder_sparse_step=2, mlp_only_layers=[1], attention_bias=True, tie_word_embeddings=True,
        use_sliding_window=True, sliding_window=9, **_ROUTER | {"num_experts_per_tok": 3},
    ),
    "olmoe": small_config(
        "olmoe", num_experts=6, intermediate_size=24, hidden_size=64, clip_qkv=1.1, attention_bias=True,
        eos_token_id=2, **_ROUTER,
    ),
    "qwen3_5_moe": SPECIMENS["qwen3.5"] | _ROUTER | {
        "model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"],
        "num_experts": 8, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20,
        "pad_token_id": None,  # Its row of zeros would tie all experts.
    },
    "gpt_oss": small_config(
        "gpt_oss", num_local_experts=8, intermediate_size=24, sliding_window=9, swiglu_limit=0.6, rope_theta=100.0,
        rope_scaling=YARN | {"truncate": False}, **_ROUTER,
    ),
    "deepseek_v3": small_config(
        "deepseek_v3", q_lora_rank=56, rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        **_LATENT, **_SIGMOIDS
    ),
    "deepseek_v3, plain queries": small_config(
        "deepseek_v3", q_lora_rank=None, rope_interleave=False, norm_topk_prob=False, **_LATENT, **_SIGMOIDS
    ),
    "glm4_moe": small_config("glm4_moe", use_qk_norm=True, attention_bias=True, **_SIGMOIDS | {"topk_group": 3}),
    "gemma4": GEMMA4 | {
        "enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 12,
        "attention_k_eq_v": True, "num_global_key_value_heads": 1, "rms_norm_eps": 0.3,
    },
}  # fmt: skip
