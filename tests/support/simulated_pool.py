"""Histories of a pool: the real protocol, with jobs whose "weights" are the list of batches that they hold."""

import json
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hpcopt.errors import DamagedFileError, HpcoptError, InputError
from hpcopt.pool.folder import PoolFolder
from hpcopt.pool.ledger import Ledger, Saved, sealed, unsealed
from hpcopt.pool.participant import CheckpointFault, Participant
from hpcopt.pool.worker import Founding, Kept, Terms
from hpcopt.system.publish import reporting_failure
from tests.support.simulated_disk import Process, SimulatedDisk, Simulation

RUN = Path("/run")
_TOTALS = dict.fromkeys(
    ("tokens", "skipped", "without_targets", "loss", "first_loss", "seconds", "sent_bytes"), 0
)


def _checkpoint(step):
    return RUN / "checkpoints" / f"step-{step:08}.h5"


@dataclass(frozen=True)
class Costs:
    """In seconds."""

    step: float
    parcel: float
    load: float
    keep: float


class ListWorker:
    def __init__(self, history, process, disk, costs):
        self._history, self._process, self._disk, self._costs = history, process, disk, costs
        self.stops = False

    def _write(self, path, value):
        with reporting_failure(path):
            self._disk.write(path, sealed(value))

    def _read(self, path):
        return unsealed(self._disk.read(path), path)

    def _write_shares(self, parcel, value):
        self._history.parcels["written"] += 1
        for rank in range(self._history.ranks):
            self._write(parcel / str(rank), value if rank == 0 else {})

    def _read_shares(self, parcel, is_cached=False):
        self._history.parcels["read"] += not is_cached
        return next(iter([self._read(parcel / str(rank)) for rank in range(self._history.ranks)]))

    def _enter(self, own):
        self._own = own
        with reporting_failure(own):
            self._disk.mkdir(own)

    def found(self, own, asked):
        self._enter(own)
        self._process.sleep(self._costs.load)
        with reporting_failure(own):
            self._disk.mkdir(own / "checkpoints")
        self._write(own / "checkpoints" / _checkpoint(0).name, {"centre": [], "round": ""})
        self._write(own / "tokens.h5", {})
        return Founding(self._history.length, _TOTALS | {"source_tokens": []}, ["checkpoints", "tokens.h5"])

    def load(self, own, base):
        self._enter(own)
        try:
            self._read(RUN / "tokens.h5")
            saved = self._read(_checkpoint(base.step))
        except OSError as error:
            raise InputError(f"Cannot read the pool: {error}") from None
        except DamagedFileError as error:
            raise CheckpointFault(error.cause) from None
        if saved["round"] != base.name:
            raise CheckpointFault("It is another round's.")
        self._process.sleep(self._costs.load)
        self._centre, self._unsent, self._outbox, self._fetching = saved["centre"], [], [], {}
        self._history.agree(base.name, self._centre)
        return self._history.terms

    def must_stop(self):
        return self.stops

    def train(self, batch, position):
        self._process.sleep(self._costs.step)
        self._unsent.append(batch)
        return {"loss": 1.0, "tokens": 1, "targets": 1, "step_s": self._costs.step}

    def start_push(self, parcel):
        self._outbox, self._unsent, self._parcel = self._unsent, [], parcel
        self._written = self._process.now() + self._costs.parcel
        return {"index": "", "bytes": 1, "source_tokens": []}

    def _is_done(self, moment, wait):
        left = max(0.0, moment - self._process.now())
        self._process.sleep(min(left, wait))
        return left <= wait

    def pushed(self, wait):
        if not self._is_done(self._written, wait):
            return None
        self._write_shares(
            self._parcel, {"batches": self._outbox, "finite": not self._history.happens("NaN")}
        )
        return self._costs.parcel

    def merge(self, parcel, pushes, steps, final):
        batches, faults = [], {}
        self._process.sleep(self._costs.parcel * self._history.merge_share * (1 + len(pushes)))
        for path in pushes:
            try:
                push = self._read_shares(path)
                batches += push["batches"]
                faults |= {} if push["finite"] else {path: "not finite"}
            except (OSError, DamagedFileError) as error:
                faults[path] = "missing" if isinstance(error, OSError) else "damaged"
        self._write_shares(parcel, {"batches": batches})
        assert faults or sum(steps) == len(batches)
        return faults or ""

    def fetch(self, parcel, index, wait):
        if parcel not in self._fetching:
            self._fetching = {parcel: self._process.now() + self._costs.parcel}
        if not self._is_done(self._fetching[parcel], wait):
            return None
        self._fetching = {}
        try:
            self._read_shares(parcel)
        except (OSError, DamagedFileError) as error:
            return "missing" if isinstance(error, OSError) else "damaged"
        return self._costs.parcel

    def apply(self, parcel, index, holds_push, final):
        try:
            batches = self._read_shares(parcel, is_cached=True)["batches"]
        except (OSError, DamagedFileError):
            return False
        assert not set(self._unsent) & set(batches), "the job's weights hold a batch twice"
        assert self.stops or holds_push == bool(set(self._outbox) & set(batches))
        self._outbox = [] if holds_push else self._outbox
        self._centre = self._centre + batches
        assert final == (len(self._centre) == self._history.length)
        self._history.agree(parcel.name, self._centre)
        return True

    def keep(self, ledger, at, evaluates, reason):
        self._history.agree(at.name, self._centre)
        assert sorted(self._centre) == [batch for batch in range(1, at.top + 1) if batch not in at.holes]
        self._process.sleep(self._costs.keep)
        stops = evaluates and self._history.stops_early_from <= at.step < ledger.length
        saved = ledger.checkpoints
        if reason := "step" if stops else reason:
            self._write(self._own / "new.h5", {"centre": self._centre, "round": at.name})
            with reporting_failure(self._own):
                self._disk.rename(self._own / "new.h5", _checkpoint(at.step))
            saved = [*saved[-1:], Saved(at.step, reason, 0.0)]
        evaluations = [*ledger.evaluations, *[(at.step, 1.0)] * evaluates]
        return Kept({"eval_loss": 1.0} if evaluates else {}, evaluations, saved, stops)

    def conclude(self, ledger):
        self._write(self._own / "summary.json", {"steps": ledger.last.step})
        with reporting_failure(self._own):
            self._disk.rename(self._own / "summary.json", RUN / "summary.json")


