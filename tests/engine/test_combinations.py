"""Seeded draws of every switch at once. A run starts on one layout and ends on another."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest

from hpcopt.families.hf_config import read_spec
from hpcopt.layout.grid import tp_sizes
from hpcopt.store.plan_file import read_plan
from tests.engine.test_layouts import SMALL_CHUNKS, assert_same_curve
from tests.engine.test_zero import SPREAD, banded
from tests.support.cluster import RANKS
from tests.support.mixtures import MIXTURES
from tests.support.runs import VOCAB, counting_pairs, small_config
from tests.support.specimens import SPECIMENS
from tests.training.faults import as_flags

CONFIGS = [*map(small_config, ("mistral", "qwen2", "qwen3")), *SPECIMENS.values()]
STRATEGIES = ({"strategy": "diloco"}, {"strategy": "easgd", "easgd_rule": "carry"})


def random_job(draw, train, configs):
    """What decides the losses."""
    heads, kv_heads = draw.choice([(8, 4), (8, 2), (6, 2), (6, 1)])
    pairs = draw.random() < 0.25
    config = draw.choice(configs)
    if "kv_lora_rank" not in config and "num_global_key_value_heads" not in config:
        config = config | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    if config.get("hidden_size_per_layer_input"):
        config = config | {"vocab_size_per_layer_input": SPREAD * VOCAB}
    if "layer_types" not in config:
        config = config | {"num_hidden_layers": draw.choice([4, 5])}
    values = banded(train, counting_pairs() if pairs else None, draw.random() < 0.5, config)
    values |= {"objective": "dpo"} if pairs else {"seq_len": draw.choice([23, 24])}
    values["method"] = draw.choice(["full", "full", "lora", "qlora"])
    if values["method"] != "full":
        targets = draw.choice(["all-linear", "q_proj,k_proj,v_proj", "o_proj,down_proj"])
        values |= {"lora_rank": 3, "lora_alpha": 6.0, "lora_targets": targets}
        values["lora_dropout"] = None if pairs else draw.choice([0, 0.2])
        if "linear_num_key_heads" in config:  # Each stage must have an adapter.
            values["lora_targets"] = draw.choice(["all-linear", "in_proj_qkv,in_proj_a,k_proj"])
        if configs is not CONFIGS:
            values |= {"lora_targets": draw.choice(["all-linear", None]), "lora_dropout": None}
    if draw.random() < 0.3:
        values |= {"optimizer": "sgd", "learning_rate": 0.05}
    values |= {"global_batch_size": draw.choice([1, 2, 3, 7]), "max_steps": 4}
    if draw.random() < 0.25:
        values |= draw.choice(STRATEGIES) | {"sync_every": 2, "global_batch_size": draw.choice([5, 7])}
    return values


def random_layout(draw, groups, spec):
    """What must not change them."""
    tp = cp = pp = dp = RANKS
    while not groups < (ranks := tp * cp * pp * dp * groups) <= RANKS or tp not in tp_sizes(spec, tp > 2):
        tp, cp, pp, dp = (draw.choice([1, 1, 2, 2, 3, 4]) for _ in range(4))
        pp, dp, cp = (
            min(pp, 3),
            min(dp, 2) if groups > 1 else dp,
            1 if spec.recurrent_heads or spec.most_kv_heads else cp,
        )
    recompute = draw.choice([0, 1, 2, 3])
    return ranks, {
        "tp": tp,
        "cp": cp,
        "pp": pp,
        "ep": math.gcd(dp, spec.mixture.experts // tp)
        if spec.mixture and spec.mixture.experts % tp == 0
        else 1,
        "tp_uneven": tp > 2,
        "micro_batch_size": draw.randint(1, 3),
        "sequence_parallel": tp > 1 and draw.random() < 0.5,
        "zero_stage": draw.choice([0, 1, 3, 3]) if groups == 1 or dp * cp > 1 else 0,
        "recompute": recompute,
        "offload_activations": recompute > 0 and draw.random() < 0.6,
        "offload": draw.choice(["none", "none", "optimizer", "params"]),
        "sync_group": str(dp) if groups > 1 else None,
    }


def assert_as_planned(train, run, ranks, values, env):
    plan = train.folder / "plan.h5"
    flags = as_flags(train.settings(**values) | {"ranks": ranks, "output": plan})
    done = train.cluster.hpcopt(1, "plan", *flags, env=env)
    assert done.returncode == 0, done.stderr
    planned = {totals["device"] for totals in read_plan(plan).totals}
    assert {rank["buffer_bytes"] for rank in run.summary["ranks"]} == planned


def plain_and_moved(train, seed, configs=CONFIGS, **values):
    draw = random.Random(seed)
    job = random_job(draw, train, configs) | values
    groups, env = 1 + ("strategy" in job), SMALL_CHUNKS if seed % 3 == 0 else None
    spec = read_spec(json.loads(Path(job["model"], "config.json").read_text()), "the model")
    (ranks, layout), (later_ranks, later) = (random_layout(draw, groups, spec) for _ in range(2))
    print(json.dumps([job, ranks, layout, later_ranks, later]))
    first = train(ranks, env=env, stop_after=2, **job, **layout)
    assert_as_planned(train, first, ranks, job | layout, env)
    return train(groups, **job), train(later_ranks, output_dir=first.folder, resume="auto", **job, **later)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(16))
def test_they_give_the_plain_curve_in_the_planned_bytes(train, seed):
    plain, moved = plain_and_moved(train, seed)
    assert_same_curve(moved, plain)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(200, 210))
def test_the_same_with_experts(train, seed):
    plain, moved = plain_and_moved(train, seed, list(MIXTURES.values())[3:])
    assert_same_curve(moved, plain)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 105))
def test_the_same_in_bf16(train, seed):
    plain, moved = plain_and_moved(train, seed, precision="bf16")
    assert moved.summary["settings"]["precision"] == "bf16"
    # bf16 keeps 8 bits, and ranks round their partial sums. A mean loss averages much of that away.
    assert_same_curve(moved, plain, 2**-6)
    np.testing.assert_allclose(moved.column("loss"), plain.column("loss"), rtol=2**-9)
