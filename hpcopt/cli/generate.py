"""`hpcopt generate`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, fields, replace
from itertools import chain, tee

from hpcopt.cli.flags import add_run, add_settings, flag_adder, only, read_settings
from hpcopt.cli.under_mpi import ending_together
from hpcopt.comm.group import Group
from hpcopt.config.groups.base import flag
from hpcopt.config.settings import Settings
from hpcopt.config.values import refuse_empty
from hpcopt.data.read.columns import COLUMN_SETTINGS
from hpcopt.data.rewards import BUILT_IN
from hpcopt.errors import EXIT_DONE, EXIT_RESUMABLE, InputError
from hpcopt.inference.answering import BATCH_SIZE, AnswerRequest, Report, answer_files
from hpcopt.inference.generate import Capacity, continuation, encode_prompt, generating
from hpcopt.inference.loaded import MACHINE_SETTINGS, open_on_ranks
from hpcopt.inference.prompts import is_chat
from hpcopt.inference.sampling import Sampling, as_text
from hpcopt.system import signals
from hpcopt.system.console import Display, format_seconds
from hpcopt.system.paths import user_path

_SAMPLING_HELP = {
    "max_new_tokens": "stop after so many tokens",
    "temperature": "sample at this temperature; 0 takes the likeliest token",
    "top_k": "sample among the likeliest so many tokens; 0 is all",
    "top_p": "sample among the likeliest tokens that make up this much probability",
    "seed": "seeds the sampling",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add = flag_adder(parser.add_mutually_exclusive_group(required=True))
    add("--prompt TEXT", "the text to continue, or to answer")
    add(
        "--data PATH",
        "files, folders or globs whose prompts to answer, in any form that `train` reads",
        dest="files",
        nargs="+",
        action="extend",
    )
    add = flag_adder(parser)
    add(
        "--chat",
        "whether the prompt is a user's turn in the chat template (default: if there is a template)",
        action=argparse.BooleanOptionalAction,
    )
    add("--system TEXT", "a system message before each prompt; it implies --chat")
    for name, text in _SAMPLING_HELP.items():
        default = getattr(Sampling, name)
        metavar = "N" if isinstance(default, int) else "X"
        add(f"{flag(name)} {metavar}", f"{text} (default: %(default)s)", type=type(default), default=default)
    add = flag_adder(parser.add_argument_group("with --data"))
    add("--output FILE.jsonl", "a new file for the answers, in the order of the prompts")
    add(
        "--reward NAME",
        f"score each answer by the sum of these: {', '.join(BUILT_IN)}, or FILE.py:FUNCTION",
        nargs="+",
        action="extend",
        dest="rewards",
    )
    add("--resume", "answer only what --output still lacks", dest="resuming", action="store_true")
    add(
        "--batch-size N",
        f"prompts that a replica answers at once (default: {BATCH_SIZE}, or fewer while they are long)",
        type=int,
    )
    add("--json", "print the counts as JSON", action="store_true")
    add_settings(parser, ("chat_template", *COLUMN_SETTINGS, *MACHINE_SETTINGS))
    parser.epilog = (
        "A run computes in the --precision that it was trained in, and reads the columns that it named."
    )


def _check_flags(args: argparse.Namespace) -> None:
    with_data = {"output": args.output, "batch_size": args.batch_size, "reward": args.rewards}
    with_data |= {"resume": args.resuming or None, "json": args.json or None}
    with_data |= {name: vars(args).get(name) for name in COLUMN_SETTINGS}
    for name, value in (with_data | {"data": args.files}).items():
        refuse_empty(name, value)
        if value is not None and not args.files:
            raise InputError(f"{flag(name)} would be ignored with --prompt.", "Drop it, or use --data.")
    if args.files and args.output is None:
        raise InputError("--data needs a file for the answers.", "Name one, as in --output answers.jsonl.")
    if args.batch_size is not None and args.batch_size < 1:
        raise InputError(f"--batch-size is {args.batch_size}.", "Give 1 or more.")


def _asked(args: argparse.Namespace, world: Group) -> Settings:
    names = {"chat_template", *COLUMN_SETTINGS, *vars(args)} - {field.name for field in fields(Sampling)}
    return world.once(lambda: only(read_settings(args), names))


def run(args: argparse.Namespace) -> int:
    sampling = Sampling(**{field.name: getattr(args, field.name) for field in fields(Sampling)})
    sampling.check()
    _check_flags(args)
    if args.files:
        with signals.from_the_start(), ending_together() as world:
            return _answer(args, sampling, world)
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
    display, asked = Display(world.rank == 0), _asked(args, world)
    with open_on_ranks(args.run, args.base, world, args.run_revision) as model:
        if model.remarks and display.loud:  # Standard output holds the answer alone.
            print(f"Model: {model.description}", file=sys.stderr)
        with world.agreed():
            tokenizer = model.tokenizer(asked.chat_template)
            if (chat := is_chat(args.chat, args.system)) is None:
                chat = tokenizer.chat_template is not None
            prompt = encode_prompt(model, tokenizer, args.prompt, chat, args.system)
        room = min(sampling.max_new_tokens, model.spec.max_positions - len(prompt))
        limit = (
            "--max-new-tokens" if room == sampling.max_new_tokens else "the model's max_position_embeddings"
        )
        with generating(
            model, asked, Capacity(1, len(prompt), len(prompt) + room), world, display.warn
        ) as generator:
            tokens = continuation(
                generator, prompt, replace(sampling, max_new_tokens=room), tokenizer.stop_tokens
            )
            shown, counted = tee(tokens)
            for piece in chain(as_text(shown, tokenizer, () if chat else prompt), ["\n"]):
                if display.loud:
                    print(piece, end="", flush=True)
        if len(list(counted)) == room:
            display.warn(f"Cut off after {room:,} tokens, by {limit}.")


def _answer(args: argparse.Namespace, sampling: Sampling, world: Group) -> int:
    display, asked = Display(world.rank == 0), _asked(args, world)
    output = world.once(lambda: user_path(args.output))
    request = AnswerRequest(
        args.files,
        output,
        sampling,
        args.chat,
        args.batch_size,
        args.resuming,
        args.system,
        args.rewards or (),
    )
    with (
        redirect_stdout(sys.stderr if args.json else sys.stdout),
        open_on_ranks(args.run, args.base, world, args.run_revision) as model,
    ):
        report = answer_files(model, asked, request, world, display)
        _describe(report, request, display)
    if args.json and display.loud:
        counts = report.counts
        share = counts.exact_matches / counts.compared if counts.compared else None
        facts = {"model": model.name, "output": str(output), "prompts": report.prompts, **asdict(counts)}
        reward = counts.reward_sum / counts.rewarded if counts.rewarded else None
        facts |= {"exact_match": share, "reward": reward, "seconds": report.seconds}
        print(json.dumps(facts, indent=2))
    return EXIT_RESUMABLE if report.stopped_by else EXIT_DONE


def _describe(report: Report, request: AnswerRequest, display: Display) -> None:
    counts = report.counts
    if report.stopped_by:
        display.say(
            f"Stopped by {report.stopped_by}, with {counts.answers:,} of {report.prompts:,} answers in "
            f"{request.output}. Add --resume to go on."
        )
        return
    if counts.cut_off:
        display.warn(
            f"{counts.cut_off:,} of the answers were cut off, by --max-new-tokens {request.sampling.max_new_tokens} "
            "or the model's max_position_embeddings."
        )
    display.say(
        f"Finished in {format_seconds(report.seconds)}. Answers: {counts.answers:,}, of "
        f"{counts.generated_tokens:,} tokens, in {request.output}"
    )
    if counts.rewarded:
        display.say(
            f"Mean reward: {counts.reward_sum / counts.rewarded:.4f}, over {counts.rewarded:,} answers"
        )
    elif request.rewards:
        display.warn(
            "No answer got a reward. The built-in ones need a row's own answer; name it with --completion-column."
        )
    if counts.compared:
        share, rest = counts.exact_matches / counts.compared, counts.answers - counts.compared
        others = f"; rows without an answer to compare: {rest:,}" if rest else ""
        display.say(f"Exact matches: {counts.exact_matches:,} of {counts.compared:,} ({share:.1%}){others}")
    elif not request.rewards:
        display.say(
            "No row has an answer to compare. If a column holds them, name it with --completion-column."
        )
