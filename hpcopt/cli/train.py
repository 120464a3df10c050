"""`hpcopt train`."""

import argparse
import signal
import time

from hpcopt.cli.flags import add_settings, read_settings
from hpcopt.cli.under_mpi import ending_together
from hpcopt.errors import EXIT_DONE, EXIT_RESUMABLE
from hpcopt.system import signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    try:
        with signals.from_the_start(), ending_together() as world:
            from hpcopt.training.run import train

            summary = train(world.once(lambda: read_settings(args)), world, started=started)
    finally:
        for number in signals.STOP_SIGNALS:  # Once the run has ended, there is nothing left to ask.
            signal.signal(number, signal.SIG_IGN)
    return EXIT_DONE if summary["status"] == "completed" else EXIT_RESUMABLE
