import time
from itertools import chain

import numpy as np
import pytest

from hpcopt.comm.window import Counter, Progress, Window

ELEMENTS = 37
"""No multiple of 16 bytes, which MPICH would misplace."""


@pytest.fixture
def floats(world):
    window = Window(world, ELEMENTS, np.dtype(np.float32))
    yield window
    window.free()


@pytest.fixture
def integers(world):
    window = Window(world, 3, np.dtype(np.int64))
    yield window
    window.free()


def read(window, owner, start=0, count=ELEMENTS):
    out = np.full(count, np.nan, np.float32)
    window.read(owner, start, out)
    return out.tolist()


def test_windows_start_as_zeros_and_do_not_overlap(world, floats):
    assert [read(floats, owner) for owner in range(4)] == [[0] * ELEMENTS] * 4
    world.barrier()
    owner = (world.rank + 1) % 4
    floats.write(owner, 0, np.arange(ELEMENTS, dtype=np.float32) + 100 * owner)
    world.barrier()
    assert [read(floats, owner) for owner in range(4)] == [
        list(range(100 * o, 100 * o + ELEMENTS)) for o in range(4)
    ]
    assert read(floats, 2, start=35, count=2) == [235, 236]


def test_no_add_is_lost_when_all_ranks_add_to_one_range(world, floats):
    for _ in range(50):
        floats.add(1, 5, np.full(30, world.rank + 1, np.float32))
    world.barrier()
    assert read(floats, 1) == [0] * 5 + [500] * 30 + [0] * 2


def test_accesses_made_together_are_complete_at_the_end_of_the_block(world, floats):
    ones, found = np.ones(ELEMENTS, np.float32), np.zeros((4, ELEMENTS), np.float32)
    with floats.together():
        for owner in range(4):
            floats.add(owner, 0, ones[: owner + 1])
    world.barrier()
    with floats.together():
        for owner in range(4):
            floats.read(owner, 0, found[owner])
    np.testing.assert_array_equal(found, 4 * np.tri(4, ELEMENTS))


def test_one_rank_wins_a_swap_and_the_others_see_its_value(world, integers):
    found = world.allgather(integers.compare_and_swap(3, 1, 0, 2**40 + world.rank))
    winner = found.index(0)
    assert sorted(found) == [0, *[2**40 + winner] * 3]


def test_fetch_and_add_hands_out_each_number_once(world, integers):
    mine = [integers.fetch_and_add(2, 1, 3) for _ in range(25)]
    assert sorted(chain(*world.allgather(mine))) == list(range(0, 300, 3))


def test_a_counter_hands_out_each_number_once_up_to_its_limit(world, integers):
    counter, beside = Counter(integers, 1), Counter(integers, 2)
    world.once(lambda: counter.set(10))
    mine = list(iter(lambda: counter.take(below=110), None))
    assert sorted(chain(*world.allgather(mine))) == list(range(10, 110))
    assert (counter.read(), beside.read()) == (110, 0)


def test_an_owner_that_makes_no_mpi_call_still_serves_its_window(world, floats, mpi_tmp_path):
    progress = Progress(world, threaded=True)
    if world.rank:
        floats.add(0, 0, np.ones(ELEMENTS, np.float32))
        (mpi_tmp_path / str(world.rank)).touch()
    else:
        while len(list(mpi_tmp_path.iterdir())) < 3:
            time.sleep(0.001)
        assert read(floats, 0) == [3] * ELEMENTS
    progress.close()
