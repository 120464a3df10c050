"""golden/N holds files of format version N. They are never rewritten: users have files like them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hpcopt.store import checkpoint, plan_file
from hpcopt.store.inspection import inspect

GOLDEN = Path(__file__).with_name("golden")
VERSIONS = range(1, max(checkpoint.FORMAT_VERSION, plan_file.FORMAT_VERSION) + 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_an_old_checkpoint_goes_on_to_the_losses_that_it_had(train, version):
    folder = Path(shutil.copytree(GOLDEN / str(version), train.folder / "golden"))
    facts = inspect(folder / "checkpoint.h5")
    assert (facts["format_version"], facts["step"], facts["verified"]) == (version, 3, 33)
    paths = {"model": folder / "config.json", "data": (str(folder / "rows.jsonl"),)}
    run = train(2, **dict.fromkeys(train.defaults) | paths, resume=folder / "checkpoint.h5")
    np.testing.assert_allclose(
        run.column("loss"), json.loads((folder / "losses.json").read_text())[3:], rtol=1e-4
    )


@pytest.mark.parametrize("version", VERSIONS)
def test_an_old_plan_is_read(version):
    facts = inspect(GOLDEN / str(version) / "plan.h5")
    assert (facts["format_version"], facts["model"], facts["parameters"]) == (version, "tiny", 853_376)
    assert facts["layout"] == {"tp": 2, "pp": 2, "dp": 2}
    assert (facts["hardware"]["nodes"], facts["hardware"]["gpus_per_node"]) == (2, 4)
