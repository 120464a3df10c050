"""`hpcopt plan` as users call it."""

import json
import re
import shlex
from math import prod
from pathlib import Path

import pytest

from benchmarks.published_plans import LIMITS, plan_of
from hpcopt.cli import plan_hardware
from hpcopt.cli.main import main
from hpcopt.plan.hardware.this_machine import lies_in_memory, total_bytes
from hpcopt.store.bench_file import Benchmark, Figure, Machine, write_benchmark
from hpcopt.store.plan_file import read_plan
from tests.plan.questions import plan_json
from tests.support import launch

EIGHT_B = ("--model", "llama-3.1-8b")


def test_it_starts_neither_mpi_nor_a_compiler(tmp_path):
    script = (
        "import sys; from hpcopt.cli.main import main; main(sys.argv[1:]); "
        "print([name for name in ('mpi4py.MPI', 'numba', 'llvmlite', 'cupy') if name in sys.modules])"
    )
    done = launch.python(0, "-c", script, "plan", "--ranks", 4, "--output", tmp_path / "plan.h5")
    assert done.stdout.splitlines()[-1] == "[]"
    assert read_plan(tmp_path / "plan.h5").hardware["ranks_per_node"] == 4


def test_eight_billion_on_24_gb(capsys):
    card = (*EIGHT_B, "--gpu-memory", "24GB")
    qlora = plan_json(capsys, *card, "--method", "qlora")
    assert (qlora["fits"], qlora["offload"]) == (True, "none")
    assert qlora["peak_bytes"] <= 0.85 * 24e9
    assert not plan_json(capsys, *card, "--offload", "none")["fits"]
    full = plan_json(capsys, *card)
    assert full["offload"] == "params"
    assert any("--host-memory" in line for line in full["advice"])


@pytest.mark.long
def test_seventy_billion_on_512_nodes(capsys, tmp_path):
    cluster = ("--gpu", "H100", "--nodes", 512, "--gpus-per-node", 8)
    plan = plan_json(
        capsys, "--model", "llama-3.1-70b", *cluster, "--tokens", "1T", "--output", tmp_path / "p.h5"
    )
    assert prod(plan["layout"].values()) == 4096
    assert sum(stage["parameters"] for stage in plan["stages"]) == plan["parameters"]
    assert plan["gpu_hours"] == pytest.approx(4096 * 1e12 / plan["tokens_per_s"] / 3600, rel=1e-4)
    assert plan["command"].startswith("srun --nodes=512 --ntasks-per-node=8 --gpus-per-node=8 hpcopt train")
    stored = read_plan(tmp_path / "p.h5")
    assert stored.figures == plan
    assert max(row["device"] for row in stored.totals) == max(
        stage["buffer_bytes"] for stage in plan["stages"]
    )


@pytest.mark.parametrize(
    ("name", "gib", "chosen"),
    [
        ("short", 7.4, {"offload_activations": True, "offload": "none"}),
        ("70b", 0.95 * 24, {"offload": "none"}),
        ("80k", 0.85 * 24e9 / 2**30, {"offload_activations": True, "offload": "none"}),
        ("1m", 0.85 * 80, {"zero_stage": 3}),
    ],
)
def test_the_manuals_plans_fit(name, gib, chosen):
    plan = plan_of(LIMITS[name])
    assert plan["fits"] and plan["peak_bytes"] <= gib * 2**30
    assert chosen.items() <= plan.items()


@pytest.mark.long
def test_the_search_finds_the_new_axes_and_its_command_keeps_them(capsys):
    cards = ("--gpu", "H100", "--ranks", 16)
    plan = plan_json(
        capsys,
        "--model",
        "llama-3.1-70b",
        *cards,
        "--seq-len",
        131072,
        "--global-batch-size",
        1,
        "--method",
        "lora",
    )
    assert plan["layout"]["cp"] > 1 and plan["zero_stage"] == 3
    again = plan_json(capsys, *cards, *plan["command"].split(" train ")[1].split())
    assert (again["command"], again["step_s"]) == (plan["command"], plan["step_s"])


def test_offload_none_keeps_activations_on_the_device_too(capsys):
    run = (*EIGHT_B, "--gpu", "4090", "--method", "qlora", "--seq-len", 80000, "--global-batch-size", 1)
    assert plan_json(capsys, *run, "--offload", "none")["remedies"][0] == "--offload left out"


