"""What a run starts from: a model, perhaps an adapter on it, and the tokens whose rows are trained.

`--model ADAPTER` is short for `--model BASE --adapter ADAPTER`, which is how plans and checkpoints store it.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from hpcopt.config.groups.model import NO_TOKENS, TINY
from hpcopt.config.layers import with_adapter_shape, with_parent
from hpcopt.config.option import Origin
from hpcopt.config.recipes import with_recipe
from hpcopt.config.rules import check_pool
from hpcopt.config.settings import Settings
from hpcopt.data.tokenizer.tokenizer import Tokenizer, load_tokenizer, with_template
from hpcopt.engine.state import Source
from hpcopt.errors import InputError
from hpcopt.families import multimodal
from hpcopt.families.hf_config import noise_left_out
from hpcopt.layout.buffers import counted
from hpcopt.model.init.random_weights import RandomWeights
from hpcopt.store.checkpoint import Checkpoint, list_checkpoints
from hpcopt.store.end_of_turn import with_stop_token
from hpcopt.store.hf.first_weights import FirstWeights
from hpcopt.store.hf.named_tokenizer import (
    check_family_reads,
    with_kept_tokenizer,
    with_named_tokenizer,
)
from hpcopt.store.hf.peft_adapter import ADAPTER_CONFIG, PeftAdapter, SavedAdapter, is_adapter
from hpcopt.store.hf.source import BaseNotes, ModelSource, check_revision, find_model
from hpcopt.store.hf.weights import as_stored, base_weights, notes_on_weights
from hpcopt.store.run_folder import named_by_user
from hpcopt.store.token_choice import (
    AUTO,
    Chosen,
    choose_tokens,
    tokenizer_size,
    tokens_used,
    unlearnt_in_data,
)
from hpcopt.store.trained_model import LAST
from hpcopt.system.paths import user_path

_BASE_FLAG = "--model, and the adapter with --adapter"
_TOKENS_SHOWN = 8


@dataclass(frozen=True)
class Start:
    source: ModelSource
    settings: Settings
    """With the model's full name and the ids of the trained tokens."""
    base: Source | None = None
    first: Source | None = None
    """The trained tensors of a new run."""
    chosen: Chosen = field(default_factory=Chosen)
    base_fingerprint: str | None = None
    """That of the base which the adapter was trained on, if it says."""

    def check_base(self, fingerprint: str | None) -> None:
        if self.base_fingerprint not in (None, fingerprint):
            raise InputError(
                f"The weights of {self.source.name} are not those that {self.settings.adapter} was trained on.",
                f"Name its base model, as it was then, with {_BASE_FLAG}.",
            )

    def token_ids_for(self, files: Sequence[Path]) -> tuple[int, ...]:
        """The trained tokens, without the markers that the training data in `files` has no use for."""
        notes, optional = self.source.notes, self.chosen.if_used
        used = tokens_used(optional | set(notes.turn_ends), files) if optional else set()
        if notes.stop_token is not None and used.intersection(notes.turn_ends):
            used.add(notes.stop_token)
        unused = optional - used
        return tuple(token for token in self.settings.facts.token_ids if token not in unused)

    def check_markers(self, tokenizer: Tokenizer, settings: Settings, files: Sequence[Path]) -> None:
        """Of a new run, whose user chose the tokens. `settings` are the job's, whose method is settled."""
        by_hand = "train_tokens" in settings.given and not {AUTO, NO_TOKENS} & set(settings.train_tokens)
        if self.base is None or not by_hand or settings.method == "full" or settings.from_scratch:
            return
        if used := unlearnt_in_data(tokenizer, self.source, self.base, settings, files):
            raise InputError(
                f"The model never learnt {', '.join(used)}, which --train-tokens leaves out, so its answers might "
                "never end.",
                "Add auto to that flag's tokens.",
            )

    def check_branch_markers(self, files: Sequence[Path]) -> None:
        """A branch has its parent's rows, which `auto` chose for other data."""
        settings = self.settings
        if self.base is None or settings.from_scratch or AUTO not in settings.train_tokens:
            return
        tokenizer = tokenizer_for(self.source, settings)
        if used := unlearnt_in_data(tokenizer, self.source, self.base, settings, files):
            raise InputError(
                f"The model never learnt {', '.join(used)}, which this data uses, and a branch cannot add to the "
                "rows that its parent trains.",
                "Export the parent, and name that adapter with --model.",
            )

    def describe(self, settings: Settings) -> Iterator[str]:
        """`settings` are the job's, whose method is settled."""
        source, rows = self.source, settings.token_rows
        if settings.revision and source.revision:
            yield f"revision {settings.revision} is commit {source.revision}"
        if multimodal.MARK in source.config:
            yield multimodal.NOTE
        if self.first and not settings.from_scratch:
            yield from notes_on_weights(source)
        if noise := noise_left_out(source.config):
            yield f"it trains without its config's {' and '.join(noise)}, which hpcopt does not apply"
        if settings.adapter:
            yield f"it goes on from the adapter in {settings.adapter}"
            yield from _open_adapter(settings.adapter).left_out() if self.first else ()
        if source.notes.saved_modules:
            yield "that adapter's modules_to_save are used and not trained further; keep its folder for this run"
        if settings.tokenizer:
            ends = "" if source.config.get("eos_token_id") is not None else ", and no token ends a text"
            yield f"its tokenizer is {settings.tokenizer}, its vocabulary {source.spec.vocab:,} tokens{ends}"
        if source.new_rows:
            yield f"its vocabulary grows from {source.new_tokens.start:,} to {source.spec.vocab:,} tokens"
        elif settings.grow_vocab:
            yield "--grow-vocab adds nothing, since every token has a row"
        if rows:
            texts = {token: text for text, token in self.chosen.tokens.items()}
            shown = " ".join(texts.get(token, f"id:{token}") for token in rows[:_TOKENS_SHOWN])
            more = " ..." if len(rows) > _TOKENS_SHOWN else ""
            yield f"it also trains the rows of {counted(len(rows), 'token')}: {shown}{more}"


