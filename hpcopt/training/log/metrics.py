"""metrics.jsonl: replicas post their shares of each step without waiting, and rank 0 merges them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from hpcopt.comm.mailbox import Mailbox
from hpcopt.config.settings import Settings
from hpcopt.engine.engine import Engine
from hpcopt.engine.runner import Outcome
from hpcopt.model.moe.balance import merge_balance
from hpcopt.model.objectives.base import Objective
from hpcopt.store.run_folder import RunFolder
from hpcopt.strategy.base import Figures, Work
from hpcopt.system.console import Display
from hpcopt.training.log.mfu import Utilisation

_TAG = 1
ROLLOUTS = "rollouts"
"""Among a step's figures, its lines of rollouts.jsonl."""


@dataclass
class Totals:
    """Of the run so far, across resumes."""

    tokens: int = 0
    source_tokens: list[int] = field(default_factory=list)
    seconds: float = 0.0
    """In steps and exchanges; not in starting, evaluating or saving."""
    skipped: int = 0
    """Updates left out because a gradient was not finite."""
    without_targets: int = 0
    sent_bytes: int = 0
    """Between replicas or sync groups, over all ranks, without MPI's own headers."""
    first_loss: float | None = None
    """Of step 1."""
    loss: float | None = None
    eval_loss: float | None = None
    initial_eval_loss: float | None = None
    eval_reward: float | None = None
    initial_eval_reward: float | None = None
    initial_step: int = 0
    """Where training began: for a branch, the step of its parent's checkpoint."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Totals":
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})


@dataclass(frozen=True)
class Result:
    """Of one replica's share of a step, or in lockstep of the whole step."""

    work: Work
    outcome: Outcome
    learning_rate: float
    seconds: float
    comm_seconds: float

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Result":
        rest = (stored[name] for name in ("learning_rate", "seconds", "comm_seconds"))
        sums = dict(stored["outcome"])
        own = {f.name: sums.pop(f.name) for f in fields(Outcome) if f.name in sums}
        return cls(Work(**stored["work"]), Outcome(**own, sums=sums), *rest)

    def to_json(self) -> dict[str, Any]:
        """The objective's sums are stored beside the outcome's other values."""
        stored = asdict(self)
        stored["outcome"].update(stored["outcome"].pop("sums"))
        return stored


