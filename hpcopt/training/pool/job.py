"""A job's ranks as the protocol's `Worker`. Every method is collective."""

import gc
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from hpcopt.comm.group import Group
from hpcopt.config.option import Origin
from hpcopt.config.settings import Settings
from hpcopt.errors import DivergenceError, InputError
from hpcopt.optim.schedule import learning_rate
from hpcopt.pool.ledger import Json, Ledger, Round
from hpcopt.pool.participant import CheckpointFault
from hpcopt.pool.seat import PATIENCE
from hpcopt.pool.worker import Fault, Founding, Kept, Terms
from hpcopt.store.checkpoint import checkpoint_path
from hpcopt.strategy.pooled import Pooled
from hpcopt.system import signals
from hpcopt.system.console import Display
from hpcopt.system.watchdog import Watchdog
from hpcopt.training.batches import CorpusBatches
from hpcopt.training.log.by_source import BySource
from hpcopt.training.log.metrics import Totals, finite_or_none, objective_metrics
from hpcopt.training.loop import MOST_SKIPS_IN_A_ROW, STOPS
from hpcopt.training.pool.checkpoints import ROUND, Checkpoints, interruptible
from hpcopt.training.pool.exchange import Exchange
from hpcopt.training.saving.deadline import Deadline
from hpcopt.training.setup.session import Session, open_session
from hpcopt.training.sync_points import Request


class PoolJob:
    """Each seat is a run that resumes from the pool's checkpoint, in a folder of its own."""

    def __init__(
        self, settings: Settings, run: Path, world: Group, display: Display, deadline: Deadline
    ) -> None:
        self._settings, self._run, self._world = settings.without("resume"), run, world
        self._display, self._deadline = display, deadline
        self._stack, self.has_opened = ExitStack(), False
        self._loaded: LoadedJob | None = None
        waiting = Watchdog(settings.hang_seconds, Path(os.devnull), world.rank)  # For the pool to be made.
        self._watchdog = self._stack.enter_context(closing(waiting))

    def _open(self, settings: Settings, own: Path) -> Session:
        self.close()
        display = Display(False) if self.has_opened else self._display
        settings = settings.restating(output_dir=str(own))
        session = self._stack.enter_context(open_session(settings, self._world, display))
        self.has_opened, self._watchdog = True, session.watchdog
        return replace(session, display=self._display)

    def close(self) -> None:
        if self._loaded:
            self._loaded.close()
        self._loaded = None
        self._stack.close()
        gc.collect()  # There is no room for two engines.

    def found(self, own: Path, asked: Json) -> Founding:
        founders = Settings.from_json(asked | {"given": asked}).values(asked)
        settings = self._settings.layered(Origin.PLAN, founders)
        self._loaded = LoadedJob(self._open(settings, own), self._run)
        return self._loaded.checkpoints.found()

    def load(self, own: Path, base: Round) -> Terms:
        path = checkpoint_path(self._run, base.step)
        try:
            session = self._open(self._settings.restating(resume=str(path)), own)
        except InputError as error:
            if error.shared and error.cause.startswith((f"{path} is damaged", f"Cannot read {path}")):
                with self._world.agreed():
                    raise CheckpointFault(error.cause, error.remedy) from None
            if error.shared and "--branch" in error.remedy:
                with self._world.agreed():
                    raise InputError(
                        error.cause, "Give the job the pool's settings and data, or name another --pool."
                    ) from None
            raise
        self._loaded, settings = LoadedJob(session, self._run), session.job.settings
        assert session.resumed
        with self._world.agreed():
            if session.resumed.state.progress.get(ROUND) != base.name:
                raise CheckpointFault(
                    f"{path} is not this pool's checkpoint of that step.", "Put the right one back."
                )
            if settings.max_steps != (length := session.resumed.state.settings["max_steps"]):
                raise InputError(
                    f"This job would train {settings.max_steps:,} steps, and the pool in {self._run} has {length:,}.",
                    "Drop --max-steps and --epochs.",
                )
        self._stack.enter_context(signals.while_training())
        self._display.say(f"Joining the pool in {self._run} from its checkpoint of step {base.step:,}")
        return Terms(
            settings.sync_every,
            "sync_every" in settings.given,
            settings.eval_every if self._loaded.checkpoints.has_held_out else None,
            *settings.save_interval,
            {"layout": str(session.job.grid), "device": session.engine.backend.description},
        )

    @property
    def _job(self) -> "LoadedJob":
        assert self._loaded
        return self._loaded

    def must_stop(self) -> bool:
        self._watchdog.beat()
        signalled, is_late = self._world.max([bool(signals.received()), self._deadline.is_near(3)])
        if signalled or is_late:
            self._display.say(f"Stopping: {STOPS[Request.SIGNAL if signalled else Request.TIME_LIMIT]}")
        return bool(signalled or is_late)

    def train(self, batch: int, position: int) -> Json | None:
        step = self._job.train(batch, position)
        self._deadline.steps.extend([step["step_s"]] if step else [])
        return step

    def start_push(self, parcel: Path) -> Json:
        exchange = self._job.exchange
        exchange.start_push(parcel)
        tokens = self._job.take_tokens()
        return {"index": exchange.index, "bytes": exchange.push_bytes, "source_tokens": tokens}

    def pushed(self, wait: float) -> float | None:
        if (seconds := self._job.exchange.pushed(wait)) is not None:
            self._deadline.saved(seconds)
        return seconds

    def merge(
        self, parcel: Path, pushes: Mapping[Path, str], steps: list[int], final: bool
    ) -> str | dict[Path, Fault]:
        weight = Pooled.weight(self._job.session.job.settings, steps, final)
        return self._job.exchange.merge(parcel, pushes, weight)

    def fetch(self, parcel: Path, index: str, wait: float) -> float | Fault | None:
        return self._job.exchange.fetch(parcel, index, wait)

    def apply(self, parcel: Path, index: str, holds_push: bool, final: bool) -> bool:
        return self._job.exchange.apply(parcel, index, holds_push, final)

    def keep(self, ledger: Ledger, at: Round, evaluates: bool, reason: str | None) -> Kept | None:
        started, kept = time.monotonic(), self._job.checkpoints.keep(ledger, at, evaluates, reason)
        self._deadline.sync_point = time.monotonic() - started + ledger.merge_seconds
        return kept

    def is_stuck(self) -> bool:
        """Not collective."""
        return self._watchdog.is_stalled(max([PATIENCE, *self._deadline.steps.copy()]))

    def conclude(self, ledger: Ledger) -> None:
        self._job.checkpoints.conclude(ledger)


