"""Runs that learn from a teacher."""

import json
import shutil

import pytest

from hpcopt.errors import InputError
from tests.support.mixtures import MIXTURES
from tests.support.runs import VOCAB, counting_rows, write_config, write_rows
from tests.support.specimens import SPECIMENS
from tests.support.using import command

long = pytest.mark.long


def exported(train, run):
    assert command(train.cluster, "export", run, "--to", run / "model")[0] == 0
    return run / "model"


@pytest.fixture
def distill(train):
    """The teacher is a run of another family and width, which has learnt to count."""
    teacher = train(
        model=train.model("qwen3", hidden_size=48, vocab_size=VOCAB + 3), max_steps=60, learning_rate=1e-2
    )
    train.defaults |= {"objective": "distill", "teacher": teacher.folder, "max_steps": 4}
    return train


def test_the_student_learns_what_the_teacher_knows(distill):
    run = distill(max_steps=60, learning_rate=1e-2)
    first, last = run.metrics[0], run.metrics[-1]
    assert last["eval_loss"] < first["loss"] / 5 and last["eval_cross_entropy"] < first["cross_entropy"] / 3
    assert run.summary["settings"]["teacher"].endswith(".h5")
    assert command(distill.cluster, "eval", run.folder)[0] == 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "values"),
    [
        (2, {"pp": 2, "micro_batch_size": 1}),
        pytest.param(3, {"pp": 3, "micro_batch_size": 1, "recompute": 1}, marks=long),
        pytest.param(
            4, {"tp": 2, "sequence_parallel": True, "zero_stage": 3, "micro_batch_size": 2}, marks=long
        ),
        pytest.param(2, {"cp": 2, "offload": "params", "offload_activations": True}, marks=long),
    ],
)
def test_a_resume_on_another_layout_gives_the_same_losses(distill, ranks, values):
    whole, first = distill(), distill(stop_after=2)
    resumed = distill(ranks, output_dir=first.folder, resume="auto", **values)
    assert resumed.column("loss") == pytest.approx(whole.column("loss"), abs=1e-4)
    assert resumed.summary["eval_loss"] == pytest.approx(whole.summary["eval_loss"], abs=1e-4)


@long
@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3.5", {"tp": 2}), ("gemma4", {"pp": 2}), ("gpt_oss", {"ep": 2})]
)
def test_a_model_has_nothing_to_learn_from_itself(train, tmp_path, family, layout):
    start = train(model=write_config(tmp_path / "family", (SPECIMENS | MIXTURES)[family]), max_steps=1)
    model = exported(train, start.folder)
    values = {"model": model, "teacher": model, "from_scratch": None, "objective": "distill", "max_steps": 2}
    losses = train(2, **values, **layout).column("loss")
    assert losses[0] == 0


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "values"), [(1, {}), pytest.param(2, {"strategy": "async"}, marks=long)])
def test_on_policy(distill, tmp_path, ranks, values):
    distill.defaults |= {
        "model": exported(distill, distill(max_steps=15, learning_rate=1e-2).folder),
        "from_scratch": None,
    }
    prompts = [{"prompt_ids": row["input_ids"][:4]} for row in counting_rows()]
    values = values | {
        "data": (write_rows(tmp_path / "prompts.jsonl", prompts),),
        "seq_len": None,
        "on_policy": True,
    }
    run = distill(
        ranks,
        max_new_tokens=4,
        max_steps=40,
        num_generations=4,
        global_batch_size=12,
        learning_rate=6e-3,
        **values,
    )
    assert run.summary["loss"] < run.summary["first_loss"] / 2 and run.summary["eval_loss"] > 0
    written = [json.loads(line) for line in (run.folder / "rollouts.jsonl").read_text().splitlines()]
    assert len(written) == 40 * 12 * 4 == sum(run.column("answers")) and "reward" not in written[0]
    assert command(distill.cluster, "report", run.folder, "--output", page := tmp_path / "r.html")[0] == 0
    assert "On-policy distillation loss against" in page.read_text()


def test_plans_count_the_teacher(train):
    flags = (
        "plan",
        "--model",
        "smollm2-135m",
        "--gpu",
        "h100",
        "--gpus-per-node",
        1,
        "--micro-batch-size",
        1,
        "--json",
    )
    plain, taught = (
        json.loads(command(train.cluster, *flags, *more)[1])
        for more in ((), ("--objective", "distill", "--teacher", "llama-3.1-8b"))
    )
    assert (
        13 << 30 < taught["peak_bytes"] - plain["peak_bytes"] < 15 << 30
        and taught["step_s"] > plain["step_s"]
    )


def test_refusals(train, tmp_path):
    from tests.data.helpers import model_folder

    short = train(model=train.model(max_position_embeddings=16), seq_len=16, max_steps=1).folder
    for values, message in (
        ({}, "Name it with --teacher"),
        ({"teacher": train.model()}, "--teacher .* cannot be used"),
        ({"teacher": short}, "The teacher .* --seq-len 24 is past"),
        ({"teacher": short, "z_loss": 0.1}, "--z-loss would be ignored"),
        ({"teacher": short, "objective": "sft"}, "--teacher would be ignored"),
    ):
        with pytest.raises(InputError, match=message):
            train(**{"objective": "distill", "output_dir": tmp_path / "refused"} | values)
        assert not (tmp_path / "refused").exists()
    teacher = exported(train, short)
    words = json.loads((model_folder(tmp_path / "words") / "tokenizer.json").read_text())
    (teacher / "tokenizer.json").write_text(json.dumps(words))
    student = shutil.copytree(teacher, tmp_path / "student")
    words["model"]["vocab"]["another"] = len(words["model"]["vocab"])
    (student / "tokenizer.json").write_text(json.dumps(words))
    with pytest.raises(InputError, match="Its tokenizer is not the student's"):
        train(objective="distill", model=student, teacher=teacher)
