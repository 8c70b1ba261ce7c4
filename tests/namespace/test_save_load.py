"""`save` and `load`."""

import json
import os
from collections import OrderedDict
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zarr

import ooc
from ooc.namespace import save_load

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for lazy, value in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert isinstance(lazy, ooc.Array)
        np.testing.assert_array_equal(lazy.compute(), np.asarray(value), strict=True)


@pytest.mark.parametrize(
    "tree",
    [
        {"w": [X, (jnp.ones(2, jnp.bfloat16), None)], "n": 2**40, "rate": 0.1, "on": True, "z": np.int8(3)},
        {"a/b": X, "a.b": X + 1, "A_B": X + 2, "..": X, "": X, "zarr.json": X, "é" * 300: X, "array": X},
        [{2: X, 1: X + 1}, {(0, "a"): X}, OrderedDict(b=X, a=X + 1), {}, (), np.zeros((0, 2))],
        X,
        None,
        {},
    ],
    ids=["leaves", "awkward names", "containers", "one array", "None", "empty"],
)
def test_round_trip(tree, tmp_path):
    assert_same(ooc.save(tmp_path / "t.zarr", tree), tree)
    assert_same(ooc.load(tmp_path / "t.zarr"), tree)
    assert os.listdir(tmp_path) == ["t.zarr"]


def test_zarr_reads_the_members(tmp_path):
    ooc.save(tmp_path / "t.zarr", {"layer": [{"w": ooc.asarray(X) + 1}]})
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "t.zarr")["layer.0.w"][:], X + 1)


def test_keys_come_back_as_keys(tmp_path):
    keys = [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), 3)]
    for found in (ooc.save(tmp_path / "t.zarr", keys), ooc.load(tmp_path / "t.zarr")):
        for key, expected in zip(found, keys, strict=True):
            assert key.dtype == expected.dtype
            np.testing.assert_array_equal(jax.random.key_data(key), jax.random.key_data(expected))


def test_a_raw_key_comes_back_ready_for_use(tmp_path):
    key = jax.random.PRNGKey(7)
    for tree in (ooc.save(tmp_path / "key.zarr", {"key": key}), ooc.load(tmp_path / "key.zarr")):
        np.testing.assert_array_equal(jax.random.split(tree["key"]), jax.random.split(key))


def test_custom_nodes_need_like(tmp_path):
    path, state = tmp_path / "t.zarr", optax.adam(0.1).init({"w": X, "b": X[0]})
    assert_same(ooc.save(path, state), state)
    assert_same(ooc.load(path, like=jax.eval_shape(lambda: state)), state)
    with pytest.raises(ValueError, match=r"ScaleByAdamState.*like="):
        ooc.load(path)
    with pytest.raises(ValueError, match=r"mu\['v'\]"):
        ooc.load(path, like=optax.adam(0.1).init({"v": X, "b": X[0]}))
    with pytest.raises(ValueError, match="3 leaves"):
        ooc.load(path, like=optax.adam(0.1).init({"w": X}))


@pytest.mark.parametrize("file", ["t.zarr", "t.safetensors"])
def test_leaves_that_are_no_arrays_pass_through(file, tmp_path):
    path, code = tmp_path / file, [jax.nn.relu, jnp.tanh, lambda x: x + X, np.float32, SimpleNamespace(n=1)]
    saved = ooc.save(path, {"w": X, "name": "first", "code": code})
    assert saved["name"] == "first" and saved["code"] == code
    found = ooc.load(path, like={"w": 0, "name": "other", "code": code[::-1], "added": jnp.sin})
    assert found | {"w": 0} == {"w": 0, "name": "first", "code": code[::-1], "added": jnp.sin}
    assert_same([saved["w"], found["w"]], [X, X])
    with pytest.raises(ValueError, match=r"code.*lacks"):
        ooc.load(path, like={"w": 0, "code": [X]})


def test_text_comes_back_by_itself_and_a_function_needs_like(tmp_path):
    ooc.save(tmp_path / "a.zarr", {"array": "w", "setting": "b"})
    assert ooc.load(tmp_path / "a.zarr") == {"array": "w", "setting": "b"}
    ooc.save(tmp_path / "b.zarr", [X, lambda x: x])
    with pytest.raises(ValueError, match=r"holds function.*like="):
        ooc.load(tmp_path / "b.zarr")


def test_training_loop_and_a_loss_left_out(tmp_path):
    path = tmp_path / "t.zarr"
    state, _ = ooc.save(path, ({"w": X}, 0.0))
    for _ in range(2):
        forgotten = state["w"].sum()
        state, loss = ooc.save(path, ({"w": state["w"] * 2}, state["w"].sum()), overwrite=True)
    assert_same((state, loss), ({"w": X * 4}, (X * 2).sum()))
    with pytest.raises(OSError, match=r"state, loss = ooc\.save"):
        forgotten.compute()


def test_load_never_mixes_two_saves(tmp_path, monkeypatch):
    path, open_reader, calls = tmp_path / "t.zarr", save_load.open_reader, []
    ooc.save(path, [X, X])

    def save_between_leaves(*args, **kwargs):
        calls.append(args)
        if len(calls) == 2:
            ooc.save(path, [-X, -X], overwrite=True)
        return open_reader(*args, **kwargs)

    monkeypatch.setattr(save_load, "open_reader", save_between_leaves)
    assert_same(ooc.load(path), [-X, -X])


def test_one_array_to_npy(tmp_path):
    assert_same(ooc.save(tmp_path / "x.npy", jnp.asarray(X)), X)
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), X)
    assert_same(ooc.load(tmp_path / "x.npy"), X)


def test_refusals_leave_nothing(tmp_path):
    with pytest.raises(ValueError, match="one plain array"):
        ooc.save(tmp_path / "t.npy", [X])
    for leaf in (SimpleNamespace(layers=[{"w": X}]), np.array(["text"]), 2**70):
        with pytest.raises(TypeError, match=r"tree\['a'\]\[1\]"):
            ooc.save(tmp_path / "t.zarr", {"a": [X, leaf]})
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda x: ooc.save(tmp_path / "t.zarr", x))(X)
    with pytest.raises(FileNotFoundError):
        ooc.load(tmp_path / "t.zarr")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "description", [5, {"list": 5}, {"array": "../other", "path": ""}, {"dict": [None], "keys": []}]
)
def test_a_malformed_description_is_an_error(description, tmp_path):
    ooc.save(tmp_path / "t.zarr", [X])
    metadata = json.loads((file := tmp_path / "t.zarr/zarr.json").read_text())
    metadata["attributes"]["ooc"]["tree"] = description
    file.write_text(json.dumps(metadata))
    with pytest.raises(ooc.CorruptDataError, match="malformed"):
        ooc.load(tmp_path / "t.zarr")


def test_a_lost_member_is_damage(tmp_path):
    ooc.save(tmp_path / "t.zarr", {"a": X, "b": X})
    (tmp_path / "t.zarr/b/zarr.json").unlink()
    with pytest.raises(ooc.CorruptDataError, match="'b'"):
        ooc.load(tmp_path / "t.zarr")
