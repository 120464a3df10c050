"""Opens what export, eval and generate call RUN: a run folder, a checkpoint, a model or a PEFT adapter."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcopt.config.groups.model import TINY
from hpcopt.config.settings import Settings
from hpcopt.data.tokenizer import files as tokenizer_files
from hpcopt.data.tokenizer.files import GENERATION, VOCABULARY
from hpcopt.data.tokenizer.tokenizer import Tokenizer, with_template
from hpcopt.engine.state import Source
from hpcopt.errors import HpcoptError, InputError
from hpcopt.families import multimodal
from hpcopt.layout.buffers import PRECISIONS
from hpcopt.layout.sharding import tensor_table
from hpcopt.layout.spec import ModelSpec
from hpcopt.layout.tensors import Tensor, TensorTable, Tuning
from hpcopt.model.init.random_weights import RandomWeights
from hpcopt.store.checkpoint import Checkpoint, checkpoint_path, list_checkpoints, step_of
from hpcopt.store.hf import peft_adapter, sentencepiece
from hpcopt.store.hf.first_weights import FirstWeights
from hpcopt.store.hf.merged import Merged, QuantisedBase, fingerprint_of
from hpcopt.store.hf.source import NOTES_KEY, BaseNotes, ModelSource, NoModelError, check_revision, find_model
from hpcopt.store.hf.untrained import may_have_untrained
from hpcopt.store.hf.weights import EMBEDDING, HEAD, as_stored, base_weights, notes_on_weights, stored_weights
from hpcopt.store.pool_inspection import read_ledger
from hpcopt.store.run_folder import BEST, SUMMARY, behind_best, has_finished, named_by_user
from hpcopt.system.paths import user_path

LAST = "last"
"""After a run folder, it names the newest checkpoint."""


@dataclass(frozen=True)
class TrainedModel:
    name: str
    """Opens this very model again, even after its run has saved a newer checkpoint."""
    config: dict[str, Any]
    spec: ModelSpec
    settings: Settings
    """The method and the adapters' shape. With adapters, `model` and `from_scratch` describe their base."""
    files: dict[str, str]
    """The tokenizer's."""
    trained: Source
    """The adapters, or without them every weight."""
    base_fingerprint: str | None = None
    checkpoint: Checkpoint | None = None
    weight_files: tuple[Path, ...] = ()
    """Of a plain model."""
    base_revision: str | None = None
    """The commit of a base from the hub."""
    remarks: tuple[str, ...] = ()
    """What its name does not tell of which weights these are."""

    @property
    def has_adapters(self) -> bool:
        return self.settings.method != "full"

    @property
    def has_vision_part(self) -> bool:
        return multimodal.MARK in self.config and not self.settings.from_scratch

    @property
    def has_two_classes(self) -> bool:
        return self.has_vision_part and multimodal.WRAPPERS[self.config[multimodal.MARK]].loads_as_text

    @property
    def has_untrained_parts(self) -> bool:
        """Which only the original's files hold."""
        return may_have_untrained(self.config) and not self.settings.from_scratch

    @property
    def table(self) -> TensorTable:
        return tensor_table(self.spec, Tuning.of(self.settings))

    @property
    def precision(self) -> str | None:
        """What it was trained in, where that is known."""
        return self.settings.precision if self.checkpoint or "precision" in self.settings.given else None

    @property
    def description(self) -> str:
        text = self.name
        if self.checkpoint and self.checkpoint.state.step < (self.settings.max_steps or 0):
            state = "" if has_finished(self.checkpoint.path.parent.parent) else "unfinished: "
            text += f" ({state}step {self.checkpoint.state.step:,} of {self.settings.max_steps:,})"
        if self.checkpoint and (lag := self.checkpoint.steps_past_centre):
            text += f", whose centre is that of step {self.checkpoint.state.step - lag:,}"
        if self.has_adapters:
            base = "random weights" if self.settings.from_scratch else self.settings.model
            text += f", {self.settings.method} on {base}"
        if multimodal.MARK in self.config:
            text += f"; {multimodal.NOTE}"
        return "; ".join((text, *self.remarks))

    @property
    def base_name(self) -> str:
        """For files that are shared, and so should not show where the base lies on this machine."""
        if typed := BaseNotes.of(self.config).typed_name:
            return os.path.expanduser(typed)  # noqa: PTH111 (PEFT does not, and pathlib would respell it)
        path = Path(self.settings.model)
        return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else self.settings.model

    def tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        files = with_template(self.files, chat_template)
        if VOCABULARY not in files and not json.loads(files.get(GENERATION, "{}")):
            named = ("bos_token_id", "eos_token_id")
            files[GENERATION] = json.dumps({key: self.config[key] for key in named if key in self.config})
        tokenizer = Tokenizer(files, self.name)
        tokenizer.keep_date(self.checkpoint.state.date if self.checkpoint else None)
        return tokenizer

    @cached_property
    def original(self) -> ModelSource:
        """The model that training began from."""
        with _finding_base(self.name):
            source = _with_weights(self.settings.model, self.base_revision)
        source = source.noting(saved_modules=BaseNotes.of(self.config).saved_modules)
        # A run that began with a tied head keeps it.
        return source if self.spec.tied and not source.notes.saved_modules else as_stored(source)

    @cached_property
    def saved_modules(self) -> dict[str, Tensor]:
        """The frozen weights that came from an adapter's `modules_to_save`."""
        if not (path := BaseNotes.of(self.config).saved_modules):
            return {}
        tensors = self.table.tensors
        names = (name for name, stored in stored_weights(self.original).items() if stored.path == Path(path))
        return {name: tensors[EMBEDDING if name == HEAD and self.spec.tied else name] for name in names}

    @cached_property
    def base(self) -> Source:
        """The frozen weights as they are stored. Whoever reads them calls `check_base`."""
        if self.settings.from_scratch:
            return RandomWeights(self.settings.seed, self.spec.init_std)
        source = self.original
        if set(range(source.spec.vocab, self.spec.vocab)) <= set(self.settings.token_rows):
            source = source.grown(self.spec.vocab)
        if source.spec != self.spec:
            raise self._another_base(f"The config.json of {source.name} is not that of the model")
        return base_weights(source, self.settings)

    def _another_base(self, subject: str) -> InputError:
        return InputError(
            f"{subject} that the adapters in {self.name} were trained on. "
            "Name their base model, as it was then, with --base."
        )

    def check_base(self, fingerprint: str | None = None) -> None:
        """Reads the whole base, unless it is given the fingerprint that loading it gave."""
        known = self.base_fingerprint
        if known and known != (fingerprint or fingerprint_of(self.base, self.table)):
            raise self._another_base(f"The weights of {self.settings.model} are not those")

    def whole_weights(self) -> Source:
        """Every weight, with adapters merged into the base that training saw."""
        if not self.has_adapters:
            return self.trained
        settings, base = self.settings, self.base
        self.check_base()
        if settings.method == "qlora":
            base = QuantisedBase(base, self.table, PRECISIONS[settings.precision])
        return Merged(base, self.trained, self.table, settings.lora_alpha / settings.lora_rank)


