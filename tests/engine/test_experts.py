"""A mixture of experts gives one curve, with its balancing loss, under every layout."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hpcopt.errors import InputError
from tests.support.mixtures import MIXTURES
from tests.support.runs import Trainer, counting_pairs, write_config, write_rows
from tests.support.using import ADAPTERS, exported

QLORA = ADAPTERS | {"method": "qlora"}
STAGE_3 = {"zero_stage": 3}


@pytest.fixture(scope="module")
def train(cluster, tmp_path_factory):
    train = Trainer(cluster, tmp_path_factory.mktemp("experts"))
    train.defaults |= {"model": write_config(train.folder / "mixtral", MIXTURES["mixtral"]), "max_steps": 4}
    train.defaults |= {"global_batch_size": 5, "micro_batch_size": 1}
    return train


def assert_same_curve(run, plain):
    for name in ("loss", "router_loss", "grad_norm", "expert_load"):
        np.testing.assert_allclose(run.column(name), plain.column(name), rtol=1e-4, err_msg=name)


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "layout", "method"),
    [
        (4, STAGE_3 | {"tp": 2, "sequence_parallel": True, "recompute": 2}, {}),  # A replica runs a filler.
        (3, {"cp": 3, "offload_activations": True}, QLORA),
        (8, {"tp": 8}, ADAPTERS),  # Three ranks have no expert.
        (6, {"zero": True}, {}),  # A replica has no sequence.
        (4, STAGE_3 | {"pp": 2, "offload_activations": True}, {}),
        (2, STAGE_3, QLORA),
        (3, {"tp": 3, "tp_uneven": True, "offload": "params", "micro_batch_size": 5}, {}),
        (6, {"pp": 3}, {"router_loss_weight": 0.0}),
    ],
    ids=str,
)
def test_the_layout_changes_nothing(train, ranks, layout, method):
    assert_same_curve(train(ranks, **layout, **method), train(**method))


EP = {"ep": 2}
ADAMW = {"optimizer": "adamw"}


def of_family(train, family, **changes):
    return {"model": write_config(train.folder / f"{family} {changes}", MIXTURES[family] | changes)}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "ranks", "layout", "method"),
    [
        ("gpt_oss", 4, EP, {}),
        ("deepseek_v3", 4, {"ep": 4, "zero": True}, {}),
        ("deepseek_v3", 8, EP | {"tp": 2, "pp": 2, "sequence_parallel": True, "recompute": 1}, ADAMW),
        ("glm4_moe", 6, {"ep": 3} | STAGE_3, {}),
        ("glm4_moe", 6, {"ep": 6, "offload_activations": True}, QLORA),  # A replica has no sequence.
        ("gpt_oss", 8, EP | {"cp": 2, "zero": True, "offload": "optimizer"}, {}),
        ("qwen3_5_moe", 4, EP | STAGE_3 | {"offload": "params"}, ADAPTERS),
        ("gemma4", 4, EP | {"tp": 2, "offload_activations": True}, ADAMW),
        ("deepseek_v3, plain queries", 4, EP | {"cp": 2}, ADAPTERS),
    ],
    ids=str,
)
def test_experts_split_over_replicas(train, family, ranks, layout, method):
    values = of_family(train, family) | method
    assert_same_curve(train(ranks, **layout, **values), train(**values))


@pytest.mark.long
def test_every_token_picks_the_same_expert(train, tmp_path):
    """One rank of four then gets all rows, in four rounds."""
    model = exported(
        train(max_steps=1, **of_family(train, "gpt_oss", num_experts_per_tok=1)).folder, tmp_path / "model"
    )
    tensors = load_file(file := model / "model.safetensors")
    save_file(
        {
            name: x + np.float32(50) * (np.arange(8) == 5) if "router.bias" in name else x
            for name, x in tensors.items()
        },
        file,
    )
    values = {
        "model": str(model),
        "from_scratch": None,
        "method": "full",
        "global_batch_size": 8,
        "micro_batch_size": 2,
    }
    run = train(4, ep=4, **values)
    assert run.column("max_expert_load") == [1.0] * 4
    assert_same_curve(run, train(**values))


@pytest.mark.long
@pytest.mark.parametrize("method", [{}, QLORA], ids=["full", "qlora"])
def test_a_resume_on_another_ep(train, method):
    values = of_family(train, "deepseek_v3") | method
    folder = train(4, stop_after=1, **EP, **values).folder
    train(4, ep=4, stop_after=2, output_dir=folder, resume="auto", **STAGE_3, **values)
    train(2, stop_after=3, output_dir=folder, resume="auto", **values)  # It keeps what fits of --ep.
    assert_same_curve(train(3, ep=3, output_dir=folder, resume="auto", **values), train(**values))


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["diloco", "easgd"])
def test_experts_split_within_sync_groups(train, strategy):
    values = of_family(train, "glm4_moe") | {"strategy": strategy, "sync_group": "2", "sync_every": 2}
    split, whole = train(4, **EP, **values), train(4, **values)
    assert_same_curve(split, whole)
    found = split.tensors()
    for name, tensor in whole.tensors().items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-4, err_msg=name)


@pytest.mark.long
def test_sigmoid_routers_are_steered_from_scratch(train):
    """With one layer of experts, the log has each step's load."""
    run = train(2, zero=True, **of_family(train, "glm4_moe", first_k_dense_replace=2))
    steps = np.sign(np.round(1 / 12, 6) - run.column("expert_load"))
    biases = run.tensors("model")["model.layers.2.mlp.gate.e_score_correction_bias"]
    np.testing.assert_allclose(biases, 1e-3 * steps.sum(axis=0), atol=1e-7)
    assert np.ptp(biases) > 3e-3


