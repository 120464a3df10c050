"""LoRA and QLoRA in training: what is frozen costs nothing, and NF4 does not depend on the layout."""

import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcopt.backend.ops import NF4_VALUES
from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.families.hf_config import read_spec
from hpcopt.families.presets import PRESETS
from hpcopt.inference.loaded import load_runner, open_on_ranks
from hpcopt.layout.sharding import tensor_table
from hpcopt.layout.spans import Span, box_slices
from hpcopt.layout.tensors import Tuning
from hpcopt.model.init.nf4 import quantise
from hpcopt.system.console import Display
from hpcopt.training.setup.session import open_session
from tests.data.helpers import seeded
from tests.support.runs import Trainer, assert_same_bits
from tests.support.using import ADAPTERS, ON_CPU, base_model, exported, score, stored

QLORA = ADAPTERS | {"method": "qlora"}


@pytest.fixture(scope="module")
def shared(cluster, tmp_path_factory):
    """Shards of the 172 intermediate features, 11008 / 64, end in mid-block and at odd columns."""
    train = Trainer(cluster, tmp_path_factory.mktemp("adapters"))
    base = base_model(train, intermediate_size=172, num_hidden_layers=2)
    train.defaults |= {"model": base, "from_scratch": None}
    return train, base, train(max_steps=1, **QLORA)


def _widened(world, name):
    settings = Settings.of(seq_len=8, tp=world.size, tp_uneven=True, **ON_CPU)
    boxes = []
    with open_on_ranks(name, None, world) as model, load_runner(model, settings, world, print) as loaded:
        for layer in loaded.part.table.layers.values():
            with loaded.weights.open(layer, None) as unit:
                for key in (key for key, block in layer.blocks.items() if block.role == "nf4"):
                    boxes += [
                        (t, unit.weight(key)[rows.slice].copy()) for t, rows in layer.blocks[key].rows()
                    ]
    return boxes


@pytest.mark.parametrize("tp", [1, 2, 3, 4])
def test_nf4_has_the_same_values_under_any_tp(shared, cluster, tp):
    _, base, run = shared
    expected = {name: quantise(x).values() for name, x in stored(base).items() if "_proj" in name}
    found = {name: np.full_like(x, np.nan) for name, x in expected.items()}
    for boxes in cluster.run(tp, _widened, str(run.folder), env={"HPCOPT_CHUNK_ELEMENTS": "1500"}):
        for tensor, values in boxes:
            found[tensor.name][box_slices(tensor.box)] = values
    assert_same_bits(found, expected)


@seeded(60)
@given(st.integers(1, 200), st.integers(-20, 20), st.integers(0, 99))
def test_nf4_errs_by_half_a_step_of_its_codes_and_one_of_its_scales(columns, exponent, seed):
    random = np.random.default_rng(seed)
    rows = (random.standard_t(2, (3, columns)) * 2.0**exponent * [[1], [0], [1]]).astype(np.float32)
    before, result = rows.copy(), quantise(rows)
    peaks = np.stack([np.abs(rows[:, at : at + 64]).max(axis=1) for at in range(0, columns, 64)], axis=1)
    bound = peaks.repeat(64, axis=1)[:, :columns] * np.diff(NF4_VALUES).max() / 2
    assert (np.abs(result.values() - rows) <= bound + peaks.max(axis=1, keepdims=True) / 255).all()
    assert np.array_equal(rows, before)


@pytest.mark.parametrize("name", ["smollm2-135m", "qwen2.5-0.5b", "llama-2-7b", "llama-3.1-70b"])
def test_nf4_takes_at_most_4_2_bits_a_weight(name):
    table = tensor_table(read_spec(PRESETS[name], name), Tuning("qlora", 16, ("q_proj",)))
    weights = sum(tensor.size for tensor in table.tensors.values() if tensor.name.endswith("proj.weight"))
    assert 4 < 8 * table.size("nf4") / weights <= 4.2


def _one_gradient(world, values):
    """The size of each kind of state, and the shapes that matmuls write into the gradients."""
    with open_session(Settings.of(**values), world, Display(loud=False)) as session:
        engine, arrays = session.engine, session.engine.memory.arrays
        with mock.patch.object(engine.backend.ops, "matmul", wraps=engine.backend.ops.matmul) as matmul:
            engine.gradient(lambda index: session.corpus.train[index], Span(0, 1), 1)
        kinds = ("gradients", "optimizer", "strategy")
        sizes = {
            name: b.nbytes // b.dtype.itemsize
            for name, b in engine.memory.buffers.items()
            if b.category in kinds
        }
        outputs = [call.args[2] for call in matmul.call_args_list]
        written = [out.size for out in outputs if np.may_share_memory(out, arrays["gradients"])]
        engine.close()
    return sizes, sum(written), Counter(out.shape for out in outputs)


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_frozen_weights_get_no_gradient_no_optimizer_state_and_no_matmul(shared, cluster, method):
    train, _, run = shared
    adapters = run.tensors("model")
    assert all(".lora_" in name for name in adapters)
    values = train.settings(precision="bf16", **ADAPTERS | {"method": method})
    sizes, written, shapes = cluster.run(1, _one_gradient, values)[0]
    count = sum(x.size for x in adapters.values())
    assert len(sizes) == 4 and all(count <= size < count + 64 * len(adapters) for size in sizes.values())
    assert written == count
    frozen = {(128, 40), (40, 64), (344, 40), (40, 172), (67, 40)}
    assert (
        not frozen & shapes.keys() and frozen <= cluster.run(1, _one_gradient, train.settings())[0][2].keys()
    )


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["lora", "qlora"])
@pytest.mark.parametrize("strategy", ["sync", "easgd", "async", "diloco"])
def test_adapters_learn_under_each_strategy_and_nothing_else_is_kept(shared, cluster, strategy, method):
    period = {} if strategy == "sync" else {"sync_every": 2}
    values = {"strategy": strategy, "max_steps": 12, "learning_rate": 0.02, **period}
    run = shared[0](4, tp=2, **ADAPTERS | {"method": method}, **values)
    assert run.summary["eval_loss"] < run.summary["initial_eval_loss"] - 0.1
    assert all(".lora_" in name for name in run.tensors())
    assert score(cluster, run.folder).eval_loss == pytest.approx(run.summary["eval_loss"], abs=1e-5)


@pytest.mark.long
def test_a_resume_takes_a_base_that_moved_and_refuses_a_different_one(shared, tmp_path):
    train, base, _ = shared
    run = train(stop_after=2, max_steps=4, **QLORA)
    other = exported(train(max_steps=1, learning_rate=1e-6).folder, tmp_path / "other")
    resume = {"output_dir": run.folder, "resume": "auto", "max_steps": 4, "tp": 2}
    with pytest.raises(InputError, match="not those that the adapters"):
        train(2, model=other, **resume)
    assert train(2, model=shutil.copytree(base, tmp_path / "moved"), **resume).summary["steps"] == 4


def test_other_targets_are_refused(shared):
    with pytest.raises(InputError, match="lm_head"):
        shared[0](**ADAPTERS | {"lora_targets": "q_proj,lm_head"})
