"""Distillation's loss and gradients against TRL's divergence, with a teacher of another family and vocabulary."""

from unittest.mock import patch

import pytest

from hpcopt.model.layers import head
from tests.parity.test_grpo import sampled_gradient
from tests.support.inside import first_gradient, relative_error
from tests.support.rewarded import PROMPTS
from tests.support.runs import VOCAB, marked_answers, small_config
from tests.support.specimens import SPECIMENS

ROWS = [{name: row[name] for name in ("input_ids", "labels")} for row in marked_answers(6)]


def in_chunks(world, values):
    with patch.dict(head._LOGITS_AT_ONCE, cpu=7 * VOCAB):
        return first_gradient(world, values)


def trl_loss(student, teacher, rows, reverse):
    import torch
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    total, count = 0.0, sum(label >= 0 for row in rows for label in row["labels"])
    for row in rows:
        ids, mask = torch.tensor([row["input_ids"][:-1]]), torch.tensor([row["labels"][1:]]) >= 0
        models = student, teacher
        caps = [getattr(each.config, "final_logit_softcapping", None) for each in models]
        total += _chunked_divergence_loss(
            *(each.get_decoder()(ids).last_hidden_state for each in models),
            *(each.get_output_embeddings().weight for each in models),
            mask,
            float(reverse),
            count,
            student_final_logit_softcapping=caps[0],
            teacher_final_logit_softcapping=caps[1],
            vocab_size=min(each.config.vocab_size for each in models),
        )[0]
    return total


def _models(folder, method, student, teacher):
    from tests.parity.oracle import load, save_random_model
    from tests.parity.test_peft import with_random_adapters

    base = save_random_model(folder / "base", student)
    policy = with_random_adapters(base) if method == "lora" else load(base)
    policy.save_pretrained(folder / "policy")
    return policy, load(save_random_model(folder / "teacher", teacher)).requires_grad_(False)


def _assert_same(policy, expected, found):
    from tests.parity.test_peft import our_name

    expected.backward()
    wanted = {our_name(name): p.grad.numpy() for name, p in policy.named_parameters() if p.requires_grad}
    for loss, gradients, *_ in found:
        assert gradients.keys() == wanted.keys()
        worst = max(relative_error(gradients[name], wanted[name]) for name in wanted)
        print(abs(loss - expected.item()), worst)
        assert loss == pytest.approx(expected.item(), abs=1e-5) and worst < 1e-4


@pytest.mark.parametrize(
    ("method", "student", "teacher"),
    [
        ("full", small_config(vocab_size=VOCAB + 9), SPECIMENS["gemma2"] | {"hidden_size": 48}),
        ("lora", SPECIMENS["gemma2"], small_config("qwen3", vocab_size=VOCAB + 9, num_hidden_layers=5)),
    ],
)
def test_on_the_datas_answers(train, tmp_path, method, student, teacher):
    from tests.parity.oracle import whole_batch

    policy, judge = _models(tmp_path, method, student, teacher)
    values = whole_batch(
        train, ROWS, 24, model=tmp_path / "policy", teacher=tmp_path / "teacher", no_pack=True
    )
    values |= {"objective": "distill", "max_steps": 1}
    layouts = {"tp": 2, "pp": 2, "micro_batch_size": 1}, {"cp": 2, "zero_stage": 3, "micro_batch_size": 2}
    found = [
        train.cluster.run(4 if layout else 1, in_chunks, train.settings(**values, **layout))[0]
        for layout in ({}, *layouts)
    ]
    _assert_same(policy, trl_loss(policy, judge, ROWS, reverse=False), found)


def test_on_the_students_answers(train, tmp_path):
    from tests.parity.oracle import whole_batch

    student = SPECIMENS["gemma2"] | {"eos_token_id": [3, 4, 5, 6, 7]}
    policy, judge = _models(tmp_path, "full", student, small_config(vocab_size=VOCAB + 9, hidden_size=56))
    prompts = [{"prompt_ids": row["prompt_ids"]} for row in PROMPTS[:6]]
    values = whole_batch(train, prompts, None, model=tmp_path / "policy", teacher=tmp_path / "teacher")
    values |= {"objective": "distill", "on_policy": True, "max_new_tokens": 9, "max_steps": 1}
    found = [
        train.cluster.run(ranks, sampled_gradient, train.settings(**values, **layout))[0]
        for ranks, layout in ((1, {}), (4, {"tp": 2, "zero_stage": 1}))
    ]
    sampled = [(each["prompt_ids"], each["completion_ids"]) for each in found[0][2]]
    rows = [
        {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in sampled
    ]
    _assert_same(policy, trl_loss(policy, judge, rows, reverse=True), found)
