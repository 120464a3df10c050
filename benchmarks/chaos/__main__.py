"""Breaks runs at random moments, starts the same command again each time, and checks how they end.

python -m benchmarks.chaos [--faults 300] [--seed 0] [--part I/N] [--async-save | --pool]
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.chaos import episodes, pools, victim


def _print_counts(struck: Counter[tuple[str, str]], kinds: Sequence[str], phases: Sequence[str]) -> None:
    rows = [[kind, *(struck[kind, phase] for phase in phases)] for kind in kinds]
    rows.append(["all", *(sum(struck[kind, phase] for kind in kinds) for phase in phases)])
    for name, *cells in [["", *phases, "all"], *([*row, sum(row[1:])] for row in rows)]:
        print(f"{name:6}", *(f"{cell:>10}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=300, help="in all parts together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--part", default="0/1", metavar="I/N", help="every Nth episode from the Ith, I from 0"
    )
    parser.add_argument("--episode", type=int, metavar="N", help="repeat this episode alone")
    parser.add_argument(
        "--hang-timeout", type=float, default=2, metavar="SECONDS", help="more on a busy machine"
    )
    parser.add_argument("--async-save", action="store_true", help="all runs save in the background")
    parser.add_argument("--pool", action="store_true", help="break the jobs of pools")
    args = parser.parse_args()
    part, parts = map(int, args.part.split("/"))
    faults, started = len(range(part, args.faults, parts)), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    kind, how = pools if args.pool else episodes, (folder, args.seed, args.hang_timeout)
    chaos = pools.PoolChaos(*how) if args.pool else episodes.Chaos(*how, args.async_save)
    # The bound is for a trainer that is too broken to reach any fault.
    for number in range(part, parts * faults, parts) if args.episode is None else [args.episode]:
        known = len(chaos.failures)
        chaos.episode(number, min(kind.FAULTS_AN_EPISODE, faults - chaos.struck.total()))
        print(
            *chaos.failures[known:] or [f"Episode {number} held; {chaos.struck.total()} faults so far"],
            flush=True,
        )
        if chaos.struck.total() >= faults:
            break
    with suppress(OSError):
        folder.rmdir()
    _print_counts(chaos.struck, kind.KINDS, pools.PHASES if args.pool else victim.PHASES)
    print(f"{chaos.struck.total()} faults in {time.monotonic() - started:.0f} s.")
    if chaos.failures or not chaos.struck:
        sys.exit(f"{len(chaos.failures)} episodes failed.")
    exact = "each tally is exact" if args.pool else "runs that repeat ended bit for bit as unbroken ones"
    print(f"No job hung, each step was logged once, and {exact}.")


if __name__ == "__main__":
    main()
