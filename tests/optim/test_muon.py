"""Muon follows its rule, whatever the layout, and each matrix is iterated once."""

from collections import Counter

import numpy as np
import pytest

import hpcopt
from hpcopt.config.recipes import with_recipe
from hpcopt.config.settings import Settings
from hpcopt.engine.sizing import make_job
from hpcopt.families.hf_config import read_spec
from hpcopt.families.presets import PRESETS
from hpcopt.layout.job import RankSpec
from hpcopt.layout.matrices import own_batches, rounds_of
from tests.engine.test_layouts import SMALL_CHUNKS, assert_same_curve
from tests.optim.rule import muon_step
from tests.plan.questions import plan_json
from tests.support.inside import relative_error
from tests.support.mixtures import MIXTURES
from tests.support.runs import assert_same_bits, read_tensors, write_config
from tests.support.specimens import SPECIMENS

MUON = {
    "optimizer": "muon",
    "momentum": 0.8,
    "weight_decay": 0.3,
    "lr_schedule": "constant",
    "warmup_steps": 0,
}


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize(
    ("family", "values", "matrices", "tolerance"),
    [
        ("llama", {}, 21, 1e-4),
        ("mixtral", {}, 3 * (4 + 5 * 3), 1e-4),
        ("phi3", {}, 12, 1e-4),
        ("llama", {"method": "lora", "lora_rank": 4, "max_steps": 3}, 42, 1e-3),
        ("llama", {"precision": "bf16"}, 21, 0.1),
    ],
)
def test_a_step_is_that_of_the_plain_rule(train, tmp_path, family, values, matrices, tolerance):
    """The gradient follows from the moments of two checkpoints."""
    model = write_config(tmp_path / "moe", MIXTURES[family]) if family in MIXTURES else train.model(family)
    run = train(**MUON | {"model": model, "max_steps": 2, "save_every": "1"} | values)
    before, after = map(read_tensors, run.checkpoints[-2:])
    names = [name.removeprefix("model/") for name in after if name.startswith("model/")]
    on_muon = [name for name in names if f"optimizer/exp_avg_sq/{name}" not in after]
    assert len(on_muon) == matrices and all(
        ".layers." in n and not n.endswith("gate.weight") for n in on_muon
    )
    for name in on_muon:
        weights, mean = before[f"model/{name}"].astype(np.float64), before[f"optimizer/exp_avg/{name}"]
        gradient = after[f"optimizer/exp_avg/{name}"] - 0.8 * mean.astype(np.float64)
        expected, _ = muon_step(weights, mean, gradient, 3e-3, 0.8, 0.3)
        assert relative_error(after[f"model/{name}"] - weights, expected - weights) < tolerance, name


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize(
    ("ranks", "model", "layout"),
    [
        (4, {}, {"tp": 2}),
        (6, {"family": "phi3"}, {"tp": 2, "zero_stage": 1}),
        (3, {}, {"zero_stage": 3, "offload": "params"}),
        (8, {"num_key_value_heads": 2}, {"tp": 4, "zero_stage": 3}),
        (8, {"tie_word_embeddings": True}, {"tp": 2, "pp": 2, "offload": "optimizer"}),
        (4, {}, {"cp": 2, "zero_stage": 1}),
        (3, {}, {"tp": 3, "tp_uneven": True}),
        (4, {"family": "mixtral"}, {"tp": 2, "zero_stage": 1}),
        (4, {"method": "lora"}, {"tp": 2, "zero_stage": 1}),
        (8, {"strategy": "easgd"}, {"tp": 2, "sync_group": "2"}),
        (4, {"strategy": "diloco"}, {"sync_group": "2", "zero_stage": 3}),
    ],
)
def test_the_layout_never_changes_the_answer(train, tmp_path, ranks, model, layout):
    model, values = dict(model), MUON | {"max_steps": 5}
    values |= {name: model.pop(name) for name in ("method", "strategy") if name in model}
    is_mixture = model.get("family") in MIXTURES
    values["model"] = (
        write_config(tmp_path / "moe", MIXTURES["mixtral"]) if is_mixture else train.model(**model)
    )
    values["global_batch_size"] = 8
    plain, split = (
        train(2 if "strategy" in values else 1, **values),
        train(ranks, SMALL_CHUNKS, **values | layout),
    )
    assert_same_curve(split, plain)
    expected = plain.tensors()
    assert split.tensors().keys() == expected.keys()
    for name, tensor in split.tensors().items():
        assert relative_error(tensor, expected[name]) < 2e-3, name


@pytest.mark.parametrize(("preset", "ranks", "tp"), [("smollm2-135m", 8, 1), ("llama-3.1-8b", 16, 4)])
def test_each_matrix_goes_to_one_rank_and_the_work_is_even(preset, ranks, tp):
    settings = Settings.of(optimizer="muon", device="cpu", tp=tp, zero_stage=1)
    job = make_job(read_spec(PRESETS[preset], preset), settings, ranks)
    taken, work = Counter(), []
    for rank in range(ranks):
        shapes = [turn.shape for turn in rounds_of(RankSpec(job, job.grid.position(rank)))]
        for count, *shape in shapes:
            taken[tuple(shape)] += count
        work.append(sum(count * rows * columns * min(rows, columns) for count, rows, columns in shapes))
    tensors = job.whole_table.tensors.values()
    assert +taken == Counter(tensor.shape for tensor in tensors if tensor.name.endswith("proj.weight"))
    assert max(work) < 1.06 * np.mean(work)


