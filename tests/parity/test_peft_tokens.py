"""Trained rows of the embedding and the head, and a grown vocabulary, against PEFT and transformers."""

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers

from hpcopt.errors import InputError
from tests.parity.oracle import assert_same_gradient, load, save_random_model
from tests.parity.test_peft import FAMILIES, ROWS, TOKENS, our_name
from tests.support.runs import VOCAB, write_rows
from tests.support.using import ADAPTERS, exported, logits

# A run that crosses the edge between two shards, single rows, and the last row.
CHOSEN = [3, 9, 38, 39, 40, 41, VOCAB - 1]
TIED = {"tied": FAMILIES["qwen3"], "untied": FAMILIES["llama"] | {"pad_token_id": 9}}
NEW_ROWS = [*ROWS, {"input_ids": [5, VOCAB, 7, VOCAB + 1, VOCAB, 3]}]


def adapted(model, tokens=None):
    torch.manual_seed(1)
    if tokens and not model.config.tie_word_embeddings:
        tokens = {"embed_tokens": tokens, "lm_head": tokens}
    options = {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    config = peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=tokens, **options)
    model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "trainable_tokens" in name:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def resized(folder):
    model = load(folder)
    model.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    return model


def assert_same_logits(cluster, name, model, tokens=TOKENS):
    with torch.no_grad():
        theirs = model.eval()(input_ids=torch.tensor([tokens])).logits[0].numpy()
    ours = logits(cluster, name, tokens)
    print(np.abs(theirs - ours).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (2, 2)])
@pytest.mark.parametrize("kind", TIED)
def test_loss_and_gradients_of_an_adapter_with_trainable_tokens(train, tmp_path, kind, tp, pp):
    model = adapted(load(save_random_model(tmp_path / "base", TIED[kind])), CHOSEN)
    model.save_pretrained(tmp_path / "adapter")
    values = {"model": tmp_path / "adapter", "tp": tp, "pp": pp}
    print(*assert_same_gradient(train, model, ROWS, 100, tp * pp, our_name, **values))


@pytest.mark.parametrize("kind", TIED)
def test_an_adapter_that_peft_saved_with_a_resized_vocabulary(train, cluster, tmp_path, kind):
    base = save_random_model(tmp_path / "base", TIED[kind], torch.bfloat16)
    with pytest.warns(UserWarning, match="save_embedding_layers"):
        (model := adapted(resized(base), [3, VOCAB, VOCAB + 1])).save_pretrained(tmp_path / "trained")
        (frozen := adapted(resized(base))).save_pretrained(tmp_path / "frozen")
        (unsorted := adapted(resized(base), [VOCAB + 1, 3])).save_pretrained(tmp_path / "unsorted")
    print(*assert_same_gradient(train, model, NEW_ROWS, 100, 2, our_name, model=tmp_path / "trained", tp=2))
    for name, theirs in (("frozen", frozen), ("unsorted", unsorted)):
        assert_same_logits(cluster, tmp_path / name, theirs, NEW_ROWS[-1]["input_ids"])


def test_embeddings_that_are_not_the_bases_are_refused_for_that(tmp_path):
    model = adapted(load(save_random_model(tmp_path / "base", TIED["untied"])))
    model.get_input_embeddings().weight.data *= 1.01
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    with pytest.raises(InputError, match=r"also saved embeddings.*merge_and_unload"):
        exported(tmp_path / "adapter", tmp_path / "merged", merge=True)


@pytest.mark.parametrize("kind", TIED)
def test_peft_and_transformers_load_the_exports_of_a_grown_model(train, cluster, tmp_path, kind):
    base = save_random_model(tmp_path / "base", TIED[kind])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCAB)}, "w0"))
    words.add_special_tokens(["<call>", "</call>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(base)
    values = {"data": (write_rows(tmp_path / "new.jsonl", NEW_ROWS),), "val_split": 0.0, "max_steps": 3}
    values |= {"model": base, "from_scratch": None, "grow_vocab": True, "train_tokens": ("w3", "id:40")}
    run, tokens = train(2, tp=2, **values, **ADAPTERS), [3, 40, *NEW_ROWS[-1]["input_ids"]]
    adapter = exported(run.folder, tmp_path / "adapter")
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32),
        load(exported(run.folder, tmp_path / "merged", merge=True)),
    ):
        assert_same_logits(cluster, run.folder, model, tokens)
