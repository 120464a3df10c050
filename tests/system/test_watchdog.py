"""The watchdog at its real timeouts. The tests make its ticks, since its own are up to a minute apart."""

import re
import threading
from contextlib import closing

import pytest

from hpcopt.config.settings import Settings
from hpcopt.config.units import seconds_of
from hpcopt.system import lock, watchdog
from hpcopt.system.watchdog import Watchdog


def in_background(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


class Job:
    """Two ranks, whose first renews the folder's lock and draws a progress bar, as a real one does."""

    def __init__(self, folder, timeout):
        self.folder, self.ended = folder, []
        (folder / "pulse").write_bytes(bytes(8))
        self.lock = lock.FolderLock(folder / "lock")
        self.ranks = [Watchdog(timeout, folder / "pulse", rank) for rank in range(2)]
        for rank in self.ranks:
            rank.close()
            rank.beat()
            rank._end_job = lambda rank=rank: self.ended.append(rank)

    def _tick(self):
        for _ in range(round(self.ranks[0].tick / lock.RENEWAL_SECONDS)):
            self.lock.is_held()
            self.lock.renew()
        (self.folder / "terminal").write_bytes(bytes(round(self.ranks[0].tick * 4 * 300)))
        for rank in self.ranks:
            rank.listen()
            rank.judge()

    def run(self, seconds, each_tick=lambda: None):
        """Returns the time at which the job was ended."""
        for tick in range(1, round(seconds / self.ranks[0].tick) + 1):
            each_tick()
            in_background(self._tick)
            if len(set(self.ended)) == len(self.ranks):
                return tick * self.ranks[0].tick
        return None

    def close(self):
        self.lock.release()


DEFAULT = seconds_of(Settings.of().hang_timeout)


@pytest.mark.parametrize("timeout", [2, 80, DEFAULT, 4 * 3600])
def test_a_hung_job_ends_after_its_timeout(tmp_path, timeout):
    with closing(Job(tmp_path, timeout)) as job:
        assert timeout <= job.run(2 * timeout) <= timeout + 3 * job.ranks[0].tick


@pytest.mark.parametrize("work", ["steps", "saves", "downloads"])
def test_one_rank_that_works_keeps_the_job_alive(tmp_path, work):
    with closing(Job(tmp_path, DEFAULT)) as job:
        each_tick = {
            "steps": job.ranks[1].beat,
            "saves": lambda: (tmp_path / "checkpoint").write_bytes(bytes(8192)),
            "downloads": lambda: in_background(lambda: (tmp_path / "model").write_bytes(bytes(60 * 20_000))),
        }[work]
        assert job.run(2 * DEFAULT, each_tick) is None and not job.ended


class Ring:
    """Three ranks that work without waiting for each other, as under `async`."""

    def __init__(self, pulse, monkeypatch):
        self.pulse, self.ended = pulse, {}
        pulse.write_bytes(bytes(8))
        monkeypatch.setattr(Watchdog, "running", False)
        monkeypatch.setattr(watchdog, "_repeat", lambda *_: None)
        monkeypatch.setattr(
            watchdog, "_end_job", lambda cause, _, rank, __: self.ended.setdefault(rank, cause)
        )
        self.ranks = [Watchdog(80, pulse, rank, 3) for rank in range(3)]

    def run(self, seconds, frozen=None, works=True):
        for _ in range(seconds // 10):
            for rank in (rank for number, rank in enumerate(self.ranks) if number != frozen):
                if works:
                    rank.beat()
                in_background(rank.listen)
                rank.judge()
        return self.ended


@pytest.fixture
def ring(tmp_path, monkeypatch):
    return Ring(tmp_path / "pulse", monkeypatch)


@pytest.mark.parametrize("frozen", range(3))
def test_a_frozen_rank_is_named_though_the_others_work(ring, frozen):
    assert not ring.run(70, frozen)
    (cause,) = ring.run(20, frozen).values()
    assert cause.startswith(f"rank {frozen} has given no sign of life for 80 s")


def test_ranks_that_wait_for_a_frozen_one_all_end_and_one_names_it(ring):
    ring.run(10)
    ended = ring.run(110, frozen=1, works=False)
    assert all("no rank has made progress" in ended[rank] for rank in (0, 2))
    assert "rank 1 has given no sign" in ended[0] and "no sign" not in ended[2]


def test_a_rank_that_was_held_up_or_has_finished_is_not_lost(ring):
    for _ in range(3):
        assert not ring.run(60, frozen=1) and not ring.run(10)
    ring.ranks[1].close()
    ring.ranks[1].listen()  # Its thread may be in the middle of a tick.
    assert not ring.run(800, frozen=1)


def test_a_removed_folder_is_no_alarm_and_the_watch_goes_on_once_it_is_back(ring):
    ring.run(20)
    ring.pulse.unlink()
    assert not ring.run(800)
    ring.pulse.write_bytes(bytes(8))
    assert not ring.run(800) and ring.run(100, frozen=2)


@pytest.mark.parametrize(("timeout", "limit"), [(DEFAULT, DEFAULT + 45), (0, None)])
def test_only_the_time_outside_a_run_is_limited(tmp_path, monkeypatch, timeout, limit):
    ended = []
    monkeypatch.setattr(watchdog, "_repeat", lambda *_: None)
    monkeypatch.setattr(
        watchdog, "_end_job", lambda cause, *_: ended.append(int(re.search(r"\d+", cause)[0]))
    )
    outer = watchdog.OuterWatchdog(timeout, 0)
    with closing(Watchdog(timeout, tmp_path / "pulse", 0)):
        for _ in range(4000):
            outer.judge()
    assert not ended
    for _ in range(4000):
        outer.judge()
    assert min(ended, default=None) == limit
