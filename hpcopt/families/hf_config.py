"""Reads a Hugging Face config.json, and refuses by name whatever it would misread."""

import math
from collections.abc import Mapping
from typing import Any

from hpcopt.errors import InputError
from hpcopt.layout.spec import ModelSpec, Rope

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# What transformers assumes for an absent key.
_QWEN_DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}

_SUPPORTED = "hpcopt trains dense Llama, Mistral, Qwen2 and Qwen3 language models"
_REFUSED_WHEN_SET = {
    "quantization_config": "the weights are quantised; use the original model, with --method qlora for 4 bits",
    "num_local_experts": f"it is a mixture of experts, and {_SUPPORTED}",
    "num_experts": f"it is a mixture of experts, and {_SUPPORTED}",
    "mlp_bias": "biases in the MLP are not supported; use a model without them",
    "attention_dropout": "attention dropout is not supported; set it to 0",
    "rope_interleaved": "interleaved RoPE is not supported; use weights converted for transformers",
    "use_mrope": f"multimodal RoPE is not supported, and {_SUPPORTED}",
}


class _Fields:
    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin

    def refuse(self, problem: str) -> InputError:
        return InputError(f"Cannot use {self.origin}: {problem}.")

    def _positive(self, key: str, default: float | None, kinds: tuple[type, ...], wanted: str) -> Any:
        value = self.values.get(key)
        value = default if value is None else value
        if value is None:
            raise self.refuse(f"it has no {key}; add it, or use the model's original config.json")
        if type(value) not in kinds or not 0 < value < math.inf:
            raise self.refuse(f"{key} is {value!r}; it must be {wanted}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._positive(key, default, (int,), "a whole number above 0"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._positive(key, default, (int, float), "a number above 0"))

    def switch(self, key: str) -> bool:
        value = self.values.get(key)
        if value not in (None, True, False):
            raise self.refuse(f"{key} is {value!r}; it must be true or false")
        return bool(value)


def read_spec(config: Mapping[str, Any], origin: str) -> ModelSpec:
    family = _family(_Fields(config, origin))
    fields = _Fields(_DEFAULTS[family] | dict(config), origin)
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    head_dim = fields.count("head_dim", hidden // heads)
    vocab, layers = fields.count("vocab_size"), fields.count("num_hidden_layers")
    if heads % kv_heads:
        raise fields.refuse(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    if head_dim % 2:
        raise fields.refuse(f"head_dim is {head_dim}, and RoPE needs an even one")
    pad = config.get("pad_token_id")
    return ModelSpec(
        family=family,
        vocab=vocab,
        hidden=hidden,
        intermediate=fields.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=fields.count("max_position_embeddings"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        rope=_rope(fields),
        tied=fields.switch("tie_word_embeddings"),
        qkv_bias=family == "qwen2",
        qk_norm=family == "qwen3",
        windows=_windows(fields, family, layers),
        init_std=fields.number("initializer_range", 0.02),
        pad_token=pad % vocab if isinstance(pad, int) and -vocab <= pad < vocab else None,
    )


def _family(fields: _Fields) -> str:
    config = fields.values
    for key, reason in _REFUSED_WHEN_SET.items():
        if config.get(key):
            raise fields.refuse(f"it sets {key} (model_type {config.get('model_type')!r}): {reason}")
    family = config.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise fields.refuse(f"its model_type is {family!r}, and {_SUPPORTED}")
    named = config.get("architectures") or []
    for architecture in named if isinstance(named, list) else [named]:
        if str(architecture).lower() != ARCHITECTURES[family].lower():
            raise fields.refuse(f"it is a {architecture}; use the {ARCHITECTURES[family]} that it came from")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise fields.refuse(f"its hidden_act is {config['hidden_act']!r}; use a model with silu")
    if family in ("llama", "qwen3") and fields.switch("attention_bias"):
        raise fields.refuse("it sets attention_bias, which biases o_proj too; use a model without it")
    return family


def _rope(fields: _Fields) -> Rope:
    config = fields.values
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise fields.refuse("its rope_parameters must be one flat table, the same for every layer")
    rope = _Fields({**config, **{k: v for k, v in nested.items() if v is not None}}, fields.origin)
    if rope.number("partial_rotary_factor", 1.0) != 1.0:
        raise fields.refuse("it sets partial_rotary_factor; use a model that rotates whole heads")
    theta = rope.number("rope_theta", 10000.0)
    kind = nested.get("rope_type", nested.get("type", "default"))
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, kind, rope.number("factor"))
    if kind != "llama3":
        raise fields.refuse(f"its RoPE scaling is {kind!r}; use a model with default, linear or llama3 RoPE")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise fields.refuse("its high_freq_factor must be above its low_freq_factor")
    original = rope.count("original_max_position_embeddings", fields.count("max_position_embeddings"))
    return Rope(theta, kind, rope.number("factor"), low, high, original)


def _windows(fields: _Fields, family: str, layers: int) -> tuple[int, ...]:
    config = fields.values
    switched_on = family == "mistral" or (family != "llama" and fields.switch("use_sliding_window"))
    window = fields.count("sliding_window") if switched_on and config["sliding_window"] is not None else 0
    if family in ("llama", "mistral") and not config.get("layer_types"):
        return (window,) * layers
    kinds = config.get("layer_types")
    if kinds is None:
        first = fields.count("max_window_layers") if config["max_window_layers"] else 0
        return tuple(window if layer >= first else 0 for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise fields.refuse(f"its layer_types must list {layers} layers")
    for kind in kinds:
        if kind != "full_attention" and not (kind == "sliding_attention" and window):
            raise fields.refuse(
                f"its layer_types has {kind!r}; use full_attention, or sliding_attention with an active window"
            )
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
