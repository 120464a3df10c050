"""Finds the files that --data names."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from pathlib import Path

from hpcopt.data.json_file import read_json_file
from hpcopt.data.read.data_file import SPREADSHEETS, reading
from hpcopt.data.read.examples import WARNING, Location, Tally
from hpcopt.data.read.hub_data import cached_copy, is_on_hub
from hpcopt.data.read.switches import HELD_OUT_SPLITS
from hpcopt.data.tokens.token_file import is_prepared
from hpcopt.data.tokens.token_format import IN_THOSE_FOLDERS, INDEX, PARTS
from hpcopt.errors import InputError
from hpcopt.system.paths import user_path

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    **dict.fromkeys(SPREADSHEETS, "sheets"),
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    ".feather": "Arrow",
}
PACKED = re.compile(r"\.(gz|zst|zstd|xz|bz2|lz4)$")
NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\..*)?", re.IGNORECASE)
_SHARD = re.compile(r"data-\d+-of-\d+\.arrow")
_NUMBERED = re.compile(r"(.*\D)\d+-of-(\d+).*")
_SPLIT_WORD = re.compile(rf"(?<![a-z])(?:{HELD_OUT_SPLITS})(?![a-z])")
_NUMBERS_AND_SUFFIX = re.compile(r"-\d+-of-\d+[^/]*|\d+|\.[^/]*$")
_HIDDEN = (".", "~$")
"""Excel keeps the second beside a workbook that is open."""
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
RUN_LOGS = ("metrics.jsonl", "summary.json")


def find_files(patterns: Sequence[str], tally: Tally) -> list[Path]:
    """The files in the order given, each once; those of a folder or glob are sorted."""
    return list(_by_real_path(patterns, tally).values())


def _by_real_path(patterns: Sequence[str], tally: Tally) -> dict[Path, Path]:
    files: dict[Path, Path] = {}
    for pattern in patterns:
        with reading(Path(pattern)):
            found = [file for path in _expand(pattern, tally) for file in _files_at(path, tally)]
        if not found:
            raise InputError(
                f"{pattern} holds no data files. Name the files, or end their names in {', '.join(FORMATS)}."
            )
        for file in map(_index_for_bin, found):
            if (real := file.resolve()) in files and file.suffix != ".idx":
                tally.add("files named twice and read once", Location(str(file)))
            files.setdefault(real, file)
    return files


def _index_for_bin(file: Path) -> Path:
    """Megatron's pair goes by the name of its index."""
    return file.with_suffix(".idx") if file.suffix == ".bin" and file.with_suffix(".idx").is_file() else file


def training_files(data: Sequence[str], eval_data: Sequence[str], tally: Tally) -> list[Path]:
    """As `find_files`, without those that are held out, or that a folder or a glob has as its test split."""
    found, held_out = _by_real_path(data, tally), _by_real_path(eval_data, Tally())
    if not (kept := [file for real, file in found.items() if real not in held_out]):
        what = "files that are trained although --eval-data names them, as --data has no others"
        for file in found.values():
            tally.warn(what, Location(str(file)))
        return list(found.values())
    splits = set(_held_out_files(kept))
    # An entry that leads to nothing else asks for them.
    entries = (find_files([entry], Tally()) for entry in data if splits and not user_path(entry).is_dir())
    asked_for = {file for files in entries if splits.issuperset(files) for file in files}
    for real, file in found.items():
        place = Location(str(file))
        if real in held_out:
            tally.add("files left out of training because --eval-data names them", place)
        elif file in asked_for:
            tally.warn(
                "files that are trained although they are named like a test or validation split", place
            )
        elif file in splits:
            tally.add(
                "files of a test or validation split left out; name them in --eval-data or --data", place
            )
    return [file for file in kept if file not in splits or file in asked_for]


def _held_out_files(files: Sequence[Path]) -> list[Path]:
    """A test split: files that are called test and nothing else, or have a twin called train. Never all files."""
    shapes = {file: _NUMBERS_AND_SUFFIX.sub("", file.as_posix().lower()) for file in files}
    known = set(shapes.values())

    def is_held_out(shape: str) -> bool:
        words = _SPLIT_WORD.finditer(shape)
        twins = (shape[: word.start()] + "train" + shape[word.end() :] for word in words)
        return bool(_SPLIT_WORD.fullmatch(Path(shape).name.strip("-_"))) or not known.isdisjoint(twins)

    found = [file for file, shape in shapes.items() if is_held_out(shape)]
    return found if len(found) < len(files) else []


def files_of_sources(entries: Sequence[str], eval_data: Sequence[str]) -> list[tuple[list[Path], Tally]]:
    """For a mixture. A file belongs to the smallest source that has it, or one could train what another holds out."""
    tallies = [Tally() for _ in entries]
    found = [training_files([entry], eval_data, tally) for entry, tally in zip(entries, tallies, strict=True)]
    owners: dict[Path, int] = {}
    for number in sorted(range(len(found)), key=lambda number: len(found[number])):
        own = []
        for file in found[number]:
            if (owner := owners.setdefault(file.resolve(), number)) == number:
                own.append(file)
            else:
                tallies[number].add(f"files left to source {owner}, which has them too", Location(str(file)))
        found[number] = own
    return list(zip(found, tallies, strict=True))


