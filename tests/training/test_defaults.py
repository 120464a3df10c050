"""What a run gets without flags: from its purpose, from its model and from its data."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from hpcopt.cli.main import main
from hpcopt.config.recipes import with_recipe
from hpcopt.config.settings import Settings
from hpcopt.data.tokens.token_format import Contents
from hpcopt.engine.sizing import make_job
from hpcopt.errors import InputError
from hpcopt.plan.hardware.hardware import Hardware, Node
from hpcopt.plan.search.data_defaults import EVALUATIONS, UPDATES, usual_epochs
from hpcopt.store.hf.source import find_model
from hpcopt.training.setup.planning import choose
from tests.support.runs import Run, assert_same_bits, write_rows
from tests.support.using import base_model, command, exported, refusal

OPEN = dict.fromkeys(("seq_len", "global_batch_size", "max_steps", "learning_rate"))
ONE_STEP = {"stop_after": 1, "val_split": 0.0}
FINE_TUNE = OPEN | ONE_STEP | {"recipe": "finetune"}
SHAPE = ("seq_len", "global_batch_size", "max_steps")


def rows(train, *kinds):
    """So many answers of so many tokens, for each kind."""
    listed = [{"input_ids": [5] * size, "labels": [-100] + [5] * (size - 1)} for _, size in kinds]
    repeated = [row for row, (count, _) in zip(listed, kinds, strict=True) for _ in range(count)]
    return (write_rows(train.folder / "sized.jsonl", repeated),)


def long_model(train):
    return train.model(max_position_embeddings=4096, num_hidden_layers=1)


def settled(run, *names):
    return tuple(run.summary["settings"][name] for name in names)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, {"method": "full", "learning_rate": 1e-4, "adam_beta2": 0.999, "async_save": False}),
        ({"method": "lora"}, {"lora_alpha": 32, "lora_targets": "all-linear", "learning_rate": 5e-4}),
        ({"method": "lora", "lora_rank": 64}, {"lora_alpha": 128, "learning_rate": 2.5e-4}),
        ({"recipe": "finetune"}, {"method": "lora", "train_tokens": ("auto",), "learning_rate": 5e-4}),
        ({"recipe": "finetune", "method": "full"}, {"method": "full", "learning_rate": 1e-4}),
        ({"model": "llama-3.1-8b"}, {"learning_rate": 1.4e-5}),
        ({"model": "llama-3.1-8b", "method": "qlora"}, {"learning_rate": 1.9e-4}),
        ({"model": "llama-3.1-8b", "objective": "dpo"}, {"learning_rate": 7e-7}),
        ({"from_scratch": True}, {"adam_beta2": 0.95, "weight_decay": 0.1, "async_save": True}),
        ({"model": "tiny"}, {"adam_beta2": 0.95, "weight_decay": 0.1, "async_save": True}),
        ({"recipe": "pretrain", "weight_decay": 0.2}, {"adam_beta2": 0.95, "weight_decay": 0.2}),
        ({"from_scratch": True, "optimizer": "sgd"}, {"weight_decay": 1e-4}),
        ({"from_scratch": True, "save_every": "0"}, {"async_save": False}),
    ],
    ids=str,
)
def test_defaults_follow_the_purpose_and_the_model_and_give_way_to_the_user(flags, expected):
    flags = {"model": "smollm2-135m", "data": ("a.txt",), "device": "cpu"} | flags
    settings = make_job(find_model(flags["model"]).spec, with_recipe(Settings.of(**flags)), 1).settings
    assert settings.values(expected) == expected
    assert settings.given == flags.keys()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("count", "length", "ranks", "values", "expected"),
    [
        # Three epochs of 100 sequences are 50 updates of 6, and 43 of 7.
        (100, 200, 1, {}, (256, 6, 50)),
        (100, 200, 1, {"method": "full"}, (256, 6, 50)),
        (300, 200, 1, {}, (256, 16, 57)),
        (100, 200, 2, {}, (256, 6, 50)),
        # 160 rows fill 20 sequences of 256, and 40 of 128.
        (160, 32, 1, {}, (128, 2, 60)),
        (160, 32, 1, {"seq_len": 256}, (256, 1, 60)),
        (160, 32, 1, {"global_batch_size": 8}, (32, 8, 60)),
        (160, 32, 1, {"max_steps": 3}, (256, 16, 3)),
        (160, 32, 1, {"max_steps": 70}, (256, 16, 70)),
        (160, 32, 1, {"max_steps": 70, "epochs": 3.0}, (128, 2, 60)),
        (6, 100, 1, {}, (128, 1, 54)),
        (6, 100, 1, {"epochs": 2.0}, (128, 1, 12)),
        (6, 100, 2, {"strategy": "easgd"}, (128, 2, 30)),
        # Pre-training gets one epoch.
        (100, 200, 1, {"recipe": None}, (256, 2, 50)),
    ],
    ids=str,
)
def test_the_batch_is_the_largest_that_gives_enough_updates(train, count, length, ranks, values, expected):
    run = train(ranks, **FINE_TUNE | {"data": rows(train, (count, length))} | values)
    assert settled(run, *SHAPE) == expected
    assert settled(run, "keep_best") == (False,), "nothing is held out"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("count", "length", "values", "share"),
    [
        (100, 20, {}, 0.1),
        (800, 20, {"global_batch_size": 2}, 0.04),
        (3000, 20, {}, 0.02),
        (100, 20, {"val_split": 0.02}, 0.02),
        (100, 20, {"recipe": None}, 0.02),
    ],
    ids=str,
)
def test_a_small_fine_tune_holds_out_enough_rows_to_choose_by(train, count, length, values, share):
    run = train(**FINE_TUNE | {"data": rows(train, (count, length)), "val_split": None} | values)
    assert settled(run, "val_split") == (share,)


@pytest.mark.parametrize(("count", "keeps"), [(70, False), (80, True)])
def test_a_few_held_out_rows_do_not_choose_the_best_step(train, count, keeps):
    run = train(**FINE_TUNE | {"data": rows(train, (count, 20)), "val_split": None})
    assert settled(run, "val_split", "keep_best") == (0.1, keeps)


def test_a_branch_is_sized_to_its_own_data(train, tmp_path):
    small = Path(*rows(train, (20, 30))).rename(tmp_path / "small.jsonl")
    parent = train(**FINE_TUNE | {"data": (str(small),), "val_split": None})
    names = ("global_batch_size", "val_split", "eval_every", "keep_best")
    assert settled(parent, *names) == (1, 0.1, 5, False)
    stage = dict.fromkeys(train.defaults.keys() - {"device", "threads", "data", "max_steps"})
    train.defaults["max_steps"] = None
    stage |= {"branch": parent.folder, "stop_after": 2}
    larger = train(**stage, data=rows(train, (1632, 30)), epochs=1.0)
    assert settled(larger, *names, "max_steps") == (16, 0.02, 10, True, 101)
    still_small = train(**stage, data=rows(train, (120, 30)), epochs=1.0)
    assert settled(still_small, "global_batch_size", "max_steps") == (2, 55)
    moved = train(**stage, data=(shutil.copy(small, str(tmp_path / "moved.jsonl")),), max_steps=201)
    assert settled(moved, *names) == (1, 0.1, 20, False)


@pytest.mark.parametrize(
    ("count", "length", "epochs"), [(40_000, 100, 3), (70_000, 100, 2), (1_000_000, 10, 1), (20_000, 4000, 1)]
)
def test_much_data_is_repeated_less(count, length, epochs):
    assert usual_epochs(Settings.of(model="some/model"), [Contents(count, count * length)]) == epochs


def test_long_rows_are_trained_to_their_ends(train):
    run = train(**FINE_TUNE, model=long_model(train), data=rows(train, (20, 1100)))
    assert settled(run, *SHAPE) == (1152, 1, 60)
    assert run.column("targets") == [1099]


@pytest.mark.long
def test_one_long_row_leaves_the_tokens_of_a_step_as_they_were(train):
    run = train(**FINE_TUNE, model=long_model(train), data=rows(train, (1, 2040), (1200, 256)))
    assert settled(run, "seq_len", "global_batch_size") == (2048, 8)


@pytest.mark.long
def test_a_long_held_out_row_counts_and_long_text_does_not(train, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("word " * 2000)
    model = train.model(max_position_embeddings=4096, num_hidden_layers=1, vocab_size=300)
    values = FINE_TUNE | {"model": model, "data": (str(text),)}
    assert settled(train(**values), "seq_len") == (1024,)
    assert settled(train(**values, eval_data=rows(train, (1, 1100))), "seq_len") == (1152,)


def test_rows_past_the_model_are_refused_until_the_user_cuts_them(train, cluster, tmp_path):
    words = ["train", "--model", train.model(), "--from-scratch", "--data", *rows(train, (9, 20), (1, 300))]
    words += ["--output-dir", tmp_path / "run", "--max-steps", 1]
    message = refusal(cluster, *words)
    assert "300 tokens" in message and "--seq-len 256" in message and not (tmp_path / "run").exists()
    assert command(cluster, *words, "--seq-len", 256)[0] == 0


@pytest.mark.long
def test_rows_past_the_memory_are_refused(train, cluster, tmp_path):
    model = train.model(max_position_embeddings=1 << 20, hidden_size=1 << 14, num_hidden_layers=8)
    words = ["--model", model, "--from-scratch", "--recompute", 0, "--data", *rows(train, (1, 1_000_000))]
    message = refusal(cluster, "train", *words, "--output-dir", tmp_path / "run")
    assert "The longest row needs --seq-len 1000064" in message and "does not fit" in message


@pytest.mark.long
def test_a_branch_does_not_cut_new_rows_at_its_parents_length(train, cluster, tmp_path):
    parent = train(**FINE_TUNE, data=rows(train, (6, 30)))
    words = ["train", "--branch", parent.folder, "--output-dir", tmp_path / "branch", "--max-steps", 2]
    longer = write_rows(tmp_path / "longer.jsonl", [{"input_ids": [5] * 99, "labels": [-100] + [5] * 98}])
    assert "Give --seq-len 128" in refusal(cluster, *words, "--data", longer)


@pytest.mark.long
@pytest.mark.parametrize(("prompt", "seq_len"), [(30, 64), (1100, 1152)])
def test_pairs_get_the_room_that_the_longest_needs(train, prompt, seq_len):
    pair = {"prompt_ids": [5] * prompt, "chosen_ids": [6] * 10, "rejected_ids": [7] * 5}
    data = (write_rows(train.folder / "pairs.jsonl", [pair] * 40),)
    run = train(**FINE_TUNE, model=long_model(train), data=data, objective="dpo")
    assert settled(run, *SHAPE) == (seq_len, 2, 60)


def test_a_trained_model_needs_data_and_then_nothing_else(train, cluster, tmp_path):
    words = ["train", "--model", base_model(train), "--output-dir", tmp_path / "run", "--stop-after", 1]
    assert "--data" in refusal(cluster, *words) and not (tmp_path / "run").exists()
    status, out, err = command(cluster, *words, "--data", *rows(train, (300, 200)))
    chosen = "--val-split 0.1 --seq-len 256 --epochs 3 --global-batch-size 16 --eval-every 5 --keep-best"
    assert status == 75 and f"Chosen for this data: {chosen}" in out and "warning" not in err


@pytest.mark.long
def test_a_fine_tune_evaluates_often_and_resumes_as_it_began(train, cluster):
    values = OPEN | {"model": base_model(train, num_hidden_layers=1), "from_scratch": None, "val_split": 0.2}
    whole, run = train(**values), train(**values, stop_after=3)
    assert settled(whole, "keep_best") == (True,)
    evaluations = sum("eval_loss" in line for line in whole.metrics)
    assert len(whole.metrics) >= UPDATES and abs(evaluations - EVALUATIONS) <= 2
    train(**values, output_dir=run.folder, resume="auto", stop_after=5)
    assert command(cluster, "train", "--output-dir", run.folder, "--resume", "auto", "--threads", 1)[0] == 0
    assert_same_bits(run.tensors(), whole.tensors())


@pytest.mark.long
def test_an_adapter_keeps_its_shape_and_a_checkpoint_its_settings(train, cluster, tmp_path):
    first = train(method="lora", lora_rank=2, lora_alpha=0.5, lora_targets="q_proj", max_steps=1)
    run = train(**FINE_TUNE, model=exported(first.folder, tmp_path / "adapter"), from_scratch=None)
    assert settled(run, "lora_rank", "lora_alpha", "lora_targets") == (2, 0.5, "q_proj")
    words = ["--output-dir", first.folder, "--resume", "auto", "--recipe", "finetune"]
    assert "--recipe is finetune, but" in refusal(cluster, "train", *words)


@pytest.mark.long
def test_a_plan_leaves_the_batch_to_the_data(train, cluster, tmp_path):
    words = ["--model", base_model(train), "--val-split", 0, "--data"]
    data, tokens, plan = *rows(train, (100, 200)), tmp_path / "tokens.h5", tmp_path / "plan.h5"
    assert command(cluster, "prepare", *words, data, "--output", tokens)[0] == 0
    planning = ["plan", "--method", "lora", "--device", "cpu", "--json", *words]
    counted = json.loads(command(cluster, *planning, tokens)[1])
    assert (counted["lora_alpha"], counted["global_batch_size"], counted["steps"]) == (32, 6, 50)
    figures = json.loads(command(cluster, *planning, data, "--output", plan)[1])
    assert any("fits the batch" in line for line in figures["advice"])
    for name, flags in {"file": ["--plan", plan], "printed": shlex.split(figures["command"])[2:]}.items():
        assert command(cluster, "train", *flags, "--stop-after", 1, "--output-dir", tmp_path / name)[0] == 75
        assert settled(Run(tmp_path / name), "global_batch_size", "max_steps") == (6, 50)


def test_targets_may_be_words_of_their_own(capsys):
    assert main(["plan", "--json", "--method", "lora", "--lora-targets", "q_proj", "v_proj"]) == 0
    assert "--lora-targets q_proj,v_proj" in json.loads(capsys.readouterr().out)["command"]


def test_an_absurd_rank_is_refused_before_any_planning(cluster, tmp_path):
    words = ["--method", "lora", "--lora-rank", 10**12, "--zero-stage", 3, "--output-dir", tmp_path / "run"]
    assert "--lora-rank is" in refusal(cluster, "train", *words)


@pytest.mark.parametrize("ranks", [(2, 1), (4, 2)])
def test_groups_by_node_need_nodes_that_are_alike(ranks):
    hardware = Hardware("cpu", tuple(Node(each, 1 << 34) for each in ranks))
    settings = Settings.of(device="cpu", strategy="diloco", sync_group="node")
    with pytest.raises(InputError, match="as many ranks on every node"):
        choose(find_model("tiny").spec, settings, hardware, hardware)
