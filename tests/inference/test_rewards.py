"""Rewards, alone and in `generate --data`."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from hpcopt.data.rewards import Rewards, Scored
from hpcopt.errors import HpcoptError, InputError
from tests.support.runs import write_rows
from tests.support.using import command

REWARDS = """
import os

def weighted(prompts, completions, completion_ids, size, why, **_):
    assert all(len(ids) == 3 and isinstance(text, str) for ids, text in zip(completion_ids, completions))
    if 4 in size and os.path.exists(__file__ + ".broken"):
        raise KeyError("four")
    return [w * len(prompt) if w else None for w, prompt in zip(size, prompts)]

async def one(completions, **_):
    return [1] * len(completions)
"""


def answer(text, reference=None, place="here", prompt="?", **columns):
    return Scored(place, prompt, text, [1], columns, text, reference)


@pytest.mark.parametrize(
    ("text", "reference", "reward"),
    [
        ("So 3 + 4 is 7.", "3 + 4 = <<3+4=7>>7\n#### 7", 1),
        ("It costs $1,000.00.", "1000", 1),
        ("7, no: 8", "7", 0),
        ("-5", "5", 0),
        ("pages 3-5", "5", 1),
        ("1,2,30", "30", 1),
        ("0.5", "5", 0),
        ("none", "5", 0),
        ("5", "five", None),
    ],
)
def test_the_final_number(text, reference, reward):
    assert Rewards(["final_number"]).score([answer(text, reference)]) == [{"final_number": reward}]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda n, **_: [1 / x for x in n], "line 2: the reward <lambda> failed with ZeroDivisionError"),
        (lambda n, **_: [x or float("nan") for x in n], "line 2: the reward <lambda> gave nan"),
        (lambda n, **_: ["1", "1"], "line 1: the reward <lambda> gave '1'"),
        (lambda n, **_: [1], "gave 1 values for 2 completions"),
        (lambda n, **_: 1.0, "line 1: .* is not iterable"),
    ],
)
def test_a_faulty_reward_is_named_with_its_row(function, message):
    with pytest.raises(HpcoptError, match=message):
        Rewards([function]).score([answer("a", place="line 1", n=1), answer("b", place="line 2", n=0)])


def test_what_is_no_reward_is_refused(tmp_path):
    (tmp_path / "r.py").write_text("x = 1")
    (tmp_path / "bad.py").write_text("import missing_module")
    for name, message in [
        ("exact", "names no function"),
        (f"{tmp_path}/r.py:x", "has no function 'x'"),
        (f"{tmp_path}/bad.py:f", "failed to load"),
    ]:
        with pytest.raises(InputError, match=message):
            Rewards([name])


@pytest.mark.sweep
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_file_is_scored_and_resumes_after_its_reward_failed(train, cluster, tmp_path, suffix):
    run = train(
        model="tiny", data=(write_rows(tmp_path / "t.jsonl", [{"text": "abc " * 99}] * 9),), max_steps=1
    )
    rows = [
        {"prompt": "a" * (n + 1), "size": n, "why": "This column holds a whole sentence."} for n in range(6)
    ]
    data, out, file = tmp_path / f"rows.{suffix}", tmp_path / "out.jsonl", tmp_path / "r.py"
    write_rows(tmp_path / "rows.jsonl", rows)
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    file.write_text(REWARDS)
    (broken := tmp_path / "r.py.broken").touch()
    words = "generate", run.folder, "--data", data, "--output", out, "--max-new-tokens", 3, "--batch-size", 1
    words += "--reward", f"{file}:weighted", f"{file}:one", "--json"
    status, _, said = command(cluster, *words)
    assert status == 1 and " 5: the reward weighted failed with KeyError" in said
    assert len(out.read_text().splitlines()) == 4
    broken.unlink()
    status, printed, said = command(cluster, *words, "--resume", ranks=2)
    assert status == 0, said
    records = [json.loads(line) for line in out.read_text().splitlines()]
    assert [record["rewards"] for record in records] == [
        {"weighted": n * (n + 1) or None, "one": 1} for n in range(6)
    ]
    assert json.loads(printed)["reward"] == pytest.approx(1 + 70 / 6)
