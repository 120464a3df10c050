"""Initial weights, which depend on the seed, the tensor's name and the place in it, never on the layout."""

import zlib

import numpy as np
from numpy.typing import NDArray

from hpcopt.integers import ceil_div
from hpcopt.layout.spans import Box, Span, box_shape
from hpcopt.layout.tensors import Tensor

_BAND_ELEMENTS = 1 << 16


class RandomWeights:
    def __init__(self, seed: int, std: float) -> None:
        self._seed, self._std = seed, std

    def _band(self, tensor: Tensor, band: int, rows: int) -> NDArray[np.float32]:
        generator = np.random.default_rng([self._seed, zlib.crc32(tensor.name.encode()), band])
        shape = (rows, tensor.shape[1])
        if tensor.init == "normal":
            return generator.standard_normal(shape, np.float32) * np.float32(self._std)
        # PEFT's choice for A: uniform within 1 / sqrt(inputs).
        return (2 * generator.random(shape, np.float32) - 1) * np.float32(tensor.shape[1] ** -0.5)

    def read(self, tensor: Tensor, box: Box) -> NDArray[np.float32]:
        values = np.full(box_shape(box), tensor.init == "ones", np.float32)
        if tensor.init in ("ones", "zeros"):
            return values
        if tensor.init == "log_uniform":  # DeltaNet's rates of forgetting.
            rates = np.random.default_rng([self._seed, zlib.crc32(tensor.name.encode())]).uniform(
                0.01, 16, tensor.shape
            )
            return np.log(rates[box[0].slice]).astype(np.float32)
        rows, columns = box
        height = max(1, _BAND_ELEMENTS // tensor.shape[1])
        for band in range(rows.start // height, ceil_div(rows.stop, height)):
            covered = Span(band, band + 1).scaled(height)
            wanted = covered.overlap(rows)
            drawn = self._band(tensor, band, height)[wanted.shifted(-covered.start).slice, columns.slice]
            values[wanted.shifted(-rows.start).slice] = drawn
        return values
