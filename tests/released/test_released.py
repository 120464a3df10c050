"""What users have keeps working. dcc317c/ holds what that release wrote; earlier/ is older, in the same formats."""

import json
import re
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from hpcopt.config.settings import Settings
from hpcopt.data.batches import stored_index
from hpcopt.data.batches.corpus import open_corpus
from hpcopt.data.tokens.token_file import TokenFile
from hpcopt.store.checkpoint import Checkpoint
from tests.data.helpers import epoch, stored_rows
from tests.released import files, names, settings
from tests.released.project import HERE, Project, assert_holds, recorded

ROUNDING = {"fp32": 1e-4, "fp16": 5e-3}
"""Other processors add in another order."""


@pytest.fixture
def project(cluster, tmp_path):
    return Project(cluster, tmp_path)


@pytest.mark.parametrize("name", files.CHECKPOINTS)
def test_a_checkpoint_goes_on_to_the_losses_that_it_had(project, name):
    rounding = ROUNDING["fp16" if "fp16" in name else "fp32"]
    assert_holds(files.after_checkpoint(project, name), recorded("files")[name], rounding)


@pytest.mark.parametrize("strategy", files.API)
def test_the_apis_state_goes_on_to_the_losses_that_it_had(project, strategy):
    assert_holds(files.after_api_state(project, strategy), recorded("files")[f"api {strategy}"], 1e-6)


def test_a_token_file_is_trained_on(project):
    assert_holds(files.after_tokens(project), recorded("files")["tokens"], ROUNDING["fp32"])


def test_a_plan_is_inspected_submitted_and_run(project):
    assert_holds(files.after_plan(project), recorded("files")["plan"], ROUNDING["fp32"])


def test_a_benchmark_calibrates_a_plan_and_is_compared(project):
    def seconds(calibration):
        return project.json(f"plan --config deep.toml --device cpu --calibration {calibration}")["step_s"]

    slower = json.loads((project.folder / "benchmark.json").read_text())
    for figure in slower["figures"]:
        for key in ("value", "low", "high"):
            figure[key] *= 0.1 if figure["better"] == "higher" else 10
    (project.folder / "slower.json").write_text(json.dumps(slower))
    assert seconds("slower.json") > seconds("benchmark.json")
    project.run("bench compare benchmark.json benchmark.json")
    project.run("bench compare benchmark.json slower.json", status=1)


def test_the_earliest_checkpoint_and_plan(project):
    shutil.copytree(HERE / "earlier", project.folder / "earlier")
    assert_holds(
        project.json("inspect earlier/checkpoint.h5"), {"format_version": 1, "step": 3, "verified": 33}
    )
    paths = "--model earlier/config.json --data earlier/rows.jsonl --output-dir run"
    project.run(f"train --resume earlier/checkpoint.h5 {paths}", 2)
    losses = json.loads((HERE / "earlier" / "losses.json").read_text())[3:]
    assert_holds([line["loss"] for line in project.metrics()], losses, ROUNDING["fp32"])
    plan = {
        "format_version": 1,
        "model": "tiny",
        "parameters": 853_376,
        "layout": {"tp": 2, "pp": 2, "dp": 2},
    }
    assert_holds(
        project.json("inspect earlier/plan.h5"), plan | {"hardware": {"nodes": 2, "gpus_per_node": 4}}
    )


def test_a_plan_of_version_2_leaves_to_the_data_what_it_could_not_know(project):
    shutil.copy(HERE / "version-2" / "plan.h5", project.folder)
    assert project.json("inspect plan.h5")["format_version"] == 2
    project.run(
        "train --plan plan.h5 --model base --data rows.jsonl --output-dir run --stop-after 1", status=75
    )
    settings = project.summary()["settings"]
    assert (settings["lora_alpha"], settings["lora_targets"], settings["seed"]) == (32, "all-linear", 4)
    assert settings["global_batch_size"] < 16 and settings["seq_len"] < 256


def test_a_checkpoint_of_version_2_with_a_replica_ahead(project):
    """Its run was stopped by a signal, with a packed exchange in flight."""
    facts = json.loads((HERE / "version-2" / "facts.json").read_text())
    path = shutil.copy(HERE / "version-2" / "checkpoint.h5", project.folder)
    with closing(Checkpoint(Path(path))) as checkpoint:
        assert checkpoint.state.ahead
    assert_holds(project.json("inspect checkpoint.h5"), facts["inspect"])
    paths = "--model small --data rows.jsonl --eval-data held-out.jsonl --output-dir run"
    project.run(f"train --resume checkpoint.h5 {paths}", 2)
    assert_holds([line["loss"] for line in project.metrics()], facts["losses"], ROUNDING["fp32"])


def test_a_checkpoint_of_version_3_with_token_rows(project):
    facts = json.loads((HERE / "version-3" / "facts.json").read_text())
    shutil.copy(HERE / "version-3" / "checkpoint.h5", project.folder)
    assert_holds(project.json("inspect checkpoint.h5"), facts["inspect"])
    paths = "--model base --data rows.jsonl --eval-data held-out.jsonl --output-dir run"
    project.run(f"train --resume checkpoint.h5 {paths}")
    assert_holds([line["loss"] for line in project.metrics()], facts["losses"], ROUNDING["fp32"])


