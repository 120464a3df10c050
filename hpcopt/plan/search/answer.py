"""Puts a whole plan together: method, layouts, savings, the run's cost, advice and the command."""

from hpcopt.layout.job import Job
from hpcopt.plan.cost.memory import like_fullest_shards, savings
from hpcopt.plan.cost.saves import kept_checkpoints
from hpcopt.plan.output.command import command_line
from hpcopt.plan.output.figures import Figures, figures_of, headline
from hpcopt.plan.search.advice import advise
from hpcopt.plan.search.data_defaults import ROWS_TO_CHOOSE_BY, with_evaluations
from hpcopt.plan.search.methods import each_method, settle_method
from hpcopt.plan.search.remedies import explain_misfit
from hpcopt.plan.search.request import PlanRequest
from hpcopt.plan.search.search import best_layouts, closest_layout

LAYOUTS_SHOWN = 5


def answer(question: PlanRequest) -> tuple[Job, Figures]:
    """Where nothing fits, the job is the one that comes closest, and the figures say so."""
    question = settle_method(question)
    layouts = best_layouts(question, LAYOUTS_SHOWN)
    job = layouts[0].job if layouts else closest_layout(question)
    figures = figures_of(question, job) | {"saved_bytes": savings(job)}
    if not figures["fits"]:
        figures |= {"layouts": [], "advice": [], "command": None}
        reason, changes = explain_misfit(question, job)
        return job, figures | {"remedies": changes, "reason": reason}
    return job, figures | {
        "layouts": [headline(question, other.job, like_fullest_shards(other.job)) for other in layouts],
        "advice": list(advise(question, layouts[0], figures)),
        "command": command_line(job, question.hardware),
    }


def run_totals(job: Job, figures: Figures, steps: range | None) -> Figures:
    """Times are of the steps alone, without start-up, evaluation or saving."""
    hardware, settings, kept = figures["hardware"], job.settings, None
    if steps is not None:
        # The rows are not counted here, so the disk is planned for a run that holds out enough.
        held_out = ROWS_TO_CHOOSE_BY if settings.eval_data or settings.val_split else 0
        settings = with_evaluations(settings.restating(max_steps=steps.stop), held_out, steps.start)
        kept = kept_checkpoints(settings, steps.start, figures["step_s"])
    gpus = hardware["nodes"] * hardware["gpus_per_node"]
    seconds = None if steps is None else len(steps) * figures["step_s"]
    return {
        "steps": None if steps is None else len(steps),
        "last_step": None if steps is None else steps.stop,
        "total_s": seconds,
        "gpu_hours": gpus * seconds / 3600 if gpus and seconds else None,
        "gpu_hours_per_billion_tokens": gpus * 1e9 / figures["tokens_per_s"] / 3600 if gpus else None,
        "kept_checkpoints": kept,
        "kept_checkpoint_bytes": kept and kept * figures["checkpoint_bytes"],
    }


def compare_methods(question: PlanRequest) -> list[Figures]:
    """Each method in its own best layout, or in its closest where none fits."""
    rows = []
    for asked in each_method(question):
        layouts = best_layouts(asked)
        job = layouts[0].job if layouts else closest_layout(asked)
        rows.append(headline(asked, job, like_fullest_shards(job)))
    for row in rows:
        row["trainable_share"] = row["trainable_parameters"] / question.spec.parameters
        row["speed_against_full"] = row["tokens_per_s"] / rows[0]["tokens_per_s"]
    return rows