def _expand(pattern: str, tally: Tally) -> list[Path]:
    path = user_path(cached_copy(pattern) if is_on_hub(pattern) else pattern)
    if pattern and path.exists():
        return [path]
    if pattern and (index := Path(f"{path}.idx")).is_file():  # Megatron names its pair by the common prefix.
        return [index]
    matches = sorted(glob.glob(str(path), recursive=True)) if pattern else []  # noqa: PTH207
    if not matches:
        raise InputError(
            f"No file matches {pattern!r}. Check the path; data must be local files or hf://datasets/OWNER/NAME."
        )
    return [path for path in map(Path, matches) if not (_is_run_log(path, tally) or _is_companion(path))]


def is_run_folder(folder: Path) -> bool:
    """A live run has a pulse. Data may be called metrics.jsonl too, so that name alone proves nothing."""
    own = ("plan.h5", "tokens.h5", "checkpoints")
    logged = (folder / RUN_LOGS[0]).exists() and any((folder / name).exists() for name in own)
    return logged or (folder / ".pulse").exists()


def _is_companion(path: Path) -> bool:
    """A folder of parts or indexes, or a file in one."""
    if path.suffix in (PARTS, INDEX) and path.is_dir():
        return all(map(_is_companion, path.iterdir()))
    return path.parent.suffix in (PARTS, INDEX) and bool(IN_THOSE_FOLDERS.fullmatch(path.name))


def _is_bookkeeping(file: Path) -> bool:
    """What the datasets library keeps beside the rows. Its caches hold the same rows again."""
    own = re.fullmatch(r"state\.json|cache-.*\.arrow", file.name)
    return bool(own) and (file.parent / "dataset_info.json").exists()


def _is_run_log(file: Path, tally: Tally) -> bool:
    if found := file.name in RUN_LOGS and is_run_folder(file.parent):
        tally.add("logs of runs left out", Location(str(file)))
    return found


def _files_at(path: Path, tally: Tally) -> Iterator[Path]:
    if path.is_file():
        yield path
        return
    if not path.is_dir():
        raise InputError(f"{path} is not a regular file. Save the data to a file, and name that.")
    skipped, texts = [], []
    for file in _walk(path, tally, set(path.resolve().parents)):
        if named_format(file) and not NOT_DATA.fullmatch(file.name) and not _is_bookkeeping(file):
            if not _is_run_log(file, tally):
                texts.append(file)
                yield from _files_at(file, tally)
        else:
            skipped.append(file)
    _warn_of_gaps(texts, tally)
    for file in skipped:
        if not texts and file.is_file() and is_prepared(_index_for_bin(file)):
            yield file
        else:
            tally.add("files in folders skipped as not data", Location(str(file)))


def _walk(folder: Path, tally: Tally, seen: set[Path]) -> Iterator[Path]:
    """In order of name. Links are followed, except to a folder that was `seen`, or that lies above the first."""
    seen.add(folder.resolve())
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith(_HIDDEN)]
    is_saved = _is_bookkeeping(folder / "state.json") or any(_SHARD.fullmatch(path.name) for path in paths)
    shards = _listed_shards(folder) if is_saved else set()
    for path in filterfalse(_is_companion, paths):
        place = Location(str(path))
        if shards and _SHARD.fullmatch(path.name) and path.name not in shards:
            tally.add("Arrow files left out, since an earlier save_to_disk left them behind", place)
        elif not path.is_dir():
            yield path
        elif path.resolve() in seen:
            tally.add("links to folders that are read already, or that hold this one", place)
        elif is_run_folder(path) or any((path / name).exists() for name in _WEIGHTS):
            # What a run or an export adds beside the data must not change the data.
            tally.add("folders of runs and models left out", place)
        else:
            yield from _walk(path, tally, seen)


def _warn_of_gaps(files: list[Path], tally: Tally) -> None:
    """Names like train-00001-of-00004 tell of a download that was cut short. It may also be a sample."""
    sets = defaultdict(list)
    for file in files:
        if found := _NUMBERED.fullmatch(file.name):
            sets[file.parent, found[1], int(found[2])].append(file)
    for (_, _, count), present in sets.items():
        if len(present) < count:
            place, lacking = Location(f"beside {present[0]}"), count - len(present)
            tally.add(f"{WARNING}numbered files that their folder lacks", place, lacking)


def _listed_shards(folder: Path) -> set[str]:
    """What `save_to_disk` wrote last. It does not remove the shards of the time before."""
    state = folder / "state.json"
    listed = read_json_file(state).get("_data_files") if state.is_file() else None
    entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    names = {str(entry.get("filename")) for entry in entries}
    for name in sorted(names):
        if not (folder / name).exists():
            raise InputError(
                f"{state} lists {name}, which is missing.",
                "Copy the folder again, or name the files that are left.",
            )
    return names


def named_format(path: Path) -> str | None:
    """The format that the name promises. Windows editors make data.csv into data.csv.txt."""
    name = Path(PACKED.sub("", path.name.lower()))
    inner = FORMATS.get(Path(name.stem).suffix) if name.suffix == ".txt" else None
    return inner or FORMATS.get(name.suffix)
