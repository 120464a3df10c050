"""Warnings about a run that can start, but is unusual or slower than it need be.

None is an error, since the same flags must still work when a run resumes on fewer ranks.
"""

from hpcopt.config.groups.base import flag
from hpcopt.config.groups.model import TINY
from hpcopt.config.settings import Settings
from hpcopt.layout.buffers import counted
from hpcopt.layout.job import Job

_FEW_UPDATES = 20


def _few_updates(s: Settings) -> str:
    remedy = "Raise --epochs, or lower --global-batch-size" if s.global_batch_size > 1 else "Raise --epochs"
    return f"This run makes only {counted(s.max_steps or 0, 'update')}, and will learn little. {remedy}."


def setup_warnings(job: Job, model: str, held_out_sequences: int) -> list[str]:
    s, grid, real = job.settings, job.grid, model != TINY
    idle = {
        "zero_stage": (grid.dp_cp_size == 1, "there is one replica"),
        "sequence_parallel": (grid.tp == 1, "--tp is 1"),
        "tp_uneven": (grid.tp == 1 and "tp" in s.given, "--tp is 1"),
        "eval_every": (not held_out_sequences, "nothing is held out"),
        "recompute": (
            s.recompute >= job.spec.layers and grid.pp == 1,
            f"the model has {job.spec.layers} layers",
        ),
    }
    others = {
        _few_updates(s): "max_steps" not in s.given and 0 < (s.max_steps or 0) < _FEW_UPDATES,
        "--sync-group puts all replicas into one group, which has nobody to exchange with. Use --strategy sync.": (
            s.group_size == grid.dp > 1 and not s.pool
        ),
        f"{grid.tp * grid.cp} ranks share the model's {job.spec.heads} attention heads, so some wait while the "
        "others attend. Lower --cp, if the memory allows it.": grid.tp * grid.cp > job.spec.heads,
        f"--method {s.method} with --from-scratch trains adapters on frozen random weights.": (
            real and s.from_scratch and s.method != "full"
        ),
        f"The run ends within its {s.warmup_steps:,} --warmup-steps, before the rate reaches its peak.": (
            s.warmup_steps > (s.max_steps or 0)
        ),
        f"--decay-steps {s.decay_steps:,} leaves no stable phase, so the rate falls right after the warm-up.": (
            s.lr_schedule == "wsd" and s.decay_steps > (s.max_steps or 0) - s.warmup_steps > 0
        ),
    }
    return [
        f"{flag(name)} does nothing here: {reason}."
        for name, (applies, reason) in idle.items()
        if applies and name in s.given and getattr(s, name)
    ] + [text for text, applies in others.items() if applies]
