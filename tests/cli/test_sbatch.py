import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from hpcopt.cli.main import main
from hpcopt.cluster import site_mpi
from hpcopt.cluster.restarts import record_failure
from hpcopt.comm.mpi import srun_advice, srun_plugin
from hpcopt.errors import DivergenceError, HpcoptError, InputError
from hpcopt.families.presets import PRESETS
from hpcopt.store.plan_file import read_plan
from tests.support.launch import ROOT, python
from tests.support.runs import _train as run_training

BUSY = '[ -e "$0.busy" ] && rm "$0.busy" && exit 1'
FAKES = {
    "srun": 'case "$*" in *--job-name=guard*) exec echo ready;; *"stat --file-system"*)'
    ' ! echo "$*" | grep -qs -f "$0.dead"; exit;; esac;'
    ' printf "%s\\n" "$PWD" "$HF_HUB_OFFLINE" "$@" >> "$RECORD"; eval "$JOB"',
    "module": 'printf "%s\\n" "$@" >> "$RECORD"',
    "squeue": f'{BUSY}; [ -n "$SQUEUE_STATES" ] || case "$*" in *NodeList*) echo "$SLURM_JOB_NODELIST";;'
    ' *TimeLeft*) echo "$LEFT";; *) echo "$STATE";; esac',
    "scontrol": f'{BUSY}; if [ $1 = show ]; then echo "$3" | tr , "\\n"; else echo "$@" >> "$RECORD"; fi',
    "sleep": ":",
}
SAVE = "mkdir -p runs/tiny/checkpoints; touch runs/tiny/checkpoints/step-00000002.h5"
STOP = 'echo stopped > "$HPCOPT_OUTCOME"'
THREE_NODES = {
    "SLURM_JOB_NUM_NODES": "3",
    "SLURM_JOB_NODELIST": "node1,node2,node3",
    "SLURMD_NODENAME": "node1",
    "SLURM_NTASKS_PER_NODE": "2",
}


@pytest.fixture
def sbatch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def write(*words, status=0):
        capsys.readouterr()
        assert main(["sbatch", "--mpi", "pmi2", *map(str, words)]) == status
        printed = capsys.readouterr()
        write.warnings = printed.err
        return printed.err if status else printed.out

    return write


def run_script(folder, script, job=":", state="RUNNING", **variables):
    """With stand-ins for Slurm's commands. Returns the exit status and the words that they were given."""
    for name, code in FAKES.items():
        (folder / name).write_text(f"#!/bin/sh\n{code}\n")
        (folder / name).chmod(0o755)
    env = {"PATH": f"{folder}:{os.defpath}", "RECORD": str(folder / "record"), "SLURM_JOB_ID": "12"}
    env |= variables
    done = subprocess.run(["bash", "-c", script], env=env | {"JOB": job, "STATE": state}, cwd="/", timeout=60)
    return done.returncode, (folder / "record").read_text().splitlines()


def test_every_value_reaches_the_job_as_it_was_typed(sbatch, tmp_path):
    name = 'it\'s $(touch oops) `here` "now" *;.txt'
    (tmp_path / name).write_text("text")
    script = sbatch("--data", name, "--output-dir", f"out {name}", "--module", name, "--account", "a b#c")
    status, words = run_script(tmp_path, script)
    assert status == 0 and words[:4] == ["load", name, str(tmp_path), "1"]
    assert words[-6:] == ["--data", name, "--output-dir", str(tmp_path / f"out {name}"), "--resume", "auto"]
    assert "#SBATCH --account='a b#c'" in script and not (tmp_path / "oops").exists()


@pytest.mark.parametrize(
    ("job", "state", "status", "requeued"),
    [
        (f"{SAVE}; {STOP}; exit 75", "RUNNING", 75, True),
        (f"{SAVE}; {STOP}; exit 137", "RUNNING", 75, True),
        (f"{SAVE}; {STOP}; touch squeue.busy scontrol.busy; exit 75", "RUNNING", 75, True),
        (f"{SAVE}; {STOP}; exit 75", "", 75, False),
        (f"{SAVE}; {STOP}; exit 75", "COMPLETING", 75, False),
        (f"{SAVE}; {STOP}; kill -TERM $PPID; exit 75", "RUNNING", 75, False),
        (f"mkdir -p runs/tiny; {STOP}; exit 75", "RUNNING", 75, False),
        (f"{SAVE}; exit 1", "RUNNING", 1, False),
        (SAVE, "RUNNING", 0, False),
    ],
)
def test_only_a_job_that_stopped_with_progress_is_requeued(sbatch, tmp_path, job, state, status, requeued):
    ended, words = run_script(tmp_path, sbatch(), job, state, SQUEUE_STATES="PENDING")
    assert (ended, "requeue 12" in words) == (status, requeued)


