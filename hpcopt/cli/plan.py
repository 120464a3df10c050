"""`hpcopt plan`. It runs on login nodes, so it starts neither MPI nor CUDA."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from hpcopt.backend.cpu.cache import is_empty
from hpcopt.cli.flags import add_settings, flag_adder, read_settings
from hpcopt.cli.plan_hardware import add_hardware, given_rates, hardware_warnings, read_hardware, with_device
from hpcopt.cli.plan_length import length_from_tokens, open_parent, planned_steps, token_file
from hpcopt.config.groups.model import TINY
from hpcopt.config.layers import BATCH_SHAPE
from hpcopt.config.option import Origin
from hpcopt.config.recipes import left_to_data
from hpcopt.config.rules import check_pool, check_settings, check_values
from hpcopt.config.settings import Settings
from hpcopt.config.units import read_count, read_rate
from hpcopt.data.batches.corpus import opens_quickly
from hpcopt.errors import EXIT_DONE, InputError
from hpcopt.families import multimodal
from hpcopt.families.hf_config import read_spec
from hpcopt.families.presets import typical_config
from hpcopt.plan.cost.pool import pool_traffic
from hpcopt.plan.cost.saves import quota_warning
from hpcopt.plan.hardware.calibration import calibrated, doubts
from hpcopt.plan.hardware.rates import GIVEN, default_rates, network
from hpcopt.plan.output.command import command_line, with_absolute_paths, with_plan_file
from hpcopt.plan.output.text import describe_plan
from hpcopt.plan.search.answer import answer, compare_methods, run_totals
from hpcopt.plan.search.request import PlanRequest
from hpcopt.store.bench_file import read_benchmark
from hpcopt.store.hf.quantised import CONFIG_KEY
from hpcopt.store.hf.source import ModelSource
from hpcopt.store.plan_file import read_plan, write_plan
from hpcopt.store.run_folder import PLAN, holds_run
from hpcopt.store.start import Start, find_start, for_new_run
from hpcopt.store.teacher import with_teacher
from hpcopt.system.console import Display
from hpcopt.training.setup.branch import sizes_for

_PLACEHOLDER = "MODEL"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser.add_argument_group("plan"))
    add("--parameters COUNT", "in place of --model: estimate from a size, such as 7B")
    add("--tokens COUNT", "the tokens of the whole run, such as 2B; sets --max-steps")
    add(
        "--jobs N",
        "with --pool: how many such jobs work at once, for the folder's traffic (default: 1)",
        type=int,
    )
    add("--compare", "show full fine-tuning, LoRA and QLoRA side by side", action="store_true")
    add("--verbose", "also show other layouts, the stages, savings, traffic and rates", action="store_true")
    add("--json", "print the figures as JSON", action="store_true")
    add("--output FILE", "write the plan, for `train --plan` and `hpcopt sbatch`")
    add_hardware(parser)
    add_settings(parser)


def _find_start(args: argparse.Namespace, settings: Settings) -> Start:
    if args.parameters is None:
        return find_start(settings)
    if "model" in settings.given:
        raise InputError(
            "--parameters would be ignored beside --model, whose shape is exact. Drop one of them."
        )
    config = typical_config(read_count(args.parameters, "--parameters"))
    return Start(ModelSource(_PLACEHOLDER, config, read_spec(config, "--parameters"), None), settings)


def _question(
    args: argparse.Namespace, settings: Settings, source: ModelSource
) -> tuple[PlanRequest, list[str]]:
    """Returns warnings too."""
    measured = None if args.calibration is None else read_benchmark(Path(args.calibration))
    hardware = read_hardware(args, settings, measured.machine if measured else None)
    warnings = list(hardware_warnings(args, settings, hardware))
    settings = with_device(settings.restating(model=source.name), hardware)
    rates = default_rates(hardware, settings)
    if measured:
        rates = calibrated(rates, measured, hardware, settings, given_rates(args))
    if args.network is not None:
        rates = rates.changed(GIVEN, between=network(read_rate(args.network, "--network")))
    if measured:
        warnings += doubts(measured, rates, hardware, settings)
    return PlanRequest(source.spec, settings, hardware, rates, settings.target_utilization), warnings


def _is_counted(settings: Settings) -> bool:
    path, has_eval = token_file(settings.data), bool(settings.eval_data)
    if path is None or (has_eval and token_file(settings.eval_data) is None):
        return False
    return opens_quickly(settings, path)


def _sized(question: PlanRequest) -> PlanRequest:
    """With the defaults that suit the data, where it can be counted without tokenising it."""
    settings = question.settings
    if not _is_counted(settings):
        return question
    with open_parent(settings) as parent:
        sizes = sizes_for(question.job(), parent, Path(settings.data[0]), token_file(settings.eval_data))
    return replace(question, settings=settings.layered(Origin.RECIPE, sizes))


def _lacking(source: ModelSource, settings: Settings) -> Iterator[str]:
    """What the command needs before it can run."""
    if source.name == TINY:
        return
    weights = "--model a folder or hub id with weights, or add --from-scratch"
    if source.name == _PLACEHOLDER:
        yield f"Give {weights}; then plan again, for exact figures."
    elif source.folder is None and not settings.from_scratch:
        yield f"{source.name} is only a config, without weights. To run it, give {weights}."
    if multimodal.MARK in source.config:
        yield f"{source.name} is multimodal: {multimodal.NOTE}."
    if source.config.get(CONFIG_KEY) and not settings.from_scratch:
        yield f"{source.name} is stored quantised; the plan is for its weights once they are widened."
    if not settings.data:
        yield "The command names no data; add --data."


def _assumed(start: Start, settings: Settings) -> Iterator[str]:
    if settings.device == "cpu" and is_empty():
        yield "The first run on a machine also compiles the kernels, which takes about a minute."
    if start.chosen.guessed and settings.token_rows:
        yield "The weights are not here, so --train-tokens auto is counted as all of the template's markers."
    if settings.data and left_to_data(settings) & BATCH_SHAPE and not _is_counted(settings):
        yield "`train` fits the batch and --seq-len to the data. Plan with a file from `hpcopt prepare` to see how."


def _check_output(path: Path) -> None:
    if not path.absolute().parent.is_dir():
        raise InputError(
            f"Cannot write --output {path}: its folder does not exist. Make it, or name another."
        )
    if path.name == PLAN and holds_run(path.parent):
        raise InputError(f"--output {path} is the plan of the run in that folder. Name another file.")
    if path.exists():
        try:
            read_plan(path)
        except InputError:
            raise InputError(
                f"--output {path} exists and is no plan, so it is left alone. Name another file."
            ) from None


def run(args: argparse.Namespace) -> int:
    settings = for_new_run(with_plan_file(read_settings(args)))
    if args.compare:
        settings = settings.layered(Origin.DEFAULT, {"method": "auto"})
    check_pool(settings)
    check_settings(settings)
    if args.jobs is not None and not (settings.pool and 0 < args.jobs < 1 << 20):
        raise InputError(f"--jobs {args.jobs} counts the jobs of a pool.", "Give 1 or more, and --pool DIR.")
    tokens = None if args.tokens is None else read_count(args.tokens, "--tokens")
    if args.output is not None:
        _check_output(Path(args.output))
    start = _find_start(args, settings)
    source, settings = start.source, with_teacher(start.settings, start.source)
    question, warnings = _question(args, settings, source)
    if tokens:
        question = replace(question, settings=length_from_tokens(question.settings))
    if not tokens or "epochs" in question.settings.given:
        question = _sized(question)
    job, figures = answer(question)
    figures |= {"estimate": args.parameters is not None, "warnings": warnings}
    figures |= run_totals(job, figures, steps := planned_steps(job, tokens))
    if tokens and steps and figures["fits"]:
        # These steps come to --tokens only with this batch.
        length = {"max_steps": steps.stop, "global_batch_size": job.settings.global_batch_size}
        job = replace(job, settings=job.settings.layered(Origin.FLAG, length))
        check_values(job.settings)
        figures["command"] = command_line(job, question.hardware)
    if figures["fits"]:
        quota = quota_warning(settings, figures["kept_checkpoints"] or 0, figures["checkpoint_bytes"])
        figures["advice"] += filter(
            None, [quota, *_lacking(source, settings), *_assumed(start, job.settings)]
        )
        if settings.pool:
            jobs, nodes = args.jobs or 1, len(question.hardware.nodes)
            figures["pool"] = asdict(pool_traffic(job, jobs, nodes, figures["step_s"], figures["steps"]))
    if args.compare:
        figures["methods"] = compare_methods(question)
    if figures["fits"] and args.output is not None:
        stored = replace(job, settings=with_absolute_paths(job.settings))
        write_plan(Path(args.output), stored, source.config, figures=figures)
    print(json.dumps(figures, indent=2) if args.json else describe_plan(figures, args.verbose), flush=True)
    for warning in warnings if figures["fits"] else ():
        Display(loud=True).warn(warning)
    if not figures["fits"]:
        raise InputError(figures["reason"] + (" No plan file was written." if args.output else ""))
    return EXIT_DONE
