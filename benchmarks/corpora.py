"""What a large corpus costs: opening it, and mixing it.

    python -m benchmarks.corpora opening [--million-rows 10 100]
    python -m benchmarks.corpora mixture

The text is the built-in one, repeated, in rows of 4,000 characters on average, as on the web.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.prepare_memory import in_new_process, peak_megabytes
from hpcopt.config.settings import Settings
from hpcopt.data.batches import windows
from hpcopt.data.batches.corpus import index_corpus, open_corpus
from hpcopt.data.prepare.prepare import prepare, sources_of
from hpcopt.data.read.examples import Location
from hpcopt.data.read.reader import built_in_text
from hpcopt.data.team import ALONE
from hpcopt.data.tokenizer.tokenizer import load_tokenizer
from hpcopt.data.tokens.token_file import TokenFile
from hpcopt.data.tokens.token_writer import RowPart, write_tokens

VOCAB = 257
PART_ROWS, ROW_TOKENS, SEQ_LEN = 1 << 15, 1024, 4096
"""A part as `prepare` makes them of 400 GB of text."""


def lengths_around(mean: float, count: int) -> np.ndarray:
    lengths = np.random.default_rng(0).lognormal(size=count)
    return np.maximum(2, lengths * mean / lengths.mean()).astype(int)


def write_rows(path: Path, size: float, mean: int = 4000) -> Path:
    text, start = "".join(block for example in built_in_text() for block in example.blocks), 0
    with path.open("w") as file:
        for length in lengths_around(mean, int(size / mean)):
            start = start if start + length < len(text) else 0
            print(json.dumps({"text": text[start : start + length]}), file=file)
            start += length
    return path


def write_part(path: Path) -> Path:
    lengths = lengths_around(ROW_TOKENS, PART_ROWS)
    lengths[0] += ROW_TOKENS * PART_ROWS - lengths.sum()  # Then every part has the same windows.
    with write_tokens(path) as writer:
        for some in np.array_split(lengths, 32):
            writer.write([RowPart(Location(""), np.ones(length, np.int32)) for length in some])
    return path


def index_quickly(settings: Settings, tokens: Path) -> None:
    """The true index: windows that recur are only packed once."""
    packings, pack = {}, windows.pack

    def remembered(stretches, settings):
        if (key := stretches[1].tobytes()) not in packings:
            packings[key] = pack(stretches, settings)
        return packings[key]

    with patch.object(windows, "pack", remembered):
        index_corpus(ALONE, settings, VOCAB, tokens)


def measure_opening(settings: Settings) -> str:
    """All that rank 0 does with the data at a start, up to the first sequence of a resume in mid-epoch."""
    before, start = peak_megabytes(), time.perf_counter()
    tokens = prepare(settings, load_tokenizer(None), Path("unused"))
    index_corpus(ALONE, settings, VOCAB, tokens)
    with closing(open_corpus(settings, VOCAB, tokens)) as corpus:
        corpus.train[middle := len(corpus.train) // 2]
        opened, peak = time.perf_counter(), peak_megabytes()
        for index in range(1000):
            corpus.train[middle + 1 + index]
        return (
            f"opened in {opened - start:.3f} s and {peak:.0f} MB ({before:.0f} after the imports); "
            f"{time.perf_counter() - opened:.1f} ms a sequence, and {peak_megabytes():.0f} MB after 1,000"
        )


def opening(args: argparse.Namespace, folder: Path) -> Iterator[str]:
    part, settings = write_part(folder / "part.h5"), Settings.of(seq_len=SEQ_LEN)

    def listed(millions: float) -> Path:
        links = Path(tempfile.mkdtemp(dir=folder))
        for number in range(int(-(-millions * 1e6 // PART_ROWS))):
            (links / f"{number}.h5").hardlink_to(part)
        return prepare(settings.restating(data=(str(links),)), load_tokenizer(None), links.with_suffix(".h5"))

    with closing(TokenFile(listed(1))) as file:
        start = time.perf_counter()
        index_corpus(ALONE, settings, VOCAB, file.path)
        yield f"one rank indexes {file.contents.rows / (time.perf_counter() - start):,.0f} rows a second"
    for millions in args.million_rows:
        index_quickly(settings, tokens := listed(millions))
        [index] = folder.glob(f"{tokens.name}.index/*")
        found = in_new_process(measure_opening, settings.restating(data=(str(tokens),)))
        yield f"{millions:g} million rows, an index of {index.stat().st_size / 1e6:.1f} MB: {found}"


def mixture(args: argparse.Namespace, folder: Path) -> Iterator[str]:
    """Rows of 60 to 20,000 tokens on average. Each source has an id of its own."""
    weights, means = (0.5, 0.3, 0.15, 0.04, 0.01), (1000, 60, 20_000, 300, 1400)
    for number, mean in enumerate(means):
        rows = ({"text": chr(65 + number) * length} for length in lengths_around(mean, 4_000_000 // mean))
        (folder / f"{number}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = tuple(sorted(map(str, folder.iterdir())))
    packed = Settings.of(data=data, data_weights=weights, seq_len=2048)
    paths = [prepare(each, load_tokenizer(None), path) for each, path in sources_of(packed, folder / "t.h5")]
    for name, settings in (("packed", packed), ("--no-pack", packed.restating(no_pack=True))):
        counts = np.zeros((args.sequences + 1, len(weights)))
        with closing(open_corpus(settings, VOCAB, paths)) as corpus:
            for index in range(args.sequences):
                tokens = corpus.train[index].tokens
                counts[index + 1, tokens.min() - 65] = len(tokens)
        sums = counts.cumsum(axis=0)
        stretches = sums[1000:] - sums[:-1000]
        errors = np.abs(stretches / stretches.sum(axis=1, keepdims=True) - weights).max(axis=0)
        worst = ", ".join(
            f"{weight:.0%} by {100 * error:.2f}" for weight, error in zip(weights, errors, strict=True)
        )
        yield f"{name}: over any 1,000 sequences, the shares are off at most: {worst} points"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {part.__name__: part for part in (opening, mixture)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--million-rows", type=float, nargs="+", default=[10, 100])
    parser.add_argument("--sequences", type=int, default=10_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for line in parts[args.part](args, Path(folder)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
