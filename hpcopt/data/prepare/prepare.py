"""From the user's files to the token files that a run reads."""

import os
import platform
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

from hpcopt.config.groups.data import DataConfig
from hpcopt.data.prepare.parts import (
    WORTH_KEEPING,
    PrepareJob,
    PrepareShare,
    Progress,
    check_targets,
    mark_in_use,
)
from hpcopt.data.prepare.reuse import (
    check_reusable,
    check_sources,
    check_usable,
    named,
    open_output,
)
from hpcopt.data.read.examples import Tally
from hpcopt.data.read.sources import files_of_sources, find_files, training_files
from hpcopt.data.team import ALONE, Team
from hpcopt.data.tokenizer.tokenizer import Tokenizer
from hpcopt.data.tokens.megatron import MegatronFile, pair_stamp
from hpcopt.data.tokens.token_file import TokenFile, contents_at, is_hdf5, is_prepared, open_prepared
from hpcopt.data.tokens.token_format import INDEX, PARTS, READ_AS_NOW, Contents, TokenPart
from hpcopt.data.tokens.token_writer import write_tokens
from hpcopt.errors import InputError
from hpcopt.system.privacy import closed_bits, restrict

T = TypeVar("T")

_MOST_NOTES = 24


def sources_of(settings: DataConfig, output: Path) -> list[tuple[DataConfig, Path]]:
    """With --data-weights, each entry of --data is prepared by itself, into a file with its number."""
    if len(settings.data_weights) < 2:
        return [(settings, output)]
    return [
        (settings.restating(data=(entry,)), output.with_name(f"{output.stem}-{number}{output.suffix}"))
        for number, entry in enumerate(settings.data)
    ]


def prepare(settings: DataConfig, tokenizer: Tokenizer, output: Path, held_out: bool = False) -> Path:
    """One source, in this process."""
    [path] = Preparer(tokenizer).prepare(settings, output, held_out)
    return path


@dataclass(frozen=True)
class Preparer:
    tokenizer: Tokenizer
    team: Team = ALONE
    progress: Progress | None = None
    say: Callable[[str], None] = lambda _: None
    shard: PrepareShare | None = None
    earlier: Sequence[Path] = ()
    """Another run's token files. One that is of the same data is taken over."""
    goes_on: bool = False
    """Whether a stored run goes on, which keeps its tokens however its data would be read now."""

    def prepare(self, settings: DataConfig, output: Path, held_out: bool = False) -> list[Path]:
        """Collective. The token file of each source: after `output`, or the user's own, once all shards are done.

        One that exists is never replaced. It is reused if it was made from the same data, else refused.
        """
        sources = [(settings, output)] if held_out else sources_of(settings, output)

        @cache
        def found() -> list[tuple[list[Path], Tally]]:
            tally = Tally()
            if held_out:
                return [(find_files(settings.eval_data, tally), tally)]
            if sources[1:]:
                return files_of_sources(settings.data, settings.eval_data)
            return [(training_files(settings.data, settings.eval_data, tally), tally)]

        def made(number: int) -> Path | None:
            source, path = sources[number]
            work = self.team.once(lambda: self._find_work(source, path, held_out, *found()[number]))
            if isinstance(work, Path):
                return work
            if done := len(work.own) - len(work.left):
                self.say(f"Going on with {path}: {done:,} of {len(work.own):,} parts were done before")
            return path if work.run(self.tokenizer, self.team, self.progress or (lambda *_: None)) else None

        paths = list(filter(None, map(made, range(len(sources)))))
        with self.team.agreed():
            for path in paths:
                if not path.exists():
                    raise InputError(
                        f"{path.parent} is not shared: rank {self.team.rank}, on {platform.node()}, does not find "
                        f"{path.name} in it.",
                        "Use a folder on a file system that all nodes see.",
                    )
        return paths if len(paths) == len(sources) else []

    def _find_work(
        self, settings: DataConfig, output: Path, held_out: bool, files: list[Path], tally: Tally
    ) -> PrepareJob | Path:
        names = settings.eval_data if held_out else settings.data
        own = output if output.exists() else self._earlier_by_name.get(output.name)
        kept = _read_otherwise(own) if own and self.goes_on else None
        if kept:
            files = self._files_of(kept, names, files)
        if names and not files:
            raise InputError(
                f"The other sources have all the files of {names[0]}.", "Drop it, and its weight."
            )
        if len(files) == 1 and is_hdf5(files[0]):
            check_usable(files[0], contents_at(files[0]), self.tokenizer)
            return files[0]
        if files and all(map(is_prepared, files)):
            if not _lists_untouched_pairs(output, files):
                _write_list(output, self._listed(files, tally), files)
            return output
        if output.exists():
            check_reusable(output, files, settings, self.tokenizer)
            if not kept and (contents := _read_otherwise(output)):
                self._check_read_alike(output, contents, settings, held_out, files)
            _close_like(output, files)
            return output
        other = own if kept else self._earlier_by_sources.get(tuple(str(file.absolute()) for file in files))
        with suppress(InputError, OSError):
            if other and contents_at(other).suits(settings):
                check_reusable(other, files, settings, self.tokenizer)
                _link(other, contents_at(other), output)
                _close_like(output, files)
                return output
        if settings.in_pairs and not files:
            raise InputError(
                f"--objective {settings.objective} needs {'marked answers' if settings.is_marked else 'pairs'}.",
                "Name their files with --data.",
            )
        return PrepareJob(settings, held_out, files, tally, output, self.tokenizer, self.shard)

    @cached_property
    def _earlier_by_name(self) -> dict[str, Path]:
        return {path.name: path for path in self.earlier}

    @cached_property
    def _earlier_by_sources(self) -> dict[tuple[str, ...], Path]:
        found = {}
        for path in self.earlier:
            with suppress(InputError), closing(TokenFile(path)) as file:
                if file.format_version >= READ_AS_NOW:
                    found[tuple(file.contents.sources)] = path
        return found

    def _files_of(self, kept: Contents, names: Sequence[str], today: list[Path]) -> list[Path]:
        """Earlier releases found other files in a folder or glob. These are theirs, where they lay or moved."""
        every, stored = find_files(names, Tally()), kept.sources
        bare = {Path(name).name for name in stored}
        in_place = [file for file in every if str(file.absolute()) in stored]
        moved = ([file for file in files if file.name in bare] for files in (every, today))
        files = next((files for files in (in_place, today, *moved) if len(files) == len(stored)), today)
        if further := set(today) - set(files):
            self.say(f"The run keeps the tokens that it began with, which lack {named(sorted(further))}")
        return files

    def _check_read_alike(
        self, output: Path, before: Contents, settings: DataConfig, held_out: bool, files: list[Path]
    ) -> None:
        """Little data is read again to find out."""
        if sum(file.stat().st_size for file in files) < WORTH_KEEPING:
            self.tokenizer.keep_date(before.date)
            with tempfile.TemporaryDirectory() as folder:
                now = prepare(settings, self.tokenizer, Path(folder, output.name), held_out=held_out)
                if contents_at(now).fingerprint == before.fingerprint:
                    return
        raise InputError(
            f"{output} was prepared by an earlier release, which read some rows otherwise.",
            "Start anew under another output name, or give that file to --data to train it as it is.",
        )

    def _listed(self, files: Sequence[Path], tally: Tally) -> Contents:
        """Of a token file that leaves the tokens of others where they are."""
        parts, each = [], []
        for path in files:
            with closing(open_prepared(path)) as file:
                each.append(own := file.contents)
                stamp = file.stamp if isinstance(file, MegatronFile) else None
            check_usable(path, own, self.tokenizer)
            if own.unfinished:
                raise InputError(f"{path} is only a part of a token file.", "Name the file that lists it.")
            folder = path.resolve().parent
            whole = TokenPart(str(path.absolute()), own.fingerprint, own.rows, own.tokens, stamp=stamp)
            parts += [part._replace(path=str(folder / part.path)) for part in own.parts] or [whole]
        notes = list(dict.fromkeys(note for own in each for note in own.notes))
        if (more := len(notes) - _MOST_NOTES) > 0:
            notes[_MOST_NOTES:] = [
                f"and {more:,} more notes, which `hpcopt prepare --show 1` prints for each file"
            ]
        contents = replace(
            Contents.joined(parts, each),
            sources={str(path.absolute()): own.fingerprint for path, own in zip(files, each, strict=True)},
            notes=tally.lines() + notes,
            pairs=_shared(files, [own.pairs for own in each], "--objective") or False,
            marked=_shared(files, [own.marked for own in each], "--objective") or False,
            tokenizer=_shared(files, [own.tokenizer for own in each], "tokenizer"),
            template=_shared(files, [own.template for own in each], "chat template"),
            date=next((own.date for own in each if own.date), None),
        )
        check_targets(contents, files)
        return contents


