"""HDF5 files that depend on other files, are open elsewhere, or give their numbers another meaning."""

import contextlib
import functools
import http.server
import os
import re
import subprocess
import sys
import threading

import h5py
import numpy as np
import pytest

import ooc
from ooc.blocks.adapters.wrap import wrap
from ooc.blocks.opening import open_reader
from tests.support.reader_checks import assert_reads, flip_bit, read_all, sample

X = sample((8, 6))
LINKS = ["link", "soft", "group/x", "soft_group/flat", "twice"]
VIRTUAL = ["virtual", "nested", "through_link", "numbered"]


def virtual(file, name, *sources):
    """The halves of the dataset come from the same halves of the two sources."""
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for half, source in zip((np.s_[:4], np.s_[4:]), sources, strict=True):
        layout[half] = h5py.VirtualSource(*source, shape=X.shape)[half]
    file.create_virtual_dataset(name, layout, fillvalue=-1)


def numbered(file, name, pattern):
    """Each block of four rows comes from the file with its number."""
    space = h5py.h5s.create_simple(X.shape, (h5py.h5s.UNLIMITED, 6))
    space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (4, 1), (4, 6))
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_virtual(space, pattern.encode(), b"x", h5py.h5s.create_simple((4, 6)))
    h5py.h5d.create(file.id, name.encode(), h5py.h5t.NATIVE_FLOAT, space, settings)


@pytest.fixture
def main(tmp_path):
    """A file in which every key leads to X in other files, except for decoys with their names."""
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(4, 6), fletcher32=True)
        file["flat"] = X
    with h5py.File(tmp_path / "middle.h5", "w") as file:
        file["link"] = h5py.ExternalLink("data.h5", "x")
        virtual(file, "virtual", ("data.h5", "flat"), ("data.h5", "x"))
    for number in range(2):
        with h5py.File(tmp_path / f"part{number}.h5", "w") as file:
            file["x"] = X[4 * number : 4 * number + 4]
    (tmp_path / "raw.bin").write_bytes(b"abc" + X.tobytes())
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file["x"], file["flat"], file["own"] = -X, -X, X
        file["link"], file["group"] = h5py.ExternalLink("data.h5", "x"), h5py.ExternalLink("./data.h5", "/")
        file["soft"], file["soft_group"] = h5py.SoftLink("/group/x"), h5py.SoftLink("group")
        file["twice"] = h5py.ExternalLink("middle.h5", "link")
        virtual(file, "virtual", (".", "own"), ("/moved/away/data.h5", "x"))
        virtual(file, "nested", (".", "own"), ("middle.h5", "virtual"))
        virtual(file, "through_link", (".", "own"), (".", "link"))
        virtual(file, "inside", (".", "own"), (".", "own"))
        numbered(file, "numbered", "part%b.h5")
        file.create_dataset("raw", X.shape, X.dtype, external=[(tmp_path / "raw.bin", 3, h5py.h5f.UNLIMITED)])
    return tmp_path / "main.h5"


def source_of(main, key):
    return main.with_name({"raw": "raw.bin", "numbered": "part0.h5"}.get(key, "data.h5"))


@pytest.mark.parametrize("key", [*LINKS, *VIRTUAL, "raw"])
def test_a_reader_covers_every_file_that_it_depends_on(main, key):
    reader, source = open_reader(main, key=key), source_of(main, key)
    assert_reads(reader, X, boxes=2)
    assert {str(main), str(source)} <= set(reader.paths())
    before = reader.fingerprint()
    assert before is not None and open_reader(main, key=key).fingerprint() == before
    for path in (source, main):
        reader = open_reader(main, key=key)
        os.utime(path, ns=(1, 1))
        with pytest.raises(OSError, match=f"{path.name}' was replaced or changed"):
            reader.check()
        assert open_reader(main, key=key).token != reader.token
        assert before != (before := open_reader(main, key=key).fingerprint())


