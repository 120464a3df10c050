"""`python -m hpcopt.train --device cuda` on the stand-in, against the same run on the CPU."""

import json
import re
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from hpcopt.families.presets import PRESETS
from tests.cuda_host import rig
from tests.support.mixtures import MIXTURES
from tests.support.runs import assert_same_bits, read_tensors, write_config

STEPS = 4
COMMON = f"--seq-len 32 --global-batch-size 4 --micro-batch-size 1 --max-steps {STEPS} --threads 1"
COMMON += " --optimizer adamw --lr-schedule cosine"  # Muon is slow to emulate, so a test asks for it.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Examples of many lengths, with a pattern to learn."""
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("data") / "rows.jsonl"
    rows = [(random.integers(9) + 3 * np.arange(length)) % 23 + 120 for length in random.integers(3, 40, 60)]
    path.write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in rows))
    return path


class Run:
    def __init__(self, folder, data, device, flags, ranks, chunk=None, without="", **standin):
        journals = folder / "journals"
        journals.mkdir(parents=True)
        flags = f"{COMMON} --val-split 0 --save-every 0 --device {device} {flags}".split()
        env = rig.environment(journal=journals, **standin) | {"HPCOPT_WITHOUT": without}
        env |= {"HPCOPT_CHUNK_ELEMENTS": str(chunk)} if chunk else {}
        self.output = rig.python(
            "-m", "hpcopt.train", *flags, "--data", data, "--output-dir", folder / "run", ranks=ranks, env=env
        )
        self.summary = json.loads((folder / "run" / "summary.json").read_text())
        self.lines = [
            json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()
        ]
        self.calls = [json.loads(path.read_text()) for path in journals.iterdir()]
        self.journals = list(map(rig.unrolled, self.calls))

    def series(self, name):
        return [line[name] for line in self.lines]

    def steps(self):
        """What each rank did from one step's gradient norm to the next's."""
        for journal in self.journals:
            kernels = [(at, name) for at, (what, name) in enumerate(journal) if what == "kernel"]
            kernels = [(at, name) for at, name in kernels if name in ("partial_squares", "adamw")]
            ends = [
                at
                for (_, last), (at, name) in pairwise(kernels)
                if (last, name) == ("partial_squares", "adamw")
            ]
            assert len(ends) == 1 + STEPS, "the start-up check, and the steps"
            yield from (journal[start:stop] for start, stop in pairwise(ends[1:]))


def check_warm_up(journal):
    """NCCL has seen each kind of call, at its largest, before the model first runs."""
    calls = [(at, *detail) for at, (what, detail) in enumerate(journal) if what == "nccl"]
    if calls:
        first_step = next(at for at, (what, _) in enumerate(journal) if what == "kernel" and at > calls[0][0])
        warmed = Counter()
        for at, name, ranks, nbytes in calls:
            if at < first_step:
                warmed[name, ranks] = max(warmed[name, ranks], nbytes)
            assert nbytes <= warmed[name, ranks], name


def compare(tmp_path, data, flags, ranks, tolerance, **standin):
    cpu = Run(tmp_path / "cpu", data, "cpu", flags, ranks)
    gpu = Run(tmp_path / "gpu", data, "cuda", flags, ranks, **standin)
    assert gpu.series("loss") == pytest.approx(cpu.series("loss"), rel=tolerance)
    assert gpu.series("grad_norm") == pytest.approx(cpu.series("grad_norm"), rel=10 * tolerance)
    assert len(gpu.lines) == STEPS and len(gpu.journals) == ranks
    assert "reference" not in gpu.summary["providers"].values() and "provider" not in gpu.output
    for step in gpu.steps():
        assert not {what for what, _ in step} & {"allocate", "pin", "load", "array code"}
    for journal in gpu.journals:
        check_warm_up(journal)
    return gpu


def downloads(run):
    return {tuple(size for what, size in step if what == "download") for step in run.steps()}


@pytest.mark.parametrize(
    ("precision", "tolerance", "attention"), [("fp32", 1e-5, "blocked"), ("bf16", 4e-3, "cudnn")]
)
@pytest.mark.parametrize("gpus", [1, 2])
def test_tp_2(tmp_path, data, precision, tolerance, attention, gpus):
    run = compare(tmp_path, data, f"--tp 2 --precision {precision} --optimizer muon", 2, tolerance, gpus=gpus)
    assert run.series("loss")[-1] < run.series("loss")[0] - 0.5
    assert run.summary["providers"]["attention"] == attention
    if gpus == 2:
        assert run.summary["transport"] == "NCCL"
        assert downloads(run) == {(16,)}, "only the loss and the gradient norm leave the card"
    else:
        assert "pinned" in run.summary["transport"]
        assert not any(what == "nccl" for step in run.steps() for what, _ in step)


