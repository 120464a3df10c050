"""How a run ends, what it keeps, and whether the advice that it gives works."""

import math
import shlex
import shutil
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from hpcopt.engine.engine import Engine
from hpcopt.errors import DivergenceError, InputError
from hpcopt.training.saving.probe import Probe
from tests.support.runs import Run, assert_same_bits, counting_rows, read_tensors, write_rows
from tests.training.faults import at_steps, train_with

WILD = {"optimizer": "sgd", "learning_rate": 300.0, "max_grad_norm": 0.0, "max_steps": 30}


def advised(error):
    """The flags that a remedy offers, as settings."""
    words = shlex.split(error.remedy.partition(" add ")[2].partition(" to ")[0])
    values = {name[2:].replace("-", "_"): value for name, value in zip(words[::2], words[1::2], strict=True)}
    return values | {"learning_rate": float(values["learning_rate"])}


def diverge(train, *arguments, **values):
    with pytest.raises(DivergenceError) as caught:
        train_with(train, 2, *arguments, **values)
    assert caught.value.exit_status == 1
    return caught.value


@pytest.mark.long
def test_a_run_that_is_ruined_from_its_first_step_fails_the_same_way_until_the_advice_is_taken(train):
    run = Run(train.folder / "run")
    values = WILD | {"output_dir": run.folder, "resume": "auto", "save_every": "2", "keep_checkpoints": 1}
    first = diverge(train, **values)
    assert run.summary["status"] == "failed" and list((run.folder / "checkpoints").glob("*.diverged"))
    assert str(diverge(train, **values)) == str(first) and "start again" in first.remedy
    summary = train(2, **values | advised(first)).summary
    assert summary["status"] == "completed" and summary["eval_loss"] < summary["initial_eval_loss"]
    assert run.column("step") == list(range(1, 31)) and None not in run.column("loss")


@pytest.mark.sweep
@pytest.mark.parametrize("values", [{}, {"strategy": "easgd", "sync_every": 3}, {"val_split": 0.0}])
@pytest.mark.parametrize("ruined_at", [1, 5, 10])
def test_the_advice_after_divergence_leads_to_a_good_model(train, values, ruined_at):
    run = Run(train.folder / "run")
    values = values | {"output_dir": run.folder, "save_every": "2", "keep_checkpoints": 1}
    error = diverge(train, at_steps, (None, [ruined_at], "ruin"), **values)
    assert [path.stem[-1] for path in run.checkpoints] == {1: [], 5: ["4"], 10: ["8"]}[ruined_at]
    train(2, **dict.fromkeys(train.defaults) | advised(error))
    assert run.summary["status"] == "completed" and run.summary["loss"] < 5
    assert run.column("step") == list(range(1, 11)) and run.summary["parameters"] < 100_000


@pytest.mark.parametrize("fault", ["spike", "collapse"])
def test_a_finite_but_ruined_checkpoint_does_not_displace_a_good_one(train, fault):
    values = {"save_every": "2", "keep_checkpoints": 1, "stop_after": 8}
    run, _ = train_with(train, 1, at_steps, (0, [5], fault), **values)
    assert [path.stem[-1] for path in run.checkpoints] == ["4", "8"]


def test_weights_so_large_that_every_token_is_as_likely_are_no_success(train):
    assert "all alike" in diverge(train, at_steps, (None, [2], "collapse"), max_steps=2).cause


@contextmanager
def uniform_on_the_first_sequence():
    probe = Probe._probe

    def by_chance(own, centre):
        outcome, uniform = probe(own, centre), math.log(own._session.job.spec.vocab)
        return outcome if own._probed.start else replace(outcome, loss_sum=uniform * outcome.targets)

    with mock.patch.object(Probe, "_probe", by_chance):
        yield


def test_the_loss_of_a_uniform_guess_on_one_sequence_is_no_collapse(train):
    run, _ = train_with(train, 1, uniform_on_the_first_sequence, (), max_steps=2, save_every="0")
    assert run.summary["status"] == "completed"


