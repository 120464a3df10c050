"""Refuses settings that are out of range, contradict each other, or would be ignored."""

from collections.abc import Callable

from hpcopt.config.groups.base import flag
from hpcopt.config.option import Origin
from hpcopt.config.settings import OPTIONS, Settings
from hpcopt.errors import InputError

_LARGEST_WHOLE = 10**15

_CONFLICTS: list[tuple[Callable[[Settings], object], str, str]] = [
    (
        lambda s: s.nesterov and s.dampening,
        "--nesterov is defined only without --dampening.",
        "Drop one of them.",
    ),
    (
        lambda s: s.min_learning_rate > s.learning_rate and s.lr_schedule != "constant",
        "--min-learning-rate is above --learning-rate, so the rate would rise.",
        "Lower the first, or raise the second.",
    ),
    (
        lambda s: s.zero_stage not in (0, 1, 3),
        "--zero-stage takes 1 or 3, or 0 for none.",
        "Use 1 to split the optimizer's state, or 3 to split gradients and weights too.",
    ),
    (
        lambda s: s.objective == "grpo" and s.num_generations < 2,
        "--num-generations is 1, and GRPO compares the answers to a prompt.",
        "Give 2 or more.",
    ),
    (
        lambda s: s.on_policy and s.data_weights,
        "--data-weights cannot mix the prompts of --on-policy.",
        "Drop it.",
    ),
    (lambda s: s.optimizer_bits not in (8, 32), "--optimizer-bits takes 32 or 8.", "Use 8 to save memory."),
    (
        lambda s: s.zero and s.strategy != "sync" and s.sync_group == "1" and s.cp == 1 and not s.pool,
        "--zero needs --strategy sync or a --sync-group, and so does --zero-stage: otherwise each replica has "
        "state of its own, so there is none to share out.",
        "Drop it, or use --offload optimizer.",
    ),
    (
        lambda s: s.strategy == "easgd" and s.easgd_rule == "mean" and s.sync_group != "1",
        "--easgd-rule mean needs the whole centre at every step, and a --sync-group shares it out.",
        "Use --easgd-rule carry.",
    ),
    (
        lambda s: s.strategy == "easgd" and s.easgd_rule == "mean" and s.cp > 1,
        "--easgd-rule mean needs the whole centre at every step, and the ranks of --cp share it out.",
        "Use --easgd-rule carry.",
    ),
    (
        lambda s: not s.is_open("sync_every") and s.overlap > s.sync_every,
        "--overlap is longer than --sync-every, so a piece would leave again before it has arrived.",
        "Lower the first, or raise the second.",
    ),
    (
        lambda s: s.no_bounded_staleness and "max_staleness" in s.given,
        "--no-bounded-staleness lifts the bound that --max-staleness sets.",
        "Drop one of them.",
    ),
    (
        lambda s: s.data_weights and len(s.data_weights) != len(s.data),
        "--data-weights needs one weight for each entry of --data.",
        "Put a glob in quotes, or the shell makes an entry of each file.",
    ),
    (
        lambda s: s.eval_data and "val_split" in s.given and s.val_split,
        "--eval-data and --val-split both name the held-out data.",
        "Drop one of them.",
    ),
    (
        lambda s: (
            s.offload == "optimizer" and s.optimizer == "sgd" and not s.momentum and s.precision == "fp32"
        ),
        "--offload optimizer has nothing to move: fp32 SGD without momentum keeps no state.",
        "Drop it, or use --offload params.",
    ),
    (
        lambda s: s.stop_after is not None and not any(s.save_interval),
        "With --save-every 0 nothing is saved at --stop-after, so the work would be lost.",
        "Give a --save-every above 0, or end the run with --max-steps.",
    ),
]


