"""A write that fails names its own cause."""

import errno
import os
from unittest import mock

import numpy as np
import pytest

from hpcopt.errors import HpcoptError
from hpcopt.hdf5.writer import Dataset, ParallelFile, reporting_failure


@pytest.mark.parametrize(
    ("number", "remedy"),
    [
        (errno.ENOSPC, "Free some space"),
        (errno.EDQUOT, "your quota"),
        (errno.ENOENT, "folder was removed"),
        (errno.EROFS, "permission"),
        (errno.EIO, "Check that file system"),
    ],
)
def test_the_remedy_fits_the_cause(tmp_path, number, remedy):
    with pytest.raises(HpcoptError) as caught, reporting_failure(tmp_path):
        raise OSError(number, os.strerror(number))
    assert os.strerror(number) in caught.value.cause and remedy in caught.value.remedy
    assert ("space" in caught.value.remedy) == (number == errno.ENOSPC)


def lose_the_file_before_mpi_opens_it(world, path):
    def bcast(value):
        if world.rank == 0:
            path.with_suffix(".h5.partial").unlink()
        return world.comm.bcast(value)

    file = ParallelFile(path, {"x": Dataset((4,), np.dtype("f4"))}, world)
    with mock.patch.object(world, "bcast", bcast), file.boxes():
        pass


def test_the_cause_of_a_failure_within_mpi_is_found(cluster, tmp_path):
    with pytest.raises(HpcoptError, match=r"out.h5: No such file or directory\. Its folder was removed"):
        cluster.run(2, lose_the_file_before_mpi_opens_it, tmp_path / "out.h5")
