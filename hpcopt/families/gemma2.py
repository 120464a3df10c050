"""Gemma 2: norms before and after each branch, GELU, soft caps, and a window on every other layer."""

from collections.abc import Iterable
from dataclasses import replace

from hpcopt.families import llama
from hpcopt.families.config import Config
from hpcopt.families.rope_config import read_rope
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.layers.attention import Attention
from hpcopt.model.layers.embedding import Embedding
from hpcopt.model.layers.head import Head
from hpcopt.model.layers.layer import Branch, Layer
from hpcopt.model.layers.norm import Norm

ARCHITECTURE = "Gemma2ForCausalLM"
DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "final_logit_softcapping": 30.0,
    "attn_logit_softcapping": 50.0,
}
_GELU = ("gelu_pytorch_tanh", "gelu_new")


def read(config: Config) -> ModelSpec:
    rope, biased = read_rope(config), config.switch("attention_bias")
    return like_gemma(config, (llama.attention(rope, w, biased) for w in config.windows_except_every(2)))


def has_gelu(config: Config) -> bool:
    if (activation := config.values["hidden_activation"]) not in (*_GELU, "silu"):
        raise config.refuse(f"its hidden_activation is {activation!r}; use {_GELU[0]} or silu")
    return activation in _GELU


def like_gemma(config: Config, attentions: Iterable[Attention]) -> ModelSpec:
    def norm(name: str) -> Norm:
        return Norm(name, config.norm_eps, gain_offset=1.0)

    mlp = llama.mlp(gelu=has_gelu(config))
    second = Branch(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm"))
    scale, cap = config.number("query_pre_attn_scalar") ** -0.5, config.optional("attn_logit_softcapping")
    scored = (replace(attention, score_scale=scale, score_cap=cap) for attention in attentions)
    firsts = (Branch(norm("input_layernorm"), a, norm("post_attention_layernorm")) for a in scored)
    return config.model(
        Embedding(llama.EMBEDDING, scale=config.count("hidden_size") ** 0.5),
        [Layer(llama.LAYERS, (first, second)) for first in firsts],
        Head(llama.HEAD, norm(llama.FINAL_NORM), logit_cap=config.optional("final_logit_softcapping")),
    )
