"""Real jobs on real folders. With an outer step that changes nothing, a pool must train as a plain run does."""

import shutil
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from benchmarks.chaos.pools import PoolChaos
from hpcopt.config.settings import Settings
from hpcopt.errors import HpcoptError, InputError
from hpcopt.pool import ledger
from hpcopt.pool.folder import PoolFolder
from hpcopt.pool.seat import Clock, OwnSeat
from tests.support.runs import Run, counting_pairs, counting_rows, write_rows

PLAIN = {"optimizer": "sgd", "momentum": 0.0, "learning_rate": 0.1, "async_save": None}
NO_OUTER_STEP = {"compress": "none", "outer_learning_rate": 1.0, "outer_momentum": 0.0}


class Killed(BaseException):
    pass


def _job(world, values, ending, steps):
    from hpcopt.training import run
    from hpcopt.training.pool.job import PoolJob

    def die(*_):
        raise Killed

    train, taken = PoolJob.train, count(1)

    def train_until_the_end(job, *arguments):
        if next(taken) > steps:
            if ending == "killed":
                raise Killed
            job._deadline.is_near = lambda _: True
        return train(job, *arguments)

    try:
        with (
            mock.patch.object(PoolJob, "train", train_until_the_end),
            mock.patch.object(PoolJob, "found", die if steps < 0 else PoolJob.found),
            mock.patch("hpcopt.training.pool.run.PATIENCE", 0.3),
        ):
            return run.train(Settings.of(**values), world, quiet=True)["status"]
    except Killed:
        return "killed"


@pytest.fixture
def join(train):
    def join(ranks=1, ending=None, steps=10**6, **values):
        values = train.settings(
            **PLAIN | NO_OUTER_STEP | {"output_dir": None, "pool": join.pool.folder} | values
        )
        return train.cluster.run(ranks, _job, values, ending, steps)[0]

    join.pool = Run(train.folder / "pool")
    return join


def sit(run: Path):
    folder = PoolFolder(run)
    folder.files.mkdir(parents=True, exist_ok=True)
    return OwnSeat(folder, Clock(), "job", 20.0)


def wait_out_the_dead(run):
    """Otherwise the next job would begin with later batches than theirs."""
    own = sit(run)
    while len(own.ledger.seats) > 1:
        own.look()
        own.clock.sleep(0.05)
    own.leave()


def assert_trained_alike(pool, plain):
    assert pool.column("batch") == pool.column("step") == plain.column("step")
    np.testing.assert_allclose(pool.column("loss"), plain.column("loss"), rtol=1e-5)
    assert pool.summary["eval_loss"] == pytest.approx(plain.summary["eval_loss"], rel=1e-5)
    assert pool.summary["tokens"] == plain.summary["tokens"]
    for name, tensor in plain.tensors("model").items():
        np.testing.assert_allclose(pool.tensors("model")[name], tensor, atol=2e-6, err_msg=name)
    assert not list(pool.folder.glob("pool/files/*"))


@pytest.mark.long
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"ranks": 2, "tp": 2}, {"ranks": 2, "pp": 2}),
        ({"ranks": 2, "zero_stage": 3}, {"ranks": 4, "tp": 4}),
        ({}, {"ranks": 2, "cp": 2, "offload": "params"}),
    ],
)
def test_another_layout_goes_on_from_a_killed_jobs_rounds(train, join, first, second):
    assert join(ending="killed", steps=7, sync_every=2, **first) == "killed"
    assert [path.name for path in join.pool.checkpoints] == ["step-00000000.h5"]
    assert len(join.pool.metrics) >= 2
    wait_out_the_dead(join.pool.folder)
    assert join(**second) == "completed"
    assert_trained_alike(join.pool, train(**PLAIN))
    assert "silent" in next(line["dropped"][0]["why"] for line in join.pool.metrics if "dropped" in line)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["epochs", "lora", "dpo", "mixture"])
