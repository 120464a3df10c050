"""`hpcopt sbatch`. It runs on login nodes, so it starts neither MPI nor CUDA."""

import argparse
import math
import os
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from hpcopt.cli.flags import add_settings, read_settings
from hpcopt.cluster.batch_script import Allocation, BatchJob, render
from hpcopt.comm.mpi import describe_library, srun_plugin
from hpcopt.config.durations import read_seconds
from hpcopt.config.settings import OPTIONS, TINY, Settings, flag
from hpcopt.data.columns import Columns
from hpcopt.data.examples import Tally
from hpcopt.data.reader import Reader
from hpcopt.data.sources import find_files
from hpcopt.data.token_file import is_hdf5
from hpcopt.errors import EXIT_DONE, InputError
from hpcopt.layout.defaults import make_job
from hpcopt.layout.rules import check_settings
from hpcopt.plan.command import flag_words, with_plan
from hpcopt.store.hf.source import find_model
from hpcopt.store.plan_file import StoredPlan, read_plan
from hpcopt.store.run_folder import holds_run
from hpcopt.training.resume import check_times
from hpcopt.training.session import tokenizer_for

_COUNTS = ("nodes", "gpus_per_node", "ranks_per_node", "cpus_per_task")
_PASSED_ON = ("account", "partition", "qos")
_CPUS_BESIDE_A_GPU = 4
_MEMORY_MARGIN = 1.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="a plan or a run file; the same as --plan or --config"
    )
    parser.add_argument("--output", metavar="SCRIPT", help="a new file for the script (default: print it)")
    add = parser.add_argument_group("Slurm (the allocation's default is the plan's)").add_argument
    for name in _PASSED_ON:
        add(flag(name), metavar="NAME")
    add("--time", help="of each job, such as 4h or 1-00:00:00 (default: the partition's)")
    add(
        "--job-name",
        metavar="NAME",
        help="names the log, and the run folder if none is given (default: FILE's)",
    )
    add("--nodes", type=int, metavar="N")
    add("--gpus-per-node", type=int, metavar="N", help="each runs one rank")
    add("--ranks-per-node", "--ntasks-per-node", type=int, metavar="N", help="on a CPU partition")
    add("--cpus-per-task", type=int, metavar="N", help="(default: --threads; 4 beside a GPU)")
    add("--mem", metavar="SIZE", help="of each node, such as 200G; 0 is all")
    add(
        "--module",
        "--modules",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="to load in the job",
    )
    add("--mpi", metavar="TYPE", help="for srun --mpi= (default: what the MPI in use needs)")
    add("--option", action="append", default=[], metavar="NAME[=VALUE]", help="any other option of sbatch")
    add_settings(parser)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _take_file(args: argparse.Namespace) -> None:
    if args.file is None:
        return
    name = "plan" if is_hdf5(Path(args.file)) or args.file.endswith(".h5") else "config"
    if getattr(args, name, None):
        raise InputError(f"{args.file} and --{name} both name the {name} file. Drop one of them.")
    setattr(args, name, args.file)


def _check_flags(args: argparse.Namespace, settings: Settings) -> None:
    for name, value in vars(args).items():
        if value == "" or (isinstance(value, list) and "" in value):
            raise InputError(
                f"{flag(name)} is empty; is a shell variable unset? Give it a value, or drop it."
            )
        if name in _COUNTS and value is not None and value < 1:
            raise InputError(f"{flag(name)} is {value}. Give 1 or more.")
    check_settings(settings)
    check_times(settings)
    if settings.resume not in (None, "auto") or settings.stop_after:
        raise InputError(
            "A batch script goes on from the newest checkpoint in --output-dir until the run ends. "
            f"Drop {'--stop-after' if settings.stop_after else '--resume'}."
        )


