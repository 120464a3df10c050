"""KTO's loss and gradients against TRL's trainer, with a policy that has left its reference."""

import pytest

from tests.parity.test_dpo import BETA, against_reference, trl_trainer
from tests.support.inside import relative_error
from tests.support.runs import marked_answers, small_config

ROWS = list(marked_answers(6))


def trl_loss(policy, reference, folder):
    """Also gives z."""
    row = {"prompt": "a", "completion": " b", "label": True}
    trainer = trl_trainer("KTO", policy, reference, folder, row)
    answers = [[token for token in row["labels"] if token >= 0] for row in ROWS]
    examples = [
        {
            "prompt_ids": row["input_ids"][: -len(answers[number])],
            "completion_ids": answers[number],
            "KL_completion_ids": answers[number - 1],
            "label": row["label"],
        }
        for number, row in enumerate(ROWS)
    ]
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(examples))
    return loss, trainer._metrics["train"]["kl"][0]


@pytest.mark.parametrize("method", ["full", "lora"])
def test_loss_and_gradients(train, tmp_path, method):
    import torch

    from tests.parity.oracle import load, save_random_model, whole_batch
    from tests.parity.test_peft import our_name, with_random_adapters

    base = save_random_model(tmp_path / "base", small_config())
    policy = with_random_adapters(base) if method == "lora" else load(base)
    with torch.no_grad():
        policy.get_decoder().norm.weight.mul_(
            0.5 if method == "full" else 1
        )  # Flatter, so that z is above 0.
    policy.save_pretrained(tmp_path / "policy")
    expected, z = trl_loss(policy, load(base), tmp_path)
    expected.backward()
    wanted = {our_name(name): p.grad.numpy() for name, p in policy.named_parameters() if p.requires_grad}
    assert z > 0.1 or method == "lora"
    for ranks, layout in ((1, {}), (4, {"tp": 2, "micro_batch_size": 2}), (4, {"pp": 2, "cp": 2})):
        values = whole_batch(train, ROWS, 24, objective="kto", dpo_beta=BETA, max_steps=1, **layout)
        sessions = (train.settings(**values, model=model) for model in (tmp_path / "policy", base))
        loss, gradients = train.cluster.run(ranks, against_reference, *sessions, 7)[0]
        assert gradients.keys() == wanted.keys()
        worst = max(relative_error(gradients[name], wanted[name]) for name in wanted)
        print(z, abs(loss - expected.item()), worst)
        assert loss == pytest.approx(expected.item(), abs=1e-5) and worst < 1e-4
