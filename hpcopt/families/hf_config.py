"""Finds the family of a Hugging Face config.json, and refuses by name whatever it would misread."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from hpcopt import families
from hpcopt.families.config import Config
from hpcopt.families.mixture import COUNT_KEYS
from hpcopt.families.multimodal import text_part
from hpcopt.families.unsupported import missing_features
from hpcopt.layout.spec import ModelSpec

_ABOVE = ("hf_config", "presets")


def find_families() -> dict[str, ModuleType]:
    """A family is a file in this package, named by its `model_type`, like `llama.py`."""
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    modules = {name: import_module(f"{families.__name__}.{name}") for name in names if name not in _ABOVE}
    return {name: module for name, module in modules.items() if hasattr(module, "ARCHITECTURE")}


FAMILIES = find_families()
ARCHITECTURES: dict[str, str] = {name: family.ARCHITECTURE for name, family in FAMILIES.items()}

*_OTHERS, _LAST = (name.removesuffix("ForCausalLM") for name in ARCHITECTURES.values())
_SUPPORTED = f"hpcopt trains {', '.join(_OTHERS)} and {_LAST} language models"
_REFUSED_WHEN_SET = {
    "use_bidirectional_attention": "attention must be causal; use a model that predicts the next token",
    "rope_interleaved": "interleaved RoPE is not supported; use weights converted for transformers",
    "use_mrope": f"multimodal RoPE is not supported, and {_SUPPORTED}",
}
_TRAINING_NOISE = ("attention_dropout", "resid_pdrop", "router_jitter_noise")


def noise_left_out(values: Mapping[str, Any]) -> list[str]:
    """The keys that are set and not applied. They change no model's output outside training."""
    return [f"{key} {values[key]}" for key in _TRAINING_NOISE if values.get(key)]


def read_spec(values: Mapping[str, Any], origin: str) -> ModelSpec:
    values = text_part(values)
    family = _family(Config(values, origin))
    spec: ModelSpec = family.read(Config(family.DEFAULTS | values, origin))
    return spec


def _check_quantisation(config: Config) -> None:
    """What passes is widened as it is read."""
    if not (given := config.values.get("quantization_config")):
        return
    given = given if isinstance(given, dict) else {}
    method, form = given.get("quant_method"), given.get("format")
    is_plain_fp8 = form == "float-quantized" and not given.get("transform_config")
    if method not in ("fp8", "mxfp4") and not (method == "compressed-tensors" and is_plain_fp8):
        raise config.refuse(
            f"its quantization_config is of {method or 'an unknown method'}{f' ({form})' if form else ''}, and only "
            "FP8 and MXFP4 weights are read; use the original model, with --method qlora for 4 bits"
        )


def _family(config: Config) -> ModuleType:
    values, name = config.values, config.values.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        missing = ", ".join(missing_features(values))
        needs = f", which needs what is not implemented: {missing}." if missing else ", and"
        raise config.refuse(f"its model_type is {name!r}{needs} {_SUPPORTED}")
    for key, reason in _REFUSED_WHEN_SET.items():
        if values.get(key) not in (None, False, 0, "vision"):  # Gemma 4's images are no part of a text.
            raise config.refuse(f"it sets {key} (model_type {name!r}): {reason}")
    _check_quantisation(config)
    family, named = FAMILIES[name], values.get("architectures") or []
    for key in COUNT_KEYS:
        if values.get(key) and not family.DEFAULTS.keys() & {"num_experts_per_tok", "top_k_experts"}:
            raise config.refuse(
                f"it sets {key}, but a {name} is no mixture of experts; correct its model_type"
            )
    for architecture in named if isinstance(named, list) else [named]:
        # FSDP renames the class that it wraps, and some trainers save that name.
        if str(architecture).removeprefix("FSDP").lower() != family.ARCHITECTURE.lower():
            raise config.refuse(f"it is a {architecture}; use the {family.ARCHITECTURE} that it came from")
    has_silu = values.get("hidden_act", "silu") in ("silu", "swish")
    if not has_silu and "hidden_activation" not in family.DEFAULTS:
        raise config.refuse(f"its hidden_act is {values['hidden_act']!r}; use a model with silu")
    return family