def _typed_auto(settings: Settings) -> bool:
    return "train_tokens" in settings.given and AUTO in settings.train_tokens and settings.method != "full"


def tokenizer_for(source: ModelSource, settings: Settings) -> Tokenizer:
    if source.tokenizer_files is not None:
        files = with_template(source.tokenizer_files, settings.chat_template)
        return Tokenizer(files, str(settings.tokenizer or settings.adapter), settings.chat_template)
    if source.reads_bytes(settings.from_scratch):
        return load_tokenizer(None, settings.chat_template)
    if source.folder is None:
        return Tokenizer({}, source.name)
    return load_tokenizer(source.folder, settings.chat_template)


def _open_adapter(name: str) -> PeftAdapter:
    if not is_adapter(name):
        raise InputError(
            f"--adapter {name} has no {ADAPTER_CONFIG}.", "Name a folder that PEFT or `hpcopt export` wrote."
        )
    return PeftAdapter(user_path(name).absolute(), _BASE_FLAG)


def _names_adapter(name: str) -> bool:
    """A folder that also has a config.json is a model."""
    return is_adapter(name) and not (user_path(name) / "config.json").exists()


def _same_path(name: str, other: str) -> bool:
    return user_path(name).resolve() == user_path(other).resolve()


def _spelled_out(settings: Settings) -> Settings:
    model, origin = settings.model, settings.origin("model")
    if "model" in settings.given and _names_adapter(model):
        other = settings.adapter
        if other and settings.origin("adapter") <= origin and not _same_path(model, other):
            raise InputError(
                "--model and --adapter both name an adapter.", "Give --model its base, or drop --adapter."
            )
        settings = settings.layered(origin, {"adapter": model, "model": _open_adapter(model).base})
    if settings.adapter is None:
        return settings
    return settings.restating(adapter=str(user_path(settings.adapter).absolute()))


def branch_point(name: str) -> Path:
    """The checkpoint that --branch names. A run folder stands for its newest."""
    path = named_by_user(user_path(name))
    path = path.parent if path.name == LAST and not path.exists() else path
    if not path.is_dir():
        return path
    if not (found := list_checkpoints(path)):
        raise InputError(f"--branch {path} has no checkpoint.", "Name a checkpoint, or the folder of a run.")
    return found[-1]


def for_new_run(settings: Settings) -> Settings:
    """Adds what the parent of a branch settles, or else an adapter and beneath that the recipe."""
    check_pool(settings)
    if settings.branch:
        with closing(Checkpoint(branch_point(settings.branch))) as parent:
            replicas = parent.state.layout["dp"]
            return with_parent(settings, parent.settings, parent.path, saved_replicas=replicas, ranks=0)
    if (settings := _spelled_out(settings)).adapter is None:
        return with_recipe(settings)
    adapter = _open_adapter(settings.adapter)
    if "model" not in settings.given:
        settings = settings.layered(settings.origin("adapter"), {"model": adapter.base})
    return with_recipe(with_adapter_shape(settings, adapter.settings))