@pytest.mark.parametrize(
    "words", ["--ranks 4 --pp 2 --strategy async", "--gpu L40S --ranks 2 --offload params"]
)
def test_parts_add_up(capsys, words):
    plan = plan_json(capsys, "--model", "smollm2-135m", *words.split())
    for stage in plan["stages"]:
        assert sum(stage["bytes"].values()) == stage["peak_bytes"]
        assert sum((stage["host"] or stage["bytes"]).values()) == stage["host_bytes"]
    assert sum(plan["time"].values()) == pytest.approx(plan["step_s"])


def test_its_command_plans_the_same_again(capsys):
    hardware = ("--gpu", "A100-40GB", "--ranks", 4)
    plan = plan_json(
        capsys, *EIGHT_B, *hardware, "--method", "auto", "--data", "my $file [1].txt", "--no-pack"
    )
    words = shlex.split(plan["command"])
    assert words[:5] == ["mpirun", "-n", "4", "hpcopt", "train"]
    assert "my $file [1].txt" in words
    again = plan_json(capsys, *words[5:], *hardware)
    assert (again["command"], again["peak_bytes"]) == (plan["command"], plan["peak_bytes"])


def test_the_verdict_comes_first_and_the_command_last(capsys):
    words = ["--parameters", "7B", "--gpu", "4090", "--ranks", "2", "--compare", "--seq-len", "8192"]
    plan = plan_json(capsys, *words)
    assert main(["plan", *words]) == 0
    text = capsys.readouterr().out
    fits, layout, speed, blank, *_, command = text.splitlines()
    assert re.match(rf"Fits: .* on 2 x RTX-4090 takes {plan['peak_bytes'] / 2**30:.1f} GiB", fits)
    assert all(f"{axis} {size}" in layout for axis, size in plan["layout"].items() if size > 1)
    assert f"{plan['tokens_per_s']:,.0f} tokens/s, MFU {plan['mfu']:.0%}" in speed and not blank
    assert command.startswith("  mpirun -n 2 hpcopt train --model MODEL")
    assert all(phrase in text for phrase in ("an estimate", "speed relative to full", "GPU-hours"))
    assert main(["plan", "--verbose", *words]) == 0
    longer = capsys.readouterr().out
    for phrase in ("Pipeline stages", "Layouts that fit", "more in fp32", "assumed: 75% of a peak of 165"):
        assert phrase in longer and phrase not in text
    # A table's unit stands in its head.
    assert not re.search(r"  [\d.,]+ (\w?i?B|m?s)(  |$)", longer, re.MULTILINE)


def test_mfu_is_six_flop_a_parameter_and_attention_over_the_peak(capsys):
    plan = plan_json(capsys, *EIGHT_B, "--gpu", "H100", "--ranks", 8, "--seq-len", 8192, "--recompute", 1)
    flop = 6 * (plan["parameters"] - 128256 * 4096) + 6 * 32 * 4096 * 8192
    assert plan["mfu"] == pytest.approx(plan["tokens_per_s"] * flop / (8 * 989e12), rel=1e-3)
    assert set(plan["rates"]["origins"].values()) == {"assumed"}


def test_a_cards_rates_come_from_flags(capsys):
    run = ("--model", "llama-3.2-1b", "--ranks", 2, "--tp", 2, "--offload", "params")
    flags = [
        "--gpu-memory",
        "80GiB",
        "--gpu-tflops",
        "989",
        "--gpu-bandwidth",
        "3.35TB/s",
        "--pcie-bandwidth",
        "64GB/s",
    ]
    known = plan_json(capsys, *run, "--gpu", "H100")
    own = plan_json(capsys, *run, "--gpu", "Mine", *flags, "--nvlink-bandwidth", "450GB/s")
    assert (own["step_s"], own["mfu"], own["warnings"]) == (known["step_s"], known["mfu"], [])
    bare = plan_json(capsys, *run, "--gpu", "H100", "--nvlink-bandwidth", 0)
    assert plan_json(capsys, *run, *flags)["step_s"] == bare["step_s"] > known["step_s"]
    assert "--gpu-bandwidth" in plan_json(capsys, *run, *flags[:4])["warnings"][0]


def test_no_nvlink_may_be_written_with_a_unit(capsys):
    run = (*EIGHT_B, "--gpu", "H100", "--ranks", 8, "--nvlink-bandwidth")
    assert plan_json(capsys, *run, "0GB/s")["step_s"] == plan_json(capsys, *run, 0)["step_s"]


def test_implied_recomputation_plans_as_given_recomputation(capsys):
    run = ("--device", "cpu", "--ranks", 2, "--offload-activations")
    assert plan_json(capsys, *run)["step_s"] == plan_json(capsys, *run, "--recompute", 1)["step_s"]


