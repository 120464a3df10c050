"""Strong and weak scaling: real training runs on more and more of the job's ranks."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hpcopt.bench.catalogue import figure
from hpcopt.bench.compute import time_matmul
from hpcopt.bench.options import SEQUENCES
from hpcopt.bench.rig import Rig
from hpcopt.bench.workload import BenchModel, train_until
from hpcopt.comm.group import Group
from hpcopt.layout.spec import ModelSpec
from hpcopt.layout.tensors import Tuning
from hpcopt.plan.cost.flops import ModelFlops
from hpcopt.plan.hardware.gpus import dense_peak
from hpcopt.store.bench_file import Figure, Label, Machine
from hpcopt.store.run_folder import METRICS
from hpcopt.strategy.choice import STRATEGIES
from hpcopt.strategy.periodic import Periodic

MOST_STRONG_SEQUENCES = 64
"""One rank must get through strong scaling's whole batch."""
_EXCHANGE_EVERY = 5

Steps = list[dict[str, Any]]


@dataclass(frozen=True)
class Trial:
    ranks: int
    sequences: int
    tp: int = 1
    pp: int = 1
    zero: bool = False
    strategy: str = "sync"

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp)

    @property
    def layout(self) -> str:
        """Which way of splitting it stands for; replicas take the ranks that this way cannot use."""
        return "tp" if self.tp > 1 else "pp" if self.pp > 1 else "zero" if self.zero else "dp"


def rank_counts(ranks: int) -> list[int]:
    return [*(1 << power for power in range(ranks.bit_length()) if 1 << power < ranks), ranks]


def trials(spec: ModelSpec, nodes: list[int], strong_sequences: int) -> Iterator[tuple[str, Trial]]:
    """`nodes` holds each rank's node. Each scaling starts with one rank."""
    for scaling in ("strong", "weak"):
        for ranks in rank_counts(len(nodes)):
            on = partial(Trial, ranks, strong_sequences if scaling == "strong" else SEQUENCES * ranks)
            tp = math.gcd(spec.kv_heads, spec.recurrent_heads, *Counter(nodes[:ranks]).values())
            pp = max(stages for stages in range(1, min(spec.layers, 4) + 1) if ranks % stages == 0)
            found = [on(), on(tp=tp), on(pp=pp)]
            if scaling == "weak" and ranks > 1:
                found += [on(zero=True), *(on(strategy=name) for name in STRATEGIES)]
            yield from ((scaling, trial) for trial in dict.fromkeys(found) if trial.dp <= trial.sequences)


def peak_rate(machine: Machine, measured: float) -> tuple[float, str]:
    """A rank's FLOP/s that MFU is a share of, and what they are."""
    if machine.gpu and (peak := dense_peak(machine.gpu, machine.precision)):
        return peak, f"the card's dense {machine.precision} peak"
    return measured, "best_matmul"


def measure_scaling(rig: Rig, workload: BenchModel) -> None:
    strong_sequences = min(max(SEQUENCES, rig.world.size), MOST_STRONG_SEQUENCES)
    machine = rig.world.bcast(rig.benchmark.machine)
    flop = ModelFlops(workload.spec, Tuning()).per_token(workload.seq_len)
    done: dict[Trial, Steps] = {}
    matmul_rates: dict[Trial, float] = {}
    sent: dict[Trial, float] = {}
    alone: dict[str, float] = {}
    for scaling, trial in trials(workload.spec, rig.nodes, strong_sequences):
        if trial not in done:
            folder = workload.folder / f"train-{len(done)}"
            run = partial(_run, rig, workload, trial, folder)
            done[trial], matmul_rates[trial], sent[trial] = rig.on_ranks(list(range(trial.ranks)), run)
            rig.check(rig.world, _is_right(trial, done, rig.settings.precision), f"Training as {trial}")
        labels: dict[str, Label] = {"model": workload.name, "seq_len": workload.seq_len, "scaling": scaling}
        labels |= {"layout": trial.layout, "strategy": trial.strategy, "ranks": trial.ranks}
        labels |= {"grid": f"{trial.tp}x{trial.pp}x{trial.dp}", "batch": trial.sequences}
        speed, comm_share = _speed(labels, done[trial])
        alone.setdefault(scaling, speed.value)
        peak, peak_name = peak_rate(machine, matmul_rates[trial])
        mfu = _share("train.mfu", speed, trial.ranks * peak / flop)
        rig.add([speed, mfu, comm_share, _share("train.efficiency", speed, trial.ranks * alone[scaling])])
        rig.add([figure("train.best_matmul", labels, [matmul_rates[trial]])])
        if trial.dp > 1:
            rig.add([figure("train.sent_bytes", labels, [sent[trial]])])
    rig.note(
        f"train: {workload.spec.parameters:,} parameters; steps 2 to {1 + rig.options.steps} are timed; the "
        f"grid is tp x pp x dp; EASGD and DiLoCo exchange every {_period(rig)} steps; "
        "sent_bytes is what a rank sends to other replicas in a step; "
        f"MFU is a share of {peak_name}."
    )


