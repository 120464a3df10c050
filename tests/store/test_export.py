"""What export writes, read back by the safetensors library and h5py."""

import errno
import json
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from hpcopt.errors import HpcoptError, InputError
from hpcopt.layout.buffers import BF16, FP16, FP32
from hpcopt.model.init.nf4 import quantise
from hpcopt.store.checkpoint import Checkpoint
from hpcopt.store.hf.export import export, shard_size
from hpcopt.store.hf.safetensors_file import TensorInfo, into_shards
from hpcopt.store.trained_model import open_model
from tests.data.helpers import seeded
from tests.support.launch import python
from tests.support.runs import Trainer, assert_same_bits, read_tensors, write_rows
from tests.support.using import ADAPTERS, base_model, command, edit_json, exported, refusal, score, stored

PREFIX = "base_model.model."


@pytest.fixture(scope="module")
def shared(cluster, tmp_path_factory):
    train = Trainer(cluster, tmp_path_factory.mktemp("export"))
    base = base_model(train, "qwen2")
    train.defaults |= {"model": base, "from_scratch": None, "max_steps": 3}
    return train, base, train(2, tp=2, **ADAPTERS)


def copy_as(base, folder, dtype_of, dtype_name):
    shutil.copytree(base, folder)
    save_file({name: x.astype(dtype_of(x)) for name, x in stored(base).items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", dtype=dtype_name, torch_dtype=dtype_name)
    return folder


def assert_identical(left, right):
    assert {name: (x.dtype, x.shape, x.tobytes()) for name, x in left.items()} == {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in right.items()
    }


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
def test_import_then_export_gives_identical_tensors(shared, tmp_path, dtype):
    train, base, _ = shared
    model = copy_as(base, tmp_path / "model", lambda x: dtype, dtype.name)
    run = train(4, model=model, tp=2, pp=2, learning_rate=0.0, max_steps=1)
    for name, source in {"direct": model, "through a run": run.folder}.items():
        assert_identical(stored(exported(source, tmp_path / name)), stored(model))
        assert read_json(tmp_path / name / "config.json") == read_json(model / "config.json")


def test_a_model_of_mixed_types_keeps_each(shared, tmp_path):
    model = copy_as(shared[1], tmp_path / "model", lambda x: BF16 if x.ndim == 2 else FP32, "bfloat16")
    assert_identical(stored(exported(model, tmp_path / "out")), stored(model))


def test_a_fine_tune_too_small_for_bf16_is_kept_unless_that_type_is_asked_for(shared, cluster, tmp_path):
    train, base, _ = shared
    model = copy_as(base, tmp_path / "model", lambda x: BF16, "bfloat16")
    run = train(model=model, learning_rate=1e-7, precision="bf16", keep_best=False)
    assert_identical(stored(exported(run.folder, tmp_path / "auto")), run.tensors("model"))
    config = read_json(tmp_path / "auto/config.json")
    assert config["dtype"] == config["torch_dtype"] == "float32"
    status, out, _ = command(cluster, "export", run.folder, "--to", tmp_path / "narrow", "--dtype", "bf16")
    assert status == 0 and "rounded" in out
    assert_identical(
        stored(tmp_path / "narrow"), {n: x.astype(BF16) for n, x in run.tensors("model").items()}
    )


def test_shards_written_in_small_pieces_hold_what_their_index_says(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("HPCOPT_CHUNK_ELEMENTS", "70")
    out = exported(shared[1], tmp_path / "out", shard_bytes=30_000)
    index, files = read_json(out / "model.safetensors.index.json"), sorted(out.glob("*.safetensors"))
    assert len(files) > 5 and files[-1].name == f"model-{len(files):05d}-of-{len(files):05d}.safetensors"
    assert index["weight_map"] == {name: file.name for file in files for name in load_file(file)}
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in stored(out).values())
    assert_identical(stored(exported(out, tmp_path / "again")), stored(shared[1]))


@seeded(100)
@given(st.lists(st.integers(1, 50), max_size=12), st.integers(1, 400))
def test_shards_keep_the_order_and_pass_the_limit_only_for_a_single_tensor(sizes, most):
    entries = [TensorInfo(str(number), (size,), FP32) for number, size in enumerate(sizes)]
    shards = into_shards(entries, most)
    assert [entry for shard in shards for entry in shard] == entries
    assert all(len(shard) == 1 or 0 < sum(entry.nbytes for entry in shard) <= most for shard in shards)


def test_memory_stays_far_below_the_largest_tensor(train, tmp_path, monkeypatch):
    run = train(
        model=train.model(vocab_size=60_000), max_steps=1, val_split=0.0, **ADAPTERS | {"method": "qlora"}
    )
    monkeypatch.setenv("HPCOPT_CHUNK_ELEMENTS", "50000")
    tracemalloc.start()
    exported(run.folder, tmp_path / "out", merge=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stored(tmp_path / "out")["lm_head.weight"].nbytes / 4


def test_an_adapter_holds_the_checkpoints_tensors_and_needs_no_base(shared, tmp_path):
    _, base, run = shared
    base.rename(tmp_path / "away")
    try:
        out = exported(run.folder, tmp_path / "out")
    finally:
        (tmp_path / "away").rename(base)
    assert_identical(stored(out), {PREFIX + name: x for name, x in run.tensors("model").items()})
    config = read_json(out / "adapter_config.json")
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (3, 6, str(base))
    assert len(config["target_modules"]) == 7 and not (out / "config.json").exists()


@pytest.mark.sweep
@pytest.mark.parametrize(("method", "precision"), [("lora", "fp32"), ("qlora", "fp32"), ("qlora", "bf16")])
def test_adapters_are_merged_onto_the_base_that_training_saw(shared, cluster, tmp_path, method, precision):
    train, base, _ = shared
    run = train(2, tp=2, precision=precision, **ADAPTERS | {"method": method})
    merged, adapters = stored(exported(run.folder, tmp_path / "merged", merge=True)), run.tensors("model")
    for name, weight in stored(base).items():
        a, b = (adapters.get(name.replace(".weight", f".lora_{half}.weight")) for half in "AB")
        adapted = name.endswith("proj.weight")
        seen = quantise(weight).values() if adapted and method == "qlora" else weight
        seen = seen.astype(BF16).astype(FP32) if precision == "bf16" else seen
        assert not adapted or np.abs(b).max() > 1e-3
        np.testing.assert_allclose(merged[name], seen + 2 * b @ a if adapted else seen, rtol=0, atol=1e-7)
    by_default = stored(exported(run.folder, tmp_path / "default"))
    adapter = exported(run.folder, tmp_path / "adapter", merge=False)
    assert_same_bits(by_default, merged if method == "qlora" else stored(adapter))
    assert_same_bits(stored(exported(adapter, tmp_path / "later", merge=True)), merged)
    data = {"data": train.defaults["data"], "seq_len": 24, "val_split": 0.15}
    if precision == "fp32":
        for model in (tmp_path / "merged", adapter):
            assert score(cluster, model, **data).eval_loss == pytest.approx(
                run.summary["eval_loss"], abs=1e-5
            )


def test_an_adapter_on_random_weights_brings_its_base_along(train, cluster, tmp_path):
    run = train(seed=5, **ADAPTERS)
    exported(run.folder, tmp_path / "out").rename(tmp_path / "moved")
    data = {"data": train.defaults["data"], "seq_len": 24, "val_split": 0.15}
    for model in (tmp_path / "moved", exported(run.folder, tmp_path / "merged", merge=True)):
        assert score(cluster, model, **data).eval_loss == pytest.approx(run.summary["eval_loss"], abs=1e-5)


def test_a_base_that_moved_can_be_named_and_a_different_one_is_refused(shared, cluster, tmp_path):
    train, base, _ = shared
    first, moved, other = (shutil.copytree(base, tmp_path / name) for name in ("first", "moved", "other"))
    run, out = train(model=first, **ADAPTERS), tmp_path / "out"
    adapter = exported(run.folder, tmp_path / "adapter")
    shutil.rmtree(first)
    weights = stored(other)
    weights["model.layers.1.mlp.up_proj.weight"][7, 7] += 1e-6
    save_file(weights, other / "model.safetensors")
    data = ("--data", *train.defaults["data"])
    for words in (
        ("export", run.folder, "--to", out, "--merge"),
        ("export", adapter, "--to", out),
        ("eval", run.folder),
        ("eval", adapter, *data),
    ):
        assert "if it has moved, name it with --base" in refusal(cluster, *words)
        assert "are not those that the adapters" in refusal(cluster, *words, "--base", other)
    assert "are not those" in refusal(cluster, "export", run.folder, "--to", out, "--base", other)
    assert not list(tmp_path.glob("out*"))
    assert score(cluster, run.folder, base=moved).eval_loss == pytest.approx(
        run.summary["eval_loss"], abs=1e-6
    )
    config = read_json(exported(run.folder, out, base=moved) / "adapter_config.json")
    assert config["base_model_name_or_path"] == str(moved)
    edit_json(moved / "config.json", rope_theta=5.0)
    assert "config.json" in refusal(cluster, "eval", run.folder, "--base", moved)


@pytest.mark.long
def test_an_adapter_names_its_base_as_the_user_did(shared, cluster, tmp_path):
    train, base, _ = shared
    shutil.copytree(base, tmp_path / "models/base")
    flags = f"--method lora --data {train.defaults['data'][0]} --seq-len 24 --max-steps 2 --device cpu"
    for line in (
        f"train --model models/base {flags} --output-dir run --stop-after 1",
        "train --output-dir run --resume auto",
        "export run --to first",
        f"train --model first {flags} --output-dir more",
        f"train --model models/base --from-scratch {flags} --output-dir own",
        "export own --to third",
    ):
        done = cluster.hpcopt(1, *line.split(), cwd=tmp_path)
        assert done.returncode in (0, 75), done.stderr
    exported(tmp_path / "more", tmp_path / "second")
    for name, named in {"first": "models/base", "second": "models/base", "third": "third/base"}.items():
        assert read_json(tmp_path / name / "adapter_config.json")["base_model_name_or_path"] == named
        files = [path for path in (tmp_path / name).rglob("*") if path.is_file()]
        assert not any(str(tmp_path).encode() in path.read_bytes() for path in files)
    assert stored(exported(tmp_path / "second", tmp_path / "merged", merge=True))


def test_a_run_stands_for_the_best_step_that_it_kept(shared, cluster, tmp_path):
    rows = [{"input_ids": [5, 6, 7, 8]}] * 6, [{"input_ids": [5, 8, 7, 6]}]
    data, held_out = ((write_rows(tmp_path / f"{n}.jsonl", each),) for n, each in enumerate(rows))
    run = shared[0](data=data, eval_data=held_out, val_split=None, keep_best=True, eval_every=1, max_steps=6)
    best = run.summary["best_step"]
    assert best < 6
    status, out, _ = command(cluster, "export", run.folder, "--to", tmp_path / "best")
    assert status == 0 and "best step" in out and f"{run.folder}/last" in out
    weights = read_tensors(run.folder / f"checkpoints/step-{best:08d}.h5", "model")
    assert_same_bits(stored(tmp_path / "best"), weights)
    assert_same_bits(stored(exported(run.folder / "last", tmp_path / "last")), run.tensors("model"))
    (run.folder / "best").unlink()
    assert score(cluster, run.folder, ranks=2).eval_loss == pytest.approx(
        run.summary["best_eval_loss"], rel=1e-5
    )


def test_a_run_on_input_ids_gets_no_tokenizer_and_one_on_text_gets_its_own(train, cluster, tmp_path):
    model = train.model(vocab_size=300, eos_token_id=2)
    (tmp_path / "a.txt").write_text("Some words to learn. " * 20)
    ids, text = (
        train(model=model, max_steps=1),
        train(model=model, max_steps=1, data=(str(tmp_path / "a.txt"),)),
    )
    names = {file.name for file in exported(ids.folder, tmp_path / "ids").iterdir()}
    assert names == {"config.json", "generation_config.json", "model.safetensors"}
    assert read_json(tmp_path / "ids/generation_config.json") == {"eos_token_id": 2}
    assert "has no tokenizer" in refusal(cluster, "generate", ids.folder, "--prompt", "a")
    assert (exported(text.folder, tmp_path / "text") / "tokenizer.json").is_file()


def test_an_export_is_no_more_open_than_its_checkpoint(shared, cluster, tmp_path):
    (path := Path(shutil.copy(shared[2].checkpoints[-1], tmp_path / "copy.h5"))).chmod(0o600)
    status, out, _ = command(cluster, "export", path, "--to", tmp_path / "out")
    assert status == 0 and "chmod" in out and not (tmp_path / "out").stat().st_mode & 0o077


def test_nothing_is_overwritten(shared, tmp_path):
    (tmp_path / "file").write_text("mine")
    for target in (tmp_path, tmp_path / "file"):
        with pytest.raises(InputError, match="never overwritten"):
            exported(shared[1], target)
    with pytest.raises(InputError, match="Cannot write"):
        exported(shared[1], tmp_path / "file/below")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    (tmp_path / "empty").mkdir()
    assert stored(exported(shared[1], tmp_path / "empty"))


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=repr)
def test_an_export_that_fails_midway_leaves_nothing(shared, tmp_path, failure):
    target = tmp_path / "new/out"

    def progress(done, total):
        assert not target.exists()
        if done > total / 2:
            raise failure

    with open_model(str(shared[1])) as model, pytest.raises((HpcoptError, KeyboardInterrupt)):
        export(model, target, shard_bytes=30_000, progress=progress)
    assert not list(tmp_path.iterdir())


def test_a_disk_that_is_too_small_is_noticed_before_writing(shared, tmp_path):
    with (
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=1000)),
        pytest.raises(HpcoptError, match="needs"),
    ):
        exported(shared[1], tmp_path / "out")