def failing_once(first="exit 137"):
    return f'[ "$HPCOPT_ATTEMPT" != 0 ] || {{ {first}; }}'


@pytest.mark.parametrize(
    ("flags", "job", "left", "status", "starts"),
    [
        ("", failing_once(), "", 0, 2),
        ("", "exit 1", "", 1, 4),
        ("--max-restarts 1", "exit 137", "", 137, 2),
        ("--max-restarts 0", "exit 1", "", 1, 1),
        ("", "exit 2", "", 2, 1),
        ("", 'echo refused > "$HPCOPT_OUTCOME"; exit 137', "", 137, 1),
        ("", 'echo diverged > "$HPCOPT_OUTCOME"; exit 1', "", 1, 1),
        ("", 'echo completed > "$HPCOPT_OUTCOME"; exit 137', "", 0, 1),
        ("", f"{STOP}; exit 137", "", 137, 1),
        ("", "kill -TERM $PPID; exit 137", "", 137, 1),
        ("", f"{SAVE}; exit 1", "1:30", 75, 1),
        ("", f"{SAVE}; exit 1", "1:30:00", 1, 4),
    ],
)
def test_only_a_crash_is_restarted_and_not_for_ever(sbatch, tmp_path, flags, job, left, status, starts):
    ended, words = run_script(tmp_path, sbatch(*flags.split()), job, LEFT=left)
    assert (ended, words.count("train"), "requeue 12" in words) == (status, starts, status == 75)
    assert not list(tmp_path.glob("runs/tiny/.outcome*"))


@pytest.mark.parametrize(
    ("flags", "dead", "then", "status", "size"),
    [
        ("", "node2", ":", 0, "--nodes=2 --ntasks=4 --nodelist=node1,node3"),
        ("", "node2", "exit 2", 75, "--nodes=2 --ntasks=4 --nodelist=node1,node3"),
        ("--max-restarts 1", "node2", "exit 137", 75, "--nodes=2 --ntasks=4 --nodelist=node1,node3"),
        ("--pp 2 --tp 2", "node[23]", ":", 75, "--nodes=2 --ntasks=4 --nodelist=node1,node2"),
        ("", "node", ":", 0, ""),
    ],
    ids=["goes on", "refused there", "crashes there", "too few", "the probe is at fault"],
)
def test_a_job_goes_on_with_the_nodes_that_answer_or_is_requeued(
    sbatch, tmp_path, flags, dead, then, status, size
):
    strict = ("--prologue", "set -euo pipefail")  # As many sites have it.
    script = sbatch("--nodes", "2-4", "--ranks-per-node", "2", *strict, *flags.split())
    job = failing_once(f"echo '{dead}' > srun.dead; exit 137") + f"; {then}"
    ended, words = run_script(tmp_path, script, job, **THREE_NODES)
    assert (ended, "requeue 12" in words) == (status, status == 75)
    assert " ".join(word for word in words if word.startswith(("--node", "--ntasks"))) == size


def test_the_ranks_say_what_a_restart_would_meet_again(tmp_path, monkeypatch):
    note = tmp_path / "note"
    monkeypatch.setenv("HPCOPT_OUTCOME", str(note))
    record_failure(HpcoptError("The disk is full."))
    assert not note.exists()
    record_failure(DivergenceError("Not finite."))
    assert note.read_text() == "diverged\n"
    record_failure(InputError("No such file."))
    assert note.read_text() == "refused\n"


