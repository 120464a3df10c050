"""A CPU's replayed passes against the same passes made call by call."""

from contextlib import contextmanager
from unittest import mock

import pytest

from hpcopt.backend.graphs import Graphs
from tests.support.mixtures import MIXTURES
from tests.support.runs import assert_same_bits, small_config, write_config
from tests.support.using import ADAPTERS
from tests.training.faults import train_with

CASES = {
    "full": (1, {"precision": "bf16", "micro_batch_size": 2}),
    "qlora": (1, ADAPTERS | {"method": "qlora", "recompute": 1}),
    "split": (4, {"tp": 2, "pp": 2, "micro_batch_size": 1}),
    "context": (2, {"cp": 2}),
    "easgd": (2, {"strategy": "easgd", "offload": "optimizer"}),
    "experts": (2, {"ep": 2}),
}


@contextmanager
def replaying(enabled):
    compile_program = mock.patch.object(Graphs, "_compile", autospec=True, side_effect=Graphs._compile)
    with mock.patch.object(Graphs, "enabled", enabled), compile_program as compiled:
        yield
    assert compiled.called == enabled


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
def test_a_replay_changes_no_bit(train, tmp_path, case):
    ranks, values = CASES[case]
    # Rows shorter than a sequence, so that packed examples lie differently in each batch.
    (text := tmp_path / "text.jsonl").write_text(
        "".join(f'{{"text": "{str(7**n)[: 2 + n % 9]}"}}\n' for n in range(400))
    )
    config = MIXTURES["qwen3_5_moe"] if case == "experts" else small_config("llama")
    values = values | {
        "data": (str(text),),
        "model": write_config(tmp_path / "config", config | {"vocab_size": 257}),
    }
    replayed, plain = (
        train_with(train, ranks, replaying, (enabled,), **values)[0] for enabled in (True, False)
    )
    assert replayed.column("loss") == plain.column("loss")
    assert_same_bits(replayed.tensors(), plain.tensors())
