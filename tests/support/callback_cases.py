"""Cases that call back from compiled code. They could hang, so test_callbacks.py runs them apart."""

import os
import sys
import tempfile
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if __name__ == "__main__" and sys.argv[1] == "one-core":
    # Before JAX sizes its thread pools.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ooc

CASES = {}
STREAMS_UNDER_JIT = jax.__version_info__ >= (0, 12, 1)
W = np.random.default_rng(0).normal(size=(60, 40)).astype(np.float32) / 8


def case(function):
    CASES[function.__name__] = function
    return function


def loaded(path):
    tree = ooc.load(path)
    return dict(zip(tree, ooc.compute(*tree.values()), strict=True))


def stored(folder, values=W):
    np.save(folder / "w.npy", values)
    return ooc.open(folder / "w.npy")


@case
def recorder_keeps_order_across_eager_jit_and_scan(folder):
    with ooc.recorder(folder / "r.zarr", memory="4kB") as record:
        double = jax.jit(lambda x: 2 * record("x", x))
        for i in range(0, 300, 100):
            assert record("x", jnp.int32(i)) == i
            double(jnp.int32(i + 1))
            jax.lax.scan(lambda x, _: (record("x", x) + 1, record("one", 1.0)), jnp.int32(i + 2), length=98)
    got = loaded(folder / "r.zarr")
    assert_array_equal(got["x"], np.arange(300, dtype=np.int32), strict=True)
    assert_array_equal(got["one"], np.ones(3 * 98, np.float32), strict=True)


@case
def recorder_takes_a_batch_as_one_entry(folder):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    with ooc.recorder(folder / "r.zarr") as record:
        jax.vmap(lambda v: record("columns", v), in_axes=1)(x)
        jax.jit(jax.vmap(jax.vmap(lambda v: record("nested", v))))(x)
        jax.vmap(lambda v: jax.lax.scan(lambda c, row: (c, record("scan", row)), 0, v))(x)
    got = loaded(folder / "r.zarr")
    assert_array_equal(got["columns"], x.transpose(1, 0, 2)[None])
    assert_array_equal(got["nested"], x[None])
    assert_array_equal(got["scan"], x.transpose(1, 0, 2))


@case
def recorder_sees_each_primal_once_under_grad(folder):
    def loss(x, record, name):
        def step(h, _):
            record(f"{name}/fixed", x)
            return record(name, jnp.sin(h)), None

        return record(f"{name}/loss", jax.lax.scan(step, x, length=3)[0].sum())

    x = jnp.array([0.5, 1.0])
    steps = np.array([np.sin(x), np.sin(np.sin(x)), np.sin(np.sin(np.sin(x)))])
    ways = {
        "grad": jax.grad,
        "jit-grad": lambda f: jax.jit(jax.grad(f)),
        "grad-jit": lambda f: jax.grad(jax.jit(f)),
        "forward": jax.jacfwd,
    }
    with ooc.recorder(folder / "r.zarr") as record:
        for name, way in ways.items():
            gradient = way(lambda v, name=name: loss(v, record, name))(x)
            assert_allclose(gradient, np.cos(x) * np.cos(steps[0]) * np.cos(steps[1]), rtol=1e-5)
        jax.vmap(jax.grad(lambda v: record("batch", v**2)))(x)
    got = loaded(folder / "r.zarr")
    assert_array_equal(got["batch"], [x**2])
    for name in ways:
        assert_allclose(got[name], steps, rtol=1e-5)
        assert_allclose(got[f"{name}/loss"], [steps[2].sum()], rtol=1e-5)
        assert_array_equal(got[f"{name}/fixed"], [x] * 3)


@case
def recorder_keeps_order_in_differentiated_control_flow(folder):
    with ooc.recorder(folder / "r.zarr") as record:

        @jax.custom_jvp
        def double(h):
            return 2 * record("x", h)

        double.defjvp(lambda primals, tangents: (double(*primals), 2 * tangents[0]))

        def loss(x):
            def step(h, _):
                jax.jit(lambda: record("x", -x))()
                return jax.lax.cond(h < 2, lambda: record("x", h) + 2, lambda: double(h)), None

            return double(jax.lax.scan(step, x, length=2)[0])

        assert jax.grad(loss)(1.0) == 4
    assert_array_equal(loaded(folder / "r.zarr")["x"], [-1, 1, -1, 3, 6])


@case
def recorder_keeps_types(folder):
    values = {
        "int64": np.array([2**40 + 1]),
        "float64": np.array(1 + 2.0**-40),
        "complex128": np.array([[1 + 2.0**-40 - 3j]]),
        "bfloat16": np.array([1.5], jnp.bfloat16),
        "Bool": np.array([True, False]),
        "bool": np.zeros((2, 0), bool),
    }
    with ooc.recorder(folder / "r.zarr") as record, jax.enable_x64(True):
        jax.jit(lambda tree: [record(*item) for item in tree.items()])(values)
    got = loaded(folder / "r.zarr")
    for name, value in values.items():
        assert_array_equal(got[name], value[None], strict=True)


