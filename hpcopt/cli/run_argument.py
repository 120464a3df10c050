"""What the command lines of export, eval and generate share."""

import argparse
from collections.abc import Set

from hpcopt.config.settings import Settings


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run folder (its newest checkpoint), a checkpoint, a model's folder, a hub id or a PEFT adapter",
    )
    parser.add_argument(
        "--base", metavar="MODEL", help="where the base model of adapters is, if it has moved"
    )


def only(settings: Settings, names: Set[str]) -> Settings:
    """A run file also holds the optimizer and the layout of training, which do not apply here."""
    return settings.without(*settings.given - names)
