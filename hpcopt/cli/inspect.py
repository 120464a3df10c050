"""`hpcopt inspect`."""

import argparse
import json

from hpcopt.errors import EXIT_DONE
from hpcopt.store.inspection import describe, inspect
from hpcopt.system.paths import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a checkpoint, a plan, or a run folder for its newest checkpoint"
    )
    parser.add_argument(
        "--json", action="store_true", help="print everything as JSON, with settings and checksums"
    )


def run(args: argparse.Namespace) -> int:
    facts = inspect(user_path(args.file))
    print(json.dumps(facts, indent=2) if args.json else "\n".join(describe(facts)), flush=True)
    return EXIT_DONE
