"""Mixtures of experts against transformers and PEFT, in fp32."""

import numpy as np
import peft
import pytest
import torch
import transformers

from hpcopt.errors import InputError
from hpcopt.families.hf_config import read_spec
from hpcopt.families.presets import PRESETS
from hpcopt.layout.sharding import tensor_table
from hpcopt.layout.tensors import Tuning
from hpcopt.model.moe.experts import TARGETS
from tests.parity.oracle import load, save_random_model, whole_batch
from tests.support.inside import first_gradient, relative_error
from tests.support.mixtures import MIXTURES
from tests.support.runs import counting_rows
from tests.support.using import ADAPTERS, exported, greedy, logits, stored

ROWS, LENGTH = list(counting_rows(rows=5, longest=60)), 64
TOKENS = np.random.default_rng(0).integers(67, size=20).tolist()
STEPS = {"lr_schedule": "constant", "warmup_steps": 0, "max_steps": 5, "weight_decay": 0.0, "save_every": "5"}
BATCHES = {"no_pack": True, "micro_batch_size": 2}
LAYOUTS = {"one rank": (1, BATCHES), "TP 2 x PP 2": (4, BATCHES | {"tp": 2, "pp": 2})}
every_family = pytest.mark.parametrize("family", MIXTURES)
every_layout = pytest.mark.parametrize(("ranks", "layout"), LAYOUTS.values(), ids=LAYOUTS)


def their_losses(model):
    """Cross-entropy and the balancing loss, of all rows as one padded batch."""
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in ROWS], True, -100)
        for key in ("input_ids", "labels")
    )
    routers, routed = [m for m in model.modules() if type(m).__name__.endswith("Router")], []
    hooks = [router.register_forward_hook(lambda _, __, out: routed.append(out)) for router in routers]
    balances = hasattr(model.config, "router_aux_loss_coef")
    out = model(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), output_router_logits=balances)
    for hook in hooks:
        hook.remove()
    scores, _, picks = (torch.stack(each)[:, ids.ravel() >= 0] for each in zip(*routed, strict=True))
    shares = torch.nn.functional.one_hot(picks, scores.shape[-1]).double().mean((1, 2))
    loss = torch.nn.functional.cross_entropy(out.logits[:, :-1].flatten(0, 1), labels[:, 1:].ravel())
    squares = [x.logsumexp(-1).square().mean() for x in (scores, out.logits[:, :-1][labels[:, 1:] >= 0])]
    return loss, out.aux_loss if balances else torch.zeros(()), shares, *squares


def balancing_weight(family):
    """transformers has no such loss for the others."""
    return 0.3 if "router_aux_loss_coef" in MIXTURES[family] else 0.0


def by_expert(name, x, family, experts):
    """transformers and PEFT stack the experts in memory, and join gate and up. This gives the names on disk."""
    name = name.removeprefix("base_model.model.").replace(".default", "")
    gate, up, down = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    name = name.replace(".mlp.", ".block_sparse_moe.") if family == "mixtral" else name
    layer, stacked, rest = name.partition(".experts.")
    if not stacked:
        yield name, x[:, 0] if name.endswith("conv1d.weight") else x
        return
    parts, half = (gate, up) if rest.startswith(("gate_up", "base_layer")) else (down,), ""
    if family == "gpt_oss":
        for expert, index in np.ndindex(experts, len(parts)):
            kind = "bias" if rest.endswith("bias") else "weight"
            yield f"{layer}.experts.{expert}.{parts[index]}.{kind}", x[expert, ..., index :: len(parts)].T
        return
    if "lora_A" in rest:
        x, half = x.reshape(experts, -1, x.shape[1]), ".lora_A"
    elif "lora_B" in rest:
        x, half = x.reshape(len(x), -1, experts).transpose(2, 0, 1), ".lora_B"
    for expert, matrix in enumerate(x):
        for index, (part, rows) in enumerate(zip(parts, np.split(matrix, len(parts)), strict=True)):
            own = np.split(rows, len(parts), axis=1)[index] if half == ".lora_B" else rows
            yield f"{layer}.experts.{expert}.{part}{half}.weight", own


def assert_same_gradient(train, family, theirs, weight, ranks, **values):
    values = whole_batch(train, ROWS, LENGTH, max_steps=None, epochs=1.0, **values)
    loss, gradients = train.cluster.run(ranks, first_gradient, train.settings(**values))[0]
    expected, balancing, shares, of_routers, of_head = their_losses(theirs)
    z_losses = values.get("router_z_loss", 0) * of_routers + values.get("z_loss", 0) * of_head
    theirs.zero_grad()
    (expected + weight * balancing + z_losses).backward()
    trained = [(name, p.grad.numpy()) for name, p in theirs.named_parameters() if p.requires_grad]
    wanted = dict(pair for each in trained for pair in by_expert(*each, family, shares.shape[1]))
    assert gradients.keys() == wanted.keys()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    unpicked = [name for name in wanted if not wanted[name].any()]
    assert not any(gradients[name].any() for name in unpicked)
    errors = {name: relative_error(gradients[name], wanted[name]) for name in wanted.keys() - unpicked}
    print(abs(loss - expected.item()), max(errors.values()))
    assert max(errors.values()) < 1e-4, max(errors, key=errors.get)


def their_logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([TOKENS])).logits[0].numpy()