def test_rows_without_a_target_do_not_vouch_for_a_checkpoint(train):
    rows = [
        row | {"labels": [-100] * len(row["labels"])} if n % 8 else row
        for n, row in enumerate(counting_rows())
    ]
    values = {"data": (write_rows(train.folder / "sparse.jsonl", rows),), "no_pack": True, "val_split": 0.0}
    values |= {"global_batch_size": 24, "max_steps": 3, "save_every": "1", "keep_checkpoints": 1}
    run = Run(train.folder / "run")
    diverge(train, at_steps, (None, [3], "ruin"), output_dir=run.folder, **values)
    assert [path.stem[-1] for path in run.checkpoints] == ["2"]


def test_fp16_may_overflow_29_times_in_a_row(train):
    values = {"precision": "fp16", "max_steps": 31, "global_batch_size": 1, "eval_every": 0}
    assert train_with(train, 1, at_steps, (0, range(2, 31), "nan"), **values)[0].summary["skipped"] >= 29
    with pytest.raises(DivergenceError, match="30 times in a row"):
        train_with(train, 1, at_steps, (0, range(1, 31), "nan"), **values)


def test_a_run_does_not_end_on_a_centre_that_lacks_its_steps(train):
    run = train(2, stop_after=4, strategy="diloco", sync_every=50, save_contents="centre")
    with pytest.raises(InputError, match="lacks the last steps"):
        train(2, output_dir=run.folder, resume="auto", max_steps=4)


def test_a_run_without_one_update_is_no_success(train):
    values = {"output_dir": train.folder / "run", "resume": "auto", "max_steps": 4, "val_split": 0.0}
    for _ in range(2):
        assert "No update was made" in diverge(train, at_steps, (0, range(5), "nan"), **values).cause
    assert train(2, **values).summary["status"] == "completed"


@pytest.mark.long
@pytest.mark.parametrize(
    "values",
    [{"strategy": "diloco", "sync_every": 50}, {"strategy": "easgd", "compress": "topk", "overlap": 1}],
)
def test_a_run_that_is_shortened_to_its_checkpoint_makes_the_final_exchange(train, values):
    values = values | {"lr_schedule": "constant", "warmup_steps": 0}
    run, whole = train(2, stop_after=4, **values), train(2, max_steps=4, **values)
    again = {"output_dir": run.folder, "resume": "auto", "max_steps": 4, "lr_schedule": None}
    assert "end was not saved" in train_with(train, 2, save_every="0", **again)[1]
    for _ in range(2):
        train(2, **again)
        assert run.summary["eval_loss"] == run.metrics[-1]["eval_loss"]
        if "compress" not in values:
            assert_same_bits(run.tensors(), whole.tensors())
            assert run.summary["eval_loss"] == whole.summary["eval_loss"]
    if "compress" in values:  # It had made one more exchange than a run that knew its end.
        assert_same_bits(run.tensors("model"), run.tensors("replicas/1/model"))


@pytest.mark.long
@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 3), (3, 1)])
def test_other_replicas_restart_from_the_mean_between_exchanges(train, before, after):
    values = {"strategy": "diloco", "sync_every": 8}
    run = train(before, stop_after=3, **values)
    saved = [run.tensors(f"replicas/{replica}/model") for replica in range(before)]
    centre = run.tensors("model")
    with_no_update = (at_steps, (None, [4], "nan"))
    _, printed = train_with(train, after, *with_no_update, output_dir=run.folder, resume="auto", stop_after=4)
    assert f"these {after} restart from their mean" in printed
    assert_same_bits(run.tensors("model"), centre)
    for name, found in run.tensors(f"replicas/{after - 1}/model").items():
        np.testing.assert_allclose(found, np.mean([tensors[name] for tensors in saved], 0), atol=3e-7)


