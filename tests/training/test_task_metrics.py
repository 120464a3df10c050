"""Rewards score the answers to held-out prompts in a run that trains on given answers."""

import json

import pytest

from hpcopt.errors import InputError
from hpcopt.training.saving.best import Evaluations
from tests.support.runs import write_rows
from tests.support.using import command

_NOTING = """
import json

def seen(n, **_):
    with open(__file__ + ".seen", "a") as file:
        file.write(json.dumps(n) + "\\n")
    return [0.0] * len(n)
"""


@pytest.fixture
def echo(train, tmp_path):
    """The answer repeats the prompt's last token."""
    prompts = [[10 + n // 4, 50 + n % 4] for n in range(120)]
    rows = [
        {"input_ids": [*p, p[-1], 3], "labels": [-100, -100, p[-1], 3], "n": n} for n, p in enumerate(prompts)
    ]
    train.defaults |= {
        "model": train.model(eos_token_id=3),
        "data": (write_rows(tmp_path / "echo.jsonl", rows),),
    }
    train.defaults |= {"reward": ("exact_match",), "max_new_tokens": 4, "seq_len": 8, "eval_every": 20}
    train.rows = rows
    return train


def test_the_reward_decides_which_step_is_best():
    assert Evaluations([(1, 0.5, 0.2), (2, 0.9, 0.7), (3, 0.8, 0.7), (4, 0.1, 0.6)]).best.step == 3


@pytest.mark.parametrize(("ranks", "values"), [(1, {}), pytest.param(4, {"tp": 2}, marks=pytest.mark.long)])
def test_it_is_what_generate_finds_and_changes_no_loss(echo, tmp_path, ranks, values):
    (noting := tmp_path / "noting.py").write_text(_NOTING)
    run = echo(ranks, max_steps=60, keep_best=True, reward=("exact_match", f"{noting}:seen"), **values)
    plain = echo(ranks, max_steps=60, reward=None, max_new_tokens=None, **values)
    assert (
        run.column("loss") == plain.column("loss") and run.summary["eval_loss"] == plain.summary["eval_loss"]
    )
    assert run.summary["initial_eval_reward"] < 0.2 and run.summary["best_eval_reward"] > 0.8
    held = {n for line in (tmp_path / "noting.py.seen").read_text().splitlines() for n in json.loads(line)}
    assert len(held) == 18
    rows = write_rows(tmp_path / "held.jsonl", [echo.rows[n] for n in held])
    scored = json.loads(command(echo.cluster, "eval", run.folder / "last", "--eval-data", rows, "--json")[1])
    assert scored["eval_loss"] == pytest.approx(run.summary["eval_loss"], abs=1e-5)
    flags = (
        "--data",
        rows,
        "--reward",
        "exact_match",
        "--max-new-tokens",
        4,
        "--output",
        tmp_path / "a.jsonl",
        "--json",
    )
    assert json.loads(command(echo.cluster, "generate", run.folder, *flags)[1])["reward"] == pytest.approx(
        run.summary["best_eval_reward"]
    )


def test_refusals(echo):
    with pytest.raises(InputError, match="this run has none"):
        echo(val_split=0.0)
    with pytest.raises(InputError, match="--pp does not go with --reward"):
        echo(2, pp=2)


def test_only_good_answers_are_references_and_a_test_split_counts(echo, tmp_path):
    (noting := tmp_path / "noting.py").write_text(_NOTING)
    rows = [row | {"label": n % 2, "split": "test"} for n, row in enumerate(echo.rows[:8])]
    held = write_rows(tmp_path / "held.jsonl", rows)
    data = write_rows(tmp_path / "marked.jsonl", [row | {"split": "train"} for row in rows])
    echo(
        objective="kto",
        data=(data,),
        eval_data=(held,),
        val_split=None,
        reward=(f"{noting}:seen",),
        max_steps=1,
    )
    assert set((tmp_path / "noting.py.seen").read_text().splitlines()) == {"[1, 3, 5, 7]"}


@pytest.mark.long
def test_another_reward_seeks_the_best_anew(echo, tmp_path):
    (noting := tmp_path / "noting.py").write_text(_NOTING)
    first = echo(max_steps=80, stop_after=60)
    resumed = echo(max_steps=80, output_dir=first.folder, resume="auto", reward=(f"{noting}:seen",))
    assert (resumed.summary["best_step"], resumed.summary["best_eval_reward"]) == (80, 0)
