import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcopt.config.groups.model import LORA_TARGETS
from hpcopt.errors import InputError
from hpcopt.families.hf_config import read_spec
from hpcopt.families.presets import PRESETS
from hpcopt.layout.grid import Grid, check_grid, stage_layers
from hpcopt.layout.sharding import tensor_table
from hpcopt.layout.spans import Span, box_slices, merge
from hpcopt.layout.spec import Shard
from hpcopt.layout.tensors import Tuning
from hpcopt.model.layers.layer import Layer
from tests.support.runs import small_config

quick = settings(derandomize=True, deadline=None, max_examples=60)


def preset(name):
    return read_spec(PRESETS[name], name)


def boxes(spec, tp, shard):
    tensors = tensor_table(spec, Tuning(), tp, 1, 0, shard).tensors
    return {name.split(".")[-2]: tensor.box for name, tensor in tensors.items() if ".layers.0." in name}


def test_known_ranges():
    spec = replace(preset("llama-2-7b"), kv_heads=8)
    third = boxes(spec, 4, 2)
    assert third["q_proj"] == ((2048, 3072), (0, 4096))
    assert third["k_proj"] == third["v_proj"] == ((512, 768), (0, 4096))
    assert third["o_proj"] == ((0, 4096), (2048, 3072))
    assert third["input_layernorm"] == ((0, 4096),)
    assert boxes(spec, 4, 0)["gate_proj"] == ((0, 2752), (0, 4096))
    assert boxes(spec, 4, 0)["down_proj"] == ((0, 4096), (0, 2752))


def test_known_sizes():
    qwen = boxes(preset("qwen3-4b"), 2, 1)
    assert [qwen[name][0].size for name in ("q_proj", "k_proj", "up_proj")] == [2048, 512, 4864]
    llama = Shard.of(preset("llama-3.1-70b"), 8, 5)
    assert (llama.query_heads.size, llama.kv_heads.size) == (8, 1)


def test_vocabulary_shards_are_multiples_of_eight():
    spec = preset("llama-3.1-8b")
    assert [Shard.of(spec, 7, index).vocab.size for index in range(7)] == [18328] * 2 + [18320] * 5


def test_past_the_kv_heads_each_shard_has_some_queries_of_one():
    spec = preset("qwen2.5-7b")
    with pytest.raises(InputError, match=r"28 attention heads.*--tp-uneven"):
        check_grid(spec, Grid(tp=8), uneven=False)
    shards = [Shard.of(spec, 8, index) for index in range(8)]
    assert [shard.query_heads.size for shard in shards] == [4, 3] * 4
    assert [(shard.kv_heads, shard.owns_kv) for shard in shards[2:4]] == [((1, 2), True), ((1, 2), False)]
    check_grid(preset("llama-3.1-8b"), Grid(tp=16), uneven=False)


def test_a_tp_that_does_not_divide_is_refused_with_the_sizes_that_work():
    spec = preset("smollm2-135m")
    with pytest.raises(InputError, match=r"9 attention heads or 3 KV heads.*work: 1, 3;.*--tp-uneven"):
        check_grid(spec, Grid(tp=2), uneven=False)
    check_grid(spec, Grid(tp=2), uneven=True)
    assert [Shard.of(spec, 2, index).query_heads for index in (0, 1)] == [(0, 6), (6, 9)]
    with pytest.raises(InputError, match="any up to 9"):
        check_grid(spec, Grid(tp=10), uneven=True)
    with pytest.raises(InputError, match="1537 intermediate"):
        check_grid(replace(spec, intermediate=1537), Grid(tp=3), uneven=False)
    with pytest.raises(InputError, match="at most 30"):
        check_grid(spec, Grid(pp=31), uneven=False)


@quick
@given(
    family=st.sampled_from(["llama", "qwen2", "qwen3"]),
    tied=st.booleans(),
    method=st.sampled_from(["full", "lora", "qlora"]),
    tp=st.integers(1, 8),
    pp=st.integers(1, 3),
)
def test_owners_cover_every_element_once(family, tied, method, tp, pp):
    spec = read_spec(small_config(family, tie_word_embeddings=tied), "test")
    tuning = Tuning() if method == "full" else Tuning(method, 3, LORA_TARGETS)
    counts = {name: np.zeros(t.shape, int) for name, t in tensor_table(spec, tuning).tensors.items()}
    for stage, shard in np.ndindex(pp, tp):
        for block in tensor_table(spec, tuning, tp, pp, stage, shard).blocks:
            for tensor in block.tensors:
                counts[tensor.name][box_slices(tensor.box)] += block.owned
    assert all((count == 1).all() for count in counts.values())
    assert sum(count.size for name, count in counts.items() if "lora" not in name) == spec.parameters


@quick
@given(st.data())
def test_a_range_of_a_shard_is_cut_into_boxes_that_hold_its_elements(data):
    table = tensor_table(read_spec(small_config(), "test"), Tuning(), 2, 1, 0, 1)
    tensor = data.draw(st.sampled_from(list(table.tensors.values())))
    start = data.draw(st.integers(0, tensor.size))
    wanted = Span(start, data.draw(st.integers(start, tensor.size)))
    values = np.arange(math.prod(tensor.shape)).reshape(tensor.shape)
    pieces = [values[box_slices(box)].ravel() for _, box in tensor.boxes(wanted)]
    assert len(pieces) <= 3
    assert (
        np.concatenate([[], *pieces]).tolist()
        == values[box_slices(tensor.box)].ravel()[wanted.slice].tolist()
    )


@quick
@given(st.integers(1, 40), st.integers(1, 40))
def test_stages_cover_every_layer_once(layers, pp):
    stages = stage_layers(read_spec(PRESETS["smollm2-135m"] | {"num_hidden_layers": max(layers, pp)}, ""), pp)
    assert [layer for stage in stages for layer in range(*stage)] == list(range(max(layers, pp)))
    assert len(stages) == pp and all(stage.size for stage in stages)


def test_stages_make_room_for_the_embedding_and_head():
    assert [stage.size for stage in stage_layers(preset("llama-3.1-8b"), 4)] == [7, 9, 9, 7]


def test_every_rank_has_its_own_position():
    grid = Grid(tp=2, pp=3, dp=2, cp=2)
    assert [grid.position(rank).context for rank in range(6)] == [0, 0, 1, 1, 0, 0]
    assert [grid.rank(grid.position(rank)) for rank in range(24)] == list(range(24))
    assert {(grid.position(rank).replica, grid.position(rank).stage) for rank in range(16, 20)} == {(1, 1)}


def test_the_deepest_table_is_weighed_without_listing_each_layer():
    spec = read_spec(small_config(num_hidden_layers=1024), "test")
    with mock.patch.object(Layer, "tensors", autospec=True, side_effect=Layer.tensors) as listed:
        table = tensor_table(spec, Tuning(), 2)
        copies, count = (
            table.trained_spans(lambda block: block.rule == "replicated"),
            table.trained_parameters,
        )
    assert listed.call_count <= 2
    assert copies == merge(block.span for block in table.blocks if block.rule == "replicated")
    assert count == sum(tensor.size for tensor in table.tensors.values())