def test_a_machine_with_amd_cards_is_told_so(capsys, monkeypatch):
    monkeypatch.setattr(plan_hardware, "has_amd_gpu", lambda: True)
    assert main(["plan"]) == 0
    assert "AMD GPUs, which are not supported" in capsys.readouterr().err
    assert main(["plan", "--device", "cuda"]) == 2
    assert "AMD GPUs, which are not supported" in capsys.readouterr().err


@pytest.mark.long
def test_a_background_saves_copy_is_named_where_it_is_what_does_not_fit(capsys):
    words = ["plan", "--model", "llama-3.1-8b", "--recipe", "pretrain"]
    words += ["--gpu", "H100", "--gpus-per-node", "8", "--host-memory", "64GiB"]
    assert main([*words, "--async-save"]) == 2
    assert "It would fit with --no-async-save" in capsys.readouterr().err
    assert main(words) == 0, "Where nobody asked for them, saves block instead."


def test_a_misfit_is_printed_and_writes_no_file(capsys, tmp_path):
    assert (
        main(["plan", "--model", "llama-3.1-405b", "--gpu", "V100", "--output", str(tmp_path / "p.h5")]) == 2
    )
    out, err = capsys.readouterr()
    assert out.startswith("Does not fit")
    assert "hpcopt train" not in out
    assert re.search(r"needs .* and has .* It would fit with", err)
    assert not list(tmp_path.iterdir())


def test_a_slow_link_brings_advice_that_comes_true(capsys):
    slow = ("--model", "smollm2-135m", "--gpu", "L40S", "--nodes", 4, "--network", "1Gbit")
    sync = plan_json(capsys, *slow)
    flags = re.search(r"a plan with (.*) saves", sync["advice"][0])[1].split()
    elastic = plan_json(capsys, *slow, *flags, "--global-batch-size", sync["global_batch_size"])
    assert f"saves {1 - elastic['step_s'] / sync['step_s']:.0%}" in sync["advice"][0]
    assert "--compress" in flags and "above synchronous" in sync["advice"][0]
    period = re.search(r"--sync-every (\d+)", str(plan_json(capsys, *slow, "--strategy", "async")["advice"]))[
        1
    ]
    rarer = plan_json(capsys, *slow, "--strategy", "async", "--sync-every", period)
    assert 0.09 < rarer["time"]["dp_s"] / rarer["step_s"] <= 0.1


@pytest.mark.parametrize(
    ("model", "network", "advised"),
    [("smollm2-135m", "1Gbit", True), ("llama-3.1-8b", "1Gbit", False), ("llama-3.1-8b", "400Gbit", False)],
)
def test_no_strategy_is_advised_that_saves_little(capsys, model, network, advised):
    """Two replicas of the large model must offload their state, which costs more than a pipeline's transfers."""
    plan = plan_json(capsys, "--model", model, "--gpu", "H100", "--nodes", 2, "--network", network)
    savings = re.findall(r"saves (\S+)% of the time", str(plan["advice"]))
    assert bool(savings) == advised and all(int(saved) >= 10 for saved in savings)


@pytest.mark.parametrize(
    ("flags", "cause"), [("1 --zero", "a node holds one replica"), ("6 --tp 2 --pp 2", "whole replicas")]
)
def test_a_node_that_makes_no_sync_group_is_refused(capsys, flags, cause):
    words = f"plan --nodes 2 --gpu H100 --strategy easgd --sync-group node --gpus-per-node {flags}".split()
    assert main(words) == 2 and cause in capsys.readouterr().err


def write_calibration(path, device="cpu", precision="fp32", spread=0.1, samples=5, message=1 << 26, **card):
    machine = Machine(device, "Any text", precision, 2, ["host"], [0], "MPI", None, {}, **card)
    rates = {"matmul": 8e9, "attention": 4e9, "memory_bandwidth": 2e9}
    figures = [
        Figure(f"compute.{name}", {}, "", "higher", rate, rate * (1 - spread), rate, samples)
        for name, rate in rates.items()
    ]
    for name, value in (("latency", 1e-6), ("bandwidth", 1e9), ("bus_bandwidth", 1e9)):
        figures.append(
            Figure(f"comm.{name}", {"scope": "within", "bytes": message}, "", "higher", *[value] * 3, 5)
        )
    write_benchmark(path, Benchmark(machine, "", figures))
    return path


