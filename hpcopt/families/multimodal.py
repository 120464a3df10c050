"""The language model within a multimodal model. The rest of hpcopt sees it as a text model."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

MARK = "_text_part_of"
"""The key by which a text config remembers that its files are multimodal."""
NOTE = "only its language model is used; the vision part, and any for audio, is left alone"
PUBLISHED_PREFIX = "language_model."
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


class Wrapper(NamedTuple):
    architecture: str
    family: str
    """Of its language model."""
    tied: bool = True
    """Where the config does not say."""
    loads_as_text: bool = False
    """Whether `AutoModelForCausalLM` gives the language model alone, with a text model's names."""


WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text"),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral"),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text", False, True),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", False, True),
}

_TIED = "tie_word_embeddings"
_OUTER_KEYS = ("bos_token_id", "eos_token_id", "dtype", "torch_dtype", "quantization_config", _TIED)
_VISION = re.compile(r"(^|\.)(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\.")
# transformers has nested the language model in two ways.
_NESTING = re.compile(r"language_model\.(?=model\.|lm_head\.)|(?<=model\.)language_model\.")
_T = TypeVar("_T")


def text_part(values: Mapping[str, Any]) -> dict[str, Any]:
    """Any other config is returned as it is."""
    kind, text = str(values.get("model_type")), values.get("text_config") or {}
    if kind not in WRAPPERS or not isinstance(text, dict):
        return dict(values)
    wrapper, named = WRAPPERS[kind], values.get("architectures")
    return (
        {_TIED: wrapper.tied}
        | text
        | {key: values[key] for key in _OUTER_KEYS if values.get(key) is not None}
        | ({"final_logit_softcapping": None} if kind == "gemma3" else {})  # That class's own head has no cap.
        | {
            # Mistral's wrapper takes any language model.
            "model_type": (kind == "mistral3" and text.get("model_type")) or wrapper.family,
            "architectures": None if named == [wrapper.architecture] else named,
            MARK: kind,
        }
    )


def with_text_part(original: Mapping[str, Any], text: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `text_part`: the original config, with what training has changed of its language model."""
    before = text_part(original)
    changed = {key: value for key, value in text.items() if key not in before or value != before[key]}
    outer = {key: text[key] for key in _OUTER_KEYS if key in changed}
    inner = (original.get("text_config") or {}) | changed
    inner = {key: v for key, v in inner.items() if key not in ("architectures", "quantization_config")}
    return {**original, **outer, "architectures": [WRAPPERS[before[MARK]].architecture], "text_config": inner}


def is_vision(name: str) -> bool:
    """Or audio."""
    return bool(_VISION.search(name))


def marked_like(config: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    mark = {MARK: other[MARK]} if MARK in other else {}
    return {key: value for key, value in config.items() if key != MARK} | mark


def by_text_name(stored: Mapping[str, _T]) -> dict[str, _T]:
    """The language model's tensors, under a text model's names."""
    return {text_name(name): x for name, x in stored.items() if not is_vision(name)}


def text_name(name: str) -> str:
    return _NESTING.sub("", name, 1)


def nested_name(name: str) -> str:
    """The reverse, as transformers 5 names the modules in memory, which is how PEFT finds them."""
    return re.sub(r"^model\.", "model.language_model.", name)
