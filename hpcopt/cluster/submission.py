"""Turns a run's settings and a request to Slurm into a batch job."""

import math
import re
from pathlib import Path

from hpcopt.cluster.batch_script import Allocation, SlurmRequest, render_script
from hpcopt.cluster.preflight import check_kind, check_resumes, fetch_and_check
from hpcopt.cluster.run_names import RUNS, Identity, digest
from hpcopt.cluster.site_mpi import choose_plugin
from hpcopt.config.option import Origin, Resume
from hpcopt.config.rules import check_pool, check_settings
from hpcopt.config.settings import OPTIONS, Settings
from hpcopt.errors import InputError
from hpcopt.plan.output.command import flag_words
from hpcopt.store.plan_file import StoredPlan, read_plan
from hpcopt.store.run_folder import holds_run
from hpcopt.store.start import for_new_run
from hpcopt.system.console import Warn
from hpcopt.system.paths import user_path
from hpcopt.system.publish import publish_bytes, reporting_failure

_CPUS_BESIDE_A_GPU = 4
# The plan's host memory is a prediction, and Slurm kills a job that passes --mem. The spare bytes are for
# what it does not count: tokenising, the libraries' buffers for the network, and a checkpoint's unwritten pages.
_MEMORY_MARGIN = 1.2
_SPARE_BYTES_A_RANK = {"cpu": 1 << 30, "cuda": 8 << 30}
_PLAN_COPIES = RUNS / ".plans"
_MAY_CHANGE = (Resume.LENGTH, Resume.LAYOUT, Resume.CARRY)


def _memory(plan: StoredPlan, settings: Settings) -> str:
    """Slurm refuses a request for a node's nominal memory, so all of it is asked for as 0."""
    spare = _SPARE_BYTES_A_RANK["cuda" if plan.hardware["gpus_per_node"] else "cpu"]
    wanted = _MEMORY_MARGIN * plan.figures["node_host_bytes"] / settings.target_utilization
    wanted += spare * plan.hardware["ranks_per_node"]
    return (
        "0" if wanted > 0.9 * (plan.hardware["host_bytes"] or math.inf) else f"{math.ceil(wanted / 2**20)}M"
    )