@pytest.mark.sweep
@pytest.mark.parametrize("again", ["the same command", "auto"])
def test_a_branch_goes_on_from_its_origin(train, again):
    origin, branch = train(stop_after=4).checkpoints[0], Run(train.folder / "branch")
    train(output_dir=branch.folder, resume=origin, stop_after=6)
    shutil.rmtree(branch.folder / "checkpoints")
    resume = "auto" if again == "auto" else origin
    _, printed = train_with(train, 1, output_dir=branch.folder, resume=resume, stop_after=7)
    assert f"Resuming after step 4 from {origin}" in printed
    origin.unlink()
    assert "Resuming after step 7" in train_with(train, 1, output_dir=branch.folder, resume=resume)[1]
    assert branch.column("step") == list(range(5, 11))
    assert_same_bits(branch.tensors(), train().tensors())
    shutil.rmtree(branch.folder / "checkpoints")
    (branch.folder / "summary.json").unlink()
    with pytest.raises(InputError, match="from which it branched, is gone"):
        train(output_dir=branch.folder, resume=resume)


def test_a_fresh_run_forgets_the_origin_that_a_killed_branch_left(train):
    (folder := train.folder / "run").mkdir()
    (folder / ".origin").write_text(str(train(max_steps=1).checkpoints[0]))
    assert train(output_dir=folder, max_steps=1).column("step") == [1] and not (folder / ".origin").exists()


def test_the_last_line_says_what_is_saved(train):
    run = train(stop_after=6)
    _, printed = train_with(train, 1, output_dir=run.folder, resume="auto", save_every="0")
    assert f"the steps after 6 were not saved (--save-every 0). Step 6 is in {run.checkpoints[0]}" in printed
    finished = train()
    branch, printed = train_with(train, 1, resume=finished.checkpoints[0])
    assert f"The model is in {branch.checkpoints[0]}" in printed
    assert_same_bits(branch.tensors(), finished.tensors())


@contextmanager
def removing_folder(folder):
    step = Engine.step

    def remove_and_step(engine, read, sequences, number, rate):
        if number == 3 and engine.ranks.world.rank == 0:
            shutil.rmtree(folder)
        time.sleep(0.01)
        return step(engine, read, sequences, number, rate)

    with mock.patch.object(Engine, "step", remove_and_step):
        yield


@pytest.mark.long
def test_a_removed_folder_is_noticed_and_the_work_is_saved(train):
    folder = train.folder / "run"
    run, printed = train_with(train, 2, removing_folder, (folder,), output_dir=folder, max_steps=3000)
    stop = run.summary["steps"]
    assert "the run folder was removed" in printed and run.summary["status"] == "stopped"
    assert run.column("step") == list(range(1, stop + 1)) and (folder / "plan.h5").exists()
    assert train(2, output_dir=folder, resume="auto", max_steps=stop + 1).summary["status"] == "completed"


@contextmanager
def unreadable_on(rank, number):
    step = Engine.step

    def refuse(_):
        raise InputError("The token file has changed.")

    def faulty_step(engine, read, sequences, at, rate):
        return step(
            engine, refuse if (engine.ranks.world.rank, at) == (rank, number) else read, sequences, at, rate
        )

    with mock.patch.object(Engine, "step", faulty_step):
        yield


@pytest.mark.long
@pytest.mark.parametrize(("layout", "rank"), [({"tp": 2}, 3), ({"tp": 2, "pp": 2}, 3), ({"pp": 2}, 1)])
def test_data_that_cannot_be_read_ends_the_run_after_a_save(train, layout, rank):
    run = Run(train.folder / "run")
    with pytest.raises(InputError, match="token file has changed"):
        train_with(train, 4, unreadable_on, (rank, 4), output_dir=run.folder, **layout)
    assert run.summary["status"] == "failed"
    assert_same_bits(read_tensors(run.checkpoints[0]), train(4, **layout, stop_after=3).tensors())
