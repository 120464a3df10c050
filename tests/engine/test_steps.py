"""One step of the whole model."""

import numpy as np
import pytest

from hpcopt.config.settings import Settings
from hpcopt.layout.spans import Span, share
from hpcopt.system.console import Display
from hpcopt.training.setup.session import open_session
from tests.support.runs import assert_same_bits, write_rows


def slopes(world, values):
    """For each block: the gradient's norm, and the loss's slope along the gradient by central differences."""
    found = {}
    with open_session(Settings.of(**values), world, Display(loud=False)) as session:
        engine, read = session.engine, session.corpus.train.__getitem__
        weights = engine.memory.arrays["trained"]
        weights += np.random.default_rng(0).normal(0, 0.1, weights.size).astype(np.float32)
        scale = engine.gradient_scale(engine.gradient(read, Span(0, 2), 1))
        gradients, start = scale * engine.memory.arrays["gradients"], weights.copy()
        for block in engine.part.table.trained:
            gradient, losses = gradients[block.span.slice], []
            for distance in (4e-3, -4e-3):
                weights[block.span.slice] += distance * gradient / np.linalg.norm(gradient)
                losses.append(engine.gradient(read, Span(0, 2), 1).loss)
                weights[:] = start
            found[block.tensors[0].name] = (np.linalg.norm(gradient), (losses[0] - losses[1]) / 8e-3)
        engine.close()
    return found


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("llama", {"method": "qlora", "lora_targets": "all-linear", "lora_dropout": 0.3, "lora_alpha": 16.0}),
    ],
)
def test_backward_matches_finite_differences(train, family, values):
    model = train.model(family, num_hidden_layers=2, tie_word_embeddings=family == "qwen2")
    found = train.cluster.run(1, slopes, train.settings(model=model, **values))[0]
    assert len(found) > 10
    for name, (norm, slope) in found.items():
        assert slope == pytest.approx(norm, rel=3e-3), name


def copies_after_training(world, values):
    with open_session(Settings.of(**values), world, Display(loud=False)) as session:
        engine, data = session.engine, session.corpus.train
        mine = share(6, session.job.grid.dp, engine.part.position.replica)
        for step in range(20):
            engine.step(lambda index, step=step: data[6 * step + index], mine, step + 1, 3e-3)
        held = {
            (tensor.name, tensor.box): engine.memory.arrays["trained"][span.slice].tobytes()
            for block in engine.part.table.trained
            for tensor, span in block.placed()
        }
        engine.close()
    return held


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (6, {"tp": 2}),
        (6, {"tp": 2, "zero": True}),
        (6, {"pp": 2, "zero": True}),
        (6, {"tp": 3, "pp": 2, "tp_uneven": True}),
    ],
)
def test_every_copy_of_a_tensor_keeps_the_same_bits(train, ranks, layout):
    settings = train.settings(model=train.model("qwen3", tie_word_embeddings=True), **layout)
    versions = {}
    for held in train.cluster.run(ranks, copies_after_training, settings):
        for key, bits in held.items():
            versions.setdefault(key, []).append(bits)
    assert all(len(set(copies)) == 1 for copies in versions.values())
    norms = versions["model.layers.0.self_attn.q_norm.weight", ((0, 8),)]
    assert len(norms) >= 3 and (np.frombuffer(norms[0], np.float32) != 1).all()


def test_steps_without_a_target_change_nothing_and_are_counted(train, tmp_path):
    rows = [{"input_ids": [1, 2, 3], "labels": [-100] * 3}] * 3 + [{"input_ids": [4, 5, 6]}]
    values = {"no_pack": True, "val_split": 0.0, "max_steps": None, "epochs": 1.0, "lr_schedule": "constant"}
    data = (write_rows(tmp_path / "mixed.jsonl", rows),)
    by_step = train(data=data, global_batch_size=1, **values)
    assert sorted(by_step.column("targets")) == [0, 0, 0, 2]
    assert by_step.summary["without_targets"] == 3
    assert np.isfinite(by_step.column("loss") + by_step.column("grad_norm")).all()
    by_micro_batch = train(2, data=data, global_batch_size=4, micro_batch_size=1, **values)
    alone = train(data=(write_rows(tmp_path / "one.jsonl", rows[-1:]),), **values)
    assert_same_bits(by_step.tensors(), alone.tensors())
    assert_same_bits(by_micro_batch.tensors(), alone.tensors())


@pytest.mark.sweep
@pytest.mark.parametrize("strategy", ["sync", "easgd", "async"])
def test_five_rows_on_four_replicas_count_once_each(train, tmp_path, strategy):
    data = (write_rows(tmp_path / "five.jsonl", [{"input_ids": list(range(n))} for n in (2, 3, 5, 9, 17)]),)
    run = train(
        4, data=data, no_pack=True, val_split=0.0, max_steps=None, global_batch_size=4, strategy=strategy
    )
    assert (run.column("tokens")[-1], sum(run.column("targets")), run.summary["steps"]) == (36, 31, 2)


def test_packed_examples_do_not_see_each_other(train, tmp_path):
    def summed_loss(name, *rows):
        run = train(
            data=(write_rows(tmp_path / name, rows),), val_split=0.0, max_steps=1, global_batch_size=1
        )
        assert run.column("tokens") == [sum(len(row["input_ids"]) for row in rows)]
        return run.metrics[0]["loss"]

    judged = {"input_ids": [9, 8, 7, 6, 5, 4]}
    alone = summed_loss("alone.jsonl", judged)
    for index, other in enumerate(([1, 2, 3], [50, 40, 30, 20, 10, 11, 12, 13])):
        silent = {"input_ids": other, "labels": [-100] * len(other)}
        assert summed_loss(f"{index}.jsonl", silent, judged, silent) == pytest.approx(alone, abs=1e-6)
