"""Starts commands on real ranks, always under a time limit."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**extra):
    return {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",  # Ranks outnumber cores, so one that waits should sleep.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        **extra,
    }


def command(ranks, *words, seconds=180):
    """`words` follow `python`. With 0 ranks there is no launcher."""
    launcher = ["mpirun", "-n", str(ranks)] if ranks else []
    return ["timeout", "--kill-after=5", str(seconds), *launcher, sys.executable, *map(str, words)]


def python(ranks, *words, cwd=None, env=None, seconds=180):
    return subprocess.run(
        command(ranks, *words, seconds=seconds),
        cwd=cwd,
        env=environment(**(env or {})),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def hpcopt(ranks, *words, **options):
    return python(ranks, "-m", "hpcopt", *words, **options)
