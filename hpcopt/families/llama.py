"""Llama: in each layer attention and then an MLP, each behind a norm."""

from collections.abc import Iterable

from hpcopt.families.config import Config
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.attention import Attention, HeadNorms
from hpcopt.model.layer import Layer
from hpcopt.model.mlp import Mlp
from hpcopt.model.norm import Norm

ARCHITECTURE = "LlamaForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048}
"""What transformers assumes for an absent key."""


def read(config: Config) -> ModelSpec:
    refuse_attention_bias(config)
    return like_llama(config, every_window(config, 0))


def like_llama(
    config: Config, windows: Iterable[int], qkv_bias: bool = False, head_norms: HeadNorms | None = None
) -> ModelSpec:
    qkv = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    mlp = Mlp(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
    first = Norm("input_layernorm", config.norm_eps)
    second = Norm("post_attention_layernorm", config.norm_eps)
    attentions = (Attention(qkv, "self_attn.o_proj", config.rope, w, qkv_bias, head_norms) for w in windows)
    stack = [Layer("model.layers", ((first, attention), (second, mlp))) for attention in attentions]
    return config.model("model.embed_tokens", stack, Norm("model.norm", config.norm_eps), "lm_head")


def every_window(config: Config, window: int) -> list[int]:
    return config.listed_windows(window) if config.values.get("layer_types") else [window] * config.layers


def refuse_attention_bias(config: Config) -> None:
    if config.switch("attention_bias"):
        raise config.refuse("it sets attention_bias, which biases o_proj too; use a model without it")
