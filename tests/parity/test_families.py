"""Each dense family against transformers and PEFT, on one rank and on four."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from hpcopt.errors import InputError
from tests.parity.oracle import assert_same_gradient, load, save_random_model, torch_losses, whole_batch
from tests.parity.test_peft import TOKENS, our_name, their_logits, with_random_adapters
from tests.parity.test_transformers import CONSTANT
from tests.support.runs import counting_rows
from tests.support.specimens import SPECIMENS
from tests.support.using import ADAPTERS, exported, greedy, logits, refusal, stored

ROWS = list(counting_rows(rows=4, longest=45))
LENGTH = 48
LAYOUTS = [(1, {}), (4, {"tp": 2, "pp": 2})]


@pytest.fixture(scope="module", params=SPECIMENS)
def folder(request, tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"), SPECIMENS[request.param])


def assert_same_logits(model, ours):
    np.testing.assert_allclose(their_logits(model)[-len(ours) :], ours, rtol=0, atol=1e-4)


def last_logits(cluster, name, **values):
    """Past LongRoPE's short positions, so that a whole pass over the tokens gives the same."""
    return logits(cluster, name, TOKENS, prompt=len(TOKENS) - 4, **values)


@pytest.mark.long
def test_loss_gradients_five_steps_and_export(train, cluster, tmp_path, folder):
    model = load(folder)
    for ranks, layout in LAYOUTS:
        print(*assert_same_gradient(train, model, ROWS, LENGTH, ranks, model=folder, **layout))
    losses, norms = torch_losses(model, ROWS, torch.optim.AdamW, lr=3e-3, weight_decay=0.1)
    options = {"weight_decay": 0.1, "adam_beta2": 0.999, "save_every": None} | CONSTANT
    for ranks, layout in LAYOUTS:
        run = train(ranks, **whole_batch(train, ROWS, LENGTH, model=folder, **options, **layout))
        print(np.abs(run.column("loss") - losses).max())
        np.testing.assert_allclose(run.column("loss"), losses, rtol=0, atol=1e-4)
        np.testing.assert_allclose(run.column("grad_norm"), norms, rtol=1e-4)
    export = exported(run.folder, tmp_path / "export")
    assert stored(export).keys() == stored(folder).keys()
    written, given = (json.loads(Path(each, "config.json").read_text()) for each in (export, folder))
    assert written.items() > given.items()
    assert_same_logits(load(export), last_logits(cluster, run.folder, ranks=2, tp=2))


@pytest.mark.long
def test_adapters_from_peft_and_back(train, cluster, tmp_path, folder):
    model = with_random_adapters(folder)
    model.save_pretrained(adapter := tmp_path / "adapter")
    for ranks, layout in LAYOUTS:
        print(*assert_same_gradient(train, model, ROWS, LENGTH, ranks, our_name, model=adapter, **layout))
    run = train(ranks, model=adapter, from_scratch=None, max_steps=2, **layout)
    ours, export = last_logits(cluster, run.folder), exported(run.folder, tmp_path / "export")
    assert stored(export).keys() == stored(adapter).keys()
    assert_same_logits(peft.PeftModel.from_pretrained(load(folder), export), ours)
    assert_same_logits(load(exported(run.folder, tmp_path / "merged", merge=True)), ours)


@pytest.mark.parametrize("name", SPECIMENS)
def test_greedy_generation(cluster, tmp_path, name):
    # With tied embeddings a random model soon repeats one token, which would show little.
    # So it does where the branches' norms drown a small embedding.
    config = SPECIMENS[name] | {
        "initializer_range": 1.0 if name == "olmo2" else 0.3,
        "tie_word_embeddings": False,
    }
    folder = save_random_model(tmp_path, config)
    ids = load(folder).generate(
        torch.tensor([TOKENS[:13]]), max_new_tokens=24, do_sample=False, eos_token_id=None
    )
    theirs = ids[0, 13:].tolist()
    assert greedy(cluster, folder, TOKENS[:13], 24) == theirs and len(set(theirs)) > 5


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (3, {"tp": 3, "tp_uneven": True, "sequence_parallel": True, "recompute": 2}),
        (4, {"cp": 2, "zero_stage": 3, "offload_activations": True}),
    ],
    ids=["sequence parallel", "long context"],
)
@pytest.mark.parametrize("name", ["gemma2", "phi3", "olmo3", "granite", "gemma4", "ministral3"])
def test_the_other_ways_to_split_and_to_save_memory(train, tmp_path, name, ranks, layout):
    folder = save_random_model(tmp_path / "model", SPECIMENS[name])
    assert_same_gradient(train, load(folder), ROWS, LENGTH, ranks, model=folder, **layout)


