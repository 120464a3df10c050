"""The defaults that depend on the data: sequence length, batch, epochs, held-out share and evaluations.

None depends on the layout that the planner chooses, though the batch follows the replicas that the flags imply.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import cache
from math import ceil, pow, prod
from pathlib import Path

from hpcopt.config.groups.steps import USUAL_BATCH
from hpcopt.config.option import Origin
from hpcopt.config.recipes import left_to_data, pretrains
from hpcopt.config.settings import Settings
from hpcopt.data.batches.corpus import QUICK_ROWS, RunData, TokenPaths, contents_of, longest_row, open_corpus
from hpcopt.data.batches.sequences import Sequences
from hpcopt.data.batches.split import DEFAULT_CAP
from hpcopt.data.tokens.token_format import Contents
from hpcopt.engine.sizing import with_length
from hpcopt.errors import InputError
from hpcopt.layout.job import Job
from hpcopt.strategy.choice import strategy_of

UPDATES = 50
"""The batch shrinks until a run has so many."""
EVALUATIONS = 10
ROWS_TO_CHOOSE_BY = 8
"""On fewer held-out rows, which step has the lowest loss is a matter of chance."""
_PACKED_BATCH = 2
"""Where even this batch gives too few updates, fewer rows are packed into a sequence."""
_SHORTEST_SEQUENCE = 32
_LENGTH_STEP = 128
_USUAL_EPOCHS, _MOST_EPOCHS = 3, 10
_ENOUGH_ROWS, _ENOUGH_TOKENS = 100_000, 16_000_000
"""A fine-tune that has seen either begins no further epoch."""
_HELD_OUT_ROWS, _MOST_HELD_OUT = 32, 0.1
"""Enough to choose a checkpoint by, and the share that small data gives up for them."""
HELD_OUT_PROMPTS = 128
"""A reward that is 0 or 1 says less than a loss."""


def fitting_length(longest: int, max_positions: int) -> int:
    """The --seq-len that cuts no row."""
    if longest > max_positions:
        raise InputError(
            f"The longest row has {longest:,} tokens and the model has {max_positions:,} positions, so the end "
            "of that row would be lost.",
            f"Shorten or remove such rows, or give --seq-len {max_positions} to cut them.",
        )
    return min(max_positions, ceil(longest / _LENGTH_STEP) * _LENGTH_STEP)


def sized_to_data(
    usual: Job, tokens: TokenPaths, eval_tokens: Path | None = None, spare: Path | None = None, done: int = 0
) -> dict[str, float]:
    """Those of the open settings that the data makes other than in the `usual` job. A branch has `done` steps."""
    settings, left = usual.settings, left_to_data(usual.settings)
    if not left:
        return {}
    sources = contents_of(tokens)
    if "val_split" in left and not (eval_tokens or pretrains(settings)):
        settings = settings.restating(val_split=max(settings.val_split, _held_out_share(sources)))

    @cache
    def packed(length: int) -> tuple[int, int]:
        """The sequences of an epoch, and the rows that are cut."""
        at_length = settings.restating(seq_len=length)
        with closing(open_corpus(at_length, usual.spec.vocab, tokens, eval_tokens, spare)) as corpus:
            return len(corpus.train), corpus.cut_rows

    length, batch = settings.seq_len, settings.global_batch_size
    least = batch
    if "global_batch_size" in left:
        least = 1 if strategy_of(settings).lockstep else _named_replicas(usual)
    # Large data has a stored index, which tells whether a row is cut without a pass over them all.
    may_cut = "seq_len" in left and (_rows(sources) <= QUICK_ROWS or packed(length)[1])
    if may_cut and (longest := longest_row(tokens, eval_tokens, with_text=False)) > length:
        length = fitting_length(longest, usual.spec.max_positions)
        batch = max(least, _batch_of_long_sequences(usual, sources, length))

    epochs = (
        usual_epochs(settings, sources) if settings.epochs is None and "epochs" in left else settings.epochs
    )
    if "global_batch_size" in left and settings.optimizer == "muon" and epochs and not settings.max_steps:
        batch = max(batch, _batch_for_length(usual, _tokens(sources) * epochs, length))
    wanted = min(done + UPDATES, settings.max_steps or done + UPDATES)

    def is_enough(length: int, batch: int, epochs: float | None) -> bool:
        trial = settings.restating(global_batch_size=batch, epochs=epochs)
        return (with_length(trial, packed(length)[0], done * batch)[0].max_steps or 0) >= wanted

    if "seq_len" in left and not settings.no_pack:
        shortest = cache(lambda: max(_SHORTEST_SEQUENCE, longest_row(tokens, eval_tokens)))
        small_batch = max(least, min(batch, _PACKED_BATCH))
        # Pairs are not packed, so room beyond the longest row is only memory lost.
        while (settings.in_pairs or not is_enough(length, small_batch, epochs)) and length // 2 >= shortest():
            length //= 2
    while batch > least and not is_enough(length, batch, epochs):
        batch -= 1
    sizes = {"val_split": settings.val_split, "seq_len": length, "global_batch_size": batch}
    if epochs and "epochs" in left:
        while not pretrains(settings) and epochs < _MOST_EPOCHS and not is_enough(length, batch, epochs):
            epochs += 1
        sizes["epochs"] = epochs
    return {name: size for name, size in sizes.items() if size != getattr(usual.settings, name)}


def sized_to_prompts(settings: Settings, prompts: int, longest: int, max_positions: int) -> dict[str, float]:
    """For an objective that samples. `longest` is in tokens."""
    left, length = left_to_data(settings), min(longest + settings.max_new_tokens, max_positions)
    if "seq_len" not in left and settings.seq_len < length:
        raise InputError(
            f"--seq-len {settings.seq_len} is less than the longest prompt's {longest:,} tokens and "
            f"--max-new-tokens {settings.max_new_tokens}.",
            "Drop the first, or lower the second.",
        )
    sizes = {
        "seq_len": length,
        "val_split": float(f"{min(_MOST_HELD_OUT, HELD_OUT_PROMPTS / prompts):.2g}"),
        "epochs": float(min(_MOST_EPOCHS, ceil(UPDATES * USUAL_BATCH / prompts))),
    }
    left -= {"val_split"} if settings.eval_data else set()
    return {name: size for name, size in sizes.items() if name in left}


def usual_epochs(settings: Settings, sources: Sequence[Contents]) -> float:
    if pretrains(settings):
        return 1.0
    enough = min(_ENOUGH_ROWS / _rows(sources), _ENOUGH_TOKENS / _tokens(sources))
    return float(min(_USUAL_EPOCHS, ceil(enough)))


def _batch_for_length(usual: Job, tokens: float, length: int) -> int:
    """The best batch grows with the run's tokens, and hardly with the model (Li et al. 2025, "Step Law")."""
    replicas = _named_replicas(usual)
    return round(0.58 * pow(tokens, 0.571) / length / replicas) * replicas


