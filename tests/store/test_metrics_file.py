import json
from contextlib import closing

import pytest

from hpcopt.store.metrics_file import MetricsFile

ONE, TWO, THREE = (json.dumps({"step": step}) for step in (1, 2, 3))


@pytest.mark.parametrize(
    ("before", "kept"),
    [
        (f"{ONE}\n\n{TWO}\n{THREE}\n", f"{ONE}\n\n{TWO}\n"),
        (f"\ufeff{ONE}\r\n{TWO}\r\n{THREE}\r\n", f"\ufeff{ONE}\r\n{TWO}\r\n"),
        (f'# a note\n{ONE}\n[1]\n{{"step": "x"}}\n{TWO}', f'# a note\n{ONE}\n[1]\n{{"step": "x"}}\n{TWO}\n'),
        (f'{ONE}\n{TWO}\n{{"step": 3, "lo', f"{ONE}\n{TWO}\n"),
        (f"{ONE}\n{TWO}\n\0\0\0\0\n{THREE}\n", f"{ONE}\n{TWO}\n"),
        (f"{THREE}\n", ""),
    ],
)
def test_a_resume_drops_only_the_steps_that_it_repeats(tmp_path, before, kept):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(before.encode())
    with closing(MetricsFile(path, 2)) as file:
        file.write({"step": 3})
    assert path.read_bytes().decode() == f"{kept}{THREE}\n"


def test_only_the_last_line_is_amended(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text(f"{ONE}\n{TWO}\n")
    with closing(MetricsFile(path, 2)) as file:
        file.amend(1, eval_loss=9)
        file.amend(2, eval_loss=4)
        file.write({"step": 3})
    assert path.read_text() == f'{ONE}\n{{"step": 2, "eval_loss": 4}}\n{THREE}\n'
