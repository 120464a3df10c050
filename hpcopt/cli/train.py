"""`hpcopt train`."""

import argparse
import signal
import time
from contextlib import closing

from hpcopt.cli.flags import add_settings, read_settings
from hpcopt.cli.under_mpi import ending_together, report_once
from hpcopt.cluster.restarts import record_outcome, unlink_shared_memory
from hpcopt.comm.mpi import launched_as
from hpcopt.config.settings import Settings
from hpcopt.errors import EXIT_DONE, EXIT_RESUMABLE, HpcoptError
from hpcopt.system import signals
from hpcopt.system.watchdog import OuterWatchdog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    # Only the first rank reads the run file, so until it has, the flag alone counts.
    flags = Settings.of(**{name: value for name, value in vars(args).items() if name == "hang_timeout"})
    with closing(OuterWatchdog(flags.hang_seconds, launched_as()[0])) as watchdog:
        try:
            return _train(args, watchdog)
        except HpcoptError as error:
            return report_once(error)


def _train(args: argparse.Namespace, watchdog: OuterWatchdog) -> int:
    started = time.monotonic()
    try:
        with signals.from_the_start(), ending_together() as world:
            from hpcopt.training.run import train

            settings = world.once(lambda: read_settings(args))
            with world.agreed():
                watchdog.timeout = settings.hang_seconds
            unlink_shared_memory()  # All ranks have agreed, so all have started MPI.
            summary = train(settings, world, started=started)
            if world.rank == 0:
                record_outcome(summary["status"])
            world.barrier()  # A frozen rank is noticed here, and not by the alarm, which prints no cause.
    finally:
        for number in signals.STOP_SIGNALS:  # Once the run has ended, there is nothing left to ask.
            signal.signal(number, signal.SIG_IGN)
    return EXIT_DONE if summary["status"] == "completed" else EXIT_RESUMABLE