class History:
    """Jobs that end before the run does are replaced. Faults cease at some time, and the run must then finish."""

    ranks, merge_share, stops_early_from = 1, 0.5, 10**9

    def __init__(self, seed, length, terms):
        self.draw = random.Random(seed)
        self.simulation, self.length, self.terms = Simulation(self.draw), length, terms
        self._files, self.parcels, self.on_round = {}, Counter(), lambda lines: None
        self.simulation.root["run"] = {"pool": {"files": self._files}}
        self.events, self.chances, self.calm_from, self.deadline = Counter(), {}, 0.0, 10**9
        self.most_parcels, self._centres, self._jobs, self._log_is_at_risk = 0, {}, 0, False

    def agree(self, name, centre):
        assert self._centres.setdefault(name, centre) == centre, f"jobs disagree on the centre of {name}"
        assert len(set(centre)) == len(centre), "a batch is in the centre twice"

    def happens(self, fault):
        does = self.simulation.now < self.calm_from and self.draw.random() < self.chances.get(fault, 0)
        self.events[fault] += does
        return does

    def _damage(self):
        parcels = [
            parcel for name, parcel in self._files.items() if "-" in name and not name.startswith("0-")
        ]
        if contents := [content for parcel in parcels for content in parcel.values() if content]:
            content = self.draw.choice(contents[-6:])
            content[self.draw.randrange(len(content))] = ord("!")

    def _disturb(self, process, worker):
        assert self.simulation.now < self.deadline, "it hangs"
        self.most_parcels = max(self.most_parcels, len(self._files))
        if self.happens("any"):
            fault = self.draw.choice(self.chances["kinds"])
            self.events[fault] += 1
            process.is_dead |= fault == "crash"
            worker.stops |= fault == "stop"
            if fault == "freeze":
                process.frozen_until = self.simulation.now + self.draw.choice([3, 25, 60, 400])
            if fault == "damage":
                self._damage()

    def add_job(self, costs, after=0.0, pace=1.0, **weaknesses):
        def live():
            self._jobs += 1
            process = Process(self.simulation, pace, self.draw.uniform(-1e4, 1e4))
            disk = SimulatedDisk(process, before_call=lambda: self._disturb(process, worker), **weaknesses)
            worker, folder = ListWorker(self, process, disk, costs), PoolFolder(RUN, disk)
            disk.write = partial(self._write, disk.write, folder)
            job = Participant(folder, worker, f"j{self._jobs}", 20.0, {}, self._hear, self.on_round, process)
            finished = False
            try:
                finished = job.run()
                folder.sweep()
            except HpcoptError as error:
                raise AssertionError(f"a job failed: {error}") from error
            finally:
                if not finished:
                    self.add_job(costs, self.draw.choice([1, 10, 100]), pace, **weaknesses)

        self.simulation.start(live, after)

    def _write(self, write, folder, path, content, offset=0):
        """Notes the one case that garbles the log: the pool goes back while a frozen job is writing to it."""
        try:
            write(path, content, offset)
        finally:
            if path.name == "metrics.jsonl":
                number = json.loads(content.partition(b"\n")[0])["round"]
                is_current = folder.ledger.round(number).name in {each.name for each in self.ledger.rounds}
                self._log_is_at_risk |= self.events["damage"] > 0 and not is_current

    def _hear(self, text):
        self.events["rejoined"] += "lost its place" in text

    @property
    def ledger(self):
        versions = self.simulation.find(RUN / "pool/ledger")
        return Ledger.read(bytes(versions[max(versions, key=int)]["ledger.json"]), RUN)

    @property
    def lines(self):
        return [json.loads(line) for line in self.simulation.find(RUN / "metrics.jsonl").splitlines()]

    def _check_log(self, centre):
        lines = self.lines
        assert sorted(line["batch"] for line in lines) == sorted(centre)
        assert [(line["step"], line["tokens"]) for line in lines] == [
            (n + 1, n + 1) for n in range(len(centre))
        ]
        self.events.update(key for line in lines for key in ("late", "dropped") if key in line)

    def check(self):
        ledger, find = self.ledger, self.simulation.find
        centre = unsealed(bytes(find(_checkpoint(ledger.last.step))), RUN)["centre"]
        assert ledger.finished
        assert ledger.stopped_early or sorted(centre) == list(range(1, self.length + 1))
        assert unsealed(bytes(find(RUN / "summary.json")), RUN)["steps"] == len(centre)
        try:
            self._check_log(centre)
        except (AssertionError, ValueError):
            if not self._log_is_at_risk:
                raise
            self.events["garbled log"] += 1
        folder = PoolFolder(RUN, SimulatedDisk(Process(self.simulation), 0.001))
        folder.refresh()
        folder.sweep()  # The last job may have died before its own.
        assert not find(RUN / "pool/files")
        assert len(find(RUN / "pool/ledger")) <= 4


