"""`hpcopt sbatch`. It runs on login nodes, so it starts neither MPI nor CUDA."""

import argparse
import re
import shlex
import sys
from pathlib import Path

from hpcopt.cli.flags import add_settings, flag_adder, read_settings
from hpcopt.cluster.batch_script import NO_MEMORY, SlurmRequest, gpus_in, replaced_options
from hpcopt.cluster.submission import prepare_script
from hpcopt.config.groups.base import flag
from hpcopt.config.settings import OPTIONS
from hpcopt.config.units import read_seconds
from hpcopt.config.values import refuse_empty
from hpcopt.data.tokens.token_file import is_hdf5
from hpcopt.errors import EXIT_DONE, InputError
from hpcopt.plan.output.command import with_plan_file
from hpcopt.system.paths import naming_failure, user_path

_COUNTS = ("gpus_per_node", "ranks_per_node", "cpus_per_task")
_LEAST = dict.fromkeys((*_COUNTS, "jobs"), 1) | {"max_restarts": 0}
_PASSED_ON = ("account", "partition", "qos")
_OWN_FLAGS = {
    **{name.replace("_", "-"): name for name in (*_COUNTS, "nodes", "job_name", "time")},
    "ntasks-per-node": "ranks_per_node",
}
"""Options of sbatch on which the checks or the script's other lines rest."""
_SAID_OTHERWISE = {
    **dict.fromkeys(("ntasks", "tasks-per-node", "ntasks-per-gpu"), "--nodes and --ranks-per-node"),
    **dict.fromkeys(("gpus", "gpus-per-task", "gpus-per-socket"), "--gpus-per-node"),
    "cpus-per-gpu": "--cpus-per-task",
}
_SET_FOR_SRUN = {
    **_SAID_OTHERWISE,
    **{option: flag(name) for option, name in _OWN_FLAGS.items() if name in (*_COUNTS, "nodes")},
    "nodelist": "--option nodelist",
    "mpi": "--mpi",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    add("file FILE", "a plan or a run file; the same as --plan or --config", nargs="?")
    add("--output SCRIPT", "a new file for the script (default: print it)")
    add = flag_adder(parser.add_argument_group("Slurm (the allocation's default is the plan's)"))
    for name in _PASSED_ON:
        add(f"--{name} NAME", "passed on to sbatch")
    add("--time", "of each job, such as 4h or 1-00:00:00 (default: the partition's)")
    add("--job-name NAME", "names the log, and the run folder if none is given (default: FILE's)")
    add("--nodes N", "of the job; MIN-MAX takes what the queue gives")
    add("--jobs N", "write an array of N jobs that train one model as a pool", type=int)
    add(
        "--max-restarts N",
        "in one job, after a crash, a hang or a lost node (default: 3)",
        type=int,
        default=3,
    )
    add("--gpus-per-node N", "each runs one rank", type=int)
    add("--gpu-type NAME", "as the site names it, such as h100 (default: any)")
    add("--ranks-per-node --ntasks-per-node N", "on a CPU partition", type=int)
    add("--cpus-per-task N", "cores a rank (default: --threads; 4 beside a GPU)", type=int)
    add("--mem SIZE", "of each node, such as 200G; 0 is all, and none leaves it to the site")
    add("--module --modules NAME", "to load in the job", action="extend", nargs="+", default=[])
    add("--mpi TYPE", "for srun --mpi= (default: what the MPI in use needs)")
    add("--option NAME[=VALUE]", "any other option of sbatch", action="append", default=[])
    add("--srun-option NAME[=VALUE]", "a further option of srun", action="append", default=[])
    add("--prologue LINE", "of shell, which the job runs before it trains", action="append", default=[])
    add(
        "--python COMMAND",
        "starts each rank, such as 'apptainer exec --nv my.sif python' (default: this one)",
    )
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


def _take_as_flag(args: argparse.Namespace, name: str, text: str, option: str) -> None:
    if name in _COUNTS and not re.fullmatch(r"[0-9]{1,9}", text):
        hint = ", and the GPUs' kind to --gpu-type" if name == "gpus_per_node" else ""
        raise InputError(f"--option {option} holds no plain count.", f"Give one to {flag(name)}{hint}.")
    value = int(text) if name in _COUNTS else text
    if getattr(args, name) not in (None, value):
        raise InputError(f"--option {option} contradicts {flag(name)}.", "Drop one of them.")
    setattr(args, name, value)


def _split_option(option: str, own_flag: str, program: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(?:--)?([a-z][a-z-]*)(?:=(.+))?", option, re.DOTALL)
    if match is None:
        raise InputError(f"{own_flag} {option!r} is no option of {program}. Write it like constraint=a100.")
    return match[1], match[2]


def _srun_option(option: str) -> str:
    name, value = _split_option(option, "--srun-option", "srun")
    if name in _SET_FOR_SRUN:
        raise InputError(f"--srun-option {option} is the script's to set.", f"Use {_SET_FOR_SRUN[name]}.")
    return f"--{name}={value}" if value else f"--{name}"


def _node_range(text: str | None) -> tuple[int | None, int | None]:
    if text is None:
        return None, None
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if not (match and 1 <= int(match[1]) <= int(match[2] or match[1])):
        raise InputError(f"--nodes is {text}.", "Give 1 or more, or a range such as 2-8.")
    return int(match[1]), int(match[2] or match[1])


def _python(command: str | None) -> list[str]:
    try:
        return shlex.split(command or "") or [sys.executable]
    except ValueError as error:
        raise InputError(
            f"--python {command!r} cannot be split into words: {error}.", "Mend its quotes."
        ) from None


def _take_options(args: argparse.Namespace) -> list[tuple[str, str | None]]:
    """Returns those that are only passed on."""
    options = [(name, getattr(args, name)) for name in _PASSED_ON if getattr(args, name)]
    for option in args.option:
        name, value = _split_option(option, "--option", "sbatch")
        if name == "array" and args.jobs:
            raise InputError(f"--option {option} contradicts --jobs.", "Drop one of them.")
        if name in _SAID_OTHERWISE:
            raise InputError(
                f"--option {option} would size the job differently from the rest of the script.",
                f"Use {_SAID_OTHERWISE[name]}.",
            )
        if name == "gres" and (gpus := gpus_in(value or "")):
            if args.gpu_type:
                raise InputError(f"--option {option} replaces --gpu-type.", "Name the type there alone.")
            _take_as_flag(args, "gpus_per_node", str(gpus), option)
        if name in _OWN_FLAGS:
            _take_as_flag(args, _OWN_FLAGS[name], value or "", option)
        else:
            options.append((name, value))
    if args.mem not in (None, NO_MEMORY) and "mem" in replaced_options(options):
        _note(f"--mem {args.mem} is left out, since an --option gives the memory.")
    return options


def _request(args: argparse.Namespace) -> SlurmRequest:
    options = _take_options(args)
    for name, value in vars(args).items():
        refuse_empty(name, value)
        if name in _LEAST and value is not None and value < _LEAST[name]:
            raise InputError(f"{flag(name)} is {value}. Give {_LEAST[name]} or more.")
    fewest, most = _node_range(args.nodes)
    time = f"{args.time}m" if args.time and args.time.isdigit() else args.time  # Slurm reads minutes.
    return SlurmRequest(
        **{name: getattr(args, name) for name in (*_LEAST, "job_name", "gpu_type", "mpi", "prologue")},
        nodes=fewest,
        most_nodes=most,
        memory=args.mem,
        seconds=read_seconds(time, "--time") if time else None,
        modules=args.module,
        options=options,
        srun_options=[_srun_option(option) for option in args.srun_option],
        python=_python(args.python),
        run_file=args.config,
        flags=[name for name in OPTIONS if name in vars(args)],
    )


def run(args: argparse.Namespace) -> int:
    _take_file(args)
    settings = with_plan_file(read_settings(args, unexpanded=["offload_dir"]))
    script = prepare_script(_request(args), settings, lambda text: _note(f"warning: {text}"))
    if args.output:
        path = user_path(args.output)
        with naming_failure(f"Cannot write --output {path}", "Name a new file."):
            path.touch(exist_ok=False)
            path.write_text(script, encoding="utf-8", errors="surrogateescape")
        _note(f"Submit it with: sbatch {shlex.quote(str(path))}")
    else:
        print(script, end="", flush=True)
    return EXIT_DONE
