from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, product
from random import Random
from unittest.mock import patch

import numpy as np
import pytest

from hpcopt.config.settings import OPTIONS, SWITCHES
from hpcopt.errors import InputError
from hpcopt.layout.grid import Grid, Position
from hpcopt.layout.job import RankSpec
from hpcopt.plan.cost.lower_bounds import layer_bytes, state_bytes, working_bytes
from hpcopt.plan.cost.memory import Footprint, footprints, tightest, utilization
from hpcopt.plan.hardware.gpus import GIB
from hpcopt.plan.hardware.hardware import Hardware, Node
from hpcopt.plan.hardware.rates import MEASURED
from hpcopt.plan.search.answer import answer, compare_methods
from hpcopt.plan.search.methods import settle_method, with_method
from hpcopt.plan.search.search import (
    PLAIN_MARGIN,
    RESIDENT_MARGIN,
    anything_fits,
    best_layouts,
    closest_layout,
)
from tests.plan.questions import ask, cpus, gpus
from tests.support.runs import small_config


def best(question):
    return best_layouts(question)[0].job


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6, 8, 12, 16])
def test_the_tiny_model_stays_plain(ranks, nodes):
    question = ask("tiny", cpus(ranks, nodes))
    assert best(question).settings.to_json() == question.job().settings.to_json()
    assert best(question).grid == Grid(1, 1, ranks * nodes)


@pytest.mark.parametrize("strategy", ["sync", "easgd", "async", "diloco"])
def test_what_is_given_stays(strategy):
    assert best(ask("tiny", cpus(8), tp=2, strategy=strategy)).grid == Grid(2, 1, 4)


def test_ranks_that_would_idle_split_the_layers_instead():
    assert best(ask("smollm2-360m", cpus(5), global_batch_size=1)).grid == Grid(5, 1, 1)


def test_the_batch_does_not_follow_the_layout():
    job = best(ask("llama-3.1-8b", gpus(40, 8, nodes=8)))
    assert job.grid.dp < 64
    assert job.settings.global_batch_size == 64


def test_local_strategies_take_the_fewest_ranks_a_replica():
    question = ask("llama-3.1-8b", gpus(80, 8, nodes=2), strategy="easgd")
    assert best(question).grid.dp == 4
    for tp, pp in ((1, 1), (2, 1), (1, 2)):
        assert not anything_fits(question.fixing(tp=tp, pp=pp, offload="none"))


def every_layout(question):
    """By brute force, through the trainer's own checks."""
    sizes = [size for size in (1, 2, 4) if question.hardware.ranks % size == 0]
    names = ("tp", "cp", "pp", "zero_stage", "sequence_parallel", "offload")
    kept = [{"recompute": n} for n in (0, 1, 2, 4)] + [{"recompute": 1, "offload_activations": True}]
    for *values, activations in product(
        *[sizes] * 3, (0, 1, 3), (False, True), ("none", "optimizer", "params"), kept
    ):
        chosen = dict(zip(names, values, strict=True)) | activations
        with suppress(InputError):
            job = question.fixing(**chosen, micro_batch_size=1).job()
            if (job.grid.tp > 1 or not chosen["sequence_parallel"]) and (
                job.grad_sync_size > 1 or not values[3]
            ):
                yield job


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("ranks", "method", "seq_len"),
    [(1, "full", 512), (2, "qlora", 8192), (2, "lora", 512), (4, "full", 8192)],
)
def test_pruning_loses_no_layout_that_fits(ranks, method, seq_len):
    sizes = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "head_dim": 128}
    config = small_config(**sizes, num_hidden_layers=6, max_position_embeddings=8192)
    asked = ask(config, gpus(1, ranks), method=method, seq_len=seq_len)
    jobs = [job for job in every_layout(asked) if seq_len >= 1024 * job.grid.cp or job.grid.cp == 1]
    priced = [(utilization(job, asked.hardware), asked.time(job).total) for job in jobs]
    least = min(priced)[0]
    for room in (0.999, 1.001, 1.2, 1.5, 3.0):
        question = replace(asked, hardware=gpus(least * room / asked.limit, ranks))
        found = best_layouts(question, 5)
        assert bool(found) == anything_fits(question) == (room > 1)
        assert found[:1] == best_layouts(question)
        if found:
            fastest = min(layout.time.total for layout in found)
            assert fastest <= min(seconds for gib, seconds in priced if gib <= least * room)
            assert found[0].time.total <= RESIDENT_MARGIN * fastest
        for layout in found:
            assert tightest(footprints(layout.job), question.hardware).utilization <= question.limit
    assert utilization(closest_layout(question), asked.hardware) == pytest.approx(least)


