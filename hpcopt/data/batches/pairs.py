"""The preference pairs of one side of the split. A pair is two rows of the token file, and one sequence."""

from dataclasses import replace

import numpy as np

from hpcopt.config.groups.data import DataConfig
from hpcopt.data.batches.packing import Piece
from hpcopt.data.batches.sequences import Side, read_pieces
from hpcopt.data.batches.split import Split
from hpcopt.data.batches.windows import ROWS_A_READ, Counts
from hpcopt.data.tokens.token_file import TokenFile
from hpcopt.errors import InputError
from hpcopt.layout.batch import NO_TARGET, MarkedAnswer, TokenSequence

MOST_PAIRS = 1 << 25
"""Every rank holds 8 bytes for each."""
_NEIGHBOURS = 16


class Pairs(Side):
    """Each of a pair's rows is cut to --seq-len."""

    def __init__(
        self,
        file: TokenFile,
        settings: DataConfig,
        split: Split | None,
        seed: int | None,
        held_out: bool,
    ) -> None:
        super().__init__(file, settings, split, seed)
        pairs = file.contents.rows // 2
        if pairs > MOST_PAIRS:
            raise InputError(
                f"{file.path} holds {pairs:,} pairs, and a run takes at most {MOST_PAIRS:,}.",
                "Divide the data.",
            )
        held = split.count if split else 0
        self._places = range(held) if held_out else range(held, pairs)
        self.good = 0
        """The chosen answers."""
        self.counts = self._count(held_out)

    def __len__(self) -> int:
        return len(self._places)

    def _pieces(self, index: int) -> list[Piece]:
        first = 2 * (self._split.at(self._places[index]) if self._split else self._places[index])
        rows = self._file.rows(first, first + 2)
        kept = ((int(row["start"]), min(int(row["length"]), self._settings.seq_len)) for row in rows)
        return [Piece(start, length, start + length) for start, length in kept]

    def unshuffled(self, index: int) -> TokenSequence:
        return read_pieces(self._file, self._pieces(index))

    def chosen(self, index: int) -> TokenSequence:
        """What a loss of single answers can score of a pair."""
        return read_pieces(self._file, self._pieces(index)[:1])

    def _count(self, held_out: bool) -> Counts:
        counts, seq_len = Counts(), self._settings.seq_len
        for first in range(0, self._file.contents.rows, ROWS_A_READ):
            rows = self._file.rows(first, first + ROWS_A_READ)
            if self._split:
                held = self._split.places(first // 2, len(rows) // 2) < self._split.count
                rows = rows[held.repeat(2) == held_out]
            self.good += int(np.count_nonzero(rows["length"][::2]))
            rows = rows[rows["length"] > 0]
            counts.add(rows, rows["length"], rows["length"] > seq_len, seq_len)
            counts.tokens += int(np.minimum(rows["length"], seq_len).sum())
        return counts


class MarkedAnswers(Pairs):
    """A good answer is a pair without a rejected side, and a bad one lacks the chosen."""

    def _answer(self, index: int) -> tuple[TokenSequence, bool, int]:
        """Also whether it is good, and its first token with a target."""
        chosen, rejected = self._pieces(index % len(self))
        answer = read_pieces(self._file, [chosen if chosen.length else rejected])
        return answer, chosen.length > 0, int((answer.targets != NO_TARGET).argmax())

    def unshuffled(self, index: int) -> TokenSequence:
        own, is_good, first = self._answer(index)
        prompt = own.tokens[: first + 1]
        for back in range(1, _NEIGHBOURS + 1):  # The answers to one prompt often stand together.
            other, _, start = self._answer(index - back)
            if not np.array_equal(other.tokens[: start + 1], prompt):
                break
        tokens = np.concatenate([prompt, other.tokens[start + 1 :]])[: self._settings.seq_len]
        targets = np.concatenate([own.targets[:first], other.targets[start:]])[: len(tokens)]
        mismatched = TokenSequence(tokens, targets, np.array([0, len(tokens)], np.int32))
        return MarkedAnswer(own.tokens, own.targets, own.edges, is_good=is_good, mismatched=mismatched)

    def chosen(self, index: int) -> TokenSequence:
        answer, is_good, _ = self._answer(index)
        return answer if is_good else replace(answer, targets=np.full_like(answer.targets, NO_TARGET))
