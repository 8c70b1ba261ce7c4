"""The command line and the demo, run in this process except where the process itself is the subject."""

import itertools
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import ooc
from ooc.blocks.formats.flat import FlatReader
from ooc.cli import main
from tests.support.folders import ROOT

DEMO = ROOT / "examples" / "demo.py"
A = np.random.default_rng(0).integers(-9, 10, (37, 29)).astype(np.float32)
B = np.random.default_rng(1).integers(-9, 10, (29, 41)).astype(np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    zarr.create_array("b.zarr", data=B, chunks=(8, 16), compressors=[zarr.codecs.Crc32cCodec()])
    np.savez("both.npz", left=A.T, right=B.T, names=np.array(["x"]))


@pytest.fixture
def facts(capsys):
    def run(command):
        status = main([*command.split(), "--json"])
        out, err = capsys.readouterr()
        assert (status, err) == (0, "")
        return json.loads(out)

    return run


@pytest.fixture
def refusal(capsys):
    def run(command, status=1):
        before = sorted(os.listdir())
        assert main(command.split()) == status
        out, err = capsys.readouterr()
        assert (out, err.count("\n"), sorted(os.listdir())) == ("", 1, before)
        assert err.startswith("ooc: ")
        return err

    return run


def test_matmul(facts):
    found = facts("matmul a.npy b.zarr --memory 12kB --device cpu c.zarr")
    np.testing.assert_array_equal(zarr.open_array("c.zarr")[...], A @ B, strict=True)
    assert (found["path"], found["shape"], found["dtype"]) == ("c.zarr", [37, 41], "float32")


def test_verbose_shows_what_the_library_logs(capsys):
    assert main(["convert", "a.npy", "c.npy", "--verbose", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["shape"] == [37, 29]
    assert err.startswith("ooc: ")


def test_matmul_transposes_members_of_an_archive(facts):
    facts("matmul both.npz both.npz c.npy --key-a left --key-b right --transpose-a --transpose-b")
    np.testing.assert_array_equal(np.load("c.npy"), A @ B, strict=True)


def test_matmul_transposes_each_matrix_of_a_batch_and_widens(facts):
    g = np.arange(100, 124, dtype=np.int8).reshape(2, 3, 4)
    np.save("g.npy", g)
    facts("matmul g.npy g.npy c.npy --transpose-b --dtype int32")
    np.testing.assert_array_equal(np.load("c.npy"), np.matmul(g, g.mT, dtype=np.int32), strict=True)


def test_explain_writes_nothing_and_follows_the_budget(facts, capsys):
    before = sorted(os.listdir())
    large, small = (
        facts(f"matmul a.npy b.zarr c.npy --explain --device cpu --memory {m}") for m in ("1GB", "5kB")
    )
    assert (large["stages"], large["bytes_written"]) == (1, (A @ B).nbytes)
    assert small["peak_memory"] <= small["budget"] == 5000
    assert small["bytes_read"] > large["bytes_read"]
    assert main(["matmul", "a.npy", "b.zarr", "c.zarr", "--explain"]) == 0
    assert "Plan of 1 stage" in capsys.readouterr().out
    assert sorted(os.listdir()) == before


def test_convert_sets_layout_and_type_and_replaces_only_when_told(facts, refusal):
    facts("convert a.npy c.zarr --chunks 4,8 --shards 8x16 --dtype int16 --compressor zstd")
    assert "--overwrite" in refusal("convert b.zarr c.zarr")
    c = zarr.open_array("c.zarr")
    np.testing.assert_array_equal(c[...], A.astype(np.int16), strict=True)
    assert (c.chunks, c.shards, type(c.compressors[0])) == ((4, 8), (8, 16), zarr.codecs.ZstdCodec)
    assert facts("info c.zarr")["shards"] == [8, 16]
    assert facts("convert b.zarr c.zarr --overwrite --chunks 16")["chunks"] == [16, 16]
    np.testing.assert_array_equal(zarr.open_array("c.zarr")[...], B, strict=True)


def test_dimension_names(facts, refusal):
    facts("convert a.npy c.zarr --dimension-names time,place")
    assert zarr.open_array("c.zarr").metadata.dimension_names == ("time", "place")
    facts("matmul a.npy b.zarr d.zarr --dimension-names ,place")
    assert zarr.open_array("d.zarr").metadata.dimension_names == (None, "place")
    assert "--dimension-names" in refusal("convert a.npy e.zarr --dimension-names time")


def test_convert_keeps_imaginary_parts(refusal):
    np.save("z.npy", A * 1j)
    assert "imaginary" in refusal("convert z.npy c.zarr --dtype float32")


def test_info(facts, capsys):
    assert facts("info b.zarr") == {
        "path": "b.zarr",
        "shape": [29, 41],
        "dtype": "float32",
        "nbytes": B.nbytes,
        "chunks": [8, 16],
        "shards": None,
        "order": "C",
    }
    left = facts("info both.npz --key left")
    assert (left["shape"], left["order"]) == ([29, 37], "F")
    members = {member["key"]: member for member in facts("info both.npz")["arrays"]}
    assert members["right"]["shape"] == [41, 29]
    assert "text" in members["names"]["unreadable"]
    assert main(["info", "both.npz"]) == 0
    assert ["right", "(41,", "29)"] in [line.split()[:3] for line in capsys.readouterr().out.splitlines()]


def test_info_lists_a_subgroup_and_shows_axes_as_users_see_them(facts):
    group = zarr.create_group("g.zarr", zarr_format=2)
    group.create_array("top", shape=(), dtype="i8")
    group.create_array("inner/f", shape=(6, 8), chunks=(2, 4), dtype=">f4", order="F")
    (member,) = facts("info g.zarr --key inner")["arrays"]
    assert (member["key"], member["shape"], member["chunks"]) == ("inner/f", [6, 8], [2, 4])
    assert facts("info g.zarr --key top")["shape"] == []


def test_verify_names_every_damaged_chunk(facts, refusal):
    assert facts("verify b.zarr")["ok"] is True
    for key in ("0/1", "2/0"):
        chunk = Path("b.zarr/c", key)
        chunk.write_bytes(b"\xff" * chunk.stat().st_size)
    message = refusal("verify b.zarr")
    assert "c/0/1" in message and "c/2/0" in message


def test_clean_removes_what_a_dead_process_left(facts):
    before = sorted(os.listdir())
    dying = (
        "import os; from ooc.blocks.transactions.targets import LocalTarget\n"
        "with LocalTarget('c.zarr', 'array', False) as target:\n"
        "    open(target.work + '/part', 'wb', 0).write(bytes(5000)); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", dying], check=True)
    assert facts("clean .")["bytes_freed"] >= 5000
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("", 2, "COMMAND"),
        ("multiply", 2, "'multiply'"),
        ("matmul a.npy b.zarr", 2, "OUT"),
        ("convert a.npy c.zarr --chunks big", 2, "'big' is not a shape"),
        ("convert a.npy c.zarr --dtype U3", 2, "float32"),
        ("convert a.npy c.zarr --chunks 1,2,3", 1, "(37, 29)"),
        ("convert a.npy c.zarr --compressor rar", 1, "zstd"),
        ("convert both.npz c.zarr", 1, "--key: 'left'"),
        ("matmul a.npy both.npz c.zarr", 1, "--key-b: 'left'"),
        ("matmul a.npy a.npy c.zarr", 1, "(37, 29)"),
        ("matmul a.npy b.zarr c.zarr --memory lots", 1, "--memory 4GB"),
        ("matmul a.npy b.zarr c.zarr --memory 10", 1, "Pass --memory "),
        ("matmul a.npy b.zarr c.zarr --device cpu,abacus", 1, "no device 'abacus'"),
        ("info key=/gone.npy", 1, "key=/gone.npy"),
        ("info both.npz --key middle", 1, "'left'"),
        ("clean a.npy", 1, "not a folder"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing(refusal, command, status, words):
    assert words in refusal(command, status)


def test_an_unexpected_error_is_one_line_unless_asked(refusal, monkeypatch):
    def fail(*_):
        raise RuntimeError("first\n  second")

    monkeypatch.setattr(FlatReader, "read", fail)
    assert "RuntimeError: first second" in refusal("verify a.npy")
    with pytest.raises(RuntimeError):
        main(["verify", "a.npy", "--traceback"])


def test_a_missing_extra_is_named(refusal, monkeypatch):
    Path("x.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert "ooc[hdf5]" in refusal("info x.h5")


def test_ctrl_c_leaves_no_result_and_the_same_command_then_finishes(facts, capsys, monkeypatch):
    command, read, calls = "matmul a.npy b.zarr c.zarr --memory 12kB", FlatReader.read, itertools.count()

    def interrupting(self, box, out):
        if next(calls) == 0:
            os.kill(os.getpid(), signal.SIGINT)
        read(self, box, out)

    monkeypatch.setattr(FlatReader, "read", interrupting)
    assert main(command.split()) == 130
    assert capsys.readouterr() == ("", "ooc: interrupted.\n")
    assert not Path("c.zarr").exists()
    facts(command)
    np.testing.assert_array_equal(zarr.open_array("c.zarr")[...], A @ B)


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [("--help", 0, "matmul"), ("info b.zarr", 0, "(29, 41)"), ("info gone.zarr", 1, "")],
)
def test_help_and_info_import_no_jax(command, status, words):
    arguments = [sys.executable, "-X", "importtime", "-m", "ooc", *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert words in done.stdout
    assert "ooc" in imported and not imported & {"jax", "jaxlib", "pandas"}


def run_demo(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--size", "200", "--memory", "80kB"])
    runpy.run_path(str(DEMO), run_name="__main__")


def test_the_demo_checks_its_product_and_cleans_up(monkeypatch, capsys):
    before = sorted(os.listdir())
    run_demo(monkeypatch)
    out = capsys.readouterr().out
    assert all(words in out for words in ("6.0 times the budget", "GFLOP/s", "Peak memory", "passed"))
    assert sorted(os.listdir()) == before


def test_the_demo_notices_one_wrong_element(monkeypatch):
    def store_wrongly(self, path, **_):
        product = np.load(path.with_name("a.npy")) @ np.load(path.with_name("b.npy"))
        product[150, 7] += 1
        zarr.create_array(path, data=product)

    monkeypatch.setattr(ooc.Array, "store", store_wrongly)
    with pytest.raises(SystemExit, match="FAILED"):
        run_demo(monkeypatch)