def _period(rig: Rig) -> int:
    return min(_EXCHANGE_EVERY, rig.options.steps + 1)


def _best_matmul(rig: Rig, group: Group) -> float:
    """Taken beside each run, since a core's rate moves with the load on its neighbours."""
    sizes = rig.sizes
    flop, seconds = time_matmul(rig, group, SEQUENCES * sizes.seq_len, sizes.hidden, 2 * sizes.hidden)
    return statistics.mean(group.allgather(flop / min(seconds)))


def _run(
    rig: Rig, workload: BenchModel, trial: Trial, folder: Path, group: Group
) -> tuple[Steps, float, float]:
    """Returns the metrics, the best matmul rate, and the bytes that a rank sends to other replicas in a step."""
    values = workload.settings | {"output_dir": str(folder), "save_every": "0", "learning_rate": 1e-4}
    values |= {"max_steps": 1 + rig.options.steps, "global_batch_size": trial.sequences}
    values |= {"tp": trial.tp, "pp": trial.pp, "zero": trial.zero, "strategy": trial.strategy}
    values["micro_batch_size"] = 1 if trial.pp > 1 else SEQUENCES
    if issubclass(STRATEGIES[trial.strategy], Periodic):
        values["sync_every"] = _period(rig)
    before = _best_matmul(rig, group)
    summary = train_until(1 + rig.options.steps, values, group)
    sent = summary["sent_bytes"] / summary["steps"] / group.size
    lines = group.once(lambda: (folder / METRICS).read_text().splitlines())
    return [json.loads(line) for line in lines], max(before, _best_matmul(rig, group)), sent


def _is_right(trial: Trial, done: dict[Trial, Steps], precision: str) -> bool:
    """Under sync the layout never changes the losses; the other strategies at least start from the same one."""
    losses = [step["loss"] for step in done[trial]]
    first = next(steps for other, steps in done.items() if other.sequences == trial.sequences)
    exact = precision == "fp32" and not STRATEGIES[trial.strategy].one_sided
    compared = zip(losses, first if STRATEGIES[trial.strategy].lockstep else first[:1], strict=False)
    return None not in losses and all(
        math.isclose(loss, step["loss"], rel_tol=1e-4 if exact else 2e-2) for loss, step in compared
    )


def _speed(labels: dict[str, Label], steps: Steps) -> tuple[Figure, Figure]:
    """Totals, not medians, which would leave out the steps that hold an exchange."""
    timed = steps[1:]
    tokens = timed[-1]["tokens"] - steps[0]["tokens"]
    seconds, communicating = (sum(step[name] for step in timed) for name in ("step_s", "comm_s"))
    return (
        figure("train.tokens_per_s", labels, [step["tokens_per_s"] for step in timed], tokens / seconds),
        figure(
            "train.comm_share", labels, [s["comm_s"] / s["step_s"] for s in timed], communicating / seconds
        ),
    )


def _share(name: str, speed: Figure, ideal: float) -> Figure:
    value, low, high = (rate / ideal for rate in (speed.value, speed.low, speed.high))
    return replace(speed, name=name, unit="share", value=value, low=low, high=high)
