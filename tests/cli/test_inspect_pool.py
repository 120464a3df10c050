import json
import shutil

import pytest

from hpcopt.cli.main import main
from hpcopt.pool.folder import Disk
from hpcopt.pool.ledger import Push
from hpcopt.store import inspection
from hpcopt.store.checkpoint import checkpoint_path
from tests.support.launch import python
from tests.support.made_up_pool import made_up_pool, next_ledger, seat


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    return run


def _rows(text):
    return {" ".join(line.split()) for line in text.splitlines()}


def _files(run):
    return {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))}


def test_a_pool_passes_through_its_states(command, tmp_path):
    def state():
        return json.loads(command("inspect", tmp_path, "--json"))["pool"]["state"]

    (tmp_path / "pool/files").mkdir(parents=True)
    assert state() == "being made"
    assert "no checkpoint yet" in command("export", tmp_path, "--to", tmp_path / "model", status=2)
    assert "no metrics.jsonl yet" in command("report", tmp_path, status=2)
    made_up_pool(tmp_path, [[{"job": "a"}]])
    assert state() == "resting" and f"Go on with --pool {tmp_path}\n" in command("inspect", tmp_path)
    for number, (silence, expected) in enumerate([(60, "probably resting"), (0, "training")]):
        with next_ledger(tmp_path) as ledger:
            ledger.seats[number] = seat("a", silence)
        assert state() == expected
    assert "Go on" not in command("inspect", tmp_path)
    with next_ledger(tmp_path) as ledger:
        ledger.finished, ledger.stopped_early, ledger.seats = True, True, {}
    assert "finished early, at step 1 of 100,000 in round 1" in command("inspect", tmp_path)


def test_who_works_is_shown_and_nothing_is_written(command, tmp_path):
    lost = [{"job": "b", "batches": 3, "why": "it was silent"}]
    made_up_pool(tmp_path, [[{"job": "a"}, {"job": "b", "late": 2}], [{"job": "a", "dropped": lost}]])
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "job": "from before the pool went back"}\n')
    with next_ledger(tmp_path) as ledger:
        ledger.seats = {1: seat("a", 600.4, claims=[6, 7]), 2: seat("c", -600.4)}
        ledger.pushes = [Push("1-1", 1, "a", [4, 5], 2, False)]
        ledger.drop("b", [8], "it failed. No memory.")
    before = _files(tmp_path)
    text = command("inspect", tmp_path)
    assert _rows(text) >= {
        "Jobs in the pool: 2, 1 of them probably dead",
        "Pushes that wait for a round: 1, with 2 steps of a",
        "Dropped 1 batch of job b, to be trained again: it failed. No memory.",
        "a 2 0 0",
        "b 1 1 4",
    }
    dead, ahead = (line.split() for line in text.splitlines() if "H100" in line)
    assert dead[:5] + dead[6:] == ["a", "tp", "2", "H100", "2", "ago", "probably", "dead"]
    assert dead[5].startswith("10:") and ahead[-1] == "ahead"
    assert "went back" not in text and _files(tmp_path) == before


def test_hundreds_of_jobs_make_short_tables_with_the_troubled_first(command, tmp_path):
    made_up_pool(tmp_path, [[{"job": f"j{n}"} for n in range(499)] + [{"job": "slow", "late": 1}]])
    with next_ledger(tmp_path) as ledger:
        ledger.seats = {n: seat(f"j{n}", 99 * (n == 69)) for n in range(70)}
    text = command("inspect", tmp_path)
    assert _rows(text) >= {"and 6 more, which --json lists", "slow 1 1 0", "488 others 488 0 0"}
    assert text.splitlines()[3].split()[0] == "j69" and len(text.splitlines()) < 90
    pool = json.loads(command("inspect", tmp_path, "--json"))["pool"]
    assert (len(pool["working"]), len(pool["jobs"])) == (70, 500)


def test_a_ledger_that_moves_on_is_followed_and_a_damaged_one_named(command, tmp_path, monkeypatch):
    made_up_pool(tmp_path, [[{"job": "a"}]])
    versions = tmp_path / "pool/ledger"

    def read_too_late(disk, path):
        monkeypatch.undo()
        (versions / "0").rename(versions / "9")
        return disk.read(path)

    monkeypatch.setattr(Disk, "read", read_too_late)
    assert "at step 1 of" in command("inspect", tmp_path)
    (versions / "9/ledger.json").write_bytes(b"junk")
    assert "ledger.json fails its checksum. Export the newest" in command("inspect", tmp_path, status=2)
    shutil.rmtree(versions)
    assert "is missing. Export the newest" in command("inspect", tmp_path, status=2)


@pytest.mark.long
def test_the_checkpoints_of_a_real_pool(command, tmp_path, monkeypatch):
    run, flags = (
        tmp_path / "run",
        "--max-steps 2 --global-batch-size 1 --seq-len 16 --val-split 0 --threads 1",
    )
    python(0, "-m", "hpcopt", "train", "--pool", run, *flags.split())
    facts = json.loads(command("inspect", run, "--json"))
    assert (facts["step"], facts["pool"]["step"], facts["pool"]["state"]) == (2, 2, "finished")
    assert facts["pool"]["jobs"] == json.loads((run / "summary.json").read_text())["strategy"]["jobs"]
    assert "the pool is at" not in command("export", run, "--to", tmp_path / "finished")

    with next_ledger(run) as ledger:
        ledger.finished, ledger.last.top = False, 5
    assert "the pool is at step 5, but has saved nothing newer" in command(
        "export", run, "--to", tmp_path / "a"
    )
    for path in run.glob("pool/ledger/*/ledger.json"):
        path.write_bytes(b"junk")
    assert "Wrote a whole model" in command("export", run, "--to", tmp_path / "b")

    def open_too_late(path):
        monkeypatch.undo()
        path.rename(checkpoint_path(run, 4))
        return inspection.reporting_damage(path)

    monkeypatch.setattr(inspection, "reporting_damage", open_too_late)
    assert inspection.inspect(run)["path"] == str(checkpoint_path(run, 4))
