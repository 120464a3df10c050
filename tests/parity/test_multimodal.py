"""Language models within multimodal models, and parts that are not trained, against transformers and PEFT."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import save_file

from tests.parity.oracle import load
from tests.parity.test_peft_tokens import assert_same_logits
from tests.support.mixtures import MIXTURES
from tests.support.runs import small_config, write_config
from tests.support.specimens import SPECIMENS
from tests.support.using import ADAPTERS, command, exported, refusal, stored

_TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_QWEN = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 40, "num_position_embeddings": 16}
_PIXTRAL = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4, "image_size": 8}
_GEMMA = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
_TIED = {"tie_word_embeddings": True}


def wrapped(kind, text, vision, **outer):
    text = {key: value for key, value in text.items() if key != "architectures"}
    return {"model_type": kind, "text_config": text, "vision_config": vision, **outer}


WRAPPED = {
    "qwen3_5": wrapped("qwen3_5", SPECIMENS["qwen3.5"] | _TIED, _QWEN, **_TIED),
    "mistral3": wrapped("mistral3", SPECIMENS["ministral3"], _PIXTRAL, tie_word_embeddings=False),
    "qwen3_5_moe": wrapped("qwen3_5_moe", MIXTURES["qwen3_5_moe"], _QWEN),
    "gemma4": wrapped("gemma4", SPECIMENS["gemma4"], _GEMMA),
}
# No module reads these, so they may be anything.
PREDICTION = {
    "mtp.layers.0.mlp.experts.gate_up_proj": np.arange(24, dtype=np.float16).reshape(2, 4, 3),
    "mtp.limit": np.array(-np.inf, np.float32),
    "mtp.positions": np.arange(3) + 2**40,
}


def load_whole(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def save_wrapped(folder, config):
    write_config(folder, config)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    model.save_pretrained(folder)
    write_config(folder, config | {"architectures": [type(model).__name__]})
    if config["model_type"].startswith("qwen"):
        save_file(stored(folder) | PREDICTION, folder / "model.safetensors", {"format": "pt"})
    return folder


def loaders(kind):
    """`AutoModelForCausalLM` has no class for Mistral's."""
    return [load_whole] if kind == "mistral3" else [load_whole, load]


@pytest.mark.parametrize("kind", WRAPPED)
def test_a_whole_export_is_the_original_with_another_language_model(train, cluster, tmp_path, kind):
    base = save_wrapped(tmp_path / "base", WRAPPED[kind])
    (base / "video_preprocessor_config.json").write_text("{}")
    assert_same_logits(cluster, base, load_whole(base))
    run, export = train(model=base, from_scratch=None, method="full", max_steps=2), tmp_path / "export"
    status, said, _ = command(cluster, "export", run.folder, "--to", export)
    assert status == 0 and "parts that hpcopt does not train" in said
    before, after = stored(base), stored(export)
    assert before.keys() == after.keys() and (export / "video_preprocessor_config.json").is_file()
    for name in (name for name in before if "language_model" not in name and "lm_head" not in name):
        np.testing.assert_array_equal(after[name], before[name], strict=True)
    for loader in loaders(kind):
        assert_same_logits(cluster, run.folder, loader(export))
    assert_same_logits(cluster, export, load_whole(export))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", WRAPPED)
def test_one_adapter_loads_on_either_class(train, cluster, tmp_path, kind):
    base = save_wrapped(tmp_path / "base", WRAPPED[kind])
    values = ADAPTERS | {"train_tokens": ("id:5", "id:9"), "learning_rate": 0.03}
    run = train(model=base, from_scratch=None, max_steps=2, **values)
    adapter = exported(run.folder, tmp_path / "adapter", merge=False)
    for loader in loaders(kind):
        model = peft.PeftModel.from_pretrained(loader(base), adapter)
        assert not any("lora" in name and "vis" in name for name, _ in model.named_parameters())
        assert_same_logits(cluster, run.folder, model)
    assert_same_logits(cluster, adapter, model)


def test_a_text_model_that_transformers_took_out_of_its_wrapper(cluster, tmp_path):
    model = load(save_wrapped(tmp_path / "base", WRAPPED["qwen3_5"]))
    model.save_pretrained(tmp_path / "text")
    assert_same_logits(cluster, tmp_path / "text", model)


def test_an_extra_layer_for_prediction_is_copied_only_if_the_config_names_it(train, cluster, tmp_path):
    config = small_config(num_hidden_layers=4)
    load_config = transformers.AutoConfig.for_model(**config)
    transformers.AutoModelForCausalLM.from_config(load_config).save_pretrained(base := tmp_path / "base")
    write_config(base, config | {"num_hidden_layers": 3})
    assert "model.layers.3." in refusal(cluster, "export", base, "--to", tmp_path / "no")
    write_config(base, config | {"num_hidden_layers": 3, "num_nextn_predict_layers": 1})
    assert "multi-token prediction" in command(cluster, "export", base, "--to", tmp_path / "same")[1]
    run, before = train(model=base, from_scratch=None, method="full", max_steps=1), stored(base)
    moved = Path(base).rename(tmp_path / "moved")
    assert "--base" in refusal(cluster, "export", run.folder, "--to", tmp_path / "no")
    export = exported(run.folder, tmp_path / "export", base=moved)
    same = {name for name, values in stored(export).items() if np.array_equal(values, before[name])}
    assert same == {name for name in before if ".layers.3." in name}
    assert json.loads((export / "config.json").read_text())["num_nextn_predict_layers"] == 1
