"""What one job at a time does for all: evaluating, saving, the log and the summary."""

from hpcopt.errors import DamagedFileError
from hpcopt.pool.ledger import Ledger, Round
from hpcopt.pool.lines import log_text
from hpcopt.pool.seat import MISSING_SECONDS, OwnSeat
from hpcopt.pool.worker import Terms, Worker
from hpcopt.system.publish import reporting_failure

ROUNDS_A_CHECKPOINT = 32
"""At most. A new job replays them, and the folder holds twice as many."""


def _crosses(every: int, before: int, now: int) -> bool:
    return every > 0 and now // every > before // every


class Keeper:
    def __init__(self, own: OwnSeat, worker: Worker, terms: Terms) -> None:
        self._own, self._worker, self._terms, self._folder = own, worker, terms, own.folder
        self._metrics = own.folder.run / "metrics.jsonl"

    def _reason_to_save(self, ledger: Ledger, at: Round) -> str | None:
        base, terms = ledger.bases[-1], self._terms
        asked = max((saved.step for saved in ledger.checkpoints if saved.reason == "step"), default=0)
        if at.step == ledger.length or _crosses(terms.save_steps, asked, at.step):
            return "step"
        if 0 < terms.save_seconds <= at.totals["seconds"] - base.totals["seconds"]:
            return "time"
        return "base" if at.number - base.number >= ROUNDS_A_CHECKPOINT else None

    def take_duty(self, ledger: Ledger) -> None:
        """For a round that this job is entering."""
        every, before = self._terms.eval_every, max((step for step, _ in ledger.evaluations), default=0)
        if ledger.is_trained or (not ledger.keeper and _crosses(every or 0, before, ledger.last.step)):
            ledger.last.figures = None
        if not ledger.keeper and (ledger.last.figures is None or self._reason_to_save(ledger, ledger.last)):
            ledger.keeper = self._own.number

    def _volunteer(self, ledger: Ledger, at: Round) -> bool:
        is_free, ledger.keeper = not ledger.keeper, self._own.number
        return is_free and ledger.last.name == at.name

    def do_duty(self, at: Round, stops: bool = False) -> None:
        """`at` is the round whose centre this job has."""
        own = self._own
        is_wanted = own.ledger.is_trained or (stops and own.ledger.bases[-1].number < at.number)
        if own.ledger.keeper != own.number and not (
            is_wanted and not own.ledger.keeper and own.change(lambda ledger: self._volunteer(ledger, at))
        ):
            return
        reason = self._reason_to_save(own.ledger, at) or ("time" if stops else None)
        if at.figures is None or own.ledger.bases[-1].number < at.number:
            self._keep(at, reason)
        self.write_log()
        if own.ledger.is_trained and own.ledger.last.log_end is not None and own.ledger.keeper == own.number:
            self._finish()
        self._folder.sweep()

    def _keep(self, at: Round, reason: str | None) -> None:
        own, seen = self._own, self._own.ledger
        with own.busy():
            kept = self._worker.keep(seen, at, at.figures is None, reason)
        if kept is None:
            return

        def enter(ledger: Ledger) -> None:
            passed_over = set(seen.checkpoints) - set(ledger.checkpoints)
            ledger.checkpoints = [saved for saved in kept.checkpoints if saved not in passed_over]
            ledger.evaluations, ledger.failure = kept.evaluations, ""
            if (same := ledger.round(at.number)) and same.figures is None:
                same.figures = kept.figures
            if kept.stops_early:
                ledger.rewind(at, staying=own.number)
                ledger.stopped_early, ledger.seats[own.number].claims = True, []
            if not (ledger.is_trained and ledger.last.name == at.name):
                ledger.keeper = 0

        own.change(enter)

    def write_log(self) -> None:
        """A round's lines and their place are settled, so it does no harm if several jobs write them."""
        own, ends, end = self._own, dict[str, int](), 0
        for each in own.ledger.rounds:
            if each.log_end is not None:
                end = each.log_end
                continue
            if each.figures is None:
                break
            try:
                about = self._folder.about(each.name)
            except DamagedFileError:
                return self.lose(each, "damaged")
            if about is None:
                if own.unchanged(each.name, "missing") > MISSING_SECONDS:
                    return self.lose(each, "missing")
                break
            text = log_text(about["lines"], each.figures)
            with reporting_failure(self._metrics):
                self._folder.disk.write(self._metrics, text, end)
            ends[each.name] = end = end + len(text)

        def enter(ledger: Ledger) -> None:
            for each in ledger.rounds:
                each.log_end = ends.get(each.name, each.log_end)
            ledger.trim()

        if ends:
            own.change(enter)
        return None

    def lose(self, lost: Round, fault: str) -> None:
        """Takes the pool back to before a sum that cannot be read, unless a checkpoint and the log hold it."""

        def go_back(ledger: Ledger) -> bool:
            same, before = ledger.round(lost.number), ledger.round(lost.number - 1)
            if not (same and before and same.name == lost.name):
                return False
            if same.log_end is not None and ledger.bases[-1].number >= lost.number:
                return False
            if ledger.bases[0].number > before.number:
                raise DamagedFileError(
                    f"Round {lost.number:,} in {self._folder.files} is {fault}, and so is the checkpoint before it.",
                    "Export the newest checkpoint, and start a new pool from that model.",
                )
            why = f"the sum of round {lost.number:,} was {fault}"
            ledger.dropped.append({"job": "", "batches": ledger.last.step - before.step, "why": why})
            ledger.rewind(before)
            return True

        self._own.change(go_back)

    def _finish(self) -> None:
        own = self._own
        with reporting_failure(self._metrics):  # The pool may have gone back from a longer log.
            self._folder.disk.truncate(self._metrics, own.ledger.last.log_end or 0)
        seen = own.ledger
        with own.busy():
            self._worker.conclude(seen)

        def finish(ledger: Ledger) -> None:
            ledger.finished, ledger.seats, ledger.keeper = True, {}, 0
            ledger.rounds, ledger.last.name = [ledger.last], ""

        own.change(finish)