@case
def recorder_survives_deferred_programs_in_flat_memory(folder):
    """Entries over 100 KiB, from programs whose inputs are not ready, hang JAX's own callbacks."""
    slow = jax.jit(lambda x: jnp.round(x + 1 + 1e-9 * jnp.tanh(x @ x)))
    with ooc.recorder(folder / "r.zarr", memory="1MB") as record:
        step = jax.jit(lambda x: record("x", x))
        # JAX imports a module on the second call.
        x = step(slow(step(slow(jnp.zeros((256, 256))))))
        tracemalloc.start()
        for _ in range(40):
            x = step(slow(x))
        jax.effects_barrier()
        assert (peak := tracemalloc.get_traced_memory()[1]) < 1_000_000, peak
        tracemalloc.stop()
    assert_array_equal(loaded(folder / "r.zarr")["x"][:, -1, -1], np.arange(1, 43))


@case
def recorder_commits_all_or_nothing(folder):
    # On an accelerator, earlier releases of JAX never forget a callback's error.
    with jax.default_device(None if jax.__version_info__ >= (0, 12, 1) else jax.devices("cpu")[0]):
        fail_recordings(folder)


def fail_recordings(folder):
    path = folder / "r.zarr"
    with ooc.recorder(path) as record:
        stale = jax.jit(lambda x: record("x", x))
        stale(1.0)
        assert not path.exists()
    with pytest.raises(Exception, match="has ended"):
        stale(2.0)
        jax.effects_barrier()
    with pytest.raises(Exception, match=r"has ended|^$"):
        jax.effects_barrier()
        raise RuntimeError
    with pytest.raises(FileExistsError), ooc.recorder(path):
        pass
    with pytest.raises(KeyError), ooc.recorder(path, overwrite=True) as second:
        second("x", 3.0)
        raise KeyError
    with pytest.raises(ValueError, match="'x' has entries"), ooc.recorder(path, overwrite=True) as third:
        jax.jit(lambda x: third("x", third("x", x)[:1]))(jnp.ones(2)).block_until_ready()
    assert_array_equal(loaded(path)["x"], [1.0])
    with ooc.recorder(path, overwrite=True) as last:
        for bad in ({"a": 1}, jax.random.key(0), "text"):
            with pytest.raises(TypeError, match="'x'"):
                last("x", bad)
        with pytest.raises(OverflowError, match="x64"):
            last("x", np.array([2**40 + 1]))
    assert ooc.load(path) == {}
    assert os.listdir(folder) == ["r.zarr"]


def loss_with(w):
    # The products are independent, so XLA would run unordered callbacks for them at once.
    return lambda x: sum(jnp.tanh(w @ (x * scale)).sum() for scale in (1, 2, 3, 4, 5))


def train(w, steps):
    step = jax.jit(lambda x: x - 0.01 * jax.grad(loss_with(w))(x))
    x = jnp.ones(40)
    for _ in range(steps):
        x = step(x)
    return x


@case
def held_operator_trains_under_jit_from_several_threads(folder):
    op = ooc.operator(stored(folder))
    expected = train(jnp.asarray(W), 40)
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(lambda _: train(op, 40), range(3)):
            assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
    wide = jnp.ones((40, 1000))
    assert_allclose(jax.jit(lambda a, x: a @ x)(op, jnp.sqrt(wide)), W @ np.asarray(wide), atol=1e-5)


@case
def streamed_operator_trains_under_jit_or_is_refused(folder):
    op = ooc.operator(stored(folder), memory="8kB")
    if not STREAMS_UNDER_JIT:
        with pytest.raises(NotImplementedError, match=r"without jax\.jit"):
            train(op, 1)
        return
    expected = train(jnp.asarray(W), 2)
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(lambda _: train(op, 2), range(3)):
            assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@case
def operator_keeps_64_bits_in_a_jax_solver(folder):
    a = W.T.astype(np.float64) @ W + 100 * np.eye(40)
    for memory in ["1MB", "10kB"][: 1 + STREAMS_UNDER_JIT]:
        op = ooc.operator(stored(folder, a), memory=memory)
        with jax.enable_x64(True):
            x, _ = jax.scipy.sparse.linalg.cg(lambda v, op=op: op @ v, jnp.ones(40), tol=1e-13)
            assert_allclose(x, np.linalg.solve(a, np.ones(40)), rtol=1e-11)


@case
def sharded_values_are_gathered(folder):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    values = np.arange(80, dtype=np.float32).reshape(40, 2)
    x = jax.device_put(values, jax.NamedSharding(mesh, jax.P("d")))
    op = ooc.operator(stored(folder))
    with ooc.recorder(folder / "r.zarr") as record:
        y = jax.jit(lambda x: op @ record("x", x + 1))(x)
    assert_allclose(y, W @ (values + 1), atol=1e-3)
    assert_array_equal(loaded(folder / "r.zarr")["x"], [values + 1])


if __name__ == "__main__":
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                CASES[name](Path(folder))
                print(f"passed {name}", flush=True)
            except BaseException:
                traceback.print_exc()