def test_calibration_replaces_rates_and_says_so(capsys, tmp_path):
    path = write_calibration(tmp_path / "cpu.json")
    rates = plan_json(capsys, "--calibration", path, "--threads", 2)["rates"]
    assert (rates["matmul"], rates["origins"]["matmul"], rates["origins"]["between"]) == (
        8e9,
        "measured",
        "assumed",
    )
    rates = plan_json(capsys, "--calibration", path, "--threads", 1)["rates"]
    assert (rates["matmul"], rates["origins"]["matmul"]) == (4e9, "measured x 0.5")
    assert main(["plan", "--calibration", str(path), "--gpu", "H100"]) == 2
    path = write_calibration(
        tmp_path / "gpu.json", "cuda", "bf16", gpu="NVIDIA H100 80GB HBM3", gpu_bytes=159 << 29
    )
    hardware = plan_json(capsys, "--calibration", path)["hardware"]
    assert (hardware["gpu"], hardware["device_bytes"]) == ("H100", 79.5 * 2**30)


@pytest.mark.parametrize(
    ("flaw", "ranks", "words"),
    [
        ({}, 2, None),
        ({"spread": 0.6}, 1, "matmul rate varies by 60%"),
        ({"samples": 1}, 1, "timed only once"),
        ({"message": 16}, 2, "messages of 16 B"),
        ({"message": 16}, 1, None),
    ],
)
def test_a_calibration_that_is_mostly_noise_is_warned_of(capsys, tmp_path, flaw, ranks, words):
    path = write_calibration(tmp_path / "bench.json", **flaw)
    assert main(["plan", "--calibration", str(path), "--ranks", str(ranks)]) == 0
    warning = capsys.readouterr().err
    assert ("mostly noise" in warning and words in warning) if words else not warning


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_cpus_fp32_rates_do_not_pass_for_bf16_in_silence(capsys, tmp_path, precision):
    path = write_calibration(tmp_path / "bench.json")
    assert main(["plan", "--calibration", str(path), "--precision", precision]) == 0
    assert ("bench compute comm --precision" in capsys.readouterr().err) == (precision == "bf16")


def test_a_rate_from_a_flag_wins_over_the_calibration(capsys, tmp_path):
    path = write_calibration(tmp_path / "gpu.json", "cuda", "bf16", gpu="NVIDIA A40", gpu_bytes=45 << 30)
    rates = plan_json(capsys, "--calibration", path, "--gpu-tflops", 100)["rates"]
    assert (rates["matmul"], rates["memory"]) == (75e12, 2e9)


def test_this_machines_gpus_come_from_nvidia_smi(capsys, tmp_path, monkeypatch):
    rows = "".join(f"echo '{index}, GPU-{index}abc, 16384, Tesla V100-SXM2-16GB'\n" for index in range(4))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{rows}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-3a")
    plan = plan_json(capsys)
    assert (plan["hardware"]["gpu"], plan["hardware"]["ranks"], plan["precision"]) == ("V100-16GB", 2, "fp32")


@pytest.mark.parametrize(
    ("line", "folder", "name"), [("0::", "", "memory.max"), ("4:memory:", "memory", "memory.limit_in_bytes")]
)
def test_the_tightest_cgroup_limit_counts(tmp_path, line, folder, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"7:cpu:/other\n{line}/job/step/task\n")
    for group, limit in (("job", "5000000"), ("job/step", "7000000"), ("job/step/task", "max")):
        (path := tmp_path / "sys/fs/cgroup" / folder / group).mkdir(parents=True)
        (path / name).write_text(limit + "\n")
    assert total_bytes(tmp_path) == 5_000_000


def test_a_tmpfs_is_told_from_a_disk(tmp_path):
    mounts = tmp_path / "mounts"
    mounts.write_text("/dev/sda / ext4 rw 0 0\nnone /fast tmpfs rw 0 0\n/dev/sdb /fast/disk xfs rw 0 0\n")
    assert [lies_in_memory(Path(name), mounts) for name in ("/a", "/fast/a", "/fast/disk")] == [
        False,
        True,
        False,
    ]