_NOT_IN_A_POOL: dict[str, tuple[Callable[[Settings], object], str]] = {
    "output_dir": (lambda s: True, "the pool's folder is the run folder"),
    "resume": (lambda s: s.resume != "auto", "every job goes on from where the pool stands"),
    "branch": (lambda s: True, "a pool begins at step 0; export the checkpoint, and give that to --model"),
    "strategy": (lambda s: not s.carries, "its jobs agree by the carry rule"),
    "easgd_rule": (lambda s: s.easgd_rule != "carry", "its jobs agree by the carry rule"),
    "sync_group": (lambda s: True, "each job is one sync group"),
    "overlap": (lambda s: s.overlap, "its exchanges already travel beside training"),
    "save_every": (lambda s: not any(s.save_interval), "its jobs start from checkpoints"),
    "save_contents": (lambda s: s.save_contents == "all", "its checkpoints hold no job's own state"),
    "async_save": (lambda s: s.async_save, "the other jobs already train while one saves"),
    "stop_after": (lambda s: s.stop_after, "no job decides where a round ends; stop the jobs with a signal"),
    "profile": (lambda s: s.profile, "no job sees the whole run; profile a plain run of the same layout"),
    "report_to": (lambda s: s.loggers, "no job sees the whole run; `hpcopt report` draws it"),
}


_NOT_WITH_SAMPLING: dict[str, tuple[Callable[[Settings], object], str]] = {
    "pp": (lambda s: s.pp > 1, "a rank that decodes holds every layer"),
    "cp": (lambda s: s.cp > 1, "decoding has one token of each answer, which cannot be split"),
    "sequence_parallel": (lambda s: s.sequence_parallel, "decoding has too few tokens to split"),
    "ep": (lambda s: s.ep > 1, "each replica decodes at its own pace"),
    "zero_stage": (lambda s: s.zero_stage == 3, "stage 3 would gather all weights for each token"),
    "pool": (lambda s: s.pool, "a pool's jobs do not sample"),
    "branch": (lambda s: s.branch and s.samples, "export the checkpoint, and give that to --model"),
}


def check_pool(settings: Settings) -> None:
    """Of what a user gave, before a job adds its own folder and checkpoint."""
    for name, (conflicts, reason) in _NOT_IN_A_POOL.items():
        if settings.pool and name in settings.given and conflicts(settings):
            raise InputError(f"This {flag(name)} does not go with --pool: {reason}.", "Drop it.")


def check_values(settings: Settings) -> None:
    """Each setting by itself, which needs no other layer."""
    for name, entry in settings.entries.items():
        option = OPTIONS[name]
        if option.bounds and entry.value is not None:
            _check_bounds(name, entry.value, option.bounds)
        if option.check:
            option.check(settings)


def check_settings(settings: Settings) -> None:
    check_values(settings)
    # What a checkpoint or the planner brought may lie idle.
    for name, entry in settings.entries.items():
        for need in OPTIONS[name].needs if entry.origin <= Origin.PLAN and entry.value is not False else ():
            if not need.holds(settings):
                raise InputError(
                    f"{flag(name)} would be ignored without {need.words}.", "Use that, or drop it."
                )
    for applies, cause, remedy in _CONFLICTS:
        if applies(settings):
            raise InputError(cause, remedy)
    decoding = "--on-policy" if settings.on_policy else "--objective grpo" if settings.samples else "--reward"
    for name, (conflicts, reason) in _NOT_WITH_SAMPLING.items() if settings.decodes else ():
        if conflicts(settings):
            raise InputError(f"This {flag(name)} does not go with {decoding}: {reason}.", "Drop it.")


def _check_bounds(name: str, value: float, bounds: str) -> None:
    low, high = bounds[1:-1].split(", ")
    above = value >= float(low) if bounds[0] == "[" else value > float(low)
    below = value <= float(high) if bounds[-1] == "]" else value < float(high)
    if isinstance(value, int) and abs(value) > _LARGEST_WHOLE and below:
        raise InputError(f"{flag(name)} has too many digits.", f"Give at most {_LARGEST_WHOLE:,}.")
    if not (above and below):
        wanted = f"{'at least' if bounds[0] == '[' else 'above'} {low}"
        if high != "inf":
            wanted += f" and {'at most' if bounds[-1] == ']' else 'below'} {high}"
        raise InputError(f"{flag(name)} is {value}.", f"Give a finite number that is {wanted}.")
