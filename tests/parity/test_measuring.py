"""Token accuracy and batched answers against transformers, which takes each row by itself."""

import numpy as np
import peft
import pytest
import torch

from tests.parity.oracle import load, save_random_model
from tests.support.runs import VOCAB, small_config, write_rows
from tests.support.using import answered, score

STOP = 5
# With tied embeddings a random model soon repeats one token, which would show little.
VARIED = {"initializer_range": 0.3, "tie_word_embeddings": False, "eos_token_id": STOP}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
CASES = {
    "llama": (small_config(**VARIED), False),
    "mistral": (small_config("mistral", **VARIED), False),
    "qwen2": (small_config("qwen2", **VARIED, **WINDOW), False),
    "qwen3 with adapters": (small_config("qwen3", **VARIED), True),
}


@pytest.fixture(scope="module", params=CASES)
def judged(request, tmp_path_factory):
    """A model's folder, the model in transformers, prompts, and its answers with their stop tokens."""
    (config, adapters), folder = CASES[request.param], tmp_path_factory.mktemp("measuring")
    model = load(name := save_random_model(folder / "model", config))
    if adapters:
        options = peft.LoraConfig(r=3, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, options)
        model.save_pretrained(name := folder / "adapter")
    random = np.random.default_rng(0)
    prompts = [random.integers(VOCAB, size=length).tolist() for length in (1, 40, 7, 13, 2, 25, 9, 16, 3)]
    outputs = (
        model.eval().generate(
            input_ids=torch.tensor([p]), max_new_tokens=24, do_sample=False, eos_token_id=STOP
        )
        for p in prompts
    )
    return name, model, prompts, [out[0, len(p) :].tolist() for p, out in zip(prompts, outputs, strict=True)]


def test_answers(judged, cluster, tmp_path):
    name, _, prompts, answers = judged
    assert len(set(map(len, answers))) > 1, (
        "some answers must end early, so that prompts join a running batch"
    )
    data = write_rows(tmp_path / "rows.jsonl", ({"input_ids": prompt} for prompt in prompts))
    for ranks, tp, size in ((1, 1, 4), (4, 2, 3)):
        flags = "--max-new-tokens", 24, "--tp", tp, "--batch-size", size
        lines, _ = answered(cluster, name, data, tmp_path / f"{ranks}.jsonl", *flags, ranks=ranks)
        assert [
            line["completion_ids"] + [STOP] * (line["finish_reason"] == "stop") for line in lines
        ] == answers


def test_token_accuracy(judged, cluster, tmp_path):
    """Every fourth token of the model's own answers is changed, so that neither hits nor misses are rare."""
    name, model, prompts, answers = judged
    rows, hits = [], []
    for prompt, answer in zip(prompts, answers, strict=True):
        answer = [(token + (at % 4 == 3)) % VOCAB for at, token in enumerate(answer)]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        with torch.no_grad():
            likeliest = model(input_ids=torch.tensor([prompt + answer])).logits[0].argmax(-1)
        hits += (likeliest[len(prompt) - 1 : -1] == torch.tensor(answer)).tolist()
    values = {"eval_data": (write_rows(tmp_path / "rows.jsonl", rows),), "seq_len": 64}
    assert 0.1 < np.mean(hits) < 0.9
    for ranks, layout in ((1, {}), (8, {"tp": 2, "pp": 2})):
        found = score(cluster, name, ranks, **values, **layout)
        assert (found.targets, found.token_accuracy) == (len(hits), sum(hits) / len(hits))