def test_values_past_fp16_are_refused(shared, tmp_path):
    model = shutil.copytree(shared[1], tmp_path / "model")
    save_file({name: x * 1e6 for name, x in stored(model).items()}, model / "model.safetensors")
    with pytest.raises(InputError, match="too large for float16"):
        exported(model, tmp_path / "out", dtype="fp16")


@pytest.mark.parametrize(("value", "dtype"), [(0.5, "auto"), (1e30, "fp16")])
def test_damage_that_shows_while_writing_leaves_no_export(train, cluster, tmp_path, value, dtype):
    path = train(1, max_steps=1).checkpoints[-1]
    with h5py.File(path, "r+") as file:
        file["model/model.layers.1.mlp.up_proj.weight"][3, 1] = value
    assert "fails its checksum" in refusal(
        cluster, "export", path, "--to", tmp_path / "out", "--dtype", dtype
    )
    assert not list(tmp_path.glob("out*"))


def test_a_changed_byte_in_a_checkpoint_is_refused(shared, cluster, tmp_path):
    path = shutil.copy(shared[2].checkpoints[-1], tmp_path / "copy.h5")
    with h5py.File(path, "r+") as file:
        file["model/model.layers.2.mlp.up_proj.lora_B.weight"][3, 1] += 1e-6
    assert "fails its checksum" in refusal(cluster, "export", path, "--to", tmp_path / "out")
    assert "fails its checksum" in refusal(cluster, "eval", path, ranks=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        ({"r": "3"}, "must be above 0"),
        ({"r": 4}, "does not fit"),
        ({"base_model_name_or_path": None}, "--base"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(shared, tmp_path, changes, message):
    edit_json(exported(shared[2].folder, tmp_path / "adapter") / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        exported(tmp_path / "adapter", tmp_path / "out", merge=True)


def test_adapters_find_their_base_at_the_commit_that_was_trained_on(shared, tmp_path, monkeypatch):
    _, base, run = shared
    old, new, repository = "a" * 40, "b" * 40, tmp_path / "models--some--base"
    for commit in (old, new):
        shutil.copytree(base, repository / "snapshots" / commit)
        (repository / "snapshots" / commit / ".gitattributes").touch()
    weights = {name: x + 1 for name, x in stored(base).items()}
    save_file(weights, repository / "snapshots" / new / "model.safetensors")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(new)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    opened = Checkpoint.__init__

    def as_if_from_the_hub(self, path):
        opened(self, path)
        self.state = replace(self.state, revision=old)
        self.settings = self.settings.restating(model="some/base")

    expected = stored(exported(run.folder, tmp_path / "expected", merge=True))
    monkeypatch.setattr(Checkpoint, "__init__", as_if_from_the_hub)
    adapter = exported(run.folder, tmp_path / "adapter")
    assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == old
    for number, name in enumerate((run.folder, adapter)):
        np.testing.assert_equal(stored(exported(name, tmp_path / f"merged{number}", merge=True)), expected)


def test_bad_input(shared, cluster, tmp_path):
    train, base, run = shared
    (tmp_path / "notes.txt").write_text("no checkpoint")
    for words, message in {
        (tmp_path / "absent",): "no such folder",
        ("",): "empty",
        (tmp_path,): "holds no checkpoint",
        (tmp_path / "notes.txt",): "not an hpcopt file",
        (run.folder / "plan.h5",): "hpcopt plan",
        (train.model(),): "has no weights",
        ("llama-2-7b",): "is a preset, a shape with no weights",
        (base, "--base", base): "would be ignored",
        (base, "--max-shard-size", "big"): "not a size",
        (base, "--to", ""): "empty",
        (base, "--no-merge"): "has no adapters",
        (base, "--to", tmp_path / "out.gguf"): "convert_hf_to_gguf.py",
    }.items():
        text = refusal(cluster, "export", "--to", tmp_path / "out", *words)
        assert message in text and "--model" not in text and "--from-scratch" not in text
    assert "one process" in refusal(cluster, "export", base, "--to", tmp_path / "out", ranks=2)
    assert not list(tmp_path.glob("out*"))


def test_sizes():
    assert [*map(shard_size, ("5GB", "1.5 mb", "2GiB", "300K", "77"))] == [5e9, 1.5e6, 2**31, 3e5, 77]


def test_export_loads_neither_mpi_nor_cuda_nor_a_compiler(shared, tmp_path):
    script = "import sys; from hpcopt.cli.main import main; status = main(sys.argv[1:]); "
    script += "print(status, {'mpi4py', 'cupy', 'numba'} & set(sys.modules))"
    done = python(0, "-c", script, "export", shared[2].folder, "--to", tmp_path / "a b", "--merge")
    assert done.stdout.endswith("0 set()\n"), done.stderr
    assert stored(tmp_path / "a b").keys() == stored(shared[1]).keys()
