"""ZeRO: what a rank keeps, when it travels, and that no share of a batch can leave a rank waiting."""

from unittest import mock

import numpy as np
import pytest

from hpcopt.config.option import Origin
from hpcopt.config.settings import Settings
from hpcopt.engine.declare import declare
from hpcopt.errors import InputError
from hpcopt.layout.spans import intersect, share
from hpcopt.model.layers import head
from hpcopt.system.console import Display
from hpcopt.training import run as training
from hpcopt.training.setup.session import open_session
from tests.engine.test_layouts import SMALL_CHUNKS, assert_same_curve
from tests.engine.test_memory import smollm2
from tests.support.runs import (
    VOCAB,
    Run,
    assert_same_bits,
    counting_pairs,
    counting_rows,
    small_config,
    write_rows,
)

SPREAD = 15
"""Token ids are multiplied by it, so that they reach all bands of a token table."""
SHORT = {"max_steps": 3}
LORA = {"method": "lora", "lora_rank": 3, "lora_targets": "all-linear"}


def banded(train, rows=None, tied=True, config=None):
    rows = [
        {k: [SPREAD * i if i > 0 else i for i in v] for k, v in r.items()} for r in rows or counting_rows()
    ]
    config = (config or small_config("qwen3")) | {"vocab_size": SPREAD * VOCAB, "tie_word_embeddings": tied}
    model = train.model(config["model_type"], **config)
    return {"model": model, "data": (write_rows(train.folder / "spread.jsonl", rows),)} | SHORT


def _train_with_few_logits(world, values):
    with mock.patch.dict(head._LOGITS_AT_ONCE, cpu=9 * SPREAD * VOCAB):
        training.train(Settings.of(**values), world, quiet=True)


def in_chunks(train, ranks, **values):
    """Replicas then need different numbers of chunks for their logits."""
    values = train.settings(**values)
    train.cluster.run(ranks, _train_with_few_logits, values)
    return Run(train.folder / values["output_dir"])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("ranks", "tied", "values", "layout"),
    [
        (3, True, {"global_batch_size": 2}, {}),
        (
            2,
            False,
            LORA | {"method": "qlora", "train_tokens": ("id:45", "id:46", "id:900")},
            {"recompute": 1},
        ),
        (4, False, {"global_batch_size": 5}, {"micro_batch_size": 1, "offload": "params", "recompute": 2}),
        (
            8,
            True,
            {"global_batch_size": 3},
            {"tp": 2, "pp": 2, "micro_batch_size": 1, "sequence_parallel": True},
        ),
        (8, True, LORA | {"train_tokens": ("id:45", "id:900")}, {"tp": 2, "pp": 2, "offload": "params"}),
        (6, True, {"global_batch_size": 1}, {"cp": 3}),
    ],
)
def test_uneven_and_empty_shares_with_tables_in_bands(train, ranks, tied, values, layout):
    values = values | banded(train, tied=tied)
    assert_same_curve(in_chunks(train, ranks, zero_stage=3, **layout, **values), train(**values))


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "method"), [(3, {}), (4, LORA | {"pp": 2})])
def test_pairs_fewer_than_the_replicas(train, ranks, method):
    values = (
        banded(train, counting_pairs()) | {"objective": "dpo", "global_batch_size": 1 + ranks % 2} | method
    )
    run, alone = in_chunks(train, ranks, zero_stage=3, **values), train(**values | {"pp": 1})
    assert_same_curve(run, alone)
    assert run.column("reward_margin") == pytest.approx(alone.column("reward_margin"), rel=1e-4, abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("groups", "values", "layout"),
    [
        (2, {"strategy": "diloco"}, {}),
        (2, {"strategy": "easgd", "easgd_rule": "carry"}, {"tp": 2}),
        (2, {"strategy": "easgd"} | LORA, {"pp": 2, "offload": "params"}),
        (1, {"strategy": "async"}, {"tp": 2, "pp": 2}),
    ],
)
def test_sync_groups_train_like_replicas(train, groups, values, layout):
    values = (
        values | banded(train) | {"sync_every": 2, "max_steps": 5, "eval_every": 3, "global_batch_size": 8}
    )
    ranks = 2 * groups * layout.get("tp", 1) * layout.get("pp", 1)
    assert_same_curve(train(ranks, zero_stage=3, sync_group="2", **layout, **values), train(groups, **values))


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "values"),
    [
        (3, {"precision": "fp16"}),
        (4, {"strategy": "diloco", "compress": "int4", "overlap": 1, "sync_group": "2", "precision": "bf16"}),
    ],
)
def test_stopping_and_evaluating_change_no_bit(train, ranks, values):
    values = values | banded(train) | {"zero_stage": 3, "max_steps": 5}
    whole = train(ranks, env=SMALL_CHUNKS, **values)
    first = train(ranks, env=SMALL_CHUNKS, stop_after=3, eval_every=2, **values)
    resumed = train(
        ranks, env=SMALL_CHUNKS, output_dir=first.folder, resume="auto", **values | {"zero_stage": None}
    )
    assert resumed.summary["settings"]["zero_stage"] == 3
    assert_same_bits(resumed.tensors(), whole.tensors())


