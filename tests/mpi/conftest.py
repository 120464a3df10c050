"""Every rank runs every test here: mpirun -n 4 python -m pytest --with-mpi tests/mpi

Rank 0 shows the progress. A rank that fails prints its report and ends the job, since the others may wait for it.
"""

import io
import os
import time
from pathlib import Path

import pytest

from hpcopt.comm.group import Group

RANKS = 4


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if not config.getoption("--with-mpi"):
        return
    world = Group.world()
    if world.size != RANKS:
        raise pytest.UsageError(f"These tests are for {RANKS} ranks. Start them with mpirun -n {RANKS}.")
    if world.rank:
        config.pluginmanager.unregister(name="terminalreporter")
        silent = pytest.TerminalReporter(config, io.StringIO())
        config.pluginmanager.register(silent, "terminalreporter")
    config.pluginmanager.register(_AbortOnFailure(world))


class _AbortOnFailure:
    def __init__(self, world):
        self._world = world

    def pytest_runtest_logreport(self, report):
        if report.failed:
            os.write(
                2, f"\nFAILED on rank {self._world.rank}: {report.nodeid}\n{report.longreprtext}\n".encode()
            )
            time.sleep(1)  # The launcher drops what it has not passed on.
            self._world.comm.Abort(1)

    pytest_collectreport = pytest_runtest_logreport


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.mpi)
            item.add_marker(pytest.mark.timeout(60, method="thread"))  # No signal handler runs within MPI.


@pytest.fixture
def world():
    """A communicator for this test alone, so that no message reaches the next."""
    group = Group.world().split(0)
    yield group
    group.free()


@pytest.fixture(params=[2, 3, 4], ids=["2+2", "3+1", "4"])
def group(request, world):
    """The first so many ranks, and beside them the rest."""
    group = world.split(int(world.rank >= request.param))
    yield group
    group.free()