@pytest.mark.long
def test_pairs_and_a_resume_on_another_layout(train):
    values = {"objective": "dpo", "data": (write_rows(train.folder / "pairs.jsonl", counting_pairs()),)}
    stopped = train(2, tp=2, stop_after=2, **values)
    resumed = train(4, pp=2, output_dir=stopped.folder, resume="auto", **STAGE_3, **values)
    assert_same_curve(resumed, train(**values))


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["diloco", "easgd", "async"])
def test_replicas_that_work_alone_balance_their_own_tokens(train, strategy):
    run = train(2, strategy=strategy, max_steps=12)
    assert run.column("loss")[-1] < run.column("loss")[0] - 0.3
    assert [sum(load) for load in run.column("expert_load")] == pytest.approx([1] * 12, abs=1e-5)


def test_balancing_is_on_from_scratch_and_evens_the_load(train):
    values = {"max_steps": 12, "micro_batch_size": 5, "learning_rate": 0.01}
    on, off = train(**values), train(router_loss_weight=0.0, **values)
    assert on.column("loss")[0] == off.column("loss")[0]
    assert max(on.column("expert_load")[-1]) < max(off.column("expert_load")[-1])


def test_the_recipe_adapts_only_attention(train):
    run = train(recipe="finetune", train_tokens=("none",), max_steps=1)
    adapted = {name.split(".lora_")[0].rpartition(".")[2] for name in run.tensors() if ".lora_" in name}
    assert adapted == {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (ADAPTERS | {"lora_targets": "q_proj,up_proj"}, "only up_proj of an expert"),
        (ADAPTERS | {"lora_dropout": 0.1}, "--lora-dropout does not apply"),
        ({"model": "tiny", "router_loss_weight": 0.1}, "this model has none"),
        ({"model": "tiny", "ep": 2}, "--ep is for experts"),
        ({"ep": 5}, "--ep 5 must divide both the replicas, which are 1, and the 5 experts"),
    ],
)
def test_refusals(train, values, message):
    with pytest.raises(InputError, match=message):
        train(**values)


@pytest.mark.parametrize(
    ("family", "values", "message"),
    [
        ("qwen3_5_moe", {"cp": 3}, "--cp cannot split a sequence for Gated DeltaNet"),
        (
            "qwen3_5_moe",
            ADAPTERS | {"pp": 3, "lora_targets": "q_proj"},
            "Stage 0 of --pp 3 has no layer with",
        ),
        ("gemma4", {"cp": 3}, "--cp needs as many KV heads in every layer"),
        ("gemma4", {"tp": 3, "tp_uneven": True}, "4 KV heads of other layers"),
        ("glm4_moe", {"router_z_loss": 0.1}, "this model's are sigmoids"),
        ("gpt_oss", {"ep": 3}, "the 8 experts. Sizes that work: 1"),
    ],
)
def test_what_a_family_cannot_take_is_refused_by_name(train, family, values, message):
    with pytest.raises(InputError, match=message):
        train(3, **of_family(train, family), **values)
