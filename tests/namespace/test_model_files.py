"""`load` and `save` with safetensors files."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

import ooc

RNG = np.random.default_rng(0)
TENSORS = {
    "h.0/w": RNG.standard_normal((37, 21)).astype(np.float32),
    "h.0": RNG.standard_normal(5).astype(ooc.bfloat16),
    "mask": np.array([True, False, True]),
    "step": np.array(3),
    "empty": np.zeros((0, 2), np.int16),
}


def assert_holds(found, expected):
    assert type(found) is dict and found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(np.asarray(found[name]), value, strict=True)


def save_shards(folder, stem="model"):
    files = {name: f"{stem}-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(TENSORS)}
    for file in set(files.values()):
        save_file({name: x for name, x in TENSORS.items() if files[name] == file}, folder / file)
    (index := folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return index


@pytest.mark.parametrize("stem", ["model", "adapter_model"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_file_an_index_and_a_folder_load_as_a_dict(stem, sharded, tmp_path):
    if sharded:
        path = save_shards(tmp_path, stem)
    else:
        save_file(TENSORS, path := tmp_path / f"{stem}.safetensors", {"format": "pt"})
    for found in (ooc.load(path), ooc.load(tmp_path)):
        assert all(isinstance(x, ooc.Array) for x in found.values())
        assert_holds(found, TENSORS)


def test_part_of_a_model_is_never_taken_for_all_of_it(tmp_path):
    index = save_shards(tmp_path)
    save_file({}, second := tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(ooc.CorruptDataError, match="no such tensor"):
        ooc.load(tmp_path)
    second.unlink()
    with pytest.raises(FileNotFoundError, match="00002-of-00002"):
        ooc.load(tmp_path)
    index.unlink()
    with pytest.raises(ValueError, match="no one index"):
        ooc.load(tmp_path)


@pytest.mark.parametrize(
    "tensors", [TENSORS, {}, {"é": np.ones(2, np.complex64)}], ids=["all", "none", "one"]
)
def test_the_library_opens_what_is_saved(tensors, tmp_path):
    path = tmp_path / "model.safetensors"
    saved = ooc.save(path, {name: ooc.asarray(x) for name, x in tensors.items()}, memory="16kB")
    for found in (load_file(path), saved, ooc.load(path)):
        assert_holds(found, tensors)
    assert os.listdir(tmp_path) == [path.name]


def test_tensors_may_read_each_other_and_the_file_that_they_replace(tmp_path):
    x = RNG.integers(-3, 3, (90, 70)).astype(np.float64)
    save_file({"x": x}, path := tmp_path / "model.safetensors")
    old = ooc.load(path)["x"]
    with pytest.raises(FileExistsError, match="overwrite=True"):
        ooc.save(path, {"x": old})

    def tensors(x):
        return {"t": x.T, "gram": x @ x.T, "more": (x @ x.T) @ x, "sum": x.sum()}

    ooc.save(path, tensors(old), overwrite=True, memory="40kB")
    assert_holds(load_file(path), tensors(x))


def test_a_tree_has_dotted_names_and_comes_back_with_like(tmp_path):
    path, w, key = tmp_path / "state.safetensors", TENSORS["h.0/w"], jax.random.key(3)
    tree = {"layers": [{"w": w}], "adam": optax.adam(0.1).init(w)[0], "key": key, "rate": 0.5}
    ooc.save(path, tree)
    names = {"layers.0.w", "adam.count", "adam.mu", "adam.nu", "key", "rate"}
    assert load_file(path).keys() == ooc.load(path).keys() == names
    found = ooc.load(path, like=jax.eval_shape(lambda: tree))
    assert jax.tree.structure(found) == jax.tree.structure(tree) and found["key"] == key
    np.testing.assert_array_equal(found["layers"][0]["w"], w)
    assert ooc.jit(lambda x, rate: x * rate)(TENSORS["h.0"], found["rate"]).dtype == ooc.bfloat16
    with pytest.raises(ValueError, match=r"no place for layers\.0\.w"):
        ooc.load(path, like=tree | {"layers": []})


def test_refusals_leave_what_was_there(tmp_path):
    path, x = tmp_path / "notes.safetensors", np.ones(2)
    for tree, kind, words in [
        ({"a.b": x, "a": {"b": x}}, ValueError, "'a.b'"),
        ({"__metadata__": x}, ValueError, "Rename"),
        ({"z": x + 1j}, TypeError, "'z' has dtype complex128"),
        ({"x": ooc.asarray(x)[ooc.asarray([5])]}, IndexError, "5"),
    ]:
        with pytest.raises(kind, match=words):
            ooc.save(path, tree)
    with pytest.raises(ValueError, match=r"ooc\.save"):
        ooc.asarray(x).store(path)
    assert os.listdir(tmp_path) == []
    path.write_text("A year of notes")
    with pytest.raises(FileExistsError, match="not in the safetensors format"):
        ooc.save(path, {"x": x}, overwrite=True)


def float8_file(path, label, values):
    """Written by hand, since the library's NumPy side does not know these types."""
    header = json.dumps({"w": {"dtype": label, "shape": values.shape, "data_offsets": [0, values.size]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + values.tobytes())
    return path


@pytest.mark.parametrize(
    ("label", "dtype"),
    [
        ("F8_E4M3", jnp.float8_e4m3fn),
        ("F8_E5M2", jnp.float8_e5m2),
        ("F8_E4M3FNUZ", jnp.float8_e4m3fnuz),
        ("F8_E5M2FNUZ", jnp.float8_e5m2fnuz),
    ],
)
def test_every_float8_value_is_read_widened_and_saved(label, dtype, tmp_path):
    values = np.arange(256, dtype=np.uint8).view(dtype).reshape(16, 16)
    w = ooc.load(float8_file(tmp_path / "given.safetensors", label, values))["w"]
    np.testing.assert_array_equal(w.astype(np.float32).compute(), values.astype(np.float32), strict=True)
    stored = ooc.save(tmp_path / "w.zarr", {"w": w})
    ooc.save(path := tmp_path / "again.safetensors", stored)
    assert deserialize(path.read_bytes()) == [
        ("w", {"dtype": label, "shape": [16, 16], "data": values.tobytes()})
    ]
    with pytest.raises(TypeError, match="cannot hold float8"):
        w.store(tmp_path / "w.npy")


def test_float8_weights_are_widened_in_the_kernel_that_uses_them(tmp_path):
    values = -RNG.integers(1, 9, (150, 130)).astype(np.float32)
    w = ooc.load(float8_file(tmp_path / "w.safetensors", "F8_E4M3", values.astype(jnp.float8_e4m3fn)))["w"]
    x = RNG.integers(-2, 3, (3, 150)).astype(np.float32)

    def layer(x, w):
        narrow = jnp.dot(x.astype(w.dtype), w, preferred_element_type=np.float32)
        # This type has no infinity to stand for the padding.
        return x @ w.astype(np.float32), narrow, w.max(0).astype(np.float32)

    found = ooc.jit(layer)(x, w)
    plan = ooc.explain(found[0], memory="16kB")
    assert (len(plan.stages), plan.spill_bytes) == (1, 0) and plan.bytes_read < 2 * values.size
    expected = x @ values, x @ values, values.max(0)
    for ours, theirs in zip(ooc.compute(*found, memory="16kB"), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
