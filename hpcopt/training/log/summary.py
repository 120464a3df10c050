"""summary.json, and the last lines that a run prints."""

import platform
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any, get_args

import h5py

from hpcopt import __version__
from hpcopt.comm.mpi import library_version
from hpcopt.config.settings import Settings
from hpcopt.engine.engine import Engine
from hpcopt.layout.buffers import Category, format_bytes
from hpcopt.plan.cost.memory import Footprint, savings
from hpcopt.plan.output.text import describe_savings
from hpcopt.strategy.advice import describe_totals, warnings_about
from hpcopt.system.console import Warn, format_loss, format_seconds
from hpcopt.training.ending import Ending
from hpcopt.training.log.metrics import Totals, held_out_figures
from hpcopt.training.saving.best import Evaluation
from hpcopt.training.setup.session import Session


def versions() -> dict[str, str]:
    return {
        "hpcopt": __version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("numpy", "numba", "mpi4py", "h5py")},
        "hdf5": h5py.version.hdf5_version,
        "mpi": library_version(),
    }


def _rank_report(engine: Engine) -> dict[str, Any]:
    """Where this rank's memory went."""
    memory, layers = engine.memory, engine.part.table.layers
    by_category: Counter[str] = Counter()
    away = 0
    for name, buffer in memory.buffers.items():
        size = memory.arrays[name].nbytes if name in memory.arrays else buffer.nbytes
        if buffer.place == "device" or (buffer.place == "mpi" and engine.backend.on_host):
            by_category[buffer.category] += size
        else:
            away += size
    planned = Footprint.of(engine.part, list(memory.buffers.values()))
    return {
        "peak_bytes": engine.backend.peak_bytes(),
        # A GPU's peak leaves out what CUDA and its libraries hold.
        "planned_bytes": planned.buffer_bytes if planned.on_gpu else planned.peak_bytes,
        "buffer_bytes": planned.buffer_bytes,
        "layers": [min(layers), max(layers) + 1],
        "bytes": {category: by_category[category] for category in get_args(Category)},
        "off_device_bytes": away,
        # A warm start loads the kernels without the compiler.
        "compiled_kernels": engine.backend.on_host and "numba" in sys.modules,
    }


def summarise(
    session: Session, ending: Ending, step: int, stopped_early: bool, totals: Totals, best: Evaluation | None
) -> dict[str, Any]:
    """Collective; every rank gets the same."""
    engine, job, world = session.engine, session.job, session.engine.ranks.world
    ranks = world.allgather({"host": platform.node(), **asdict(engine.part.position), **_rank_report(engine)})
    strategy, fallbacks = engine.strategy.totals(), world.allgather(engine.backend.fallbacks)

    def assemble() -> dict[str, Any]:
        return {
            "status": ending.status,
            **({"error": str(ending.error)} if ending.error else {}),
            "steps": step,
            "stopped_early": stopped_early,
            **asdict(totals),
            "best_step": best.step if best else None,
            "best_eval_loss": best.loss if best else None,
            "best_eval_reward": best.reward if best else None,
            "tokens_per_s": totals.tokens / totals.seconds if totals.seconds else 0.0,
            "parameters": job.spec.parameters,
            "trainable_parameters": job.whole_table.trained_parameters,
            "layout": asdict(job.grid),
            "ranks": ranks,
            "saved_bytes": savings(job),
            "strategy": strategy,
            "device": engine.backend.description,
            "providers": engine.backend.providers,
            "transport": engine.transports.description,
            "transports": engine.transports.carriers,
            "fallbacks": list(dict.fromkeys(text for theirs in fallbacks for text in theirs)),
            "settings": job.settings.to_json(),
            "versions": versions(),
        }

    return world.once(assemble)


def _describe_memory(ranks: Sequence[Mapping[str, Any]], saved: Mapping[str, int]) -> Iterator[str]:
    stages: dict[tuple[int, int], list[Mapping[str, Any]]] = {}
    for rank in ranks:
        stages.setdefault(tuple(rank["layers"]), []).append(rank)
    for (first, stop), members in stages.items():
        fullest = max(members, key=lambda rank: rank["peak_bytes"])
        least = format_bytes(min(rank["peak_bytes"] for rank in members))
        peak = " to ".join(dict.fromkeys([least, format_bytes(fullest["peak_bytes"])]))
        stage = f", stage with layers {first}-{stop - 1}" if len(stages) > 1 else ""
        yield f"Peak memory per rank{stage}: {peak} (planned: {format_bytes(fullest['planned_bytes'])})"
        sizes = {**fullest["bytes"], "off the device": fullest["off_device_bytes"]}
        yield "  " + ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size)
    if any(rank["compiled_kernels"] for rank in ranks):
        yield "  The peak includes compiling the kernels, which later runs find in the cache"
    yield from describe_savings(saved)


def describe_summary(summary: Mapping[str, Any], seconds: float, start: Totals, warn: Warn) -> Iterator[str]:
    """The time and the speed are this job's, which took `seconds` in all and began with the totals `start`."""
    yield from describe_totals(summary["strategy"])
    for text in (*warnings_about(summary["strategy"]), *summary["fallbacks"]):
        warn(text)
    if summary["settings"]["device"] != "cpu" and summary["transports"]:
        yield "Transports: " + "; ".join(f"{what} over {how}" for what, how in summary["transports"].items())
    yield from _describe_memory(summary["ranks"], summary["saved_bytes"])
    if summary["sent_bytes"]:
        between = "sync groups" if summary["settings"]["sync_group"] != "1" else "replicas"
        yield f"Sent between {between}: {format_bytes(summary['sent_bytes'])}"
    if summary["skipped"]:
        yield f"Updates skipped for a gradient that was not finite: {summary['skipped']:,}"
    if summary["without_targets"]:
        yield f"Steps without a target: {summary['without_targets']:,}"
    if summary["stopped_early"]:
        patience, steps = summary["settings"]["early_stop"], summary["settings"]["max_steps"]
        yield (
            f"--early-stop {patience} ended the run before step {steps:,}, since the held-out loss no longer "
            "fell; a resume with a higher count goes on"
        )
    completed = summary["status"] == "completed"
    held_out = ""
    if completed and summary["eval_loss"] is not None:
        settings = Settings.from_json(summary["settings"])
        before, now = (
            held_out_figures(settings, summary[f"{when}eval_loss"], summary[f"{when}eval_reward"])
            for when in ("initial_", "")
        )
        for name, last in now.items():
            first = "" if before.get(name) is None else f"{before[name]:.4f} -> "
            held_out += f", held-out {name} {first}{last:.4f}"
    speed = ""
    if (in_steps := summary["seconds"] - start.seconds) > 0:
        speed = f", {(summary['tokens'] - start.tokens) / in_steps:,.0f} tokens/s in its steps"
    if summary["steps"]:
        yield (
            f"{'Finished' if completed else 'Stopped'} at step {summary['steps']:,} after "
            f"{format_seconds(seconds)}{speed}: "
            f"loss {format_loss(summary['loss'])}{held_out}"
        )
