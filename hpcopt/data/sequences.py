"""The sequences of one side of the split, packed and read on demand."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from hpcopt.config.settings import DataConfig
from hpcopt.data.packing import Numbers, Packing, Piece, Stretches
from hpcopt.data.shuffle import shuffled
from hpcopt.data.split import Split
from hpcopt.data.token_file import NEVER, Rows, TokenFile
from hpcopt.layout.batch import NO_TARGET, TokenSequence

WINDOW_SEQUENCES = 128
"""Rows are packed in windows of about this many sequences, so that no index of all rows is ever held."""
WINDOW_ROWS = (512, 16_384)
KEPT_WINDOWS = 16
ROWS_A_READ = 1 << 16


@dataclass
class Counts:
    rows: int = 0
    tokens: int = 0
    run_on: int = 0
    cut: int = 0
    tokens_cut_off: int = 0
    targets_all_cut_off: int = 0
    without_target: int = 0

    @property
    def has_targets(self) -> bool:
        return self.rows > self.without_target + self.targets_all_cut_off

    def add(self, rows: Rows, length: Numbers, cut: np.ndarray, seq_len: int) -> None:
        without_target = rows["first_target"] == NEVER
        self.rows += len(rows)
        self.run_on += int((~cut & (length > seq_len)).sum())
        self.cut += int(cut.sum())
        self.tokens_cut_off += int((length[cut] - seq_len).sum())
        self.without_target += int(without_target.sum())
        self.targets_all_cut_off += int((~without_target & (rows["first_target"] >= seq_len)).sum())


class Sequences:
    """`len` is the sequences of an epoch. The training side runs on through shuffled epochs."""

    def __init__(
        self, file: TokenFile, settings: DataConfig, side: Literal["train", "held_out"], split: Split | None
    ) -> None:
        self._file = file
        self._settings = settings
        self._side = side
        self._split = split
        self._window_rows = self._rows_a_window()
        self.counts = Counts()
        windows = range(-(-file.contents.rows // self._window_rows))
        self._ends = np.cumsum([len(self._pack(window, self.counts)) for window in windows])
        self._window = lru_cache(KEPT_WINDOWS)(self._pack)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> TokenSequence:
        index, count = int(index), len(self)
        if self._side == "train" and index >= 0:
            index = shuffled(index % count, count, self._settings.seed, index // count)
        if not 0 <= index < count:
            raise IndexError(index)
        window = int(np.searchsorted(self._ends, index, "right"))
        packing = self._window(window)
        return read_pieces(self._file, packing[index - int(self._ends[window]) + len(packing)])

    def _rows_a_window(self) -> int:
        contents = self._file.contents
        rows = WINDOW_SEQUENCES * self._settings.seq_len * contents.rows // contents.tokens
        rows = min(max(rows, WINDOW_ROWS[0]), WINDOW_ROWS[1])
        if self._split and self._side == "held_out":
            return int(min(rows / self._split.share, contents.rows))
        return rows

    def _pack(self, window: int, counts: Counts | None = None) -> Packing:
        start = window * self._window_rows
        stop = min(start + self._window_rows, self._file.contents.rows)
        blocks = [
            self._stretches(first, self._file.rows(first, min(first + ROWS_A_READ, stop)), counts)
            for first in range(start, stop, ROWS_A_READ)
        ]
        stretches = Stretches(*np.concatenate(blocks, axis=1))
        packing = Packing(stretches, self._settings.seq_len, not self._settings.no_pack)
        if counts:
            counts.tokens += packing.tokens
        return packing

    def _stretches(self, first: int, rows: Rows, counts: Counts | None) -> Numbers:
        """The start, length and limit of what this side has of each row."""
        start, length = rows["start"], rows["length"]
        end = start + length
        if self._split:
            held = self._split.held(first, rows)
            start, length = (start, length - held) if self._side == "train" else (end - held, held)
        cut = (rows["runs_on"] == 0) & (length > self._settings.seq_len)
        kept = np.where(cut, self._settings.seq_len, length)
        if counts:
            counts.add(rows[length > 0], length[length > 0], cut[length > 0], self._settings.seq_len)
        return np.stack([start, kept, np.where(cut, start + kept, end)])[:, length > 0]


def read_pieces(file: TokenFile, pieces: list[Piece]) -> TokenSequence:
    edges = np.cumsum([0, *(piece.length for piece in pieces)], dtype=np.int32)
    tokens = np.empty(edges[-1], np.int32)
    targets = np.full(edges[-1], NO_TARGET, np.int32)
    parts = file.read_ranges((start, min(start + size + 1, limit)) for start, size, limit in pieces)
    for (_, length, _), (ids, labels), at in zip(pieces, parts, edges.tolist(), strict=False):
        tokens[at : at + length] = ids[:length]
        targets[at : at + len(labels) - 1] = labels[1:]
    return TokenSequence(tokens, targets, edges)
