from unittest import mock

from benchmarks.kills import survive
from tests.support.launch import environment
from tests.training.faults import as_flags


def test_killed_while_tokenising_planning_and_saving(train):
    values = train.settings(output_dir=None, max_steps=None, tp=2)
    with mock.patch.dict("os.environ", environment()):
        assert survive(train.folder, 3, 2, list(as_flags(values))).total() == 3
