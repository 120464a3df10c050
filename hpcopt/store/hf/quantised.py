"""Widens FP8 and MXFP4 weights, a band of rows at a time."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from hpcopt.engine.state import Values
from hpcopt.errors import InputError
from hpcopt.integers import ceil_div
from hpcopt.layout.spans import Span
from hpcopt.store.hf.safetensors_file import FP8, READABLE, StoredTensor
from hpcopt.store.hf.tensor_names import DOWNLOAD_AGAIN

CONFIG_KEY = "quantization_config"

_SCALES = ("_scale_inv", "_scale")
"""After a weight's name: DeepSeek's, and that of compressed-tensors. Both multiply."""
_OF_ACTIVATIONS = ("activation_scale", "input_scale")
_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)
"""By byte. Its low half comes first."""
_MX_BYTES = 16


def widened(stored: dict[str, StoredTensor], config: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """Each FP8 matrix times its scales. Activations are not quantised here, so their scales go."""
    if not config.get(CONFIG_KEY):
        return stored
    found = {name: x for name, x in stored.items() if not name.endswith(_OF_ACTIVATIONS)}
    block = config[CONFIG_KEY].get("weight_block_size", (128, 128))
    for name, weight in stored.items():
        if weight.dtype in FP8 and len(weight.shape) == 2:
            scales = next((found.pop(name + end) for end in _SCALES if name + end in found), None)
            if scales is None:
                raise InputError(f"{weight.path} holds {name} in FP8, without its scales.", DOWNLOAD_AGAIN)
            found[name] = _fp8(name, weight, scales, block)
    return found


def _fp8(name: str, weight: StoredTensor, scales: StoredTensor, block: Any) -> StoredTensor:
    grid = (1, 1, *scales.shape)[-2:] if scales.shape in ((), (1,)) else scales.shape
    sides = _block_sides(weight.shape, grid, block)
    if sides is None or scales.dtype not in READABLE:
        raise InputError(
            f"{weight.path} holds {name} with shape {list(weight.shape)}, and its {scales.dtype} scales of shape "
            f"{list(scales.shape)} do not tile that.",
            "Use weights and a config.json that belong together.",
        )
    height, width = sides
    read = partial(_scaled_rows, weight, scales.part(0, grid), height, width)
    return weight.decoded("F32", weight.shape, read)


def _scaled_rows(weight: StoredTensor, scales: StoredTensor, height: int, width: int, rows: Span) -> Values:
    covering = Span(rows.start // height, ceil_div(rows.stop, height))
    factors = _factors(scales, covering).repeat(width, axis=1)[:, : weight.shape[1]]
    values = weight.rows(rows, DOWNLOAD_AGAIN).astype(np.float32)
    values *= factors[np.arange(*rows) // height - covering.start]
    return values


def _block_sides(shape: tuple[int, ...], grid: tuple[int, ...], configured: Any) -> tuple[int, ...] | None:
    """The config's blocks, of which the last may be cut short. Else the scales divide the matrix evenly."""
    even = [size // max(count, 1) for size, count in zip(shape, grid, strict=False)]
    for sides in (configured, even):
        match sides:
            case [int(height), int(width)] if min(sides) > 0 and tuple(map(ceil_div, shape, sides)) == grid:
                return height, width
    return None


def _factors(scales: StoredTensor, rows: Span) -> Values:
    """A plain byte is the exponent of a power of two."""
    stored = scales.rows(rows, DOWNLOAD_AGAIN)
    return (stored.view(READABLE["F8_E8M0"]) if scales.dtype == "U8" else stored).astype(np.float32)


def is_mxfp4(blocks: StoredTensor, scales: StoredTensor) -> bool:
    return blocks.dtype == scales.dtype == "U8" and blocks.shape == (*scales.shape, _MX_BYTES)


def mxfp4(blocks: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """A matrix whose rows are blocks of 32 values of four bits, with a scale for each block."""
    shape = (blocks.shape[0], 2 * _MX_BYTES * blocks.shape[1])
    return blocks.decoded("BF16", shape, partial(_unpacked_rows, blocks, scales))


def _unpacked_rows(blocks: StoredTensor, scales: StoredTensor, rows: Span) -> Values:
    values: Values = _FP4_PAIRS.take(blocks.rows(rows, DOWNLOAD_AGAIN), axis=0)
    values *= _factors(scales, rows)[..., None, None]
    return values.reshape(rows.size, 2 * _MX_BYTES * blocks.shape[1])
