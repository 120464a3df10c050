"""FP8 and MXFP4 files against what transformers makes of them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hpcopt.layout.spans import Span
from hpcopt.store.hf.source import find_model
from hpcopt.store.hf.weights import stored_weights
from tests.parity.oracle import load, save_random_model
from tests.parity.test_peft_tokens import assert_same_logits
from tests.support.mixtures import MIXTURES
from tests.support.runs import small_config
from tests.support.using import ADAPTERS, command, edit_json, exported, refusal

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
FP8 = {
    "blocks": {"quant_method": "fp8", "weight_block_size": [8, 4]},
    "whole": {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"},
}


def rewrite(folder, change, quantisation):
    path = Path(folder, "model.safetensors")
    save_file(change(load_file(path)), path, {"format": "pt"})
    edit_json(Path(folder, "config.json"), quantization_config=quantisation)


def in_fp8(folder, config, block, scales="_scale_inv"):
    """Scales are random, so that one in the wrong place shows."""

    def change(weights):
        for name in [name for name in weights if "_proj" in name]:
            rows, columns = weights[name].shape
            grid = (-(-rows // block[0]), -(-columns // block[1])) if block else ()
            weights[name + scales] = (0.5 + torch.rand(grid)) / 100
            weights[name] = (100 * weights[name]).to(torch.float8_e4m3fn)
            if not block:
                weights[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.5)
        return weights

    rewrite(folder, change, config)


@pytest.mark.parametrize(
    ("kind", "family"), [("blocks", "qwen3_moe"), ("whole", "mistral"), ("blocks", "deepseek_v3")]
)
def test_fp8(train, cluster, tmp_path, kind, family):
    config = small_config(family, **EXPERTS if "moe" in family else {})
    if family == "deepseek_v3":
        config = MIXTURES[family] | {
            "moe_intermediate_size": 16,
            "kv_lora_rank": 28,
            "qk_rope_head_dim": 4,
            "head_dim": 4,
        }
    folder = save_random_model(tmp_path / "model", config)
    in_fp8(folder, FP8[kind] | {"dequantize": True}, FP8[kind]["weight_block_size"])
    assert_same_logits(cluster, folder, load(folder))
    run = train(2, tp=2, model=folder, from_scratch=None, max_steps=1, **ADAPTERS)
    status, said, _ = command(cluster, "export", run.folder, "--merge", "--to", tmp_path / "export")
    assert status == 0 and "not quantised" in said
    assert "quantization_config" not in json.loads((tmp_path / "export/config.json").read_text())
    assert_same_logits(cluster, run.folder, load(tmp_path / "export"))


@pytest.mark.parametrize(
    ("config", "block", "scales"),
    [
        ({"quant_method": "fp8", "weight_block_size": [24, 32]}, (24, 32), "_scale_inv"),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, (1, 999), "_scale"),
    ],
)
def test_blocks_that_are_cut_short_and_a_scale_for_each_row(tmp_path, config, block, scales):
    """DeepSeek-V3 has the first, which transformers does not widen. GLM-4.5 has the second."""
    in_fp8(folder := save_random_model(tmp_path, small_config()), config, block, scales)
    raw, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    expected = [
        [float(raw[name][r, c]) * float(raw[name + scales][r // block[0], c // block[1]]) for c in range(40)]
        for r in range(23, 88)
    ]
    ours = stored_weights(find_model(folder))[name].rows(Span(23, 88), "")
    np.testing.assert_array_equal(ours, np.float32(expected))


def test_fp8_that_cannot_be_widened_is_refused(cluster, tmp_path):
    folder, name = save_random_model(tmp_path / "model", small_config()), "model.layers.1.mlp.up_proj.weight"
    in_fp8(folder, FP8["blocks"], (8, 4))
    exported(folder, tmp_path / "fine")
    words = cluster, "export", folder, "--to", tmp_path / "no"
    rewrite(folder, lambda all: all, None)
    assert "config.json" in refusal(*words)
    rewrite(folder, lambda all: all | {f"{name}_scale_inv": torch.ones(70, 3)}, FP8["blocks"])
    assert "do not tile" in refusal(*words)
    rewrite(
        folder, lambda all: {key: x for key, x in all.items() if key != f"{name}_scale_inv"}, FP8["blocks"]
    )
    assert f"{name} in FP8, without its scales" in refusal(*words)


def test_mxfp4(train, cluster, tmp_path):
    folder = save_random_model(
        tmp_path / "model", MIXTURES["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96}
    )
    model = load(folder)

    def change(weights):
        for name in [
            name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            experts, inputs, outputs = weights.pop(name).shape
            blocks = weights[f"{name}_blocks"] = torch.randint(
                256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
            )
            scales = weights[f"{name}_scales"] = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
            model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
        return weights

    rewrite(folder, change, {"quant_method": "mxfp4"})
    assert_same_logits(cluster, folder, model)
    run = train(2, ep=2, model=folder, from_scratch=None, max_steps=1, method="qlora")
    assert_same_logits(cluster, run.folder, load(exported(run.folder, tmp_path / "export")))