def _allocation(args: argparse.Namespace, settings: Settings, plan: StoredPlan | None) -> Allocation:
    planned = plan.hardware if plan else {}
    gpus = args.gpus_per_node or planned.get("gpus_per_node", 0)
    if settings.device == "cuda" and not gpus:
        raise InputError("--device cuda needs GPUs. Add --gpus-per-node.")
    if settings.device == "cpu" and gpus:
        raise InputError(
            "The run is set to --device cpu, and would leave its GPUs idle. Change one or the other."
        )
    nodes = args.nodes or planned.get("nodes", 1)
    replica = settings.tp * settings.pp
    each = (
        args.ranks_per_node
        or args.gpus_per_node
        or planned.get("ranks_per_node")
        or max(settings.tp, replica // nodes)
    )
    if each % settings.tp:
        raise InputError(f"--tp {settings.tp} does not divide a node's {each} ranks. Change one of them.")
    memory = args.mem
    if not memory and plan and each == planned["ranks_per_node"] and "node_host_bytes" in plan.figures:
        wanted = _MEMORY_MARGIN * plan.figures["node_host_bytes"] / settings.target_utilization
        memory = f"{math.ceil(min(wanted, planned['host_bytes'] or wanted) / 2**20)}M"
    threads = plan.settings.threads if plan and "threads" not in settings.given else settings.threads
    return Allocation(
        nodes, each, gpus, args.cpus_per_task or (_CPUS_BESIDE_A_GPU if gpus else threads), memory
    )


def _fetch_and_check(settings: Settings, allocation: Allocation) -> None:
    """What would fail in the job's first second fails now, and not after hours in the queue."""
    source = find_model(settings.model)
    # Which device the job finds changes no refusal.
    make_job(source.spec, replace(settings, device="cpu"), allocation.nodes * allocation.ranks_per_node)
    for names in (settings.data, settings.eval_data):
        files = [file for file in find_files(names, Tally())[:1] if not is_hdf5(file)]
        next(iter(Reader(files, Columns(settings), Tally())), None)
    if not settings.from_scratch and source.name != TINY:
        find_model(settings.model, weights=True).weight_files()
    tokenizer_for(source, settings)
    if not settings.data and source.name != TINY:
        _note("warning: no --data is given, so the job will train on the built-in text.")
    if not any(settings.save_interval):
        _note(
            "warning: with --save-every 0, a job that meets its time limit keeps nothing and is not requeued."
        )


def _mpi_plugin() -> str:
    library = describe_library()
    if library is None:
        raise InputError(
            "No MPI library loads here, so the right `srun --mpi=` is not known. "
            "Load the job's MPI module first, or give --mpi pmi2 (MPICH) or --mpi pmix (Open MPI)."
        )
    return srun_plugin(library)


def _options(args: argparse.Namespace) -> list[tuple[str, str | None]]:
    options = [(name, getattr(args, name)) for name in _PASSED_ON if getattr(args, name)]
    for option in args.option:
        match = re.fullmatch(r"(?:--)?([a-z][a-z-]*)(?:=(.+))?", option, re.DOTALL)
        if match is None:
            raise InputError(f"--option {option!r} is no option of sbatch. Write it like constraint=a100.")
        options.append((match[1], match[2]))
    return options


def _batch_job(args: argparse.Namespace, settings: Settings, allocation: Allocation) -> BatchJob:
    origin = args.config or settings.plan
    name = re.sub(
        r"[^\w.+-]", "-", args.job_name or (Path(origin).stem if origin else Path(settings.model).name)
    )
    folder = Path(settings.output_dir).expanduser() if "output_dir" in settings.given else Path("runs", name)
    flags = (name for name in OPTIONS if name in vars(args) and name not in ("output_dir", "resume"))
    config = ["--config", str(Path(args.config).absolute())] if args.config else []
    caches = {name: os.environ[name] for name in ("HF_HOME", "HF_HUB_CACHE") if name in os.environ}
    return BatchJob(
        name=name,
        allocation=allocation,
        seconds=args.time and read_seconds(args.time + "m" * args.time.isdigit(), "--time"),
        options=_options(args),
        modules=args.module,
        environment=caches | {"HF_HUB_OFFLINE": "1"},
        mpi=args.mpi or _mpi_plugin(),
        working_folder=Path.cwd(),
        run_folder=folder.absolute(),
        command=[sys.executable, "-m", "hpcopt", "train", *config, *flag_words(settings, flags)],
    )


def _write(path: Path, script: str) -> None:
    try:
        with path.open("x", encoding="utf-8", errors="surrogateescape") as file:
            file.write(script)
    except OSError as error:
        raise InputError(f"Cannot write --output {path}: {error.strerror}. Name a new file.") from None
    _note(f"Submit it with: sbatch {shlex.quote(str(path))}")


def run(args: argparse.Namespace) -> int:
    _take_file(args)
    settings = with_plan(read_settings(args, unexpanded=["offload_dir"]))
    _check_flags(args, settings)
    plan = read_plan(Path(settings.plan).expanduser()) if settings.plan else None
    job = _batch_job(args, settings, _allocation(args, settings, plan))
    script = render(job)
    _fetch_and_check(settings, job.allocation)
    if holds_run(job.run_folder):
        _note(f"warning: {job.run_folder} holds a run, and the job will go on with it.")
    if args.output:
        _write(Path(args.output).expanduser(), script)
    else:
        print(script, end="", flush=True)
    return EXIT_DONE
