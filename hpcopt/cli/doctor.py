"""`hpcopt doctor`."""

import argparse
import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hpcopt.cli.under_mpi import ending_together
from hpcopt.cluster.doctor import Doctor, Finding
from hpcopt.errors import EXIT_DONE, EXIT_FAILURE
from hpcopt.hdf5.writer import route
from hpcopt.system.console import Display

_SECONDS_A_CHECK = 180


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dir", default=".", help="where to try a parallel write (default: the current folder)"
    )
    parser.add_argument("--json", action="store_true", help="print the ranks and findings as JSON")
    parser.epilog = "The exit status is 1 if there is a problem. Warnings leave it at 0."


@contextmanager
def _in_time(check: str, rank: int) -> Iterator[None]:
    def give_up() -> None:
        text = (
            f"hpcopt: error: rank {rank} is stuck in the {check} check. Its MPI may have picked a network that "
            "the nodes do not share: load the site's MPI module, or name the interface (see docs/slurm.md).\n"
        )
        os.write(2, text.encode())
        os._exit(EXIT_FAILURE)

    timer = threading.Timer(_SECONDS_A_CHECK, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _table(ranks: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    width = max(4, *(len(rank["host"]) for rank in ranks))
    yield f"rank  {'host':{width}}  cores  threads  GPU"
    for rank in ranks:
        gpu = rank["gpu"] or "none"
        yield f"{rank['rank']:4}  {rank['host']:{width}}  {rank['cores']:5}  {rank['threads']:7}  {gpu}"


def _line(finding: Finding) -> str:
    remedy = f"\n{'':20}{finding.remedy}" if finding.remedy else ""
    return f"{finding.level:9}{finding.check:11}{finding.text}{remedy}"


def run(args: argparse.Namespace) -> int:
    findings: list[Finding] = []
    with ending_together() as world:
        say = Display(loud=world.rank == 0 and not args.json).say
        with _in_time("first", world.rank):
            doctor = Doctor(world, Path(args.dir).expanduser().absolute())
        say("\n".join([*_table(doctor.ranks), ""]))
        for name, check in doctor.checks().items():
            with _in_time(name, world.rank):
                for finding in check():
                    findings.append(finding)
                    say(_line(finding))
        problems = world.bcast(sum(finding.level == "problem" for finding in findings))
        say(f"\n{problems or 'No'} problem{'s' * (problems != 1)} found.")
        if args.json and world.rank == 0:
            report = {"ok": not problems, "hdf5_route": route(), "ranks": doctor.ranks}
            print(json.dumps(report | {"findings": list(map(asdict, findings))}, indent=2), flush=True)
        world.barrier()
    return EXIT_FAILURE if problems else EXIT_DONE
