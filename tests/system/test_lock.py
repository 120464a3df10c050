"""One job to a folder."""

import errno
import fcntl
import json
import subprocess
import sys
from contextlib import closing

import pytest

from hpcopt.errors import HpcoptError, InputError
from hpcopt.store.metrics_file import MetricsFile
from hpcopt.store.run_folder import RunFolder
from hpcopt.system import lock
from hpcopt.system.lock import FolderLock
from tests.training.faults import files_limited_to


class Clock:
    """Stands in for the `time` module, and lets each living holder renew its lock as time passes."""

    def __init__(self):
        self.now, self.holders = 0.0, []

    def monotonic(self):
        return self.now

    time = monotonic

    def sleep(self, seconds):
        renewals = self.now // lock.RENEWAL_SECONDS
        self.now += seconds
        for holder in self.holders if self.now // lock.RENEWAL_SECONDS > renewals else ():
            holder.renew()


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(lock, "time", Clock())
    return lock.time


@pytest.fixture
def no_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.fixture
def other_nodes(monkeypatch, no_locks):
    names = iter(range(100))
    monkeypatch.setattr(lock, "_machine", lambda: f"node {next(names)}")


@pytest.mark.parametrize("place", [None, "no_locks", "other_nodes"])
def test_a_second_job_is_refused_until_the_first_has_ended(tmp_path, request, clock, place):
    if place:
        request.getfixturevalue(place)
    first = FolderLock(tmp_path / "lock")
    clock.holders.append(first)
    with pytest.raises(InputError, match=r"Another job.* is writing to"):
        FolderLock(tmp_path / "lock")
    assert 2 <= clock.now < 3
    first.confirm()
    first.release()
    FolderLock(tmp_path / "lock").release()


def killed_holder(path):
    code = (
        "from hpcopt.system.lock import *; import sys; FolderLock(Path(sys.argv[1])); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -9
    assert json.loads(path.read_text())["token"]


@pytest.mark.parametrize("place", [None, "no_locks", "other_nodes"])
def test_a_killed_jobs_claim_does_not_block(tmp_path, request, clock, place):
    killed_holder(tmp_path / "lock")
    if place:
        request.getfixturevalue(place)
    FolderLock(tmp_path / "lock").release()
    assert clock.now == pytest.approx(30 if place == "other_nodes" else 0, abs=0.1)


@pytest.mark.parametrize("place", [None, "other_nodes"])
@pytest.mark.parametrize("count", ["SLURM_RESTART_COUNT", "HPCOPT_ATTEMPT"])
def test_a_requeued_or_restarted_job_takes_over_and_its_forerunner_may_not_write(
    tmp_path, monkeypatch, request, clock, place, count
):
    if place:
        request.getfixturevalue(place)
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    first = FolderLock(tmp_path / "lock")
    monkeypatch.setenv(count, "1")
    second = FolderLock(tmp_path / "lock")
    assert clock.now == 0
    with pytest.raises(HpcoptError, match="has taken over"):
        first.confirm()
    first.release()
    second.confirm()
    second.release()


def test_training_in_a_claimed_folder_is_refused(train):
    with closing(RunFolder(train.folder / "run")), pytest.raises(InputError, match="Another job"):
        train(2, output_dir=train.folder / "run", resume="auto")


def test_jobs_that_start_in_the_same_second_get_folders_of_their_own(tmp_path):
    with closing(RunFolder(tmp_path / "a", new=True)), closing(RunFolder(tmp_path / "a", new=True)) as second:
        assert second.path.name == "a-2"
    assert not list(tmp_path.iterdir())


def test_metrics_and_summary_on_a_full_disk(tmp_path):
    with closing(RunFolder(tmp_path)) as folder:
        folder.begin(0)
        folder.metrics.write({"step": 1})
        with files_limited_to(16), pytest.raises(HpcoptError, match=r"Could not write .*metrics\.jsonl"):
            folder.metrics.write({"step": 2})
        with files_limited_to(4), pytest.raises(HpcoptError, match=r"Could not write .*summary\.json"):
            folder.write_summary({"status": "stopped"})
    MetricsFile(tmp_path / "metrics.jsonl", 5).close()
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n'
    assert not (tmp_path / "summary.json").exists()


def test_a_forerunner_that_starts_late_does_not_take_over(tmp_path, monkeypatch, clock):
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    monkeypatch.setenv("HPCOPT_ATTEMPT", "1")
    holder = FolderLock(tmp_path / "lock")
    monkeypatch.setenv("HPCOPT_ATTEMPT", "0")
    with pytest.raises(HpcoptError, match="Another job"):
        FolderLock(tmp_path / "lock")
    assert holder.is_held()
    holder.release()
