"""--data-weights and --tokenizer in whole runs."""

import json
import shutil
from contextlib import closing

import pytest

from hpcopt.errors import InputError
from hpcopt.store.checkpoint import Checkpoint
from tests.data.helpers import PROSE, model_folder, vocabulary
from tests.support.runs import counting_rows, write_rows


@pytest.fixture
def mixed(tmp_path):
    """Every sequence of the second source has 24 tokens."""
    first = write_rows(tmp_path / "a.jsonl", counting_rows(seed=1))
    second = write_rows(tmp_path / "b.jsonl", [{"input_ids": [n, 1] * 12} for n in range(20)])
    return {"data": (first, second), "data_weights": (3.0, 1.0), "eval_every": 5}


def state(run):
    with closing(Checkpoint(run.checkpoints[-1])) as checkpoint:
        return checkpoint.state


@pytest.mark.long
def test_a_mixture_is_the_same_on_other_ranks_and_across_a_resume(train, cluster, mixed):
    alone, run = train(**mixed), train(4, tp=2, stop_after=3, **mixed)
    train(2, output_dir=run.folder, resume="auto", **dict.fromkeys(train.defaults))
    assert run.column("tokens") == alone.column("tokens")
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=1e-4)
    tokens, last = run.summary["source_tokens"], run.metrics[-1]
    assert tokens == alone.summary["source_tokens"] and sum(tokens) == run.summary["tokens"]
    assert tokens[1] % 24 == 0 and tokens[1] / sum(tokens) == pytest.approx(0.25, abs=0.02)

    def scored(*words):
        return json.loads(cluster.hpcopt(1, "eval", run.folder, "--json", *words).stdout)["eval_loss"]

    assert scored() == pytest.approx(last["eval_loss"], rel=1e-4)
    assert scored("--data", mixed["data"][1]) == pytest.approx(last["eval_loss_1"], rel=1e-4)


def test_in_a_branch_each_source_goes_on_where_it_stood(train, mixed):
    parent = train(**mixed | {"max_steps": 4})
    before = state(parent).source_epochs
    turned = {"data": mixed["data"][::-1], "data_weights": (1.0, 0.0), "max_steps": 6}
    branch = train(branch=parent.folder, stop_after=5, **turned)
    train(branch=parent.folder, output_dir=branch.folder, **turned)
    assert (branch.folder / "tokens-0.h5").samefile(parent.folder / "tokens-1.h5")
    first, second = before
    assert state(branch).source_epochs == pytest.approx(
        {first: before[first], second: before[second] + 12 / 17}
    )
    alone = train(branch=parent.folder, data=mixed["data"][1:], max_steps=6)
    theirs = parent.summary["source_tokens"]
    assert branch.summary["source_tokens"] == [theirs[1] + 12 * 24, theirs[0]]
    assert alone.summary["source_tokens"] == [theirs[1] + 12 * 24]
    assert alone.column("loss") == pytest.approx(branch.column("loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"data_weights": (1.0,)}, "one weight for each"),
        ({"data_weights": (1.0, -1.0)}, "finite numbers"),
        ({"data_weights": (0.0, 0.0)}, "one is above 0"),
        ({"objective": "dpo"}, "without --objective sft"),
        ({"tokenizer": "absent.json"}, "does not exist"),
        ({"tokenizer": "any", "from_scratch": None}, "without --from-scratch"),
    ],
    ids=range(6),
)
def test_a_refused_mixture_leaves_nothing(train, mixed, values, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(**mixed | values, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_token_files_of_a_run_that_is_refused_late_are_removed(train, mixed, tmp_path):
    with pytest.raises(InputError, match="No file matches"):
        train(
            **mixed | {"val_split": None, "data": (mixed["data"][0], "absent")}, output_dir=tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


def test_a_named_tokenizer_sizes_the_model_and_stays_with_it(train, cluster, tmp_path):
    folder, text = model_folder(tmp_path / "words"), tmp_path / "a.txt"
    text.write_text(PROSE * 20)
    run = train(tokenizer=folder, data=(str(text),), stop_after=2, max_steps=4)
    bare = shutil.copy(folder / "tokenizer.json", tmp_path / "bare.json")
    assert train(tokenizer=bare, data=(str(text),), max_steps=4).column("loss")[:2] == run.column("loss")
    shutil.rmtree(folder)
    train(output_dir=run.folder, resume="auto", **dict.fromkeys(train.defaults))
    assert cluster.hpcopt(1, "export", run.folder, "--to", tmp_path / "out").returncode == 0
    config = json.loads((tmp_path / "out/config.json").read_text())
    size = len(json.loads(vocabulary("bytes"))["model"]["vocab"])
    assert (config["vocab_size"], config["bos_token_id"], config["eos_token_id"]) == (size, 0, 1)
    assert (tmp_path / "out/tokenizer.json").read_text() == vocabulary("bytes")
