"""Finds the command, and turns its errors into one message and an exit status."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from hpcopt import __version__
from hpcopt.cli.help import add_help
from hpcopt.cli.under_mpi import report_once
from hpcopt.config.values import suggestion
from hpcopt.errors import EXIT_BAD_INPUT, EXIT_DONE, EXIT_FAILURE, HpcoptError, InputError

COMMANDS = {
    "train": "train or fine-tune a model; start it with mpirun or srun for several ranks",
    "plan": "say what fits, in which layout, and how long it will take",
    "prepare": "tokenise data once into a file that --data accepts",
    "eval": "held-out loss and token accuracy of a run, a checkpoint or a model",
    "generate": "answer a prompt, or a file of them, with a run or a model",
    "export": "write a Hugging Face model or a PEFT adapter",
    "inspect": "describe and verify a checkpoint, a plan or a pool",
    "doctor": "check this machine, alone or under a launcher",
    "sbatch": "write a Slurm batch script for a plan or a run file",
    "bench": "measure a cluster's network, compute, disks and training speed",
    "report": "draw runs, plans and benchmarks in one HTML file",
}
"""Each is a module here with `add_arguments(parser)` and `run(args)`, imported only when it is named."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help-all`.")


def _usage() -> str:
    commands = "".join(f"  {name:9} {text}\n" for name, text in COMMANDS.items())
    hint = "`hpcopt COMMAND --help` shows examples and its common flags."
    return f"usage: hpcopt COMMAND [flags]\n\n{commands}\n{hint}"


def parser_of(name: str) -> argparse.ArgumentParser:
    parser = _Parser(prog=f"hpcopt {name}", description=COMMANDS[name], allow_abbrev=False, add_help=False)
    add_help(parser, name)
    import_module(f"hpcopt.cli.{name}").add_arguments(parser)
    return parser


def _dispatch(name: str, words: Sequence[str]) -> int:
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}.{suggestion(name, COMMANDS)} See `hpcopt --help`.")
    parser = parser_of(name)
    args, unknown = parser.parse_known_args(words)
    if unknown:
        known = (option for action in parser._actions for option in action.option_strings)
        hint = suggestion(unknown[0].partition("=")[0], known)
        raise InputError(f"Unknown argument {unknown[0]}.{hint} See `hpcopt {name} --help-all`.")
    return int(import_module(f"hpcopt.cli.{name}").run(args))


def main(argv: Sequence[str] | None = None) -> int:
    # Batch jobs often run in the C locale, which has only ASCII.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] in ("-h", "--help", "--version"):
        print(f"hpcopt {__version__}" if words[:1] == ["--version"] else _usage())
        return EXIT_DONE if words else EXIT_BAD_INPUT
    try:
        return _dispatch(words[0], words[1:])
    except HpcoptError as error:
        return report_once(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as after `| head`; keep Python from complaining when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILURE
