"""Plans against real runs."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hpcopt.cli.main import main
from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.layout.grid import Grid
from hpcopt.plan.cost.memory import footprints
from hpcopt.plan.hardware.gpus import GIB
from hpcopt.plan.hardware.hardware import Node
from hpcopt.store.plan_file import read_plan
from hpcopt.system.console import Display
from hpcopt.training.setup.planning import Card, NodeReport, choose, hardware_of
from hpcopt.training.setup.session import open_session
from tests.plan.questions import ask, cpus, plan_json
from tests.support import launch
from tests.support.runs import Run
from tests.training.faults import as_flags

LEAN = {"tp": 1, "pp": 1, "zero_stage": 0, "recompute": 0, "offload": "none", "micro_batch_size": 1}


def allocated(world, values):
    """From the arrays and the file themselves."""
    with open_session(Settings.of(**values), world, Display(loud=False)) as session:
        memory = session.engine.memory
        block = memory.blocks["device"]
        for array in memory.arrays.values():
            assert np.shares_memory(array, block) or not array.size
        on_disk = memory.file._file.seek(0, 2) if memory.file else 0
        session.engine.close()
        session.engine.ranks.free()
    return block.nbytes, on_disk


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_planned_bytes_are_the_allocated_bytes(train, capsys, tmp_path, seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    tp, pp, dp = pick((1, 1, 2), (2, 1, 1), (3, 1, 1), (1, 3, 1), (2, 2, 1), (1, 2, 2), (2, 1, 2))
    strategy = pick("sync", "sync", "easgd", "async", "diloco")
    values = train.settings(
        model=train.model(pick("llama", "qwen2", "qwen3"), tie_word_embeddings=pick(False, True)),
        tp=tp,
        pp=pp,
        tp_uneven=True,
        strategy=strategy,
        zero=strategy == "sync" and pick(False, True),
        method=pick("full", "lora", "qlora"),
        precision=pick("fp32", "bf16", "fp16"),
        optimizer=pick("adamw", "sgd"),
        sequence_parallel=pick(False, True),
        recompute=pick(0, 1, 2),
        offload=pick("none", "optimizer", "params"),
        micro_batch_size=pick(1, 2, 5),
    )
    values = {name: value for name, value in values.items() if value is not False}
    plan_json(capsys, *as_flags(values), "--ranks", tp * pp * dp, "--output", tmp_path / "plan.h5")
    planned = read_plan(tmp_path / "plan.h5").totals
    for rank, (in_memory, on_disk) in enumerate(train.cluster.run(tp * pp * dp, allocated, values)):
        assert (in_memory, on_disk) == (
            planned[rank % (tp * pp)]["device"],
            planned[rank % (tp * pp)]["file"],
        )


@pytest.mark.long
def test_a_run_follows_its_plan_file_and_flags_win(train, capsys, tmp_path):
    values = train.settings(tp=2, recompute=1, method="lora", lora_rank=4, output_dir=None)
    plan = plan_json(capsys, *as_flags(values), "--ranks", 4, "--output", tmp_path / "plan.h5")
    only_the_plan = dict.fromkeys(train.defaults) | {
        "plan": tmp_path / "plan.h5",
        "output_dir": tmp_path / "run",
    }
    stopped = train(4, **only_the_plan, stop_after=3, recompute=2).summary
    assert (stopped["layout"], stopped["settings"]["recompute"]) == (plan["layout"], 2)
    assert stopped["trainable_parameters"] == plan["trainable_parameters"]
    done = train(4, **only_the_plan, resume="auto").summary
    assert done["steps"] == plan["steps"] == 10
    assert max(rank["planned_bytes"] for rank in done["ranks"]) == plan["peak_bytes"]
    assert max(rank["buffer_bytes"] for rank in done["ranks"]) == plan["stages"][0]["buffer_bytes"]
    assert read_plan(tmp_path / "run" / "plan.h5").figures["peak_bytes"] == plan["peak_bytes"]


@pytest.mark.long
def test_a_plans_own_choices_outlast_a_resume(train, capsys, tmp_path):
    values = train.settings(model=train.model(intermediate_size=2048), pp=None, output_dir=None)
    slow = ("--ranks", 2, "--nodes", 2, "--network", "1Mbit")
    plan = plan_json(capsys, *as_flags(values), *slow, "--output", tmp_path / "plan.h5")
    assert plan["layout"]["pp"] == 2
    run = dict.fromkeys(train.defaults) | {"plan": tmp_path / "plan.h5", "output_dir": tmp_path / "run"}
    assert train(2, **run, stop_after=1).summary["layout"] == plan["layout"]
    assert train(2, **run, stop_after=2, resume="auto").summary["layout"] == plan["layout"]


def test_a_plan_from_a_size_alone_needs_a_model(train, capsys, tmp_path):
    plan_json(capsys, "--parameters", "1B", "--gpu", "H100", "--output", tmp_path / "plan.h5")
    with pytest.raises(InputError, match="Add --model"):
        train(model=None, plan=tmp_path / "plan.h5")


def test_auto_trains_and_resumes(train, tmp_path):
    run = {"method": "auto", "tp": None, "pp": None, "output_dir": tmp_path / "run"}
    train(2, **run, stop_after=2)
    summary = train(2, **run, resume="auto").summary
    assert (summary["settings"]["method"], summary["steps"]) == ("full", 10)


@pytest.mark.long
def test_the_printed_command_runs(train, capsys):
    values = train.settings(max_steps=2, tp=None, pp=None)
    plan = plan_json(capsys, *as_flags(values), "--ranks", 2)
    words = shlex.split(plan["command"])
    done = launch.hpcopt(int(words[2]), *words[4:])
    assert done.returncode == 0, done.stderr
    assert Run(Path(values["output_dir"])).summary["layout"] == plan["layout"]


def test_a_run_that_cannot_fit_is_refused_and_leaves_nothing(train, tmp_path):
    huge = train.model(hidden_size=2**17, intermediate_size=2**19)
    with pytest.raises(InputError, match=r"does not fit.* needs .* and has "):
        train(2, model=huge, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def choice(question, built_gib, free_gib):
    built, now = (cpus(question.hardware.ranks, host_gib=gib) for gib in (built_gib, free_gib))
    job, _, warnings = choose(question.spec, question.settings, built, now)
    return job, warnings


def test_a_fixed_layout_is_refused_only_when_it_cannot_fit():
    question = ask("smollm2-135m", cpus(1), **LEAN)
    needed = footprints(question.job())[0].peak_bytes / GIB
    job, warnings = choice(question, 1.01 * needed, 1.01 * needed)
    assert job.settings.to_json() == question.job().settings.to_json()
    assert "tight" in warnings[0]
    with pytest.raises(InputError, match="does not fit"):
        choice(question, 64, 0.99 * needed)


def test_free_memory_changes_the_layout_only_when_it_must():
    question = ask("smollm2-135m", cpus(2), method="auto")
    usual, _ = choice(question, 64, 64)
    needed = 2 * footprints(usual)[0].peak_bytes / GIB
    assert choice(question, 64, 1.001 * needed) == (usual, [])
    leaner, warnings = choice(question, 64, 0.6 * needed)
    assert "Other programs" in warnings[0]
    assert (leaner.settings.method, leaner.settings.global_batch_size) == ("full", 16)
    assert leaner != usual


def test_a_kept_layout_that_does_not_fit_names_flags_that_do():
    question = ask("smollm2-135m", cpus(1)).fixing(**LEAN | {"micro_batch_size": 16})
    with pytest.raises(InputError, match=r"It would fit with --tp 1 --pp 1 .*--micro-batch-size [12]\b"):
        choice(question, 6, 6)


def test_ranks_that_share_a_gpu_share_its_memory():
    cards = [Card("NVIDIA A100-SXM4-40GB", uuid, 40 * GIB, 39 * GIB) for uuid in "aabb"]
    built, now = hardware_of([NodeReport(Node(4, 512 * GIB), 500 * GIB, cards)])
    assert (built.device_bytes, built.gpus_per_node, built.gpu.name) == (20 * GIB, 2, "A100-40GB")
    question = ask("llama-3.1-8b", built, method="lora", **LEAN | {"micro_batch_size": 4})
    with pytest.raises(InputError, match="GPU memory"):
        choose(question.spec, question.settings, built, now)
    own = [replace(card, uuid=str(index)) for index, card in enumerate(cards)]
    job, _, _ = choose(
        question.spec, question.settings, *hardware_of([NodeReport(Node(4, 512 * GIB), 500 * GIB, own)])
    )
    assert job.grid == Grid(1, 1, 4)


def test_prepared_data_gives_the_runs_length(train, capsys, tmp_path):
    tokens = str(tmp_path / "tokens.h5")
    assert (
        main(
            [
                "prepare",
                "--model",
                train.defaults["model"],
                "--data",
                *train.defaults["data"],
                "--output",
                tokens,
            ]
        )
        == 0
    )
    capsys.readouterr()
    run = {"data": (tokens,), "max_steps": None, "epochs": 1.5}
    parent = train(**run)
    done = parent.summary["steps"]
    assert plan_json(capsys, *as_flags(train.settings(**run)))["steps"] == done
    longer = {"branch": parent.checkpoints[-1], "epochs": 3.0, "global_batch_size": 7}
    plan, branch = plan_json(capsys, *as_flags(longer)), train(**dict.fromkeys(train.defaults) | longer)
    assert (plan["steps"], plan["last_step"]) == (len(branch.column("step")), branch.summary["steps"])
    assert plan["total_s"] == plan["steps"] * plan["step_s"]
    tokens = 3 * plan["global_batch_size"] * plan["seq_len"]
    plan = plan_json(capsys, "--branch", parent.folder, "--global-batch-size", 7, "--tokens", tokens)
    assert plan["steps"] == 3 and f"--max-steps {done + 3} " in plan["command"]
    assert main(["plan", "--branch", str(parent.folder), "--max-steps", str(done)]) == 2
    assert "Steps count on" in capsys.readouterr().err
