"""Gemma 3: Gemma 2 with norms on the heads instead of caps. Five layers in six have a window, and their own RoPE."""

from hpcopt.families import gemma2, llama
from hpcopt.families.config import Config
from hpcopt.families.rope_config import read_rope_pair
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.layers.qk_norms import HeadNorms

ARCHITECTURE = "Gemma3ForCausalLM"
DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "final_logit_softcapping": None,
    "attn_logit_softcapping": None,
}


def read(config: Config) -> ModelSpec:
    if config.optional("attn_logit_softcapping"):
        raise config.refuse("it sets attn_logit_softcapping, which transformers ignores here; set it to null")
    full, sliding = read_rope_pair(config, config.number("rope_local_base_freq", 1e4))
    norms = HeadNorms(llama.QK_NORMS, config.norm_eps, gain_offset=1.0)
    biased = config.switch("attention_bias")
    windows = config.windows_except_every(config.count("sliding_window_pattern", 6))
    attentions = (llama.attention(sliding if w else full, w, biased, qk_norms=norms) for w in windows)
    return gemma2.like_gemma(config, attentions)