def test_a_checkpoint_of_version_4(project):
    shutil.copy(HERE / "version-4" / "checkpoint.h5", project.folder)
    assert_holds(project.json("inspect checkpoint.h5"), {"format_version": 4, "step": 3})
    paths = "--model base --data rows.jsonl --eval-data held-out.jsonl --output-dir run"
    project.run(f"train --resume checkpoint.h5 {paths}")
    losses = json.loads((HERE / "version-4" / "facts.json").read_text())["losses"]
    assert_holds([line["loss"] for line in project.metrics()], losses, ROUNDING["fp32"])


def test_a_pool_of_version_1(project):
    """Its job of two ranks was killed with three rounds since the checkpoint, and its last push not yet merged."""
    shutil.copytree(HERE / "pool-1" / "run", project.folder / "run")
    project.run("train --pool run --model small --data rows.jsonl --eval-data held-out.jsonl")
    found = {
        "eval_loss": project.summary()["eval_loss"],
        "losses": [line["loss"] for line in project.metrics()],
    }
    assert_holds(found, json.loads((HERE / "pool-1" / "facts.json").read_text()), ROUNDING["fp32"])


def test_a_token_file_of_version_2_with_pairs(project):
    shutil.copy(HERE / "version-2" / "pairs.h5", project.folder)
    with closing(TokenFile(project.folder / "pairs.h5")) as file:
        assert file.format_version == 2 and file.contents.pairs
        assert [part.tolist() for part in file.read(0, 5)] == [[1, 2, 3, 1, 4], [-100, 2, 3, -100, 4]]
    project.run("train --model base --objective dpo --data pairs.h5 --seq-len 8 --epochs 1 --output-dir run")
    assert project.metrics()[0]["targets"] == 1


def test_a_token_file_of_version_3_with_parts_and_an_index(monkeypatch):
    """Its text runs through three parts. The index must still fit what the packing gives."""
    path, packing = HERE / "version-3" / "tokens.h5", Settings.of(seq_len=16, val_split=0.2)
    text = "".join(f"line {n}\n" for n in range(30))
    with closing(TokenFile(path)) as file:
        assert (file.format_version, len(file.contents.parts)) == (3, 4)
    rows = [([*text.encode(), 256],) * 2, *(([n, 7, 8], [-100, 7, 8]) for n in range(5))]
    assert stored_rows(path) == rows

    def sequences():
        with closing(open_corpus(packing, 257, path)) as corpus:
            return [[s.tokens.tolist() for s in epoch(side)] for side in (corpus.train, corpus.held_out)]

    packed = sequences()
    monkeypatch.setattr(stored_index, "FEWEST_ROWS", 1)
    monkeypatch.setattr(stored_index, "build_index", None)
    assert all(packed) and sequences() == packed


def test_a_base_with_one_nan_is_named_each_time(project):
    [path] = (project.folder / "base").glob("*.safetensors")
    tensors, name = load_file(path), "model.layers.0.mlp.up_proj.weight"
    tensors[name][1, 1] = float("nan")
    save_file(tensors, path)
    train = "train --config small.toml --model base --method lora --output-dir run --resume auto"
    for line in (train, train, "export lora.h5 --base base --merge --to merged"):
        done = project.attempt(line)
        assert done.returncode == 1 and name in done.stderr
    assert not (project.folder / "merged").exists()


def test_flags_keep_their_names_and_choices(cluster):
    found = {f"{c} {name}": facts for c in names.COMMANDS for name, facts in names.flags(cluster, c).items()}
    released = recorded("flags")
    for name, facts in found.items():
        before = released.get(name, {"required": False})
        assert before["required"] or not facts["required"], f"{name} is now required"
        facts["required"] = before["required"]
    assert_holds(found, released)


@pytest.mark.parametrize("name", names.OUTPUTS)
def test_json_keys(project, name):
    released = {key: kind for key, kind in recorded("keys")[name].items() if "settings." not in key}
    assert_holds(names.keys(names.OUTPUTS[name](project)), released)


@pytest.mark.sweep(quick=12)
@pytest.mark.parametrize("name", settings.CASES)
def test_flags_and_run_files_mean_what_they_did(project, name):
    found, released = (
        settings.outcome(project, name, settings.UPGRADE_STEPS.get(name, "")),
        recorded("settings")[name],
    )
    # Whether a run ends before its --stop-after depends on the defaults.
    assert found.pop("status") in ((0, 75) if released.pop("status") in (0, 75) else (2,)), found.get("error")
    if "error" in released:  # It may be reworded, but names the same flag or key.
        cause = re.search(r"--[a-z0-9-]+|'lr'|seq-len", released["error"])[0]
        assert found["error"].count("hpcopt: error:") == 1 and cause in found["error"]
        return
    given = {name: value for name, value in released["settings"].items() if name != "zero"}
    assert_holds(found, released | {"settings": given})
