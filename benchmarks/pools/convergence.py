"""The held-out loss of four jobs, against one sync job with four times the batch and the same tokens.

python -m benchmarks.pools.convergence [--steps 300] [--step-seconds 0.25] [--seeds 0 1] [FLAGS of train]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import measure
from benchmarks.pools import paced
from tests.support.runs import Run

BATCH = 16
PACES = {"4 jobs": (1, 1, 1, 1), "one 3x slower": (1, 1, 1, 3)}


def pool_run(folder: Path, step_seconds: list[float], *flags: object) -> Run:
    jobs = [paced.start(folder, seconds, *flags) for seconds in step_seconds]
    if any(job.wait() for job in jobs):
        sys.exit(folder.with_suffix(".log").read_text())
    return Run(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300, help="of the sync job")
    parser.add_argument("--step-seconds", type=float, default=0.25, help="the least that a step takes")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args, more = parser.parse_known_args()
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            flags, sync = ("--seed", seed, "--eval-every", 0, *more), Run(Path(folder, "sync"))
            sizes = ("--global-batch-size", 4 * BATCH, "--max-steps", args.steps)
            measure.run(sys.executable, "-m", "hpcopt.train", "--output-dir", sync.folder, *sizes, *flags)
            print(f"seed {seed}, sync: {sync.summary['eval_loss']:.4f}", flush=True)
            for name, paces in PACES.items():
                sizes = ("--global-batch-size", BATCH, "--max-steps", 4 * args.steps)
                run = pool_run(Path(folder, name), [args.step_seconds * p for p in paces], *sizes, *flags)
                assert run.summary["tokens"] == sync.summary["tokens"]
                loss, facts = run.summary["eval_loss"], run.summary["strategy"]
                steps = sorted(job["steps"] for job in facts["jobs"].values())
                print(
                    f"  {name}: {loss:.4f} ({loss / sync.summary['eval_loss'] - 1:+.1%}); "
                    f"{facts['rounds']} rounds, and steps {steps}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