@pytest.mark.parametrize("pp", [1, 2])
def test_every_family_declares_the_batches_that_it_takes(pp):
    for name, config in (*SPECIMENS.items(), *MIXTURES.items()):
        job = make_job(read_spec(config, name), Settings.of(optimizer="muon", device="cpu", tp=1, pp=pp), pp)
        for part in (RankSpec(job, job.grid.position(rank)) for rank in range(pp)):
            declared = [(each.size, *each.shape) for each in own_batches(part) for _ in range(each.times)]
            assert [turn.shape for turn in rounds_of(part)] == declared, name


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "values"),
    [
        (1, {"precision": "bf16", "optimizer_bits": 8}),
        (4, {"precision": "bf16", "optimizer_bits": 8, "tp": 2, "zero_stage": 1}),
        (
            3,
            {
                "precision": "bf16",
                "optimizer_bits": 8,
                "optimizer": "adamw",
                "momentum": None,
                "zero_stage": 3,
                "offload": "params",
            },
        ),
        (2, {"precision": "bf16", "strategy": "easgd", "compress": "int4", "offload": "optimizer"}),
        (4, {"precision": "bf16", "strategy": "easgd", "sync_group": "2", "optimizer_bits": 8}),
        (2, {"method": "lora", "pp": 2, "optimizer_bits": 8}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(train, ranks, values):
    values = MUON | {"max_steps": 7} | values
    whole, first = train(ranks, SMALL_CHUNKS, **values), train(ranks, SMALL_CHUNKS, stop_after=4, **values)
    resumed = train(ranks, SMALL_CHUNKS, output_dir=first.folder, resume="auto", **values)
    assert resumed.column("loss") == whole.column("loss")
    assert_same_bits(resumed.tensors(), whole.tensors())


SHAPES = [(5, 9), (9, 5), (5, 9), (7,), (6, 6), (4, 3)]


def _gradients(rank, step):
    random = np.random.default_rng([rank, step])
    return [random.normal(size=shape) for shape in SHAPES]


def _through_the_api(world, values):
    arrays = [np.ones(shape) for shape in SHAPES]
    groups = [{"parameters": arrays[:-1]}, {"parameters": arrays[-1:]} | values.pop("last", {})]
    with hpcopt.Optimizer(groups, world.comm, learning_rate=0.02, weight_decay=0.3, **values) as optimizer:
        for step in range(4):
            optimizer.step(_gradients(world.rank, step))
            optimizer.load_state_dict(optimizer.state_dict())
    return arrays


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_api_gives_muon_the_matrices_and_adamw_the_rest(cluster, ranks):
    values = {"optimizer": "muon", "momentum": 0.8, "last": {"optimizer": "adamw"}}
    found = cluster.run(ranks, _through_the_api, values, env={"HPCOPT_CHUNK_ELEMENTS": "20"})
    expected = cluster.run(ranks, _through_the_api, {"adam_beta1": 0.8})[0]
    for number in (0, 1, 2, 4):
        expected[number], mean = np.ones(SHAPES[number]), 0
        for step in range(4):
            gradient = np.mean([_gradients(rank, step)[number] for rank in range(ranks)], axis=0)
            expected[number], mean = muon_step(expected[number], mean, gradient, 0.02, 0.8, 0.3)
    for arrays in found:
        for array, wanted in zip(arrays, expected, strict=True):
            np.testing.assert_allclose(array, wanted, atol=1e-10)


def _planned(capsys, *words):
    return plan_json(capsys, "--model", "llama-3.1-8b", "--from-scratch", "--gpu", "H100", *words)


def test_a_plan_says_when_the_batch_is_too_small_for_muon_to_pay(capsys):
    def warns(*words):
        return any("too small for Muon" in line for line in _planned(capsys, "--ranks", 4, *words)["advice"])

    assert warns("--global-batch-size", 4) and not warns()
    assert not warns("--global-batch-size", 4, "--optimizer", "adamw")


def test_from_scratch_the_rate_follows_width_and_length_and_the_batch_the_width():
    def defaults(preset, **values):
        flags = with_recipe(Settings.of(model=preset, device="cpu", **values))
        return make_job(read_spec(PRESETS[preset], preset), flags, 1).settings

    small, wide = (defaults(name, from_scratch=True, max_steps=7200) for name in ("tiny", "llama-3.2-1b"))
    assert (small.optimizer, small.lr_schedule) == ("muon", "linear")
    assert small.learning_rate == 4 * wide.learning_rate == defaults("tiny", max_steps=450).learning_rate / 2
    assert (small.global_batch_size, wide.global_batch_size) == (16, 32)
    for values in ({}, {"recipe": "pretrain"}, {"from_scratch": True, "method": "lora"}):
        assert defaults("llama-3.2-1b", **values).optimizer == "adamw"