def test_output_never_replaces_another_kind_of_file(capsys, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps({"mine": 1}))
    assert main(["plan", "--output", str(path)]) == 2
    assert json.loads(path.read_text()) == {"mine": 1}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gpu B9000", "not in the table"),
        ("--gpu MI300X", "AMD card"),
        ("--gpu mi250x --gpu-memory 64GB --gpu-tflops 190", "not supported"),
        ("--gpu H100 --gpu-tflops nan", "Give TFLOP/s"),
        ("--gpu H100 --gpu-bandwidth 400Gb/s", "bytes a second"),
        ("--gpu H100 --pcie-bandwidth 0", "bytes a second"),
        ("--gpu H100 --pcie-bandwidth 0GB/s", "'0GB/s'. Write it like 900GB/s"),
        ("--gpu H100 --pcie-bandwidth 1,5GB/s", "'1,5GB/s'. Write it like 900GB/s"),
        ("--gpu-tflops 100", "shows no GPU"),
        ("--gpu-tflops 100 --device cpu", "would be ignored"),
        ("--gpu H100 --device cpu", "would be ignored"),
        ("--gpu H100 --nodes 0", "--nodes is 0"),
        ("--gpu H100 --ranks 8 --nodes 3", "does not match"),
        ("--gpu H100 --ranks 2 --gpus-per-node 4", "does not match"),
        ("--gpu H100 --nodes 2 --gpus-per-node 1 --tp 2", "across nodes"),
        ("--ranks 3 --tp 3", "Sizes that work"),
        ("--target-utilization 0.99", "at most 0.95"),
        ("--parameters 7", "50M to 2T"),
        ("--parameters 7B --model tiny", "would be ignored"),
        ("--network 10", "400Gbit"),
        ("--calibration missing.json", "Cannot read"),
        ("--output missing/plan.h5", "folder does not exist"),
        ("--plan missing.h5", "no such file"),
    ],
)
def test_bad_input_gets_one_message(capsys, words, message):
    assert main(["plan", "--json", *words.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


def test_the_command_plans_to_the_same_layout_and_length(capsys, tmp_path):
    cards = ("--gpu", "A100-40GB", "--ranks", 8)
    asked = ("--tp", 1, "--pp", 1, "--no-zero", "--tokens", "2B", "--output", tmp_path / "p.h5")
    plan = plan_json(capsys, *EIGHT_B, *cards, *asked)
    words = shlex.split(plan["command"])
    again = plan_json(capsys, *cards, *words[words.index("train") + 1 :])
    assert again["command"] == plan["command"] and "--no-zero" in words
    assert again["steps"] == read_plan(tmp_path / "p.h5").settings.max_steps == 122_071


def test_a_larger_gpu_is_not_asked_for_where_host_memory_is_enough(capsys):
    plan = plan_json(capsys, "--model", "llama-3.1-70b", "--gpu-memory", "24GB", "--method", "full")
    assert re.fullmatch(r"[\d,]+ GiB of host memory", plan["remedies"][-1])


def test_a_method_on_the_command_line_wins_over_a_plans_adapters(capsys, tmp_path):
    plan_json(capsys, "--method", "lora", "--lora-rank", 8, "--output", tmp_path / "p.h5")
    assert plan_json(capsys, "--plan", tmp_path / "p.h5", "--method", "full")["method"] == "full"


def test_a_runs_own_plan_is_not_replaced(capsys, tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    assert main(["plan", "--output", str(tmp_path / "plan.h5")]) == 2
    assert "the plan of the run" in capsys.readouterr().err


def test_a_card_without_bf16_is_advised_fp16(capsys):
    plan = plan_json(capsys, "--model", "smollm2-135m", "--gpu", "V100", "--precision", "bf16")
    assert any("bf16 leaves the tensor cores idle; --precision fp16" in line for line in plan["advice"])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("words", "kept", "advised"),
    [
        ("--max-steps 1000 --save-every 50", 21, True),
        ("--max-steps 1000 --save-every 50 --no-keep-best", 20, True),
        ("--max-steps 1000 --save-every 300 --val-split 0", 4, False),
        ("--max-steps 1000 --save-every 300", 5, False),
        ("--max-steps 1000 --save-every 50 --keep-checkpoints 15", 16, False),
        ("--max-steps 1000 --save-every 0", 0, False),
        ("--save-every 1", None, False),
    ],
)
def test_the_checkpoints_of_a_run_are_added_up(capsys, words, kept, advised):
    words = [*EIGHT_B, "--gpu", "H100", "--ranks", "8", *words.split()]
    plan = plan_json(capsys, *words)
    assert plan["kept_checkpoints"] == kept
    # Weights and two moments in fp32.
    assert plan["kept_checkpoint_bytes"] == (kept and pytest.approx(kept * 12 * plan["parameters"], rel=1e-3))
    assert any("--keep-checkpoints" in line for line in plan["advice"]) == advised
    if advised:
        main(["plan", *words])
        assert f"the run keeps {kept}, or 1.8 TiB" in capsys.readouterr().out
