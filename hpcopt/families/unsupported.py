"""What known models need and hpcopt lacks, so that a refusal can name it."""

from collections.abc import Mapping
from typing import Any

_BY_KEY = {
    "mamba_d_state": "state-space layers",
    "index_topk": "sparse attention with an indexer",
    "attention_chunk_size": "chunked attention",
    "altup_num_inputs": "alternating updates",
    "conv_L_cache": "short convolutions in place of attention",
}


def missing_features(values: Mapping[str, Any]) -> list[str]:
    text = values.get("text_config")
    keys = {**values, **text} if isinstance(text, dict) else values
    return [feature for key, feature in _BY_KEY.items() if keys.get(key)]
