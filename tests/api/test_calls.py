"""`fit`, `evaluate`, `generate` and `export` give what the commands give."""

import json
import subprocess
from unittest import mock

import numpy as np
import pytest

import hpcopt
from hpcopt.comm.group import Group
from tests.data.templates import QWEN3
from tests.support.launch import command as launching
from tests.support.using import command

ROWS = [{"prompt": f"{a} + {b} =", "completion": f" {a + b}"} for a in range(8) for b in range(6)]
SHORT = {
    "max_steps": 3,
    "seq_len": 32,
    "global_batch_size": 4,
    "val_split": 0.2,
    "device": "cpu",
    "threads": 1,
}


def _on_ranks(world, name, arguments, keywords):
    lines = []
    keywords = keywords | ({"on_step": lines.append} if name == "fit" else {})
    with mock.patch.object(Group, "world", lambda: world):
        return getattr(hpcopt, name)(*arguments, **keywords), lines


@pytest.fixture
def call(cluster):
    def call(name, *arguments, ranks=1, **keywords):
        results = cluster.run(ranks, _on_ranks, name, arguments, keywords)
        assert not any(lines for _, lines in results[1:])
        call.lines = results[0][1]
        return results[-1][0]

    return call


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [2, 1])
def test_from_rows_to_answers(call, cluster, tmp_path, ranks):
    run, file = tmp_path / "run", tmp_path / "rows.jsonl"
    summary = call("fit", ranks=ranks, data=ROWS, output_dir=run, **SHORT)
    assert summary == json.loads((run / "summary.json").read_text()) and not list(tmp_path.glob(".*"))
    logged = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [line["loss"] for line in call.lines] == logged and len(logged) == 3

    file.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    same = call("fit", ranks=ranks, data=[file], output_dir=tmp_path / "same", **SHORT)
    assert same["loss"] == summary["loss"]
    assert call("evaluate", run, ranks=ranks)["eval_loss"] == pytest.approx(summary["eval_loss"], abs=1e-5)

    folder = call("export", run, tmp_path / "model", ranks=ranks)
    answers = call("generate", folder, ["1 + 2 =", "3 +"], max_new_tokens=5, ranks=ranks)
    printed = command(cluster, "generate", run, "--prompt", "3 +", "--max-new-tokens", 5)[1]
    assert [answer["prompt"] for answer in answers] == ["1 + 2 =", "3 +"] and printed == answers[1][
        "completion"
    ] + "\n"
    assert call("generate", run, data=ROWS[:2], max_new_tokens=1)[1]["reference"] == " 1"


@pytest.mark.long
def test_rows_resume_a_run(call, tmp_path):
    rows = [{"input_ids": np.arange(n, n + 9)} for n in range(40)]
    whole = call("fit", data=rows, output_dir=tmp_path / "whole", **SHORT)
    assert call("fit", data=rows, output_dir=tmp_path / "run", stop_after=1, **SHORT)["status"] != "completed"
    assert (
        call("fit", data=rows, output_dir=tmp_path / "run", resume="auto", **SHORT)["loss"] == whole["loss"]
    )


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "message"),
    [
        ("fit", (), {"lr": 0.1}, "hpcopt.fit: unknown key 'lr'. Did you mean learning_rate?"),
        ("fit", (), {"max_steps": "3"}, "max_steps is '3'. Give a whole number"),
        ("fit", (), {"data": []}, "data is empty"),
        (
            "fit",
            (),
            {"data": [{"text": "a"}, {"text": b"b"}]},
            "row 2 of data cannot be used: JSON has no bytes",
        ),
        ("fit", (), {"data": {"text": ["a"]}}, "row 1 of data cannot be used: it is a str"),
        ("evaluate", ("tiny",), {"max_steps": 3}, "hpcopt.evaluate does not take max_steps"),
        ("generate", ("tiny",), {}, "either prompts or data"),
        ("export", ("tiny", "out"), {"dtype": "int8"}, "dtype is 'int8'"),
    ],
)
def test_bad_input_is_raised_on_every_rank(call, tmp_path, name, arguments, keywords, message):
    own = {"output_dir": tmp_path / "run"} if name == "fit" else {}
    with pytest.raises(hpcopt.InputError, match=message):
        call(name, *arguments, ranks=2, **keywords, **own)


def test_a_system_message(call, cluster, tmp_path):
    (template := tmp_path / "t.jinja").write_text(QWEN3)
    call(
        "fit",
        data=ROWS,
        output_dir=(run := tmp_path / "run"),
        chat_template=template,
        **SHORT | {"seq_len": 128},
    )
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    sampling = {"max_new_tokens": 12, "temperature": 0.05}
    [given], [own], [none] = (
        call("generate", run, **asked, **sampling)
        for asked in (
            {"prompts": "Hi", "system": "Be brief."},
            {"data": [{"messages": chat}]},
            {"prompts": "Hi"},
        )
    )
    assert given["completion"] == own["completion"] != none["completion"]
    with pytest.raises(hpcopt.InputError, match="line 1: The row has a system message of its own"):
        call("generate", run, data=[{"messages": chat}], system="Be long.")
    status, _, said = command(
        cluster, "generate", run, "--prompt", "Hi", "--system", "Be brief.", "--no-chat"
    )
    assert status == 2 and "--system would be ignored with --no-chat" in said


@pytest.mark.long
def test_an_error_of_one_rank_ends_the_others(tmp_path):
    script = f"import hpcopt; hpcopt.fit(output_dir='run', on_step=lambda line: 1 / 0, **{SHORT})"
    done = subprocess.run(
        launching(2, "-c", script, seconds=60), cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode not in (0, 124) and "ZeroDivisionError" in done.stderr
