from hpcopt.cli.main import main
from hpcopt.report.inputs import read_inputs
from hpcopt.report.job_history import MOST_SLICES
from hpcopt.report.jobs import job_tables, jobs_panel
from tests.report.test_report import NAME, Page
from tests.support.made_up_pool import made_up_pool, next_ledger, seat


def _history(run):
    return read_inputs([str(run)])[run.name].history


def _lost(job, why, batches=1):
    return {"job": job, "batches": batches, "why": why}


def test_work_and_drops_lie_at_their_times(tmp_path):
    a, b = {"job": "a"}, {"job": "b"}
    lost = [_lost("b", "silent for 20 s", 3), _lost("", "a sum was damaged")]
    made_up_pool(tmp_path, [[a, b], [a, b | {"late": 1}], [a], [a | {"dropped": lost}]])
    with next_ledger(tmp_path) as ledger:
        ledger.drop("a", [7], "silent for 128 s")
    panel = jobs_panel("run", history := _history(tmp_path))
    colours, lanes = {name: colour for name, colour, _ in panel.legend}, panel.timeline.lanes
    assert [lane.name for lane in lanes] == ["a", "b", "the whole pool"]
    assert lanes[0].spans == [(colours["on time"], 0, 100)]
    assert lanes[1].spans == [(colours["on time"], 0, 25), (colours["mostly late"], 25, 25)]
    assert lanes[1].marks == [("b: dropped 3: silent for 20 s", colours["4 dropped: silent for N s"], 75)]
    assert lanes[0].marks[0][2] == 100 and lanes[2].marks[0][1] == colours["1 dropped: a sum was damaged"]
    jobs, drops = job_tables("run", history)
    assert jobs.rows[1] == ["b", "2", "1", "3", "250 ms"] and len(drops.rows) == 3


def test_a_long_pool_of_many_jobs_makes_a_chart_of_bounded_size(tmp_path):
    rounds = [
        [{"job": "flaky"} | ({"late": 1} if n % 2 else {}), {"job": f"j{n // 10}"}] for n in range(3000)
    ]
    rounds[-1][0]["dropped"] = [_lost("flaky", why) for why in "abcdef"]
    panel = jobs_panel("run", history := _history(made_up_pool(tmp_path, rounds)))
    lanes = panel.timeline.lanes
    assert len(lanes) == 301 and len(lanes) * panel.timeline.lane_pixels < 1000
    assert sum(bool(lane.name) for lane in lanes) < 80 and lanes[-1].about.startswith("j299: steps 10,")
    assert (
        len(history.slices()) <= MOST_SLICES and lanes[0].about == "flaky: steps 3,000, late 1,500, dropped 6"
    )
    assert panel.legend[-1][0] == "3 dropped: other causes" and len(lanes[0].marks) == 6


def test_a_pools_page_keeps_names_as_text_and_outlives_its_ledger(tmp_path):
    def report():
        assert main(["report", str(run), "--output", str(tmp_path / "report.html")]) == 0
        return Page(tmp_path / "report.html")

    lines = [{"job": NAME, "dropped": [_lost(NAME, NAME)]}, {"job": "b", "dropped": 7}]
    run = made_up_pool(tmp_path / "run", [lines])
    with next_ledger(run) as ledger:
        ledger.seats[1] = seat(NAME)
    with (run / "metrics.jsonl").open("a") as log:
        log.write('from before the pool went back"}\n')
    page = report()
    assert set(page.texts) >= {"training", "pool of 2 jobs", "2.0 KiB", NAME, f"1 dropped: {NAME}"}
    assert "script" not in page.tags and "Where a step's time goes" not in page.texts
    assert not any("damaged" in text for text in page.texts)
    (run / "pool/ledger/1/ledger.json").write_bytes(b"junk")
    texts = report().texts
    assert "Jobs of run over time" in texts and any(text.endswith("fails its checksum.") for text in texts)
