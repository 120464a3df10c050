import numpy as np
import pytest

from hpcopt.optim.loss_scale import LossScale
from tests.support.runs import assert_same_bits


@pytest.mark.long
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), ("fp16", 2e-3)])
def test_low_precision_follows_fp32_on_any_layout(train, precision, tolerance):
    values = {"model": train.model("qwen3", tie_word_embeddings=True)}
    expected = train(**values).column("loss")
    split = {
        "tp": 2,
        "pp": 2,
        "zero": True,
        "sequence_parallel": True,
        "offload": "optimizer",
        "recompute": 1,
    }
    for run in (train(precision=precision, **values), train(8, precision=precision, **split, **values)):
        assert run.summary["skipped"] == 0
        assert run.column("loss") != expected
        np.testing.assert_allclose(run.column("loss"), expected, rtol=tolerance)


@pytest.mark.long
def test_small_updates_reach_the_norm_weights_in_bf16(train):
    values = {"learning_rate": 1e-5, "lr_schedule": "constant", "max_steps": 100, "val_split": 0.0}
    wide, narrow = (
        train(precision=p, **values).tensors("model")["model.norm.weight"] - 1 for p in ("fp32", "bf16")
    )
    assert np.abs(wide).max() > 5e-4
    assert np.linalg.norm(narrow - wide) < 0.05 * np.linalg.norm(wide)


def test_fp16_backs_off_from_overflow_and_resumes_with_its_scale(train):
    values = {"model": train.model(initializer_range=0.002), "precision": "fp16", "max_steps": 20}
    values |= {"global_batch_size": 1}
    whole = train(**values)
    assert 0 < whole.summary["skipped"] < 10
    assert whole.column("grad_norm").count(None) == whole.summary["skipped"]
    assert all(np.isfinite(tensor).all() for tensor in whole.tensors().values())
    stopped = train(stop_after=8, **values)
    assert_same_bits(train(output_dir=stopped.folder, resume="auto", **values).tensors(), whole.tensors())


def test_the_loss_scale_grows_after_a_thousand_good_steps():
    scale = LossScale.start(True, 1024)
    scale.overflowed()
    for _ in range(999):
        scale.succeeded()
    assert scale.value == 32
    scale.succeeded()
    assert scale.value == 64
