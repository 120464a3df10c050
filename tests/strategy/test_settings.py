"""Defaults, refusals and advice."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcopt.config.groups.base import flag
from hpcopt.config.rules import check_settings
from hpcopt.config.settings import OPTIONS, Settings
from hpcopt.errors import InputError
from hpcopt.strategy.advice import describe_totals, warnings_about
from hpcopt.strategy.choice import strategy_of, with_strategy_defaults
from tests.support.launch import hpcopt

RULES = {
    "sync": {},
    "paper": {"strategy": "easgd", "easgd_rule": "paper"},
    "mean": {"strategy": "easgd", "easgd_rule": "mean"},
    "async": {"strategy": "async"},
    "diloco": {"strategy": "diloco"},
    "carry": {"strategy": "easgd"},
    "topk": {"strategy": "easgd", "compress": "topk"},
}
USED_BY = {
    "sync_every": (3, "paper mean async diloco carry topk"),
    "save_contents": ("centre", "paper mean async diloco carry topk"),
    "easgd_rule": ("carry", "paper mean carry topk"),
    "easgd_alpha": (0.5, "carry topk"),
    "sync_group": ("node", "paper async diloco carry topk"),
    "compress": ("int4", "async diloco carry topk"),
    "topk_fraction": (0.1, "topk"),
    "overlap": (1, "async diloco carry topk"),
    "easgd_beta": (0.5, "paper"),
    "easgd_rho": (0.5, "mean"),
    "max_staleness": (3, "async"),
    "staleness_penalty": (0.5, "async"),
    "expected_staleness": (0, "async"),
    "push_weight": (0.5, "async"),
    "no_bounded_staleness": (True, "async"),
    "mixing_ratio": ("auto", "async"),
    "outer_learning_rate": (0.7, "diloco carry topk"),
    "outer_momentum": (0.0, "diloco carry topk"),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_flag_that_the_rule_would_ignore_is_refused(rule):
    assert {name for name, option in OPTIONS.items() if option.group == "strategy"} <= {"strategy", *USED_BY}
    for name, (value, users) in USED_BY.items():
        chosen = Settings.of(**RULES[rule] | {name: value})
        if rule in users.split():
            check_settings(chosen)
        else:
            with pytest.raises(InputError, match=f"{flag(name)} (would be ignored|shares it out)"):
                check_settings(chosen)


@pytest.mark.parametrize(
    ("rule", "values"),
    [
        *(("mean", {"easgd_rho": rho}) for rho in (0.0, 1.01, float("nan"))),
        *(("async", {"mixing_ratio": ratio}) for ratio in ("0", "1.5", "nan", "half")),
        *(("sync", {"slowdown": text}) for text in ("3", "1:0.5", "-1:2", "1:inf", "a:b", "1:2:3")),
        ("async", {"max_staleness": 3, "no_bounded_staleness": True}),
        ("diloco", {"outer_momentum": 1.0}),
        *(("carry", {"sync_group": text}) for text in ("0", "-2", "1.5", "nodes", "9" * 20)),
        ("carry", {"overlap": 3, "sync_every": 2}),
        ("carry", {"zero": True}),
        ("paper", {"compress": "int8"}),
        ("paper", {"save_contents": "centre", "save_every": "0"}),
        ("sync", {"keep_checkpoints": 2, "save_every": "0"}),
    ],
)
def test_bad_values_are_refused_by_name(rule, values):
    with pytest.raises(InputError, match=flag(next(iter(values)))):
        check_settings(Settings.of(**RULES[rule], **values))


@pytest.mark.parametrize(
    ("replicas", "rho", "tau"), [(2, 0.2, 5), (3, 0.1, 10), (8, 0.1, 10), (16, 0.05, 20), (17, 0.02, 50)]
)
def test_the_mean_rules_defaults(replicas, rho, tau):
    filled = with_strategy_defaults(Settings.of(**RULES["mean"], optimizer="sgd"), replicas)
    assert (filled.easgd_rho, filled.sync_every, filled.momentum, filled.weight_decay) == (
        rho,
        tau,
        0.9,
        1e-4,
    )


@pytest.mark.parametrize("more", [{}, {"compress": "topk"}, {"overlap": 4}])
def test_easgd_and_diloco_share_their_defaults(more):
    names = ("sync_every", "outer_learning_rate", "outer_momentum", "adam_beta1")
    easgd, diloco = (with_strategy_defaults(Settings.of(**RULES[r], **more), 4) for r in ("carry", "diloco"))
    assert easgd.values(names) == diloco.values(names)


@pytest.mark.parametrize(
    ("local", "outer"),
    [
        ({}, (0.8, 0.45)),
        ({"adam_beta1": 0.6}, (0.8, 0.45)),
        ({"adam_beta1": 0.9}, (1, 0)),
        ({"optimizer": "sgd"}, (1, 0)),
        ({"optimizer": "sgd", "momentum": 0.0}, (0.8, 0.45)),
    ],
)
def test_momentum_is_not_put_on_top_of_much_momentum(local, outer):
    filled = with_strategy_defaults(with_strategy_defaults(Settings.of(strategy="easgd", **local), 2), 4)
    assert (filled.outer_learning_rate, filled.outer_momentum) == outer


@pytest.mark.parametrize(("name", "rule"), [("easgd_beta", "paper"), ("easgd_rho", "mean")])
def test_another_rules_flag_alone_is_told_its_rule(name, rule):
    with pytest.raises(InputError, match=f"without --easgd-rule {rule}. Use that"):
        check_settings(Settings.of(strategy="easgd", **{name: 0.5}))


@pytest.mark.parametrize(("replicas", "bound", "ratio"), [(1, 10, 1), (4, 10, 1), (64, 128, 0.0125)])
def test_asyncs_defaults(replicas, bound, ratio):
    filled = with_strategy_defaults(Settings.of(strategy="async", mixing_ratio="auto"), replicas)
    assert (filled.max_staleness, filled.expected_staleness, filled.sync_every) == (bound, replicas - 1, 1)
    assert filled.mixing(replicas) == ratio
    assert (filled.push_weight, filled.adam_beta1) == (1 / replicas, 0.9 if replicas == 1 else 0.6)


@pytest.mark.parametrize(
    ("given", "ratio", "weight"),
    [
        ({}, 0.5, 0.35),
        *((plain, 1, 0.25) for plain in ({"mixing_ratio": "1"}, {"overlap": 1}, {"optimizer": "sgd"})),
    ],
)
def test_pushes_weigh_more_only_where_pulls_are_mixed(given, ratio, weight):
    filled = with_strategy_defaults(Settings.of(strategy="async", **given), 4)
    assert (filled.mixing(4), filled.push_weight) == (ratio, weight)


@pytest.mark.parametrize(
    ("rule", "rate", "replicas", "warns"),
    [("mean", 3e-3, 4, True), ("mean", 0.15, 4, False), ("mean", 3e-3, 1, False), ("paper", 3e-3, 4, False)],
)
def test_a_weak_mean_rule_is_warned_of(rule, rate, replicas, warns):
    filled = with_strategy_defaults(Settings.of(**RULES[rule], learning_rate=rate), replicas)
    assert ["--easgd-rule carry" in text for text in strategy_of(filled).warnings(filled, replicas)] == [
        True
    ] * warns


def test_a_replica_that_is_mostly_dropped_is_warned_of():
    replicas = [
        {"pushes": pushes, "dropped": dropped} for pushes, dropped in [(90, 0), (5, 5), (2, 7), (0, 0)]
    ]
    [text] = warnings_about({"replicas": replicas})
    assert "replica 2" in text and "7 of its 9" in text
    assert not [*warnings_about({}), *describe_totals({})]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=200))
def test_the_printed_histogram_is_short_and_counts_every_push(counts):
    totals = {"staleness_histogram": counts, "staleness_mean": 1.0, "staleness_max": 2, "replicas": []}
    bars = [line for line in describe_totals(totals) if line.startswith("  ")]
    assert len(bars) <= 12
    assert sum(int(line.split()[-1].replace(",", "")) for line in bars) == sum(counts)


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--strategy easgd --easgd-rule mean --learning-rate 3e-4", "warning: --easgd-rule mean is too weak"),
        ("--strategy async --no-bounded-staleness", "Staleness of 4 applied pushes"),
    ],
)
def test_the_command_prints_the_advice(train, tmp_path, flags, said):
    files = (
        "--model",
        train.defaults["model"],
        "--data",
        *train.defaults["data"],
        "--output-dir",
        tmp_path / "run",
    )
    done = hpcopt(
        2, "train", *files, *f"--from-scratch --seq-len 24 --max-steps 2 --tp 1 --pp 1 {flags}".split()
    )
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count(said) == 1


def test_a_step_of_more_tokens_than_can_be_numbered_is_refused(train):
    with pytest.raises(InputError, match="too many tokens for a step"):
        train(global_batch_size=2**24, seq_len=128)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"strategy": "easgd"}, {"sync_every": 2, "outer_momentum": 0.65, "momentum": 0.75}),
        ({"strategy": "easgd", "momentum": 0.8}, {"outer_momentum": 0.65}),
        ({"strategy": "easgd", "momentum": 0.95}, {"outer_momentum": 0, "outer_learning_rate": 1}),
        ({"strategy": "async"}, {"mixing_ratio": "0.3", "push_weight": 0.45, "momentum": 0.8}),
        ({"strategy": "async", "overlap": 1}, {"mixing_ratio": None, "push_weight": 0.25}),
    ],
)
def test_muon_has_defaults_of_its_own(values, expected):
    assert with_strategy_defaults(Settings.of(optimizer="muon", **values), 4).values(expected) == expected


def test_under_muon_the_outer_rate_grows_with_the_replicas():
    settings = Settings.of(optimizer="muon", strategy="diloco")
    assert [with_strategy_defaults(settings, p).outer_learning_rate for p in (2, 4, 16, 64)] == [
        0.65,
        0.65,
        1.3,
        1.3,
    ]