def random_history(seed):
    """Runs and checks one, and returns it."""
    draw = random.Random(f"terms {seed}")
    terms = Terms(
        draw.choice([1, 2, 4]), draw.random() < 0.5, draw.choice([None, 0, 7]), draw.choice([0, 4, 9]),
        draw.choice([0, 30]), {},
    )  # fmt: skip
    history = History(seed, draw.choice([1, 8, 20, 40]), terms)
    kinds = draw.sample(["crash", "crash", "freeze", "freeze", "stop", "damage"], draw.randint(1, 6))
    history.chances = {"any": draw.choice([0.002, 0.01, 0.03]), "kinds": kinds, "NaN": draw.choice([0, 0.05])}
    history.calm_from, history.deadline = draw.choice([100, 400]), 5000
    if draw.random() < 0.1:
        history.stops_early_from = history.length // 2
    stale, step = draw.choice([0, 2, 60]), draw.choice([0.5, 3, 10])
    for _ in range(draw.randint(1, 5)):
        costs = Costs(
            step * draw.choice([1, 1, 3]),
            draw.choice([0.05, 2.0]),
            draw.choice([1, 15]),
            draw.choice([1, 15]),
        )
        latency, pace = draw.choice([0.002, 0.1]), draw.uniform(0.7, 1.4)
        history.add_job(costs, draw.choice([0, 0, 30]), pace, latency=latency, stale=stale, lost_replies=0.03)
    history.simulation.run()
    history.check()
    return history