def finite_or_none(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def held_out_figures(settings: Settings, loss: float | None, reward: float | None) -> dict[str, float | None]:
    """Those to print. GRPO's loss is only minus its reward."""
    figures = {} if settings.objective == "grpo" else {"loss": loss}
    return figures if reward is None else figures | {"reward": reward}


def objective_metrics(objective: Objective, outcomes: Sequence[Outcome], prefix: str = "") -> Figures:
    sums = {name: sum(sorted(each.sums.get(name, 0.0) for each in outcomes)) for name in objective.metrics}
    means = objective.means(sums, sum(outcome.targets for outcome in outcomes))
    summed = {name for outcome in outcomes for name in outcome.sums}
    found = (metric for name, metric in objective.metrics.items() if name in summed)
    return {prefix + metric: means[metric] for metric in found if metric in means}


class MetricsLog:
    def __init__(
        self, engine: Engine, folder: RunFolder | None, display: Display, totals: Totals, step: int
    ) -> None:
        """Only rank 0 has the `folder`."""
        file, self._rollouts = (folder.metrics, folder.rollouts) if folder else (None, None)
        self._strategy, self._file, self._display, self.totals = engine.strategy, file, display, totals
        lockstep, self._world = engine.strategy.lockstep, engine.ranks.world
        self._posts = engine.ranks.member.rank == 0 and not lockstep
        self._expected = 1 if lockstep else engine.ranks.peers.size
        self._objective = engine.objective
        self.utilisation = Utilisation(engine, active=file is not None)
        self._mailbox = Mailbox(self._world, _TAG)
        self._results: defaultdict[int, list[Result]] = defaultdict(list)
        self._written, self._has_warned = step, False
        self._in_flight = 0
        """Posted less received. Its sum over the ranks is on its way to rank 0."""

    def restore(self, stored: Sequence[dict[str, Any]]) -> set[Work]:
        """Takes back what `ahead` gave, and returns the work that it stands for."""
        results = [Result.from_json(result) for result in stored]
        for result in results if self._file else ():
            self._results[result.work.step].append(result)
        return {result.work for result in results}

    def ahead(self) -> list[dict[str, Any]]:
        """On rank 0, what some replicas have done of steps that others have not."""
        return [result.to_json() for results in self._results.values() for result in results]

    def record(self, result: Result, sync_point: int) -> None:
        """The line of step `sync_point` waits for that sync point's figures."""
        if self._file:
            self._results[result.work.step].append(result)
            while self._expected > 1 and self._mailbox.has_mail():
                self._receive()
            while self._written + 1 < sync_point and self._is_complete(self._written + 1):
                self._write({})
        elif self._posts:
            self._mailbox.post(0, result)
            self._in_flight += 1

    def last_whole_step(self) -> int:
        """Collective, once no replica works. The step up to which every share is done."""
        in_flight, step = round(self._world.sum([self._in_flight])[0]), self._written
        for _ in range(in_flight if self._file else 0):
            self._receive()
        while self._file and self._is_complete(step + 1):
            step += 1
        return self._world.bcast(step)

    def close_period(self, step: int, figures: Figures, waited: float) -> None:
        """Writes all lines up to a sync point. `waited` is what the sync point cost the average rank."""
        while self._file and self._written < step:
            while not self._is_complete(self._written + 1):
                self._receive()
            self._write(*((figures, waited) if self._written + 1 == step else ({},)))
        self._mailbox.flush()

    def _receive(self) -> None:
        result = self._mailbox.take()
        self._results[result.work.step].append(result)
        self._in_flight -= 1

    def _is_complete(self, step: int) -> bool:
        return len(self._results[step]) == self._expected

    def _write(self, figures: Figures, waited: float = 0.0) -> None:
        assert self._file
        self._written += 1
        shares = self._results.pop(self._written)
        for share in sorted(shares, key=lambda each: each.work.share):
            for record in share.outcome.figures.pop(ROLLOUTS, ()):
                assert self._rollouts
                self._rollouts.write({"step": self._written} | record)
        line = self._merge(shares, waited) | figures
        line = {name: finite_or_none(value) for name, value in line.items()}
        self._file.write(line)
        self._display.step(line)
        if not self._has_warned and (concern := self._objective.concern(line)):
            self._has_warned = True
            self._display.warn(concern)

    def _merge(self, shares: list[Result], waited: float) -> Figures:
        outcomes, totals = [share.outcome for share in shares], self.totals
        targets, tokens = sum(o.targets for o in outcomes), sum(o.tokens for o in outcomes)
        # Exact sums, so that a line does not depend on the order in which its shares arrived.
        losses, norms = [o.loss_sum for o in outcomes], [o.grad_norm for o in outcomes if o.targets]
        skipped = sum(not outcome.finite for outcome in outcomes)
        loss = (math.fsum(losses) if all(map(math.isfinite, losses)) else math.nan) / max(1, targets)
        seconds = sum(share.seconds for share in shares) / len(shares) + waited
        totals.tokens += tokens
        totals.seconds += seconds
        totals.skipped += skipped
        totals.without_targets += not targets
        totals.loss = finite_or_none(loss) if targets else totals.loss
        if self._written == 1:
            totals.first_loss = totals.loss
        return {
            "step": self._written,
            "loss": loss,
            "grad_norm": math.nan if skipped else math.fsum(norms) / max(1, len(norms)),
            "learning_rate": shares[0].learning_rate,
            "tokens": totals.tokens,
            "targets": targets,
            "step_s": seconds,
            "comm_s": sum(share.comm_seconds for share in shares) / len(shares) + waited,
            "tokens_per_s": tokens / seconds,
            "mfu": self.utilisation.at(tokens / seconds),
            **objective_metrics(self._objective, outcomes),
            **merge_balance([(outcome.tokens, outcome.balance) for outcome in outcomes]),
            **({"skipped": skipped} if skipped else {}),
            **self._strategy.summarise([outcome.figures for outcome in outcomes]),
        }
