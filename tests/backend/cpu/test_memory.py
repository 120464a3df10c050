import pytest

from hpcopt.backend.cpu import memory


@pytest.mark.parametrize("nbytes", [0, 1, 4097, 3 << 20])
def test_allocates_aligned_zeros(nbytes):
    block = memory.allocate(nbytes)
    assert block.shape == (nbytes,)
    assert block.flags.writeable
    assert not block.any()
    assert not nbytes or block.ctypes.data % 256 == 0


def test_memory_counts_once_it_is_touched():
    size = memory.peak_bytes() * 2
    block = memory.allocate(size)
    assert memory.peak_bytes() < size
    block[: 8 << 20] = 1
    assert memory.peak_bytes() >= 8 << 20


def test_an_impossible_size_is_a_memory_error():
    with pytest.raises(MemoryError):
        memory.allocate(1 << 60)
