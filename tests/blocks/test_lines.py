"""Text files give the lines that were written, however they were saved."""

import io
import tracemalloc

import pytest

from ooc.blocks.io import lines

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")


def read(content):
    return [line for _, line in lines.numbered_lines(io.BytesIO(content), "'a.fam'")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_no_id_changes_in_a_file_of_one_line(encoding, end):
    names = ["a", "Zoë", "Ñ", "Šárka", "O\u2019Neil", "€", "a\0b", "a\x0cb", "+AGE-"]
    names += ["Łukasz", "李", "Иван", "a\u2028b"] if encoding in UNICODE else []
    # The last three are how programs, sounds and pictures begin.
    for family in ("f", "MZ1", "ID3", "BM"):
        for name in names:
            line = f"{family} {name} 0 0 1 -9"
            assert read((line + end).encode(encoding)) == [line + "\n"]


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_file_of_digits_alone(encoding):
    assert read(("1\t2\t0.5\n" * 20).encode(encoding)) == ["1\t2\t0.5\n"] * 20


def test_a_file_that_ends_with_ctrl_z():
    assert read(b"f Zo\xeb 0 0 1 -9\r\n\x1a") == ["f Zoë 0 0 1 -9\n", "\x1a"]


def test_an_empty_file():
    assert read(b"") == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_after_megabytes(encoding):
    assert read(("x" * 999 + "\n").encode() * 3000 + "f Zoë\n".encode(encoding))[-1] == "f Zoë\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("shift", range(4))
def test_the_head_may_end_inside_a_character(encoding, shift, monkeypatch):
    monkeypatch.setattr(lines, "_HEAD_BYTES", 256)
    written = ["f" * shift + " 0 0 1 -9\n"] + ["f 0 王😀😀😀😀\n"] * 40
    assert read("".join(written).encode(encoding)) == written


@pytest.mark.filterwarnings("error")
def test_utf8_may_first_show_after_the_head(monkeypatch):
    monkeypatch.setattr(lines, "_HEAD_BYTES", 256)
    assert read(b"f a\n" * 100 + "f Zoë\n".encode())[-1] == "f Zoë\n"


@pytest.mark.parametrize(
    ("content", "number"),
    [(b"f Ren\xe9\n" + "f Zoë\n".encode() * 2, 2), (b"f a\n" * 100 + b"f Ren\xe9\n" * 2, 101)],
    ids=["two encodings", "after the head"],
)
def test_a_line_in_another_encoding_is_named_once(content, number, monkeypatch):
    monkeypatch.setattr(lines, "_HEAD_BYTES", 256)
    with pytest.warns(UserWarning, match=f"'a.fam', line {number}: .* as UTF-8") as caught:
        assert len(read(content)) == content.count(b"\n")
    assert len(caught) == 1


def test_a_long_file_streams(monkeypatch):
    monkeypatch.setattr(lines, "_HEAD_BYTES", 2**16)
    read(b"loads the library\n")
    file = io.BytesIO((b"x" * 999 + b"\n") * 8000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in lines.numbered_lines(file, "")) == 8000
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
