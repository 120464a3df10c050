"""Tokenises each unit of the data into a part, on many ranks or in many jobs, and joins the parts."""

import hashlib
import heapq
import json
import os
import platform
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hpcopt import __version__
from hpcopt.config.groups.data import DataConfig
from hpcopt.data.prepare.encoder import Encoder
from hpcopt.data.prepare.findings import add_up
from hpcopt.data.prepare.reuse import named
from hpcopt.data.read.columns import Columns, how_read
from hpcopt.data.read.data_file import stamp_of
from hpcopt.data.read.examples import Tally
from hpcopt.data.read.reader import ExampleReader, built_in_text
from hpcopt.data.read.slices import Unit, bytes_to_read, divide, line_at, size_of
from hpcopt.data.team import Team
from hpcopt.data.tokenizer.tokenizer import Tokenizer
from hpcopt.data.tokens.token_file import Joined, TokenFile
from hpcopt.data.tokens.token_format import FORMAT_VERSION, IN_THOSE_FOLDERS, PARTS, Contents, TokenPart
from hpcopt.data.tokens.token_writer import TokenWriter, remove_partial_files, write_tokens, writing
from hpcopt.errors import InputError
from hpcopt.system.resources import allowed_cpus

MOST_TOKENS_IN_ONE_FILE = 1 << 30
"""One rank copies the parts into one file. Beyond this that would take too long, so they stay."""
WORTH_KEEPING = 1 << 26
"""Bytes of data whose finished parts outlive a refusal."""
_ROWS_A_COPY = 1 << 18
_DATE, _JOINING, _IN_USE = "date", "joining", "in-use"

Progress = Callable[[int, int], None]


class PrepareShare(NamedTuple):
    number: int
    total: int