@pytest.mark.parametrize("key", [*LINKS, *VIRTUAL, "raw"])
def test_a_missing_file_is_an_error(main, key):
    reader, source = open_reader(main, key=key), source_of(main, key)
    source.unlink()
    for use in (lambda: read_all(reader), lambda: open_reader(main, key=key)):
        with pytest.raises(FileNotFoundError, match=source.name):
            use()
    with pytest.raises(ooc.CorruptDataError, match=source.name):
        ooc.verify(main)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_h5py_datasets_that_come_from_other_files(main, mode):
    with h5py.File(main, mode) as file:
        for key in [*LINKS, *VIRTUAL, "raw"]:
            reader = wrap(file[key])
            reader.check()
            np.testing.assert_array_equal(read_all(reader), X)
    source_of(main, "virtual").unlink()
    with h5py.File(main, mode) as file, pytest.raises(FileNotFoundError, match=r"data\.h5"):
        wrap(file["virtual"])
    with (
        open(main, "rb") as stream,
        h5py.File(stream) as file,
        pytest.raises(ValueError, match="other files"),
    ):
        wrap(file["numbered"])


def test_sources_that_lack_their_values(main):
    os.truncate(source_of(main, "raw"), 100)
    with h5py.File(source_of(main, "link"), "r+") as file:
        del file["x"]
    for key, message in [("raw", "truncated"), ("virtual", "not there"), ("link", "not there")]:
        with pytest.raises(ooc.CorruptDataError, match=message):
            open_reader(main, key=key)


def test_names_that_hdf5_takes_from_the_working_folder(tmp_path, monkeypatch):
    for name, x in (("a", X), ("b", -X)):
        (tmp_path / name).mkdir()
        x.tofile(tmp_path / name / "raw.bin")
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file.create_dataset("x", X.shape, X.dtype, external="raw.bin")
    monkeypatch.chdir(tmp_path / "a")
    assert_reads(reader := open_reader(tmp_path / "main.h5"), X)
    with h5py.File(tmp_path / "main.h5") as file:
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_efile_prefix(bytes(tmp_path / "b"))
        prefixed = wrap(h5py.Dataset(h5py.h5d.open(file.id, b"x", access)))
    assert_reads(prefixed, -X)
    monkeypatch.chdir(tmp_path / "b")
    with pytest.raises(OSError, match="working folder"):
        read_all(reader)


