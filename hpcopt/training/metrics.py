"""metrics.jsonl: replicas post their shares of each step without waiting, and rank 0 merges them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from hpcopt.comm.mailbox import Mailbox
from hpcopt.engine.engine import Engine, Outcome
from hpcopt.store.run_folder import Metrics
from hpcopt.strategy.base import Figures
from hpcopt.system.console import Display

_TAG = 1


@dataclass
class Totals:
    """Of the run so far, across resumes."""

    tokens: int = 0
    seconds: float = 0.0
    """In steps and exchanges; not in starting, evaluating or saving."""
    skipped: int = 0
    """Updates left out because a gradient was not finite."""
    without_targets: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    initial_eval_loss: float | None = None


@dataclass(frozen=True)
class Share:
    step: int
    outcome: Outcome
    learning_rate: float
    seconds: float
    comm_seconds: float


def finite_or_none(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Journal:
    def __init__(
        self, engine: Engine, file: Metrics | None, display: Display, totals: Totals, step: int
    ) -> None:
        """Only rank 0 has the `file`."""
        self._strategy, self._file, self._display, self.totals = engine.strategy, file, display, totals
        lockstep = engine.strategy.lockstep
        self._posts = engine.ranks.leads and not lockstep
        self._expected = 1 if lockstep else engine.ranks.dp.size
        self._mailbox = Mailbox(engine.ranks.world, _TAG)
        self._shares: defaultdict[int, list[Share]] = defaultdict(list)
        self._written = step

    def record(self, share: Share, meeting: int) -> None:
        """The line of step `meeting` waits for that meeting's figures."""
        if self._file:
            self._shares[share.step].append(share)
            while self._expected > 1 and self._mailbox.has_mail():
                self._receive()
            while self._written + 1 < meeting and self._is_complete(self._written + 1):
                self._write({})
        elif self._posts:
            self._mailbox.post(0, share)

    def close_period(self, step: int, figures: Figures, waited: float) -> None:
        """Writes all lines up to a meeting. `waited` is what the meeting cost the average rank."""
        while self._file and self._written < step:
            while not self._is_complete(self._written + 1):
                self._receive()
            self._write(*((figures, waited) if self._written + 1 == step else ({},)))
        self._mailbox.flush()

    def _receive(self) -> None:
        share = self._mailbox.take()
        self._shares[share.step].append(share)

    def _is_complete(self, step: int) -> bool:
        return len(self._shares[step]) == self._expected

    def _write(self, figures: Figures, waited: float = 0.0) -> None:
        assert self._file
        self._written += 1
        line = self._merge(self._shares.pop(self._written), waited) | figures
        line = {name: finite_or_none(value) for name, value in line.items()}
        self._file.write(line)
        self._display.step(line)

    def _merge(self, shares: list[Share], waited: float) -> Figures:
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
            **({"skipped": skipped} if skipped else {}),
            **self._strategy.summarise([outcome.figures for outcome in outcomes]),
        }
