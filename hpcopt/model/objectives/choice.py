"""Which objective the settings name."""

from hpcopt.config.groups.data import DataConfig
from hpcopt.model.objectives.base import Objective
from hpcopt.model.objectives.cross_entropy import CrossEntropy
from hpcopt.model.objectives.distill import Distill, OnPolicyDistill
from hpcopt.model.objectives.dpo import Dpo
from hpcopt.model.objectives.grpo import Grpo
from hpcopt.model.objectives.kto import Kto

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": CrossEntropy,
    "dpo": Dpo,
    "kto": Kto,
    "grpo": Grpo,
    "distill": Distill,
}


def objective_of(settings: DataConfig) -> type[Objective]:
    return OnPolicyDistill if settings.on_policy else OBJECTIVES[settings.objective]
