"""Tokenises the user's files once, into a token file."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from pathlib import Path

from hpcopt.config.settings import DataConfig
from hpcopt.data.columns import Columns
from hpcopt.data.data_file import digest
from hpcopt.data.encoder import Encoder
from hpcopt.data.examples import WARNING, Tally
from hpcopt.data.reader import ExampleReader, built_in_text
from hpcopt.data.sources import find_files, is_run_folder, training_files
from hpcopt.data.token_file import Contents, TokenFile, is_hdf5, write_tokens
from hpcopt.data.tokenizer import Tokenizer
from hpcopt.errors import InputError


def prepare(
    settings: DataConfig,
    tokenizer: Tokenizer,
    output: Path,
    progress: Callable[[int, int], None] | None = None,
    held_out: bool = False,
) -> Path:
    """Returns the token file to read: `output`, or the user's own if the data is prepared already.

    An `output` that exists is never replaced. It is reused if it was made from the same data, else refused.
    """
    tally = Tally()
    names = settings.eval_data if held_out else settings.data
    files = find_files(names, tally) if held_out else training_files(names, settings.eval_data, tally)
    if len(files) == 1 and is_hdf5(files[0]):
        _check_tokenizer(files[0], _contents(files[0]), tokenizer)
        return files[0]
    columns = [settings.text_column, settings.prompt_column, settings.completion_column]
    if output.exists():
        _check_reusable(output, names, files, columns, tokenizer)
        return output
    if settings.in_pairs and not files:
        raise InputError("--objective dpo needs preference pairs.", "Name their files with --data.")
    known = Columns(settings, held_out)
    reader, encoder = ExampleReader(files, known, tally), Encoder(tokenizer, tally)
    with write_tokens(output) as writer:
        for parts in encoder.encode(reader if files else built_in_text()):
            writer.write(parts)
            if progress and files:
                progress(reader.bytes_read, reader.total_bytes)
        contents = writer.contents
        unread = known.ignored, encoder.renderer.ignored_keys, encoder.renderer.ignored_variables
        if encoder.used_tokenizer:
            contents.notes = [WARNING + text for text in tokenizer.warnings]
        contents.notes += tally.lines() + [line for ignored in unread for line in ignored.lines()]
        _check_targets(contents, files)
        contents.columns, contents.pairs = columns, settings.in_pairs
        contents.sources = reader.digests
        contents.tokenizer = tokenizer.fingerprint if encoder.used_tokenizer else None
        contents.template = tokenizer.template_fingerprint if encoder.used_template else None
        contents.date = tokenizer.date.isoformat() if encoder.used_template and tokenizer.reads_date else None
    return output


def _contents(path: Path) -> Contents:
    with closing(TokenFile(path)) as file:
        return file.contents


def _named(files: Collection[object]) -> str:
    first = next(iter(files), "the built-in text")
    return f"{first}" + (f" (and {len(files) - 1:,} more)" if len(files) > 1 else "")


def _check_targets(contents: Contents, files: list[Path]) -> None:
    if contents.targets:
        return
    name, notes = _named(files), "".join(f"; {note}" for note in contents.notes)
    if not contents.rows:
        raise InputError(f"{name} holds no examples{notes}. Name a file with text or rows in it.")
    raise InputError(
        f"{name} has nothing to train on: none of its {contents.rows:,} rows has a target{notes}. A chat needs an "
        "assistant's message, and input_ids need a label other than -100 after their first token."
    )


def _check_tokenizer(path: Path, contents: Contents, tokenizer: Tokenizer) -> None:
    if not tokenizer.has_vocabulary:
        return  # There is nothing to compare with; the ids are still checked against the vocabulary's size.
    if contents.tokenizer is not None and contents.tokenizer != tokenizer.fingerprint:
        raise InputError(
            f"{path} was prepared with another tokenizer than this model's. Use the model that it was "
            "prepared for, or prepare the data again into a new file."
        )
    if contents.template is not None and contents.template != tokenizer.template_fingerprint:
        raise InputError(
            f"{path} was prepared with another chat template. Give the same --chat-template as then, or "
            "prepare the data again into a new file."
        )


def _check_reusable(
    output: Path, names: Sequence[str], files: list[Path], columns: list[str | None], tokenizer: Tokenizer
) -> None:
    if not is_hdf5(output):
        raise InputError(f"{output} exists and is not a token file. Remove it, or choose another name.")
    with closing(TokenFile(output)) as stored:
        contents = stored.contents
        if stored.format_version == 1:  # It took every file, and knew neither Arrow nor zstd.
            newer = (".arrow", ".feather", ".zst", ".zstd")
            files = [file for file in find_files(names, Tally()) if file.suffix.lower() not in newer]
    now, run = {str(file.absolute()): digest(file) for file in files}, output.parent
    if _are_other_files(contents.sources, now):
        made = f"{run} was trained on" if is_run_folder(run) else f"{output} was prepared from"
        raise InputError(
            f"{made} other files: {_named(contents.sources)}, not {_named(now)}.",
            "Name those, or start anew under another output name.",
        )
    if change := _changed_file(contents.sources, now):
        raise InputError(
            f"{change} since {output} was prepared.",
            "Put the data back as it was, or start anew under another output name.",
        )
    if contents.columns != columns:
        raise InputError(
            f"{output} was prepared from other columns. Give the same --text-column, --prompt-column and "
            "--completion-column as then, or start anew under another output name."
        )
    _check_tokenizer(output, contents, tokenizer)


def describe_change(before: dict[str, str], now: dict[str, str], checkpoint: Path) -> str:
    """Why the tokens are not those of the checkpoint."""
    if _are_other_files(before, now):
        return f"{checkpoint} was trained on other files: {_named(before)}, not {_named(now)}."
    return (
        f"{_changed_file(before, now) or 'The tokens of the data have changed'} since {checkpoint} was saved."
    )


def _are_other_files(before: dict[str, str], now: dict[str, str]) -> bool:
    return before != now and not (before.keys() & now.keys() or set(before.values()) & set(now.values()))


def _changed_file(before: dict[str, str], now: dict[str, str]) -> str | None:
    """Names a file whose content differs between two lists of sources. A move is no change."""
    old, new = Counter(before.values()), Counter(now.values())
    added, removed = new - old, old - new
    for name, content in now.items():
        if content in added and before.get(name) != content:
            moved = any(Path(other).name == Path(name).name for other in before.keys() - now.keys())
            return f"{name} has changed" if name in before or moved else f"{name} was added to the data"
    for name, content in before.items():
        if content in removed and now.get(name) != content:
            return f"{name} was removed from the data"
    return None
