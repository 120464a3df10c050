"""--keep-best and --early-stop, on runs that overfit."""

import numpy as np
import pytest

from hpcopt.errors import DivergenceError, InputError
from hpcopt.training.saving.best import Evaluations
from tests.support.runs import VOCAB, Run, assert_same_bits, read_tensors, write_rows
from tests.support.using import exported, greedy, score, stored
from tests.training.faults import at_steps, train_with


def noisy_rows(seed):
    random = np.random.default_rng(seed)
    for _ in range(12):
        ids = (random.integers(VOCAB) + 3 * np.arange(20)) % VOCAB
        yield {"input_ids": np.where(random.random(20) < 0.3, random.integers(VOCAB, size=20), ids).tolist()}


@pytest.fixture
def train(train):
    data, held_out = (write_rows(train.folder / f"{seed}.jsonl", noisy_rows(seed)) for seed in (0, 1))
    train.defaults |= {"data": (data,), "eval_data": (held_out,), "val_split": None, "eval_every": 2}
    train.defaults |= {"model": train.model(num_hidden_layers=1), "max_steps": 30, "learning_rate": 0.02}
    return train


def held_out(run):
    return {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}


def lowest(run):
    return min(losses := held_out(run), key=losses.get)


def saved(run):
    return [int(path.stem.removeprefix("step-")) for path in run.checkpoints]


def linked(run):
    return int((run.folder / "best").resolve(strict=True).stem.removeprefix("step-"))


def test_the_best_is_the_earliest_lowest_finite_loss():
    evaluations = Evaluations([(1, None), (2, 3.0), (3, 2.0), (4, 2.0), (5, None)])
    assert evaluations.best == (3, 2.0, None)
    assert [evaluations.end_run_at(5, patience) for patience in range(4)] == [False, True, True, False]
    assert not evaluations.end_run_at(6, 1)


@pytest.mark.long
@pytest.mark.parametrize("values", [{"tp": 2}, {"strategy": "easgd", "sync_every": 2}, {"strategy": "async"}])
def test_the_best_outlives_pruning_and_has_the_loss_that_was_logged(train, values):
    run, printed = train_with(train, 2, keep_best=True, keep_checkpoints=1, **values)
    step, losses = lowest(run), held_out(run)
    assert step < 30 and saved(run) == [step, 30] and linked(run) == step
    assert (run.summary["best_step"], run.summary["best_eval_loss"]) == (step, losses[step])
    assert score(train.cluster, run.folder / "best").eval_loss == pytest.approx(losses[step], abs=1e-6)
    assert printed.endswith(
        f"The last step is not the best: step {step} had a held-out loss of {losses[step]:.4f}, "
        f"and is in {run.folder / 'best'}, which export, eval and generate take\n"
    )


@pytest.mark.long
def test_the_best_can_be_exported_sampled_and_branched_after_its_folder_has_moved(train):
    plain, printed = train_with(train, 1, save_every="2")
    wanted = plain.checkpoints[saved(plain).index(lowest(plain))]
    assert f"and is in {wanted}; --keep-best" in printed and not (plain.folder / "best").is_symlink()
    with pytest.raises(InputError, match="the run had no --keep-best"):
        train(resume=plain.folder / "best")
    best = train(keep_best=True).folder.rename(train.folder / "moved") / "best"
    assert_same_bits(stored(exported(best, train.folder / "model")), read_tensors(wanted, "model"))
    assert greedy(train.cluster, best, [1, 4], 5) == greedy(train.cluster, wanted, [1, 4], 5)
    assert_same_bits(train(resume=best).tensors(), plain.tensors())


@pytest.mark.long
def test_an_early_stop_survives_resumes_and_gives_way_to_more_patience(train):
    whole, run = train(), Run(train.folder / "run")
    losses = held_out(whole)
    end = next(s for s in losses if s - min((t for t in losses if t <= s), key=losses.get) == 3 * 2)
    values = {"output_dir": run.folder, "resume": "auto", "keep_best": True, "keep_checkpoints": 1}
    assert train(early_stop=3, stop_after=end - 3, **values).summary["status"] == "stopped"
    (run.folder / "best").unlink()  # As after a kill between a checkpoint and its link.
    for _ in range(2):
        _, printed = train_with(train, 1, **values)
        assert [run.summary[key] for key in ("status", "steps", "stopped_early")] == ["completed", end, True]
        assert saved(run) == [end - 6, end] and linked(run) == end - 6 and "--early-stop 3 ended" in printed
    assert not train(early_stop=0, **values).summary["stopped_early"]
    assert run.column("loss") == whole.column("loss") and linked(run) == lowest(whole)
    assert_same_bits(run.tensors(), whole.tensors())


@pytest.mark.long
def test_a_run_that_diverges_keeps_its_best(train):
    run = Run(train.folder / "run")
    with pytest.raises(DivergenceError):
        train_with(train, 1, at_steps, (0, [7], "ruin"), output_dir=run.folder, keep_best=True)
    assert linked(run) == run.summary["best_step"] == saved(run)[-1] < 7


@pytest.mark.long
def test_a_users_own_file_named_best_is_left_alone(train):
    (folder := train.folder / "run").mkdir()
    (folder / "best").write_text("mine")
    run, printed = train_with(train, 1, output_dir=folder, keep_best=True, max_steps=4)
    assert printed.count("Cannot make the link") == 1 and (folder / "best").read_text() == "mine"
    assert run.summary["best_step"] in saved(run)


@pytest.mark.long
def test_too_few_evaluations_get_a_warning(train):
    _, printed = train_with(train, 1, early_stop=3, max_steps=4)
    assert "--early-stop does nothing here: it needs 5 held-out losses, and the run has 2" in printed


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"keep_best": True, "eval_data": None, "val_split": 0.0}, "--keep-best compares held-out losses"),
        ({"early_stop": 2, "eval_data": None, "val_split": 0.0}, "--early-stop compares held-out losses"),
        ({"keep_best": True, "save_every": "0"}, "--keep-best would be ignored without a --save-every"),
    ],
)
def test_what_cannot_work_is_refused(train, values, message):
    with pytest.raises(InputError, match=message):
        train(output_dir=train.folder / "run", **values)
    assert not (train.folder / "run").exists()