def test_delta_nets_state_crosses_segments_and_never_examples(train, tmp_path):
    """Rows of up to 330 tokens, packed end to end, start and end anywhere within the chunks."""
    folder = save_random_model(tmp_path / "model", SPECIMENS["qwen3.5"] | {"max_position_embeddings": 1024})
    draw = np.random.default_rng(0)
    rows = [{"input_ids": draw.integers(4, 67, size).tolist()} for size in (330, 3, 65, 129, 2, 270)]
    assert_same_gradient(train, load(folder), rows, 1024, model=folder, recompute=1)


def test_qlora_on_fused_matrices(train, cluster, tmp_path):
    base = save_random_model(tmp_path / "base", SPECIMENS["phi3"])
    values = ADAPTERS | {"model": base, "from_scratch": None, "method": "qlora", "max_steps": 2, "tp": 2}
    with pytest.raises(InputError, match="only some of q_proj, k_proj, v_proj"):
        train(2, **values | {"lora_targets": "q_proj,v_proj"})
    run = train(2, **values | {"lora_targets": "qkv_proj,down_proj", "lora_dropout": 0.1})
    merged = exported(run.folder, tmp_path / "merged", merge=True)
    assert_same_logits(load(merged), last_logits(cluster, run.folder, ranks=2, tp=2))


def test_the_language_model_of_a_multimodal_gemma(train, cluster, tmp_path):
    text = SPECIMENS["gemma3"] | {"final_logit_softcapping": None}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "gemma3", "text_config": text, "mm_tokens_per_image": 4, "eos_token_id": [2, 5]}
    config["vision_config"] = vision | {"image_size": 8, "patch_size": 2}
    base = save_random_model(tmp_path / "base", config | {"image_token_index": 60})
    Path(base, "preprocessor_config.json").write_text("{}")
    assert any("vision_tower" in name for name in stored(base))
    assert_same_logits(load(base), last_logits(cluster, base))

    theirs = with_random_adapters(
        base, target_modules=["q_proj", "down_proj"], trainable_token_indices=[5, 9]
    )
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same_logits(theirs, last_logits(cluster, tmp_path / "theirs"))
    assert "adapts the vision part" in refusal(
        cluster, "export", tmp_path / "theirs", "--to", tmp_path / "no"
    )
    run = train(model=tmp_path / "theirs", from_scratch=None, max_steps=2)
    ours, adapter = last_logits(cluster, run.folder), exported(run.folder, tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(load(base), adapter)
    assert not any("vision_tower" in name and "lora" in name for name, _ in model.named_parameters())
    assert_same_logits(model, ours)

    full = train(model=base, from_scratch=None, method="full", max_steps=2)
    image = {"input_ids": torch.tensor([[7, 60, 60, 60, 60, 9]]), "pixel_values": torch.rand(1, 3, 8, 8)}
    merged = load(exported(run.folder, tmp_path / "merged", merge=True))
    with torch.no_grad():
        np.testing.assert_allclose(merged(**image).logits, model.eval()(**image).logits, rtol=0, atol=1e-4)
    moved = Path(base).rename(tmp_path / "moved")
    assert "--base" in refusal(cluster, "export", full.folder, "--to", tmp_path / "full")
    export, vision = exported(full.folder, tmp_path / "full", base=moved), stored(moved)
    assert stored(export).keys() == vision.keys() and (export / "preprocessor_config.json").is_file()
    for name in (name for name in vision if "language_model" not in name):
        np.testing.assert_array_equal(stored(export)[name], vision[name])
    whole = load(export)
    assert type(whole) is transformers.Gemma3ForConditionalGeneration and whole.config.eos_token_id == [2, 5]
    assert_same_logits(whole, last_logits(cluster, full.folder))
    assert_same_logits(whole, last_logits(cluster, export))
