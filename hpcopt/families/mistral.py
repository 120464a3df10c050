"""Mistral: Llama with a sliding window."""

from hpcopt.families.config import Config
from hpcopt.families.llama import every_window, like_llama
from hpcopt.layout.spec import ModelSpec

ARCHITECTURE = "MistralForCausalLM"
DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def read(config: Config) -> ModelSpec:
    return like_llama(config, every_window(config, config.window()))