def test_a_range_of_nodes_leaves_the_number_of_tasks_to_the_job(sbatch, tmp_path):
    script = sbatch("--nodes", "2-8", "--ranks-per-node", "4", "--cpus-per-task", "3", "--mem", "none")
    assert all(f"\n#SBATCH --{option}\n" in script for option in ("nodes=2-8", "mincpus=12", "no-kill"))
    assert "#SBATCH --ntasks" not in script and "#SBATCH --mem" not in script
    run_script(tmp_path, script, "echo $SLURM_NTASKS > tasks", SLURM_NTASKS="1", **THREE_NODES)
    assert (tmp_path / "tasks").read_text() == "12\n"


def test_a_site_adds_a_prologue_options_of_srun_and_a_container(sbatch, tmp_path):
    script = sbatch(
        *(
            "--prologue",
            'export SITE="$SLURM_JOB_ID"',
            "--srun-option",
            "comment=a $b",
            "--srun-option",
            "label",
        ),
        *("--python", "apptainer exec 'my $image.sif' python"),
    )
    _, words = run_script(tmp_path, script, "echo $SITE > site")
    started = ["--comment=a $b", "--label", "apptainer", "exec", "my $image.sif", "python", "-P"]
    assert words[5:12] == started and (tmp_path / "site").read_text() == "12\n"


@pytest.mark.parametrize(("flags", "folder"), [("", "runs/tiny"), ("--pool shared", "shared")])
def test_the_jobs_of_an_array_join_one_pool_and_a_stop_requeues_each(sbatch, tmp_path, flags, folder):
    script = sbatch("--jobs", "4", *flags.split())
    assert "\n#SBATCH --array=0-3\n" in script and not sbatch.warnings
    ended, words = run_script(tmp_path, script, "exit 75", SLURM_ARRAY_JOB_ID="12", SLURM_ARRAY_TASK_ID="3")
    assert ended == 75 and words[-4:] == ["train", "--pool", str(tmp_path / folder), "requeue 12_3"]


def test_a_pool_and_a_plain_run_never_share_a_folder(sbatch, tmp_path):
    plain, pool = (
        value_of("--output-dir", tmp_path, sbatch()),
        value_of("--pool", tmp_path, sbatch("--jobs", "2")),
    )
    assert plain != pool == value_of("--pool", tmp_path, sbatch("--jobs", "8"))
    for folder in (plain, pool / "pool"):
        folder.mkdir(parents=True)
    for folder in (plain, pool):
        (folder / "metrics.jsonl").touch()
    assert "holds a run that is no pool" in sbatch("--pool", plain, status=2)
    assert "Join it with --pool" in sbatch("--output-dir", pool, status=2)


@pytest.mark.parametrize(
    ("array", "state", "folder", "job"),
    [("12", "RUNNING", "tiny-3", "12_3"), ("10", "RUNNING", "tiny-3", "12"), ("10", "N/A", "tiny", None)],
    ids=["with the array's id", "with its own", "submitted by an element"],
)
def test_an_element_of_an_array_has_its_own_folder_and_requeues_itself(
    sbatch, tmp_path, array, state, folder, job
):
    script, work = sbatch("--option", "array=0-3"), f"{SAVE}; {STOP}; exit 75".replace("tiny", folder)
    assert "runs/tiny-INDEX" in sbatch.warnings
    _, words = run_script(tmp_path, script, work, state, SLURM_ARRAY_JOB_ID=array, SLURM_ARRAY_TASK_ID="3")
    assert str(tmp_path / "runs" / folder) in words
    assert [word for word in words if word.startswith("requeue")] == ([f"requeue {job}"] if job else [])


@pytest.mark.parametrize(
    ("words", "written", "left_out"),
    [
        ("--mem 2G --option mem-per-cpu=1G", ["mem-per-cpu=1G"], "mem="),
        ("--option mem-per-gpu=1G --gpus-per-node 2 --mem 0", ["mem-per-gpu=1G"], "mem="),
        ("--option gres=gpu:a100:4", ["gres=gpu:a100:4", "ntasks-per-node=4"], "gpus-per-node"),
        ("--option gres=tmp:10 --gpus-per-node 2", ["gres=tmp:10", "gpus-per-node=2"], "mem="),
        ("--option no-requeue", ["no-requeue"], "requeue"),
        ("--option output=a.log", ["output=a.log"], "output=%"),
        ("--option cpus-per-task=3 --option time=10", ["cpus-per-task=3", "signal=USR1@60"], "time=10"),
    ],
)
def test_an_option_replaces_the_scripts_own(sbatch, words, written, left_out):
    script = sbatch(*words.split())
    assert all(f"\n#SBATCH --{option}\n" in script for option in written)
    assert f"\n#SBATCH --{left_out}" not in script


