"""What the planner prices, against the calls that a real step makes."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from math import inf
from unittest import mock

import numpy as np
import pytest

from hpcopt.config.settings import Settings
from hpcopt.layout.spans import share
from hpcopt.plan.cost import compute, timing
from hpcopt.plan.hardware.rates import Rates
from hpcopt.store.bench_file import Link
from hpcopt.system.console import Display
from hpcopt.training.setup.session import open_session
from tests.plan.questions import cpus
from tests.support.mixtures import MIXTURES
from tests.support.runs import Trainer, write_rows
from tests.support.using import ADAPTERS

LENGTH, HIDDEN = 16, 64
FREE = Link(0.0, inf, inf)
# In an all-reduce over n ranks, each sends 2 (n - 1) / n of the array.
TRIPS = {"all_reduce": 2, "start_all_reduce": 2, "reduce_scatter": 1, "all_gather": 1}
TRIPS |= {"start_reduce_scatter": 1, "start_all_gather": 1}


def _attention_flop(matmuls, qkv, heads, examples, window, *_):
    keys = sum(min(place + 1, window or inf) for size in np.diff(examples.edges) for place in range(size))
    return {"attention": matmuls * 2 * heads.query_width * keys}


def _counted_step(world, values):
    counts, depth = Counter(), [0]

    def watch(owner, name, measure):
        real = getattr(owner, name)

        def call(*args, **options):
            counts.update({} if depth[0] else measure(*args, **options))
            depth[0] += 1
            result = real(*args, **options)
            depth[0] -= 1
            return result

        stack.enter_context(mock.patch.object(owner, name, call))

    def sent(kind, link, trips):
        def measure(x, *_):
            # The loss's statistics and the gradients of copies are small, and not priced.
            priced = kind != "tp" or x.shape[1:] == (HIDDEN,)
            return {kind: priced * trips * x.nbytes * (link.size - 1) / link.size}

        return measure

    with open_session(Settings.of(**values), world, Display(loud=False)) as session, ExitStack() as stack:
        engine, job = session.engine, session.job
        ops, links = engine.backend.ops, engine.transports
        watch(ops, "matmul", lambda a, b, *_: {"matmul": 2 * a.size * b.shape[1]})
        watch(ops, "grouped_matmul", lambda x, _, __, ___, out, *rest: {"matmul": 2 * x.size * out.shape[1]})
        watch(ops, "grouped_gradient", lambda d_out, x, *_: {"matmul": 2 * d_out.size * x.shape[1]})
        watch(ops, "attention", lambda args: _attention_flop(2, *args))
        watch(ops, "attention_backward", lambda args, *_: _attention_flop(5, *args))
        for kind, link in (("tp", links.tp), ("pp", links.ends), ("dp", links.dp)):
            for name, trips in TRIPS.items():
                watch(link, name, sent(kind, link, trips))
        watch(links.matrices, "exchange", lambda _, send, receive: {"dp": send.nbytes})
        watch(links.cp, "all_to_all", lambda send, _: {"cp": (len(send) - 1) * send[0].nbytes})
        watch(
            links.ep,
            "all_to_all",
            lambda send, _: {"ep": sum(x.nbytes for x in send) - send[links.ep.rank].nbytes},
        )
        watch(links.pipeline, "exchange", lambda _, send, receive: {"pp": 0 if send is None else send.nbytes})
        mine = share(job.settings.global_batch_size, job.grid.dp, engine.part.position.replica)
        engine.step(session.corpus.train.__getitem__, mine, 1, 1e-3)
        stack.close()
        engine.close()
    return job, counts


@pytest.fixture(scope="module")
def train(cluster, tmp_path_factory):
    """As the planner assumes, every sequence is one full example. No tensor needs padding."""
    train = Trainer(cluster, tmp_path_factory.mktemp("counts"))
    rows = ({"input_ids": list(range(first, first + LENGTH + 1))} for first in range(8))
    data = write_rows(train.folder / "full.jsonl", rows)
    train.defaults |= {"data": (data,), "seq_len": LENGTH, "val_split": 0.0, "global_batch_size": 8}
    return train


WINDOWS = {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}


SPLIT = {"tp": 2, "sequence_parallel": True}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("ranks", "family", "config", "values"),
    [
        (1, "llama", {}, {}),
        (1, "qwen2", WINDOWS, {"micro_batch_size": 2}),
        (1, "mistral", {}, {"recompute": 3, "method": "lora", "lora_targets": "k_proj,up_proj"}),
        (1, "mixtral", {}, {"micro_batch_size": 2, "recompute": 1}),
        (1, "mixtral", {}, {"micro_batch_size": 8, "method": "qlora", "offload_activations": True}),
        (2, "qwen3", {}, {"tp": 2, "recompute": 1}),
        (2, "llama", {}, SPLIT),
        (2, "llama", {}, SPLIT | ADAPTERS | {"recompute": 2, "lora_dropout": 0.1}),
        (2, "llama", {}, ADAPTERS | {"zero": True, "method": "qlora"}),
        (3, "llama", {"tie_word_embeddings": True}, {"pp": 3, "micro_batch_size": 2, "precision": "bf16"}),
        (1, "llama", {}, {"offload_activations": True, "recompute": 2}),
        (2, "llama", {}, ADAPTERS | {"offload_activations": True, "recompute": 1, "tp": 2}),
        (2, "llama", {}, {"zero_stage": 3, "micro_batch_size": 2, "recompute": 1}),
        (2, "gemma2", {"sliding_window": 5}, SPLIT | {"recompute": 2}),
        (2, "olmo2", {}, {"offload_activations": True, "recompute": 1, "tp": 2}),
        (2, "phi3", {}, ADAPTERS | {"recompute": 1, "tp": 2}),
        (4, "qwen2", {}, {"cp": 2, "zero": True, "recompute": 2}),
        (8, "llama", {"num_attention_heads": 4, "num_key_value_heads": 1}, {"tp": 2, "cp": 4}),
        (8, "mistral", {}, SPLIT | {"pp": 2, "micro_batch_size": 1, "recompute": 1}),
    ],
)
def test_operations_and_traffic_are_those_of_a_real_step(train, monkeypatch, ranks, family, config, values):
    model = train.model(family, hidden_size=HIDDEN, vocab_size=128, num_hidden_layers=4, **config)
    jobs, counts = zip(
        *train.cluster.run(ranks, _counted_step, train.settings(model=model, **values)), strict=True
    )
    most = {
        name: max(rank[name] for rank in counts) for name in ("matmul", "attention", "tp", "cp", "pp", "dp")
    }
    monkeypatch.setattr(compute, "CALL_SECONDS", 0.0)
    for name in ("matmul", "attention"):
        rates = replace(Rates(inf, inf, inf, FREE, FREE, inf, inf, {}), **{name: 1.0})
        planned = timing.TimeModel(jobs[0], cpus(ranks), rates)
        assert planned.step().compute + planned.step().recompute == pytest.approx(most[name], rel=1e-12), name
    traffic = planned.traffic()
    assert traffic["pp"] == most["pp"]
    assert traffic["tp"] == most["tp"]
    assert traffic["cp"] == most["cp"]
    if (job := jobs[0]).zero3:  # What the two windows still hold is not gathered again, but is priced.
        windows = 2 * 4 * job.spec.stack_parameters / job.spec.layers
        assert 0 <= traffic["dp"] - most["dp"] <= job.micro_batches * windows * (1 - 1 / ranks)
        return
    # The final norm's gradient is not priced.
    assert most["dp"] - traffic["dp"] in (0, 8 * HIDDEN * (1 - 1 / jobs[0].grad_sync_size))


@pytest.mark.long
@pytest.mark.parametrize("zero_stage", [0, 1])
def test_muons_traffic_is_planned_and_reported(train, zero_stage):
    model = train.model(hidden_size=HIDDEN, vocab_size=128, num_hidden_layers=4)
    values = {"model": model, "optimizer": "muon", "zero_stage": zero_stage, "max_steps": 1}
    env = {"HPCOPT_CHUNK_ELEMENTS": "1024"}  # As in a large model, a matrix then has many buckets.
    jobs, counts = zip(*train.cluster.run(2, _counted_step, train.settings(**values), env=env), strict=True)
    planned = timing.TimeModel(jobs[0], cpus(2), Rates(inf, inf, inf, FREE, FREE, inf, inf, {})).traffic()
    assert planned["dp"] == pytest.approx(max(rank["dp"] for rank in counts), rel=0.05)
    assert train(2, env, **values).summary["sent_bytes"] == pytest.approx(
        sum(rank["dp"] for rank in counts), rel=1e-3
    )


@pytest.mark.sweep
@pytest.mark.parametrize("values", [{}, {"recompute": 1, "router_loss_weight": 0.1, "micro_batch_size": 2}])
def test_the_traffic_of_ep(train, values):
    """Every token picks all experts, so the load is as even as a plan assumes."""
    model = train.model("gpt_oss", **MIXTURES["gpt_oss"] | {"num_local_experts": 4, "num_experts_per_tok": 4})
    settings = train.settings(model=model, ep=2, optimizer="adamw", **{"router_loss_weight": 0.0} | values)
    jobs, counts = zip(*train.cluster.run(2, _counted_step, settings), strict=True)
    planned = timing.TimeModel(jobs[0], cpus(2), Rates(inf, inf, inf, FREE, FREE, inf, inf, {})).traffic()
    assert planned["ep"] == counts[0]["ep"] == counts[1]["ep"] > 0
    assert planned["dp"] == pytest.approx(counts[0]["dp"], rel=0.01)
