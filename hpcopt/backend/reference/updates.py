"""Operations on flat state."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hpcopt.backend.ops import AdamWStep, Array, SgdStep
from hpcopt.backend.reference.common import ArrayOps, add_to, store, wide
from hpcopt.layout.buffers import INT16
from hpcopt.layout.moments import CUT_BITS, DITHER, MOMENT_BLOCK, MOMENT_BYTES, MOMENT_HEADER, NAN_CODE


class UpdateOps(ArrayOps):
    def batched_matmul(
        self, a: Array, b: Array, out: Array, scale: float = 1.0, accumulate: bool = False, symmetric: bool = False,
        rough: bool = False,
    ) -> None:  # fmt: skip
        (add_to if accumulate else store)(out, scale * (wide(a) @ wide(b)))

    def unit_norm(self, x: Array, least: float) -> None:
        norms = self.xp.sqrt(self.xp.square(wide(x).astype(np.float64)).sum(axis=1, keepdims=True))
        store(x, wide(x) * (1 / self.xp.maximum(norms, least)).astype(wide(x).dtype))

    def copy_block(self, x: Array, out: Array) -> None:
        store(out, wide(x))

    def combine(self, out: Array, a: float, x: Array, b: float = 0.0, y: Array | None = None) -> None:
        store(out, a * wide(x) if y is None else a * wide(x) + b * wide(y))

    def fill_zero(self, out: Array) -> None:
        out.fill(0)

    def sum_squares(self, x: Array, total: Array) -> None:
        total += self.xp.square(x.astype(np.float64)).sum()

    def split_master(self, x: Array, low: Array, rest: Array | None) -> None:
        bits = self.xp.where(x == x, x.view(np.uint32), np.uint32(0x7FC00000))
        low.view(np.uint16)[...] = ((bits + np.uint32(0x8000)) >> np.uint32(16)).astype(np.uint16)
        if rest is not None:
            rest.view(np.uint16)[...] = bits.astype(np.uint16)

    def join_master(self, low: Array, rest: Array, out: Array) -> None:
        out.view(np.int32)[...] = (low.view(np.int16).astype(np.int32) << np.int32(16)) + rest

    @contextmanager
    def _weights(self, master: Array, low: Array | None) -> Iterator[Array]:
        if master.dtype == INT16:
            self.join_master(low, master, joined := self.xp.zeros(master.shape, np.float32))
            yield joined
            self.split_master(joined, low, master)
            return
        yield master
        if low is not None:
            store(low, master)

    def adamw(
        self, master: Array, gradient: Array, mean: Array, square: Array, step: AdamWStep, low: Array | None
    ) -> None:
        gradient = gradient * step.gradient_scale
        mean += (1 - step.beta1) * (gradient - mean)
        square[...] = step.beta2 * square + (1 - step.beta2) * gradient * gradient
        denominator = self.xp.sqrt(square) / (1 - step.beta2**step.count) ** 0.5 + step.eps
        with self._weights(master, low) as weights:
            weights *= 1 - step.learning_rate * step.weight_decay
            weights -= step.learning_rate / (1 - step.beta1**step.count) * mean / denominator

    def sgd(
        self, master: Array, gradient: Array, velocity: Array | None, step: SgdStep, low: Array | None
    ) -> None:
        with self._weights(master, low) as weights:
            direction = gradient * step.gradient_scale + step.weight_decay * weights
            if velocity is not None:
                first = step.count == 1
                velocity[...] = (
                    direction if first else step.momentum * velocity + (1 - step.dampening) * direction
                )
                direction = direction + step.momentum * velocity if step.nesterov else velocity
            weights -= step.learning_rate * direction

    def pack_moment(self, x: Array, signed: bool, seed: int, packed: Array) -> None:
        xp, blocks = self.xp, packed.reshape(-1, MOMENT_BYTES)
        bits = x.view(np.uint32).reshape(-1, MOMENT_BLOCK).astype(np.int64)
        size = bits & 0x7FFFFFFF
        dither = ((size >> CUT_BITS) * DITHER + seed) % 2**32 >> (32 - CUT_BITS)
        q = xp.minimum((size + dither) >> CUT_BITS, NAN_CODE)
        base = xp.maximum(q.max(axis=1, keepdims=True) - (127 if signed else 255), 0)
        codes = (
            xp.maximum(q - base, 0) + 128 * (bits >> 31) if signed else xp.maximum(q - base, xp.minimum(q, 1))
        )
        blocks[:, :MOMENT_HEADER] = base.astype(np.uint32).view(np.uint8)
        blocks[:, MOMENT_HEADER:] = codes.astype(np.uint8)

    def unpack_moment(self, packed: Array, signed: bool, out: Array) -> None:
        blocks = packed.reshape(-1, MOMENT_BYTES)
        base = self.xp.ascontiguousarray(blocks[:, :MOMENT_HEADER]).view(np.uint32).astype(np.int64)
        stored, sizes = blocks[:, MOMENT_HEADER:].astype(np.int64), 128 if signed else 256
        sign, codes = stored // sizes, stored % sizes
        bits = self.xp.where(codes == 0, 0, (codes + base) << CUT_BITS) + (sign << 31)
        out.view(np.uint32)[...] = bits.astype(np.uint32).reshape(-1)
