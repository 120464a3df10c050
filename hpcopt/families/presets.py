"""Shapes that can be named without a download."""

from math import log
from typing import Any

from hpcopt.config.groups.model import TINY
from hpcopt.errors import InputError
from hpcopt.families.hf_config import ARCHITECTURES, read_spec

BYTE_VOCAB = 257
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"


def _config(family: str, sizes: tuple[int, ...], positions: int, theta: float, **rest: Any) -> dict[str, Any]:
    finer = family.startswith(("qwen", "gemma", "deepseek", "olmo2", "olmo3", "smollm3"))
    return {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        **dict(zip(_SIZES.split(), sizes, strict=True)),
        "max_position_embeddings": positions,
        "rope_theta": theta,
        "rms_norm_eps": 1e-6 if finer else 1e-5,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    } | rest


def _llama3(hidden: int, inner: int, layers: int, heads: int, small: bool = False) -> dict[str, Any]:
    scaling = {
        "rope_type": "llama3",
        "factor": 32.0 if small else 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    sizes = (128256, hidden, inner, layers, heads, 8)
    return _config("llama", sizes, 131072, 5e5, rope_scaling=scaling, tie_word_embeddings=small)


def _gemma(version: int, sizes: tuple[int, ...], positions: int, window: int, **rest: Any) -> dict[str, Any]:
    family, theta = ("gemma2", 1e4) if version == 2 else (f"gemma{version}_text", 1e6)
    config = _config(family, sizes, positions, theta, sliding_window=window, tie_word_embeddings=True, **rest)
    return {key: value for key, value in config.items() if key != "hidden_act"}


def _olmo3(hidden: int, inner: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
    sizes = (100278, hidden, inner, layers, heads, kv_heads)
    return _config("olmo3", sizes, 65536, 5e5, rope_scaling=yarn, **_OLMO_PAD)


def _granite(hidden: int, inner: int, logits_scaling: float) -> dict[str, Any]:
    multipliers = {
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 32 / hidden,
    }
    config = _config("granite", (49159, hidden, inner, 40, 32, 8), 131072, 1e7, tie_word_embeddings=True)
    return config | multipliers | {"logits_scaling": logits_scaling}


def _mixtral(
    hidden: int, inner: int, layers: int, heads: int, positions: int, weight: float
) -> dict[str, Any]:
    router = {"num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": weight}
    return _config("mixtral", (32000, hidden, inner, layers, heads, 8), positions, 1e6, **router)


def _qwen3_moe(hidden: int, width: int, layers: int, heads: int) -> dict[str, Any]:
    router = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
    sizes = (151936, hidden, 8 * width, layers, heads, 4)
    return _config("qwen3_moe", sizes, 40960, 1e6, head_dim=128, moe_intermediate_size=width, **router)


def _qwen3_5(
    hidden: int, inner: int, layers: int, heads: int, kv_heads: int, value_heads: int, **rest: Any
) -> dict[str, Any]:
    family = "qwen3_5_moe_text" if "num_experts" in rest else "qwen3_5_text"
    sizes = (248320, hidden, inner, layers, heads, kv_heads)
    return _config(family, sizes, 262144, 1e7, linear_num_value_heads=value_heads, **rest)


def _gpt_oss(layers: int, experts: int) -> dict[str, Any]:
    sizes = (201088, 2880, 2880, layers, 64, 8)
    return _config("gpt_oss", sizes, 131072, 1.5e5, num_local_experts=experts, pad_token_id=199999)


def _glm(hidden: int, inner: int, layers: int, **rest: Any) -> dict[str, Any]:
    sizes = (151552, hidden, inner, layers, 96, 8)
    return _config("glm4_moe", sizes, 131072, 1e6, head_dim=128, attention_bias=True, **rest)


def _gemma4(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, **rest: Any) -> dict[str, Any]:
    """The small ones have per-layer embeddings, and borrow keys."""
    is_small = "num_kv_shared_layers" in rest
    if not is_small:
        rest |= {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": kv_heads // 4,
        }
    sizes = (262144, hidden, inner, layers, heads, kv_heads)
    reach = (131072, 512) if is_small else (262144, 1024)
    return _gemma(4, sizes, *reach, final_logit_softcapping=30.0, **rest)


def _ministral3(hidden: int, inner: int, layers: int, **rest: Any) -> dict[str, Any]:
    return _config("ministral3", (131072, hidden, inner, layers, 32, 8), 262144, 1e6, **rest)


_DEEPSEEK_YARN = {
    "type": "yarn",
    "factor": 40,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_LINEAR: dict[str, Any] = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_OLMO_PAD: dict[str, Any] = {"pad_token_id": 100277}
_TIED: dict[str, Any] = {"tie_word_embeddings": True}

PRESETS: dict[str, dict[str, Any]] = {
    TINY: _config("llama", (BYTE_VOCAB, 128, 384, 4, 8, 4), 8192, 1e4, bos_token_id=256, eos_token_id=256),
    "smollm2-135m": _config("llama", (49152, 576, 1536, 30, 9, 3), 8192, 1e5, **_TIED),
    "smollm2-360m": _config("llama", (49152, 960, 2560, 32, 15, 5), 8192, 1e5, **_TIED),
    "smollm2-1.7b": _config("llama", (49152, 2048, 8192, 24, 32, 32), 8192, 1.3e5, **_TIED),
    "llama-2-7b": _config("llama", (32000, 4096, 11008, 32, 32, 32), 4096, 1e4),
    "llama-2-13b": _config("llama", (32000, 5120, 13824, 40, 40, 40), 4096, 1e4),
    "llama-2-70b": _config("llama", (32000, 8192, 28672, 80, 64, 8), 4096, 1e4),
    "llama-3.2-1b": _llama3(2048, 8192, 16, 32, small=True),
    "llama-3.2-3b": _llama3(3072, 8192, 28, 24, small=True),
    "llama-3.1-8b": _llama3(4096, 14336, 32, 32),
    "llama-3.1-70b": _llama3(8192, 28672, 80, 64),
    "llama-3.1-405b": _llama3(16384, 53248, 126, 128),
    "mistral-7b": _config("mistral", (32000, 4096, 14336, 32, 32, 8), 32768, 1e4, sliding_window=4096),
    "gemma-2-2b": _gemma(2, (256000, 2304, 9216, 26, 8, 4), 8192, 4096),
    "gemma-2-9b": _gemma(2, (256000, 3584, 14336, 42, 16, 8), 8192, 4096),
    "gemma-2-27b": _gemma(
        2, (256000, 4608, 36864, 46, 32, 16), 8192, 4096, head_dim=128, query_pre_attn_scalar=144
    ),
    "gemma-3-270m": _gemma(3, (262144, 640, 2048, 18, 4, 1), 32768, 512),
    "gemma-3-1b": _gemma(3, (262144, 1152, 6912, 26, 4, 1), 32768, 512),
    "gemma-3-4b": _gemma(3, (262208, 2560, 10240, 34, 8, 4), 131072, 1024, **_LINEAR),
    "gemma-3-12b": _gemma(3, (262208, 3840, 15360, 48, 16, 8), 131072, 1024, **_LINEAR),
    "gemma-3-27b": _gemma(
        3, (262208, 5376, 21504, 62, 32, 16), 131072, 1024, head_dim=128, query_pre_attn_scalar=168, **_LINEAR
    ),
    "phi-3-mini": _config("phi3", (32064, 3072, 8192, 32, 32, 32), 4096, 1e4, sliding_window=2047),
    # Without its LongRoPE factors, which change neither size nor time.
    "phi-4-mini": _config(
        "phi3",
        (200064, 3072, 8192, 32, 24, 8),
        131072,
        1e4,
        partial_rotary_factor=0.75,
        pad_token_id=199999,
        **_TIED,
    ),
    "phi-4": _config("phi3", (100352, 5120, 17920, 40, 40, 10), 16384, 2.5e5, pad_token_id=100349),
    "olmo-2-1b": _config("olmo2", (100352, 2048, 8192, 16, 16, 16), 4096, 5e5, **_OLMO_PAD),
    "olmo-2-7b": _config("olmo2", (100352, 4096, 11008, 32, 32, 32), 4096, 5e5, **_OLMO_PAD),
    "olmo-2-13b": _config("olmo2", (100352, 5120, 13824, 40, 40, 40), 4096, 5e5, **_OLMO_PAD),
    "olmo-2-32b": _config("olmo2", (100352, 5120, 27648, 64, 40, 8), 4096, 5e5, **_OLMO_PAD),
    "olmo-3-7b": _olmo3(4096, 11008, 32, 32, 32),
    "olmo-3-32b": _olmo3(5120, 27648, 64, 40, 8),
    "smollm3-3b": _config("smollm3", (128256, 2048, 11008, 36, 16, 4), 65536, 5e6, **_TIED),
    "granite-3.3-2b": _granite(2048, 8192, 8.0),
    "granite-3.3-8b": _granite(4096, 12800, 16.0),
    "qwen2.5-0.5b": _config("qwen2", (151936, 896, 4864, 24, 14, 2), 32768, 1e6, **_TIED),
    "qwen2.5-1.5b": _config("qwen2", (151936, 1536, 8960, 28, 12, 2), 131072, 1e6, **_TIED),
    "qwen2.5-7b": _config("qwen2", (152064, 3584, 18944, 28, 28, 4), 131072, 1e6),
    "qwen2.5-72b": _config("qwen2", (152064, 8192, 29568, 80, 64, 8), 131072, 1e6),
    "qwen3-0.6b": _config("qwen3", (151936, 1024, 3072, 28, 16, 8), 40960, 1e6, head_dim=128, **_TIED),
    "qwen3-4b": _config("qwen3", (151936, 2560, 9728, 36, 32, 8), 40960, 1e6, head_dim=128, **_TIED),
    "qwen3-8b": _config("qwen3", (151936, 4096, 12288, 36, 32, 8), 40960, 1e6, head_dim=128),
    "qwen3-32b": _config("qwen3", (151936, 5120, 25600, 64, 64, 8), 40960, 1e6, head_dim=128),
    "mixtral-8x7b": _mixtral(4096, 14336, 32, 32, 32768, 0.02),
    "mixtral-8x22b": _mixtral(6144, 16384, 56, 48, 65536, 0.001),
    "qwen3-30b-a3b": _qwen3_moe(2048, 768, 48, 32),
    "qwen3-235b-a22b": _qwen3_moe(4096, 1536, 94, 64),
    "olmoe-1b-7b": _config("olmoe", (50304, 2048, 1024, 16, 16, 16), 4096, 1e4, num_experts=64),
    "qwen3.5-0.8b": _qwen3_5(1024, 3584, 24, 8, 2, 16, **_TIED),
    "qwen3.5-4b": _qwen3_5(2560, 9216, 32, 16, 4, 32, **_TIED),
    "qwen3.5-9b": _qwen3_5(4096, 12288, 32, 16, 4, 32),
    "qwen3.5-27b": _qwen3_5(5120, 17408, 64, 24, 4, 48),
    "qwen3.5-35b-a3b": _qwen3_5(2048, 512, 40, 16, 2, 32, num_experts=256),
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "deepseek-v3": _config(
        "deepseek_v3", (129280, 7168, 18432, 61, 128, 128), 163840, 1e4, rope_scaling=_DEEPSEEK_YARN
    ),
    "glm-4.5-air": _glm(4096, 10944, 46),
    "glm-4.5": _glm(
        5120,
        12288,
        92,
        n_routed_experts=160,
        moe_intermediate_size=1536,
        first_k_dense_replace=3,
        routed_scaling_factor=2.5,
        use_qk_norm=True,
    ),
    "gemma-4-e2b": _gemma4(
        1536,
        6144,
        35,
        8,
        1,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
    ),
    "gemma-4-e4b": _gemma4(2560, 10240, 42, 8, 2, num_kv_shared_layers=18),
    "gemma-4-31b": _gemma4(5376, 21504, 60, 32, 16),
    "gemma-4-26b-a4b": _gemma4(
        2816,
        2112,
        30,
        16,
        8,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "ministral-3-3b": _ministral3(3072, 9216, 26, **_TIED),
    "ministral-3-8b": _ministral3(4096, 14336, 34),
    "ministral-3-14b": _ministral3(5120, 16384, 40),
}

_TYPICAL = ("smollm2-135m", "llama-3.2-1b", "llama-3.2-3b", "llama-3.1-8b", "llama-3.1-70b", "llama-3.1-405b")
_TYPICAL_SIZES = range(50_000_000, 2_000_000_000_001)


def typical_config(parameters: int) -> dict[str, Any]:
    """The nearest of a few common shapes, with its layers and then its MLP's width changed to give that size."""
    if parameters not in _TYPICAL_SIZES:
        raise InputError(
            f"--parameters {parameters:,} has no typical shape. Give 50M to 2T with its letter, or use --model."
        )
    specs = {name: read_spec(PRESETS[name], name) for name in _TYPICAL}
    name = min(specs, key=lambda name: abs(log(specs[name].parameters / parameters)))
    spec = specs[name]
    in_layers = parameters - spec.parameters + spec.stack_parameters
    each = spec.stack_parameters // spec.layers
    layers = max(1, round(in_layers / each))
    wider = (in_layers / layers - each) / (3 * spec.hidden)
    # In steps that every tensor-parallel size of the shape divides.
    step = 8 * spec.kv_heads
    inner = spec.intermediate + step * round(wider / step)
    return PRESETS[name] | {"num_hidden_layers": layers, "intermediate_size": inner}
