"""Finds the sequences to score: the same that `train` holds out."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hpcopt.comm.group import Group
from hpcopt.config.groups.model import TINY
from hpcopt.config.option import Origin
from hpcopt.config.rules import check_settings
from hpcopt.config.settings import OPTIONS, Settings
from hpcopt.data.batches.corpus import Corpus, TokenSequences, open_corpus, without_cuts
from hpcopt.data.batches.pairs import Pairs
from hpcopt.data.batches.sequences import Derived
from hpcopt.data.prepare.prepare import Preparer, sources_of
from hpcopt.data.prepare.reuse import describe_change
from hpcopt.data.read.columns import COLUMN_SETTINGS, NAMING_SETTINGS
from hpcopt.errors import InputError
from hpcopt.store.run_folder import EVAL_TOKENS, TOKENS
from hpcopt.store.trained_model import TrainedModel
from hpcopt.system.console import progress_bar

DATA_SETTINGS = tuple(name for name, option in OPTIONS.items() if option.group == "data")
_COLUMNS = frozenset(NAMING_SETTINGS)
_FILES = frozenset({"data", "eval_data"})
_TOKENISING = _FILES | {*COLUMN_SETTINGS, "chat_template", "objective", "data_weights"}


@dataclass(frozen=True)
class HeldOut:
    sequences: TokenSequences
    seq_len: int
    lines: list[str]
    """What was read, dropped and cut."""


def data_settings(model: TrainedModel, asked: Settings) -> Settings:
    """What the user left open is as in the run, or for any other model as `train` would have it."""
    if model.checkpoint is None:
        if not asked.given & _FILES and model.name != TINY:
            raise InputError(
                f"{model.name} is no run, so it has no held-out data of its own. Name the training data with "
                "--data, or files to score whole with --eval-data."
            )
        return asked.restating(model=model.name).knowing(max_positions=model.spec.max_positions)
    # The checkpoint holds the template itself, and its file may be gone.
    names = set(DATA_SETTINGS) - {"chat_template"}
    names -= _FILES | {"objective", "data_weights", "encoding"} if asked.given & _FILES else set()
    names |= {"on_policy"} if "objective" in names and "objective" not in asked.given else set()
    names -= _COLUMNS if asked.given & _COLUMNS else set()
    return asked.layered(Origin.CHECKPOINT, model.settings.values(names))


def _tokenise(model: TrainedModel, settings: Settings, folder: Path) -> list[Path]:
    """The run's own token files serve where they still lie beside its checkpoints."""
    tokenizer, own = model.tokenizer(settings.chat_template), not settings.given & _TOKENISING
    run, files = _run_folder(model) if own else None, []
    needed = {TOKENS: own or not settings.eval_data, EVAL_TOKENS: settings.eval_data}
    with progress_bar("Tokenising") as progress:
        for name in filter(needed.get, needed):
            names = [path.name for _, path in sources_of(settings, Path(name))] if name == TOKENS else [name]
            if run and all((run / each).is_file() for each in names):
                files += [run / each for each in names]
            else:
                earlier = [run / each for each in names if (run / each).is_file()] if run else []
                preparer = Preparer(tokenizer, progress=progress, earlier=earlier, goes_on=True)
                files += preparer.prepare(settings, folder / name, held_out=name == EVAL_TOKENS)
    return files


def _run_folder(model: TrainedModel) -> Path | None:
    return model.checkpoint.path.absolute().parent.parent if model.checkpoint else None


def _token_files(model: TrainedModel, settings: Settings, folder: Path) -> list[Path]:
    try:
        return _tokenise(model, settings, folder)
    except InputError as error:
        if not settings.given & _FILES and model.checkpoint:
            raise InputError(f"The data of the run cannot be read; name it with --data. {error}") from None
        if settings.given & _COLUMNS or not any(getattr(settings, name) for name in _COLUMNS):
            raise
        with suppress(InputError):  # Other files need not have the columns that the run named.
            return _tokenise(model, settings.without(*_COLUMNS), folder)
        raise


def _open(model: TrainedModel, settings: Settings, files: list[Path], stack: ExitStack) -> HeldOut:
    def corpus_of(sources: list[Path], held_out: Path | None = None) -> Corpus:
        corpus = open_corpus(settings, model.spec.vocab, sources, held_out, _run_folder(model))
        return stack.enter_context(closing(corpus))

    if model.checkpoint and not settings.given & _TOKENISING:
        now = corpus_of(files[:-1], files[-1]) if settings.eval_data else corpus_of(files)
        if now.fingerprint != model.checkpoint.state.data_fingerprint:
            raise InputError(
                describe_change(model.checkpoint.state.data_sources, now.sources, model.checkpoint.path),
                "Its held-out split is gone: put the data back, or name files with --data or --eval-data.",
            )
    if not settings.eval_data and len((split := corpus_of(files)).held_out):
        lines = split.describe_data() + split.describe_held_out()
        if settings.given & _FILES:
            lines.append("  as `train` holds out of this data; --eval-data scores whole files")
        return HeldOut(split.held_out, settings.seq_len, lines)
    if not settings.eval_data and (files[1:] or not settings.given & (_FILES | {"val_split"})):
        raise InputError(f"The run of {model.name} held nothing out. Name files to score with --eval-data.")
    whole = corpus_of(files[-1:], files[-1])
    lines = whole.describe_eval_data() + whole.describe_held_out()
    if not settings.eval_data:
        lines.append("  `train` would hold nothing out of this data, so all of it is scored")
    return HeldOut(whole.held_out, settings.seq_len, lines)


@contextmanager
def open_held_out(model: TrainedModel, asked: Settings, world: Group) -> Iterator[HeldOut]:
    """Collective. Each node tokenises for itself, since temporary folders are not shared."""
    with ExitStack() as stack:
        node = world.split_by_node()
        with world.agreed():
            settings = data_settings(model, asked)
            if settings.samples:
                raise InputError(
                    f"{'--on-policy' if settings.on_policy else '--objective grpo'} has no targets to score.",
                    "Use `hpcopt generate --data --reward`, or name files with answers in --eval-data.",
                )
            check_settings(settings)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hpcopt-eval-")))
            files = _token_files(model, settings, folder) if node.rank == 0 else []
        files = node.bcast(files)
        node.free()
        with world.agreed():
            if not model.checkpoint or settings.given & _FILES:
                settings = without_cuts(settings.knowing(max_positions=model.spec.max_positions), files)
            held_out = _open(model, settings, files, stack)
        if isinstance(pairs := held_out.sequences, Pairs):
            scored = "the good answers are" if settings.is_marked else "of each pair, the chosen answer is"
            lines = [*held_out.lines, f"  {scored} scored"]
            held_out = HeldOut(Derived(len(pairs), pairs.chosen), held_out.seq_len, lines)
        yield held_out
