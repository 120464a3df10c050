"""The values of a Hugging Face config.json, checked as a family reads them."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from hpcopt.backend.ops.experts import MOST_GROUPS
from hpcopt.backend.ops.recurrent import MOST_TAPS
from hpcopt.errors import InputError
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.layers.embedding import Embedding
from hpcopt.model.layers.head import Head
from hpcopt.model.layers.layer import Layer
from hpcopt.model.layers.rope import Rope

LIMITS = {
    "num_hidden_layers": 1024,
    "num_attention_heads": 1024,
    "num_key_value_heads": 1024,
    "head_dim": 4096,
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 1024),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 512),
    "linear_conv_kernel_dim": MOST_TAPS,
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"), 2048),
    **dict.fromkeys(("q_lora_rank", "hidden_size_per_layer_input"), 2**14),
    "n_group": MOST_GROUPS,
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

    def whole(self, key: str) -> int:
        """A count, or 0 where there is none."""
        return self.count(key) if self.values.get(key) else 0

    def given(self, **values: Any) -> "Config":
        return Config({**self.values, **values}, self.origin)

    def optional(self, key: str) -> float:
        """A number, or 0 where there is none."""
        return self.number(key) if self.values.get(key) else 0.0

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
    def head_dim(self) -> int:
        return self.count("head_dim", self.count("hidden_size") // self.count("num_attention_heads"))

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

    def windows_except_every(self, period: int) -> list[int]:
        """Without `layer_types`, the last layer of each period sees all tokens."""
        if self.values.get("layer_types") is not None:
            return self.listed_windows(self.window())
        window = self.count("sliding_window")
        return [window if (layer + 1) % period else 0 for layer in range(self.layers)]

    def model(self, embedding: Embedding, stack: Sequence[Layer], head: Head) -> ModelSpec:
        """Adds the sizes, which all families spell alike, and ties the head if the config does."""
        hidden, heads = self.count("hidden_size"), self.count("num_attention_heads")
        usual, head_dim = self.count("num_key_value_heads", heads), self.head_dim
        counts = {attention.kv_heads or usual for layer in stack for attention in layer.attentions} or {usual}
        kv_heads, most_kv_heads = min(counts), max(counts)
        if heads % most_kv_heads:
            raise self.refuse(
                f"num_key_value_heads ({most_kv_heads}) must divide num_attention_heads ({heads})"
            )
        if len(counts) > 2 or most_kv_heads % kv_heads:
            raise self.refuse(
                f"its layers have {sorted(counts)} KV heads; use one number, and one multiple of it"
            )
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
            embedding=embedding,
            head=replace(head, name=embedding.name) if tied else head,
            stack=tuple(stack),
            short_positions=self._short_positions([a.rope for layer in stack for a in layer.attentions]),
            recurrent_heads=max(each.recurrent_heads for layer in stack for each in layer.sublayers),
            most_kv_heads=most_kv_heads if len(counts) > 1 else 0,
        )
        if spec.parameters > MOST_PARAMETERS:
            raise self.refuse(f"it has {spec.parameters:,} parameters; use at most {MOST_PARAMETERS:,}")
        return spec

    def _short_positions(self, ropes: Sequence[Rope | None]) -> int:
        lengths = {rope.original_positions for rope in ropes if rope and rope.kind == "longrope"}
        if len(lengths) > 1:
            raise self.refuse("its layers must agree on LongRoPE's original_max_position_embeddings")
        return max(lengths, default=0)
