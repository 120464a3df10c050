"""Reads boxes of a model's tensors from safetensors files."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from hpcopt.config.settings import Settings
from hpcopt.engine.state import Source, Values
from hpcopt.errors import HpcoptError, InputError
from hpcopt.families.multimodal import text_name
from hpcopt.layout.sharding import tensor_table
from hpcopt.layout.spans import Box, Span, box_shape, box_slices
from hpcopt.layout.spec import ModelSpec
from hpcopt.layout.tensors import Tensor, Tuning
from hpcopt.model.init.random_weights import RandomWeights
from hpcopt.store.hf.merged import bands
from hpcopt.store.hf.quantised import CONFIG_KEY, widened
from hpcopt.store.hf.safetensors_file import DTYPES, StoredTensor
from hpcopt.store.hf.source import ModelSource
from hpcopt.store.hf.stacked import unstacked
from hpcopt.store.hf.tensor_names import DOWNLOAD_AGAIN, VALUE_HEAD, saved_modules, tensors_in
from hpcopt.store.hf.untrained import untrained_part

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_MISMATCH = "Use weights and a config.json that belong together."
_VALUE_HEAD_NOTE = "its value head (v_head) is no part of a language model, and is left out"
_WIDENED_NOTE = "its quantised weights are widened as they are read, and activations are not quantised"


class SafetensorsWeights:
    def __init__(
        self,
        stored: Mapping[str, StoredTensor],
        expected: Mapping[str, Tensor],
        origin: str,
        prefix: str = "",
        read_elsewhere: Collection[str] = (),
    ) -> None:
        """Checks every name, shape and type at once, so that nothing is misread or left out."""
        self._stored, self._prefix = stored, prefix
        for name, tensor in stored.items():
            if name not in read_elsewhere:
                _check_stored(name, tensor, expected)
        if missing := [name for name in expected if name not in stored]:
            raise InputError(
                f"{origin} lacks {len(missing)} of the tensors that its config.json describes, such as "
                f"{missing[0]}.",
                _MISMATCH,
            )

    def read(self, tensor: Tensor, box: Box) -> Values:
        name = self._prefix + tensor.name
        rows = self._stored[name].rows(box[0], DOWNLOAD_AGAIN).reshape(box[0].size, *tensor.shape[1:])
        values = np.ascontiguousarray(rows[:, *box_slices(box[1:])], np.float32)
        if not np.isfinite(values).all():
            raise HpcoptError(
                f"{name} in {self._stored[name].path} holds a value that is not finite.",
                "Download the model again, or use an earlier copy.",
            )
        return values


def _check_stored(name: str, stored: StoredTensor, expected: Mapping[str, Tensor]) -> None:
    if name.endswith("rotary_emb.inv_freq") or name.startswith(VALUE_HEAD):
        return
    path, tensor = stored.path, expected.get(name) or (expected.get(EMBEDDING) if name == HEAD else None)
    if tensor is None:
        raise InputError(f"{path} holds {name}, which the model in its config.json does not have.", _MISMATCH)
    if stored.dtype not in DTYPES:
        raise InputError(
            f"{path} holds {name} as {stored.dtype}.",
            "Use fp32, bf16 or fp16, or FP8 that config.json declares.",
        )
    if stored.shape != tensor.stored_shape:
        raise InputError(
            f"{path} holds {name} with shape {list(stored.shape)}, and config.json implies "
            f"{list(tensor.stored_shape)}.",
            _MISMATCH,
        )


@dataclass(frozen=True)
class Resized:
    """A model's weights, with token tables of another length: a student's, or one that has grown.

    The rows that it lacks are zeros, which add nothing to a base's fingerprint.
    """

    source: Source
    tensors: Mapping[str, Tensor]
    """Its own."""

    def read(self, tensor: Tensor, box: Box) -> Values:
        own = self.tensors[tensor.name]
        if (rows := box[0].overlap(Span(0, own.shape[0]))) == box[0]:
            return self.source.read(own, box)
        values = np.zeros(box_shape(box), np.float32)
        if rows.size:
            values[: rows.size] = self.source.read(own, (rows, *box[1:]))
        return values


def token_tables(spec: ModelSpec) -> list[Tensor]:
    """The embedding, and the head unless it is tied."""
    tensors = tensor_table(spec, Tuning()).tensors
    return [tensors[name] for name in (EMBEDDING, HEAD) if name in tensors]


def stored_weights(source: ModelSource) -> dict[str, StoredTensor]:
    """Under the names of the tensor table. A tied head is among them, whether or not it is stored twice."""

    def named(found: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        used = {text_name(name): x for name, x in found.items() if not untrained_part(name, source)}
        return widened(unstacked(used, source.spec), source.config)

    stored = named(tensors_in(source.weight_files()))
    replaced = source.notes.saved_modules
    if (source.spec.tied or replaced) and (either := stored.get(EMBEDDING) or stored.get(HEAD)):
        stored = {EMBEDDING: either, HEAD: either} | stored
    if not replaced:
        return stored
    if not Path(replaced).is_file():
        raise InputError(
            f"{replaced} is gone, and its modules_to_save are a part of this model.", "Put that adapter back."
        )
    return stored | named(saved_modules(tensors_in([Path(replaced)])))


def as_stored(source: ModelSource) -> ModelSource:
    """As in transformers, a stored head that is not the embedding unties them. Saved modules may have more rows."""
    if not source.has_weights or not (source.spec.tied or source.notes.saved_modules):
        return source
    stored = stored_weights(source)
    if EMBEDDING not in stored or HEAD not in stored:
        return source
    if source.notes.saved_modules and stored[EMBEDDING].shape:
        source = source.with_config(vocab_size=stored[EMBEDDING].shape[0])
    tables = stored[EMBEDDING], stored[HEAD]
    if source.spec.tied and tables[0] != tables[1]:
        for name in (EMBEDDING, HEAD):
            _check_stored(name, stored[name], {EMBEDDING: token_tables(source.spec)[0]})
        if not _same_values(*tables, tuple(table.path.stat().st_mtime_ns for table in tables)):
            return source.with_config(tie_word_embeddings=False)
    return source


@lru_cache(4)
def _same_values(one: StoredTensor, other: StoredTensor, _versions: tuple[int, ...]) -> bool:
    """A command opens its model more than once, and reads both tables only the first time."""
    for band, _ in bands(one.shape):
        left, right = (table.rows(band, DOWNLOAD_AGAIN).astype(np.float32) for table in (one, other))
        if not np.array_equal(left, right):
            return False
    return True


def notes_on_weights(source: ModelSource) -> list[str]:
    """What the user would not expect of how they are read."""
    if not source.has_weights:
        return []
    notes = [_VALUE_HEAD_NOTE] if any(name.startswith(VALUE_HEAD) for name in stored_weights(source)) else []
    names = tensors_in(source.weight_files())
    if parts := {part: None for name in names if (part := untrained_part(name, source))}:
        notes.append(f"an export of the whole model copies its {' and its '.join(parts)} unchanged")
    return [*notes, _WIDENED_NOTE] if source.config.get(CONFIG_KEY) else notes


def base_weights(source: ModelSource, settings: Settings) -> Source:
    """What a run starts from, adapters aside."""
    if settings.from_scratch:
        return RandomWeights(settings.seed, source.spec.init_std)
    spec = source.with_config(vocab_size=source.new_tokens.start).spec if source.new_rows else source.spec
    tensors = tensor_table(spec, Tuning()).tensors
    stored = SafetensorsWeights(stored_weights(source), tensors, source.name)
    return Resized(stored, tensors) if source.new_rows else stored
