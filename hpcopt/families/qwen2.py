"""Qwen2: Llama with biases on q, k and v, and windows on the later layers if it asks for them."""

from hpcopt.families.config import Config
from hpcopt.families.llama import like_llama
from hpcopt.layout.spec import ModelSpec

ARCHITECTURE = "Qwen2ForCausalLM"
DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def read(config: Config) -> ModelSpec:
    return like_llama(config, later_windows(config), qkv_bias=True)


def later_windows(config: Config) -> list[int]:
    window = config.window() if config.switch("use_sliding_window") else 0
    if config.values.get("layer_types") is not None:
        return config.listed_windows(window)
    first = config.whole("max_window_layers")
    return [window if layer >= first else 0 for layer in range(config.layers)]
