"""Packed and overlapped exchanges, and sync groups, inside the trainer."""

import numpy as np
import pytest

from hpcopt.errors import InputError
from tests.strategy.test_training import SGD, assert_close
from tests.support.runs import assert_same_bits

CHUNKS = {"HPCOPT_CHUNK_ELEMENTS": "9000"}
CARRY = {"strategy": "easgd"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("values", "layout"),
    [
        (CARRY, {"tp": 2}),
        (CARRY, {"pp": 2, "zero": True}),
        (
            {"strategy": "easgd", "easgd_rule": "paper", "sync_every": 3},
            {"zero": True, "offload": "optimizer"},
        ),
        ({"strategy": "diloco", "sync_every": 3}, {"tp": 2, "offload": "params"}),
    ],
)
def test_two_sync_groups_train_like_two_replicas(train, values, layout):
    values = values | SGD | {"model": train.model("qwen3", tie_word_embeddings=True), "global_batch_size": 8}
    ranks = 4 * layout.get("tp", 1) * layout.get("pp", 1)
    plain, grouped = train(2, **values), train(ranks, env=CHUNKS, sync_group="2", **layout, **values)
    assert_close(grouped.tensors(), plain.tensors(), 2e-5)
    for name in ("loss", "grad_norm", "tokens"):
        np.testing.assert_allclose(grouped.column(name), plain.column(name), rtol=1e-4)
    assert grouped.summary["eval_loss"] == pytest.approx(plain.summary["eval_loss"], rel=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("values", [{}, {"overlap": 1, "zero": True}])
def test_one_async_group_of_the_whole_node_trains_like_sync(train, values):
    run, plain = train(3, env=CHUNKS, strategy="async", sync_group="node", **SGD, **values), train(**SGD)
    assert_close(run.tensors("model"), plain.tensors("model"), 2e-5)
    assert (run.summary["settings"]["sync_group"], run.summary["sent_bytes"]) == ("3", 0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "values"),
    [
        (2, {"strategy": "easgd", "compress": "topk", "overlap": 1}),
        (4, {"strategy": "diloco", "compress": "int4", "sync_group": "2", "zero": True, "precision": "bf16"}),
        (3, CARRY | {"overlap": 3, "offload": "optimizer"}),
        (8, CARRY | {"compress": "int8", "overlap": 2, "sync_group": "2", "tp": 2}),
    ],
)
def test_stopping_and_evaluating_with_an_exchange_in_flight_change_no_bit(train, ranks, values):
    whole = train(ranks, env=CHUNKS, **values)
    first = train(ranks, env=CHUNKS, stop_after=5, eval_every=2, **values)
    resumed = train(ranks, env=CHUNKS, output_dir=first.folder, resume="auto", **values)
    assert resumed.column("loss") == whole.column("loss")
    assert_same_bits(resumed.tensors(), whole.tensors())
    assert resumed.summary["sent_bytes"] == pytest.approx(whole.summary["sent_bytes"], abs=1)


@pytest.mark.long
def test_other_groups_restart_from_the_mean_of_the_saved_ones(train):
    values = CARRY | SGD | {"lr_schedule": "constant", "sync_every": 50}
    first = train(4, stop_after=5, sync_group="2", **values)
    old = [first.tensors(f"replicas/{number}/model") for number in range(2)]
    run = train(3, output_dir=first.folder, resume="auto", max_steps=5, sync_group="1", **values)
    assert_close(run.tensors("model"), {name: (old[0][name] + old[1][name]) / 2 for name in old[0]}, 1e-6)


def test_a_group_must_divide_the_replicas(train):
    with pytest.raises(InputError, match="--sync-group 2 does not divide the replicas, of which there are 3"):
        train(3, sync_group="2", **CARRY)


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [2, 6])
def test_a_ranks_int4_traffic_stays_under_twice_the_packed_model(train, ranks):
    sync, packed = train(ranks, max_steps=4), train(ranks, max_steps=4, strategy="easgd", compress="int4")
    one_sum = sync.summary["sent_bytes"] / 4
    # The state has a little padding.
    assert one_sum == pytest.approx(2 * (ranks - 1) * 4 * sync.summary["trainable_parameters"], rel=0.005)
    # One packed exchange, and the exact mean at the end.
    assert packed.summary["sent_bytes"] - one_sum == pytest.approx(one_sum * 132 / 1024, rel=0.04)
