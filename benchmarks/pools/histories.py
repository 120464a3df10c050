"""Simulates pools under faults, and checks that each batch is applied once and that all jobs agree on each centre.

python -m benchmarks.pools.histories [--count 10000] [--first 0]
"""

import argparse
import sys
import time
from collections import Counter

from tests.support.simulated_pool import random_history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    args, events, calls, failed, started = parser.parse_args(), Counter[str](), 0, 0, time.monotonic()
    for seed in range(args.first, args.first + args.count):
        try:
            history = random_history(seed)
        except Exception as error:
            failed += 1
            print(f"History {seed} failed: {error!r}", flush=True)
        else:
            events, calls = events + history.events, calls + history.simulation.calls.total()
    for name in sorted(events.keys() - {"any"}):
        print(f"{name:12}{events[name]:10,}")
    seconds = time.monotonic() - started
    print(f"{args.count - failed:,} histories held, with {calls:,} file operations, in {seconds:.0f} s.")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