@pytest.mark.sweep(quick=9)
@pytest.mark.parametrize(
    ("flags", "ranks", "tolerance", "standin"),
    [
        ("--precision fp32 --tp 2 --zero --sequence-parallel --optimizer muon", 4, 1e-5, {"gpus": 4}),
        ("--precision fp32 --pp 4 --recompute 1", 4, 1e-5, {"gpus": 4}),
        ("--precision bf16 --optimizer-bits 8 --optimizer muon", 2, 4e-3, {"gpus": 2}),
        ("--precision fp32 --pp 2 --offload params", 4, 1e-5, {"gpus": 1}),
        ("--precision fp32 --offload optimizer --offload-dir TMP", 2, 1e-5, {"gpus": 2}),
        ("--precision fp32 --zero", 3, 1e-5, {"gpus": 3, "chunk": 50000}),
        ("--precision fp32 --zero-stage 3 --optimizer muon", 3, 1e-5, {"gpus": 3, "chunk": 2000}),
        ("--precision bf16 --zero-stage 3 --method qlora --offload params", 2, 4e-3, {"gpus": 1}),
        ("--precision fp32 --strategy diloco --sync-every 2", 2, 1e-5, {"gpus": 2, "chunk": 50000}),
        ("--precision fp32 --strategy diloco --sync-every 2 --offload optimizer", 2, 1e-5, {"chunk": 50000}),
        (
            "--precision fp32 --strategy diloco --overlap 1 --sync-group 2 --zero-stage 3",
            4,
            1e-5,
            {"gpus": 4},
        ),
        ("--precision fp32 --method lora --train-tokens id:32 id:101 id:102 --tp 2", 2, 1e-5, {}),
        ("--precision bf16 --offload-activations --method qlora", 1, 4e-3, {}),
        (
            "--precision fp32 --offload-activations --pp 2 --zero-stage 3 --offload-dir TMP",
            4,
            1e-5,
            {"gpus": 4},
        ),
        ("--precision bf16 --cp 3 --zero-stage 3", 3, 4e-3, {"gpus": 3}),
        ("--precision fp32 --cp 2 --tp 2 --method lora --zero-stage 3 --offload-activations", 4, 1e-5, {}),
        ("--precision fp32 --tp 5 --tp-uneven", 5, 1e-5, {"gpus": 5}),
        ("--precision fp16 --method qlora --lora-dropout 0.1", 1, 1e-3, {"capability": 70}),
    ],
)
def test_other_layouts(tmp_path, data, flags, ranks, tolerance, standin):
    run = compare(tmp_path, data, flags.replace("TMP", str(tmp_path)), ranks, tolerance, **standin)
    if standin.get("gpus", 1) == ranks and not re.search("diloco|offload", flags):
        assert downloads(run) == {(16,)}


def test_dpo(tmp_path):
    random, pairs = np.random.default_rng(0), tmp_path / "pairs.jsonl"
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    rows = [
        {name: random.integers(99, size=random.integers(2, 14)).tolist() for name in names} for _ in range(4)
    ]
    pairs.write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = compare(
        tmp_path, pairs, "--precision fp32 --objective dpo --tp 2 --learning-rate 1e-4", 2, 1e-4, gpus=2
    )
    assert run.series("loss")[0] == pytest.approx(np.log(2)) and run.series("loss")[-1] < 0.6


@pytest.mark.parametrize(
    "flags", ["easgd --compress int4 --sync-every 1", "diloco --compress topk --overlap 1"]
)
def test_only_packed_bytes_leave_the_card(tmp_path, data, flags):
    """A value that rounds the other way moves a weight by a whole code, hence the tolerance."""
    run = compare(tmp_path, data, f"--precision fp32 --strategy {flags}", 2, 1e-3, gpus=2)
    assert run.summary["transports"] == {"centre": "MPI"}
    assert 0 < max(map(sum, downloads(run))) < run.summary["parameters"]


def test_packed_async_learns(tmp_path, data):
    run = Run(tmp_path, data, "cuda", "--strategy async --compress int8 --overlap 1", 2, gpus=2)
    assert run.series("loss")[-1] < run.series("loss")[0] - 0.3


