"""The strategies inside the trainer."""

from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest

from hpcopt.config.settings import Settings
from hpcopt.engine.engine import Engine
from hpcopt.engine.readers import Readers
from hpcopt.errors import InputError
from hpcopt.layout.spans import box_slices, share
from hpcopt.system.console import Display
from hpcopt.training import run as training
from hpcopt.training.setup.session import open_session
from tests.strategy import serial
from tests.support.runs import Run, assert_same_bits

PERIODIC = {
    "paper": {"strategy": "easgd", "easgd_rule": "paper", "sync_every": 4},
    "mean": {"strategy": "easgd", "sync_every": 4, "easgd_rule": "mean", "easgd_rho": 0.8},
    "diloco": {"strategy": "diloco", "sync_every": 4, "outer_learning_rate": 0.7, "outer_momentum": 0.9},
}
ALL = PERIODIC | {"async": {"strategy": "async"}}
SGD = {"optimizer": "sgd", "learning_rate": 0.05}
LORA = {"method": "lora", "lora_rank": 3, "lora_targets": "all-linear"}


def _serially(world, values, rule, p):
    """One rank's engine supplies gradients, and nothing else."""
    with open_session(Settings.of(**values), world, Display(False)) as session:
        engine, data = session.engine, session.corpus.train
        weights, gradients = engine.memory.arrays["trained"], engine.memory.arrays["gradients"]

        def gradient(replica, step, x):
            weights[:] = x
            outcome = engine.gradient(lambda i: data[6 * (step - 1) + i], share(6, p, replica), step)
            return gradients / outcome.targets

        def named(x):
            weights[:], tensors = x, {}
            for tensor, box, piece in engine.state.dump(engine.state.trained.master):
                tensors.setdefault(tensor.name, np.zeros(tensor.shape))[box_slices(box)] = piece
            return tensors

        update = serial.local_optimizer("sgd", gradient, 0.05, 0.0)
        numbers = {"mean": {"pull": 0.05 * 0.8}, "diloco": {"rate": 0.7, "momentum": 0.9}}.get(rule, {})
        xs, c, figures = serial.periodic(rule, update, weights.astype(float), p, 10, 4, **numbers)
        return [named(x) for x in xs], named(c), figures


