"""`hpcopt inspect`."""

import argparse
import json

from hpcopt.cli.flags import flag_adder
from hpcopt.errors import EXIT_DONE
from hpcopt.store.checkpoint import list_checkpoints
from hpcopt.store.inspection import describe, inspect
from hpcopt.store.pool_inspection import describe_pool, inspect_pool
from hpcopt.system.paths import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    add("file FILE", "a checkpoint, a plan, a pool, or a run folder for its newest checkpoint")
    add("--json", "print everything as JSON, with settings and checksums", action="store_true")


def run(args: argparse.Namespace) -> int:
    path = user_path(args.file)
    pool = inspect_pool(path)
    if pool and not args.json:  # First, since verifying a large checkpoint takes minutes, and may fail.
        print(*describe_pool(path, pool), sep="\n", flush=True)
    facts = {} if pool and not list_checkpoints(path) else inspect(path)
    if args.json:
        print(json.dumps(facts | ({"pool": pool} if pool else {}), indent=2), flush=True)
    elif facts:
        print(*describe(facts), sep="\n", flush=True)
    return EXIT_DONE
