"""The layout never changes the answer."""

import numpy as np
import pytest

from tests.support.runs import Trainer, write_rows

SMALL_CHUNKS = {"HPCOPT_CHUNK_ELEMENTS": "1500"}


def assert_same_curve(run, expected, tolerance=1e-4):
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(run.column(name), expected.column(name), rtol=tolerance, err_msg=name)
    assert run.column("tokens") == expected.column("tokens")
    assert run.summary["eval_loss"] == pytest.approx(expected.summary["eval_loss"], rel=tolerance)


@pytest.fixture(scope="module")
def shared(cluster, tmp_path_factory):
    train = Trainer(cluster, tmp_path_factory.mktemp("layouts"))
    return train, train()


@pytest.mark.sweep(quick=3)
@pytest.mark.parametrize(
    ("tp", "dp", "micro"),
    [
        (2, 1, 6),
        (4, 1, 6),
        (1, 2, 3),
        (1, 3, 2),
        (1, 4, 2),
        (1, 1, 1),
        (1, 1, 4),
        (2, 3, 1),
        (4, 2, 2),
        (1, 8, 1),
    ],
)
def test_tensor_and_data_parallelism_and_accumulation_give_one_curve(shared, tp, dp, micro):
    train, alone = shared
    run = train(tp * dp, tp=tp, micro_batch_size=micro)
    assert run.summary["layout"] == {"tp": tp, "pp": 1, "dp": dp, "cp": 1, "ep": 1}
    assert_same_curve(run, alone)
    assert alone.column("loss")[-1] < alone.column("loss")[0] - 0.3


@pytest.mark.long
def test_ten_layers_over_three_stages(train):
    model = train.model(num_hidden_layers=10, tie_word_embeddings=True)
    run = train(3, model=model, pp=3, micro_batch_size=1)
    assert [rank["layers"] for rank in run.summary["ranks"]] == [[0, 3], [3, 7], [7, 10]]
    assert_same_curve(run, train(model=model))


@pytest.mark.sweep
@pytest.mark.parametrize("tp", [2, 4])
def test_clipping_counts_replicated_and_tied_tensors_once(train, tp):
    values = {"model": train.model("qwen3", tie_word_embeddings=True), "max_grad_norm": 0.01}
    values |= {"optimizer": "sgd", "learning_rate": 10.0, "max_steps": 3}
    alone, split = train(**values), train(2 * tp, tp=tp, pp=2, **values)
    assert_same_curve(split, alone, 1e-5)
    for name, tensor in split.tensors("model").items():
        np.testing.assert_allclose(tensor, alone.tensors("model")[name], atol=1e-6, err_msg=name)


def test_long_and_short_rows_weigh_by_their_targets_however_they_are_split(train, tmp_path):
    rows = [{"input_ids": [5, 6, 7, 8]}, {"input_ids": list(range(61))}]
    values = {"data": (write_rows(tmp_path / "two.jsonl", rows),), "no_pack": True, "val_split": 0.0}
    values |= {"seq_len": 64, "global_batch_size": 2, "max_steps": 1}
    together = train(micro_batch_size=2, **values)
    assert together.column("targets") == [63]
    for run in (train(micro_batch_size=1, **values), train(2, **values)):
        for name, gradient in run.tensors("optimizer/exp_avg").items():
            np.testing.assert_allclose(
                gradient, together.tensors("optimizer/exp_avg")[name], atol=1e-8, rtol=1e-4
            )


@pytest.mark.long
def test_sequence_parallelism_with_fewer_tokens_than_ranks(train, tmp_path):
    rows = [{"input_ids": [1, 2]}, {"input_ids": [3, 4, 5]}, {"input_ids": list(range(7))}]
    data = (write_rows(tmp_path / "short.jsonl", rows),)
    values = {"data": data, "eval_data": data, "val_split": None, "no_pack": True, "micro_batch_size": 1}
    assert_same_curve(train(8, tp=4, pp=2, sequence_parallel=True, **values), train(**values))


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["easgd", "async"])
def test_strategies_work_the_same_under_pipelines_and_offload(train, strategy):
    replicas = 2 if strategy == "easgd" else 1
    values = {"model": train.model(tie_word_embeddings=True), "strategy": strategy, "sync_every": 2}
    plain = train(replicas, **values)
    split = train(4 * replicas, env=SMALL_CHUNKS, tp=2, pp=2, offload="params", recompute=1, **values)
    assert_same_curve(split, plain)
