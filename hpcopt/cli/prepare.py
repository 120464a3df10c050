"""`hpcopt prepare`."""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

from hpcopt.cli.flags import add_settings, read_settings
from hpcopt.config.rules import check_settings
from hpcopt.config.settings import OPTIONS, Settings
from hpcopt.data.corpus import open_corpus
from hpcopt.data.prepare import prepare
from hpcopt.data.show import show_rows
from hpcopt.errors import EXIT_DONE, InputError
from hpcopt.store.start import find_start, for_new_run, tokenizer_for
from hpcopt.system.console import progress_bar
from hpcopt.system.paths import user_path

DATA_FLAGS = [name for name, option in OPTIONS.items() if option.group == "data" and name != "eval_data"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, metavar="FILE", help="the token file to write")
    parser.add_argument(
        "--show", type=int, default=0, metavar="N", help="print the first rows with their targets marked"
    )
    add_settings(parser, ["model", "revision", "adapter", "from_scratch", "grow_vocab", *DATA_FLAGS])
    parser.epilog = "--seq-len, --no-pack and --val-split change only the printed counts, not the file."


def run(args: argparse.Namespace) -> int:
    settings = for_new_run(read_settings(args))
    check_settings(settings)
    if not settings.data:
        raise InputError("There is nothing to prepare. Name the files with --data.")
    if args.show < 0:
        raise InputError(f"--show {args.show} is not a number of rows. Give 1 or more.")
    if args.output:
        path = _prepare_and_print(settings, user_path(args.output), args.show)
        print(f"The tokens are in {path}. Give that file to --data.")
    elif args.show:
        with tempfile.TemporaryDirectory() as folder:
            _prepare_and_print(settings, Path(folder, "tokens.h5"), args.show)
    else:
        raise InputError("Name the token file to write with --output, or only look at rows with --show 3.")
    return EXIT_DONE


def _prepare_and_print(settings: Settings, output: Path, rows: int) -> Path:
    source = find_start(settings).source
    tokenizer, existed = tokenizer_for(source, settings), output.exists()
    settings = settings.knowing(max_positions=source.spec.max_positions)
    with progress_bar("Tokenising") as progress:
        path = prepare(settings, tokenizer, output, progress)
    try:
        with closing(open_corpus(settings, source.spec.vocab, path)) as corpus:
            print(*corpus.describe(), sep="\n")
    except InputError:
        if not existed:
            output.unlink(missing_ok=True)
        raise
    for text in show_rows(path, tokenizer, rows):
        print(text)
    return path
