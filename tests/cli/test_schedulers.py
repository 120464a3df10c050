"""The scripts of docs/schedulers.md, on one real rank, with stand-ins for the schedulers' commands."""

import json
import re
import subprocess

import pytest

from tests.support.launch import ROOT, environment
from tests.support.runs import Run

SCRIPTS = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/schedulers.md").read_text(), re.DOTALL)
QSTAT = 'echo "    stime = $(LC_ALL=C date +%c)"; echo "    Resource_List.walltime = 00:00:01"'
FLUX = '[ "$1" = job ] && exec echo 1; while [ "$1" != hpcopt ]; do shift; done; exec mpirun -n 1 "$@"'
SCHEDULERS = [
    ("PBS_JOBID", "qstat", QSTAT),
    ("LSB_JOBID", "bjobs", "echo 0:01 L"),
    ("FLUX_URI", "flux", FLUX),
]


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "scheduler"), list(zip(SCRIPTS, SCHEDULERS, strict=True)), ids=["PBS", "LSF", "Flux"]
)
def test_a_job_saves_and_stops_before_its_limit(train, script, scheduler):
    folder, (variable, command, answer) = train.folder, scheduler
    values = train.settings(output_dir=None, max_steps=100_000)
    (folder / "run.toml").write_text(
        "".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items())
    )
    (tools := folder / "hpcopt-env/bin").mkdir(parents=True)
    (tools / "activate").write_text(f'PATH="{tools}:$PATH"')
    (tools / command).write_text(f"#!/bin/sh\n{answer}\n")
    (tools / command).chmod(0o755)
    script = script.replace("mpirun -n 8", "mpirun -n 1").replace("~/", "./")
    env = environment(PBS_O_WORKDIR=str(folder), **{variable: "12"})
    done = subprocess.run(
        ["timeout", "120", "bash", "-c", script], cwd=folder, env=env, stdin=subprocess.DEVNULL
    )
    run = Run(folder / "runs/a")
    assert (done.returncode, run.summary["status"]) == (75, "stopped") and run.checkpoints