@contextmanager
def open_model(
    name: str, base: str | None = None, verify: bool = True, revision: str | None = None
) -> Iterator[TrainedModel]:
    """`base` replaces the base model that adapters name.

    Only one of a job's ranks needs to `verify`, and `export` does so as it reads.
    `revision` is that of the one hub model involved: the model itself, or its base.
    """
    if "" in (name, base, revision):
        raise InputError("A model's name is empty; is a shell variable unset? Give it a value.")
    if found := _find_checkpoint(named_by_user(user_path(name))):
        path, remarks = found
        with closing(Checkpoint(path)) as checkpoint:
            model = _on_base(_from_checkpoint(checkpoint, remarks), base, revision)
            if verify:
                checkpoint.verify_model()
            yield model
    elif peft_adapter.is_adapter(name):
        yield _from_adapter(user_path(name).absolute(), base, revision)
    else:
        yield _on_base(_from_plain_model(name, revision), base, None)


def is_plain_model(name: str) -> bool:
    return not (_find_checkpoint(named_by_user(user_path(name))) or peft_adapter.is_adapter(name))


def _find_checkpoint(path: Path) -> tuple[Path, tuple[str, ...]] | None:
    """With a remark, where a run folder stands for another than its newest."""
    if path.is_file():
        return None if path.suffix.lower() == ".json" else (path, ())
    if (path / "config.json").exists() or (path / peft_adapter.ADAPTER_CONFIG).exists():
        return None
    if path.name in (LAST, "checkpoints") and (saved := list_checkpoints(path.parent)):
        return saved[-1], _behind_pool(path.parent, saved[-1])
    if not path.is_dir():
        return None
    if not (saved := list_checkpoints(path)):
        if (ledger := read_ledger(path)) and not (ledger.rounds and ledger.last.step):
            raise InputError(f"The pool in {path} has no checkpoint yet.", "Wait until a job has made it.")
        raise InputError(
            f"{path} holds no checkpoint, config.json or {peft_adapter.ADAPTER_CONFIG}.",
            "Name a run folder that has saved a checkpoint (--save-every 0 saves none), a model's folder or an "
            "adapter's.",
        )
    if (best := _kept_best(path)) is None or best == saved[-1]:
        return saved[-1], _behind_pool(path, saved[-1])
    return best, (f"it is the run's best step on held-out data, and {path / LAST} names the last",)


