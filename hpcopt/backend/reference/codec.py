"""Compression, in the formats of `layout/codec.py`. No shape depends on the values, so a GPU never waits."""

from collections.abc import Iterator

import numpy as np

from hpcopt.backend.ops import Array
from hpcopt.backend.reference.common import ArrayOps, store
from hpcopt.layout.buffers import BYTE, FP32, FP64, INT32
from hpcopt.layout.codec import TINY, Codec

PIECE = 1 << 20
"""Values at a time, which bounds the temporaries."""


def _pieces(x: Array, codec: Codec, packed: Array) -> Iterator[tuple[Array, Array]]:
    """Views of some values, and of their bytes with a block in each row."""
    for start in range(0, len(x), PIECE):
        values = x[start : start + PIECE]
        rest = packed[codec.blocks(start) * codec.block_bytes :]
        count = codec.blocks(len(values))
        yield values, rest[: count * codec.block_bytes].reshape(count, codec.block_bytes)


class CodecOps(ArrayOps):
    def pack(self, x: Array, codec: Codec, packed: Array) -> None:
        encode = self._pack_topk if codec.kind == "topk" else self._pack_ints
        for values, message in _pieces(x, codec, packed):
            blocks = self.xp.zeros((len(message), codec.block), FP32)
            store(blocks.ravel()[: len(values)], values)
            with np.errstate(invalid="ignore"):
                encode(blocks, codec, message)

    def unpack(self, packed: Array, codec: Codec, scale: float, out: Array) -> None:
        decode = self._unpack_topk if codec.kind == "topk" else self._unpack_ints
        for values, message in _pieces(out, codec, packed):
            with np.errstate(invalid="ignore", over="ignore"):
                values += decode(message, codec).ravel()[: len(values)].astype(out.dtype) * float(scale)

    def _magnitudes(self, x: Array) -> Array:
        """NaN counts as infinity, whose bits are the same on every backend."""
        sizes = self.xp.abs(x)
        return self.xp.where(sizes < np.inf, sizes, np.float32(np.inf))

    def _pack_ints(self, blocks: Array, codec: Codec, message: Array) -> None:
        xp = self.xp
        peak = self._magnitudes(blocks).max(axis=1, keepdims=True)
        step = xp.where(peak < TINY, np.float32(0), peak / np.float32(2 ** (codec.code_bits - 1) - 1))
        usable = (step >= TINY / 128) & (step < np.inf)
        ratios = blocks / xp.where(usable, step, np.float32(1))
        codes = xp.rint(xp.where(usable, ratios, np.float32(0))).astype(np.int8).view(BYTE)
        half = codec.block // 2
        message.view(FP32)[:, :1] = step
        message[:, 4:] = codes if codec.kind == "int8" else (codes[:, :half] & 15) + (codes[:, half:] << 4)

    def _unpack_ints(self, message: Array, codec: Codec) -> Array:
        codes = message.view(np.int8)[:, 4:]
        if codec.kind == "int4":
            codes = self.xp.concatenate([codes << 4, codes], axis=1) >> 4
        return codes.astype(FP32) * message.view(FP32)[:, :1]

    def _largest(self, blocks: Array, codec: Codec) -> Array:
        """The indices of each block's kept values in order, then `codec.block` for each unused field."""
        xp, last = self.xp, codec.block - 1
        # With the index in the key, the first of equal magnitudes wins.
        keys = self._magnitudes(blocks).view(INT32).astype(np.int64) * codec.block + (
            last - xp.arange(last + 1)
        )
        top = xp.sort(keys, axis=1)[:, -codec.kept :]
        sizes = (top // codec.block).astype(INT32).view(FP32)
        return xp.sort(xp.where(sizes < TINY, codec.block, last - (top & last)), axis=1)

    def _mean(self, sizes: Array, among: Array) -> Array:
        count = among.sum(axis=1)
        return self.xp.where(among, sizes, 0.0).sum(axis=1) / self.xp.where(count == 0, 1, count)

    def _pack_topk(self, blocks: Array, codec: Codec, message: Array) -> None:
        xp, width = self.xp, codec.low_bits + 2
        rows, indices = xp.arange(len(blocks))[:, None], self._largest(blocks, codec)
        used, values = indices < codec.block, blocks[rows, indices % codec.block]
        sizes = self._magnitudes(values).astype(FP64)
        large = used & (sizes >= self._mean(sizes, used)[:, None])
        message.view(FP32)[:, 0] = self._mean(sizes, used ^ large)
        message.view(FP32)[:, 1] = self._mean(sizes, large)

        fields = xp.where(used, 4 * indices + 2 * large + (values.view(INT32) < 0), 0)
        bits = xp.zeros((len(blocks), 8 * codec.block_bytes), BYTE)
        bits[:, 64 : 64 + codec.kept * width] = self._bits(fields, width)
        marks = 8 * codec.bitmap_start + (indices >> codec.low_bits) + xp.arange(codec.kept)
        bits[rows, xp.where(used, marks, 0)] = 1  # Bit 0 is left out below.
        message[:, 8:] = self._numbers(bits[:, 64:], 8)

    def _unpack_topk(self, message: Array, codec: Codec) -> Array:
        xp, width = self.xp, codec.low_bits + 2
        rows, bits = xp.arange(len(message))[:, None], self._bits(message, 8)
        fields = self._numbers(bits[:, 64 : 64 + codec.kept * width], width)
        bitmap = bits[:, 8 * codec.bitmap_start :]
        marks = xp.sort(xp.where(bitmap == 1, xp.arange(bitmap.shape[1]), 2 * codec.block), axis=1)
        indices = ((marks[:, : codec.kept] - xp.arange(codec.kept)) << codec.low_bits) + (fields >> 2)
        sizes = message.view(FP32)[rows, (fields >> 1) & 1]
        blocks = xp.zeros((len(message), codec.block + 1), FP32)  # Unused fields go to the last column.
        places = xp.where(indices < codec.block, indices, codec.block)
        blocks[rows, places] = xp.where((fields & 1) == 1, -sizes, sizes)
        return blocks[:, :-1]

    def _bits(self, numbers: Array, width: int) -> Array:
        """Each row's numbers as their lowest `width` bits, the lowest first."""
        return ((numbers[:, :, None] >> self.xp.arange(width)) & 1).reshape(len(numbers), -1)

    def _numbers(self, bits: Array, width: int) -> Array:
        return (bits.reshape(len(bits), -1, width) << self.xp.arange(width)).sum(axis=2)