def _read_otherwise(path: Path) -> Contents | None:
    """Of a token file that an earlier release made."""
    with open_output(path) as file:
        return file.contents if file.format_version < READ_AS_NOW else None


def _close_like(output: Path, sources: Sequence[Path]) -> None:
    """They may have been closed since it was made."""
    closed = closed_bits(sources, output)
    for suffix in ("", PARTS, INDEX):
        restrict(output.with_name(output.name + suffix), closed)


def _shared(files: Sequence[Path], values: list[T | None], what: str) -> T | None:
    known = [(file, value) for file, value in zip(files, values, strict=True) if value is not None]
    for file, value in known:
        if value != known[0][1]:
            raise InputError(
                f"{file} was prepared with another {what} than {known[0][0]}.", "Prepare them alike."
            )
    return known[0][1] if known else None


def _lists_untouched_pairs(output: Path, files: Sequence[Path]) -> bool:
    """Then a resume need not sample Megatron's files again, which takes 32 scattered reads for each."""
    if not is_hdf5(output):
        return False
    parts = contents_at(output).parts
    return [part.path for part in parts] == [str(path.absolute()) for path in files] and all(
        part.stamp and part.stamp == pair_stamp(Path(part.path)) for part in parts
    )


def _write_list(output: Path, contents: Contents, files: Sequence[Path]) -> None:
    """One that is there is written again only where the same files have moved."""
    if output.exists():
        with open_output(output) as file:
            before = file.contents
        if before.fingerprint != contents.fingerprint:
            check_sources(output, before, contents.sources)
            raise InputError(
                f"{output} has these files in another order.", "Name them as they were named then."
            )
        if before.parts == contents.parts:
            return
    with write_tokens(output, files) as writer:
        writer.contents = contents


def _link(other: Path, contents: Contents, output: Path) -> None:
    """Hard links take no room, and outlive the other run."""
    links = {other.parent / part.path: output.parent / part.path for part in contents.parts}
    for index in other.with_name(other.name + INDEX).glob("[!.]*"):
        links[index] = output.with_name(output.name + INDEX) / index.name
    for old, new in links.items():
        new.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            os.link(old, new)
    if contents.parts:
        mark_in_use((output.parent / contents.parts[0].path).parent)
    os.link(other, output)
