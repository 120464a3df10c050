"""`hpcopt generate`."""

import argparse
from collections.abc import Iterable
from dataclasses import fields, replace
from itertools import tee

from hpcopt.cli.flags import add_run, add_settings, only, read_settings
from hpcopt.cli.under_mpi import ending_together
from hpcopt.comm.group import Group
from hpcopt.errors import EXIT_DONE
from hpcopt.inference.generate import continuation, decoding, encode_prompt
from hpcopt.inference.loaded import MACHINE_SETTINGS, open_on_ranks
from hpcopt.inference.sampling import Sampling, as_text
from hpcopt.system.console import Display

_SAMPLING_HELP = {
    "max_new_tokens": "stop after so many tokens",
    "temperature": "sample at this temperature; 0 takes the likeliest token",
    "top_k": "sample among the likeliest so many tokens; 0 is all",
    "top_p": "sample among the likeliest tokens that make up this much probability",
    "seed": "seeds the sampling",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the text to continue, or to answer")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="whether the prompt is a user's turn in the chat template (default: if there is a template)",
    )
    for name, text in _SAMPLING_HELP.items():
        default = getattr(Sampling, name)
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(default),
            default=default,
            metavar="N" if isinstance(default, int) else "X",
            help=f"{text} (default: %(default)s)",
        )
    add_settings(parser, ("chat_template", *MACHINE_SETTINGS))
    parser.epilog = "A run computes in the --precision that it was trained in."


def run(args: argparse.Namespace) -> int:
    sampling = Sampling(**{field.name: getattr(args, field.name) for field in fields(Sampling)})
    sampling.check()
    with ending_together() as world:
        try:
            _generate(args, sampling, world)
        except BrokenPipeError as error:
            if world.size > 1:
                raise
            closed = error
        else:
            return EXIT_DONE
    raise closed  # The reader has gone, as after `| head`, which is no failure of a rank.


def _generate(args: argparse.Namespace, sampling: Sampling, world: Group) -> None:
    display, names = Display(world.rank == 0), {"chat_template", *vars(args)} - {"seed"}
    asked = world.once(lambda: only(read_settings(args), names))
    with open_on_ranks(args.run, args.base, world) as model:
        with world.agreed():
            tokenizer = model.tokenizer(asked.chat_template)
            chat = tokenizer.chat_template is not None if args.chat is None else args.chat
            prompt = encode_prompt(model, tokenizer, args.prompt, chat)
        room = min(sampling.max_new_tokens, model.spec.max_positions - len(prompt))
        limit = (
            "--max-new-tokens" if room == sampling.max_new_tokens else "the model's max_position_embeddings"
        )
        with decoding(model, asked, len(prompt), len(prompt) + room, world, display.warn) as next_logits:
            tokens = continuation(
                next_logits, prompt, replace(sampling, max_new_tokens=room), tokenizer.stop_tokens
            )
            shown, counted = tee(tokens)
            _stream(as_text(shown, tokenizer, () if chat else prompt), display.loud)
        if len(list(counted)) == room:
            display.warn(f"Cut off after {room:,} tokens, by {limit}.")


def _stream(pieces: Iterable[str], loud: bool) -> None:
    for piece in pieces:
        if loud:
            print(piece, end="", flush=True)
    if loud:
        print(flush=True)
