"""`load` and `save` with safetensors files."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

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
