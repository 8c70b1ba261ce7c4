"""Inputs for tests of plans, and a count of what a job really reads."""

import contextlib
import math
from pathlib import Path

import jax
import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.formats.flat import FlatReader
from ooc.blocks.formats.zarr.reader import ZarrReader


def stored(path, values, chunks, compressors=None):
    zarr.create_array(path, data=values, chunks=chunks, compressors=compressors)
    return ooc.open(path)


def unwritten(path, shape, chunks=(2048, 2048), dtype="f4", compressors=None):
    """A store of any size that takes no room, for tests that only plan."""
    zarr.create_array(path, shape=shape, dtype=dtype, chunks=chunks, compressors=compressors)
    return ooc.open(path)


@contextlib.contextmanager
def bytes_read(monkeypatch):
    """Yields a list of the sizes of all reads from Zarr stores and flat files."""
    sizes = []

    def counting(read):
        def counted(self, box, out):
            sizes.append(math.prod(out.shape) * out.itemsize)
            read(self, box, out)

        return counted

    with monkeypatch.context() as patch:
        for reader in (ZarrReader, FlatReader):
            patch.setattr(reader, "read", counting(reader.read))
        yield sizes


@contextlib.contextmanager
def process_reads():
    """Yields a function that gives the bytes that this process read within the context, by Linux's count."""

    def count():
        return int(Path("/proc/self/io").read_text().split()[1])

    if not Path("/proc/self/io").exists():
        pytest.skip("reads /proc/self/io")
    counts = [count()]
    try:
        yield lambda: counts[1] - counts[0]
    finally:
        counts.append(count())


@contextlib.contextmanager
def compilations():
    """Yields a list with an entry for each kernel that XLA compiles."""
    events = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            events.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def whole_numbers(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)
