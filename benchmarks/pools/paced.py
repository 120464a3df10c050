"""A job whose steps are stretched by sleeping, so that a few cores can stand for many jobs.

python -m benchmarks.pools.paced SECONDS WORDS... runs `hpcopt WORDS...`.
"""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

from hpcopt.cli.main import main as hpcopt
from hpcopt.engine.engine import Engine
from tests.support.launch import environment


def start(pool: Path, step_seconds: float, *flags: object) -> subprocess.Popen[bytes]:
    """Without a launcher, so that a signal reaches the job itself."""
    words = (step_seconds, "train", "--pool", pool, "--device", "cpu", "--threads", 1, *flags)
    with pool.with_suffix(".log").open("a") as log:
        program = [sys.executable, "-m", "benchmarks.pools.paced", *map(str, words)]
        return subprocess.Popen(program, env=environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def main() -> int:
    step = Engine.step

    def paced(*arguments: Any) -> Any:
        end, outcome = time.monotonic() + float(sys.argv[1]), step(*arguments)
        time.sleep(max(0.0, end - time.monotonic()))
        return outcome

    with mock.patch.object(Engine, "step", paced):
        return hpcopt(sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