def test_a_stopped_job_hands_in_all_its_work(train, join, tmp_path, kind):
    pairs, more = write_rows(tmp_path / "pairs.jsonl", counting_pairs(60)), counting_rows(seed=1)
    values = {
        "epochs": {"max_steps": None, "epochs": 2},
        "lora": {"method": "lora"},
        "dpo": {"objective": "dpo", "data": (pairs,)},
        "mixture": {
            "data": (*train.defaults["data"], write_rows(tmp_path / "b.jsonl", more)),
            "data_weights": (1, 2),
        },
    }[kind]
    assert join(ending="stopped", steps=2, **values) == "stopped"
    assert join.pool.checkpoints[-1].name == "step-00000003.h5"
    assert train.cluster.run(1, _job, {"pool": str(join.pool.folder)}, None, 100) == ["completed"]
    assert_trained_alike(join.pool, train(**PLAIN, **values))
    assert join(**values) == "completed"


@pytest.mark.long
def test_a_job_with_another_model_or_data_is_refused_by_name(train, join, tmp_path):
    join(ending="stopped", steps=1)
    with pytest.raises(InputError, match="has layers 2"):
        join(model=train.model(num_hidden_layers=2))
    with pytest.raises(InputError, match=r"other\.jsonl"):
        join(data=(write_rows(tmp_path / "other.jsonl", counting_rows(seed=1)),))
    with pytest.raises(InputError, match="would train 12 steps"):
        join(max_steps=12)
    for name, value in {"overlap": 1, "stop_after": 3, "profile": True, "strategy": "async"}.items():
        with pytest.raises(InputError, match="does not go with --pool"):
            join(**{name: value})
    with pytest.raises(InputError, match="holds a pool"):
        train(output_dir=join.pool.folder, resume="auto")
    assert join() == "completed"
    with pytest.raises(InputError, match="finished pool with other settings"):
        join(seed=5)


@pytest.mark.long
def test_the_next_job_founds_with_a_killed_founders_flags_and_never_with_a_refused_ones(
    train, join, tmp_path
):
    def bare(**values):
        return train.cluster.run(1, _job, {"pool": str(join.pool.folder), "threads": 1} | values, None, 100)

    with pytest.raises(InputError, match="No file matches"):
        join(data=(str(tmp_path / "absent.jsonl"),))
    with pytest.raises(InputError, match="was refused: No file matches"):
        bare(max_steps=10)
    assert join(ending="killed", steps=-1) == "killed"
    assert bare(max_steps=10) == ["completed"]
    assert_trained_alike(join.pool, train(**PLAIN))


@pytest.mark.parametrize("name", ["tokens.h5", "checkpoints/notes.txt"])
def test_founding_replaces_no_file(join, name):
    (path := join.pool.folder / name).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(InputError, match="would replace"):
        join()
    assert path.read_text() == "mine"


@pytest.mark.long
def test_finding_a_loss_scale_costs_no_batch(train, join):
    values = {"precision": "fp16", "global_batch_size": 1, "model": train.model(initializer_range=0.5)}
    assert train(**PLAIN, **values).column("grad_norm")[0] is None
    join(**values)
    assert join.pool.column("grad_norm")[0] is not None and join.pool.column("batch")[0] == 1


def test_another_version_may_only_go_on_with_a_pool_that_rests(tmp_path, monkeypatch):
    first = sit(tmp_path)
    monkeypatch.setattr(ledger, "__version__", "99.0")
    with pytest.raises(InputError, match=r"this one runs 99\.0"):
        sit(tmp_path)
    first.leave()
    assert sit(tmp_path).ledger.hpcopt_version == "99.0"


@pytest.mark.parametrize("later_versions", [0, 1, 9])
def test_a_job_ends_when_its_pool_is_removed_or_replaced(tmp_path, later_versions):
    own = sit(tmp_path)
    own.clock.sleep = lambda _: None
    for _ in range(3):
        own.change()
        own.look()
    shutil.rmtree(tmp_path / "pool")
    for _ in range(later_versions):
        sit(tmp_path)
    with pytest.raises(HpcoptError, match="removed or replaced"):
        own.look()
        own.change()


@pytest.mark.long
@pytest.mark.parametrize("episode", range(2), ids=["tally", "muon"])
def test_a_pool_survives_a_few_real_faults(tmp_path, episode):
    chaos = PoolChaos(tmp_path, seed=0, hang_timeout=6)
    chaos.episode(episode, faults=7)
    assert not chaos.failures
    assert chaos.struck.total() >= 4