@pytest.mark.sweep
@pytest.mark.parametrize("hardware", [gpus(8, 4, nodes=2), cpus(4, nodes=2)])
@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_the_bounds_that_prune_are_below_what_is_declared(hardware, method):
    config = small_config(hidden_size=512, intermediate_size=1408, num_hidden_layers=6)
    jobs = list(every_layout(ask(config, hardware, method=method, global_batch_size=11)))
    for job in Random(0).sample(jobs, 150):
        assert 0 < layer_bytes(job) <= state_bytes(job)
        assert (
            state_bytes(job) + working_bytes(job) <= Footprint.of(RankSpec(job, Position())).totals["device"]
        )


@pytest.mark.long
def test_a_hopeless_plan_on_many_ranks_looks_at_few_layouts():
    question = ask("llama-3.1-405b", gpus(1, 8, nodes=126), method="auto")
    with patch.object(Footprint, "of", wraps=Footprint.of) as looked_at:
        assert answer(question)[1]["remedies"] == ["4 GiB of GPU memory"]
        assert not any(row["fits"] for row in compare_methods(question))
    assert looked_at.call_count < 6000  # There are over 80,000.


def random_question(random):
    def pick(*options):
        return options[random.integers(len(options))]

    card = pick("RTX-4090", "H100", "GH200", "A100-80GB-PCIe", "cpu", "calibrated cpu")
    each, nodes = pick(1, 2, 4), pick(1, 1, 2)
    question = ask(
        small_config(
            hidden_size=pick(1024, 4096),
            intermediate_size=8192,
            head_dim=128,
            vocab_size=32000,
            num_hidden_layers=pick(4, 12),
            max_position_embeddings=8192,
        ),
        cpus(each, nodes) if "cpu" in card else gpus(1, each, nodes, name=card),
        method=pick("full", "lora", "qlora"),
        seq_len=pick(256, 1024, 8192),
        global_batch_size=pick(8, 11, 32),
        strategy=pick("sync", "sync", "sync", "easgd"),
    )
    rates = question.rates.changed(MEASURED, matmul=1e11) if "calibrated" in card else question.rates
    return replace(question, rates=rates)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24))
def test_more_memory_never_gives_a_slower_plan(seed):
    question = random_question(np.random.default_rng(seed))
    least, most = (utilization(job, question.hardware) for job in (closest_layout(question), question.job()))
    plans = [best_layouts(replace(question, limit=limit))[0] for limit in np.geomspace(least, 1.1 * most, 8)]
    for lean, roomy in pairwise(plans):
        if question.settings.strategy != "sync" and lean.job.grid.dp != roomy.job.grid.dp:
            continue  # Another number of replicas is another run.
        is_plain = all(getattr(roomy.job.settings, name) == OPTIONS[name].default for name in SWITCHES)
        allowed = 1.05 * (PLAIN_MARGIN if is_plain else 1) if question.is_guess else 1
        assert roomy.time.total <= allowed * lean.time.total


def test_seventy_billion_on_two_cards_is_no_slower_for_filling_them():
    question = ask("llama-3.1-70b", gpus(24, 2, name="RTX-4090"), method="qlora")
    usual, fuller = (best_layouts(replace(question, limit=limit))[0].time.total for limit in (0.85, 0.95))
    assert fuller <= usual


def test_offload_that_is_chosen_for_speed_adds_no_replicas():
    question = ask("llama-3.1-8b", gpus(80, 8, host_gib=2048), strategy="easgd")
    assert best(question).grid.dp < best(question.fixing(offload="optimizer")).grid.dp


def test_a_nodes_ranks_count_together():
    alone = footprints(ask("smollm2-135m", cpus(1)).job())[0].host_bytes / GIB
    fixed = {"tp": 1, "pp": 1, "zero": False, "recompute": 0, "offload": "none", "micro_batch_size": 2}
    assert anything_fits(ask("smollm2-135m", cpus(1, nodes=4, host_gib=2 * alone), **fixed))
    assert not anything_fits(ask("smollm2-135m", cpus(4, host_gib=2 * alone), **fixed))


