"""Every setting of a run: all groups together. Each is a flag and a key of a run file."""

from collections.abc import Collection, Mapping
from typing import Any, Self

from hpcopt.config.groups.base import known
from hpcopt.config.groups.data import DataConfig
from hpcopt.config.groups.layout import LayoutConfig
from hpcopt.config.groups.model import ModelConfig
from hpcopt.config.groups.optimizer import OptimizerConfig
from hpcopt.config.groups.run import RunConfig
from hpcopt.config.groups.sampling import SamplingConfig
from hpcopt.config.groups.steps import StepsConfig
from hpcopt.config.groups.strategy import StrategyConfig
from hpcopt.config.option import Option, Origin
from hpcopt.errors import InputError


def with_zero_as_stage(values: Mapping[str, Any]) -> dict[str, Any]:
    """`zero` is a spelling of `zero_stage`, in run files and in the files of earlier releases."""
    values = dict(values)
    if (zero := values.pop("zero", None)) is not None:
        stage = values.setdefault("zero_stage", int(zero))
        if zero != bool(stage):
            raise InputError(
                f"zero is {str(zero).lower()}, which contradicts zero-stage {stage}.", "Drop zero."
            )
    return values


def with_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flags and files give lists, and settings must be hashable."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


class Settings(
    ModelConfig,
    DataConfig,
    SamplingConfig,
    StepsConfig,
    OptimizerConfig,
    LayoutConfig,
    StrategyConfig,
    RunConfig,
):
    @classmethod
    def of(cls, **flags: Any) -> Self:
        assert flags.keys() <= {*OPTIONS, "zero"}
        return cls().layered(Origin.FLAG, with_zero_as_stage(flags))

    @property
    def replicas(self) -> int:
        return known(self.facts.replicas)

    @property
    def computed_tokens(self) -> int:
        """The most of `sequence_tokens` that pass through the layers."""
        if not self.facts.shares_prompts:
            return self.sequence_tokens
        return self.seq_len + (self.num_generations - 1) * min(self.max_new_tokens, self.seq_len)

    @property
    def decodes(self) -> bool:
        return self.samples or bool(self.reward)

    def values(self, names: Collection[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS if name in names}

    def to_json(self) -> dict[str, Any]:
        values = {name: list(v) if isinstance(v, tuple) else v for name, v in self.values(OPTIONS).items()}
        rows = {"token_ids": list(self.token_rows)} if self.token_rows else {}
        return values | rows | {"given": sorted(self.given)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        values = with_tuples({name: v for name, v in with_zero_as_stage(stored).items() if name in OPTIONS})
        if values.get("keep_checkpoints") is None:  # Earlier releases kept all, unless they stored a number.
            values["keep_checkpoints"] = "all"
        named = {"zero_stage" if name == "zero" else name for name in stored["given"]}
        given = {name: value for name, value in values.items() if name in named}
        return (
            cls.of(**given)
            .layered(Origin.DEFAULT, values)
            .knowing(token_ids=tuple(stored.get("token_ids", ())))
        )


OPTIONS = {
    name: found
    for group in Settings.__bases__
    for name, found in vars(group).items()
    if isinstance(found, Option)
}
ADAPTER_SETTINGS = (*(name for name in OPTIONS if name.startswith("lora_")), "train_tokens")
"""What a full fine-tune has no use for."""
SWITCHES = tuple(name for name, found in OPTIONS.items() if found.searched and found.group == "layout")
SEARCHED = (*SWITCHES, *(name for name, found in OPTIONS.items() if found.searched and name not in SWITCHES))
