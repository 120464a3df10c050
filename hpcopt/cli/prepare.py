"""`hpcopt prepare`. It starts MPI only under a launcher."""

import argparse
import re
import shutil
import tempfile
from contextlib import closing, nullcontext
from pathlib import Path

from hpcopt.cli.flags import add_settings, flag_adder, read_settings
from hpcopt.cli.under_mpi import ending_together
from hpcopt.comm.mpi import launched_as
from hpcopt.config.rules import check_settings
from hpcopt.config.settings import OPTIONS, Settings
from hpcopt.data.batches.corpus import index_corpus, open_corpus, without_cuts
from hpcopt.data.prepare.parts import PrepareShare
from hpcopt.data.prepare.prepare import Preparer, sources_of
from hpcopt.data.prepare.show import show_rows
from hpcopt.data.team import ALONE, Team
from hpcopt.data.tokenizer.tokenizer import Tokenizer
from hpcopt.data.tokens.token_format import INDEX, PARTS
from hpcopt.errors import EXIT_DONE, InputError
from hpcopt.layout.spec import ModelSpec
from hpcopt.store.start import find_start, for_new_run, tokenizer_for
from hpcopt.system.console import Display
from hpcopt.system.paths import user_path

DATA_FLAGS = [name for name, option in OPTIONS.items() if option.group == "data" and name != "eval_data"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    add("--output FILE", "the token file to write", type=Path)
    add("--show N", "print the first rows with their targets marked", type=int, default=0)
    add("--shard I/N", "do one of N shares, counted from 0; the last to end writes --output")
    model = ["model", "revision", "adapter", "from_scratch", "tokenizer", "grow_vocab"]
    add_settings(parser, [*model, *DATA_FLAGS])
    parser.epilog = (
        "Under mpirun or srun all ranks share the work, and the same command goes on where it was stopped. "
        "--seq-len, --no-pack and --val-split change the printed counts and the packing index, not the file."
    )


def run(args: argparse.Namespace) -> int:
    with ending_together() if launched_as()[1] > 1 else nullcontext(ALONE) as team:
        settings, shard = team.once(lambda: _read(args))
        if args.output:
            _prepare(settings, team.once(lambda: user_path(args.output)), args.show, team, shard, keeps=True)
        else:
            with team.agreed(), tempfile.TemporaryDirectory() as folder:
                if team.rank == 0:  # Other nodes could not reach its temporary folder.
                    _prepare(settings, Path(folder, "tokens.h5"), args.show, ALONE, None, keeps=False)
    return EXIT_DONE


def _read(args: argparse.Namespace) -> tuple[Settings, PrepareShare | None]:
    settings = for_new_run(read_settings(args))
    check_settings(settings)
    if not settings.data:
        raise InputError("There is nothing to prepare. Name the files with --data.")
    if settings.samples:
        raise InputError(
            f"--objective {settings.objective} takes no token file.", "Give the prompts to `train`."
        )
    if args.show < 0:
        raise InputError(f"--show {args.show} is not a number of rows. Give 1 or more.")
    if not args.output and (args.shard is not None or not args.show):
        raise InputError("Name the token file to write with --output, or only look at rows with --show 3.")
    if args.shard is None:
        return settings, None
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", args.shard.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise InputError(f"--shard is {args.shard!r}.", "Give I/N with I from 0 to N - 1, like 0/8.")
    return settings, PrepareShare(int(found[1]), int(found[2]))


def _model(settings: Settings) -> tuple[ModelSpec, Tokenizer]:
    source = find_start(settings).source
    return source.spec, tokenizer_for(source, settings)


def _prepare(
    settings: Settings, output: Path, rows: int, team: Team, shard: PrepareShare | None, keeps: bool
) -> None:
    display, sources = Display(loud=team.rank == 0), sources_of(settings, output)
    spec, tokenizer = team.once(lambda: _model(settings))
    settings = settings.knowing(max_positions=spec.max_positions)
    new = [path for _, path in sources if team.rank == 0 and not path.exists()]
    with display.progress("Tokenising") as progress:
        paths = Preparer(tokenizer, team, progress, display.say, shard).prepare(settings, output)
    if not paths:
        display.say(
            f"This shard is done, and the last to end writes {output}. If none does, run the command without --shard."
        )
        return

    def describe() -> None:
        with closing(open_corpus(settings, spec.vocab, paths)) as corpus:
            display.say("\n".join(corpus.describe()))
        for path in paths:
            for text in show_rows(path, tokenizer, rows, settings.seq_len):
                print(text)

    try:
        settings = team.once(lambda: without_cuts(settings, paths))
        index_corpus(team, settings, spec.vocab, paths, say=display.say)
        team.once(describe)
    except InputError:
        for path in new:
            path.unlink(missing_ok=True)
            shutil.rmtree(path.with_name(path.name + INDEX), ignore_errors=True)
        raise
    if keeps:
        folders = [folder for path in paths if (folder := path.with_name(path.name + PARTS)).is_dir()]
        which = "those files" if paths[1:] else "that file"
        display.say(f"The tokens are in {' '.join(map(str, paths))}. Give {which} to --data.")
        for folder in folders:
            display.say(f"Keep {folder} beside it: that folder holds the tokens, and the file lists them.")
