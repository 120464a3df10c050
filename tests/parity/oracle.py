"""transformers as the judge of losses and gradients."""

import numpy as np
import pytest
import torch
import transformers

from tests.support.inside import first_gradient, relative_error
from tests.support.runs import write_config, write_rows

# The models are small, and PyTorch's spinning threads would only fight the ranks for the cores.
torch.set_num_threads(1)


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def save_random_model(folder, config, dtype=torch.float32, **save_options):
    """Keeps config.json as it was spelled. Norms and biases are random too, so that none can be skipped."""
    write_config(folder, config)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("_bias"):
                parameter.add_(0.2 * torch.randn_like(parameter))
            if name.endswith("A_log"):  # Heads that forget at once would leave the state untested.
                parameter.sub_(4.0)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "layer_scalar")):
                buffer.add_(0.1 * torch.randn_like(buffer))
    model.to(dtype).save_pretrained(folder, **save_options)
    return write_config(folder, config)


def mean_loss(model, rows):
    """Each row by itself, so that the judge knows nothing of packing."""
    total = targets = 0
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row.get("labels", row["input_ids"])])
        count = int((labels[:, 1:] != -100).sum())
        total, targets = total + model(input_ids=ids, labels=labels).loss * count, targets + count
    return total / targets


def whole_batch(train, rows, seq_len, **values):
    """Settings under which every step sees exactly these rows."""
    data = (write_rows(train.folder / "judged.jsonl", rows),)
    common = {"from_scratch": None, "val_split": 0.0, "global_batch_size": len(rows), "save_every": "0"}
    return {"data": data, "seq_len": seq_len, **common, **values}


def assert_same_gradient(train, model, rows, seq_len, /, ranks=1, rename=lambda name: name, **values):
    """Returns the loss's difference and the worst tensor's relative error."""
    settings = train.settings(**whole_batch(train, rows, seq_len, max_steps=None, epochs=1.0, **values))
    loss, gradients = train.cluster.run(ranks, first_gradient, settings)[0]
    model.zero_grad()
    expected = mean_loss(model, rows)
    expected.backward()
    wanted = {rename(name): p.grad.numpy() for name, p in model.named_parameters() if p.requires_grad}
    assert gradients.keys() == wanted.keys()
    wanted = {name: x[:, 0] if name.endswith("conv1d.weight") else x for name, x in wanted.items()}
    errors = {name: relative_error(gradients[name], wanted[name]) for name in wanted}
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert max(errors.values()) < 1e-4, max(errors, key=errors.get)
    return abs(loss - expected.item()), max(errors.values())


def torch_losses(model, rows, optimizer_class, steps=5, clip=1.0, **options):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer, losses, norms = optimizer_class(groups, **options), [], []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = mean_loss(model, rows)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses), np.array(norms)
