"""PLINK 1 genotypes: samples x variants, int8 counts of allele A1, -1 where missing."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from ooc.blocks.boxes import Box, ceil_div
from ooc.blocks.formats.flat import FlatReader
from ooc.blocks.io.blobs import BlobFile
from ooc.blocks.io.limits import MalformedError
from ooc.blocks.io.lines import numbered_lines
from ooc.blocks.io.places import Place
from ooc.blocks.io.strided import PIECE
from ooc.blocks.reader import Packing, Reader

MAGIC = b"\x6c\x1b"
_VALUES = (2, -1, 1, 0)
# The four genotypes in each possible byte, as one word, so that unpacking is a single look-up.
_WORDS = np.array(_VALUES, np.int8)[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3].view(np.uint32)[:, 0]


class BedReader(Reader):
    def __init__(self, place: Place) -> None:
        self.name = place.name
        version = place.version()
        with place.open() as blob:
            mode = blob.read(2, 1)
        if mode not in (b"\x00", b"\x01"):
            raise MalformedError(
                f"{self.name} is not a PLINK 1 .bed file. If it is a .pgen, convert it: plink2 --make-bed."
            )
        samples, variants = (sum(1 for _ in records(companion(place, suffix))) for suffix in ("fam", "bim"))
        self.transposed = mode == b"\x01"
        self.shape = (variants, samples) if self.transposed else (samples, variants)
        packed = (self.shape[0], ceil_div(self.shape[1], 4))
        if version.size != 3 + packed[0] * packed[1]:
            raise MalformedError(
                f"{self.name} has {version.size} bytes, but {samples} samples (.fam) and {variants} variants "
                f"(.bim) need {3 + packed[0] * packed[1]}. It is truncated, or the three files do not belong "
                "together."
            )
        self.dtype = np.dtype(np.int8)
        self._raw = FlatReader(place, version, 3, packed, np.dtype(np.uint8))
        self.packing = Packing(self._raw, _VALUES)
        self.layout = dataclasses.replace(self._raw.layout, chunk=self.shape)
        self.token = f"bed:{self.shape}:{self._raw.token}"

    def read(self, box: Box, out: np.ndarray) -> None:
        rows, columns = box
        packed = slice(columns.start // 4, ceil_div(columns.stop, 4))
        raw = np.empty((len(out), packed.stop - packed.start), np.uint8)
        self._raw.read((rows, packed), raw)
        skip = columns.start % 4
        # Looking up takes 12 bytes for each byte: an index and a word.
        step = max(min(out.nbytes // 2, PIECE) // 12, 16)
        height, width = max(step // raw.shape[1], 1), min(step, raw.shape[1])
        for top, left in itertools.product(range(0, len(raw), height), range(0, raw.shape[1], width)):
            values = _WORDS.take(raw[top : top + height, left : left + width]).view(np.int8)
            part = out[top : top + height, max(4 * left - skip, 0) : 4 * (left + width) - skip]
            part[...] = values[:, 0 if left else skip :][:, : part.shape[1]]

    def check(self) -> None:
        self._raw.check()

    def fingerprint(self) -> str | None:
        raw = self._raw.fingerprint()
        return raw and f"bed:{self.shape}:{raw}"

    def paths(self) -> tuple[str, ...]:
        return self._raw.paths()


def companion(bed: Place, suffix: str) -> Place:
    """The .fam or .bim file beside a .bed file."""
    filename = bed.address.rpartition("/")[2]
    stems = dict.fromkeys((filename.rpartition(".")[0] or filename, filename))
    candidates = [
        bed.parent().child(f"{stem}.{spelling}")
        for stem in stems
        for spelling in (suffix, suffix.upper(), suffix.title())
    ]
    for candidate in candidates:
        try:
            candidate.version()
        except FileNotFoundError:
            continue
        return candidate
    raise FileNotFoundError(
        f"{candidates[0].name} does not exist. The shape of {bed.name} comes from its .fam and .bim."
    )


def records(place: Place) -> Iterator[tuple[int, list[str]]]:
    """The line number and fields of each sample of a .fam, or each variant of a .bim."""
    with place.open() as blob:
        first = True
        for number, line in numbered_lines(BlobFile(blob), place.name):
            words = line.split()
            if not words or words[0][0] == "#" or words == ["\x1a"]:
                continue
            # A stray line would shift every sample or variant, often without changing the .bed's size.
            if len(words) < 5 or (first and _is_heading(words)):
                raise MalformedError(
                    f"{place.name}, line {number}: {line.strip()[:80]!r} is not a PLINK record: six "
                    "columns, separated by spaces or tabs, with no heading. Correct or remove that line."
                )
            first = False
            yield number, _fields(line, words)


def _fields(line: str, words: list[str]) -> list[str]:
    fields = words
    if len(words) != 6:
        # Between tabs a field may hold blanks, or be empty without shifting the others.
        between_tabs = (line.strip() if len(words) > 6 else line.rstrip()).split("\t")
        if len(between_tabs) == 6:
            fields = [field.strip() for field in between_tabs]
    return [field.strip('"') for field in fields] if '"' in line else fields


def _is_heading(words: list[str]) -> bool:
    first, second = words[0].upper(), words[1].upper()
    return (first, second) == ("FID", "IID") or (first in ("CHR", "CHROM") and not words[3].isdigit())
