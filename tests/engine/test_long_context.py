"""Context parallelism, copies of KV heads and offloaded activations give one rank's curve."""

import pytest

from hpcopt.config.settings import Settings
from hpcopt.engine.declare import declare
from hpcopt.engine.sizing import make_job
from hpcopt.errors import InputError
from hpcopt.layout.buffers import arrange
from tests.engine.test_layouts import assert_same_curve
from tests.layout.test_sharding import preset
from tests.support.runs import counting_pairs, write_rows

SMOL = {"num_attention_heads": 9, "num_key_value_heads": 3}
ALL_LINEAR = {"lora_targets": "all-linear"}
SHORT = {"max_steps": 4}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("cp", "family", "heads", "values"),
    [
        (2, "mistral", SMOL, {"seq_len": 23, "micro_batch_size": 1}),
        (3, "qwen3", {}, {"method": "lora", "lora_dropout": 0.3} | ALL_LINEAR),
        (4, "qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1}, {"zero": True}),
        (3, "llama", {"num_attention_heads": 2, "num_key_value_heads": 2}, {"recompute": 2}),
    ],
)
def test_context_parallelism_with_heads_and_lengths_that_do_not_divide(train, cp, family, heads, values):
    values = values | SHORT | {"model": train.model(family, **heads)}
    run = train(cp, cp=cp, **values)
    assert run.summary["layout"] == {"tp": 1, "pp": 1, "dp": 1, "cp": cp, "ep": 1}
    assert_same_curve(run, train(**values))


@pytest.mark.long
def test_sequences_shorter_than_the_ranks_that_split_them(train, tmp_path):
    rows = [{"input_ids": [1, 2]}, {"input_ids": [3, 4, 5]}, {"input_ids": list(range(7))}]
    data = (write_rows(tmp_path / "short.jsonl", rows),)
    values = {
        "data": data,
        "eval_data": data,
        "val_split": None,
        "no_pack": True,
        "micro_batch_size": 1,
    } | SHORT
    assert_same_curve(train(8, cp=4, tp=2, sequence_parallel=True, **values), train(**values))


@pytest.mark.long
def test_a_pairs_answers_may_lie_on_several_ranks(train, tmp_path):
    values = {"data": (write_rows(tmp_path / "pairs.jsonl", counting_pairs()),), "objective": "dpo"} | SHORT
    run, alone = train(3, cp=3, micro_batch_size=2, offload_activations=True, **values), train(**values)
    assert_same_curve(run, alone)
    assert run.column("reward_margin") == pytest.approx(alone.column("reward_margin"), abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("replicas", "values"),
    [
        (2, {"strategy": "diloco"}),
        (4, {"strategy": "easgd", "easgd_rule": "carry", "sync_group": "2"}),
        (2, {"strategy": "easgd"}),
        (1, {"strategy": "async"}),
    ],
)
def test_the_ranks_of_a_replica_count_as_one_to_a_strategy(train, replicas, values):
    values = values | SHORT | {"sync_every": 2}
    assert_same_curve(train(2 * replicas, cp=2, zero=replicas > 1, **values), train(replicas, **values))


def test_what_cp_cannot_do_is_refused(train):
    with pytest.raises(InputError, match="--cp 2 needs a multiple of 2 ranks"):
        train(cp=2)
    with pytest.raises(InputError, match="ranks of --cp share it out"):
        train(2, cp=2, strategy="easgd", easgd_rule="mean")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("tp", "family", "heads", "values"),
    [
        (2, "qwen3", (4, 1), {"method": "qlora", "lora_dropout": 0.2}),
        (3, "qwen2", (6, 2), {"tp_uneven": True, "max_grad_norm": 0.1}),
        (8, "qwen2", (28, 4), {"tp_uneven": True, "sequence_parallel": True}),
        (4, "qwen2", (8, 2), {"method": "lora", "lora_targets": "q_proj,v_proj"}),
    ],
)
def test_tensor_parallelism_wider_than_the_kv_heads(train, tp, family, heads, values):
    model = train.model(family, num_attention_heads=heads[0], num_key_value_heads=heads[1])
    values = values | SHORT | {"model": model}
    first = train(tp, tp=tp, stop_after=2, **values)
    assert_same_curve(train(output_dir=first.folder, resume="auto", **values), train(**values))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("ranks", "layout", "values"),
    [
        (1, {}, {"seq_len": 23, "micro_batch_size": 1}),
        (2, {"pp": 2, "micro_batch_size": 1}, {"method": "qlora", "lora_dropout": 0.2} | ALL_LINEAR),
        (4, {"tp": 2, "cp": 2, "sequence_parallel": True}, {"method": "lora", "lora_targets": "down_proj"}),
        (2, {"recompute": 2, "offload": "params", "zero": True}, {}),
        (4, {"offload_dir": "."}, {"strategy": "diloco", "sync_every": 2, "sync_group": "2"}),
    ],
)
def test_offloaded_activations_and_tiles(train, tmp_path, ranks, layout, values):
    values = values | SHORT | {"model": train.model("qwen2", num_hidden_layers=5)}
    layout = layout | ({"offload_dir": tmp_path} if "offload_dir" in layout else {})
    run = train(ranks, offload_activations=True, **layout | values)
    assert run.summary["settings"]["recompute"] == layout.get("recompute", 1)
    assert_same_curve(run, train(ranks if "strategy" in values else 1, **values))


def test_offloading_activations_needs_recomputation(train):
    with pytest.raises(InputError, match="would be ignored without a --recompute above 0"):
        train(offload_activations=True, recompute=0)


@pytest.mark.long
def test_a_resumed_or_planned_run_can_take_it_up(train):
    first = train(stop_after=1, max_steps=2).folder
    for values in ({"plan": str(first / "plan.h5")}, {"output_dir": first, "resume": "auto"}):
        assert train(offload_activations=True, max_steps=2, **values).summary["settings"]["recompute"] == 1


def test_and_gives_it_up_with_recomputation(train):
    first = train(offload_activations=True, stop_after=1, max_steps=2).folder
    assert not train(output_dir=first, resume="auto", recompute=0).summary["settings"]["offload_activations"]


def _device_bytes(tokens, ranks=1, **values):
    """Of the first rank's buffers for Llama 3.1 8B on a GPU that grow with the sequence."""

    def at(length):
        settings = Settings.of(device="cuda", precision="bf16", seq_len=length, global_batch_size=1, **values)
        return arrange(declare(make_job(preset("llama-3.1-8b"), settings, ranks).parts()[0])).totals["device"]

    return at(tokens) - at(2)


def test_what_grows_with_the_sequence_shrinks():
    assert _device_bytes(16384, 2, cp=2) <= 0.55 * _device_bytes(16384)
    stream = 80_000 * 4096 * 2
    assert _device_bytes(80_000, recompute=1, offload_activations=True) < 22 * stream
    assert _device_bytes(80_000, recompute=1) > 55 * stream