def test_scripts_that_differ_get_a_folder_each_and_keep_it(sbatch, tmp_path):
    variants = [
        [],
        ["--learning-rate", "0.1"],
        ["--max-steps", "7"],
        ["--learning-rate", "0.1", "--epochs", "2"],
    ]
    folders = [value_of("--output-dir", tmp_path, sbatch(*words)) for words in variants * 2]
    assert folders[0] == tmp_path / "runs/tiny" and len(set(folders)) == 4 and folders[:4] == folders[4:]
    assert value_of("--output-dir", tmp_path, sbatch("--nodes", "2", "--time-limit", "1h")) == folders[0]
    folders[0].mkdir()
    (folders[0] / "metrics.jsonl").touch()
    assert value_of("--output-dir", tmp_path, sbatch("--max-steps", "900")) == folders[0]
    assert "will go on with it" in sbatch.warnings


def test_settings_that_the_stored_run_would_refuse_are_refused_before_queueing(sbatch, train):
    folder = train(max_steps=1).folder
    assert "was trained with 0.003" in sbatch("--output-dir", folder, "--learning-rate", "0.1", status=2)
    assert "--max-steps 5" in sbatch("--output-dir", folder, "--max-steps", "5")


def test_a_pool_is_joined_only_with_its_own_length(sbatch, train):
    pool = train.folder / "pool"
    train.cluster.run(1, run_training, train.settings(output_dir=None, pool=pool, max_steps=2))
    assert "--max-steps is 5, and the pool" in sbatch("--pool", pool, "--max-steps", "5", status=2)
    assert "was trained with 0.003" in sbatch("--pool", pool, "--learning-rate", "0.1", status=2)
    sbatch("--pool", pool, "--jobs", "2")
    assert "will go on with it" in sbatch.warnings


def test_a_prepared_row_that_the_model_cannot_hold_is_refused_before_queueing(sbatch, tmp_path):
    for name, length in {"short": 10, "other": 20, "long": 10_000}.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b" * length}))
        assert main(["prepare", "--data", f"{name}.jsonl", "--output", f"{name}.h5"]) == 0
    for data in (["long.h5"], ["short.h5", "long.h5"], ["short.h5", "--eval-data", "long.h5"]):
        assert "The longest row has 10,002 tokens" in sbatch("--data", *data, status=2)
    sbatch("--data", "long.h5", "--seq-len", "64")
    sbatch("--data", "short.h5")
    sbatch("--data", "short.h5", "other.h5", "--data-weights", "1", "2")


def test_bytes_for_a_large_vocabulary_and_many_epochs_are_said(sbatch, tmp_path):
    (tmp_path / "small.txt").write_text("some text " * 1000)
    words = ["--model", "llama-3.1-8b", "--from-scratch", "--data", "small.txt", "--seq-len", "100"]
    sbatch(*words, "--global-batch-size", "10", "--max-steps", "37600")
    assert "3,760 epochs" in sbatch.warnings and "Name one with --tokenizer" in sbatch.warnings
    sbatch(*words, "--global-batch-size", "10", "--max-steps", "20")
    assert "epochs" not in sbatch.warnings


def test_a_switch_turned_off_and_a_variable_of_the_job_reach_it(sbatch, tmp_path):
    (tmp_path / "run.toml").write_text('zero = true\noffload = "params"\noffload-dir = "$ONLY_IN_THE_JOB"')
    _, words = run_script(tmp_path, sbatch("run.toml", "--no-zero", "--method", "auto"))
    assert "--no-zero" in words and "--offload-dir" not in words


def test_a_plan_gives_the_allocation(sbatch, tmp_path, capsys):
    assert main(["plan", "--gpu", "h100", "--nodes", "2", "--gpus-per-node", "4", "--output", "big.h5"]) == 0
    capsys.readouterr()
    script = sbatch("big.h5", "--time", "26h", "--partition", "gpu")
    for option in [
        "nodes=2",
        "ntasks-per-node=4",
        "gpus-per-node=4",
        "time=1-02:00:00",
        "partition=gpu",
        "job-name=big",
    ]:
        assert f"\n#SBATCH --{option}\n" in script
    assert "--kill-on-bad-exit=1" in script and "\n#SBATCH --mem=" in script


