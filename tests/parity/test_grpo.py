"""GRPO's advantages and gradients against TRL's trainer, on the answers that we sample."""

import os
from unittest.mock import patch

import pytest

from hpcopt.config.settings import Settings
from hpcopt.engine.readers import Readers
from hpcopt.model.layers import head
from hpcopt.store.trained_model import open_model
from hpcopt.system.console import Display
from hpcopt.training.rollouts import Sampler
from hpcopt.training.setup.session import open_session
from tests.support.inside import relative_error, whole_gradient
from tests.support.rewarded import PROMPTS, reward_file
from tests.support.runs import VOCAB, small_config
from tests.support.specimens import SPECIMENS

GROUP, BETA = 4, 0.3


def sampled_gradient(world, values, reference=None):
    with (
        patch.dict(head._LOGITS_AT_ONCE, cpu=7 * VOCAB),
        open_session(Settings.of(**values), world, Display(loud=False)) as session,
    ):
        if reference:  # As if the policy had left it.
            with open_model(reference) as model:
                session.engine.teacher.state.load_for_forward(model.trained, Readers(world, world))
        batches = Sampler(session, session.task)
        outcome = session.engine.gradient(*batches.batch(1, session.engine.part.position.replica), 1)
        return outcome.loss, whole_gradient(world, session.engine, outcome), batches.records


def trl_backward(policy, records, temperature, folder, has_reference):
    """Returns the loss as -advantage x log p. TRL's own is -advantage, with the same gradient."""
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    import datasets
    import torch
    import transformers
    import trl

    from tests.data.helpers import model_folder

    config = trl.GRPOConfig(
        str(folder / "trl"),
        num_generations=GROUP,
        per_device_train_batch_size=len(records),
        temperature=temperature,
        beta=BETA if has_reference else 0.0,
        use_bias_correction_kl=False,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    ids = {name: [each[name] for each in records] for name in ("prompt_ids", "completion_ids")}
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(folder / "tokenizer"))
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    trainer = trl.GRPOTrainer(
        policy,
        lambda **_: [each["reward"] for each in records],
        config,
        train_dataset=datasets.Dataset.from_list([{"prompt": "a"}]),
        processing_class=tokenizer,
        rollout_func=lambda *_: ids | {"logprobs": None},
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([{"prompt": "a"} for _ in records])
    trainer.compute_loss(trainer.model, inputs).backward()
    kl = BETA * trainer._metrics["train"]["kl"][0] if has_reference else 0.0
    total = 0.0
    for prompt, answer, advantage in zip(*ids.values(), inputs["advantages"], strict=True):
        logits = policy(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        total -= advantage * (logits / temperature).log_softmax(-1)[range(len(answer)), answer].sum()
    return total.item() / inputs["num_items_in_batch"].item() + kl


@pytest.mark.parametrize(
    ("method", "config", "temperature", "has_reference"),
    [
        ("full", small_config(eos_token_id=[3, 4, 5, 6, 7]), 1.0, False),
        ("full", small_config(eos_token_id=[3, 4, 5, 6, 7]), 0.8, True),
        ("lora", SPECIMENS["gemma2"], 0.7, False),
    ],
)
def test_loss_and_gradients(train, tmp_path, method, config, temperature, has_reference):
    import torch

    from tests.parity.oracle import load, save_random_model, whole_batch
    from tests.parity.test_peft import our_name, with_random_adapters

    base = save_random_model(tmp_path / "base", config)
    policy = with_random_adapters(base) if method == "lora" else load(base)
    with torch.no_grad():
        for parameter in policy.parameters() if has_reference else ():
            parameter.add_(0.02 * torch.randn_like(parameter))
    policy.save_pretrained(tmp_path / "policy")
    values = whole_batch(train, PROMPTS[:6], None, model=tmp_path / "policy", objective="grpo", max_steps=1)
    values |= {"num_generations": GROUP, "max_new_tokens": 9, "temperature": temperature}
    values["reward"] = (f"{reward_file(tmp_path)}:sometimes",)
    values["kl_beta"], reference = (BETA, str(base)) if has_reference else (None, None)
    found = [
        train.cluster.run(ranks, sampled_gradient, train.settings(**values, **layout), reference)[0]
        for ranks, layout in ((1, {}), (4, {"tp": 2, "recompute": 1}))
    ]
    expected = trl_backward(policy, found[0][2], temperature, tmp_path, has_reference)
    wanted = {our_name(name): p.grad.numpy() for name, p in policy.named_parameters() if p.requires_grad}
    for loss, gradients, records in found:
        assert records == found[0][2] and gradients.keys() == wanted.keys()
        worst = max(relative_error(gradients[name], wanted[name]) for name in wanted)
        print(abs(loss - expected), worst)
        assert loss == pytest.approx(expected, abs=1e-5) and worst < 1e-4
