"""How a job treats the file system: each byte is read once, and writes are whole stripes."""

import os
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcopt.errors import DamagedFileError
from hpcopt.layout.spans import Span, box_slices
from hpcopt.layout.stripes import Stripes
from hpcopt.layout.tensors import Tensor
from hpcopt.store.checkpoint import Checkpoint
from hpcopt.store.hf.safetensors_file import StoredTensor
from tests.support.runs import assert_same_bits, counting_pairs, write_rows
from tests.support.using import base_model, stored
from tests.training.faults import train_with

STRIPE = 1500
SMALL_STRIPES = {"HPCOPT_CHUNK_ELEMENTS": str(STRIPE)}


@contextmanager
def logging_calls(folder):
    """Each rank lists the elements that it read, and where it wrote stripes, in a file of its own."""
    read, rows, pwrite, lines = Checkpoint.read, StoredTensor.rows, os.pwrite, []

    def logged_read(checkpoint, dataset, box):
        lines.append(f"checkpoint {(values := read(checkpoint, dataset, box)).size}")
        assert box[1:] in ((), (Span(0, checkpoint._file[dataset].shape[-1]),)), "only whole rows are read"
        return values

    def logged_rows(tensor, *arguments):
        lines.append(f"model {(values := rows(tensor, *arguments)).size}")
        return values

    def logged_pwrite(descriptor, data, offset):
        if isinstance(memoryview(data).obj, np.ndarray) and data.obj.dtype == np.float32:
            lines.append(f"{'odd' if offset % (4 * STRIPE) or data.nbytes != 4 * STRIPE else 'stripes'} 1")
        return pwrite(descriptor, data, offset)

    with (
        mock.patch.object(Checkpoint, "read", logged_read),
        mock.patch.object(StoredTensor, "rows", logged_rows),
        mock.patch("os.pwrite", logged_pwrite),
    ):
        yield
    (folder / f"calls-{os.getpid()}").write_text("\n".join(lines))


def counted(train, ranks, **values):
    run, _ = train_with(train, ranks, logging_calls, (train.folder,), SMALL_STRIPES, **values)
    counts = Counter()
    for path in train.folder.glob("calls-*"):
        for kind, number in map(str.split, path.read_text().splitlines()):
            counts[kind] += int(number)
        path.unlink()
    return run, counts


def elements(tensors):
    return sum(tensor.size for tensor in tensors.values())


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "values"),
    [
        (4, {"tp": 2, "zero": True, "precision": "bf16"}),
        (4, {"tp": 2, "method": "qlora"}),
        (4, {"pp": 2, "method": "lora", "offload": "params"}),
        (4, {"strategy": "diloco", "sync_every": 2, "sync_group": "2", "zero": True}),
        (4, {"tp": 2, "cp": 2, "strategy": "easgd", "sync_every": 2}),
        (4, {"cp": 2, "zero_stage": 3, "precision": "bf16"}),
        (4, {"tp": 2, "zero_stage": 3, "method": "qlora"}),
        (8, {"tp": 8, "method": "qlora"}),
    ],
)
def test_a_model_and_a_checkpoint_are_read_once_and_written_in_stripes(train, ranks, values):
    model = base_model(train)
    values = values | {"model": model, "from_scratch": None, "max_steps": 2, "eval_every": 0}
    weights = elements(stored(model))
    run, started = counted(train, ranks, stop_after=1, **values)
    saved = elements(run.tensors())
    assert started["model"] == weights
    assert started["odd"] <= 2 and started["stripes"] >= saved // STRIPE - 1

    run, resumed = counted(train, ranks, output_dir=run.folder, resume="auto", **values)
    assert (resumed["checkpoint"], resumed["model"]) == (saved, weights * ("method" in values))
    assert_same_bits(run.tensors(), train(ranks, SMALL_STRIPES, **values).tensors())


def spoil(path, dataset):
    with h5py.File(path, "r+") as file:
        file[dataset][-1] += 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("values", "group", "resumed_on"),
    [
        ({"strategy": "diloco", "sync_every": 2}, "replicas/1/optimizer/exp_avg", 2),
        ({"strategy": "diloco", "sync_every": 3}, "replicas/1/model", 3),
        ({"strategy": "easgd", "sync_every": 2, "overlap": 1}, "model", 2),
        ({"strategy": "async", "overlap": 1}, "replicas/0/model", 2),
        ({"strategy": "async"}, "replicas/1/optimizer/exp_avg_sq", 1),  # It has no use for these.
        ({"objective": "dpo", "method": "lora"}, "reference", 2),
    ],
)
def test_damage_that_shows_only_on_loading_leads_to_the_checkpoint_before(train, values, group, resumed_on):
    if group == "reference":
        values = values | {"data": (write_rows(train.folder / "pairs.jsonl", counting_pairs()),)}
    run = train(2, max_steps=5, save_every="2", stop_after=4, **values)
    name = "log_probabilities" if group == "reference" else "model.norm.weight"
    spoil(run.checkpoints[-1], f"{group}/{name}")
    again = {"max_steps": 5, "output_dir": run.folder, **values}
    with pytest.raises(DamagedFileError, match=f"/{group}/{name} fails its checksum"):
        train(resumed_on, resume=run.checkpoints[-1], **again)
    _, printed = train_with(train, resumed_on, resume="auto", **again)
    assert printed.count("Passing over step 4") == 1 and "Resuming after step 2" in printed
    assert run.column("step") == [1, 2, 3, 4, 5]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_patches_put_a_shard_where_it_lies_in_the_whole_tensor(data):
    def span(stop):
        start = data.draw(st.integers(0, stop - 1))
        return Span(start, data.draw(st.integers(start + 1, stop)))

    shape = data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=2).map(tuple))
    header, before, ranks, length = (data.draw(st.integers(1, most)) for most in (30, 30, 5, 40))
    tensor, start = Tensor("t", shape, tuple(map(span, shape)), "zeros"), header + before
    places = start + np.arange(np.prod(shape)).reshape(shape)
    stripes, elements = Stripes(Span(header, start + places.size), ranks, length), span(tensor.size)
    found = [
        stripes.of(writer)[turn].start + patch.offset + row * patch.stride + column
        for writer, turn, _, patch in stripes.cut(tensor, start, elements)
        for row, column in np.ndindex(patch.rows, patch.width)
    ]
    assert found == places[box_slices(tensor.box)].ravel()[elements.slice].tolist()
    covered = [place for rank in range(ranks) for stripe in stripes.of(rank) for place in range(*stripe)]
    assert covered == list(range(*stripes.data))
