"""The planner's counts against transformers and PEFT, on models without memory."""

import peft
import pytest
import torch
import transformers

from hpcopt.families.presets import PRESETS
from tests.plan.questions import plan_json


@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen2.5-0.5b", "qwen3-4b", "mistral-7b"])
@pytest.mark.parametrize("targets", ["q_proj,k_proj,v_proj,o_proj", "all-linear"])
def test_counts_equal_pefts(capsys, name, targets):
    words = (
        "--model",
        name,
        "--gpu",
        "H200",
        "--method",
        "lora",
        "--lora-rank",
        64,
        "--lora-targets",
        targets,
    )
    plan = plan_json(capsys, *words)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**PRESETS[name])
        )
        assert model.num_parameters() == plan["parameters"]
        config = peft.LoraConfig(r=64, target_modules=targets.split(",") if "," in targets else targets)
        trainable, _ = peft.get_peft_model(model, config).get_nb_trainable_parameters()
    assert trainable == plan["trainable_parameters"]