def test_unlike_nodes_hold_their_own_stages():
    job = ask("smollm2-135m", cpus(3), tp=1, pp=3).job()
    first, middle, last = (rank.host_bytes for rank in footprints(job))
    demand = tightest(footprints(job), Hardware("cpu", (Node(1, first), Node(2, 1))))
    assert demand.needed == middle + last


def test_offload_needs_room_where_it_goes():
    question = ask("llama-3.2-1b", cpus(1))
    for node, fits in (
        (Node(1, 8 * GIB, 100 * GIB), True),
        (Node(1, 8 * GIB, 10 * GIB), False),
        (Node(1, 8 * GIB, 100 * GIB, disk_is_memory=True), False),
    ):
        assert anything_fits(replace(question, hardware=Hardware("cpu", (node,)))) == fits
    assert anything_fits(ask("llama-3.1-8b", gpus(24, host_gib=256)))
    assert not anything_fits(ask("llama-3.1-8b", gpus(24, host_gib=64)))


@pytest.mark.parametrize(
    ("gib", "method"), [(180, "full"), (80, "lora"), (26, "lora"), (16, "qlora"), (10, "qlora")]
)
def test_auto_takes_the_first_method_and_the_largest_rank_that_fit(gib, method):
    question = ask("llama-3.1-8b", gpus(gib), method="auto")
    chosen = best(settle_method(question)).settings
    assert chosen.method == method
    assert anything_fits(settle_method(question).fixing(offload="none"))
    if method != "full":
        assert chosen.lora_alpha == 2 * chosen.lora_rank
        larger = with_method(question, method).fixing(lora_rank=2 * chosen.lora_rank, offload="none")
        assert chosen.lora_rank == 256 or not anything_fits(larger)


def test_lora_below_rank_64_gives_way_to_qlora():
    rank_32 = ask("llama-3.1-8b", gpus(80), method="lora", lora_rank=32, offload="none")
    hardware = gpus(footprints(closest_layout(rank_32))[0].peak_bytes / 0.849 / GIB)
    assert anything_fits(replace(rank_32, hardware=hardware))
    assert settle_method(ask("llama-3.1-8b", hardware, method="auto")).settings.method == "qlora"


def test_auto_keeps_a_given_rank_and_drops_it_for_full():
    assert (
        best(settle_method(ask("llama-3.1-8b", gpus(80), method="auto", lora_rank=12))).settings.lora_rank
        == 12
    )
    assert best(settle_method(ask("tiny", gpus(80), method="auto", lora_rank=12))).settings.method == "full"


def test_comparison_counts_adapters_on_grouped_heads():
    full, lora, qlora = compare_methods(ask("llama-3.1-8b", gpus(200), method="auto", lora_rank=16))
    # q and o are 4096 x 4096, k and v 1024 x 4096, and the MLP's three 14336 x 4096.
    adapters = 32 * 16 * (2 * 8192 + 2 * 5120 + 3 * 18432)
    assert lora["trainable_parameters"] == adapters == qlora["trainable_parameters"]
    assert full["peak_bytes"] > lora["peak_bytes"] > qlora["peak_bytes"]
    # Without the gradients of the matrices, two of three matmuls are left.
    assert full["speed_against_full"] == 1 < qlora["speed_against_full"] < lora["speed_against_full"] < 1.6


def test_a_misfit_names_changes_that_work():
    _, figures = answer(ask("llama-3.1-8b", gpus(24), offload="none"))
    assert (figures["fits"], figures["command"], figures["layouts"]) == (False, None, [])
    assert figures["remedies"] == ["--offload left out", "--method lora", "8 such nodes"]
    assert "has 24.0 GiB" in figures["reason"]
    assert anything_fits(ask("llama-3.1-8b", gpus(24, nodes=8), offload="none"))
    assert not anything_fits(ask("llama-3.1-8b", gpus(24, nodes=4), offload="none"))


def test_logits_and_activations_count():
    def activations(vocab):
        config = small_config(vocab_size=vocab, max_position_embeddings=4096)
        return answer(ask(config, gpus(80), seq_len=4096, micro_batch_size=1))[1]["stages"][0]["bytes"][
            "activations"
        ]

    assert activations(152_000) - activations(67) > 2048 * 151_000 * 2
