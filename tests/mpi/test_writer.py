import h5py
import numpy as np
import pytest

from hpcopt.errors import HpcoptError
from hpcopt.hdf5.writer import Dataset, ParallelFile
from hpcopt.layout.spans import box_slices, share, whole
from tests.training.faults import files_limited_to

ARRAYS = {
    "by/rows": (np.arange(300 * 50, dtype=np.float32).reshape(300, 50), 0),
    "by/columns": (-np.arange(11 * 13, dtype=np.float32).reshape(11, 13), 1),
    "short": (np.array([7, 8], np.float32), 0),
    "deep": (np.arange(2 * 5 * 3).reshape(2, 5, 3), 1),
}
NOTE = np.arange(5000)


def write(world, path, writers):
    rank = world.rank if world else 0
    file = ParallelFile(path, {name: Dataset(a.shape, a.dtype) for name, (a, _) in ARRAYS.items()}, world)
    with file.boxes() as writer:
        for name, (array, axis) in ARRAYS.items() if rank < writers else ():
            box = list(whole(array.shape))
            box[axis] = share(array.shape[axis], writers, rank)
            writer.write(name, tuple(box), array[box_slices(box)])
    file.finish(lambda out: out.create_dataset("note", data=NOTE))


def assert_whole(path):
    assert list(path.parent.iterdir()) == [path]
    with h5py.File(path, "r") as file:
        for name, (array, _) in ARRAYS.items():
            np.testing.assert_array_equal(file[name][()], array, strict=True)
        np.testing.assert_array_equal(file["note"][()], NOTE)


@pytest.mark.parametrize("writers", [1, 3, 4])
def test_ranks_write_their_boxes_and_some_have_none(world, mpi_tmp_path, writers):
    write(world, mpi_tmp_path / "out.h5", writers)
    assert_whole(mpi_tmp_path / "out.h5")


def test_groups_write_their_own_files_side_by_side(group, tmp_path):
    path = group.bcast(tmp_path) / "out.h5"
    write(group, path, group.size)
    assert_whole(path)


def test_one_process_writes_without_a_group(tmp_path):
    write(None, tmp_path / "out.h5", 1)
    assert_whole(tmp_path / "out.h5")


def test_an_awkward_name_and_the_remains_of_a_killed_job(world, mpi_tmp_path):
    path = mpi_tmp_path / "run: 12:00 größe.h5"
    world.once(lambda: path.with_name(path.name + ".partial").write_bytes(b"x" * 200_000))
    write(world, path, world.size)
    assert_whole(path)


@pytest.mark.parametrize(
    ("rank", "room"),
    [(0, 10), (0, 30_000), (3, 50_000), (0, 80_000)],
    ids=["header", "layout", "another rank's box", "annotation"],
)
def test_a_failed_write_is_one_error_and_leaves_the_earlier_file(world, mpi_tmp_path, rank, room):
    path = mpi_tmp_path / "out.h5"
    world.once(lambda: write(None, path, 1))
    with (
        pytest.raises(HpcoptError, match=r"Could not write .*out\.h5: .*ulimit -f") as caught,
        files_limited_to(room if world.rank == rank else None),
    ):
        write(world, path, world.size)
    assert world.allgather(str(caught.value)) == [str(caught.value)] * world.size
    assert_whole(path)