def _events_of_a_step(world, values):
    events = []

    def watch(owner, name, letter):
        work = getattr(owner, name)

        def watched(*arguments):
            events.append(letter)
            if (pending := work(*arguments)) is not None:
                return mock.Mock(wait=lambda: (events.append(letter.lower()), pending.wait()))
            return None

        return mock.patch.object(owner, name, watched)

    with open_session(Settings.of(**values), world, Display(loud=False)) as session:
        engine = session.engine
        link, ops = engine.transports.dp, engine.backend.ops
        with (
            watch(link, "start_all_gather", "G"),
            watch(link, "start_reduce_scatter", "S"),
            watch(ops, "attention", "."),
            watch(ops, "attention_backward", ","),
        ):
            engine.gradient(session.corpus.train.__getitem__, share(6, world.size, world.rank), 1)
        engine.close()
    return "".join(events)


def test_stage_3_gathers_a_layer_ahead_and_scatters_a_layer_behind(train):
    """Capitals start a collective and small letters wait for it; a dot is a layer forward, a comma backward."""
    settings = train.settings(model=train.model(num_hidden_layers=6), zero_stage=3, micro_batch_size=3)
    events = train.cluster.run(2, _events_of_a_step, settings)[0]
    assert "gG." * 6 in events
    assert "gGs,S" * 4 in events


def test_stage_1_scatters_while_backward_goes_on(train):
    settings = train.settings(zero=True, micro_batch_size=3)
    events = train.cluster.run(2, _events_of_a_step, settings, env=SMALL_CHUNKS)[0]
    assert events.count("S,") == 2 and events.index("s") > events.rindex("S")


def _interrupted_by_one_replica(world, values):
    with open_session(Settings.of(**values), world, Display(loud=False)) as session:
        engine, data = session.engine, session.corpus.train

        def unreadable(index):
            if index == 5:
                raise InputError("gone")
            return data[index]

        mine = share(6, 2, engine.part.position.replica)
        engine.interrupt.requested = lambda: world.rank == 0
        outcomes = [engine.step(data.__getitem__, mine, 1, 1e-3)]
        engine.interrupt.requested = lambda: False
        outcomes += [engine.step(read, mine, 1, 1e-3) for read in (unreadable, data.__getitem__)]
        engine.close()
    return [outcome.interrupted for outcome in outcomes], outcomes[-1].grad_norm


def test_one_replica_can_give_up_a_step_for_all(train):
    settings = train.settings(zero_stage=3, pp=2, micro_batch_size=1)
    expected = train(max_steps=1).column("grad_norm")[0]
    for interrupted, norm in train.cluster.run(4, _interrupted_by_one_replica, settings):
        assert interrupted == [True, True, False] and norm == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_smollm2_on_four_ranks_holds_under_three_tenths(method):
    def held(**values):
        buffers = declare(smollm2(4, method=method, **values).parts()[0])
        return sum(b.nbytes for b in buffers if b.category in ("weights", "gradients", "optimizer"))

    assert 0.25 < held(zero_stage=3) / held() < (0.3 if method == "full" else 0.31)


@pytest.mark.parametrize("ranks", [3, 64, 504])
def test_shares_cover_the_state_once_and_fit_their_memory(ranks):
    part = smollm2(ranks, method="qlora", zero_stage=3, device="cuda", global_batch_size=ranks).parts()[0]
    for role in ("trained", "frozen", "nf4"):
        split = part.split(role)
        held = [split.held_by(rank) for rank in range(ranks)]
        starts, stops = np.array(sorted(span for spans in held for span in spans)).T
        assert [*starts, part.table.size(role)] == [0, *stops]
        assert (
            max(sum(span.size for span in spans) for spans in held) == split.share_size <= split.packed_size
        )


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("replicas", [3, 5, 7])
def test_both_ends_of_a_pipeline_cut_a_tied_table_alike(replicas, stage):
    """They sum it share with share."""

    def buckets(part):
        (table,) = part.copies["ends"]
        return [bucket.shifted(-table.start) for bucket in intersect([table], part.buckets)]

    first, last = smollm2(2 * replicas, pp=2, zero_stage=stage).parts()
    assert buckets(first) == buckets(last)


@pytest.mark.long
def test_stage_1_sums_a_tied_table_that_does_not_divide(train):
    values = banded(train)
    assert_same_curve(train(6, env=SMALL_CHUNKS, zero=True, pp=2, **values), train(**values))


def test_the_strongest_layer_decides_the_stage():
    def stage(flags, saved):
        settings = smollm2(2, **flags).settings.layered(Origin.CHECKPOINT, saved)
        return Settings.from_json(settings.to_json()).zero_stage

    third, none = {"zero_stage": 3}, {"zero_stage": 0}
    assert [stage(flags, third) for flags in ({}, {"zero": True}, {"zero": False})] == [3, 1, 0]
    assert (stage({"zero_stage": 3}, none), stage({}, {"zero_stage": 1}), stage(third, none)) == (3, 1, 3)
    for flags, cause in (({"zero_stage": 2}, "takes 1 or 3"), (third | {"zero": False}, "contradicts")):
        with pytest.raises(InputError, match=cause):
            stage(flags, {})
