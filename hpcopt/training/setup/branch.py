"""The first job of a --branch: where it stands in its data and its schedule. Later jobs are plain resumes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from hpcopt.config.option import Origin
from hpcopt.config.recipes import left_to_data
from hpcopt.config.settings import Settings
from hpcopt.data.batches.corpus import Corpus, TokenPaths, contents_of, longest_row
from hpcopt.data.tokenizer.files import VOCABULARY
from hpcopt.errors import InputError
from hpcopt.layout.buffers import counted
from hpcopt.layout.job import Job
from hpcopt.layout.spec import ModelSpec
from hpcopt.model.objectives.choice import objective_of
from hpcopt.optim.schedule import learning_rate
from hpcopt.plan.search.data_defaults import fitting_length, sized_to_data
from hpcopt.store.checkpoint import Checkpoint, RunState

_POSITIONS = {"max_positions", "short_positions", "rope"}


def moves_positions(spec: ModelSpec, parent: Checkpoint) -> bool:
    """Whether the model is the parent's but for its context length or RoPE, on which no tensor depends."""
    fields = {field for field, _, _ in spec.differences(parent.spec)}
    return bool(fields) and fields <= _POSITIONS


def has_same_data(corpus: Corpus, parent: Checkpoint) -> bool:
    """To train on. Older checkpoints have one fingerprint for that and the held-out data."""
    state = parent.state
    return corpus.source_prints == list(state.source_epochs) or corpus.fingerprint == state.data_fingerprint


def sizes_for(
    usual: Job,
    parent: Checkpoint | None,
    tokens: TokenPaths,
    eval_tokens: Path | None = None,
    spare: Path | None = None,
) -> dict[str, float]:
    """As `sized_to_data`. The parent's data under another name keeps the parent's batch and held-out rows."""
    if parent is None:
        return sized_to_data(usual, tokens, eval_tokens, spare)
    read = parent.state.source_epochs  # Older checkpoints do not say.
    known = [not read or source.fingerprint in read for source in contents_of(tokens)]
    same = {"val_split": any(known) and not eval_tokens, "global_batch_size": all(known)}
    kept = parent.settings.values({name for name in left_to_data(usual.settings) if same.get(name)})
    job = replace(usual, settings=usual.settings.layered(Origin.CHECKPOINT, kept))
    sizes = kept | sized_to_data(job, tokens, eval_tokens, spare, parent.state.step)
    return {name: size for name, size in sizes.items() if size != getattr(usual.settings, name)}


def place_in_data(settings: Settings, corpus: Corpus, parent: Checkpoint) -> int:
    """The sequences that count as taken: none of new data, and of the same data as many tokens as before."""
    if not has_same_data(corpus, parent):
        return 0 if corpus.mixture else corpus.places_at(parent.state.source_epochs)[0]
    if settings.no_pack != parent.settings.no_pack and parent.state.source_epochs:
        return sum(corpus.places_at(parent.state.source_epochs))
    if settings.no_pack or settings.in_pairs:
        return parent.state.sequences
    return parent.state.sequences * parent.settings.seq_len // settings.seq_len


def first_state(settings: Settings, corpus: Corpus, parent: Checkpoint) -> RunState:
    """The parent's held-out losses may be of other data, so the branch measures its own. It counts its own too."""
    progress = parent.state.progress | {"eval_loss": None, "initial_eval_loss": None}
    progress |= {"skipped": 0, "without_targets": 0, "sent_bytes": 0, "initial_step": parent.state.step}
    if not has_same_data(corpus, parent):
        tokens = dict(zip(parent.state.source_epochs, progress.get("source_tokens") or (), strict=False))
        progress["source_tokens"] = [tokens.get(source, 0) for source in corpus.source_prints]
    taken, places = place_in_data(settings, corpus, parent), corpus.places_at(parent.state.source_epochs)
    offsets = corpus.mixture.offsets_for(taken, places) if corpus.mixture else []
    # What faster replicas did ahead counts as done only where those steps still have the same sequences.
    same_steps = has_same_data(corpus, parent) and _steps_of(settings) == _steps_of(parent.settings)
    ahead = parent.state.ahead if same_steps else []
    return replace(parent.state, sequences=taken, progress=progress, source_offsets=offsets, ahead=ahead)


