"""Eight real MPI ranks that stay up for all tests, since starting them costs more than most tests do."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import traceback
from contextlib import chdir, closing, contextmanager, redirect_stderr, redirect_stdout
from multiprocessing.connection import Client, Listener, wait
from unittest import mock

from tests.support.launch import ROOT, command, environment

RANKS = 8


class Cluster:
    def __init__(self, tree=ROOT, seconds=1500):
        """The ranks take the package from `tree`, and all else from this repository."""
        self._tree, self._seconds, self._process = tree, seconds, None

    def _start(self):
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket", backlog=RANKS) as listener:
            listener._listener._socket.settimeout(120)
            words = command(RANKS, "-Pm", "tests.support.cluster", listener.address, seconds=self._seconds)
            env = environment(PYTHONPATH=f"{self._tree}{os.pathsep}{ROOT}")
            self._process = subprocess.Popen(words, env=env, stdin=subprocess.DEVNULL)
            links = [listener.accept() for _ in range(RANKS)]
        self._links = sorted(links, key=lambda link: link.recv())

    def run(self, ranks, function, *args, env=None, seconds=240):
        """Calls a module-level `function(world, *args)` on so many ranks, and returns each rank's result."""
        if self._process and time.monotonic() + seconds > self._ends:
            self.close()
        if self._process is None:
            self._ends = time.monotonic() + self._seconds
            self._start()
        for link in self._links[:ranks]:
            link.send((ranks, function, args, env or {}))
        results, deadline = {}, time.monotonic() + seconds
        try:
            while waiting := [link for link in self._links[:ranks] if link not in results]:
                ready = wait(waiting, max(0, deadline - time.monotonic()))
                assert ready, f"{function.__name__} did not end within {seconds} s"
                for link in ready:
                    results[link], trace = link.recv()
                    assert trace is None, f"rank {self._links.index(link)} failed:\n{trace}"
        except BaseException:
            self._process.terminate()
            self.close()
            raise
        values = [results[link] for link in self._links[:ranks]]
        if isinstance(values[0], Exception):
            assert {str(value) for value in values} == {str(values[0])}
            raise values[0]
        return values

    def hpcopt(self, ranks, *words, cwd=".", env=None):
        """Like `launch.hpcopt`, without the cost of starting ranks."""
        words = [*map(str, words)]
        statuses, outs, errs = zip(*self.run(ranks, _main, words, cwd, env=env), strict=True)
        assert len(set(statuses)) == 1, statuses
        return subprocess.CompletedProcess(words, statuses[0], "".join(outs), "".join(errs))

    def close(self):
        if self._process:
            for link in self._links:
                link.close()
            self._process.wait(30)
            self._process = None


@contextmanager
def cluster_at(revision, **options):
    """Ranks that run the package as it was at a Git revision."""
    archive = subprocess.check_output(["git", "archive", revision, "hpcopt"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as tree, closing(Cluster(tree, **options)) as cluster:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(tree, filter="data")
        yield cluster


def _main(world, words, cwd):
    from hpcopt.cli.main import main

    out, err = io.StringIO(), io.StringIO()
    # Open MPI's variables are the first that hpcopt looks at.
    launched = {"OMPI_COMM_WORLD_RANK": str(world.rank), "OMPI_COMM_WORLD_SIZE": str(world.size)}
    with (
        mock.patch.object(type(world), "world", lambda *_, **__: world),
        mock.patch.dict(os.environ, launched),
        chdir(cwd),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        return main(words), out.getvalue(), err.getvalue()


def _serve(address):
    from hpcopt.comm.group import Group
    from hpcopt.errors import HpcoptError

    world = Group.world()
    groups = {size: world.split(int(world.rank < size)) for size in range(1, RANKS + 1)}
    link = Client(address)
    link.send(world.rank)
    while True:
        try:
            size, function, args, env = link.recv()
        except EOFError:
            return
        try:
            with mock.patch.dict(os.environ, env):
                # A command that fails keeps its clock's lock.
                link.send((function(Group(groups[size].comm), *args), None))
        except Exception as error:
            shared = isinstance(error, HpcoptError) and error.shared
            link.send((error, None) if shared else (None, traceback.format_exc()))


if __name__ == "__main__":
    _serve(sys.argv[1])
