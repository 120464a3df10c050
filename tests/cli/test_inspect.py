import json

import h5py
import pytest

from hpcopt.cli.main import main
from tests.support.launch import python


@pytest.mark.long
def test_a_run_is_described_and_its_damage_found(train, capsys):
    run = train(2, strategy="easgd", stop_after=4)
    checkpoint, plan = run.checkpoints[-1], run.folder / "plan.h5"

    def inspect(*words, status=0):
        assert main(["inspect", *map(str, words)]) == status
        return "".join(capsys.readouterr())

    facts = json.loads(inspect(run.folder, "--json"))
    assert (facts["path"], facts["step"], facts["loss"]) == (str(checkpoint), 4, run.column("loss")[-1])
    assert facts["verified"] == len(run.tensors()) and facts["parameters"] == run.summary["parameters"]
    assert "Step 4 of 10" in inspect(checkpoint) and "Layout: tp 1 x pp 1 x dp 2, easgd" in inspect(plan)
    assert json.loads(inspect(plan, "--json"))["layout"] == run.summary["layout"]
    code = "from hpcopt.cli.main import *; main(); print({'mpi4py.MPI', 'cupy'} & set(sys.modules))"
    assert python(0, "-c", code, "inspect", plan).stdout.endswith("checksums hold.\nset()\n")

    for path, name in ((checkpoint, "replicas/1/model/model.norm.weight"), (plan, "buffers/bytes")):
        with h5py.File(path, "r+") as file:
            file[name][0] += 1
        assert f"/{name} fails its checksum" in inspect(path, status=2)
    assert "Name a checkpoint or a plan" in inspect(run.folder / "tokens.h5", status=2)
    assert "is not an hpcopt file" in inspect(run.folder / "summary.json", status=2)
    assert "no such file" in inspect(run.folder / "none.h5", status=2)
    assert "holds no checkpoint" in inspect(train.folder, status=2)
