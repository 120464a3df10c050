"""Writes a model, or its adapters, as a folder that transformers and PEFT load."""

import json
import math
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcopt.data.json_file import read_json_file
from hpcopt.data.tokenizer.files import CONFIG
from hpcopt.engine.state import Source
from hpcopt.errors import HpcoptError, InputError
from hpcopt.families import multimodal
from hpcopt.families.hf_config import ARCHITECTURES
from hpcopt.layout.buffers import FP32, PRECISIONS, DType, format_bytes
from hpcopt.layout.tensors import Tensor
from hpcopt.model.moe.expert_settings import adapts_experts
from hpcopt.store.checkpoint import VerifiedOnExit
from hpcopt.store.hf import peft_adapter, sentencepiece
from hpcopt.store.hf.merged import bands
from hpcopt.store.hf.quantised import CONFIG_KEY, widened
from hpcopt.store.hf.safetensors_file import (
    DTYPES,
    INTEGERS,
    READABLE,
    StoredTensor,
    TensorInfo,
    into_shards,
    write_file,
)
from hpcopt.store.hf.source import INDEX_FILE, NOTES_KEY, SINGLE_FILE, ModelSource, local_weights
from hpcopt.store.hf.stacked import INTERLEAVING, Output, restacked
from hpcopt.store.hf.tensor_names import ADAPTER_PREFIX, DOWNLOAD_AGAIN, tensors_in
from hpcopt.store.hf.untrained import untrained_part
from hpcopt.store.hf.weights import EMBEDDING, HEAD, stored_weights
from hpcopt.store.trained_model import TrainedModel
from hpcopt.system.paths import naming_failure, user_path
from hpcopt.system.privacy import closed_bits, restrict
from hpcopt.system.publish import PARTIAL_SUFFIX, flush_to_disk, publishing

SHARD_BYTES = 5 * 10**9
# `auto_map` names code in the original folder, which these architectures do not need.
_LEFT_OUT = ("_name_or_path", "auto_map", multimodal.MARK, NOTES_KEY, CONFIG_KEY)
_Progress = Callable[[int, int], None]


@dataclass
class Exported:
    adapter: bool
    nbytes: int = 0
    files: int = 0
    """Of weights."""
    dtypes: frozenset[DType] = frozenset()
    rounded: bool = False
    """Whether the type that was asked for changed a value."""
    copied: int = 0
    """How many tensors are the original's, because hpcopt does not train them."""
    closed: int = 0
    """The permissions that the folder lacks, because the model does."""


def shard_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(I?))?B?", text.strip().upper())
    size = match and float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
    if not size or size < 1:
        raise InputError(f"--max-shard-size {text!r} is not a size. Write it like 5GB, 500MB or 2GiB.")
    return int(size)


def export(
    model: TrainedModel,
    target: Path,
    merge: bool | None = None,
    dtype: str = "auto",
    shard_bytes: int = SHARD_BYTES,
    progress: _Progress = lambda done, total: None,
) -> Exported:
    """`target` appears whole or not at all, and only where nothing was."""
    if peft_adapter.VISION_LEFT_OUT in model.remarks:
        raise InputError(
            f"{model.name} also adapts the vision part, which an export would lose.",
            "Merge it with PEFT's merge_and_unload.",
        )
    result = Exported(adapter=_as_adapter(model, merge))
    with _appearing(user_path(target).resolve()) as folder, ExitStack() as stack:
        if model.checkpoint:
            model = replace(model, trained=stack.enter_context(VerifiedOnExit(model.checkpoint)))
        result.closed = closed_bits(_sources(model, result.adapter), folder)
        restrict(folder, result.closed)
        writer = _Writer(model, result, shard_bytes, progress)
        if result.adapter:
            writer.adapter(folder, PRECISIONS.get(dtype, FP32), user_path(target))
        else:
            writer.whole_model(folder, model.whole_weights(), PRECISIONS.get(dtype))
    return result


def _sources(model: TrainedModel, as_adapter: bool) -> list[Path]:
    """The user's files whose weights the export holds."""
    own = [model.checkpoint.path] if model.checkpoint else local_weights(model.name)
    merges_base = model.has_adapters and not (as_adapter or model.settings.from_scratch)
    return own + local_weights(model.settings.model) if merges_base else own


def _as_adapter(model: TrainedModel, merge: bool | None) -> bool:
    """Unless the user says which, it is an adapter where PEFT would make the trained model of one."""
    if not model.has_adapters:
        if merge is False:
            raise InputError(f"--no-merge would be ignored: {model.name} has no adapters.", "Drop it.")
        return False
    settings, spec = model.settings, model.spec
    unloadable = {
        "token rows beside an embedding or head in modules_to_save": settings.token_rows
        and model.saved_modules.keys() & {EMBEDDING, HEAD},
        "adapters on gpt-oss's experts": spec.family == INTERLEAVING and adapts_experts(settings, spec),
    }
    for what in (what for what, applies in unloadable.items() if applies):
        if merge is False:
            raise InputError(f"PEFT cannot load {what}.", "Drop --no-merge.")
        return False
    return model.settings.method != "qlora" if merge is None else not merge


