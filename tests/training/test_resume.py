import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from hpcopt.errors import InputError
from tests.support.runs import Trainer, assert_same_bits, counting_rows, write_rows
from tests.training.faults import train_with

REPEATABLE = ("step", "loss", "grad_norm", "learning_rate", "tokens", "eval_loss")


def assert_same_run(run, expected):
    assert_same_bits(run.tensors(), expected.tensors())
    for name in REPEATABLE:
        assert [line.get(name) for line in run.metrics] == [line.get(name) for line in expected.metrics], name


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("ranks", "values"),
    [
        (2, {}),
        (4, {"tp": 2, "strategy": "easgd", "sync_every": 3}),
        (2, {"zero": True, "precision": "bf16", "optimizer": "sgd"}),
        (2, {"pp": 2, "method": "lora", "lora_dropout": 0.2, "precision": "fp16"}),
    ],
)
def test_twenty_steps_stopped_after_seven_are_twenty_steps(train, ranks, values):
    whole = train(ranks, max_steps=20, **values)
    assert whole.summary["tokens"] > 2 * sum(len(row["input_ids"]) for row in counting_rows())
    run = train(ranks, max_steps=20, stop_after=7, **values)
    assert (run.summary["status"], run.summary["steps"]) == ("stopped", 7)
    train(ranks, output_dir=run.folder, resume="auto", **dict.fromkeys(train.defaults))
    assert run.summary["status"] == "completed"
    assert_same_run(run, whole)


@pytest.fixture(scope="module")
def shared(cluster, tmp_path_factory):
    train = Trainer(cluster, tmp_path_factory.mktemp("resume"))
    return train, train(), train(stop_after=6, save_every="2")


@pytest.fixture
def stopped(shared, tmp_path):
    """A run with checkpoints at steps 2, 4 and 6 of 10, and a function that resumes it."""
    train, _, original = shared
    run = type(original)(Path(shutil.copytree(original.folder, tmp_path / "run")))
    return run, lambda ranks=1, **values: train_with(
        train, ranks, **{"output_dir": run.folder, "resume": "auto", **values}
    )[1]


@pytest.mark.sweep
@pytest.mark.parametrize(("ranks", "layout"), [(4, {"tp": 2}), (3, {"pp": 3}), (3, {"zero": True})])
def test_another_layout_goes_on_with_the_same_losses(shared, stopped, ranks, layout):
    run, resume = stopped
    resume(ranks, stop_after=8, **layout)
    resume(2, tp=2)
    np.testing.assert_allclose(run.column("loss"), shared[1].column("loss"), rtol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["easgd", "async"])
def test_other_replicas_restart_from_the_centre(train, strategy):
    run = train(2, strategy=strategy, sync_every=3, stop_after=6)
    _, printed = train_with(train, 3, output_dir=run.folder, resume="auto", strategy=strategy)
    assert "it had 2 replicas, so these 3 restart from its centre" in printed
    assert run.column("step") == list(range(1, 11))
    if strategy == "easgd":  # Under async, a share of step 7 may already see another's update.
        alone = train(1, resume=run.checkpoints[0], strategy=strategy, stop_after=7)
        assert run.column("loss")[6] == pytest.approx(alone.column("loss")[0], rel=1e-5)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:50_000])


def change_a_weight(path):
    with h5py.File(path, "r+") as file:
        file["optimizer/exp_avg/lm_head.weight"][3, 4] += 1