def _behind_pool(run: Path, newest: Path) -> tuple[str, ...]:
    with suppress(HpcoptError):  # Exporting is the way out of a damaged ledger.
        if (ledger := read_ledger(run)) and ledger.rounds and ledger.last.step > step_of(newest):
            saved = "has saved nothing newer" if step_of(newest) else "has saved only its untrained start"
            return (f"the pool is at step {ledger.last.step:,}, but {saved}",)
    return ()


def _kept_best(run: Path) -> Path | None:
    if (run / BEST).is_file():
        return behind_best(run / BEST)
    # Some file systems, and some copies, have no links.
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((run / SUMMARY).read_text())
        path = checkpoint_path(run, summary["best_step"])
        if summary["settings"]["keep_best"] and path.is_file():
            return path
    return None


def _on_base(model: TrainedModel, base: str | None, revision: str | None) -> TrainedModel:
    if base is None and revision is None:
        return model
    if not (model.has_adapters or (model.checkpoint and model.has_untrained_parts)):
        ignored = "--base" if base else "--revision"
        raise InputError(f"{ignored} would be ignored: {model.name} has no adapters. Drop it.")
    notes = BaseNotes.of(model.config)
    notes = replace(notes, typed_name=base or notes.typed_name)
    base = base or model.settings.model
    source = _with_weights(base, revision or (model.base_revision if base == model.settings.model else None))
    check_revision(revision, source)
    settings = model.settings.restating(model=source.name, from_scratch=False)
    config = multimodal.marked_like(model.config, source.config) | {NOTES_KEY: asdict(notes)}
    return replace(model, config=config, settings=settings, base_revision=source.revision)


def _from_checkpoint(checkpoint: Checkpoint, remarks: tuple[str, ...]) -> TrainedModel:
    return TrainedModel(
        str(checkpoint.path),
        checkpoint.state.config,
        checkpoint.spec,
        checkpoint.settings,
        checkpoint.tokenizer_files(),
        checkpoint.source(),
        checkpoint.state.base_fingerprint,
        checkpoint,
        base_revision=checkpoint.state.revision,
        remarks=remarks,
    )


def _from_adapter(folder: Path, base: str | None, revision: str | None) -> TrainedModel:
    adapter = peft_adapter.PeftAdapter(folder)
    name = base or adapter.base
    with _finding_base(str(folder)):
        source = _with_weights(name, revision or (adapter.base_revision if base is None else None))
    check_revision(revision, source)
    source = adapter.with_saved_modules(source).noting(typed_name=base or adapter.typed_name(name))
    saved = adapter.weights(source)
    source = source.grown(max(saved.tokens, default=0) + 1)
    tokens = tuple(sorted({*saved.tokens, *source.new_tokens}))
    settings = adapter.settings.restating(model=source.name).knowing(token_ids=tokens)
    return TrainedModel(
        str(folder),
        source.config,
        source.spec,
        settings,
        adapter.tokenizer_files(source),
        FirstWeights(source, base_weights(source, settings), saved) if tokens else saved.matrices,
        adapter.notes.base_fingerprint,
        base_revision=source.revision,
        remarks=(*notes_on_weights(source), *adapter.left_out()),
    )


def _from_plain_model(name: str, revision: str | None) -> TrainedModel:
    """The tiny model is the one that `train` starts from."""
    source = find_model(TINY) if name == TINY else as_stored(_with_weights(name, revision))
    check_revision(revision, source)
    settings = Settings.of(model=source.name, from_scratch=name == TINY)
    files = tokenizer_files.model_files(source.folder) if source.folder else tokenizer_files.byte_files()
    files |= sentencepiece.read_files(source.folder)
    return TrainedModel(
        source.name,
        source.config,
        source.spec,
        settings,
        files,
        base_weights(source, settings),
        weight_files=tuple(source.weight_files() if source.folder else ()),
        base_revision=source.revision,
        remarks=tuple(notes_on_weights(source)),
    )


def _with_weights(name: str, revision: str | None = None) -> ModelSource:
    try:
        source = find_model(name, weights=True, revision=revision)
        source.weight_files()
    except NoModelError as error:
        raise InputError(error.cause, "Name a folder that has weights, or a hub id.") from None
    return source


@contextmanager
def _finding_base(adapters: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"The base model of {adapters} cannot be opened; if it has moved, name it with --base. {error.cause}",
            error.remedy,
        ) from None
