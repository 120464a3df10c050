"""Processes in simulated time, and a shared file system with the weaknesses of NFS."""

import errno
import heapq
import itertools
import os
from collections import Counter
from contextlib import contextmanager, suppress

from greenlet import GreenletExit, getcurrent, greenlet

from hpcopt.errors import HpcoptError
from hpcopt.pool.seat import Unseated


class Simulation:
    def __init__(self, draw):
        self.draw, self.now, self.root, self.calls = draw, 0.0, {}, Counter()
        self._queue, self._order, self._main = [], itertools.count(), getcurrent()

    def start(self, work, after=0.0):
        heapq.heappush(self._queue, (self.now + after, next(self._order), greenlet(work, self._main)))

    def pause(self, seconds):
        if self._queue and self._queue[0][0] <= self.now + seconds:
            heapq.heappush(self._queue, (self.now + seconds, next(self._order), getcurrent()))
            self._main.switch()
        else:
            self.now += seconds

    def run(self):
        while self._queue:
            self.now, _, thread = heapq.heappop(self._queue)
            thread.switch()

    def find(self, path):
        entry = self.root
        for name in path.parts[1:]:
            entry = entry.get(name) if isinstance(entry, dict) else None
        return entry


class Process:
    """Also its own clock, which has its own start and pace."""

    def __init__(self, simulation, pace=1.0, offset=0.0):
        self.simulation, self._pace, self._offset = simulation, pace, offset
        self.is_dead, self.frozen_until = False, 0.0

    def now(self):
        return self._offset + self._pace * self.simulation.now

    def sleep(self, seconds):
        self.simulation.pause(seconds / self._pace)
        while self.frozen_until > self.simulation.now:
            self.simulation.pause(self.frozen_until - self.simulation.now)
        if self.is_dead:
            raise GreenletExit  # And so does every call of the code that would clean up.

    @contextmanager
    def repeating(self, work, seconds):
        state = {"ended": False, "working": False}

        def repeat():
            with suppress(Unseated, HpcoptError):
                while not state["ended"]:
                    self.sleep(0)
                    state["working"] = not state["ended"]
                    if state["working"]:
                        work()
                        state["working"] = False
                        self.sleep(seconds)
            state["working"] = False

        self.simulation.start(repeat, seconds / self._pace)
        try:
            yield
        finally:
            state["ended"] = True
            while state["working"]:
                self.sleep(seconds / 50)


def _fail(number):
    raise OSError(number, os.strerror(number))


class SimulatedDisk:
    """One client. It remembers a listing, and a name's absence, for up to `stale` seconds."""

    def __init__(self, process, latency, stale=0.0, lost_replies=0.0, before_call=lambda: None):
        self._process, self._simulation, self._draw = process, process.simulation, process.simulation.draw
        self._latency, self._stale, self._lost_replies = latency, stale, lost_replies
        self._before_call, self._listings, self._absent = before_call, {}, {}

    def _call(self, name):
        self._before_call()
        self._process.sleep(self._draw.expovariate(1 / self._latency))
        self._simulation.calls[name] += 1

    def _expiry(self):
        return self._simulation.now + self._stale * self._draw.random()

    def _folder(self, parts):
        entry = self._simulation.root
        for depth, name in enumerate(parts[1:], 2):
            if self._absent and self._absent.get(parts[:depth], 0) > self._simulation.now:
                _fail(errno.ENOENT)
            if (entry := entry.get(name)) is None:
                if self._stale:
                    self._absent[parts[:depth]] = self._expiry()
                _fail(errno.ENOENT)
        return entry

    def _parent(self, path):
        """For a change, which the server decides."""
        self._absent.pop(path.parts, None)
        return self._folder(path.parts[:-1])

    def listdir(self, path):
        self._call("listdir")
        if self._listings.get(path, (0,))[0] <= self._simulation.now:
            self._listings[path] = self._expiry(), list(self._folder(path.parts))
        return self._listings[path][1]

    def mkdir(self, path):
        self._call("mkdir")
        if path.name in (parent := self._parent(path)):
            _fail(errno.EEXIST)
        parent[path.name] = {}

    def rmdir(self, path):
        self._call("rmdir")
        if (entry := (parent := self._parent(path)).get(path.name)) != {}:
            _fail(errno.ENOTEMPTY if entry else errno.ENOENT)
        del parent[path.name]

    def unlink(self, path):
        self._call("unlink")
        if not isinstance(entry := (parent := self._parent(path)).get(path.name), bytearray):
            _fail(errno.ENOENT if entry is None else errno.EISDIR)
        del parent[path.name]

    def rename(self, source, target):
        self._call("rename")
        old, new = self._parent(source), self._parent(target)
        if source.name not in old:
            _fail(errno.ENOENT)
        if isinstance(new.get(target.name), dict) and new[target.name]:
            _fail(errno.ENOTEMPTY)
        new[target.name] = old.pop(source.name)
        if target.parent.name == "ledger" and self._draw.random() < self._lost_replies:
            _fail(errno.ENOENT)  # The client sent it again.

    def read(self, path):
        self._call("open")
        return bytes(self._folder(path.parts))

    def write(self, path, content, offset=0):
        self._call("create")
        file = self._parent(path).setdefault(path.name, bytearray())
        for name, part in (("write", content[: len(content) // 2]), ("fsync", content)):
            self._call(name)
            file[len(file) :] = bytes(max(0, offset - len(file)))
            file[offset : offset + len(part)] = part

    def truncate(self, path, size):
        self._call("truncate")
        del self._folder(path.parts)[size:]
