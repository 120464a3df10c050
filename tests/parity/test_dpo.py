"""DPO's loss, rewards and gradients against TRL's trainer, with a policy that has left its reference."""

import os
from unittest.mock import patch

import pytest

from hpcopt.config.settings import Settings
from hpcopt.model.layers import head
from hpcopt.system.console import Display
from hpcopt.training.setup.session import open_session
from tests.support.inside import first_gradient, relative_error
from tests.support.runs import VOCAB, counting_pairs, small_config
from tests.support.specimens import SPECIMENS

PAIRS = list(counting_pairs(5))
BETA = 0.3


def against_reference(world, policy, reference, logit_rows):
    with patch.dict(head._LOGITS_AT_ONCE, cpu=logit_rows * VOCAB):
        with open_session(Settings.of(**reference), world, Display(loud=False)) as session:
            stored = session.corpus.reference
            session.engine.close()
            session.engine.ranks.free()
        return first_gradient(world, policy, stored)


def trl_trainer(kind, policy, reference, folder, row, **options):
    # The ranks import this module too, and have no use for PyTorch.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import datasets
    import transformers
    import trl

    from tests.data.helpers import model_folder

    config = getattr(trl, f"{kind}Config")(
        str(folder / "trl"),
        beta=BETA,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **options,
    )
    return getattr(trl, f"{kind}Trainer")(
        policy,
        reference,
        config,
        train_dataset=datasets.Dataset.from_list([row]),
        processing_class=transformers.AutoTokenizer.from_pretrained(model_folder(folder / "tokenizer")),
    )


def trl_loss(policy, reference, folder, sft_weight):
    row = {"prompt": "a", "chosen": " b", "rejected": " c"}
    losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, sft_weight]}
    trainer = trl_trainer("DPO", policy, reference, folder, row, **losses)
    # A pair at a time, since TRL's cross-entropy is a mean over the tokens of a micro-batch.
    return sum(
        trainer.compute_loss(trainer.model.train(), trainer.data_collator([pair])) for pair in PAIRS
    ) / len(PAIRS)


@pytest.mark.parametrize(
    ("method", "config", "sft_weight"),
    [("full", small_config(), 0.0), ("lora", SPECIMENS["gemma2"], 0.7), ("lora", SPECIMENS["qwen3.5"], 0.0)],
)
def test_loss_and_gradients(train, tmp_path, method, config, sft_weight):
    import torch

    from tests.parity.oracle import load, save_random_model, whole_batch
    from tests.parity.test_peft import our_name, with_random_adapters

    base = save_random_model(tmp_path / "base", config)
    policy = with_random_adapters(base) if method == "lora" else load(base)
    with torch.no_grad():
        for parameter in policy.parameters() if method == "full" else ():
            parameter.add_(0.02 * torch.randn_like(parameter))
    policy.save_pretrained(tmp_path / "policy")
    expected = trl_loss(policy, load(base), tmp_path, sft_weight)
    expected.backward()
    wanted = {our_name(name): p.grad.numpy() for name, p in policy.named_parameters() if p.requires_grad}
    assert abs(expected.item() - 0.693) > 0.01
    for tp, logit_rows in ((1, 1000), (1, 7), (2, 7)):
        values = whole_batch(
            train, PAIRS, 24, objective="dpo", dpo_beta=BETA, dpo_sft_weight=sft_weight, tp=tp, max_steps=1
        )
        sessions = (train.settings(**values, model=model) for model in (tmp_path / "policy", base))
        loss, gradients = train.cluster.run(tp, against_reference, *sessions, logit_rows)[0]
        assert gradients.keys() == wanted.keys()
        worst = max(relative_error(gradients[name], wanted[name]) for name in wanted)
        print(abs(loss - expected.item()), worst)
        assert loss == pytest.approx(expected.item(), abs=1e-5) and worst < 1e-4