def assert_close(left, right, tolerance):
    assert left and left.keys() == right.keys()
    for name in left:
        np.testing.assert_allclose(left[name], right[name], rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.sweep
@pytest.mark.parametrize(("rule", "tp", "pp"), [("paper", 2, 1), ("mean", 1, 2), ("diloco", 2, 2)])
def test_a_split_model_follows_the_serial_rule_and_ends_with_an_exchange(train, cluster, rule, tp, pp):
    values = SGD | {"lr_schedule": "constant", "warmup_steps": 0, "weight_decay": 0.0, "max_grad_norm": 0.0}
    values["model"] = train.model("qwen3", tie_word_embeddings=True)
    [(replicas, centre, figures)] = cluster.run(1, _serially, train.settings(**values), rule, 2)
    run = train(2 * tp * pp, env={"HPCOPT_CHUNK_ELEMENTS": "9000"}, tp=tp, pp=pp, **values, **PERIODIC[rule])
    assert_close(run.tensors("model"), centre, 2e-5)
    for number, replica in enumerate(replicas):
        assert_close(run.tensors(f"replicas/{number}/model"), replica, 2e-5)
    lines = [line for line in run.metrics if "spread" in line]
    assert [line["step"] for line in lines] == [4, 8, 10]
    np.testing.assert_allclose([(line["spread"], line["centre_moved"]) for line in lines], figures, rtol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("values", [SGD, LORA, SGD | {"sync_every": 3}], ids=["sgd", "lora", "every 3"])
def test_one_async_replica_trains_like_the_local_optimizer(train, values):
    run, plain = train(strategy="async", **values), train(**values | {"sync_every": None})
    np.testing.assert_allclose(run.column("loss"), plain.column("loss"), rtol=1e-5)
    assert run.summary["eval_loss"] == pytest.approx(plain.summary["eval_loss"], rel=1e-5)
    assert_close(run.tensors("model"), plain.tensors("model"), 1e-5)


def _watched(world, values):
    """Returns the sequences that this rank's replica took, and its copies of other ranks' tensors."""
    seen, step, close = {"taken": []}, Engine.step, Engine.close

    def stepping(engine, read, sequences, number, rate):
        seen["taken"] += [(number, index, rate) for index in range(*sequences)]
        return step(engine, read, sequences, number, rate)

    def closing(engine):
        arrays, seen["at"] = engine.memory.arrays, engine.part.position
        # Under the carry rule only a tensor's owner keeps its centre.
        names = ("trained", "master", *["centre"] * (not engine.part.job.settings.carries))
        flats = [arrays[name] for name in names if name in arrays]
        for kind, spans in (("replicated", engine.part.copies["tp"]), ("tied", engine.part.copies["ends"])):
            seen[kind] = b"".join(flat[span.slice].tobytes() for flat in flats for span in spans)
        close(engine)

    with mock.patch.multiple(Engine, step=stepping, close=closing):
        training.train(Settings.of(**values), world, quiet=True)
    return seen


@pytest.mark.long
@pytest.mark.parametrize(
    ("rule", "values"),
    [
        ("paper", {"precision": "bf16"}),
        ("mean", SGD | {"precision": "bf16"}),
        ("diloco", {"precision": "fp16", "offload": "optimizer"}),
        ("async", {"precision": "bf16", "mixing_ratio": "0.5"}),
        ("async", SGD | {"max_staleness": 0}),
        ("diloco", {"precision": "bf16", "compress": "topk", "overlap": 1, "stop_after": 9, "eval_every": 9}),
        ("async", {"precision": "bf16", "compress": "int4", "overlap": 1}),
    ],
)
def test_copies_stay_identical_under_tp_and_pp(train, cluster, rule, values):
    model = train.model("qwen3", tie_word_embeddings=True, num_hidden_layers=2)
    values = train.settings(model=model, tp=2, pp=2, **ALL[rule], **values)
    ranks = cluster.run(8, _watched, values)
    for one in ranks:
        assert one["replicated"] and one["tied"]
        for other in (other for other in ranks if other["at"].replica == one["at"].replica):
            assert one["taken"] == other["taken"]
            assert one["at"].stage != other["at"].stage or one["replicated"] == other["replicated"]
            assert one["at"].shard != other["at"].shard or one["tied"] == other["tied"]
    summary = Run(Path(values["output_dir"])).summary
    assert summary["eval_loss"] < summary["initial_eval_loss"]


@pytest.mark.long
@pytest.mark.parametrize("rule", ["paper", "diloco", "async"])
def test_adapters_learn_in_bf16_and_the_centre_is_what_is_evaluated(train, rule):
    values = LORA | {"precision": "bf16", "learning_rate": 0.02, "max_steps": 12}
    run = train(4, tp=2, **values, **ALL[rule])
    assert run.summary["eval_loss"] < run.summary["initial_eval_loss"] - 0.02
    assert all("lora_" in name for name in run.tensors("model"))
    assert train.cluster.run(1, _loss_of_centre, train.settings(**values), run.tensors("model")) == [
        pytest.approx(run.summary["eval_loss"], rel=2e-3)
    ]


def _loss_of_centre(world, values, tensors):
    with open_session(Settings.of(**values), world, Display(False)) as session:
        source = mock.Mock(read=lambda tensor, box: tensors[tensor.name][box_slices(box)])
        session.engine.state.load_weights(source, Readers(world, world))
        return session.engine.evaluate(session.corpus.held_out.__getitem__, len(session.corpus.held_out)).loss


@pytest.mark.long
@pytest.mark.parametrize("rule", PERIODIC)
def test_an_interruption_or_an_evaluation_adds_no_exchange(train, rule):
    whole = train(2, **PERIODIC[rule])
    first = train(2, stop_after=6, eval_every=3, **PERIODIC[rule])
    assert [line["step"] for line in first.metrics if "spread" in line] == [4]
    resumed = train(2, output_dir=first.folder, resume="auto", **PERIODIC[rule])
    assert resumed.column("loss") == whole.column("loss")
    assert_same_bits(resumed.tensors(), whole.tensors())


@pytest.mark.long
@pytest.mark.parametrize(("before", "after", "period"), [(3, 3, 1), (3, 2, 4)])
def test_a_resumed_async_run_neither_repeats_nor_skips_a_batch(train, cluster, before, after, period):
    values = train.settings(strategy="async", sync_every=period, eval_every=3, save_every="4", warmup_steps=4)
    ranks = cluster.run(before, _watched, values | {"stop_after": 5, "slowdown": "1:4"})
    ranks += cluster.run(after, _watched, values | {"resume": "auto"})
    run, plain = Run(Path(values["output_dir"])), train(warmup_steps=4)
    assert sorted(item for rank in ranks for item in rank["taken"]) == [
        (step, index, rate)
        for step, rate in enumerate(plain.column("learning_rate"), 1)
        for index in range(6)
    ]
    assert run.column("tokens") == plain.column("tokens")
    steps = sum(replica["steps"] for replica in run.summary["strategy"]["replicas"])
    assert steps == (10 if before == after else 5) * after


def _one_replica_stalls(world, values, folder):
    """Replica 1 stays in its first step until replica 0 has begun its ninth, and replica 0 waits for it to start."""
    step, taken = Engine.step, []

    def stepping(*arguments):
        taken.append(None)
        Path(folder, f"{world.rank}-{len(taken)}").touch()
        while not Path(folder, "0-9" if world.rank else "1-1").exists():
            world.comm.Iprobe()
        return step(*arguments)

    with mock.patch.object(Engine, "step", stepping):
        return training.train(Settings.of(**values), world, quiet=True)["strategy"]


def test_the_fast_replica_takes_the_batches_and_the_stale_push_is_dropped(train, cluster, tmp_path):
    values = train.settings(strategy="async", max_steps=5, max_staleness=7)
    totals = cluster.run(2, _one_replica_stalls, values, tmp_path)[0]
    assert totals["replicas"] == [
        {"steps": 9, "pushes": 9, "dropped": 0},
        {"steps": 1, "pushes": 0, "dropped": 1},
    ]
    assert sum(Run(Path(values["output_dir"])).column("dropped_pushes")) == 1


@pytest.mark.long
@pytest.mark.parametrize("rule", ["paper", "diloco", "async"])
def test_a_checkpoint_of_the_centre_alone_is_small_and_resumes(train, rule):
    first = train(2, stop_after=5, save_contents="centre", **ALL[rule])
    with h5py.File(first.checkpoints[-1]) as file:
        assert not {"replicas", "optimizer", "strategy"} & set(file)
    centre = first.tensors("model")
    if rule != "async":
        assert_same_bits(centre, train(2, stop_after=5, **ALL[rule]).tensors("model"))
    run = train(2, output_dir=first.folder, resume="auto", stop_after=6, save_contents="all", **ALL[rule])
    if rule != "async":
        # AdamW's first update moves nearly every weight by the rate, so this also shows that it began afresh.
        name = "model.layers.0.mlp.up_proj.weight"
        moved = np.abs(run.tensors("replicas/1/model")[name] - centre[name])
        assert np.median(moved) == pytest.approx(run.column("learning_rate")[-1], rel=0.01)
    run = train(2, output_dir=first.folder, resume="auto", **ALL[rule])
    assert run.column("step") == list(range(1, 11))
    assert run.summary["eval_loss"] < run.summary["initial_eval_loss"]


def test_a_slowed_replica_changes_no_result_and_must_exist(train):
    assert_same_bits(train(2, slowdown="1:1.5").tensors(), train(2).tensors())
    with pytest.raises(InputError, match="count from 0 to 1"):
        train(2, slowdown="2:3")