class LoadedJob:
    def __init__(self, session: Session, run: Path) -> None:
        self.session, self._engine = session, session.engine
        self._sources = BySource(session, Totals())
        self._batches = CorpusBatches(session, self._sources.read)
        self.exchange, self.checkpoints = Exchange(session.engine), Checkpoints(session, run, self._sources)
        self._tokens, self._pushed_tokens = 0, self._sources.tokens(0)
        self._skips_in_a_row = 0

    def train(self, batch: int, position: int) -> Json | None:
        engine, settings, started = self._engine, self.session.job.settings, time.perf_counter()
        read, mine = self._batches.batch(batch, engine.part.position.replica)
        rate = learning_rate(settings, position, settings.max_steps or 0)
        with interruptible(engine):
            outcome = engine.step(self.session.beating(read), mine, batch, rate)
        # Each job must find its own loss scale, which should cost no batch.
        is_trial = settings.precision == "fp16" and not (outcome.finite or self._tokens)
        self._sources.end_step(done=not (outcome.interrupted or is_trial))
        if outcome.interrupted:
            engine.raise_read_error()
            return None
        self._skips_in_a_row = 0 if outcome.finite else self._skips_in_a_row + 1
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW[settings.precision]:
            with engine.ranks.world.agreed():
                raise DivergenceError(
                    f"The loss or gradient was not finite {self._skips_in_a_row} times in a row.",
                    "If other jobs go on, check this one's nodes. Otherwise start a new pool with a lower "
                    "--learning-rate.",
                )
        if is_trial:
            return None
        self._tokens += outcome.tokens
        step = {
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "learning_rate": rate,
            "tokens": outcome.tokens,
            "targets": outcome.targets,
            "step_s": time.perf_counter() - started,
            **objective_metrics(engine.objective, [outcome]),
            **outcome.balance,
            **({} if outcome.finite else {"skipped": 1}),
        }
        return {name: finite_or_none(value) for name, value in step.items()}

    def take_tokens(self) -> list[int]:
        """Of each source, since the last call."""
        before, self._pushed_tokens = self._pushed_tokens, self._sources.tokens(self._tokens)
        return [now - then for now, then in zip(self._pushed_tokens, before, strict=True)]

    def close(self) -> None:
        self.exchange.close()
        self._engine.close()
        self._engine.ranks.free()
