"""`make gpu-check`'s logic, on the stand-in with a small shape."""

import json
import re

import numpy as np
import pytest

from benchmarks.gpu_check.speed import flops_per_token
from hpcopt.families.presets import PRESETS
from hpcopt.store.hf.source import find_model
from tests.cuda_host import rig


def gpu_check(*flags, code, **standin):
    return rig.python("-m", "benchmarks.gpu_check", *flags, env=rig.environment(**standin), code=code)


def verdicts(output):
    return dict(re.findall(r"^(\S[^:\n]*?)  +(ok|FAILED|skipped) ", output, re.M))


def test_every_kind_of_check(tmp_path):
    config = tmp_path / "small.json"
    config.write_text(json.dumps(PRESETS["tiny"] | {"num_hidden_layers": 1}))
    shape = "--model", config, "--seq-len", 28, "--batch", 2, "--micro-batch", 2
    output = gpu_check(*shape, "--only", "bf16", ", sync", "async", "resume", "speed", code=0)
    results = verdicts(output)
    assert results.pop("speed, PyTorch") == "skipped"
    assert list(results.values()) == ["ok"] * 6
    assert "cublas, fused, cudnn, blocked agree" in output
    assert re.search(r"tokens/s in bf16.*MFU unknown", output)
    assert re.search(
        r"^  matmul +[\d.]+ ms +[\d.]+% of plain text +[\d.]+ ms +[\d.]+% of packed", output, re.M
    )


def test_it_goes_on_past_a_failure():
    output = gpu_check("--seq-len", 28, "--only", "bf16", "PyTorch", code=1, missing="cudnn")
    assert verdicts(output) == {"operations, bf16": "FAILED", "speed, PyTorch": "skipped"}
    assert "cudnn cannot load" in output


def test_it_keeps_to_its_time():
    output = gpu_check("--seconds", 0, "--only", "operations", "resume", code=1)
    assert output.count("no time was left") == 4


def test_without_a_gpu():
    output = gpu_check(code=2, gpus=0)
    assert output.startswith("gpu-check needs a GPU, but") and len(output.splitlines()) == 1


def test_flops_are_counted_as_published():
    """llmq reports 59,000 tokens/s at this shape as 57% of an H100's 989 TFLOP/s."""
    flops = flops_per_token(find_model("qwen2.5-1.5b").spec, np.full(4, 1024))
    assert 59_000 * flops / 989e12 == pytest.approx(0.57, abs=0.005)