def test_damaged_checkpoints_are_passed_over_and_kept(shared, stopped):
    run, resume = stopped
    cut_short(run.checkpoints[2])
    change_a_weight(run.checkpoints[1])
    with (run.folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    printed = resume(keep_checkpoints=1)
    assert "warning: Passing over step 6" in printed and "lm_head.weight fails its checksum" in printed
    assert "Resuming after step 2" in printed
    assert_same_run(run, shared[1])
    names = sorted(path.name for path in (run.folder / "checkpoints").iterdir())
    assert names == ["step-00000004.h5.damaged", "step-00000006.h5.damaged", "step-00000010.h5"]


def test_where_all_are_damaged_the_run_does_not_start_afresh(stopped):
    run, resume = stopped
    for path in run.checkpoints:
        cut_short(path)
    before = files_of(run.folder)
    with pytest.raises(InputError, match="not started afresh"):
        resume(2)
    assert files_of(run.folder) == before


def test_refusals_name_the_change_and_touch_nothing(shared, stopped, tmp_path):
    run, resume = stopped
    before = files_of(run.folder)
    other_rows = (write_rows(tmp_path / "other.jsonl", counting_rows(seed=1)),)
    for values, message in [
        ({"resume": None}, "already holds a run, which is never overwritten"),
        ({"resume": run.checkpoints[0]}, "already holds a run"),
        ({"resume": tmp_path / "typo.h5"}, "typo.h5: there is no such file"),
        ({"data": other_rows}, "was trained on other files"),
        ({"model": shared[0].model(hidden_size=48)}, "has hidden 48"),
        ({"learning_rate": 1e-3}, "--learning-rate is 0.001, but .* 0.003"),
        ({"seq_len": 16}, "--seq-len is 16"),
        ({"strategy": "easgd"}, "--strategy is easgd"),
        ({"max_steps": 5}, "its checkpoint is at step 6"),
    ]:
        with pytest.raises(InputError, match=message):
            resume(2, **values)
        assert files_of(run.folder) == before


def test_a_data_file_that_changed_in_place_is_named(train):
    run = train(stop_after=2)
    write_rows(Path(train.defaults["data"][0]), counting_rows(seed=1))
    for folder in (run.folder, train.folder / "branch"):
        with pytest.raises(InputError, match=r"rows\.jsonl has changed"):
            train(output_dir=folder, resume=run.checkpoints[-1])
    assert not (train.folder / "branch").exists()


def test_another_model_of_the_same_shape_is_refused_and_a_moved_one_is_not(train):
    first, second = Path(train.model()), train.model()
    save_file(train(max_steps=1).tensors("model"), first / "model.safetensors")
    run = train(model=first, from_scratch=None, stop_after=2)
    values = {"output_dir": run.folder, "resume": "auto", "from_scratch": None}
    with pytest.raises(InputError, match=f"--model is {second}, but .* from {first}"):
        train(model=second, **values)
    assert train(model=first.rename(first.with_name("moved")), **values).summary["steps"] == 10


def test_a_finished_run_stays_as_it_is_or_grows_longer(stopped):
    run, resume = stopped
    resume()
    before = run.metrics, run.checkpoints[-1].read_bytes()
    resume(method="auto")
    assert (run.metrics, run.checkpoints[-1].read_bytes()) == before
    assert run.summary["status"] == "completed"
    resume(max_steps=13)
    assert run.column("step") == list(range(1, 14))


def test_auto_starts_where_a_killed_job_left_only_scraps(shared, stopped):
    run, resume = stopped
    for path in [*run.checkpoints, run.folder / "plan.h5", run.folder / "summary.json"]:
        path.rename(f"{path}.partial")
    (run.folder / "tokens.h5").rename(run.folder / ".tokens.h5.0123abcd.partial")
    resume()
    assert_same_run(run, shared[1])
    assert not list(run.folder.rglob("*.partial"))


@pytest.mark.long
@pytest.mark.parametrize("change", [{"micro_batch_size": 1}, {"recompute": 1}, {"tp": 2}])
def test_a_memory_flag_leaves_the_saved_grid(train, change):
    run = train(4, strategy="easgd", tp=2, pp=2, stop_after=4)
    train(4, output_dir=run.folder, resume="auto", **dict.fromkeys(train.defaults) | change)
    assert run.summary["layout"] == {"tp": 2, "pp": 2, "dp": 1, "cp": 1, "ep": 1}


def test_a_restart_from_an_older_centre_names_its_step(train):
    run = train(2, strategy="diloco", sync_every=4, stop_after=6, save_contents="centre")
    _, printed = train_with(train, 1, output_dir=run.folder, resume="auto")
    assert "the centre is that of step 4" in printed


def test_a_bare_resume_before_the_first_checkpoint_repeats_the_same_run(train):
    whole, run = train(optimizer="sgd"), train(optimizer="sgd", stop_after=3)
    shutil.rmtree(run.folder / "checkpoints")
    bare = dict.fromkeys(train.defaults) | {"threads": train.defaults["threads"]}
    _, printed = train_with(train, 1, output_dir=run.folder, resume="auto", **bare)
    assert "starts again from step 0" in printed
    assert_same_run(run, whole)