def plan(*words, output="plan.h5"):
    assert main(["plan", "--gpu", "h100", "--gpus-per-node", "8", "--output", output, *words]) == 0
    return output


def value_of(flag, folder, script):
    """As the job gets it."""
    (folder / "record").unlink(missing_ok=True)
    words = run_script(folder, script)[1]
    return Path(words[words.index(flag) + 1])


def test_the_type_of_gpu_can_be_asked_for_and_a_plan_says_how(sbatch):
    assert "\n#SBATCH --gpus-per-node=8\n" in sbatch(plan())
    assert "H100" in sbatch.warnings and "--gpu-type" in sbatch.warnings
    assert "\n#SBATCH --gpus-per-node=h100:8\n" in sbatch("plan.h5", "--gpu-type", "h100")
    assert not sbatch.warnings


def test_memory_has_a_margin_and_is_never_a_nodes_nominal_size(sbatch):
    mebibytes = int(re.search(r"--mem=(\d+)M", sbatch(plan()))[1])
    assert mebibytes << 20 >= 1.2 * read_plan(Path("plan.h5")).figures["node_host_bytes"] + 8 * (8 << 30)
    assert "\n#SBATCH --mem=0\n" in sbatch(plan("--host-memory", "64GiB"))


def test_two_plans_of_one_name_get_two_folders_and_keep_them(sbatch, tmp_path):
    (tmp_path / "other").mkdir()
    files = plan(), plan("--seed", "5", output="other/plan.h5")
    folders = [value_of("--output-dir", tmp_path, sbatch(file)) for file in files * 2]
    assert folders[0] == tmp_path / "runs/plan" != folders[1] and folders[:2] == folders[2:]
    assert "add --output-dir runs/plan." in sbatch.warnings
    assert value_of("--output-dir", tmp_path, sbatch(files[1], "--output-dir", "runs/plan")) == folders[0]


@pytest.mark.parametrize("words", [["plan.h5"], ["plan.h5", "--job-name", "a"], ["run.toml"]])
def test_planning_again_leaves_a_queued_job_as_it_was(sbatch, tmp_path, words):
    (tmp_path / "run.toml").write_text('plan = "plan.h5"')
    scripts = {}
    for seed in (1, 2):
        plan("--seed", str(seed))
        scripts[seed] = sbatch(*words)
    for seed, script in scripts.items():
        assert read_plan(value_of("--plan", tmp_path, script)).settings.seed == seed


MPICH, INTEL = "MPICH Version: 5.0.2", "Intel(R) MPI Library 2021.13 for Linux* OS"