def resuming_adapter(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """The checkpoint holds all that is needed of the adapter, which may have moved or be gone."""
    before = checkpoint.settings.adapter
    if before and _same_path(settings.model, before) and not _names_adapter(before):
        return settings.without("model")
    now = (settings := _spelled_out(settings)).adapter
    if now and (not before or (Path(before).exists() and not _same_path(now, before))):
        raise InputError(
            f"The adapter {now} would be ignored: {checkpoint.path} began from {before or checkpoint.settings.model}.",
            "Leave it out to go on, or start a new run in another --output-dir.",
        )
    return settings


def _find(settings: Settings, weights: bool, commit: str | None = None) -> ModelSource:
    try:
        needs_weights = weights and not settings.from_scratch
        source = find_model(settings.model, needs_weights, commit or settings.revision)
    except InputError as error:
        if not settings.adapter:
            raise
        raise InputError(
            f"The base model of {settings.adapter} cannot be opened. {error.cause}",
            f"If it has moved, name it with {_BASE_FLAG}.",
        ) from None
    # That of a plan or a checkpoint lies idle once --model names a local copy.
    check_revision(settings.revision if settings.origin("revision") < Origin.PLAN else None, source)
    return source


def _as_first_used(source: ModelSource, settings: Settings, checkpoint: Checkpoint) -> ModelSource:
    """The base, and an adapter whose saved modules are a part of it, may have moved."""
    source = source.noting(**asdict(BaseNotes.of(checkpoint.state.config)))
    if source.name != checkpoint.settings.model:
        source = source.noting(typed_name=settings.model)
    if source.notes.saved_modules and settings.adapter:
        return _open_adapter(settings.adapter).with_saved_modules(source)
    return source


def _typed_name(settings: Settings, adapter: PeftAdapter | None) -> str | None:
    """A plan's path is absolute, and so is that of an adapter's own base."""
    if adapter and (named := adapter.typed_name(settings.model)):
        return named
    if settings.adapter and Path(settings.model).parent == Path(settings.adapter):
        return None
    return settings.model if settings.origin("model") < Origin.PLAN else None


def resumed_source(settings: Settings, checkpoint: Checkpoint) -> ModelSource:
    saved = checkpoint.settings
    commit = checkpoint.state.revision if saved.model == settings.model else None
    source = _find(settings, settings.method != "full", commit)
    if settings.tokenizer and settings.origin("tokenizer") < Origin.CHECKPOINT:
        source = with_named_tokenizer(source, settings.tokenizer)
    elif saved.tokenizer:  # The checkpoint holds its files, and the vocabulary that it gave.
        source = with_kept_tokenizer(source, checkpoint.tokenizer_files(), checkpoint.state.config)
    if settings.method != "full":
        source = _as_first_used(source, settings, checkpoint)
    if source.spec.tied and not checkpoint.spec.tied and not saved.from_scratch:
        source = source.with_config(tie_word_embeddings=False)  # Its stored head was not its embedding.
    if saved.grow_vocab or saved.adapter:
        source = source.grown(checkpoint.spec.vocab)
    return replace(source, tokenizer_files=checkpoint.tokenizer_files()) if saved.adapter else source


def find_start(settings: Settings, weights: bool = False, commit: str | None = None) -> Start:
    """Of a new run, after `for_new_run`. Without `weights`, it fetches none and gives no sources."""
    adapter = _open_adapter(settings.adapter) if settings.adapter else None
    if adapter and not (commit or settings.revision):
        commit = adapter.commit_of(settings.model)
    source = _find(settings, weights, commit)
    if settings.tokenizer:
        source = with_named_tokenizer(source, settings.tokenizer)
    random = settings.from_scratch or source.name == TINY
    saved = SavedAdapter(RandomWeights(settings.seed, source.spec.init_std), {})
    if adapter:
        saved = adapter.weights(source := adapter.with_saved_modules(source))
        source = replace(source, tokenizer_files=adapter.tokenizer_files(source))
    elif not random:
        with suppress(InputError):  # A plan needs no weights, and a run refuses damaged ones below.
            source = as_stored(source)
    elif source.has_tokenizer:
        check_family_reads(source, tokenizer_for(source, settings))
    source, chosen = source.grown(max(saved.tokens, default=0) + 1), Chosen()
    # Random weights have learnt no token, so `auto` has nothing to tell apart.
    words = [word for word in settings.train_tokens if not (random and word == AUTO)]
    chooses = settings.method != "full" and words not in ([], [NO_TOKENS])
    # A preset is planned as a bare shape, without the tokenizer that its run will have.
    if (chooses or settings.grow_vocab) and (weights or source.folder or random):
        tokenizer = tokenizer_for(source, settings)
        if settings.grow_vocab:
            source = source.grown(tokenizer_size(tokenizer))
        if chooses:
            source = source if random else with_stop_token(source, tokenizer)
            base = None
            with suppress(InputError):  # A plan may lack the weights.
                base = None if random else base_weights(source, settings)
            chosen = choose_tokens(words, tokenizer, source, base)
            if chosen.guessed and not _typed_auto(settings):
                chosen = choose_tokens([word for word in words if word != AUTO], tokenizer, source, base)
    chosen = replace(chosen, if_used=chosen.if_used - saved.tokens)
    tokens = tuple(sorted({*saved.tokens, *source.new_tokens, *chosen.tokens.values()}))
    if weights and settings.method != "full":
        source = source.noting(typed_name=_typed_name(settings, adapter))
    start = Start(source, settings.restating(model=source.name).knowing(token_ids=tokens), chosen=chosen)
    if not weights:
        return start
    base, fingerprint = base_weights(source, settings), adapter.notes.base_fingerprint if adapter else None
    return replace(start, base=base, first=FirstWeights(source, base, saved), base_fingerprint=fingerprint)