@pytest.mark.sweep
@every_family
@every_layout
def test_gradients_five_steps_and_the_export(train, cluster, tmp_path, family, ranks, layout):
    folder = save_random_model(tmp_path / "model", MIXTURES[family])
    model, values = load(folder), {"model": folder, **layout}
    assert_same_gradient(train, family, model, 0.0, ranks, **values)
    weight = balancing_weight(family)
    z_losses = {"z_loss": 0.05, "router_z_loss": weight / 3}
    assert_same_gradient(train, family, model, weight, ranks, router_loss_weight=weight, **z_losses, **values)

    run = train(ranks, **whole_batch(train, ROWS, LENGTH, router_loss_weight=weight, **values, **STEPS))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.0)
    assert len(run.metrics) == 5
    for line in run.metrics:
        optimizer.zero_grad()
        loss, balancing, shares, *_ = their_losses(model)
        (loss + weight * balancing).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert not weight or line["router_loss"] == pytest.approx(balancing.item(), abs=1e-4)
        assert line["grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert line["expert_load"] == pytest.approx(shares.mean(0).tolist(), abs=1e-6)
        assert line["max_expert_load"] == pytest.approx(shares.max().item(), abs=1e-6)

    export = exported(run.folder, tmp_path / "export")
    assert stored(export).keys() == stored(folder).keys()
    ours = logits(cluster, run.folder, TOKENS)
    np.testing.assert_allclose(their_logits(load(export)), ours, rtol=0, atol=1e-4)


@pytest.mark.sweep
@every_family
@every_layout
def test_adapters_on_experts_are_exported_and_continued(train, cluster, tmp_path, family, ranks, layout):
    base = save_random_model(tmp_path / "base", MIXTURES[family])
    run = train(ranks, model=base, from_scratch=None, max_steps=3, learning_rate=0.02, **ADAPTERS, **layout)
    adapter, ours = exported(run.folder, tmp_path / "adapter"), logits(cluster, run.folder, TOKENS)
    if family == "gpt_oss":  # PEFT would pass over them, so the export is merged.
        np.testing.assert_allclose(their_logits(load(adapter)), ours, rtol=0, atol=1e-4)
        with pytest.raises(InputError, match="PEFT cannot load adapters on gpt-oss's experts"):
            exported(run.folder, tmp_path / "apart", merge=False)
        return
    theirs = peft.PeftModel.from_pretrained(load(base), adapter, is_trainable=True)
    for model in (theirs, load(exported(run.folder, tmp_path / "merged", merge=True))):
        np.testing.assert_allclose(their_logits(model), ours, rtol=0, atol=1e-4)
    assert np.abs(their_logits(load(base)) - ours).max() > 0.01
    assert_same_gradient(train, family, theirs, 0.0, ranks, model=adapter, **layout)


@pytest.mark.sweep
@every_family
def test_an_adapter_on_attention_that_peft_saved(train, tmp_path, family):
    base = save_random_model(tmp_path / "base", MIXTURES[family])
    targets = [
        name
        for name in read_spec(MIXTURES[family], family).targets
        if name not in TARGETS and name != "o_proj"
    ]
    config, weight = (
        peft.LoraConfig(r=3, target_modules=targets, init_lora_weights=False),
        balancing_weight(family),
    )
    theirs = peft.get_peft_model(load(base), config)
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same_gradient(
        train, family, theirs, weight, 1, model=tmp_path / "adapter", router_loss_weight=weight
    )


def test_qlora_quantises_the_experts_and_not_the_router(train, cluster, tmp_path):
    base = save_random_model(tmp_path / "base", MIXTURES["mixtral"])
    run = train(2, model=base, from_scratch=None, tp=2, max_steps=2, method="qlora")
    merged = exported(run.folder, tmp_path / "merged", merge=True)
    ours = logits(cluster, run.folder, TOKENS)
    np.testing.assert_allclose(their_logits(load(merged)), ours, rtol=0, atol=1e-4)
    before, after = stored(base), stored(merged)
    changed = {name.split(".")[-2] for name in before if (before[name] != after[name]).any()}
    assert changed == {"q_proj", "k_proj", "v_proj", "o_proj", "w1", "w2", "w3"}


@pytest.mark.sweep
@every_family
def test_greedy_generation(cluster, tmp_path, family):
    config = MIXTURES[family] | {"initializer_range": 0.3, "tie_word_embeddings": False}
    model = load(folder := save_random_model(tmp_path / "model", config))
    prompt, options = torch.tensor([TOKENS[:13]]), {"do_sample": False, "eos_token_id": None}
    ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=30, **options)
    assert greedy(cluster, folder, TOKENS[:13], 30) == ids[0, 13:].tolist() and len(ids[0, 13:].unique()) > 5
    split = logits(cluster, folder, TOKENS, ranks=2, tp=2)
    np.testing.assert_allclose(split, their_logits(model), rtol=0, atol=1e-4)


NEWEST = [
    name
    for name in PRESETS
    if name.startswith(("qwen3.5", "gpt-oss", "deepseek", "glm", "gemma-4", "ministral"))
]


@pytest.mark.parametrize("name", ["mixtral-8x22b", "qwen3-235b-a22b", "olmoe-1b-7b", *NEWEST])
def test_names_shapes_and_parameter_counts(name):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**PRESETS[name])
        model = transformers.AutoModelForCausalLM.from_config(config)
    spec, stacked = (
        read_spec(PRESETS[name], name),
        (p for n, p in model.named_parameters() if ".experts." in n),
    )
    assert spec.parameters == (count := model.num_parameters())
    assert spec.active_parameters == count - sum(p[spec.mixture.top_k :].numel() for p in stacked)
    theirs = {
        own: part.shape
        for each, x in model.state_dict().items()
        for own, part in by_expert(each, np.broadcast_to(0, x.shape), spec.family, len(x))
    }
    ours = {own: tensor.shape for own, tensor in tensor_table(spec, Tuning()).tensors.items()}
    assert ours == {
        own: shape for own, shape in theirs.items() if not (spec.tied and own == "lm_head.weight")
    }
