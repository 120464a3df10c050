"""Runs that learn from answers which are marked good or bad."""

import csv

import pytest

from hpcopt.errors import InputError
from tests.support.runs import counting_pairs, marked_answers, write_rows
from tests.support.using import command

long = pytest.mark.long


@pytest.fixture
def kto(train, tmp_path):
    train.defaults |= {
        "objective": "kto",
        "data": (write_rows(tmp_path / "marked.jsonl", marked_answers(60)),),
    }
    return train


@pytest.mark.parametrize(("ranks", "values"), [(1, {}), pytest.param(2, {"strategy": "async"}, marks=long)])
def test_good_answers_gain_and_bad_ones_lose(kto, ranks, values):
    run = kto(ranks, max_steps=30, **values)
    assert run.metrics[0]["loss"] == pytest.approx(0.5, abs=0.02) and run.metrics[0]["targets"] == 6
    last = run.metrics[-1]
    assert last["eval_loss"] < 0.4 and last["eval_chosen_reward"] > 0 > last["eval_rejected_reward"]
    assert "the good answers are scored" in command(kto.cluster, "eval", run.folder)[1]


@pytest.mark.long
def test_a_resume_on_another_layout_gives_the_same_losses(kto):
    whole, first = kto(), kto(stop_after=4)
    resumed = kto(2, output_dir=first.folder, resume="auto", micro_batch_size=2)
    for name in ("loss", "kl", "good_answers"):
        assert resumed.column(name) == pytest.approx(whole.column(name), abs=1e-4)
    assert any(whole.column("kl"))


def test_a_pair_is_two_answers(kto, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", counting_pairs(3))
    line = kto(data=(pairs,), val_split=0.0, max_steps=1).metrics[0]
    assert (line["targets"], line["good_answers"]) == (6, 3)


def test_labels_as_a_spreadsheet_saves_them(cluster, tmp_path):
    def prepared(label, column="Label", *flags):
        with (path := tmp_path / "marked.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("prompt", "completion", column), ("Is it?", "no", "TRUE"), ("Why?", "so", label)]
            )
        return command(cluster, "prepare", "--objective", "kto", "--data", path, *flags or ("--show", 2))

    shown = prepared("0")[1]
    assert "Answer 1, good" in shown and "Answer 2, bad" in shown and "[[so" in shown
    for label in ("", "4", "maybe"):
        assert "Mark good answers true or 1" in prepared(label)[2]
    assert "needs an answer with a label" in prepared("0", "id")[2]


def test_token_files_do_not_serve_another_objective(kto, tmp_path):
    tokens = kto(max_steps=1).folder / "tokens.h5"
    assert kto(data=(str(tokens),), max_steps=1).summary["status"] == "completed"
    with pytest.raises(InputError, match="was prepared for --objective kto"):
        kto(data=(str(tokens),), objective="dpo")


def test_a_label_judges_the_last_answer_of_a_chat(cluster, tmp_path):
    turns = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "1234", strict=True)
    ]
    (template := tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    rows = write_rows(tmp_path / "chat.jsonl", [{"messages": turns, "kto_tag": False}])
    flags = "--objective", "kto", "--data", rows, "--chat-template", template, "--show", 1
    assert "1;2;3;[[4" in command(cluster, "prepare", *flags)[1]