@pytest.mark.long
def test_the_main_job_under_both_transports(tmp_path):
    flags, chunk = "--tp 2 --strategy easgd --sync-every 2 --precision fp32 --optimizer muon", 50000
    data = rig.ROOT / "docs" / "architecture.md"
    cpu = Run(tmp_path / "cpu", data, "cpu", flags, 8)
    for transport in ("nccl", "mpi"):
        run = Run(tmp_path / transport, data, "cuda", f"{flags} --transport {transport}", 8, chunk, gpus=8)
        assert run.series("loss") == pytest.approx(cpu.series("loss"), rel=1e-5)
        last_steps = [calls[-400:] for calls in run.calls]
        assert all(sum(what == "graph" for what, _ in calls) > 10 for calls in last_steps)
        for name in ("spread", "centre_moved"):
            assert run.lines[1][name] == pytest.approx(cpu.lines[1][name], rel=1e-4)
        # One exchange falls between these steps. The tp groups have two ranks, and the replicas' four.
        steps = list(run.steps())
        summed = sum(call[2] for step in steps for what, call in step if what == "nccl" and call[1] == 4)
        downloaded = sum(size for step in steps for what, size in step if what == "download")
        centres = 4 * 4 * cpu.summary["parameters"]
        if transport == "nccl":
            assert run.summary["transport"] == "NCCL"
            assert summed == pytest.approx(centres, rel=0.01) and downloads(run) == {(16,), (16, 16)}
        else:
            assert run.summary["transport"] == "MPI through pinned host memory (--transport mpi)"
            assert downloaded > centres
            assert not any(what == "nccl" for journal in run.journals for what, _ in journal)


@pytest.mark.parametrize(
    ("flags", "standin", "status", "message"),
    [
        ("--device cpu", {}, 2, "--transport nccl cannot be used: the arrays are on the CPU"),
        ("--device cuda", {"gpus": 1}, 2, "--transport nccl cannot be used: ranks share a GPU"),
        ("--device cuda", {"gpus": 2, "missing": "nccl"}, 2, "NCCL is not installed"),
        ("--device cuda", {"gpus": 2, "nccl_bytes": 2**33}, 1, "NCCL did not start on GPU"),
    ],
)
def test_nccl_that_cannot_serve_says_why(tmp_path, data, flags, standin, status, message):
    words = f"{COMMON} {flags} --transport nccl --data {data} --output-dir {tmp_path / 'run'}".split()
    output = rig.python("-m", "hpcopt.train", *words, ranks=2, env=rig.environment(**standin), code=status)
    assert message in output and "Traceback" not in output


def test_a_model_too_large_for_the_card_names_the_sizes_and_a_flag(tmp_path, data):
    flags = (
        "--model",
        "qwen2.5-0.5b",
        "--from-scratch",
        "--device",
        "cuda",
        "--offload",
        "none",
        "--data",
        data,
    )
    message = rig.python(
        "-m",
        "hpcopt.train",
        *flags,
        "--val-split",
        0,
        "--output-dir",
        tmp_path / "run",
        code=2,
        env=rig.environment(bytes=2**31),
    )
    assert re.search(r"needs [\d.]+ GiB.* 2\.0 GiB.* --\w+", message), message


@pytest.mark.parametrize(
    ("family", "flags", "ranks", "tolerance"),
    [
        ("mixtral", "--precision fp32 --tp 2 --pp 2", 4, 1e-5),
        ("qwen3_moe", "--precision fp32 --method qlora --lora-targets all-linear", 1, 1e-5),
        ("olmoe", "--precision bf16 --recompute 1", 1, 4e-3),
    ],
)
def test_experts(tmp_path, data, family, flags, ranks, tolerance):
    model = write_config(tmp_path / "model", MIXTURES[family] | {"vocab_size": 150})
    compare(tmp_path, data, f"--model {model} --from-scratch {flags}", ranks, tolerance, gpus=ranks)


@pytest.mark.long
def test_a_background_save_holds_the_weights_of_its_step(tmp_path, data):
    for name, flags in (("blocking", ""), ("background", "--async-save")):
        Run(tmp_path / name, data, "cuda", f"--precision bf16 --zero-stage 3 --save-every 2 {flags}", 2)
    assert_same_bits(*(read_tensors(path) for path in tmp_path.glob("*/run/checkpoints/step-00000002.h5")))


def test_sums_travel_beside_backward(tmp_path, data):
    """A layer's buckets leave in one group, and the sum of an input's gradient before the weight's gradient."""
    flags = "--precision fp32 --tp 2 --global-batch-size 2"
    run = compare(tmp_path, data, flags, 4, 1e-5, gpus=4, chunk=20000)
    step = next(run.steps())
    edges = [at for at, (what, _) in enumerate(step) if what == "nccl group"]
    groups = [
        (stop - start - 1, step[stop + 2][0]) for start, stop in zip(edges[::2], edges[1::2], strict=True)
    ]
    layers = PRESETS["tiny"]["num_hidden_layers"]
    assert groups.count((1, "cublas")) == 2 * layers
    assert sum(calls >= 4 for calls, _ in groups) == layers and len(groups) <= 3 * layers + 1
