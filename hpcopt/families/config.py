"""The values of a Hugging Face config.json, checked as a family reads them."""

import reprlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from hpcopt.errors import InputError
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.embedding import Embedding
from hpcopt.model.head import Head
from hpcopt.model.layer import Layer
from hpcopt.model.norm import Norm
from hpcopt.model.rope import Rope

LIMITS = {
    "num_hidden_layers": 1024,
    "num_attention_heads": 1024,
    "num_key_value_heads": 1024,
    "head_dim": 4096,
    "hidden_size": 2**17,
    "intermediate_size": 2**20,
    "vocab_size": 2**24,
}
_MOST_OF_OTHER_COUNTS = 2**31 - 1
_NUMBERS = (1e-30, 1e30)  # Well within fp32.
MOST_PARAMETERS = 10**13


class Config:
    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin

    def refuse(self, problem: str) -> InputError:
        return InputError(f"Cannot use {self.origin}: {problem}.")

    def _within(self, key: str, default: float | None, whole: bool, least: float, most: float) -> Any:
        value = self.values.get(key)
        value = default if value is None else value
        if value is None:
            raise self.refuse(f"it has no {key}; add it, or use the model's original config.json")
        if type(value) not in ((int,) if whole else (int, float)) or not least <= value <= most:
            kind = "whole number" if whole else "number"
            raise self.refuse(f"{key} is {reprlib.repr(value)}; it must be a {kind} from {least} to {most:,}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._within(key, default, True, 1, LIMITS.get(key, _MOST_OF_OTHER_COUNTS)))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._within(key, default, False, *_NUMBERS))

    def switch(self, key: str) -> bool:
        value = self.values.get(key)
        if value not in (None, True, False):
            raise self.refuse(f"{key} is {value!r}; it must be true or false")
        return bool(value)

    @cached_property
    def layers(self) -> int:
        return self.count("num_hidden_layers")

    @cached_property
    def norm_eps(self) -> float:
        return self.number("rms_norm_eps", 1e-6)

    @cached_property
    def rope(self) -> Rope:
        nested = self.values.get("rope_scaling") or self.values.get("rope_parameters") or {}
        if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
            raise self.refuse("its rope_parameters must be one flat table, the same for every layer")
        rope = Config({**self.values, **{k: v for k, v in nested.items() if v is not None}}, self.origin)
        if rope.number("partial_rotary_factor", 1.0) != 1.0:
            raise self.refuse("it sets partial_rotary_factor; use a model that rotates whole heads")
        theta = rope.number("rope_theta", 10000.0)
        kind = nested.get("rope_type", nested.get("type", "default"))
        if kind == "default":
            return Rope(theta)
        if kind == "linear":
            return Rope(theta, kind, rope.number("factor"))
        if kind != "llama3":
            raise self.refuse(
                f"its RoPE scaling is {kind!r}; use a model with default, linear or llama3 RoPE"
            )
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            raise self.refuse("its high_freq_factor must be above its low_freq_factor")
        original = rope.count("original_max_position_embeddings", self.count("max_position_embeddings"))
        return Rope(theta, kind, rope.number("factor"), low, high, original)

    def window(self) -> int:
        return 0 if self.values.get("sliding_window") is None else self.count("sliding_window")

    def listed_windows(self, window: int) -> list[int]:
        """For each layer, by `layer_types`."""
        kinds = self.values["layer_types"]
        if not isinstance(kinds, list) or len(kinds) != self.layers:
            raise self.refuse(f"its layer_types must list {self.layers} layers")
        for kind in kinds:
            if kind != "full_attention" and not (kind == "sliding_attention" and window):
                raise self.refuse(
                    f"its layer_types has {kind!r}; use full_attention, or sliding_attention with an active window"
                )
        return [window if kind == "sliding_attention" else 0 for kind in kinds]

    def model(self, embedding: str, stack: Sequence[Layer], norm: Norm, head: str) -> ModelSpec:
        """Adds the sizes, which all families spell alike. `embedding` and `head` name those matrices."""
        hidden, heads = self.count("hidden_size"), self.count("num_attention_heads")
        kv_heads, head_dim = self.count("num_key_value_heads", heads), self.count("head_dim", hidden // heads)
        if heads % kv_heads:
            raise self.refuse(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
        if head_dim % 2:
            raise self.refuse(f"head_dim is {head_dim}, and RoPE needs an even one")
        vocab, pad = self.count("vocab_size"), self.values.get("pad_token_id")
        tied = self.switch("tie_word_embeddings")
        spec = ModelSpec(
            family=self.values["model_type"],
            vocab=vocab,
            hidden=hidden,
            intermediate=self.count("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            max_positions=self.count("max_position_embeddings"),
            tied=tied,
            init_std=self.number("initializer_range", 0.02),
            pad_token=pad % vocab if isinstance(pad, int) and -vocab <= pad < vocab else None,
            embedding=Embedding(embedding),
            head=Head(embedding if tied else head, norm),
            stack=tuple(stack),
        )
        if spec.parameters > MOST_PARAMETERS:
            raise self.refuse(f"it has {spec.parameters:,} parameters; use at most {MOST_PARAMETERS:,}")
        return spec