def _check_free(target: Path) -> None:
    if target == Path.cwd() or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
        raise InputError(f"{target} already exists, and is never overwritten. Give --to a new folder.")


@contextmanager
def _appearing(target: Path) -> Iterator[Path]:
    partial = target.parent / f"{target.name[:100]}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
    remedy = "Nothing was kept. Free some space, or give --to another folder."
    with naming_failure(f"Could not write {target}", remedy, HpcoptError), ExitStack() as stack:
        with naming_failure(f"Cannot write to --to {target}", "Name a folder that you may write to."):
            _check_free(target)
            stack.enter_context(publishing(partial, target))
            partial.mkdir(parents=True)
        yield partial
        for path in filter(Path.is_file, partial.rglob("*")):
            flush_to_disk(path)
        _check_free(target)  # A rename replaces no folder that holds anything.


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def _narrowed(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return values.astype(dtype, copy=False)


def _output(tensor: Tensor, source: Source, dtype: DType) -> Output:
    return Output(
        tensor.stored_shape, dtype, lambda: (source.read(tensor, box) for box in bands(tensor.shape))
    )


def _copy(name: str, stored: StoredTensor, dtype: DType | None) -> Output:
    """Whatever its shape and values: Gemma 4's towers have infinite scalars."""
    if stored.dtype not in DTYPES | INTEGERS:
        raise InputError(f"{stored.path} holds {name} as {stored.dtype}.", "Use the unquantised model.")
    rows = stored if len(stored.shape) == 2 else stored.part(0, (math.prod(stored.shape),))
    dtype = READABLE[stored.dtype] if dtype is None or stored.dtype in INTEGERS else dtype
    return Output(
        stored.shape, dtype, lambda: (rows.rows(box[0], DOWNLOAD_AGAIN) for box in bands(rows.shape))
    )


def _in_original(text: dict[str, Output], original: ModelSource, dtype: DType | None) -> dict[str, Output]:
    """Puts a trained language model back among the other parts that it came with, nested as it was there."""
    stored, prefix = tensors_in(original.weight_files()), multimodal.PUBLISHED_PREFIX
    if multimodal.MARK in original.config:
        published = any(name.startswith(prefix) for name in stored)
        text = {prefix + name if published else multimodal.nested_name(name): x for name, x in text.items()}
    others = {name: x for name, x in stored.items() if untrained_part(name, original)}
    return text | {name: _copy(name, x, dtype) for name, x in widened(others, original.config).items()}


def _adapter_names(name: str, model: TrainedModel) -> list[str]:
    """Where a model loads both with and without its wrapper, PEFT finds only the names of the class at hand."""
    nested = [multimodal.nested_name(name)] if model.has_vision_part else []
    return [*nested, name] if not nested or model.has_two_classes else nested


def _entries(outputs: Mapping[str, Output]) -> list[TensorInfo]:
    return [TensorInfo(name, output.shape, output.dtype) for name, output in outputs.items()]


class _Writer:
    def __init__(self, model: TrainedModel, result: Exported, shard_bytes: int, progress: _Progress) -> None:
        self._model, self._result, self._shard_bytes, self._progress = model, result, shard_bytes, progress
        self._done = 0

    def adapter(self, folder: Path, dtype: DType, target: Path) -> None:
        model, base, saved = self._model, self._model.base_name, self._model.saved_modules
        if model.settings.from_scratch:
            (folder / peft_adapter.OWN_BASE).mkdir()
            model.check_base()
            self.whole_model(folder / peft_adapter.OWN_BASE, model.base, FP32)
            base = str(target / peft_adapter.OWN_BASE)
        elif saved or not model.checkpoint or model.settings.model != model.checkpoint.settings.model:
            model.check_base()
        outputs = {
            name: _output(t, model.trained, dtype) for name, t in model.table.tensors.items() if t.is_adapter
        }
        outputs |= {name: _output(tensor, model.base, dtype) for name, tensor in saved.items()}
        notes = peft_adapter.Notes(model.settings.method, model.precision, model.base_fingerprint)
        named = {
            ADAPTER_PREFIX + new: x for name, x in outputs.items() for new in _adapter_names(name, model)
        }
        self._weights(folder, {peft_adapter.WEIGHTS: _entries(named)}, named, notes.metadata())
        modules = sorted({new.rpartition(".")[0] for name in saved for new in _adapter_names(name, model)})
        config = peft_adapter.adapter_config(
            model.settings, model.spec, base, model.base_revision, model.has_vision_part, modules
        )
        _write_json(folder / peft_adapter.ADAPTER_CONFIG, config)
        self._tokenizer(folder)

    def whole_model(self, folder: Path, source: Source, dtype: DType | None) -> None:
        model = self._model
        tensors = {name: t for name, t in model.table.tensors.items() if not t.is_adapter}
        dtypes = dict.fromkeys(tensors, dtype) if dtype is not None else self._lossless(source, tensors)
        dtypes |= {name: FP32 for name, tensor in tensors.items() if tensor.is_buffer}
        outputs = {name: _output(tensor, source, dtypes[name]) for name, tensor in tensors.items()}
        config = {key: value for key, value in model.config.items() if key not in _LEFT_OUT}
        # transformers casts the weights to the type named here, under either key by its version.
        named = max(outputs.values(), key=lambda output: math.prod(output.shape)).dtype.name
        config |= {"architectures": [ARCHITECTURES[model.spec.family]], "dtype": named, "torch_dtype": named}
        outputs = restacked(outputs, model.spec)
        if model.has_untrained_parts:
            trained, outputs = len(outputs), _in_original(outputs, model.original, dtype)
            self._result.copied = len(outputs) - trained
        if model.has_vision_part:
            original = model.original.folder
            assert original
            config = multimodal.with_text_part(read_json_file(original / "config.json"), config)
            for name in multimodal.PROCESSOR_FILES:
                if (original / name).is_file():
                    shutil.copyfile(original / name, folder / name)
        entries = _entries(outputs)
        shards = into_shards(entries, self._shard_bytes)
        files = {f"model-{n:05d}-of-{len(shards):05d}.safetensors": s for n, s in enumerate(shards, 1)}
        self._weights(folder, files if len(files) > 1 else {SINGLE_FILE: entries}, outputs, {})
        if len(files) > 1:
            places = {entry.name: name for name, shard in files.items() for entry in shard}
            sizes = {"total_size": sum(entry.nbytes for entry in entries)}
            _write_json(folder / INDEX_FILE, {"metadata": sizes, "weight_map": places})
        _write_json(folder / "config.json", {key: v for key, v in config.items() if key not in _LEFT_OUT})
        self._tokenizer(folder)

    def _lossless(self, source: Source, tensors: Mapping[str, Tensor]) -> dict[str, DType]:
        """The types that the model came in, where they hold every value; else fp32."""
        model = self._model
        if model.weight_files:
            stored = stored_weights(model.original)
            return {name: DTYPES[stored[name].dtype] for name in tensors}
        named = model.config.get("dtype") or model.config.get("torch_dtype")
        dtype = next((dtype for dtype in PRECISIONS.values() if dtype.name == named), FP32)
        pieces = (
            source.read(tensor, box)
            for tensor in tensors.values()
            if not tensor.is_buffer
            for box in bands(tensor.shape)
        )
        exact = dtype == FP32 or all(np.array_equal(_narrowed(x, dtype).astype(FP32), x) for x in pieces)
        return dict.fromkeys(tensors, dtype if exact else FP32)

    def _tokenizer(self, folder: Path) -> None:
        files = self._model.tokenizer().files()
        for name, text in files.items():
            (folder / name).write_bytes(text.encode())
        if CONFIG in files and not (config := json.loads(files[CONFIG])).get("tokenizer_class"):
            # transformers would take the family's class, which puts its own rules in place of the file's.
            _write_json(folder / CONFIG, config | {"tokenizer_class": "PreTrainedTokenizerFast"})
        sentencepiece.write_files(self._model.files, folder)

    def _weights(
        self,
        folder: Path,
        files: Mapping[str, list[TensorInfo]],
        outputs: Mapping[str, Output],
        metadata: Mapping[str, str],
    ) -> None:
        entries, result = [entry for shard in files.values() for entry in shard], self._result
        needed, free = sum(entry.nbytes for entry in entries), shutil.disk_usage(folder).free
        if needed > free > 0:  # Some network file systems report no free space at all.
            raise HpcoptError(
                f"The export needs {format_bytes(needed)}, and the disk of --to has {format_bytes(free)} free. "
                "Free some space, or give --to another folder."
            )
        result.nbytes += needed
        result.files += len(files)
        result.dtypes |= {entry.dtype for entry in entries}
        for name, shard in files.items():
            write_file(
                folder / name, shard, lambda entry: self._pieces(entry.name, outputs[entry.name]), metadata
            )

    def _pieces(self, name: str, output: Output) -> Iterator[NDArray[Any]]:
        for values in output.pieces():
            narrow = _narrowed(values, output.dtype)
            if output.dtype not in (FP32, values.dtype):
                self._check_narrowed(name, values.astype(FP32, copy=False), narrow)
            yield narrow
            self._done += narrow.nbytes
            self._progress(self._done, self._result.nbytes)

    def _check_narrowed(self, name: str, values: NDArray[Any], narrow: NDArray[Any]) -> None:
        if not self._result.rounded:
            self._result.rounded = not np.array_equal(narrow.astype(FP32), values, equal_nan=True)
        extremes = np.array([values.min(initial=0), values.max(initial=0)])
        if np.isfinite(_narrowed(extremes, narrow.dtype)).all():
            return
        if (np.isinf(narrow) & np.isfinite(values)).any():
            raise InputError(f"{name} has values too large for {narrow.dtype.name}. Use a wider --dtype.")