def _allocation(request: SlurmRequest, settings: Settings, plan: StoredPlan | None) -> Allocation:
    planned = plan.hardware if plan else {}
    gpus = request.gpus_per_node or planned.get("gpus_per_node", 0)
    if not gpus and (settings.device == "cuda" or request.gpu_type):
        raise InputError(
            f"{'--gpu-type' if request.gpu_type else '--device cuda'} needs GPUs.", "Add --gpus-per-node."
        )
    if settings.device == "cpu" and gpus:
        raise InputError(
            "The run is set to --device cpu, and would leave its GPUs idle.", "Change one or the other."
        )
    nodes = request.nodes or planned.get("nodes", 1)
    each = (
        request.ranks_per_node
        or request.gpus_per_node
        or planned.get("ranks_per_node")
        or max(settings.tp, settings.tp * settings.cp * settings.pp * settings.ep // nodes)
    )
    if each % settings.tp:
        raise InputError(f"--tp {settings.tp} does not divide a node's {each} ranks.", "Change one of them.")
    memory = request.memory
    if not memory and plan and each == planned["ranks_per_node"] and "node_host_bytes" in plan.figures:
        memory = _memory(plan, settings)
    threads = plan.settings.threads if plan and "threads" not in settings.given else settings.threads
    cpus = request.cpus_per_task or (_CPUS_BESIDE_A_GPU if gpus else threads)
    together = settings.tp * settings.cp * settings.pp
    together *= math.lcm(settings.ep, 1 if settings.sync_group == "node" else settings.group_size)
    multiple = math.lcm(together, each) // each
    most = max(nodes, (request.most_nodes or nodes) // multiple * multiple)
    return Allocation(nodes, most, multiple, each, gpus, cpus, memory)


def _warn_of_any_gpu(request: SlurmRequest, plan: StoredPlan | None, warn: Warn) -> None:
    """Each site has its own names for its GPUs, so the plan's cannot be used."""
    chosen = request.gpu_type or {"constraint", "gres", "partition"} & dict(request.options).keys()
    if plan and plan.hardware["gpu"] and not chosen:
        warn(
            f"the plan is for the {plan.hardware['gpu']}, but the job takes any GPU. Add --gpu-type with "
            "the site's name for it, which `sinfo --format=%G` lists, or a --partition that has no other."
        )


def _digest(plan: StoredPlan) -> str:
    """Planning the same again gives the same, whatever was free on the login node."""
    return digest([plan.settings.to_json(), plan.config, plan.grid.size])


def _identity(request: SlurmRequest, settings: Settings, plan: StoredPlan | None) -> Identity:
    """A run file counts by its place, since the job reads it later. A run with a name may be planned again."""
    run_file = request.run_file and str(Path(request.run_file).resolve())
    planned = plan and _digest(plan)
    fixed = [run_file, None if request.job_name or run_file else planned]
    may_change = set(_MAY_CHANGE)
    if request.jobs:  # A pool shares no folder with a plain run, and keeps its length.
        fixed.append("pool")
        may_change.remove(Resume.LENGTH)
    of_run = {name for name in request.flags if name != "plan" and OPTIONS[name].resume is not Resume.JOB}
    shaping = {name for name in of_run if OPTIONS[name].resume not in may_change}
    shape = digest([settings.values(shaping), fixed])
    return Identity(shape, digest([settings.values(of_run), fixed, planned]))


def _as_pool(settings: Settings, folder: Path) -> Settings:
    """For --jobs, whose user may never have heard of --pool."""
    pooled = settings.layered(Origin.FLAG, {"pool": str(folder)})
    try:
        check_pool(pooled)
    except InputError as error:
        remedy = "Name the folder with --pool." if "output_dir" in settings.given else error.remedy
        raise InputError(f"--jobs trains with --pool. {error.cause}", remedy) from None
    return pooled


def _describe_folder(folder: Path, usual: Path, is_pool: bool, is_indexed: bool, warn: Warn) -> None:
    if folder != usual:
        share = f"{'--pool' if is_pool else '--output-dir'} {usual}"
        warn(f"{usual} is another script's, so this job uses {folder}. To share it, add {share}.")
    if is_indexed:
        warn(f"each element of the array trains a run of its own, in {folder}-INDEX, with the same flags.")
    elif holds_run(folder):
        warn(f"{folder.absolute()} holds a run, and the job will go on with it.")


def _copy_plan(plan: Path, copy: Path) -> None:
    """One that is there may be a queued job's, and is left alone."""
    if not copy.exists():
        with reporting_failure(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
            publish_bytes(copy, plan.read_bytes())


def _command(request: SlurmRequest, settings: Settings, plan_copy: Path | None) -> list[str]:
    files = {"--config": request.run_file, "--plan": plan_copy}
    words = [word for flag, path in files.items() if path for word in (flag, str(Path(path).absolute()))]
    flags = (name for name in request.flags if name not in ("output_dir", "pool", "resume", "plan"))
    return [*request.python, "-P", "-m", "hpcopt", "train", *words, *flag_words(settings, flags)]


def _resolved(settings: Settings) -> Settings:
    resolved = for_new_run(settings)
    check_settings(resolved)
    if resolved.resume not in (None, "auto") or resolved.stop_after:
        raise InputError(
            "A batch script goes on from the newest checkpoint in --output-dir until the run ends.",
            f"Drop {'--stop-after' if resolved.stop_after else '--resume'}.",
        )
    return resolved


def prepare_script(request: SlurmRequest, settings: Settings, warn: Warn) -> str:
    """The job gets a copy of the plan, so that planning again does not change it while it waits."""
    plan_file = user_path(settings.plan) if settings.plan else None
    plan = read_plan(plan_file) if plan_file else None
    origin = request.run_file or settings.plan
    name = re.sub(
        r"[^\w.+-]", "-", request.job_name or (Path(origin).stem if origin else Path(settings.model).name)
    )
    chosen = settings.pool or (settings.output_dir if "output_dir" in settings.given else None)
    identity = _identity(request, settings, plan)
    usual = user_path(chosen) if chosen else RUNS / name
    folder = usual if chosen else identity.folder(name)
    if request.jobs and not settings.pool:
        settings = _as_pool(settings, folder)
    resolved = _resolved(settings)
    copy = _PLAN_COPIES / f"{name}-{_digest(plan)}.h5" if plan else None
    allocation = _allocation(request, settings, plan)
    mpi = choose_plugin(request.mpi, request.modules, allocation.most_nodes, warn)
    is_pool = bool(settings.pool)
    place = ["--pool"] * is_pool + [str(folder.absolute())]
    script = render_script(name, request, allocation, mpi, place, _command(request, settings, copy))
    is_indexed = "array" in dict(request.options) and not is_pool
    goes_on = holds_run(folder) and not is_indexed
    if goes_on:
        check_kind(folder, is_pool)
        check_resumes(settings, folder, allocation.ranks)
    fetch_and_check(resolved, allocation, not goes_on, warn)
    _warn_of_any_gpu(request, plan, warn)
    _describe_folder(folder, usual, is_pool, is_indexed, warn)
    if not chosen:
        identity.claim(folder)
    if plan_file and copy:
        _copy_plan(plan_file, copy)
    return script
