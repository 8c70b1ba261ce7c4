"""A format is one reader and one entry, after which every way in knows it."""

import json

import numpy as np
import pytest

import ooc
from ooc.blocks.formats import registry
from ooc.blocks.formats.flat import FlatReader
from ooc.cli.program import main

X = np.arange(12, dtype="<i2").reshape(3, 4)


def toy_reader(file):
    """The letters TOY, one byte for each of two sides, and then the values."""
    version = file.version()
    with file.open() as blob:
        shape = tuple(blob.read(3, 2))
    return FlatReader(file, version, 5, shape, np.dtype("<i2"))


TOY = registry.Format(
    name="toy", suffixes=(".toy",), recognises=lambda file, start: start.startswith(b"TOY"), open=toy_reader
)


def test_one_entry_adds_a_format(tmp_path, monkeypatch, capsys):
    path = tmp_path / "x.dat"
    path.write_bytes(b"TOY" + bytes(X.shape) + X.tobytes())
    with pytest.raises(ValueError, match="not in a format that ooc recognises"):
        ooc.open(path)

    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, TOY])

    np.testing.assert_array_equal(ooc.open(path).sum(0).compute(), X.sum(0), strict=True)
    ooc.verify(path)
    main(["info", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["shape"] == [3, 4]
    with pytest.raises(ValueError, match="does not write"):
        ooc.asarray(X).store(tmp_path / "y.toy")
    path.write_bytes(bytes(9))
    with pytest.raises(ValueError, match=r"recognises: .*Zarr.*toy"):
        ooc.open(path)