def test_loops_are_refused(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["loop"], file["root"] = h5py.SoftLink("/loop"), h5py.ExternalLink("a.h5", "/")
        virtual(file, "itself", (".", "itself"), (".", "itself"))
    for key, message in [("loop", "loop"), ("root/itself", "its own source")]:
        with pytest.raises(ValueError, match=message):
            open_reader(path, key=key)


def test_verify_goes_on_into_other_files(main):
    ooc.verify(main)
    with h5py.File(source_of(main, "link")) as file:
        offset = file["x"].id.get_chunk_info(1).byte_offset
    flip_bit(source_of(main, "link"), offset + 5)
    with h5py.File(main.with_name("only.h5"), "w") as file:
        file["a/b"], file["own"] = h5py.ExternalLink("middle.h5", "/"), X
    assert_reads(open_reader(main.with_name("only.h5")), X)
    for path, key in [(main.with_name("only.h5"), None), (main.with_name("only.h5"), "a"), (main, "group")]:
        with pytest.raises(ooc.CorruptDataError, match=r"data\.h5' is damaged within \[4:8"):
            ooc.verify(path, key=key)
    with pytest.raises(ooc.CorruptDataError, match="nested"):
        ooc.verify(main, key="nested")


def test_verify_follows_a_soft_link_out_of_a_group(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        offset = file.create_dataset("x", data=X, fletcher32=True).id.get_chunk_info(0).byte_offset
        file["g/alias"], file["g/up"], file["g/own"] = h5py.SoftLink("/x"), h5py.SoftLink("/g"), X
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file["group"] = h5py.ExternalLink("data.h5", "/g")
    ooc.verify(tmp_path / "main.h5")
    flip_bit(tmp_path / "data.h5", offset + 5)
    for name, key in [("main.h5", None), ("data.h5", "g")]:
        with pytest.raises(ooc.CorruptDataError, match=r"'x' in '.*data\.h5' is damaged"):
            ooc.verify(tmp_path / name, key=key)


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def test_behind_a_url_links_are_followed_and_other_sources_refused(main):
    pytest.importorskip("obstore")
    handler = functools.partial(QuietHandler, directory=main.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/main.h5"
        try:
            for key in [*LINKS, "inside"]:
                np.testing.assert_array_equal(read_all(open_reader(url, key=key)), X)
            for key in [*VIRTUAL, "raw"]:
                with pytest.raises(ValueError, match="only from a local file"):
                    open_reader(url, key=key)
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "flags",
    [
        {"mode": "r", "swmr": True},
        *({"mode": m, "locking": on} for m in ("r", "r+") for on in (False, True, "best-effort")),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["data.h5", "main.h5"])
def test_a_file_that_is_open_in_this_process(main, name, flags):
    with h5py.File(main.with_name(name), **flags) as file:
        for key in ("link", "group/flat", "virtual"):
            np.testing.assert_array_equal(read_all(open_reader(main, key=key)), X)
        assert_reads(wrap(file["x" if name == "data.h5" else "virtual"]), X, boxes=1)
        np.testing.assert_array_equal(np.abs(file["flat"]), X)


def test_values_that_this_process_has_not_yet_flushed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file["flat"] = np.zeros_like(X)
        file.create_dataset("chunked", data=np.zeros_like(X), chunks=(2, 2))
        file.flush()
        for dataset in file.values():
            dataset[...] = X
            assert_reads(open_reader(tmp_path / "a.h5", key=dataset.name), X, boxes=1)
        file.swmr_mode = True
        assert_reads(open_reader(tmp_path / "a.h5", key="chunked"), X, boxes=1)


WRITER = """
import sys, h5py
with h5py.File(sys.argv[1], "r+", libver="latest") as file:
    print(flush=True)
    input()
    file.swmr_mode = True
    file["x"][0] = 7
    file.flush()
    print(flush=True)
    input()
"""


def test_a_file_that_another_process_is_writing(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=X, chunks=(2, 2))
    with h5py.File(tmp_path / "view.h5", "w") as file:
        virtual(file, "x", ("a.h5", "x"), ("a.h5", "x"))
    early = open_reader(tmp_path / "view.h5")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        subprocess.Popen([sys.executable, "-c", WRITER, path], **pipes) as writer,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(writer.kill)
        writer.stdout.readline()
        for name in ("a.h5", "view.h5"):
            with pytest.raises(BlockingIOError, match=r"a\.h5' is open elsewhere"):
                open_reader(tmp_path / name)
        with pytest.raises(OSError, match=r"a\.h5"):
            read_all(early)
        writer.stdin.write(b"\n")
        writer.stdout.readline()
        for name in ("a.h5", "view.h5"):
            assert_reads(
                open_reader(tmp_path / name), np.concatenate([np.full_like(X[:1], 7), X[1:]]), boxes=1
            )


@pytest.fixture
def left_in_swmr(tmp_path):
    """A file as a dead SWMR writer leaves it, and beside it a virtual dataset that reads it."""
    with h5py.File(tmp_path / "live.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=X, chunks=(1, X.shape[1]), maxshape=(None, X.shape[1]))
        file.swmr_mode = True
        file.flush()
        (tmp_path / "a.h5").write_bytes((tmp_path / "live.h5").read_bytes())
    with h5py.File(tmp_path / "view.h5", "w") as file:
        virtual(file, "x", ("a.h5", "x"), ("a.h5", "x"))
    for name in ("a.h5", "view.h5"):
        np.testing.assert_array_equal(read_all(open_reader(tmp_path / name)), X)
    return tmp_path / "a.h5"


@pytest.mark.parametrize("name", ["a.h5", "view.h5"])
def test_a_truncated_file_in_swmr_mode_does_not_read_as_zeros(left_in_swmr, name):
    os.truncate(left_in_swmr, left_in_swmr.stat().st_size - 8)
    with pytest.raises(ooc.CorruptDataError, match=r"a\.h5' is truncated"):
        read_all(open_reader(left_in_swmr.with_name(name)))


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"libver": "latest", "userblock_size": 512}])
@pytest.mark.parametrize("is_open", [False, True])
def test_a_truncated_file_does_not_read_as_zeros(tmp_path, options, is_open):
    with h5py.File(path := tmp_path / "a.h5", "w", **options) as file:
        file.create_dataset("x", data=X, chunks=(1, X.shape[1]))
    with h5py.File(path) if is_open else contextlib.nullcontext():
        np.testing.assert_array_equal(read_all(open_reader(path)), X)
        os.truncate(path, path.stat().st_size - 8)
        with pytest.raises(ooc.CorruptDataError, match="truncated"):
            read_all(open_reader(path))


def test_a_wrong_checksum_in_swmr_mode_is_not_waited_for(left_in_swmr):
    flip_bit(left_in_swmr, left_in_swmr.read_bytes().index(b"EAIB") + 9)
    # In a process of its own, since nothing can interrupt HDF5 while it waits.
    command = [sys.executable, "-m", "ooc", "verify", left_in_swmr]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode
    assert "checksum" in result.stderr


def test_sound_files_that_cannot_be_read_here_are_not_called_damaged(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (4,), "u1", compression=32999, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"abcd")
        virtual(file, "view", (".", "x"), (".", "x"))
        with pytest.raises(ValueError, match="filter 32999"):
            wrap(dataset)
    with h5py.File(tmp_path / "part%d.h5", "w", driver="family", memb_size=2**11) as file:
        file["x"] = sample((2000,))
    for name, key, message in [
        ("a.h5", "x", "filter"),
        ("a.h5", "view", "filter"),
        ("part0.h5", "x", "split"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            ooc.verify(tmp_path / name, key=key)
        assert not isinstance(caught.value, ooc.CorruptDataError)


def test_a_large_user_block(tmp_path):
    with h5py.File(tmp_path / "a", "w", userblock_size=2**20) as file:
        file["x"] = X
    assert_reads(open_reader(tmp_path / "a"), X)


@pytest.mark.parametrize("options", [{}, {"zlib": True}, {"endian": "big"}], ids=str)
@pytest.mark.parametrize(("dtype", "word"), [("i1", "true"), ("i2", "True"), ("i4", "false")])
def test_unsigned_variables_are_as_netcdf_shows_them(tmp_path, dtype, word, options):
    netcdf = pytest.importorskip("netCDF4")
    with netcdf.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", None if "zlib" in options else 3)
        file.createVariable("longer", "f4", ("n",))[:3] = 1
        stored = f">{dtype}" if "endian" in options else dtype
        variable = file.createVariable("v", stored, ("n",), fill_value=-2, **options)
        variable[:2] = [1, -56]
        variable._Unsigned = word
    with netcdf.Dataset(tmp_path / "a.nc") as file:
        file.set_auto_mask(False)
        assert_reads(open_reader(tmp_path / "a.nc", key="v"), file["v"][:])
    with h5py.File(tmp_path / "a.nc") as file:
        assert_reads(wrap(file["v"]), file["v"][:])


def test_packed_values_come_with_a_warning(tmp_path, caplog):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        for name, scale in (("plain", 1.0), ("packed", 0.5)):
            file.create_dataset(name, data=np.arange(3)).attrs["scale_factor"] = [scale]
    ooc.open(tmp_path / "a.nc", key="plain")
    assert not caplog.text
    ooc.open(tmp_path / "a.nc", key="packed")
    assert "scale_factor=0.5, which ooc does not apply" in caplog.text


def test_a_source_that_has_shrunk(main):
    with h5py.File(source_of(main, "virtual"), "r+") as file:
        file["x"].resize(6, axis=0)
    with pytest.raises(ooc.CorruptDataError, match="reaches beyond its source"):
        open_reader(main, key="virtual")


def test_a_source_that_is_open_in_another_mode_is_not_called_damaged(main):
    with h5py.File(source_of(main, "virtual")), h5py.File(main, "r+") as file:
        for use in (lambda: wrap(file["virtual"]), lambda: open_reader(main, key="virtual")):
            with pytest.raises(BlockingIOError, match="open elsewhere"):
                read_all(use())


def test_damaged_headers_are_reported_as_damage(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("g/x", data=X, chunks=(4, 6))
    data = path.read_bytes()
    for offset in (30, *(found.start() + 12 for found in re.finditer(b"OHDR|FAHD", data))):
        path.write_bytes(data)
        flip_bit(path, offset)
        for use in (lambda: ooc.verify(path), lambda: read_all(open_reader(path, key="g/x"))):
            with pytest.raises(ooc.CorruptDataError):
                use()