class PrepareJob:
    """Rank 0 makes it, and every rank gets a copy."""

    def __init__(
        self,
        settings: DataConfig,
        held_out: bool,
        files: list[Path],
        tally: Tally,
        output: Path,
        tokenizer: Tokenizer,
        shard: PrepareShare | None,
    ) -> None:
        self._settings, self._held_out, self._files, self._tally = settings, held_out, files, tally
        self._output, self._shard = output, shard
        self._units, self._step = divide(files, Columns(settings, held_out))
        self._folder = output.with_name(output.name + PARTS)
        self._new_folders = [folder for folder in output.parents if not folder.exists()]
        self._failed = self._folder / f"failed-{uuid.uuid4().hex[:8]}"
        self._is_direct = len(self._units) == 1 and shard is None
        self._date: str | None = None
        """What the first job gave a template that asks for the date."""
        if not self._is_direct:
            with writing(output):
                self._folder.mkdir(parents=True, exist_ok=True)
            if tokenizer.reads_date:
                now = tokenizer.date.isoformat()
                self._date = self._first_written(_DATE, now) or now
        self._names = [self._name(unit, tokenizer) for unit in self._units]
        self._sizes = [size_of(unit) for unit in self._units]
        everything = range(len(self._units))
        self.own = self._dealt(everything, shard.total)[shard.number] if shard else list(everything)
        missing = set(self.missing())
        self.left = [number for number in self.own if number in missing]

    def _first_written(self, name: str, text: str) -> str:
        """Of all jobs that write this file, the first one's text stays."""
        with writing(self._output):
            with suppress(FileExistsError), (self._folder / name).open("x") as file:
                file.write(text)
            return (self._folder / name).read_text()

    def _name(self, unit: Unit, tokenizer: Tokenizer) -> str:
        """Covers all that the tokens depend on, so a part of this name is never out of date."""
        slices = [(str(piece.path.absolute()), *piece[1:]) for piece in unit]
        how = how_read(self._settings), self._settings.objective, self._held_out, self._date
        facts = [__version__, FORMAT_VERSION, tokenizer.files_digest, how, slices]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:20] + ".part"

    def _dealt(self, numbers: Sequence[int], hands: int) -> list[list[int]]:
        """The largest first, each to whoever has least."""
        dealt: list[list[int]] = [[] for _ in range(hands)]
        loads = [(0, hand) for hand in range(hands)]
        for number in sorted(numbers, key=lambda number: -self._sizes[number]):
            load, hand = loads[0]
            dealt[hand].append(number)
            heapq.heapreplace(loads, (load + self._sizes[number], hand))
        return [sorted(hand) for hand in dealt]

    def missing(self) -> list[int]:
        there = set()
        with suppress(OSError):
            there = set() if self._is_direct else {path.name for path in self._folder.iterdir()}
        return [number for number, name in enumerate(self._names) if name not in there]

    def run(self, tokenizer: Tokenizer, team: Team, progress: Progress) -> bool:
        """Collective. Returns whether the token file is there, which it is not before every shard has run."""
        tokenizer.keep_date(self._date)
        if self._is_direct:
            team.once(lambda: self._write_directly(tokenizer, progress))
            return True
        try:
            mine = self._share(team)
            with team.agreed():
                self._write_parts(mine, tokenizer, progress)
            return team.once(lambda: self._finish(tokenizer))
        except InputError:
            if team.rank == 0:
                self._give_up()
            raise

    def _share(self, team: Team) -> list[int]:
        """Only among the ranks that see the data: it may lie on the first node's own disk."""
        sees = team.rank == 0
        with suppress(InputError):
            ends = self._units[0][:1] + self._units[-1][-1:]
            sees |= all(stamp_of(piece.path) == piece.stamp for piece in ends)
        hosts = team.allgather(platform.node() if sees and self._folder.is_dir() else None)
        able = [rank for rank, host in enumerate(hosts) if host is not None or rank == 0]
        if team.rank not in able:
            return []
        if len(self.left) >= len(able) > 1:
            _share_cores(hosts.count(hosts[team.rank]))
        return self._dealt(self.left, len(able))[able.index(team.rank)]

    def _write_directly(self, tokenizer: Tokenizer, progress: Progress) -> None:
        remove_partial_files(self._output)
        with write_tokens(self._output, self._files) as writer:
            found = self._tokenise(self._units[0], tokenizer, writer, progress)
            self._describe(writer.contents, [found], tokenizer)

    def _write_parts(self, numbers: list[int], tokenizer: Tokenizer, progress: Progress) -> None:
        done, total = 0, sum(self._sizes[number] for number in numbers)
        for number in numbers:
            if self._failed.exists():
                return
            try:
                self._write_part(number, tokenizer, lambda read, _, done=done: progress(done + read, total))
            except InputError:
                with suppress(OSError):  # The other ranks would go on for hours before they heard of it.
                    self._failed.touch()
                raise
            done += self._sizes[number]

    def _write_part(self, number: int, tokenizer: Tokenizer, progress: Callable[..., None]) -> None:
        unit = self._units[number]
        with write_tokens(self._folder / self._names[number], [piece.path for piece in unit]) as writer:
            try:
                writer.attach("findings", self._tokenise(unit, tokenizer, writer, progress))
            except InputError:
                piece = unit[0] if unit else None
                if piece and piece.span.start and piece.kind != "Parquet" and (span := bytes_to_read(piece)):
                    # It fails again, and then names the line as counted from the file's start.
                    self._tokenise(unit, tokenizer, writer, progress, line_at(piece.path, span.start))
                raise

    def _tokenise(
        self, unit: Unit, tokenizer: Tokenizer, writer: TokenWriter, progress: Progress, first_line: int = 1
    ) -> dict[str, Any]:
        """Returns its findings, as JSON can hold them."""
        columns, tally = Columns(self._settings, self._held_out), Tally()
        reader, encoder = ExampleReader(unit, columns, tally, first_line), Encoder(tokenizer, tally)
        for rows in encoder.encode(reader if unit else built_in_text()):
            writer.write(rows)
            if unit:
                progress(reader.bytes_read, reader.total_bytes)
        return {
            "tally": [[what, count, tally.first[what]] for what, count in tally.counts.items()],
            "ignored": tally.ignored,
            "largest": (writer.contents.largest_id, writer.largest_id_place),
            "used_tokenizer": encoder.used_tokenizer,
            "used_template": encoder.used_template,
            "digests": reader.digests,
            "stamps": reader.stamps,
            "lines": reader.lines,
        }

    def _finish(self, tokenizer: Tokenizer) -> bool:
        # Two shards may end at the same time. The claim holds for one that is started again.
        claim = str(self._shard)
        if self._shard and (self.missing() or self._first_written(_JOINING, claim) != claim):
            return False
        findings, parts, each = [], [], []
        for name in self._names:
            with closing(TokenFile(self._folder / name)) as file:
                findings.append(file.attached("findings"))
                each.append(own := file.contents)
            path = f"{self._folder.name}/{name}"
            parts.append(TokenPart(path, own.fingerprint, own.rows, own.tokens, own.unfinished))
        contents = Contents.joined(parts, each)
        self._describe(contents, findings, tokenizer)
        stays = contents.tokens > MOST_TOKENS_IN_ONE_FILE
        remove_partial_files(self._output)
        with write_tokens(self._output, self._files) as writer:
            if not stays:
                self._copy(contents, writer)
            writer.contents = contents if stays else replace(contents, parts=[])
        self._tidy(kept=self._names if stays else [])
        return True

    def _describe(self, contents: Contents, findings: list[dict[str, Any]], tokenizer: Tokenizer) -> None:
        add_up(contents, self._units, findings, self._tally, tokenizer)
        contents.columns, contents.pairs = how_read(self._settings), self._settings.in_pairs
        contents.marked = self._settings.is_marked
        contents.slice_bytes = self._step
        check_targets(contents, self._files)

    def _copy(self, contents: Contents, writer: TokenWriter) -> None:
        for name in self._names:
            with closing(TokenFile(self._folder / name)) as file:
                for tokens, labels in file.stored_blocks():
                    writer.append_tokens(tokens, labels)
        with closing(Joined(self._output, contents.parts, vocab=None, most_open=1)) as joined:
            for start in range(0, contents.rows, _ROWS_A_COPY):
                writer.append_rows(joined.rows(start, start + _ROWS_A_COPY))

    def _tidy(self, kept: Sequence[str]) -> None:
        """A token file that was made here earlier, and renamed, may still need its parts."""
        with suppress(OSError):
            in_use, keeps = (self._folder / _IN_USE).exists(), set(kept)
            for path in list(self._folder.iterdir()):
                needed = path.name in keeps or (in_use and (path.suffix == ".part" or path.name == _IN_USE))
                if not needed and IN_THOSE_FOLDERS.fullmatch(path.name):
                    path.unlink(missing_ok=True)
            if kept:
                mark_in_use(self._folder)
            else:
                self._folder.rmdir()

    def _give_up(self) -> None:
        with suppress(OSError):
            self._failed.unlink(missing_ok=True)
            if self._shard is None and sum(self._sizes) < WORTH_KEEPING:
                self._tidy(kept=[])
                for folder in self._new_folders:
                    folder.rmdir()


def mark_in_use(folder: Path) -> None:
    (folder / _IN_USE).touch()


def _share_cores(ranks_here: int) -> None:
    """Each rank's tokenizer would start a thread on every core that it may use. It reads this when it first runs."""
    cores, allowed = os.cpu_count() or 1, len(allowed_cpus())
    threads = os.environ.setdefault("RAYON_NUM_THREADS", str(max(1, min(cores // ranks_here, allowed))))
    if threads == "1":
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def check_targets(contents: Contents, files: Sequence[Path]) -> None:
    if contents.targets:
        return
    name, notes = named(files), "".join(f"; {note}" for note in contents.notes)
    if not contents.rows:
        raise InputError(f"{name} holds no examples{notes}. Name a file with text or rows in it.")
    raise InputError(
        f"{name} has nothing to train on: none of its {contents.rows:,} rows has a target{notes}. A chat needs an "
        "assistant's message, and input_ids need a label other than -100 after their first token."
    )
