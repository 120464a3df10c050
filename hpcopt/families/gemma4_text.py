"""Gemma 4: larger heads where a layer sees all tokens, keys and values that later layers borrow, per-layer
embeddings, and experts beside the MLP. Each size has some of these.
"""

from dataclasses import replace
from typing import Any

from hpcopt.backend.ops import GELU_CUBIC, GELU_LINEAR, Gating, Glu
from hpcopt.families import gemma2, llama
from hpcopt.families.config import Config
from hpcopt.families.mixture import read_mixture
from hpcopt.families.rope_config import read_rope
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.layers.embedding import Embedding
from hpcopt.model.layers.head import Head
from hpcopt.model.layers.layer import Branch, Layer
from hpcopt.model.layers.norm import Norm
from hpcopt.model.layers.per_layer_inputs import PerLayerBranch, PerLayerEmbedding
from hpcopt.model.layers.qk_norms import HeadNorms
from hpcopt.model.layers.shared_attention import SharedAttention
from hpcopt.model.moe.normed_experts import NormedExperts
from hpcopt.model.moe.router import Router

ARCHITECTURE = "Gemma4ForCausalLM"
DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "final_logit_softcapping": None,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "top_k_experts": None,
}
_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_BY_LAYER = ("head_dim", "num_key_value_heads")


def read(config: Config) -> ModelSpec:
    def norm(name: str) -> Norm:
        return Norm(name, config.norm_eps)

    gelu, attentions = gemma2.has_gelu(config), _attentions(config)
    embedding, experts = _embedding(config, gelu), _experts(config, gelu)
    stack, joining = [], norm("post_feedforward_layernorm")
    for attention in attentions:
        is_wide = attention.projections == 1 and config.switch("use_double_wide_mlp")
        mlp = replace(llama.mlp(gelu=gelu), width=2 * config.count("intermediate_size") if is_wide else 0)
        branches = [
            Branch(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
            Branch(norm("pre_feedforward_layernorm"), mlp, norm(f"{joining.name}_1") if experts else joining),
        ]
        if experts:
            branches.append(Branch(None, experts, norm(f"{joining.name}_2"), joins=joining))
        if isinstance(embedding, PerLayerEmbedding):
            branches.append(Branch(None, embedding.branch, norm("post_per_layer_input_norm")))
        stack.append(Layer(llama.LAYERS, tuple(branches), "layer_scalar"))
    head = Head(llama.HEAD, norm(llama.FINAL_NORM), logit_cap=config.optional("final_logit_softcapping"))
    return replace(config.model(embedding, stack, head), mixture=experts.mixture if experts else None)


def _embedding(config: Config, gelu: bool) -> Embedding:
    scale = config.count("hidden_size") ** 0.5
    if not (width := config.whole("hidden_size_per_layer_input")):
        return Embedding(llama.EMBEDDING, scale)
    if (vocab := config.count("vocab_size_per_layer_input")) < config.count("vocab_size"):
        raise config.refuse(
            "its per-layer embeddings have fewer tokens than its vocab_size; use its own tokenizer"
        )
    branch = PerLayerBranch(config.layers, width, gelu)
    return PerLayerEmbedding(llama.EMBEDDING, scale, branch=branch, vocab=vocab, norm_eps=config.norm_eps)


def _experts(config: Config, gelu: bool) -> NormedExperts | None:
    if not config.switch("enable_moe_block"):
        return None
    sizes = config.count("num_experts"), config.count("moe_intermediate_size"), config.layers
    scale = config.count("hidden_size") ** -0.5
    router = Router("router.proj", Gating(True), logit_scale=scale, expert_scales="router.per_expert_scale")
    return NormedExperts(
        "experts", replace(read_mixture(config, *sizes, "top_k_experts"), adaptable=False), router,
        glu=Glu(GELU_LINEAR, cubic=GELU_CUBIC) if gelu else Glu(),
        gains=("router.scale", "pre_feedforward_layernorm_2.weight"), norm_eps=config.norm_eps,
    )  # fmt: skip


def _layer_config(config: Config, number: int, window: int) -> Config:
    """With that layer's heads and RoPE. Published configs have keys for the full layers, and newer ones a table."""
    ropes = config.values.get("rope_parameters") or _ROPES
    kind = "sliding_attention" if window else "full_attention"
    rope = ropes.get(kind) if isinstance(ropes, dict) else None
    if not isinstance(rope, dict):
        raise config.refuse(f"its rope_parameters must hold a table for {kind}")
    config, listed = config.given(rope_parameters=rope), config.values.get("per_layer_config")
    if listed is None:
        kv_heads = config.switch("attention_k_eq_v") and config.whole("num_global_key_value_heads")
        own = dict(zip(_BY_LAYER, (config.count("global_head_dim"), kv_heads), strict=True))
        return config if window else config.given(**{key: value for key, value in own.items() if value})
    tables = listed.values() if isinstance(listed, dict) else [None]
    if not all(isinstance(table, dict) and table.keys() <= set(_BY_LAYER) for table in tables):
        raise config.refuse(f"its per_layer_config may only give layers their {' and '.join(_BY_LAYER)}")
    found = (table for key, table in listed.items() if str(key).lstrip("0") == str(number).lstrip("0"))
    return config.given(**next(found, {}))


def _attentions(config: Config) -> list[SharedAttention]:
    if config.switch("attention_bias"):
        raise config.refuse("it sets attention_bias, which no Gemma 4 has; remove the key")
    windows = [*config.windows_except_every(6)[:-1], 0]
    own = config.layers - config.whole("num_kv_shared_layers")
    lenders = {window: number for number, window in enumerate(windows[: max(0, own)])}
    if lenders.keys() != set(windows):
        raise config.refuse(
            "its num_kv_shared_layers leaves a kind of layer with none to borrow from; lower it"
        )
    found: list[SharedAttention] = []
    for number, window in enumerate(windows):
        layer, norms = _layer_config(config, number, window), HeadNorms(llama.QK_NORMS, config.norm_eps)
        if layer.head_dim % 2:
            raise config.refuse(
                f"layer {number} has a head_dim of {layer.head_dim}, and RoPE needs an even one"
            )
        sizes: dict[str, Any] = {"head_dim": layer.head_dim, "kv_heads": layer.count("num_key_value_heads")}
        plain = llama.attention(read_rope(layer), window, qk_norms=norms, score_scale=1.0, **sizes)
        count = 1 if number >= own else 2 if config.switch("attention_k_eq_v") and not window else 3
        is_shared = number >= own or (number == lenders[window] and window in windows[own:])
        if number >= own and any(getattr(found[lenders[window]], key) != size for key, size in sizes.items()):
            raise config.refuse(
                f"layer {number} borrows keys from layer {lenders[window]}; give both the same heads"
            )
        fields: dict[str, Any] = vars(plain) | {"inputs": plain.inputs[:count]}
        found.append(SharedAttention(**fields, shares=f"keys within {window}" if is_shared else ""))
    return found
