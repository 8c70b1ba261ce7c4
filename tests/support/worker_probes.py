"""Inputs that report on, or upset, the worker that reads them; and jobs that every executor must run."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
from jax.errors import JaxRuntimeError

import ooc
from ooc.blocks.reader import Layout, Reader
from ooc.scheduler.runtime.stream import Stream

RNG = np.random.default_rng(8)
A, B, TALL = RNG.normal(size=(50, 37)), RNG.normal(size=(37, 45)), RNG.normal(size=(3001, 5))

# Each takes `A` and `TALL`, from NumPy or from ooc.
JOBS = {
    "symmetric": lambda a, tall: a @ a.T,
    "split gram": lambda a, tall: tall.T @ tall,
    "split argmax": lambda a, tall: tall.round().argmax(axis=0),
    "two stages": lambda a, tall: (tall - tall.mean()) / tall.std(),
    "scan": lambda a, tall: tall.cumsum(axis=0),
    "stencil": lambda a, tall: np.roll(tall, 1, 0) - 2 * tall + np.roll(tall, -1, 0),
}


def note(log, *words):
    with open(log, "a") as file:
        file.write(" ".join(map(str, (os.getpid(), *words))) + "\n")


def notes(log):
    return [line.split() for line in Path(log).read_text().splitlines()] if Path(log).exists() else []


class Probe(Reader):
    """Notes each read in `log`. The first read of row `at` does `upset`, if that is given."""

    def __init__(self, values, log, *, upset=None, at=0, pause=0.0):
        self.values, self.log, self.upset, self.at, self.pause = values, str(log), upset, at, pause
        self.shape, self.dtype, self.layout = values.shape, values.dtype, Layout(values.shape)
        self.name = self.token = f"the probe {log}"

    def __setstate__(self, state):
        vars(self).update(state)
        note(self.log + ".arrivals")

    def __ooc_reader__(self):
        return self

    def fingerprint(self):
        return self.token

    def read(self, box, out):
        note(self.log, threading.get_ident(), out.size, time.time())
        if self.upset and box[0].start <= self.at < box[0].stop and not os.path.exists(self.log + ".upset"):
            Path(self.log + ".upset").touch()
            self.upset()
        time.sleep(self.pause)
        out[...] = self.values[box]


def once_there(path, action):
    deadline = time.monotonic() + 120
    while not os.path.exists(path):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    action()


def probed(values, log, **settings):
    return ooc.asarray(Probe(values, log, **settings))


def elements_read(log):
    return sum(int(line[2]) for line in notes(log))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise OSError("the disk is unplugged")


def exhaust():
    raise JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4096 bytes.")


def watch_streams(log):
    """From now on, note in `log` when this process starts and ends each stream. None stops that."""
    enter, leave = vars(watch_streams).setdefault("originals", (Stream.__enter__, Stream.__exit__))
    if log is None:
        Stream.__enter__, Stream.__exit__ = enter, leave
    else:
        Stream.__enter__ = lambda self: note(log, "start") or enter(self)
        Stream.__exit__ = lambda self, *error: leave(self, *error) or note(log, "end")


def hide(folder):
    """Make this process believe that nothing under `folder` exists. None undoes that."""
    exists = vars(hide).setdefault("original", os.path.exists)
    os.path.exists = exists if folder is None else lambda p: not str(p).startswith(folder) and exists(p)
