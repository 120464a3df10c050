"""Which objective the settings name."""

from hpcopt.config.groups.data import DataConfig
from hpcopt.model.objectives.base import Objective
from hpcopt.model.objectives.cross_entropy import CrossEntropy
from hpcopt.model.objectives.dpo import Dpo
from hpcopt.model.objectives.grpo import Grpo

OBJECTIVES: dict[str, type[Objective]] = {"sft": CrossEntropy, "dpo": Dpo, "grpo": Grpo}


def objective_of(settings: DataConfig) -> type[Objective]:
    return OBJECTIVES[settings.objective]
