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


@pytest.mark.parametrize(("ranks", "writers"), [(1, 1), (3, 3), (4, 1), (5, 4)])
def test_ranks_write_their_boxes_and_some_have_none(cluster, tmp_path, ranks, writers):
    cluster.run(ranks, write, tmp_path / "out.h5", writers)
    assert_whole(tmp_path / "out.h5")


def test_one_process_writes_without_mpi(tmp_path):
    write(None, tmp_path / "out.h5", 1)
    assert_whole(tmp_path / "out.h5")


def test_an_awkward_name_and_the_remains_of_a_killed_job(cluster, tmp_path):
    path = tmp_path / "run: 12:00 größe.h5"
    path.with_name(path.name + ".partial").write_bytes(b"x" * 200_000)
    cluster.run(2, write, path, 2)
    assert_whole(path)


def write_with_little_room(world, path, rank, room):
    with files_limited_to(room if world.rank == rank else None):
        write(world, path, world.size)


@pytest.mark.parametrize(
    ("rank", "room"),
    [(0, 10), (0, 30_000), (1, 40_000), (0, 80_000)],
    ids=["header", "layout", "another rank's box", "annotation"],
)
def test_a_failed_write_is_one_error_and_leaves_the_earlier_file(cluster, tmp_path, rank, room):
    path = tmp_path / "out.h5"
    write(None, path, 1)
    with pytest.raises(HpcoptError, match=r"Could not write .*out\.h5: .*Free some space"):
        cluster.run(2, write_with_little_room, path, rank, room)
    assert_whole(path)