@pytest.mark.parametrize(
    ("library", "wheel", "words", "plugin", "warning"),
    [
        (MPICH, "mpich", "--module openmpi/5", "pmi2", "pip uninstall mpich"),
        (MPICH, "mpich", "--module cray-mpich", "pmi2", "pip uninstall mpich"),
        (MPICH, "mpich", "--nodes 4", "pmi2", "4 nodes would talk through the mpich wheel"),
        (MPICH, None, "--nodes 4", "pmi2", None),
        (MPICH, None, "--module mpi/OpenMPI/5.0.3-GCC", "pmix", None),
        (None, None, "--module cray-mpich-abi", "cray_shasta", None),
        (MPICH, None, "--module mpich/4.2", "pmi2", None),
        (MPICH, "mpich", "--module compiler/13", "pmi2", None),
        (MPICH, None, "--module fftw/3-openmpi", "pmi2", None),
        (None, None, "--module impi", "pmi2", "I_MPI_PMI_LIBRARY"),
        (INTEL, None, "", "pmi2", "I_MPI_PMI_LIBRARY"),
    ],
)
def test_the_mpi_is_the_one_that_the_job_will_load(
    tmp_path, monkeypatch, capsys, library, wheel, words, plugin, warning
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("I_MPI_PMI_LIBRARY", raising=False)
    monkeypatch.setattr(site_mpi, "describe_library", lambda: library)
    monkeypatch.setattr(site_mpi.metadata, "distributions", lambda name: [name] * (name == wheel))
    assert main(["sbatch", *words.split()]) == 0
    script, printed = capsys.readouterr()
    assert f"srun --mpi={plugin} " in script
    assert warning in printed if warning else not printed


def test_only_intel_mpi_is_told_of_slurms_pmi_library():
    assert "I_MPI_PMI_LIBRARY" in srun_advice(INTEL) and srun_advice(MPICH) == "`srun --mpi=pmi2`"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--account", "a\nreboot"], "holds a line break"),
        (["--time", "soon"], "--time 'soon' is not a time"),
        (["--data", "none.txt"], "No file matches"),
        (["--model", "llama-2-7b", "--data", ROOT / "README.md"], "no weights"),
        (["--model", "llama-2-7b"], "nothing to train"),
        (["--option", "gpus-per-task=1"], "Use --gpus-per-node"),
        (["--option", "ntasks-per-node=2-4"], "Give one to --ranks-per-node"),
        (["--nodes", "4-2"], "a range such as 2-8"),
        (["--max-restarts", "-1"], "Give 0 or more"),
        (["--srun-option", "ntasks=4"], "is the script's to set"),
        (["--python", "'python"], "Mend its quotes"),
        (["--jobs", "2", "--option", "array=0-3"], "contradicts --jobs"),
        (["--jobs", "2", "--strategy", "async"], "--strategy does not go with --pool"),
        (["--jobs", "2", "--output-dir", "a"], "Name the folder with --pool"),
        (["--pool", "a", "--save-every", "0"], "--save-every does not go with --pool"),
        (["--option", "gres=gpu:2", "--gpus-per-node", "4"], "contradicts --gpus-per-node"),
        (["--device", "cuda"], "Add --gpus-per-node"),
        (["--tp", "2", "--gpus-per-node", "3"], "does not divide a node's 3 ranks"),
        (["--seq-len", "100000"], "--seq-len"),
        (["--data", ROOT / "pyproject.toml", "--text-column", "nope"], "the flags ask for 'nope'"),
        (["--gpu-type", "h100"], "Add --gpus-per-node"),
        (["--nodes", "0"], "Give 1 or more"),
        (["--stop-after", "5"], "Drop --stop-after"),
        (["none.toml"], "Cannot read"),
        (["--output", "."], "Name a new file"),
    ],
)
def test_what_would_fail_in_the_queue_fails_at_once(sbatch, words, message):
    assert message in sbatch(*words, status=2)


def test_the_mpi_option_is_found_without_starting_mpi(tmp_path):
    code = "from hpcopt.cli.main import *; main(['sbatch']); assert not {'mpi4py.MPI', 'cupy'} & set(sys.modules)"
    done = python(0, "-c", code, cwd=tmp_path)
    assert done.returncode == 0 and "srun --mpi=pmi" in done.stdout, done.stderr
    libraries = ("MPICH Version: 5.0.2", "Open MPI v5.0.11", "MPI VERSION    : CRAY MPICH version 8.1.28")
    assert list(map(srun_plugin, libraries)) == ["pmi2", "pmix", "cray_shasta"]


@pytest.mark.parametrize(
    ("name", "preset", "hardware"),
    [
        ("one-node", "qwen3-8b", "--gpu h100 --gpus-per-node 8"),
        ("multi-node", "qwen3-32b", "--gpu h100 --gpus-per-node 8 --nodes 4"),
        ("qlora", "qwen3-8b", "--gpu h100 --gpu-memory 24GB"),
        ("cpu", "smollm2-135m", "--ranks 8 --nodes 2 --host-memory 64GiB"),
    ],
)
def test_the_example_jobs_fit_and_start_their_run_files(tmp_path, capsys, name, preset, hardware):
    run_file = ROOT / "jobs" / f"{name}.toml"
    assert preset in PRESETS and preset in run_file.read_text().lower()
    assert main(["plan", "--config", str(run_file), "--model", preset, "--json", *hardware.split()]) == 0
    assert json.loads(capsys.readouterr().out)["fits"]
    status, words = run_script(tmp_path, f'cd "{ROOT}"; source jobs/{name}.sbatch')
    assert status == 0
    assert words[-6:] == ["--config", f"jobs/{name}.toml", "--output-dir", f"runs/{name}", "--resume", "auto"]