def check_goes_on(last: int, parent: Checkpoint) -> None:
    if last <= (step := parent.state.step):
        raise InputError(
            f"The branch would end at step {last:,}, and {parent.path} is at step {step:,}.",
            f"Steps count on from there: give a --max-steps above {step:,}, or more --epochs.",
        )


def with_decay(settings: Settings, parent: Checkpoint) -> Settings:
    """Once the length is settled. A decay that nobody named begins no earlier than the branch."""
    step, last = parent.state.step, settings.max_steps or 0
    check_goes_on(last, parent)
    if settings.origin("decay_steps") is not Origin.DEFAULT:
        return settings
    return settings.restating(decay_steps=min(settings.decay_steps, last - step))


def check_same_tokenizer(files: Mapping[str, str], parent: Checkpoint) -> None:
    now, then = files.get(VOCABULARY), parent.tokenizer_files().get(VOCABULARY)
    if now and then and now != then:
        raise InputError(
            f"The branch's tokenizer is not the one that {parent.path} was trained with.",
            "Use that one, and prepare the data with it.",
        )


def check_cuts_nothing(job: Job, corpus: Corpus) -> None:
    """A branch inherits a --seq-len that was chosen for its parent's data."""
    settings = job.settings
    is_new = min(settings.origin("data"), settings.origin("eval_data")) < Origin.PLAN
    if is_new and corpus.cut_rows and "seq_len" not in settings.given:
        length = fitting_length(longest_row(corpus.paths, with_text=False), job.spec.max_positions)
        raise InputError(
            f"The parent's --seq-len {settings.seq_len} would cut {counted(corpus.cut_rows, 'row')}.",
            f"Give --seq-len {length}, or --seq-len {settings.seq_len} to cut them.",
        )


def describe_branch(job: Job, corpus: Corpus, parent: Checkpoint) -> Iterator[str]:
    settings = job.settings
    step, last = parent.state.step, settings.max_steps or 0
    before = learning_rate(parent.settings, step, parent.settings.max_steps or step)
    first, final = (learning_rate(settings, at, last) for at in (step + 1, last))
    yield f"Branching after step {step:,} from {parent.path}"
    yield f"  the rate was {before:.3g}; it is {first:.3g} at step {step + 1:,} and {final:.3g} at step {last:,}"
    if moves_positions(job.spec, parent):
        yield f"  RoPE and the limit of {job.spec.max_positions:,} positions are now those of {settings.model}"
    if objective_of(settings).reference_width:
        yield (
            f"  the {settings.batch_entry}s and their reference are the parent's"
            if has_same_data(corpus, parent)
            else f"  the reference of the new {settings.batch_entry}s is the model of step {step:,}"
        )
    if corpus.mixture:
        epochs = [parent.state.source_epochs.get(source, 0) for source in corpus.source_prints]
        yield f"  the sources go on after {', '.join(f'{each:.3g}' for each in epochs)} epochs"
    else:
        epochs = [place_in_data(settings, corpus, parent) / len(corpus.train)]
        place = f"goes on after {epochs[0]:.3g} epochs" if epochs[0] else "is new, and is read from its start"
        yield f"  the data {place}"
    if any(epochs) and _order_of(settings) != _order_of(parent.settings):
        yield "  the sequences are not in the parent's order, so some text of this epoch may come again"


def _steps_of(settings: Settings) -> tuple[object, ...]:
    """What decides which sequences a step has."""
    return *_order_of(settings), settings.global_batch_size, settings.data_weights


def _order_of(settings: Settings) -> tuple[object, ...]:
    """What decides which sequence stands at a place."""
    return settings.seq_len, settings.no_pack, settings.seed, 0 if settings.eval_data else settings.val_split
