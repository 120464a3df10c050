"""Between the tensor table, in which each expert has its own tensors, and files that stack a layer's experts."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcopt.layout.buffers import DType
from hpcopt.layout.spans import Span
from hpcopt.layout.spec import ModelSpec
from hpcopt.store.hf.quantised import is_mxfp4, mxfp4
from hpcopt.store.hf.safetensors_file import DTYPES, StoredTensor, reporting_damage
from hpcopt.store.hf.tensor_names import DOWNLOAD_AGAIN

_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(|_bias|_blocks)")
_SINGLE = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj)\.(weight|bias)")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL_PARTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
INTERLEAVING = "gpt_oss"
"""Its files have only stacks. In them gate and up alternate, and a matrix of floats is [inputs, outputs]."""


def unstacked(stored: dict[str, StoredTensor], spec: ModelSpec) -> dict[str, StoredTensor]:
    """transformers holds a layer's experts in two tensors, and some publishers save them so.

    A stack of another form stays as it is, to be refused by its name.
    """
    if mixtral := spec.family == "mixtral":
        stored = {name.replace(".mlp.", ".block_sparse_moe."): x for name, x in stored.items()}
    found = dict(stored)
    for name, stack in stored.items():
        if not (match := _STACKED.fullmatch(name)):
            continue
        parts, kind = (_MIXTRAL_PARTS if mixtral else _PARTS)[match[2]], match[3]
        scales, count = name.removesuffix("blocks") + "scales", len(parts)
        if spec.family == INTERLEAVING:
            experts = _outputs_first(kind, stack, stored.get(scales))
            tensors = [_every(expert, count, first) for expert in experts for first in range(count)]
        else:
            tensors = [] if kind else _in_turn(stack, count)
        for number, tensor in enumerate(tensors):
            end = "bias" if kind == "_bias" else "weight"
            found[f"{match[1]}.{number // count}.{parts[number % count]}.{end}"] = tensor
        if tensors:
            del found[name]
            found.pop(scales, None)
    return found


def _in_turn(stack: StoredTensor, count: int) -> list[StoredTensor]:
    if len(stack.shape) != 3 or stack.shape[1] % count or stack.dtype not in DTYPES:
        return []
    experts, rows, columns = stack.shape
    return [stack.part(n, (rows // count, columns)) for n in range(experts * count)]


def _outputs_first(kind: str, stack: StoredTensor, scales: StoredTensor | None) -> list[StoredTensor]:
    def each(x: StoredTensor) -> list[StoredTensor]:
        return [x.part(n, x.shape[1:]) for n in range(x.shape[0])]

    match kind, len(stack.shape):
        case "_blocks", 4 if scales and is_mxfp4(stack, scales):
            return list(map(mxfp4, each(stack), each(scales)))
        case "_bias", 2 if stack.dtype in DTYPES:
            return each(stack)
        case "", 3 if stack.dtype in DTYPES:
            return [x.decoded(x.dtype, x.shape[::-1], partial(_columns, x)) for x in each(stack)]
    return []


def _columns(matrix: StoredTensor, columns: Span) -> NDArray[Any]:
    with reporting_damage(matrix.path, DOWNLOAD_AGAIN):
        return _whole(matrix, matrix.path.stat().st_mtime_ns)[:, columns.slice].copy().T


@lru_cache(1)
def _whole(matrix: StoredTensor, _version: int) -> NDArray[Any]:
    """A band of columns lies all over a matrix, so the last expert that was read is kept."""
    return matrix.rows(Span(0, matrix.shape[0]), DOWNLOAD_AGAIN)


def _every(tensor: StoredTensor, step: int, first: int) -> StoredTensor:
    shape = (len(range(first, tensor.shape[0], step)), *tensor.shape[1:])
    return tensor.decoded(tensor.dtype, shape, partial(_stepping, tensor, step, first))


def _stepping(tensor: StoredTensor, step: int, first: int, rows: Span) -> NDArray[Any]:
    return tensor.rows(Span(step * rows.start, step * rows.stop), DOWNLOAD_AGAIN)[first::step]


class Output(NamedTuple):
    """A tensor to write."""

    shape: tuple[int, ...]
    dtype: DType
    pieces: Callable[[], Iterable[NDArray[Any]]]
    """Its values in order, in any type."""


def restacked(outputs: dict[str, Output], spec: ModelSpec) -> dict[str, Output]:
    """transformers reads the other families' experts one by one too."""
    if spec.family not in (INTERLEAVING, "gemma4_text"):
        return outputs
    found, stacks = dict[str, Output](), dict[str, dict[int, dict[str, Output]]]()
    for name, output in outputs.items():
        if match := _SINGLE.fullmatch(name):
            fused = next(fused for fused, parts in _PARTS.items() if match[3] in parts)
            name = f"{match[1]}.{fused}{'_bias' if match[4] == 'bias' else ''}"
            stacks.setdefault(name, {}).setdefault(int(match[2]), {})[match[3]] = output
        found[name] = output
    for name, experts in stacks.items():
        (rows, *columns), dtype, _ = found[name]
        rows *= len(experts[0])
        if spec.family == INTERLEAVING:
            found[name] = Output((len(experts), *columns, rows), dtype, partial(_interleaved, experts))
        else:
            found[name] = Output((len(experts), rows, *columns), dtype, partial(_one_by_one, experts))
    return found


def _one_by_one(experts: Mapping[int, Mapping[str, Output]]) -> Iterator[NDArray[Any]]:
    for _, parts in sorted(experts.items()):
        for name in sorted(parts):
            yield from parts[name].pieces()


def _interleaved(experts: Mapping[int, Mapping[str, Output]]) -> Iterator[NDArray[Any]]:
    for _, parts in sorted(experts.items()):
        yield np.stack([np.concatenate([*parts[name].pieces()]).T for name in sorted(parts)], axis=-1)
