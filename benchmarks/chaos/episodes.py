"""An episode is one run: jobs that each suffer a fault, and then a job that finishes it."""

import random
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import h5py

from benchmarks.chaos import checks
from benchmarks.chaos.jobs import SCENARIOS, Scenario, Site
from benchmarks.chaos.victim import PHASES, Fault

KINDS = ("KILL", "TERM", "STOP", "USR1", "disk", "damage")
FAULTS_AN_EPISODE = 9
_RECURRING = ("training", "evaluating", "exchange", "saving")


def _phases(draw: random.Random, count: int) -> list[str]:
    """A run is tokenised once, and has ended once it reaches its ending."""
    phases = draw.choices(["start", "plan", *_RECURRING], k=count)
    return ["tokenising", *phases[2:], "ending"] if count > 2 else phases


def _fault(draw: random.Random, phase: str, calls: list[dict[str, int]], can_damage: bool) -> Fault:
    barred = {"disk": phase == "start", "damage": not can_damage}
    kind = draw.choice([kind for kind in KINDS if not barred.get(kind)])
    ranks = [rank for rank, counts in enumerate(calls) if phase in counts]
    rank = 0 if kind == "disk" and phase != "saving" else draw.choice(ranks)  # Rank 0 writes the rest.
    # A job gets about a sixth of the way on average, so that an episode's faults spread over its run.
    most = calls[rank][phase] // (3 if phase in _RECURRING else 1)
    return Fault(kind, phase, rank, draw.randrange(max(1, most)), draw.choice([600, 3000, 20000]))


def damage_checkpoint(path: Path, draw: random.Random) -> None:
    """Cuts a checkpoint short, zeroes most of it, or flips one bit of a weight."""
    with h5py.File(path) as file:
        weight = file["model"][draw.choice(list(file["model"]))]
        place = weight.id.get_offset() + draw.randrange(weight.nbytes)
    old = path.read_bytes()
    cut = draw.randrange(len(old) // 2)
    flipped = old[:place] + bytes([old[place] ^ 1 << draw.randrange(8)]) + old[place + 1 :]
    path.write_bytes(draw.choice([old[:cut], old[:cut].ljust(len(old), b"\0"), flipped]))


class Chaos:
    def __init__(self, folder: Path, seed: int, hang_timeout: float, async_save: bool = False) -> None:
        self.struck = Counter[tuple[str, str]]()
        """By kind and phase."""
        self.failures: list[str] = []
        self._folder, self._seed, self._hang_timeout = folder, seed, hang_timeout
        self._more_flags = " --async-save" * async_save
        self._unbroken: dict[Scenario, tuple[dict[str, object], list[dict[str, int]]]] = {}

    def _run_unbroken(
        self, scenario: Scenario, number: int
    ) -> tuple[dict[str, object], list[dict[str, int]]]:
        if scenario not in self._unbroken:
            site = Site(self._folder / f"unbroken-{number}", scenario, self._hang_timeout)
            checks.check_completed(site, site.traced_job(None))
            unseen = set(PHASES) - site.calls()[0].keys()
            checks.require(not unseen, f"no function marks {unseen}; bring victim.MARKS up to date")
            self._unbroken[scenario] = checks.outcome(site.run), site.calls()
            shutil.rmtree(site.run.folder.parent)
        return self._unbroken[scenario]

    def episode(self, number: int, faults: int = FAULTS_AN_EPISODE) -> None:
        """The folder of one that fails is kept."""
        draw, scenario = random.Random(f"{self._seed} {number}"), SCENARIOS[number % len(SCENARIOS)]
        scenario = replace(scenario, flags=scenario.flags + self._more_flags)
        folder, history = self._folder / f"episode-{number}", list[Fault]()
        site = Site(folder, scenario, self._hang_timeout)
        try:
            unbroken, calls = self._run_unbroken(scenario, number)
            self._suffer(site, draw, _phases(draw, faults), calls, history)
            checks.check_completed(site, site.plain_job())
            checks.check_outcome(site, unbroken)
        except checks.Broken as problem:
            story = ", ".join(f"{fault.kind} of rank {fault.rank} in {fault.phase}" for fault in history)
            self.failures.append(f"Episode {number} ({scenario}): {problem}, after {story}. See {folder}")
        else:
            shutil.rmtree(folder)

    def _suffer(
        self,
        site: Site,
        draw: random.Random,
        phases: list[str],
        calls: list[dict[str, int]],
        history: list[Fault],
    ) -> None:
        damaged, finished = None, False

        def can_damage() -> bool:
            """With no whole checkpoint left, the right answer would be a refusal."""
            paths = site.run.checkpoints
            return len(paths) > 1 and damaged not in [(path, path.stat().st_mtime_ns) for path in paths]

        for phase in phases:
            if finished and phase in _RECURRING:
                continue
            fault = _fault(draw, phase, calls, can_damage())
            ended = site.traced_job(fault)
            if not ended.struck:  # The run was over before that moment.
                checks.check_completed(site, ended)
                finished = True
                continue
            if fault.kind == "damage" and not can_damage():
                fault = replace(fault, kind="KILL")
            history.append(fault)
            self.struck[fault.kind, phase] += 1
            checks.check_fault(site, fault, ended)
            if fault.kind == "damage":
                damage_checkpoint(newest := site.run.checkpoints[-1], draw)
                damaged = newest, newest.stat().st_mtime_ns
