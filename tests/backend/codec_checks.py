"""What `pack` and `unpack` promise. A test module inherits `CodecChecks` and supplies `run`."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcopt.backend.probes import Case
from hpcopt.backend.reference import ReferenceOps
from hpcopt.layout.codec import Codec

CODECS = [Codec("int8"), Codec("int4"), *(Codec("topk", part) for part in (1 / 16, 0.5, 0.3, 0.01, 1e-9))]
every_codec = pytest.mark.parametrize("codec", CODECS, ids=lambda codec: f"{codec.kind}-{codec.kept}")
SHAPES = {
    "normal": lambda random, size: random.standard_normal(size),
    "long tails": lambda random, size: random.standard_normal(size) * np.exp(random.standard_normal(size)),
    "ties": lambda random, size: random.integers(-14, 15, size) / 2,
    "one size": lambda random, size: random.choice([-1.0, 1.0], size),
    "sparse": lambda random, size: random.standard_normal(size) * (random.random(size) < 0.01),
}


def noise(size, shape="normal", seed=0, scale=1.0):
    return (SHAPES[shape](np.random.default_rng(seed), size) * scale).astype(np.float32)


def rounded(x, codec):
    """What `x` should decode to, a block at a time and with no bytes."""
    result = np.zeros_like(x)
    for start in range(0, len(x), codec.block):
        block, out = x[start : start + codec.block], result[start : start + codec.block]
        if codec.kind == "topk":
            top = np.argsort(-np.abs(block), kind="stable")[: min(codec.kept, np.count_nonzero(block))]
            sizes = np.abs(block[top]).astype(float)
            large = sizes * len(top) >= sizes.sum()
            for side in filter(np.any, (large, ~large)):
                out[top[side]] = np.sign(block[top[side]]) * sizes[side].mean()
        elif step := np.abs(block).max() / {"int8": 127, "int4": 7}[codec.kind]:
            out[:] = np.rint(block / step) * step
    return result


class CodecChecks:
    @staticmethod
    def run(case):
        """Makes the case's call, and returns its arrays."""
        raise NotImplementedError

    def pack(self, x, codec):
        packed = np.full(codec.blocks(len(x)) * codec.block_bytes, 0xA5, np.uint8)
        after, packed = self.run(Case((("pack", x, codec, packed),)))
        assert after.tobytes() == x.tobytes()
        return packed

    def unpack(self, packed, codec, size):
        return self.run(Case((("unpack", packed, codec, 1.0, np.zeros(size, np.float32)),)))[1]

    def round_trip(self, x, codec):
        return self.unpack(self.pack(x, codec), codec, len(x))

    def test_any_values_decode_as_plain_numpy_says_from_the_same_bytes_as_the_reference(self):
        @settings(derandomize=True, deadline=None, max_examples=60, database=None)
        @given(
            codec=st.sampled_from(CODECS) | st.builds(Codec, st.just("topk"), st.floats(1e-4, 0.5)),
            size=st.sampled_from([0, 1, 255, 256, 257, 4096, 8192]) | st.integers(0, 9000),
            shape=st.sampled_from(list(SHAPES)),
            seed=st.integers(0, 99),
            scale=st.sampled_from([1.0, 1e-20, 1e30]),
        )
        def check(codec, size, shape, seed, scale):
            x = noise(size, shape, seed, scale)
            packed = self.pack(x, codec)
            np.testing.assert_array_equal(self.unpack(packed, codec, size), rounded(x, codec))
            ReferenceOps().pack(x, codec, expected := np.empty_like(packed))
            np.testing.assert_array_equal(packed, expected)

        check()

    @every_codec
    def test_the_error_is_bounded_and_favours_no_sign(self, codec):
        x = noise(2 * codec.block, "long tails")
        x[: codec.block] = noise(codec.block, "ties")
        decoded = self.round_trip(x, codec)
        np.testing.assert_array_equal(self.round_trip(-x, codec), -decoded)
        error, blocks = (each.astype(float).reshape(2, -1) for each in (x - decoded, x))
        if codec.kind == "topk":  # A projection: the error is at right angles to what was sent.
            assert np.count_nonzero(decoded) == 2 * codec.kept
            assert np.square(error).sum() + np.square(blocks - error).sum() == pytest.approx(
                np.square(blocks).sum()
            )
        else:
            steps = np.abs(blocks).max(axis=1, keepdims=True) / {"int8": 127, "int4": 7}[codec.kind]
            assert (np.abs(error) <= 0.5001 * steps).all()

    @every_codec
    def test_any_run_of_blocks_is_a_message(self, codec):
        x = noise(2 * codec.block + 77)
        packed, padded = self.pack(x, codec), np.pad(x, (0, codec.block - 77))
        assert packed.tobytes() == b"".join(self.pack(part, codec).tobytes() for part in np.split(padded, 3))
        part = self.unpack(packed[codec.block_bytes :], codec, codec.block - 5)
        np.testing.assert_array_equal(part, rounded(x, codec)[codec.block : 2 * codec.block - 5])

    @every_codec
    def test_zeros_and_denormals_are_zero_bytes(self, codec):
        packed = self.pack(np.resize(np.float32([0, -0.0, 1e-45, -1e-39, 7e-31]), codec.block + 8), codec)
        assert not packed.any() and not self.unpack(packed, codec, codec.block + 8).any()

    @every_codec
    @pytest.mark.parametrize("bad", [np.nan, -np.inf])
    def test_what_is_not_finite_spoils_its_own_block(self, codec, bad):
        x = noise(2 * codec.block + 3)
        x[: codec.block] = x[-1] = bad
        decoded, middle = self.round_trip(x, codec), slice(codec.block, 2 * codec.block)
        assert not np.isfinite(decoded[[0, -1]]).any()
        np.testing.assert_array_equal(decoded[middle], rounded(x[middle], codec))

    @every_codec
    def test_damaged_bytes_stay_in_bounds(self, codec):
        """`run` checks the margins."""
        for size in (9, codec.block):
            self.unpack(np.random.default_rng(0).integers(0, 256, codec.block_bytes, np.uint8), codec, size)
            ones = self.unpack(np.full(codec.block_bytes, 0xFF, np.uint8), codec, size)
            assert (np.isnan(ones) | (ones == 0)).all()

    def test_the_bytes_are_as_documented(self):
        x = np.zeros(256, np.float32)
        x[[0, 1, 128]] = 14, -3, -14
        assert self.pack(x, Codec("int4")).tobytes() == struct.pack("<f2B126x", 2, 0x97, 0x0E)
        assert self.pack(x * (127 / 14), Codec("int8")).tobytes() == struct.pack(
            "<f2b126xb127x", 1, 127, -27, -127
        )
        x[[0, 1, 128, 133]] = 0, -3, 1, 8
        fields, marks = (1 << 2 | 1) | 0 << 6 | (5 << 2 | 2) << 12, 1 << 0 | 1 << 8 + 1 | 1 << 8 + 2
        assert self.pack(x, Codec("topk")).tobytes() == struct.pack("<2fI188xI60x", 2, 8, fields, marks)