def _held_out_share(sources: Sequence[Contents]) -> float:
    return round(min(_MOST_HELD_OUT, _HELD_OUT_ROWS / _rows(sources), DEFAULT_CAP / _tokens(sources)), 2)


def _batch_of_long_sequences(usual: Job, sources: Sequence[Contents], length: int) -> int:
    """Short rows are packed into the room that a few long ones need, which must not cost the run its updates."""
    settings = usual.settings
    if settings.no_pack or settings.in_pairs:
        return settings.global_batch_size
    each = min(length, max(settings.seq_len, _tokens(sources) / _rows(sources)))
    return min(settings.global_batch_size, max(_named_replicas(usual), ceil(USUAL_BATCH * each / length)))


def _rows(sources: Sequence[Contents]) -> int:
    return sum(source.rows // 2 if source.pairs else source.rows for source in sources)


def _tokens(sources: Sequence[Contents]) -> int:
    return sum(source.tokens for source in sources)


def _named_replicas(job: Job) -> int:
    """Without the splits that the planner chose: it judges the batch against that layout."""
    named = job.settings.values(job.settings.given & {"tp", "cp", "pp"})
    return int(job.grid.size // prod(named.values()))


def held_out_rows(corpus: RunData) -> int:
    """A long text counts once for each of its sequences."""
    sides = corpus.held_out_by_source.values() or [corpus.held_out]
    return max(len(corpus.held_out), sum(side.counts.rows for side in sides if isinstance(side, Sequences)))


def with_evaluations(settings: Settings, held_out: int, done: int = 0) -> Settings:
    """A fine-tune may overfit, so it looks often and keeps its best step. Needs the number of steps.

    `held_out` counts rows, and `done` the steps before a branch.
    """
    left, steps = left_to_data(settings), (settings.max_steps or 0) - done
    if pretrains(settings) or not held_out:
        return settings
    if "eval_every" in left:
        settings = settings.layered(Origin.RECIPE, {"eval_every": max(1, round(steps / EVALUATIONS))})
    can_choose = held_out >= ROWS_TO_CHOOSE_BY and 0 < settings.eval_every < steps
    if "keep_best" in left and any(settings.save_interval) and can_choose:
        settings = settings.layered(Origin.RECIPE, {"keep_best": True})
    return settings
