"""The tensors of published models that text does not pass through. Exports copy them from the original."""

import re
from collections.abc import Mapping
from typing import Any

from hpcopt.families import multimodal
from hpcopt.store.hf.source import ModelSource

_PREDICTION = "layers for multi-token prediction"
_PREDICTION_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_LAYER = re.compile(r"model\.layers\.(\d+)\.(self_attn\.[kv]_)?")


def may_have_untrained(config: Mapping[str, Any]) -> bool:
    return any(config.get(key) for key in (multimodal.MARK, *_PREDICTION_KEYS))


def untrained_part(name: str, source: ModelSource) -> str | None:
    """What a stored tensor belongs to, if the config explains it and no module reads it."""
    config, layers = source.config, source.spec.layers
    if multimodal.is_vision(name):
        return f"{'audio' if 'audio' in name else 'vision'} part" if multimodal.MARK in config else None
    if name.startswith("mtp."):
        return _PREDICTION if may_have_untrained(config) else None
    if match := _LAYER.match(multimodal.text_name(name)):
        extra = max((config[key] for key in _PREDICTION_KEYS[:2] if type(config.get(key)) is int), default=0)
        if layers <= int(match[1]) < layers + extra:
            return _PREDICTION
        if match[2] and config.get(multimodal.MARK) == "gemma4":
            borrows = int(match[1]) >= layers - (config.get("num_kv_shared_layers") or 0)
            return "keys and values of layers that share another's" if borrows else None
    return None
