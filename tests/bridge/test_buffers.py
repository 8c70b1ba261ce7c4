"""A result of `ooc.jit` has the values that the caller's arrays had at the call, or is an error."""

import gc
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ooc
from ooc.bridge import buffers

SHAPE = (300, 400)


@pytest.fixture(params=["memory", "disk", "shared"])
def place(request, monkeypatch, tmp_path):
    """Where an array of `SHAPE` is kept."""
    monkeypatch.setattr(buffers, "_SLAB_BYTES", 100_000)
    if request.param != "memory":
        monkeypatch.setattr(buffers, "_MOST_ROOM", 0)
    if request.param == "shared":
        monkeypatch.setattr(buffers, "_LARGEST_COPY", 0)
    with ooc.config(scratch=tmp_path / "scratch"):
        yield request.param


def buffer_of(kind, folder):
    if kind == "memmap":
        return np.memmap(folder / "buffer", np.float32, "w+", shape=SHAPE)
    if kind == "strided":
        return np.zeros((SHAPE[0], 2 * SHAPE[1]), ">f8")[::-1, ::2]
    # JAX itself shares a buffer only if it is aligned to 64 bytes.
    raw = np.zeros(np.prod(SHAPE) + 16, np.float32)
    return raw[-raw.ctypes.data % 64 // 4 :][: np.prod(SHAPE)].reshape(SHAPE, order=kind)


CALLS = {
    "argument": lambda buffer: ooc.jit(lambda x: x + 1)(buffer),
    "tree": lambda buffer: ooc.jit(lambda *, tree: tree["x"][0] + 1)(tree={"x": [buffer]}),
    "closure": lambda buffer: ooc.jit(lambda one: one + buffer)(np.float32(1)),
    "converted": lambda buffer: ooc.jit(lambda: jnp.asarray(buffer) + 1)(),
}


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        *(("C", call) for call in CALLS),
        *((kind, "argument") for kind in ("F", "strided", "memmap")),
        ("memmap", "closure"),
    ],
)
def test_a_reused_buffer(place, kind, call, tmp_path):
    buffer, results = buffer_of(kind, tmp_path), []
    values = np.arange(buffer.size, dtype=np.float32).reshape(SHAPE)
    for i in range(2):
        buffer[:] = values + i
        results.append(CALLS[call](buffer))
    np.testing.assert_array_equal(results[1], values + 2)
    if place == "shared":
        with pytest.raises(ValueError, match=r"(argument|closed-over).* has changed since the call"):
            ooc.compute(results[1], results[0])
    else:
        np.testing.assert_array_equal(ooc.compute(*results), [values + 1, values + 2])


def test_means_of_one_large_buffer():
    buffer, means = np.empty(2_000_000, np.float32), []
    for i in range(3):
        buffer[:] = i
        means.append(jax.block_until_ready(ooc.jit(jnp.mean)(buffer)))
    assert [float(mean) for mean in means] == [0, 1, 2]


@pytest.mark.parametrize("kind", ["F", "memmap"])
def test_a_pickle_does_not_see_later_writes_either(place, kind, tmp_path):
    buffer = buffer_of(kind, tmp_path)
    buffer[:] = values = np.arange(buffer.size, dtype=np.float32).reshape(SHAPE)
    result = ooc.jit(lambda x: x)(buffer)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)), values)
    buffer[7, 9] = -1
    if place == "shared":
        with pytest.raises(ValueError, match="has changed since the call"):
            pickle.loads(pickle.dumps(result)).compute()
    else:
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)), values)


def test_what_repeats_is_copied_once():
    row = np.arange(5, dtype=np.float32)
    result = ooc.jit(lambda x: x[-1] * 2)(np.broadcast_to(row, (10**9, 5)))
    row[:] = 0
    assert result.tolist() == [0, 2, 4, 6, 8]


def test_copies_keep_to_their_room_and_go_with_their_results(tmp_path):
    buffer, mean = np.zeros(2**19, np.float32), ooc.jit(jnp.mean)
    with ooc.config(memory="8MB", scratch=tmp_path):
        mean(buffer)
        tracemalloc.start()
        means = [mean(buffer := np.add(buffer, 1, out=buffer)) for _ in range(20)]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**24 + 4 * buffer.nbytes
        assert [float(means[i]) for i in (0, -1)] == [1, 20]
    del means
    gc.collect()
    assert not list(tmp_path.rglob("zarr.json"))


def test_a_table_that_is_written_afterwards(tmp_path):
    table = ooc.memmap(tmp_path / "table.npy", dtype=np.float32, mode="w+", shape=(4, 3))
    table.flush()
    total = ooc.jit(jnp.sum)(table)
    table[1] = 5
    table.flush()
    with pytest.raises(OSError, match="changed"):
        total.compute()
