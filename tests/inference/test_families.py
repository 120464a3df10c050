"""Sequences that are decoded together, in each kind of cache, get the answers that they get alone."""

import json

import numpy as np
import pytest

from tests.support.mixtures import MIXTURES
from tests.support.runs import write_config, write_rows
from tests.support.specimens import SPECIMENS
from tests.support.using import ADAPTERS, command, greedy

CONFIGS = {name: MIXTURES[name] for name in ("deepseek_v3", "qwen3_5_moe", "gpt_oss")} | {
    "gemma4": SPECIMENS["gemma4"]
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", CONFIGS)
def test_answers_do_not_depend_on_their_neighbours(train, cluster, tmp_path, name):
    config = CONFIGS[name] | {"initializer_range": 0.3, "tie_word_embeddings": False, "eos_token_id": None}
    run = train(model=write_config(tmp_path / "model", config), max_steps=2, **ADAPTERS)
    draw = np.random.default_rng(0)
    prompts = [draw.integers(4, 67, size).tolist() for size in (1, 70, 5, 2, 17)]
    data, out = (
        write_rows(tmp_path / "prompts.jsonl", ({"input_ids": ids} for ids in prompts)),
        tmp_path / "out.jsonl",
    )
    flags = "--data", data, "--output", out, "--max-new-tokens", 6, "--batch-size", 3, "--temperature", 0
    status, _, err = command(cluster, "generate", run.folder, *flags)
    assert status == 0, err
    answers = [json.loads(line)["completion_ids"] for line in out.read_text().splitlines()]
    assert answers == [greedy(cluster, run.folder, prompt, 6) for prompt in prompts]
