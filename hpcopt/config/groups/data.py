"""The files to train on, and how their rows are read."""

from typing import Literal

from hpcopt.config.groups.base import FRACTION, SettingsGroup, known, only_with, option
from hpcopt.config.groups.model import TINY
from hpcopt.config.option import Resume
from hpcopt.errors import InputError

PAIRED = ("dpo", "kto")
"""The objectives whose rows are stored as pairs. An answer that is marked good or bad lacks the other side."""


# fmt: off
class DataConfig(SettingsGroup, group="data"):
    data: tuple[str, ...] = option(
        (), "files, folders, globs or hf://datasets/OWNER/NAME to train on", "PATH", resume=Resume.MOVE, path=True,
        default_text="the sources of Python's standard library, for the tiny model")
    data_weights: tuple[float, ...] = option(
        (), "the share of the tokens that each entry of --data gives", "W", default_text="all entries are one source",
        needs=only_with("objective", "sft", "distill"), check=lambda s: s.check_weights())
    eval_data: tuple[str, ...] = option(
        (), "held-out files, in place of --val-split", "PATH", resume=Resume.MOVE, path=True)
    val_split: float = option(
        0.02, "share of --data that is held out; 0 is none", "FRACTION", bounds=FRACTION,
        default_text="0.02; up to 0.1 of little data for fine-tuning")
    seq_len: int = option(
        lambda s: 128 if s.model == TINY else min(1024, known(s.facts.max_positions)), "tokens a sequence", "N",
        bounds="[2, inf)", planned=True,
        default_text="1024 or the model's limit, 128 for tiny; more to fit the longest row, less for little data")
    no_pack: bool = option(False, "one example a sequence")
    text_column: str | None = option(None, "the column that holds plain text", "NAME")
    prompt_column: str | None = option(None, "the column that holds prompts; several as A,B are joined", "NAME")
    completion_column: str | None = option(None, "the column that holds answers", "NAME")
    chosen_column: str | None = option(None, "the column that holds the better answers of pairs", "NAME")
    rejected_column: str | None = option(None, "the column that holds the worse answers of pairs", "NAME")
    ignore_columns: tuple[str, ...] = option((), "columns, or keys of messages, that are not read", "NAME")
    encoding: str = option(
        "utf-8", "of text, JSON and tables, such as cp1252 or utf-16", "NAME", check=lambda s: s.check_encoding())
    chat_template: str | None = option(
        None, "a Jinja file, a model whose template to use, or none", "FILE|MODEL", resume=Resume.MOVE, path=True)
    objective: Literal["sft", "dpo", "kto", "grpo", "distill"] = option(
        "sft", "learn from the targets (sft), pairs of a chosen and a rejected answer (dpo), answers marked good or "
        "bad (kto), the rewards of the model's own answers (grpo), or a --teacher (distill)", planned=True)
    seed: int  # Declared with the steps.
    num_generations: int  # And these with the sampling.
    on_policy: bool

    def check_weights(self) -> None:
        if self.data_weights and not (all(0 <= w < 1e300 for w in self.data_weights) and any(self.data_weights)):
            raise InputError(
                f"--data-weights is {' '.join(f'{weight:g}' for weight in self.data_weights)}.",
                "Give finite numbers from 0 up, of which one is above 0.")

    def check_encoding(self) -> None:
        try:
            "a".encode(self.encoding, "surrogateescape")
        except (LookupError, ValueError):
            raise InputError(
                f"--encoding is {self.encoding!r}.", "Give Python's name of one, such as cp1252 or utf-16.") from None

    @property
    def in_pairs(self) -> bool:
        return self.objective in PAIRED

    @property
    def is_marked(self) -> bool:
        return self.objective == "kto"

    @property
    def samples(self) -> bool:
        """Whether the data holds prompts, which the model answers."""
        return self.objective == "grpo" or (self.objective == "distill" and self.on_policy)

    @property
    def batch_entry(self) -> str:
        """What --global-batch-size counts."""
        return "prompt" if self.samples else {"dpo": "pair", "kto": "answer"}.get(self.objective, "sequence")

    @property
    def sequence_tokens(self) -> int:
        """The most that one entry of a batch holds: a pair's two rows, or all answers to a prompt."""
        return self.seq_len * (2 if self.objective == "dpo" else self.num_generations if self.samples else 1)
