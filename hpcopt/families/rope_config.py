"""RoPE as a config.json spells it, read as transformers 5 does."""

import math
from collections.abc import Mapping
from typing import Any

from hpcopt.families.config import Config
from hpcopt.model.layers.rope import Rope

_ORIGINAL = "original_max_position_embeddings"
_KINDS = ("full_attention", "sliding_attention")


def read_rope(config: Config, partial: bool = False, aliases: Mapping[str, str] = {}) -> Rope:
    """That of every layer. `partial` is whether the family honours partial_rotary_factor."""
    return _read(config, _table(config), partial, aliases)


def rope_values(config: Config) -> Config:
    """For the keys of its table that only one family knows."""
    return Config(_table(config), config.origin)


def with_default_rope(config: Config, table: Mapping[str, Any]) -> Config:
    is_given = config.values.get("rope_scaling") or config.values.get("rope_parameters") is not None
    return config if is_given else config.given(rope_parameters=table)


def _table(config: Config) -> dict[str, Any]:
    table = config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}
    if not isinstance(table, dict) or any(isinstance(value, dict) for value in table.values()):
        raise config.refuse("its rope_parameters must be one flat table, the same for every layer")
    # Of all the keys that may stand in both places, only this one counts more outside the table.
    outer = {_ORIGINAL: config.values[_ORIGINAL]} if config.values.get(_ORIGINAL) else {}
    return table | outer


def read_rope_pair(config: Config, sliding_theta: float) -> tuple[Rope, Rope]:
    """That of the layers that see all tokens, and of those with a window. rope_scaling is for the former."""
    tables, scaling = config.values.get("rope_parameters") or {}, config.values.get("rope_scaling") or {}
    if not isinstance(tables, dict) or not tables.keys() <= set(_KINDS):
        raise config.refuse(f"its rope_parameters must hold a table each for {' and '.join(_KINDS)}")
    full, sliding = (tables.get(kind) or {} for kind in _KINDS)
    if not all(isinstance(table, dict) for table in (full, sliding, scaling)):
        raise config.refuse("its rope_scaling, and each entry of its rope_parameters, must be a table")
    return _read(config, full | scaling), _read(config, {"rope_theta": sliding_theta} | sliding)


def _read(
    outer: Config, table: dict[str, Any], partial: bool = False, aliases: Mapping[str, str] = {}
) -> Rope:
    config = Config({**outer.values, **{k: v for k, v in table.items() if v is not None}}, outer.origin)
    rope = Rope(config.number("rope_theta", 10000.0), fraction=config.number("partial_rotary_factor", 1.0))
    kind = str(table.get("rope_type", table.get("type", "default")))
    if kind == "proportional":
        return rope._replace(kind=kind, factor=config.number("factor", 1.0))
    if rope.fraction != 1 and not partial:
        raise config.refuse(
            "it sets partial_rotary_factor, and this family turns whole heads; remove the key"
        )
    width = rope.width(config.head_dim)
    if rope.fraction != 1 and (width % 2 or not 0 < width <= config.head_dim):
        raise config.refuse(
            f"its partial_rotary_factor turns {width} of {config.head_dim} features; use an even part"
        )
    if (kind := aliases.get(kind, kind)) == "default":
        return rope
    if kind not in _SCALINGS:
        raise config.refuse(f"its RoPE scaling is {kind!r}; use default, {', '.join(_SCALINGS)}")
    return _SCALINGS[kind](config, rope._replace(kind=kind))


def _linear(config: Config, rope: Rope) -> Rope:
    return rope._replace(factor=config.number("factor"))


def _stretched(config: Config, rope: Rope) -> Rope:
    positions = config.count("max_position_embeddings")
    original = config.count(_ORIGINAL, positions)
    return rope._replace(factor=config.number("factor", positions / original), original_positions=original)


def _llama3(config: Config, rope: Rope) -> Rope:
    slow, fast = config.number("low_freq_factor"), config.number("high_freq_factor")
    if fast <= slow:
        raise config.refuse("its high_freq_factor must be above its low_freq_factor")
    return _stretched(config, rope)._replace(factor=config.number("factor"), slow_turns=slow, fast_turns=fast)


def _yarn(config: Config, rope: Rope) -> Rope:
    if rope.theta <= 1:
        raise config.refuse("YaRN needs a rope_theta above 1")
    rope, weights = _stretched(config, rope), (config.optional("mscale"), config.optional("mscale_all_dim"))
    above, below = (
        1 + 0.1 * w * math.log(max(1, rope.factor)) for w in (weights if all(weights) else (1, 0))
    )
    return rope._replace(
        slow_turns=config.optional("beta_slow") or 1.0,
        fast_turns=config.optional("beta_fast") or 32.0,
        amplitude=config.number("attention_factor", above / below),
        truncate="truncate" not in config.values or config.switch("truncate"),
    )


def _longrope(config: Config, rope: Rope) -> Rope:
    rope, count = _stretched(config, rope), rope.width(config.head_dim) // 2

    def factors(key: str) -> tuple[float, ...]:
        listed = config.values.get(key)
        if not isinstance(listed, list) or len(listed) != count:
            raise config.refuse(
                f"its {key} must list {count} numbers, one for each pair of features that turns"
            )
        return tuple(Config({key: value}, config.origin).number(key) for value in listed)

    amplitude = math.sqrt(1 + math.log(max(1, rope.factor), max(2, rope.original_positions)))
    return rope._replace(
        amplitude=config.number("attention_factor", amplitude),
        short_factors=factors("short_factor"),
        long_factors=factors("long_factor"),
    )


_SCALINGS = {"linear": _linear, "llama3": _llama3, "yarn": _yarn, "longrope": _longrope}
