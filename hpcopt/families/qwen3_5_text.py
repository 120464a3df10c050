"""Qwen3.5: three layers in four are Gated DeltaNet, and the others attention with a gate. Gains are 1 + weight."""

from hpcopt.families import llama
from hpcopt.families.config import Config
from hpcopt.families.rope_config import read_rope
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.layers.delta_net import DeltaNet
from hpcopt.model.layers.delta_rule import DeltaHeads
from hpcopt.model.layers.embedding import Embedding
from hpcopt.model.layers.gated_attention import GatedAttention
from hpcopt.model.layers.head import Head
from hpcopt.model.layers.layer import Branch, Layer
from hpcopt.model.layers.norm import Norm
from hpcopt.model.layers.qk_norms import HeadNorms

ARCHITECTURE = "Qwen3_5ForCausalLM"
DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_KINDS = ["linear_attention", "full_attention"]


def read(config: Config) -> ModelSpec:
    def norm(name: str) -> Norm:
        return Norm(name, config.norm_eps, gain_offset=1.0)

    norms = HeadNorms(llama.QK_NORMS, config.norm_eps, gain_offset=1.0)
    rope = read_rope(config, partial=True)
    full = llama.attention(rope, bias=config.switch("attention_bias"), qk_norms=norms)
    mixers = dict(zip(_KINDS, (_delta_net(config), GatedAttention(**vars(full))), strict=True))
    second = Branch(norm("post_attention_layernorm"), llama.mlp())
    stack = [
        Layer(llama.LAYERS, (Branch(norm("input_layernorm"), mixers[kind]), second))
        for kind in _kinds(config)
    ]
    return config.model(Embedding(llama.EMBEDDING), stack, Head(llama.HEAD, norm(llama.FINAL_NORM)))


def _delta_net(config: Config) -> DeltaNet:
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    heads = DeltaHeads(*(config.count(f"linear_{name}") for name in names))
    if heads.values % heads.keys:
        raise config.refuse(
            f"linear_num_key_heads ({heads.keys}) must divide linear_num_value_heads ({heads.values})"
        )
    return DeltaNet("linear_attn", heads, config.count("linear_conv_kernel_dim"), config.norm_eps)


def _kinds(config: Config) -> list[str]:
    period = config.count("full_attention_interval", 4)
    kinds = config.values.get("layer_types") or [_KINDS[(n + 1) % period == 0] for n in range(config.layers)]
    one_a_layer = isinstance(kinds, list) and len(kinds) == config.layers
    if not one_a_layer or any(kind not in _KINDS for kind in kinds):
        raise config.refuse(f"its layer_types must list {config.layers} of {' and '.join(_KINDS)}")
    if _KINDS[1] not in kinds:
        raise config.refuse(
            f"it has no layer of {_KINDS[1]}; lower full_attention_interval, or list one in layer_types"
        )
    return kinds
