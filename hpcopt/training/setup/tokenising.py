"""A run's token files: all ranks make what is missing of them, and of their indexes."""

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from hpcopt.comm.group import Group
from hpcopt.config.option import Origin
from hpcopt.config.settings import Settings
from hpcopt.data.batches.corpus import index_corpus
from hpcopt.data.prepare.parts import WORTH_KEEPING
from hpcopt.data.prepare.prepare import Preparer
from hpcopt.data.read.columns import COLUMN_SETTINGS
from hpcopt.data.tokens.token_format import INDEX
from hpcopt.store.checkpoint import Checkpoint
from hpcopt.store.kept_tokenizer import files_to_keep
from hpcopt.store.run_folder import EVAL_TOKENS, TOKENS, RunFolder, holds_run
from hpcopt.store.start import Start, tokenizer_for
from hpcopt.system.console import Display

_ANY_TOKENS = TOKENS.replace(".", "*.")
"""Matches the numbered files of a mixture too."""


class TokenFiles(NamedTuple):
    sources: list[Path]
    held_out: Path | None


def tokenise(
    settings: Settings,
    start: Start,
    checkpoint: Checkpoint | None,
    path: Path,
    world: Group,
    display: Display,
) -> tuple[TokenFiles, dict[str, str]]:
    """Collective. `path` is the run folder. Rank 0 also gets the tokenizer's files that checkpoints keep."""
    source = start.source
    tokenizer = world.once(lambda: tokenizer_for(source, settings))
    tokenizer.keep_date(checkpoint.state.date if checkpoint else None)

    # A run that goes on from another's checkpoint need not tokenise the same data again.
    other = checkpoint.path.absolute().parent.parent if checkpoint and world.rank == 0 else None
    keeps_data = not settings.branch or all(
        settings.origin(name) >= Origin.CHECKPOINT for name in ("data", *COLUMN_SETTINGS)
    )
    goes_on = world.once(lambda: bool(checkpoint and keeps_data) or holds_run(path))
    with display.progress("Tokenising") as progress:

        def prepare(name: str, pattern: str) -> list[Path]:
            earlier = sorted(other.glob(pattern)) if other and other != path.absolute() else []
            preparer = Preparer(tokenizer, world, progress, display.say, None, earlier, goes_on)
            return preparer.prepare(settings, path / name, held_out=name == EVAL_TOKENS)

        sources = prepare(TOKENS, _ANY_TOKENS)
        files = TokenFiles(sources, prepare(EVAL_TOKENS, EVAL_TOKENS)[0] if settings.eval_data else None)
    index_corpus(world, settings, source.spec.vocab, *files, spare=path, say=display.say)
    with world.agreed():
        kept = files_to_keep(tokenizer, source, sources) if world.rank == 0 else {}
        if world.rank == 0 and not checkpoint:
            start.check_markers(tokenizer, settings, sources)
    return files, kept


def remove_if_refused(folder: RunFolder | None, stack: ExitStack) -> None:
    """A run that never begins leaves no token file. Parts, and a mixture's large sources, stay: they took long."""
    if folder is None:
        return

    def present() -> set[Path]:
        return {*folder.path.glob(_ANY_TOKENS), *folder.path.glob(f"*{INDEX}")}

    def remove(before: set[Path]) -> None:
        with suppress(OSError):
            for path in () if folder.metrics else present() - before:
                if path.suffix == INDEX:
                    shutil.rmtree(path)
                elif path.stat().st_size < WORTH_KEEPING:
                    path.unlink()

    stack.callback(remove, present())
