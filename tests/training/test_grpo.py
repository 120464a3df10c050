"""Runs that learn from rewards."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import hpcopt
from hpcopt.comm.group import Group
from hpcopt.errors import HpcoptError, InputError
from hpcopt.layout.batch import NO_TARGET
from hpcopt.training.rollouts import Rollout, as_sequence
from tests.support.rewarded import PROMPTS, reward_file
from tests.support.runs import Run, write_config, write_rows
from tests.support.specimens import SPECIMENS
from tests.support.using import command

long = pytest.mark.long


@pytest.fixture
def grpo(train, tmp_path):
    train.defaults |= {
        "model": train.model(eos_token_id=[3, 4]),
        "objective": "grpo",
        "data": (write_rows(tmp_path / "prompts.jsonl", PROMPTS),),
        "reward": (f"{reward_file(tmp_path)}:low",),
        "seq_len": None,
        "global_batch_size": 4,
        "num_generations": 4,
        "max_new_tokens": 6,
        "max_steps": 4,
        "precision": "fp32",
    }
    return train


def rollouts(run):
    return [json.loads(line) for line in (run.folder / "rollouts.jsonl").read_text().splitlines()]


def test_answers_without_an_advantage_count_but_are_not_computed():
    group = [Rollout([1, 2], ids, reward, {}) for ids, reward in (([3], 0.0), ([4, 5], 1.0), ([6, 7], 2.0))]
    sequence = as_sequence(group)
    assert sequence.tokens.tolist() == [1, 2, 1, 2, 6] and sequence.completion_tokens == 5
    assert sequence.targets.tolist() == [NO_TARGET, 3, NO_TARGET, 6, 7]
    assert sequence.advantages == pytest.approx(np.array([-1, 1, 1]) / 1.0001)
    assert not len(as_sequence([each._replace(reward=0.1) for each in group]).advantages)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("ranks", "values"),
    [
        (1, {}),
        (2, {"strategy": "async"}),
        pytest.param(2, {"strategy": "easgd", "sync_every": 2, "precision": "bf16"}, marks=long),
        pytest.param(4, {"strategy": "diloco", "sync_every": 2, "overlap": 1, "tp": 2}, marks=long),
        pytest.param(4, {"strategy": "async", "sync_group": "2", "zero_stage": 1}, marks=long),
    ],
)
def test_the_reward_rises(grpo, ranks, values):
    run = grpo(ranks, max_steps=30, eval_every=15, learning_rate=5e-3, **values)
    rewards, written = run.column("reward"), rollouts(run)
    assert rewards[0] < 0.5 and np.mean(rewards[-3:]) > 0.8
    assert run.metrics[-1]["eval_reward"] == -run.summary["eval_loss"] > 0.8
    for line in run.metrics:
        own = [each for each in written if each["step"] == line["step"]]
        assert len(own) == 16 and line["reward"] == pytest.approx(np.mean([each["reward"] for each in own]))
        assert line["targets"] == sum(len(each["completion_ids"]) for each in own)


@pytest.mark.parametrize(
    ("config", "ranks", "values"),
    [
        ("llama", 4, {"tp": 2, "zero_stage": 1}),
        *(
            pytest.param(name, 2, {"tp": 2, "recompute": 1}, marks=long)
            for name in ("gemma3", "phi3", "qwen3.5", "gemma4")
        ),
        pytest.param("llama", 2, {"offload": "params", "offload_activations": True}, marks=long),
    ],
)
def test_a_resume_on_another_layout_draws_the_same_answers(grpo, tmp_path, config, ranks, values):
    grpo.defaults["model"] = write_config(tmp_path / "family", SPECIMENS[config])
    whole, first = grpo(), grpo(stop_after=2)
    with (first.folder / "rollouts.jsonl").open("a") as file:
        file.write('{"step": 3}\n')
    resumed = grpo(ranks, output_dir=first.folder, resume="auto", **values)
    assert rollouts(resumed) == rollouts(whole)
    assert resumed.column("loss") == pytest.approx(whole.column("loss"), abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    "values",
    [
        {"method": "qlora", "precision": "bf16"},
        pytest.param({}, marks=long),
        pytest.param({"method": "lora", "offload": "params"}, marks=long),
    ],
)
def test_the_reference_stays_the_first_model_across_a_resume(grpo, values):
    grpo.defaults |= values | {"kl_beta": 0.5, "learning_rate": 1e-2}
    whole, first = grpo(), grpo(stop_after=2)
    resumed = grpo(output_dir=first.folder, resume="auto")
    assert resumed.column("kl") == whole.column("kl")
    assert whole.column("kl")[0] == 0 and whole.column("kl")[-1] > 1e-3


def test_a_reward_that_fails_leaves_the_work_saved(grpo, tmp_path):
    values = {"max_steps": 6, "val_split": 0.0}
    whole, run = grpo(2, **values), Run(tmp_path / "broken")
    step = next(each["step"] for each in rollouts(whole) if each["prompt_ids"][0] == 27)
    (broken := tmp_path / "rewards.py.broken").touch()
    with pytest.raises(HpcoptError, match="line 18: the reward low failed with KeyError"):
        grpo(2, output_dir=run.folder, **values)
    assert step > 1 and run.checkpoints[-1].stem == f"step-{step - 1:08}"
    broken.unlink()
    assert rollouts(grpo(2, output_dir=run.folder, resume="auto", **values)) == rollouts(whole)


def _fit(world, folder):
    def found(prompts, completions, wanted, **_):
        assert prompts[0].startswith("say")
        return [float(each in text) for text, each in zip(completions, wanted, strict=True)]

    rows = [{"prompt": f"say {n}", "wanted": "a"} for n in range(9)]
    sizes = {"max_steps": 1, "max_new_tokens": 2, "global_batch_size": 2, "threads": 1, "quiet": True}
    with mock.patch.object(Group, "world", lambda: world):
        return hpcopt.fit(model="tiny", objective="grpo", data=rows, reward=found, output_dir=folder, **sizes)


def test_a_function_from_python_and_the_other_commands(cluster, tmp_path):
    assert cluster.run(1, _fit, run := tmp_path / "run")[0]["status"] == "completed"
    assert rollouts(Run(run))[0]["prompt"].startswith("say")
    assert command(cluster, "generate", run, "--prompt", "say", "--max-new-tokens", 2)[0] == 0
    assert "has no targets to score" in command(cluster, "eval", run)[2]
    assert command(cluster, "report", run, "--output", page := tmp_path / "r.html")[0] == 0
    assert "Reward against time" in page.read_text() and "Loss against" not in page.read_text()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pp": 2}, "--pp does not go with --objective grpo"),
        ({"zero_stage": 3}, "--zero-stage does not go with"),
        ({"reward": None}, "needs prompts and a reward"),
        ({"reward": ("exact_match",)}, "line 1: --reward exact_match needs the row's own answer"),
        ({"seq_len": 8}, "less than the longest prompt's 5 tokens"),
        ({"objective": "sft"}, "would be ignored without --objective grpo"),
        ({"num_generations": 1}, "GRPO compares the answers"),
    ],
)
def test_refusals(grpo, tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        grpo(2, output_dir=tmp_path / "refused", **values)
    assert not Path(tmp_path, "refused").exists()
