"""A small model of each dense family, with every setting of its own away from the neutral value."""

from tests.support.runs import small_config

YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 6,
    "beta_slow": 0.3,
}
# The tests' sequences lie on both sides of this length, and generation crosses it.
LONGROPE = {
    "original_max_position_embeddings": 20,
    "rope_scaling": {"type": "longrope", "short_factor": [1.1, 1.3, 2], "long_factor": [1.5, 4, 9.5]},
}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_GEMMA = {
    "attention_bias": True,
    "query_pre_attn_scalar": 3,
    "sliding_window": 9,
    "final_logit_softcapping": 2.0,
}
_MULTIPLIERS = {"embedding_multiplier": 5.0, "residual_multiplier": 0.6, "attention_multiplier": 0.7}


def _config(family, **changes):
    return small_config(family, **{"pad_token_id": 3, "eos_token_id": 2, "bos_token_id": 1} | changes)


GEMMA4 = _config(
    "gemma4_text",
    num_hidden_layers=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
    sliding_window=9,
    global_head_dim=16,
    rms_norm_eps=0.1,  # With 1e-6, transformers differs from itself by 1e-3 in five steps.
    hidden_size_per_layer_input=0,
    final_logit_softcapping=2.0,
    rope_parameters={
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 50.0},
    },
)
SPECIMENS = {
    "llama": _config("llama", rope_theta=100.0, rope_scaling=YARN | {"truncate": False}, **_BIASES),
    "gemma2": _config("gemma2", attn_logit_softcapping=1.5, **_GEMMA),
    "gemma3": _config(
        "gemma3_text",
        num_key_value_heads=1,
        sliding_window_pattern=2,
        rope_theta=300.0,
        rope_local_base_freq=20.0,
        rope_scaling={"rope_type": "linear", "factor": 3.0},
        **_GEMMA,
    ),
    "phi3": _config("phi3", hidden_size=64, sliding_window=25, partial_rotary_factor=0.75, **LONGROPE),
    "phi3, one KV head": _config("phi3", num_key_value_heads=1, tie_word_embeddings=True),
    "olmo2": _config("olmo2", attention_bias=True),
    "olmo3": _config(
        "olmo3",
        num_key_value_heads=1,
        sliding_window=9,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        rope_theta=200.0,
        rope_scaling=YARN | {"attention_factor": 1.3},
    ),
    # Without RoPE the keys' bias has no gradient, and so nothing to compare.
    "smollm3": _config(
        "smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=9, mlp_bias=True
    ),
    "qwen3.5": _config(
        "qwen3_5_text",
        full_attention_interval=2,
        attention_bias=True,
        partial_rotary_factor=0.5,
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        linear_key_head_dim=12,
        linear_value_head_dim=20,
        rms_norm_eps=1e-4,  # With less, or with narrower heads, transformers differs from itself by 3e-4 in five steps.
    ),
    "gemma4": GEMMA4
    | {
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 70,
    },
    "ministral3": _config(
        "ministral3",
        rope_parameters=YARN
        | {"rope_theta": 100.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3},
    ),
    "granite": _config("granite", logits_scaling=3.0, tie_word_embeddings=True, **_MULTIPLIERS, **_BIASES),
}
