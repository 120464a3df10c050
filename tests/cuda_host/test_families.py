"""Each family on the stand-in against the CPU, on ranks that stay up for all of them."""

import os
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

from tests.cuda_host import rig
from tests.support.cluster import Cluster
from tests.support.inside import relative_error
from tests.support.mixtures import MIXTURES
from tests.support.runs import Trainer, write_config
from tests.support.specimens import SPECIMENS
from tests.support.using import ADAPTERS, exported, logits

TOKENS = np.random.default_rng(0).integers(67, size=23).tolist()
SPLIT = {"tp": 2, "pp": 2}


@pytest.fixture(scope="module")
def cluster():
    with closing(Cluster(rig.HERE / "standin")) as cluster:
        with mock.patch.dict(os.environ, rig.environment(gpus=4), clear=True):
            cluster.run(1, id)
        yield cluster


CONFIGS = SPECIMENS | {
    f"{name} with experts": config for name, config in list(MIXTURES.items())[3:] if "," not in name
}


@pytest.mark.parametrize("name", CONFIGS)
def test_five_steps_adapters_and_generation(cluster, tmp_path, name):
    train = Trainer(cluster, tmp_path)
    train.defaults |= {"max_steps": 5, "global_batch_size": 2, "val_split": 0.0, "precision": "fp32"}
    # Two steps first, so that no norm is still 1 and no bias 0.
    first = train(model=write_config(tmp_path / "config", CONFIGS[name]), max_steps=2, learning_rate=0.02)
    base = exported(first.folder, tmp_path / "base")
    train.defaults |= {
        "model": base,
        "from_scratch": None,
        "optimizer": "sgd",
        "momentum": 0.9,
        "learning_rate": 0.05,
    }
    # Only on a fused matrix do adapters work differently from Llama's.
    for method, layouts in [({}, [(1, {}), (4, {"ep": 2, "pp": 2} if "experts" in name else SPLIT)])] + [
        (ADAPTERS, [(4, SPLIT)])
    ] * (name == "phi3"):
        cpu = train(**method)
        for ranks, layout in layouts:
            gpu = train(ranks, device="cuda", **method, **layout)
            assert "reference" not in gpu.summary["providers"].values()
            assert gpu.column("loss") == pytest.approx(cpu.column("loss"), rel=1e-5)
            # The weights, which an export copies, and the momentum, which sums every gradient.
            found, expected = gpu.tensors(), cpu.tensors()
            errors = {key: relative_error(found[key], values) for key, values in expected.items()}
            print(np.abs(np.subtract(gpu.column("loss"), cpu.column("loss"))).max(), max(errors.values()))
            assert max(errors.values()) < 1e-4, max(errors, key=errors.get)
    on_cpu, on_gpu = (
        logits(cluster, gpu.folder, TOKENS, prompt=18, device=device, precision="fp32")
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "attention"), [("gemma2", "blocked"), ("granite", "cudnn"), ("olmo3", "cudnn")]
)
def test_bf16_follows_the_cpu_in_fp32(cluster, tmp_path, name, attention):
    """cuDNN takes another scale for the scores, but no cap."""
    train = Trainer(cluster, tmp_path)
    model = write_config(tmp_path / "config", SPECIMENS[name] | {"head_dim": 16})
    train.defaults |= {"model": model, "max_steps": 3, "global_batch_size": 2, "val_split": 0.0}
    cpu = train()
    gpu = train(2, device="cuda", precision="bf16", tp=2)
    assert gpu.summary["providers"]["attention"] == attention
    assert gpu.column("loss") == pytest.approx(cpu.column("loss"), rel=4e-3)
